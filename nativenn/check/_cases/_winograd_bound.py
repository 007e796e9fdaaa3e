"""The bound of Winograd's passes, which is the smaller of two.

The transforms mix all the pixels of a tile and all the taps of a filter, and rely on what does not
belong to a result to cancel. So in the first bound, each term of the direct sum counts as if its
pixel were the largest of its channel in any tile that could hold the result. The second bound is
wider for ordinary values, but depends only on the pixels that the result sums. A tile with an
outlier meets it only if it is summed directly.
"""

from functools import partial
from types import SimpleNamespace

import numpy as np

from nativenn._arguments import Shape
from nativenn.check._cases._channels_last import clip_rounding, unpacked
from nativenn.check._cases._operation import vectorised
from nativenn.check._cases._windows import resolve
from nativenn.check._judging.rounding import Array, Rounding, size

# A tile has up to four results along an axis, so it reads three pixels beyond the window of one.
_REACH = 3
# For each kernel length: the rounding units of the transforms, and how much they magnify those of
# the sum between them. Tiles of 4 use a third to a half of each on their worst inputs, which have
# filters of one tap, and random signs in one channel or the same value in 512.
_TILE_UNITS = {3: (256, 4), 5: (2048, 8)}
# The rounding units of the second bound, which make 1e-4 in float32.
_WINDOW_UNITS = 1e-4 * 2**24
# No value on the way is this many times larger, or smaller, than those that it is made of.
_RANGE = 2.0**16


def winograd_bound(which: str, r: Rounding, call: SimpleNamespace, shape: Shape) -> Array:
    """Bound the results of the pass ``which``, where the direct sum's are finite."""
    call = unpacked(call)
    if which == "backward_filter":
        image, other, kernel, terms = call.x, call.dy, shape[2:], call.dy[..., :1].size
    else:
        image = call.x if which == "forward" else call.dy
        other, kernel, terms = call.w, call.w.shape[2:], image.shape[3]
    image, other = size(image) + _RANGE * r.tiny, size(other) + _RANGE * r.tiny
    addends = (getattr(call, name, None) for name in ("bias", "residual"))
    added = sum(size(addend) for addend in addends if addend is not None)

    transforms, gain = _TILE_UNITS[max(kernel)]
    in_reach = _terms_in_reach(which, kernel, call.padding, shape, image, other) + added
    by_tile = r.steps(transforms + gain * r.growth(terms), in_reach, _RANGE * in_reach)
    in_window = _terms_in_window(which, kernel, call.padding, shape, image, other) + added
    bound = np.minimum(by_tile, r.steps(_WINDOW_UNITS, in_window))
    return np.asarray(bound + _RANGE * terms * r.tiny + clip_rounding(r, call))


def _terms_in_window(
    which: str, kernel: Shape, padding: object, shape: Shape, image: Array, other: Array
) -> Array:
    """Sum each result's own terms, with each weight as the largest that this result has.

    In the filter gradient, each factor counts as the largest of its pixel.
    """
    name = "conv2d_nhwc" if which == "forward" else f"conv2d_nhwc_{which}"
    direct = partial(getattr(vectorised(), name), padding=padding)
    if which == "backward_filter":
        x, dy = (t.max(3, keepdims=True, initial=0.0) for t in (image, other))
        return np.asarray(direct(x, dy, (1, 1, *kernel)))
    pixels, ones = image.sum(3, keepdims=True), np.ones((1, 1, *kernel))
    if which == "forward":
        return np.asarray(direct(pixels, ones) * other.max((1, 2, 3), initial=0.0))
    return np.asarray(direct(pixels, ones, (*shape[:3], 1)) * other.max((0, 2, 3), initial=0.0))


def _terms_in_reach(
    which: str, kernel: Shape, padding: object, shape: Shape, image: Array, other: Array
) -> Array:
    """Sum the largest pixels within reach times ``other``, for a result of ``shape``."""
    lengths = (shape if which == "backward_input" else image.shape)[1:3]
    window, outputs = resolve(lengths, kernel, {"padding": padding})
    for axis, ((before, _), taps) in enumerate(zip(window.padding, kernel, strict=True)):
        if which == "backward_input":
            image = _largest(image, axis + 1, before - taps + 1, taps, lengths[axis])
        else:
            image = _largest(image, axis + 1, -before, taps, outputs[axis])
    if which == "backward_filter":
        return np.tensordot(other, image, ((0, 1, 2), (0, 1, 2)))[..., None, None]
    return np.tensordot(image, other.sum((2, 3)), (3, 1 if which == "forward" else 0))


def _largest(t: Array, axis: int, start: int, kernel: int, count: int) -> Array:
    """Return the maxima within reach of ``count`` windows, of which the first is at ``start``."""
    t = t.swapaxes(0, axis)
    largest = np.zeros((count, *t.shape[1:]))
    reach = _REACH if kernel > 1 else 0
    for shift in range(start - reach, start + kernel + reach):
        first, stop = max(0, -shift), min(count, len(t) - shift)
        if first < stop:
            np.maximum(
                largest[first:stop], t[first + shift : stop + shift], out=largest[first:stop]
            )
    return largest.swapaxes(0, axis)
