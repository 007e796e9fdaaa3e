"""Pooling. The stride defaults to the kernel size, and every window must hold some input.

``ceil_mode`` rounds the number of windows up, but drops a last one that would start beyond the
input. In max pooling, padding never wins; the first of equal maxima wins, and the last NaN. An
average counts padding if ``count_include_pad``, but never what ``ceil_mode`` hangs over it.
"""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic

from nativenn._arguments import INT64, Shape, flag, shape_of
from nativenn.traits._call import CheckedCall
from nativenn.traits._kernel import Arguments, kernel
from nativenn.traits.backend import Backend, T, Unsupported
from nativenn.traits.window import Padding, PerAxis, Window, check_layout, resolve_window


def _ceil_mode(window: Window, out: Any, x: Any = None, dy: Any = None, **_: object) -> Arguments:
    """Tell from a hook's shapes whether the number of windows was rounded up."""
    if dy is None:
        pooled = out[0] if isinstance(out, tuple) else out
    else:
        x, pooled = out, dy
    axes = zip(
        x.shape[2:], window.kernel, window.stride, window.padding, window.dilation, strict=True
    )
    rounded_down = tuple((n + sum(pad) - d * (k - 1) - 1) // s + 1 for n, k, s, pad, d in axes)
    return {"ceil_mode": rounded_down != tuple(pooled.shape[2:])}


class MaxPool2d(Backend[T]):
    """The largest element of each window over images ``(N, C, H, W)``."""

    @kernel(from_hook=_ceil_mode)
    def max_pool2d(
        self,
        x: T,
        kernel_size: PerAxis,
        *,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        ceil_mode: bool = False,
        out: T | None = None,
    ) -> T:
        """Return each window's maximum."""
        pool = _PoolChecks(self, 2, kernel_size, stride, padding, dilation, ceil_mode)
        return pool.forward("max_pool2d", self._max_pool2d, out, x)

    @kernel(optional=True, from_hook=_ceil_mode)
    def max_pool2d_with_indices(
        self,
        x: T,
        kernel_size: PerAxis,
        *,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        ceil_mode: bool = False,
        out: tuple[T, T] | None = None,
    ) -> tuple[T, T]:
        """Return the maxima, and their flat positions within one unpadded plane as int64."""
        pool = _PoolChecks(self, 2, kernel_size, stride, padding, dilation, ceil_mode)
        return pool.with_indices(self._max_pool2d_with_indices, out, x)

    @kernel(optional=True, from_hook=_ceil_mode)
    def max_pool2d_backprop(
        self,
        dy: T,
        x: T,
        kernel_size: PerAxis,
        *,
        indices: T | None = None,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        ceil_mode: bool = False,
        out: T | None = None,
    ) -> T:
        """Add each ``dy`` at its window's maximum: at ``indices``, or else where ``x`` has it."""
        pool = _PoolChecks(self, 2, kernel_size, stride, padding, dilation, ceil_mode)
        return pool.max_backprop(self._max_pool2d_backprop, out, dy, x, indices)

    @abstractmethod
    def _max_pool2d(self, out: T, x: T, window: Window) -> None: ...

    def _max_pool2d_with_indices(self, out: T, indices: T, x: T, window: Window) -> None:
        raise Unsupported(f"{self.name} has no max_pool2d_with_indices")

    def _max_pool2d_backprop(self, out: T, dy: T, x: T, indices: T | None, window: Window) -> None:
        """``indices`` is int64, and may point anywhere in the plane."""
        raise Unsupported(f"{self.name} has no max_pool2d_backprop")


class MaxPool3d(Backend[T]):
    """The largest element of each window over volumes ``(N, C, D, H, W)``."""

    @kernel(from_hook=_ceil_mode)
    def max_pool3d(
        self,
        x: T,
        kernel_size: PerAxis,
        *,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        ceil_mode: bool = False,
        out: T | None = None,
    ) -> T:
        """Return each window's maximum."""
        pool = _PoolChecks(self, 3, kernel_size, stride, padding, dilation, ceil_mode)
        return pool.forward("max_pool3d", self._max_pool3d, out, x)

    @kernel(optional=True, from_hook=_ceil_mode)
    def max_pool3d_with_indices(
        self,
        x: T,
        kernel_size: PerAxis,
        *,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        ceil_mode: bool = False,
        out: tuple[T, T] | None = None,
    ) -> tuple[T, T]:
        """Return the maxima, and their flat positions within one unpadded volume as int64."""
        pool = _PoolChecks(self, 3, kernel_size, stride, padding, dilation, ceil_mode)
        return pool.with_indices(self._max_pool3d_with_indices, out, x)

    @kernel(optional=True, from_hook=_ceil_mode)
    def max_pool3d_backprop(
        self,
        dy: T,
        x: T,
        kernel_size: PerAxis,
        *,
        indices: T | None = None,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        ceil_mode: bool = False,
        out: T | None = None,
    ) -> T:
        """Add each ``dy`` at its window's maximum: at ``indices``, or else where ``x`` has it."""
        pool = _PoolChecks(self, 3, kernel_size, stride, padding, dilation, ceil_mode)
        return pool.max_backprop(self._max_pool3d_backprop, out, dy, x, indices)

    @abstractmethod
    def _max_pool3d(self, out: T, x: T, window: Window) -> None: ...

    def _max_pool3d_with_indices(self, out: T, indices: T, x: T, window: Window) -> None:
        raise Unsupported(f"{self.name} has no max_pool3d_with_indices")

    def _max_pool3d_backprop(self, out: T, dy: T, x: T, indices: T | None, window: Window) -> None:
        """``indices`` is int64, and may point anywhere in the volume."""
        raise Unsupported(f"{self.name} has no max_pool3d_backprop")


class AvgPool2d(Backend[T]):
    """The mean of each window over images ``(N, C, H, W)``."""

    @kernel(from_hook=_ceil_mode)
    def avg_pool2d(
        self,
        x: T,
        kernel_size: PerAxis,
        *,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        out: T | None = None,
    ) -> T:
        """Return each window's sum, divided by the number of elements that it counts."""
        pool = _PoolChecks(self, 2, kernel_size, stride, padding, 1, ceil_mode)
        counted = flag("avg_pool2d", "count_include_pad", count_include_pad)
        return pool.forward("avg_pool2d", self._avg_pool2d, out, x, counted)

    @kernel(optional=True, from_hook=_ceil_mode)
    def avg_pool2d_backprop(
        self,
        dy: T,
        input_shape: Shape,
        kernel_size: PerAxis,
        *,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        out: T | None = None,
    ) -> T:
        """Apply the adjoint of `avg_pool2d`: share each ``dy`` out over its window."""
        pool = _PoolChecks(self, 2, kernel_size, stride, padding, 1, ceil_mode)
        return pool.avg_backprop(self._avg_pool2d_backprop, out, dy, input_shape, count_include_pad)

    @abstractmethod
    def _avg_pool2d(self, out: T, x: T, window: Window, count_include_pad: bool) -> None: ...

    def _avg_pool2d_backprop(self, out: T, dy: T, window: Window, count_include_pad: bool) -> None:
        raise Unsupported(f"{self.name} has no avg_pool2d_backprop")


class AvgPool3d(Backend[T]):
    """The mean of each window over volumes ``(N, C, D, H, W)``."""

    @kernel(from_hook=_ceil_mode)
    def avg_pool3d(
        self,
        x: T,
        kernel_size: PerAxis,
        *,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        out: T | None = None,
    ) -> T:
        """Return each window's sum, divided by the number of elements that it counts."""
        pool = _PoolChecks(self, 3, kernel_size, stride, padding, 1, ceil_mode)
        counted = flag("avg_pool3d", "count_include_pad", count_include_pad)
        return pool.forward("avg_pool3d", self._avg_pool3d, out, x, counted)

    @kernel(optional=True, from_hook=_ceil_mode)
    def avg_pool3d_backprop(
        self,
        dy: T,
        input_shape: Shape,
        kernel_size: PerAxis,
        *,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        out: T | None = None,
    ) -> T:
        """Apply the adjoint of `avg_pool3d`: share each ``dy`` out over its window."""
        pool = _PoolChecks(self, 3, kernel_size, stride, padding, 1, ceil_mode)
        return pool.avg_backprop(self._avg_pool3d_backprop, out, dy, input_shape, count_include_pad)

    @abstractmethod
    def _avg_pool3d(self, out: T, x: T, window: Window, count_include_pad: bool) -> None: ...

    def _avg_pool3d_backprop(self, out: T, dy: T, window: Window, count_include_pad: bool) -> None:
        raise Unsupported(f"{self.name} has no avg_pool3d_backprop")


@dataclass
class _PoolChecks(Generic[T]):
    """The checks of each pass, for any number of spatial axes."""

    backend: Backend[T]
    axes: int
    kernel: PerAxis
    stride: PerAxis | None
    padding: Padding
    dilation: PerAxis
    ceil_mode: bool

    def forward(self, op: str, hook: Callable[..., None], out: T | None, x: T, *options: bool) -> T:
        call = CheckedCall(self.backend, op, x=x)
        window, shape = self._resolve(op, x.shape)
        out = call.output(out, shape)
        hook(out, call.input(x), window, *options)
        return out

    def with_indices(self, hook: Callable[..., None], out: tuple[T, T] | None, x: T) -> tuple[T, T]:
        call = CheckedCall(self.backend, f"max_pool{self.axes}d_with_indices", x=x)
        window, shape = self._resolve(call.op, x.shape)
        y, indices = call.several(out, 2)
        y, indices = call.output(y, shape, "out[0]"), call.output(indices, shape, "out[1]", INT64)
        hook(y, indices, call.input(x), window)
        return y, indices

    def max_backprop(
        self, hook: Callable[..., None], out: T | None, dy: T, x: T, indices: T | None
    ) -> T:
        call = CheckedCall(self.backend, f"max_pool{self.axes}d_backprop", dy=dy, x=x)
        window, shape = self._resolve(call.op, x.shape)
        call.shaped("dy", dy, shape, "like the forward output")
        out = call.output(out, x.shape)
        if indices is not None:
            size = math.prod(x.shape[2:])
            indices = call.positions("indices", indices, shape, size, "the spatial lengths of x")
        hook(out, call.input(dy), call.input(x), indices, window)
        return out

    def avg_backprop(
        self,
        hook: Callable[..., None],
        out: T | None,
        dy: T,
        input_shape: Shape,
        count_include_pad: bool,
    ) -> T:
        call = CheckedCall(self.backend, f"avg_pool{self.axes}d_backprop", dy=dy)
        input_shape = shape_of(call.op, "input_shape", input_shape)
        window, shape = self._resolve(call.op, input_shape)
        call.shaped("dy", dy, shape, "like the forward output")
        out = call.output(out, input_shape)
        hook(out, call.input(dy), window, flag(call.op, "count_include_pad", count_include_pad))
        return out

    def _resolve(self, op: str, x: Shape) -> tuple[Window, Shape]:
        """Return the window and the forward output's shape."""
        check_layout(op, "x", x, self.axes)
        return pooling_geometry(
            op, x, self.kernel, self.stride, self.padding, self.dilation, self.ceil_mode
        )


def pooling_geometry(
    op: str,
    x: Shape,
    kernel: PerAxis,
    stride: PerAxis | None,
    padding: Padding,
    dilation: PerAxis,
    ceil_mode: bool,
) -> tuple[Window, Shape]:
    """Return the window and the result's shape, for ``x`` of ``(N, C, *spatial)``."""
    ceil_mode = flag(op, "ceil_mode", ceil_mode)
    window, size = resolve_window(
        op, x[2:], kernel, stride, padding, dilation, ceil_mode=ceil_mode, pooling=True
    )
    return window, x[:2] + size
