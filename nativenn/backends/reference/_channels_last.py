"""What the operations with channels last add to those with channels first."""

import numpy as np

from nativenn.backends.reference._ieee import maximum, minimum
from nativenn.backends.reference._storage import Array, apply
from nativenn.traits._epilogue import Clip


def channels_first(t: Array) -> Array:
    """Return a view that has the last axis as axis 1."""
    return np.moveaxis(t, -1, 1)


def finish(out: Array, y: Array, residual: Array | None, clip: Clip) -> None:
    """Store ``y + residual``, held within ``clip``. ``y`` is float64, and is overwritten."""
    if residual is not None:
        apply(y, lambda v, r: v + r, y, residual)
    apply(out, lambda v: minimum(maximum(v, clip[0]), clip[1]), y)
