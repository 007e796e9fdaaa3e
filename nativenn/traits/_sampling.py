"""The geometry of interpolation: which inputs each output blends, and with what weights."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import Shape

_KEYS_A = -0.75


def shrinking_first(source: Shape, target: Shape) -> list[int]:
    """Order the spatial axes so that no pass makes a tensor larger than both of the two ends."""
    return sorted(range(2, len(source)), key=lambda axis: target[axis] / source[axis])


def table(n: int, m: int, mode: str, align_corners: bool) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the indices and the weights, each ``(taps, m)``, that take length ``n`` to ``m``."""
    o = np.arange(m, dtype=np.int64)
    if mode == "nearest":
        return (o * n // m)[None], np.ones((1, m))
    # Integer division splits each coordinate exactly, however long the axis.
    scaled, unit = (o * (n - 1), max(m - 1, 1)) if align_corners else ((2 * o + 1) * n - m, 2 * m)
    if mode == "linear":
        scaled = scaled.clip(0, (n - 1) * unit)
    floor, rest = np.divmod(scaled, unit)
    reach = {"linear": 1, "cubic": 2, "lanczos3": 3}[mode]
    steps = np.arange(1 - reach, 1 + reach)[:, None]
    indices, t = floor + steps, np.abs(steps * unit - rest) / unit
    if mode == "linear":
        weights = 1 - t
    elif mode == "cubic":
        near = (t - 1) * (((_KEYS_A + 2) * t - 1) * t - 1)
        weights = np.where(t <= 1, near, _KEYS_A * (t - 1) * (t - 2) ** 2)
    else:
        # The zeros of sinc are exact, so that an output on top of an input is that input.
        weights = np.where(rest == 0, steps == 0, np.sinc(t) * np.sinc(t / 3))
        weights *= (indices >= 0) & (indices < n)
        weights /= weights.sum(0)
    return indices.clip(0, n - 1), weights
