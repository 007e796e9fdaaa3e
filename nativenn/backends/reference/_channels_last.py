"""What the operations with channels last add to those with channels first."""

import math
from collections.abc import Iterator

import numpy as np

from nativenn.backends.reference._ieee import maximum, minimum
from nativenn.backends.reference._storage import Array, apply
from nativenn.backends.reference._windows import windows
from nativenn.traits import Window
from nativenn.traits._epilogue import Clip


def channels_first(t: Array) -> Array:
    """Return a view that has the last axis as axis 1."""
    return np.moveaxis(t, -1, 1)


def finish(out: Array, y: Array, residual: Array | None, clip: Clip) -> None:
    """Store ``y + residual``, clipped to ``clip``. ``y`` is float64, and is overwritten."""
    if residual is not None:
        apply(y, lambda v, r: v + r, y, residual)
    apply(out, lambda v: minimum(maximum(v, clip[0]), clip[1]), y)


def window_pixels(x: Array, out: Array, window: Window | None) -> Iterator[list[int | None]]:
    """Yield the row of ``x`` that each tap reads, or ``None`` in the padding, for each result.

    With no window, each row of the result reads its own.
    """
    if window is None or not x.size:
        for row in range(math.prod(out.shape[:-1])):
            yield [row] if x.size else []
        return
    each = list(map(dict, windows(window, x.shape[1:3], out.shape[1:3])))
    taps = range(math.prod(window.kernel))
    for first in range(0, math.prod(x.shape[:3]), math.prod(x.shape[1:3])):
        for reads in each:
            yield [first + reads[tap] if tap in reads else None for tap in taps]
