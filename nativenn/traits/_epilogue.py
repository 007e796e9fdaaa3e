"""What fused operations apply to their results: a bias, a residual, and an activation or a clip."""

import math
from typing import Any

from nativenn._arguments import Shape, choice, real, sequence
from nativenn.traits._call import CheckedCall, T, require_shape

ACTIVATIONS = (None, "relu")

Clip = tuple[float, float]

NO_CLIP = (-math.inf, math.inf)


def check_clip(call: CheckedCall, clip: Clip | None) -> Clip:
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


def check_residual(call: CheckedCall, residual: T | None, shape: Shape) -> None:
    """Require no residual, or one of the result's type and shape."""
    if residual is not None:
        call.floating("residual", residual)
        call.shaped("residual", residual, shape, "like the result")


def check_bias_shape(op: str, bias: Shape, channels: int) -> None:
    """Require one bias for each channel of the result."""
    require_shape(op, "bias", bias, (channels,), "to match the first axis of w")


def check_epilogue(
    call: CheckedCall, bias: T | None, activation: str | None, channels: int
) -> None:
    """Check a bias and an activation, either of which may be absent."""
    choice(call.op, "activation", activation, ACTIVATIONS)
    if bias is not None:
        call.floating("bias", bias)
        check_bias_shape(call.op, bias.shape, channels)


def apply_epilogue(backend: Any, out: T, bias: T | None, activation: str | None) -> None:
    """Finish a fused operation on a backend that has `Bias` and `ReLU`."""
    if bias is not None:
        backend._bias_add(out, bias, 1)
    if activation:
        backend._relu(out, out)
