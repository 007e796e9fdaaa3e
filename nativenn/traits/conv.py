"""Convolution. Filters are ``(C_out, C_in / groups, *kernel)``."""

import math
from abc import abstractmethod

from nativenn._arguments import Shape, shape_of
from nativenn.traits._call import CheckedCall, Tensor
from nativenn.traits._convolution import (
    Convolution,
    count_backward_filter,
    count_backward_input,
    count_forward,
)
from nativenn.traits._epilogue import apply_epilogue
from nativenn.traits._kernel import Arguments, kernel
from nativenn.traits.activation import ReLU
from nativenn.traits.backend import Backend, T, Unsupported
from nativenn.traits.linalg import Bias
from nativenn.traits.window import Padding, PerAxis, Window, check_layout, resolve_window


class Conv2d(Bias[T], ReLU[T]):
    """Cross-correlation of images ``(N, C, H, W)``, and its two gradients."""

    @kernel(fused="_conv2d_fused", multiply_adds=count_forward)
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
        conv = Convolution(self, "conv2d", 2, groups, stride, padding, dilation)
        return conv.forward(self._conv2d_forward, self._conv2d_fused, out, x, w, bias, activation)

    @kernel(optional=True, multiply_adds=count_backward_input)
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
        conv = Convolution(self, "conv2d", 2, groups, stride, padding, dilation)
        return conv.backward_input(self._conv2d_backward_input, out, dy, w, input_shape)

    @kernel(optional=True, multiply_adds=count_backward_filter)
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
        conv = Convolution(self, "conv2d", 2, groups, stride, padding, dilation)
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

    @kernel(fused="_conv3d_fused", multiply_adds=count_forward)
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
        conv = Convolution(self, "conv3d", 3, groups, stride, padding, dilation)
        return conv.forward(self._conv3d_forward, self._conv3d_fused, out, x, w, bias, activation)

    @kernel(optional=True, multiply_adds=count_backward_input)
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
        conv = Convolution(self, "conv3d", 3, groups, stride, padding, dilation)
        return conv.backward_input(self._conv3d_backward_input, out, dy, w, input_shape)

    @kernel(optional=True, multiply_adds=count_backward_filter)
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
        conv = Convolution(self, "conv3d", 3, groups, stride, padding, dilation)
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


def _out_as_matrices(out: Tensor, **_: object) -> Arguments:
    return {"out": out.reshape(_as_matrices(out.shape))}


def _cols_as_matrices(cols: Tensor, **_: object) -> Arguments:
    return {"cols": cols.reshape(_as_matrices(cols.shape))}


class Im2col(Backend[T]):
    """The windows of images, laid out as the columns of a matrix."""

    @kernel(from_hook=_out_as_matrices)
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
        call = CheckedCall(self, "im2col", x=x)
        window, shape = _columns(call, x.shape, kernel_size, stride, padding, dilation)
        out = call.output(out, _as_matrices(shape))
        self._im2col(out.reshape(shape), call.input(x), window)
        return out

    @kernel(optional=True, from_hook=_cols_as_matrices)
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
        call = CheckedCall(self, "col2im", cols=cols)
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


def _columns(
    call: CheckedCall,
    x: Shape,
    kernel: PerAxis,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
) -> tuple[Window, Shape]:
    check_layout(call.op, "x", x, 2)
    window, size = resolve_window(call.op, x[2:], kernel, stride, padding, dilation)
    return window, x[:2] + window.kernel + size


def _as_matrices(shape: Shape) -> Shape:
    return shape[0], math.prod(shape[1:4]), math.prod(shape[4:])
