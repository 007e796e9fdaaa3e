"""The taps of interpolation along one axis, as a sparse matrix in compressed rows."""

from functools import lru_cache
from typing import Any

import numpy as np

from nativenn.backends.native._base import Array

_CACHED_LENGTH = 4096
_KEYS_A = -0.75


def sparse_matrix(
    n: int, m: int, mode: str, align_corners: bool, adjoint: bool, dtype: np.dtype[Any]
) -> tuple[Array, Array, Array] | None:
    """Return ``(starts, indices, weights)`` from length ``n`` to ``m``, or back if ``adjoint``.

    Equal lengths give ``None``: every mode then leaves the axis as it is.
    """
    if n == m:
        return None
    build = _build if max(n, m) <= _CACHED_LENGTH else _build.__wrapped__
    return build(n, m, mode, align_corners, adjoint, dtype)


@lru_cache(maxsize=64)
def _build(
    n: int, m: int, mode: str, align_corners: bool, adjoint: bool, dtype: np.dtype[Any]
) -> tuple[Array, Array, Array]:
    inputs, weights = _taps(n, m, mode, align_corners)
    outputs, tap = np.nonzero(weights)
    inputs, weights = inputs[outputs, tap], weights[outputs, tap]
    rows, columns, height = (inputs, outputs, n) if adjoint else (outputs, inputs, m)
    order = np.argsort(rows, kind="stable")
    starts = np.searchsorted(rows[order], np.arange(height + 1))
    return starts, columns[order], weights[order].astype(dtype)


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
