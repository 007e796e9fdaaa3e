"""Channels-last tensors: ``(N, *spatial, C)`` in place of ``(N, C, *spatial)``.

A rule for that layout transposes its operands with `to_last` and its results with `from_last`.
Those of neighbouring nodes cancel as they are traced.
"""

import math
from typing import Any, TypeVar

from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import current

_T = TypeVar("_T")


def moved(per_axis: tuple[_T, ...]) -> tuple[_T, ...]:
    """Return a shape, or anything else with an entry for each axis, with the channels' last."""
    return per_axis[0], *per_axis[2:], per_axis[1]


def moved_axis(axis: int, x: Tensor) -> int:
    """Return the place of an axis of ``x`` in ``to_last(x)``."""
    return moved(tuple(range(x.ndim))).index(axis)


def to_last(x: Tensor) -> Any:
    """Return ``x`` with its channels last."""
    node = current().producers[x]
    if node.op.name == "reshape" and has_one_layout(x):
        # Two views that undo each other would hide the nodes on either side from later passes.
        return node.inputs[0].reshape(moved(x.shape))
    return x.transpose(moved(tuple(range(x.ndim))))


def from_last(x: Tensor) -> Any:
    """Undo `to_last`."""
    return x.transpose(_back(x.ndim))


def is_last(x: Tensor) -> bool:
    """Say whether ``x`` is a transpose that `to_last` would cancel."""
    node = current().producers[x]
    return node.op.name == "transpose" and node.options["axes"] == _back(x.ndim)


def has_one_layout(x: Tensor) -> bool:
    """Say whether the elements of ``x`` have the same order either way."""
    return x.ndim < 3 or 1 in (x.shape[1], math.prod(x.shape[2:]))


def _back(ndim: int) -> tuple[int, ...]:
    return 0, ndim - 1, *range(1, ndim - 1)
