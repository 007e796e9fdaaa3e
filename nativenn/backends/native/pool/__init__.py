"""Pooling."""

import math

from nativenn import traits
from nativenn.backends.native._base import Array, Native
from nativenn.backends.native.pool import _pool
from nativenn.backends.native.resample import _resample
from nativenn.backends.native.resample._taps import averages
from nativenn.backends.native.runtime._engine import Engine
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
        _pool.pool(self._engine, out, x, None, None, _pool.MAX, window)

    def _max_pool2d_with_indices(
        self, out: Array, indices: Array, x: Array, window: Window
    ) -> None:
        _pool.pool(self._engine, out, x, None, indices, _pool.MAX_INDICES, window)

    def _max_pool2d_backprop(
        self, out: Array, dy: Array, x: Array, indices: Array | None, window: Window
    ) -> None:
        if indices is None:
            _pool.pool(self._engine, out, x, dy, None, _pool.MAX_BACKWARD, window)
        else:
            _pool.unpool(self._engine, out, dy, indices)

    def _avg_pool2d(self, out: Array, x: Array, window: Window, count_include_pad: bool) -> None:
        if _is_better_by_axes(x, out, window):
            _average_by_axes(self._engine, out, x, window, count_include_pad, backward=False)
        else:
            _pool.pool(self._engine, out, x, None, None, _pool.MEAN, window, count_include_pad)

    def _avg_pool2d_backprop(
        self, out: Array, dy: Array, window: Window, count_include_pad: bool
    ) -> None:
        if _is_better_by_axes(out, dy, window):
            _average_by_axes(self._engine, out, dy, window, count_include_pad, backward=True)
        else:
            kind = _pool.MEAN_BACKWARD
            _pool.pool(self._engine, out, None, dy, None, kind, window, count_include_pad)

    # The kernels take either number of spatial axes.
    _max_pool3d = _max_pool2d
    _max_pool3d_with_indices = _max_pool2d_with_indices
    _max_pool3d_backprop = _max_pool2d_backprop
    _avg_pool3d = _avg_pool2d
    _avg_pool3d_backprop = _avg_pool2d_backprop


def _is_better_by_axes(x: Array, y: Array, window: Window) -> bool:
    """Return whether to average along one axis at a time, as interpolation does."""
    taps = math.prod(window.kernel)
    if taps < _MUCH_OVERLAP or taps * y.size < _MUCH_OVERLAP * x.size or not x.size:
        return False
    return all(m * k <= _MOST_TAPS for m, k in zip(y.shape[2:], window.kernel, strict=True))


def _average_by_axes(
    engine: Engine, out: Array, source: Array, window: Window, count_padding: bool, backward: bool
) -> None:
    sizes, out_sizes = source.shape[2:], out.shape[2:]
    x, y = (out_sizes, sizes) if backward else (sizes, out_sizes)
    axes = zip(x, y, window.kernel, window.stride, window.padding, strict=True)
    matrices = [averages(*axis, count_padding, backward, out.dtype) for axis in axes]
    _resample.resample(engine, out, source, matrices, False)
