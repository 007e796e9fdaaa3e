"""Convolution as matrix products over im2col columns, for any number of spatial axes."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from nativenn.backends.numpy._arrays import Array, product, quiet
from nativenn.backends.numpy._taps import taps
from nativenn.traits import Conv2d, Conv3d, Im2col, Window

# Samples are taken in runs whose columns have about this many elements, whatever the batch size.
_COLUMN_ELEMENTS = 2**21
# Up to this many taps are added in the tensors' own type, and more in float64.
_SHORT_SUM = 128


class Conv(Conv2d[Array], Conv3d[Array], Im2col[Array]):
    def _conv3d_forward(self, out: Array, x: Array, w: Array, window: Window, groups: int) -> None:
        convolve(out, x, w, window, groups)

    def _conv3d_backward_input(
        self, out: Array, dy: Array, w: Array, window: Window, groups: int
    ) -> None:
        input_gradient(out, dy, w, window, groups)

    def _conv3d_backward_filter(
        self, out: Array, x: Array, dy: Array, window: Window, groups: int
    ) -> None:
        filter_gradient(out, x, dy, window, groups)

    _conv2d_forward = _conv3d_forward
    _conv2d_backward_input = _conv3d_backward_input
    _conv2d_backward_filter = _conv3d_backward_filter

    def _im2col(self, out: Array, x: Array, window: Window) -> None:
        if out.size:
            _gather(out, x, window)

    @quiet
    def _col2im(self, out: Array, cols: Array, window: Window) -> None:
        if out.size:
            _scatter(out, cols, window)


@quiet
def convolve(out: Array, x: Array, w: Array, window: Window, groups: int) -> None:
    if not (out.size and w.size):
        out.fill(0)
        return
    filters = w.reshape(groups, len(w) // groups, -1)
    for run in _runs(x, out, window):
        y = out[run].swapaxes(0, 1)
        y[...] = product(filters, _columns(x[run], out, window, groups)).reshape(y.shape)


@quiet
def input_gradient(out: Array, dy: Array, w: Array, window: Window, groups: int) -> None:
    if not (out.size and dy.size):
        out.fill(0)
        return
    filters = w.reshape(groups, len(w) // groups, -1).swapaxes(1, 2)
    for run in _runs(out, dy, window):
        columns = product(filters, _rows(dy[run], groups))
        _scatter(out[run], _by_sample(columns, out[run], dy, window), window)


@quiet
def filter_gradient(out: Array, x: Array, dy: Array, window: Window, groups: int) -> None:
    total = np.zeros(out.shape)
    if out.size and dy.size:
        for run in _runs(x, dy, window):
            columns = _columns(x[run], dy, window, groups)
            total += product(_rows(dy[run], groups), columns.swapaxes(1, 2)).reshape(out.shape)
    out[...] = total


def _runs(x: Array, y: Array, window: Window) -> Iterator[slice]:
    """Cut the batch into runs of samples whose columns fit the budget."""
    step = max(1, _COLUMN_ELEMENTS // math.prod((x.shape[1], *window.kernel, *y.shape[2:])))
    return (slice(start, start + step) for start in range(0, len(x), step))


def _rows(y: Array, groups: int) -> Array:
    """Lay outputs out as ``(groups, filters per group, N * windows)``."""
    return y.swapaxes(0, 1).reshape(groups, y.shape[1] // groups, -1)


def _columns(x: Array, y: Array, window: Window, groups: int) -> Array:
    """Lay the windows of ``x`` out as ``(groups, channels per group * taps, N * windows)``."""
    depth = x.shape[1] // groups * math.prod(window.kernel)
    columns = np.empty((groups, depth, len(x) * math.prod(y.shape[2:])), x.dtype)
    _gather(_by_sample(columns, x, y, window), x, window)
    return columns


def _by_sample(columns: Array, x: Array, y: Array, window: Window) -> Array:
    """View such columns as ``(N, C, *kernel, *windows)``."""
    unfolded = columns.reshape(x.shape[1], *window.kernel, len(x), *y.shape[2:])
    return np.moveaxis(unfolded, 1 + len(window.kernel), 0)


def _blocks(cols: Array, x: Array, window: Window) -> Iterator[tuple[Any, Any]]:
    """Yield, tap by tap, a subscript of ``cols`` and the subscript of ``x`` that it holds."""
    sizes = zip(x.shape[2:], cols.shape[x.ndim :], strict=True)
    for tap in itertools.product(*(taps(window, axis, *size) for axis, size in enumerate(sizes))):
        numbers, outputs, inputs = zip(*tap, strict=True)
        yield (..., *numbers, *outputs), (..., *inputs)


def _gather(cols: Array, x: Array, window: Window) -> None:
    if any(before or after for before, after in window.padding):
        cols.fill(0)
    for entries, pixels in _blocks(cols, x, window):
        cols[entries] = x[pixels]


def _scatter(x: Array, cols: Array, window: Window) -> None:
    total = np.zeros(x.shape, x.dtype if math.prod(window.kernel) <= _SHORT_SUM else np.float64)
    for entries, pixels in _blocks(cols, x, window):
        total[pixels] += cols[entries]
    x[...] = total
