"""Convolution. Filters are ``(C_out, C_in / groups, *kernel)``."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

from nativenn._arguments import Shape, integer, shape_of
from nativenn.traits._call import Call
from nativenn.traits.activation import ReLU
from nativenn.traits.backend import Backend, T, Unsupported
from nativenn.traits.linalg import Bias, apply_epilogue, check_epilogue
from nativenn.traits.window import Padding, PerAxis, Window, check_layout, resolve_window

__all__ = ["Conv2d", "Conv3d", "Im2col"]

_Hook = Callable[..., None]


class Conv2d(Bias[T], ReLU[T]):
    """Cross-correlation of images ``(N, C, H, W)``, and its two gradients."""

    def conv2d_forward(
        self,
        x: T,
        w: T,
        *,
        bias: T | None = None,
        activation: str | None = None,
        groups: int = 1,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        out: T | None = None,
    ) -> T:
        """Correlate ``x`` with ``w``, add ``bias``, and apply ``activation`` (``"relu"``)."""
        conv = _Convolution(self, 2, groups, stride, padding, dilation)
        return conv.forward(self._conv2d_forward, self._conv2d_fused, out, x, w, bias, activation)

    def conv2d_backward_input(
        self,
        dy: T,
        w: T,
        input_shape: Shape,
        *,
        groups: int = 1,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        out: T | None = None,
    ) -> T:
        """Return the gradient of the input. This is also the transposed convolution of ``dy``."""
        conv = _Convolution(self, 2, groups, stride, padding, dilation)
        return conv.backward_input(self._conv2d_backward_input, out, dy, w, input_shape)

    def conv2d_backward_filter(
        self,
        x: T,
        dy: T,
        filter_shape: Shape,
        *,
        groups: int = 1,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        out: T | None = None,
    ) -> T:
        """Return the gradient of the filters, summed over the batch."""
        conv = _Convolution(self, 2, groups, stride, padding, dilation)
        return conv.backward_filter(self._conv2d_backward_filter, out, x, dy, filter_shape)

    @abstractmethod
    def _conv2d_forward(self, out: T, x: T, w: T, window: Window, groups: int) -> None: ...

    def _conv2d_fused(
        self,
        out: T,
        x: T,
        w: T,
        bias: T | None,
        activation: str | None,
        window: Window,
        groups: int,
    ) -> None:
        """The forward pass with a bias or an activation. The default calls the simpler hooks."""
        self._conv2d_forward(out, x, w, window, groups)
        apply_epilogue(self, out, bias, activation)

    def _conv2d_backward_input(self, out: T, dy: T, w: T, window: Window, groups: int) -> None:
        raise Unsupported(f"{self.name} has no conv2d_backward_input")

    def _conv2d_backward_filter(self, out: T, x: T, dy: T, window: Window, groups: int) -> None:
        raise Unsupported(f"{self.name} has no conv2d_backward_filter")


class Conv3d(Bias[T], ReLU[T]):
    """Cross-correlation of volumes ``(N, C, D, H, W)``, and its two gradients."""

    def conv3d_forward(
        self,
        x: T,
        w: T,
        *,
        bias: T | None = None,
        activation: str | None = None,
        groups: int = 1,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        out: T | None = None,
    ) -> T:
        """Correlate ``x`` with ``w``, add ``bias``, and apply ``activation`` (``"relu"``)."""
        conv = _Convolution(self, 3, groups, stride, padding, dilation)
        return conv.forward(self._conv3d_forward, self._conv3d_fused, out, x, w, bias, activation)

    def conv3d_backward_input(
        self,
        dy: T,
        w: T,
        input_shape: Shape,
        *,
        groups: int = 1,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        out: T | None = None,
    ) -> T:
        """Return the gradient of the input. This is also the transposed convolution of ``dy``."""
        conv = _Convolution(self, 3, groups, stride, padding, dilation)
        return conv.backward_input(self._conv3d_backward_input, out, dy, w, input_shape)

    def conv3d_backward_filter(
        self,
        x: T,
        dy: T,
        filter_shape: Shape,
        *,
        groups: int = 1,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        out: T | None = None,
    ) -> T:
        """Return the gradient of the filters, summed over the batch."""
        conv = _Convolution(self, 3, groups, stride, padding, dilation)
        return conv.backward_filter(self._conv3d_backward_filter, out, x, dy, filter_shape)

    @abstractmethod
    def _conv3d_forward(self, out: T, x: T, w: T, window: Window, groups: int) -> None: ...

    def _conv3d_fused(
        self,
        out: T,
        x: T,
        w: T,
        bias: T | None,
        activation: str | None,
        window: Window,
        groups: int,
    ) -> None:
        """The forward pass with a bias or an activation. The default calls the simpler hooks."""
        self._conv3d_forward(out, x, w, window, groups)
        apply_epilogue(self, out, bias, activation)

    def _conv3d_backward_input(self, out: T, dy: T, w: T, window: Window, groups: int) -> None:
        raise Unsupported(f"{self.name} has no conv3d_backward_input")

    def _conv3d_backward_filter(self, out: T, x: T, dy: T, window: Window, groups: int) -> None:
        raise Unsupported(f"{self.name} has no conv3d_backward_filter")


class Im2col(Backend[T]):
    """The windows of images, laid out as the columns of a matrix."""

    def im2col(
        self,
        x: T,
        kernel_size: PerAxis,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        out: T | None = None,
    ) -> T:
        """Return ``(N, C * kh * kw, OH * OW)``: one column per window, with zeros for padding."""
        call = Call(self, "im2col", x=x)
        window, shape = _columns(call, x.shape, kernel_size, stride, padding, dilation)
        out = call.output(out, _as_matrices(shape))
        self._im2col(out.reshape(shape), call.input(x), window)
        return out

    def col2im(
        self,
        cols: T,
        input_shape: Shape,
        kernel_size: PerAxis,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        out: T | None = None,
    ) -> T:
        """Apply the adjoint of `im2col`: add each entry of ``cols`` to the pixel it came from."""
        call = Call(self, "col2im", cols=cols)
        input_shape = shape_of(call.op, "input_shape", input_shape)
        window, shape = _columns(call, input_shape, kernel_size, stride, padding, dilation)
        call.shaped("cols", cols, _as_matrices(shape), "for that input_shape and window")
        out = call.output(out, input_shape)
        self._col2im(out, call.input(cols).reshape(shape), window)
        return out

    @abstractmethod
    def _im2col(self, out: T, x: T, window: Window) -> None:
        """``out`` comes as ``(N, C, kh, kw, OH, OW)``."""

    def _col2im(self, out: T, cols: T, window: Window) -> None:
        """``cols`` comes as ``(N, C, kh, kw, OH, OW)``."""
        raise Unsupported(f"{self.name} has no col2im")


@dataclass
class _Convolution(Generic[T]):
    """The checks of the three passes, for any number of spatial axes."""

    backend: Backend[T]
    axes: int
    groups: int
    stride: PerAxis
    padding: Padding
    dilation: PerAxis

    def forward(
        self,
        plain: _Hook,
        fused: _Hook,
        out: T | None,
        x: T,
        w: T,
        bias: T | None,
        activation: str | None,
    ) -> T:
        call = Call(self.backend, f"conv{self.axes}d_forward", x=x, w=w)
        window, groups, shape = self._resolve(call, x.shape, w.shape)
        check_epilogue(call, bias, activation, w.shape[0])
        out = call.output(out, shape)
        x, w = call.input(x), call.input(w)
        if bias is None and activation is None:
            plain(out, x, w, window, groups)
        else:
            fused(out, x, w, None if bias is None else call.input(bias), activation, window, groups)
        return out

    def backward_input(self, hook: _Hook, out: T | None, dy: T, w: T, input_shape: Shape) -> T:
        call = Call(self.backend, f"conv{self.axes}d_backward_input", dy=dy, w=w)
        input_shape = shape_of(call.op, "input_shape", input_shape)
        window, groups, shape = self._resolve(call, input_shape, w.shape)
        call.shaped("dy", dy, shape, "like the forward output")
        out = call.output(out, input_shape)
        hook(out, call.input(dy), call.input(w), window, groups)
        return out

    def backward_filter(self, hook: _Hook, out: T | None, x: T, dy: T, filter_shape: Shape) -> T:
        call = Call(self.backend, f"conv{self.axes}d_backward_filter", x=x, dy=dy)
        filter_shape = shape_of(call.op, "filter_shape", filter_shape)
        window, groups, shape = self._resolve(call, x.shape, filter_shape)
        call.shaped("dy", dy, shape, "like the forward output")
        out = call.output(out, filter_shape)
        hook(out, call.input(x), call.input(dy), window, groups)
        return out

    def _resolve(self, call: Call, x: Shape, w: Shape) -> tuple[Window, int, Shape]:
        """Return the window, the groups and the forward output's shape."""
        check_layout(call.op, "x", x, self.axes)
        if len(w) != len(x):
            raise call.error(
                f"w has shape {w}, but must be (C_out, C_in / groups, *kernel) "
                f"with {self.axes} kernel lengths"
            )
        groups = integer(call.op, "groups", self.groups, 1)
        if w[0] % groups:
            raise call.error(f"w of shape {w} has {w[0]} filters; groups={groups} must divide that")
        if x[1] != w[1] * groups:
            raise call.error(
                f"x has {x[1]} channels, but w of shape {w} with groups={groups} "
                f"expects {w[1] * groups}"
            )
        window, size = resolve_window(
            call.op, x[2:], w[2:], self.stride, self.padding, self.dilation
        )
        return window, groups, (x[0], w[0], *size)


def _columns(
    call: Call, x: Shape, kernel: PerAxis, stride: PerAxis, padding: Padding, dilation: PerAxis
) -> tuple[Window, Shape]:
    check_layout(call.op, "x", x, 2)
    window, size = resolve_window(call.op, x[2:], kernel, stride, padding, dilation)
    return window, x[:2] + window.kernel + size


def _as_matrices(shape: Shape) -> Shape:
    return shape[0], math.prod(shape[1:4]), math.prod(shape[4:])
