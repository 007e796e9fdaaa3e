"""Pooling."""

import math

from nativenn import traits
from nativenn._arguments import Shape
from nativenn.backends.native._base import Array, Native
from nativenn.backends.native.pool import _pool
from nativenn.backends.native.resample import _resample
from nativenn.backends.native.resample._taps import averages
from nativenn.traits import Window

_MUCH_OVERLAP = 25  # windows per input, from which one axis at a time is quicker
_MOST_TAPS = 1 << 14  # of all windows along an axis, which are then kept in a table


class NativePool(
    Native,
    traits.MaxPool2d[Array],
    traits.MaxPool3d[Array],
    traits.AvgPool2d[Array],
    traits.AvgPool3d[Array],
):
    def _max_pool2d(self, out: Array, x: Array, window: Window) -> None:
        _pool.pool(
            self._engine, out.ravel(), x.ravel(), None, None, _pool.MAX, x.shape, out.shape, window
        )

    def _max_pool2d_with_indices(
        self, out: Array, indices: Array, x: Array, window: Window
    ) -> None:
        _pool.pool(
            self._engine,
            out.ravel(),
            x.ravel(),
            None,
            indices.ravel(),
            _pool.MAX_INDICES,
            x.shape,
            out.shape,
            window,
        )

    def _max_pool2d_backprop(
        self, out: Array, dy: Array, x: Array, indices: Array | None, window: Window
    ) -> None:
        if indices is None:
            _pool.pool(
                self._engine,
                out.ravel(),
                x.ravel(),
                dy.ravel(),
                None,
                _pool.MAX_BACKWARD,
                x.shape,
                dy.shape,
                window,
            )
        else:
            planes = x.shape[0] * x.shape[1]
            _pool.unpool(self._engine, out.ravel(), dy.ravel(), indices.ravel(), planes)

    def _avg_pool2d(self, out: Array, x: Array, window: Window, count_include_pad: bool) -> None:
        self._average(out, x, window, count_include_pad, backward=False)

    def _avg_pool2d_backprop(
        self, out: Array, dy: Array, window: Window, count_include_pad: bool
    ) -> None:
        self._average(out, dy, window, count_include_pad, backward=True)

    def _average(
        self, out: Array, source: Array, window: Window, count_padding: bool, *, backward: bool
    ) -> None:
        x, y = (out.shape, source.shape) if backward else (source.shape, out.shape)
        target, flat = out.ravel(), source.ravel()
        if not _is_better_by_axes(x, y, window):
            inputs, dy = (None, flat) if backward else (flat, None)
            kind = _pool.MEAN_BACKWARD if backward else _pool.MEAN
            _pool.pool(self._engine, target, inputs, dy, None, kind, x, y, window, count_padding)
            return
        axes = zip(x[2:], y[2:], window.kernel, window.stride, window.padding, strict=True)
        matrices = [averages(*axis, count_padding, backward, out.dtype) for axis in axes]
        sizes, out_sizes = source.shape[2:], out.shape[2:]
        _resample.resample(self._engine, target, flat, sizes, out_sizes, matrices, False)

    # The kernels take either number of spatial axes.
    _max_pool3d = _max_pool2d
    _max_pool3d_with_indices = _max_pool2d_with_indices
    _max_pool3d_backprop = _max_pool2d_backprop
    _avg_pool3d = _avg_pool2d
    _avg_pool3d_backprop = _avg_pool2d_backprop


def _is_better_by_axes(x: Shape, y: Shape, window: Window) -> bool:
    """Return whether to average along one axis at a time, as interpolation does."""
    if math.prod(window.kernel) < _MUCH_OVERLAP:
        return False
    taps = [m * kernel for m, kernel in zip(y[2:], window.kernel, strict=True)]
    return math.prod(taps) >= _MUCH_OVERLAP * math.prod(x[2:]) and max(taps) <= _MOST_TAPS
