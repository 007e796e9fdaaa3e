"""Checks of what channels-last operations apply to their results: a residual, and then a clip."""

import math

from nativenn._arguments import Shape, real, sequence
from nativenn.traits._call import Call, T

Clip = tuple[float, float]

NO_CLIP = (-math.inf, math.inf)


def check_clip(call: Call, clip: Clip | None) -> Clip:
    """Return ``(low, high)``, which for ``None`` hold every number."""
    if clip is None:
        return NO_CLIP
    low, high = (real(call.op, "clip", limit) for limit in sequence(call.op, "clip", clip, 2))
    if not low < high:
        raise call.error(f"clip is {(low, high)}, but must be (low, high) with low < high")
    return low, high


def given_clip(clip: Clip) -> Clip | None:
    """Return a hook's ``clip`` as a caller would give it."""
    return None if clip == NO_CLIP else clip


def check_residual(call: Call, residual: T | None, shape: Shape) -> None:
    """Require no residual, or one of the result's type and shape."""
    if residual is not None:
        call.floating("residual", residual)
        call.shaped("residual", residual, shape, "like the result")


def optional_input(call: Call, t: T | None, *, in_place: bool = False) -> T | None:
    """As `Call.input`, for a tensor that may be left out."""
    return None if t is None else call.input(t, in_place=in_place)
