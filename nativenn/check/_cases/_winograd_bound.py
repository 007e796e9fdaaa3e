"""The bound of Winograd's passes.

The transforms mix all the pixels of a tile and all the taps of a filter, and rely on what does not
belong to a result to cancel. So each term of the direct sum counts as if its pixel were the largest
of its channel in any tile that could hold the result.
"""

from functools import partial
from types import SimpleNamespace

import numpy as np

from nativenn._arguments import Shape
from nativenn.check._cases._channels_last import clip_rounding, unpacked
from nativenn.check._cases._operation import Results, vectorised
from nativenn.check._cases._windows import resolve
from nativenn.check._judging.rounding import Array, Rounding, size

# A tile has up to four results along an axis, so it reads three pixels beyond the window of one.
_REACH = 3
# For each kernel length: the rounding units of the transforms, and how much they magnify those of
# the sum between them. Tiles of 4 use a third to a half of each on their worst inputs, which have
# filters of one tap, and random signs in one channel or the same value in 512.
_UNITS = {3: (256, 4), 5: (2048, 8)}
# No value on the way is this many times larger, or smaller, than those that it is made of.
_RANGE = 2.0**16


def winograd_bound(which: str, r: Rounding, call: SimpleNamespace, want: Results) -> Array:
    """Bound the pass ``which``, and leave open what a wild value may spread to."""
    call, shape = unpacked(call), want["out"].shape
    if which == "backward_filter":
        image, other, kernel, terms = call.x, call.dy, shape[2:], call.dy[..., :1].size
    else:
        image, other = call.x if which == "forward" else call.dy, call.w
        kernel, terms = other.shape[2:], image.shape[3]
    contract = partial(_contract, which, kernel, call.padding, shape)

    magnitude = contract(size(image) + _RANGE * r.tiny, size(other) + _RANGE * r.tiny)
    for name in ("bias", "residual"):
        if getattr(call, name, None) is not None:
            magnitude = magnitude + size(getattr(call, name))
    transforms, gain = _UNITS[max(kernel)]
    bound = r.steps(transforms + gain * r.growth(terms), magnitude, _RANGE * magnitude)
    bound = bound + _RANGE * terms * r.tiny + clip_rounding(r, call)

    wild = [~(np.abs(t) < r.huge / _RANGE) for t in (image, other)]
    if not any(map(np.any, wild)):
        return np.asarray(bound)
    reached = contract(1.0 * wild[0], np.ones_like(other)) > 0
    reached = reached | (contract(np.ones_like(image), 1.0 * wild[1], outside=1.0) > 0)
    return np.where(reached & ~_surely_not_finite(which, call, shape, image, other), np.inf, bound)


def _contract(
    which: str,
    kernel: Shape,
    padding: object,
    shape: Shape,
    image: Array,
    other: Array,
    outside: float = 0.0,
) -> Array:
    """Sum the largest pixels within reach times ``other``, for a result of ``shape``."""
    lengths = (shape if which == "backward_input" else image.shape)[1:3]
    window, outputs = resolve(lengths, kernel, {"padding": padding})
    for axis, ((before, _), taps) in enumerate(zip(window.padding, kernel, strict=True)):
        if which == "backward_input":
            image = _largest(image, axis + 1, before - taps + 1, taps, lengths[axis], outside)
        else:
            image = _largest(image, axis + 1, -before, taps, outputs[axis], outside)
    if which == "backward_filter":
        return np.tensordot(other, image, ((0, 1, 2), (0, 1, 2)))[..., None, None]
    return np.tensordot(image, other.sum((2, 3)), (3, 1 if which == "forward" else 0))


def _largest(t: Array, axis: int, start: int, kernel: int, count: int, outside: float) -> Array:
    """Return the maxima within reach of ``count`` windows, of which the first is at ``start``."""
    t = t.swapaxes(0, axis)
    largest = np.full((count, *t.shape[1:]), outside)
    reach = _REACH if kernel > 1 else 0
    for shift in range(start - reach, start + kernel + reach):
        first, stop = max(0, -shift), min(count, len(t) - shift)
        if first < stop:
            np.maximum(
                largest[first:stop], t[first + shift : stop + shift], out=largest[first:stop]
            )
    return largest.swapaxes(0, axis)


def _surely_not_finite(
    which: str, call: SimpleNamespace, shape: Shape, image: Array, other: Array
) -> Array:
    """Return where the direct sum has a term that no clip makes finite."""
    clipped = getattr(call, "clip", None) is not None
    a, b = (1.0 * (np.isnan(t) if clipped else ~np.isfinite(t)) for t in (image, other))
    name, rest = ("conv2d_nhwc", ()) if which == "forward" else (f"conv2d_nhwc_{which}", (shape,))
    direct = partial(getattr(vectorised(), name), padding=call.padding)
    return np.asarray(direct(a, np.ones_like(b), *rest) + direct(np.ones_like(a), b, *rest) > 0)
