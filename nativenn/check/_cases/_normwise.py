"""The bound of a convolution that goes through a transform, such as Winograd's or Fourier's.

A transform mixes the pixels of a tile or of a whole plane, and relies on what does not belong to a
result to cancel. So each term counts as if its pixel were the largest of its channel and sample.
"""

import math
from types import SimpleNamespace

import numpy as np

from nativenn.check._cases._channels_last import as_first
from nativenn.check._cases._operation import Outputs
from nativenn.check._judging.rounding import Array, Rounding, size

# The rounding units of the transforms, for kernels of up to three taps a side and for longer ones.
# The transforms of volumes have one more axis, which magnifies errors again.
_UNITS, _LONG_UNITS, _VOLUME_FACTOR = 1024, 4096, 8
# The transforms magnify by this much the errors of the sum between them.
_GAIN = 4
# No intermediate value is this many times larger, or smaller, than those that it is made of.
_RANGE = 2.0**24


def normwise_bound(which: str, r: Rounding, call: SimpleNamespace, want: Outputs) -> Array:
    """Bound the pass ``which``, and leave open what NaN or an infinity may spread to."""
    out, groups = want["out"], getattr(call, "groups", 1)
    if which == "backward_filter":
        image, other, kernel, terms = call.x, call.dy, out.shape[2:], call.dy[:, :1].size
    else:
        image, other, kernel = call.x if which == "forward" else call.dy, call.w, call.w.shape[2:]
        terms = image.shape[1] // groups
    # Both are by group, and then by sample or filter, and by channel. Infinity times 0 is NaN.
    largest = _grouped(_by_plane(image).max(2, initial=0.0).T, groups).swapaxes(1, 2)
    sums = _by_plane(other).sum(2)
    if which == "backward_filter":
        magnitude = (_grouped(sums.T, groups) @ largest).reshape(out.shape[:2])
    else:
        sums = _grouped(sums, groups)
        products = largest @ (sums.swapaxes(1, 2) if which == "forward" else sums)
        magnitude = products.swapaxes(0, 1).reshape(out.shape[:2])
    magnitude = magnitude.reshape(magnitude.shape + (1,) * len(kernel))

    units = (_UNITS if max(kernel) <= 3 else _LONG_UNITS) * _VOLUME_FACTOR ** (len(kernel) - 2)
    bound = r.steps(units + _GAIN * r.growth(terms), magnitude + size(out), _RANGE * magnitude)
    bound = bound + _RANGE * r.tiny
    # What the direct sum makes NaN or infinite stays so, unless a limit can make it finite.
    limited = getattr(call, "activation", None) or getattr(call, "clip", None) is not None
    return bound if limited else np.where(np.isfinite(out), bound, 0.0)


def normwise_bound_last(which: str, r: Rounding, call: SimpleNamespace, want: Outputs) -> Array:
    """As `normwise_bound`, with channels last."""
    if which == "backward_filter":
        return normwise_bound(which, r, as_first(call), want)
    first = {"out": np.moveaxis(want["out"], 3, 1)}
    return np.moveaxis(normwise_bound(which, r, as_first(call), first), 1, 3)


def _by_plane(t: Array) -> Array:
    return np.asarray(np.abs(t).reshape(*t.shape[:2], math.prod(t.shape[2:])))


def _grouped(matrix: Array, groups: int) -> Array:
    return matrix.reshape(groups, len(matrix) // groups, matrix.shape[1])
