"""Carrying cases and bounds over from channels-first operations to channels-last ones."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from nativenn.check._judging.rounding import Rounding, size
from nativenn.traits._kernel import Arguments
from nativenn.traits.channels_last import LANES

_IMAGES = ("x", "dy", "residual")


def moved(arguments: Arguments) -> Arguments:
    """Return the arguments of a channels-first call with the channels last."""
    return _with_axis_moved(arguments, 1, -1)


def as_first(call: SimpleNamespace, **changes: Any) -> SimpleNamespace:
    """Return a channels-last call, after ``changes``, with channels first and plain filters."""
    return SimpleNamespace(**_with_axis_moved(vars(unpacked(call)) | changes, -1, 1))


def unpacked(call: SimpleNamespace) -> SimpleNamespace:
    """Return a call with plain filters in place of packed ones."""
    if not hasattr(call, "w") or call.w.ndim == 4:
        return call
    w = np.moveaxis(call.w, -1, 1).reshape(len(call.w) * LANES, *call.w.shape[1:4])
    return SimpleNamespace(**vars(call) | {"w": w[: call.filters]})


def clip_rounding(r: Rounding, call: SimpleNamespace) -> float:
    """Return how far the limits of a call's clip move when they are rounded to its type."""
    if getattr(call, "clip", None) is None or not r.single:
        return 0.0
    limits = np.array(call.clip, np.float64)
    return float(size(limits.astype(np.float32) - limits).max())


def _with_axis_moved(arguments: Arguments, source: int, target: int) -> Arguments:
    changed = dict(arguments)
    for name in _IMAGES:
        if arguments.get(name) is not None:
            changed[name] = np.ascontiguousarray(np.moveaxis(arguments[name], source, target))
    if "input_shape" in arguments:
        lengths = list(arguments["input_shape"])
        lengths.insert(target % len(lengths), lengths.pop(source))
        changed["input_shape"] = tuple(lengths)
    return changed
