"""Pooling, one spatial axis at a time: the maximum or sum of a box is that of its rows'."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from nativenn.backends.numpy._arrays import Array, along, at, quiet
from nativenn.backends.numpy._taps import taps
from nativenn.traits import AvgPool2d, AvgPool3d, MaxPool2d, MaxPool3d, Window

Shape = tuple[int, ...]


class Pool(MaxPool2d[Array], MaxPool3d[Array], AvgPool2d[Array], AvgPool3d[Array]):
    @quiet
    def _max_pool3d(self, out: Array, x: Array, window: Window) -> None:
        if out.size:
            out[...] = _reduce(np.maximum, x.dtype.type(-np.inf), x, out.shape, window)

    @quiet
    def _max_pool3d_with_indices(
        self, out: Array, indices: Array, x: Array, window: Window
    ) -> None:
        if out.size:
            out[...], indices[...] = _winners(x, out.shape, window)

    @quiet
    def _max_pool3d_backprop(
        self, out: Array, dy: Array, x: Array, indices: Array | None, window: Window
    ) -> None:
        if not out.size:
            return
        if indices is None:
            _, indices = _winners(x, dy.shape, window)
        planes = np.arange(0, x.size, math.prod(x.shape[2:]))[:, None]
        positions = planes + indices.reshape(len(planes), -1)
        out[...] = np.bincount(positions.ravel(), dy.ravel(), x.size).reshape(x.shape)

    @quiet
    def _avg_pool3d(self, out: Array, x: Array, window: Window, count_include_pad: bool) -> None:
        if out.size:
            sums = _reduce(np.add, np.float64(0), x, out.shape, window)
            out[...] = sums / _divisors(x.shape, out.shape, window, count_include_pad)

    @quiet
    def _avg_pool3d_backprop(
        self, out: Array, dy: Array, window: Window, count_include_pad: bool
    ) -> None:
        if not out.size:
            return
        shares = dy / _divisors(out.shape, dy.shape, window, count_include_pad)
        for axis in range(2, out.ndim):
            spread = np.zeros(out.shape[: axis + 1] + dy.shape[axis + 1 :])
            for outputs, inputs in _slices(axis, out.shape, dy.shape, window):
                spread[inputs] += shares[outputs]
            shares = spread
        out[...] = shares

    _max_pool2d = _max_pool3d
    _max_pool2d_with_indices = _max_pool3d_with_indices
    _max_pool2d_backprop = _max_pool3d_backprop
    _avg_pool2d = _avg_pool3d
    _avg_pool2d_backprop = _avg_pool3d_backprop


def _slices(axis: int, x: Shape, y: Shape, window: Window) -> Iterator[tuple[Any, Any]]:
    """Yield, for each tap along a tensor's ``axis``, the outputs it feeds and what it reads."""
    for tap in taps(window, axis - 2, x[axis], y[axis]):
        yield at(axis, tap.outputs), at(axis, tap.inputs)


def _reduce(combine: np.ufunc, start: np.generic, x: Array, y: Shape, window: Window) -> Array:
    """Combine each window's elements, in the type of ``start``."""
    for axis in reversed(range(2, x.ndim)):
        result = np.full(x.shape[:axis] + y[axis:], start)
        for outputs, inputs in _slices(axis, x.shape, y, window):
            combine(result[outputs], x[inputs], out=result[outputs])
        x = result
    return x


def _winners(x: Array, y: Shape, window: Window) -> tuple[Array, Array]:
    """Return each window's maximum and its position. The last axis goes first, as in C order."""
    positions = np.broadcast_to(np.arange(math.prod(x.shape[2:])).reshape(x.shape[2:]), x.shape)
    for axis in reversed(range(2, x.ndim)):
        best = np.full(x.shape[:axis] + y[axis:], -np.inf, x.dtype)
        found = np.full(best.shape, -1, np.int64)
        for outputs, inputs in _slices(axis, x.shape, y, window):
            wins = (x[inputs] > best[outputs]) | np.isnan(x[inputs]) | (found[outputs] < 0)
            best[outputs] = np.where(wins, x[inputs], best[outputs])
            found[outputs] = np.where(wins, positions[inputs], found[outputs])
        x, positions = best, found
    return x, positions


def _divisors(x: Shape, y: Shape, window: Window, count_include_pad: bool) -> Array:
    """Return how many elements each window's average counts."""
    divisors: Array = np.ones(y[2:])
    for axis, (before, after) in enumerate(window.padding):
        length = x[axis + 2]
        low, high = (-before, length + after) if count_include_pad else (0, length)
        starts = np.arange(y[axis + 2], dtype=np.int64) * window.stride[axis] - before
        counts = np.minimum(starts + window.kernel[axis], high) - np.maximum(starts, low)
        divisors *= along(counts, axis, divisors.ndim)
    return divisors
