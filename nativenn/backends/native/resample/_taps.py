"""The taps of interpolation or of averaging along one axis, as a matrix in compressed rows."""

from functools import lru_cache
from typing import Any

import numpy as np

from nativenn.backends.native._base import Array

Sparse = tuple[Array, Array, Array]
"""``(starts, indices, weights)``."""

_SHORT = 4096
_LONG = 1 << 20
_KEYS_A = -0.75


def sparse_matrix(
    n: int, m: int, mode: str, align_corners: bool, adjoint: bool, dtype: np.dtype[Any]
) -> Sparse | None:
    """Return the interpolation from length ``n`` to ``m``, or back if ``adjoint``.

    Equal lengths give ``None``: every mode then leaves the axis as it is.
    """
    if n == m:
        return None
    build = _short if max(n, m) <= _SHORT else _long if max(n, m) <= _LONG else _build
    return build(n, m, mode, align_corners, adjoint, dtype)


@lru_cache(maxsize=64)
def averages(
    n: int,
    m: int,
    kernel: int,
    stride: int,
    padding: tuple[int, int],
    count_padding: bool,
    adjoint: bool,
    dtype: np.dtype[Any],
) -> Sparse | None:
    """Return the means of ``m`` windows over length ``n``, as `sparse_matrix` does."""
    if kernel == 1 and n == m:
        return None
    before, after = padding
    inputs = np.arange(m)[:, None] * min(stride, n + before) + np.arange(kernel) - before
    within = (inputs >= 0) & (inputs < n)
    counted = inputs < n + after if count_padding else within
    return _compressed(inputs, within / counted.sum(axis=1, keepdims=True), n, adjoint, dtype)


def _build(
    n: int, m: int, mode: str, align_corners: bool, adjoint: bool, dtype: np.dtype[Any]
) -> Sparse:
    return _compressed(*_taps(n, m, mode, align_corners), n, adjoint, dtype)


# A long signal's taps take megabytes, so only one layer's two passes are kept.
_short, _long = lru_cache(maxsize=64)(_build), lru_cache(maxsize=2)(_build)


def _compressed(
    inputs: Array, weights: Array, n: int, adjoint: bool, dtype: np.dtype[Any]
) -> Sparse:
    """Return the matrix whose taps are given with one row per output, less those that weigh 0."""
    kept = weights != 0
    counts, columns, weights = kept.sum(axis=1), inputs[kept], weights[kept].astype(dtype)
    if adjoint:
        outputs, order = np.repeat(np.arange(len(kept)), counts), np.argsort(columns, kind="stable")
        counts, columns, weights = np.bincount(columns, minlength=n), outputs[order], weights[order]
    starts = np.concatenate([[0], np.cumsum(counts)])
    return starts.astype(np.intp, copy=False), columns.astype(np.intp, copy=False), weights


def _taps(n: int, m: int, mode: str, align_corners: bool) -> tuple[Array, Array]:
    """Return the index and the weight of each tap, with one row per output."""
    o = np.arange(m)[:, None]
    if mode == "nearest":
        return o * n // m, np.ones((m, 1))
    # Positions stay exact fractions until they are split, so none lands on the wrong side of a tap.
    top, bottom = (o * (n - 1), max(m - 1, 1)) if align_corners else ((2 * o + 1) * n - m, 2 * m)
    if mode == "linear":
        top = np.clip(top, 0, (n - 1) * bottom)
    radius = {"linear": 1, "cubic": 2, "lanczos3": 3}[mode]
    indices = top // bottom + np.arange(1 - radius, radius + 1)
    gap = np.abs(indices * bottom - top)
    t, rest = gap / bottom, (bottom - gap) / bottom
    if mode == "linear":
        weights = rest
    elif mode == "cubic":
        near = rest * (1 + t - (_KEYS_A + 2) * t * t)
        weights = np.where(t <= 1, near, -_KEYS_A * rest * ((2 * bottom - gap) / bottom) ** 2)
    else:
        on_zero = (gap % bottom == 0) & (gap > 0)
        dropped = on_zero | (indices < 0) | (indices >= n)
        weights = np.where(dropped, 0, np.sinc(t) * np.sinc(t / 3))
        weights /= weights.sum(axis=1, keepdims=True)
    return np.clip(indices, 0, n - 1), weights
