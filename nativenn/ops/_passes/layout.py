"""Channels-last tensors: ``(N, *spatial, C)`` in place of ``(N, C, *spatial)``.

A rule for that layout transposes its operands with `to_last` and its results with `from_last`.
Those of neighbouring nodes cancel as they are traced.
"""

import math
from typing import TypeVar

from nativenn._arguments import Shape
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import current
from nativenn.ops._movement import reshape_op, transposed_from

_T = TypeVar("_T")


def moved(per_axis: tuple[_T, ...]) -> tuple[_T, ...]:
    """Return a shape, or anything else with an entry for each axis, with the channels' last."""
    return per_axis[0], *per_axis[2:], per_axis[1]


def moved_axis(axis: int, x: Tensor) -> int:
    """Return the place of an axis of ``x`` in ``to_last(x)``."""
    return moved(tuple(range(x.ndim))).index(axis)


def to_last(x: Tensor) -> Tensor:
    """Return ``x`` with its channels last."""
    node = current().producers[x]
    if node.op is reshape_op and has_one_layout(x):
        # Two views that undo each other would hide the nodes on either side from later passes.
        source: Tensor = node.inputs[0]
        return source.reshape(moved(x.shape))
    return x.transpose(moved(tuple(range(x.ndim))))


def from_last(x: Tensor) -> Tensor:
    """Undo `to_last`."""
    return x.transpose(_channels_first_axes(x.ndim))


def is_last(x: Tensor) -> bool:
    """Say whether ``x`` is a transpose that `to_last` would cancel."""
    source, axes = transposed_from(x)
    return source is not x and axes == _channels_first_axes(x.ndim)


def has_one_layout(x: Tensor) -> bool:
    """Say whether the elements of ``x`` have the same order either way."""
    return x.ndim < 3 or 1 in (x.shape[1], math.prod(x.shape[2:]))


def to_volume(x: Tensor) -> Tensor:
    """Return lines or images as volumes ``(N, 1, H, W, C)`` of one channel."""
    return to_last(x).reshape(x.shape[0], 1, *volume_size(x, x.shape[2:]))


def volume_size(x: Tensor, size: Shape) -> Shape:
    """Return the spatial lengths that `to_volume` gives, if those of ``x`` become ``size``."""
    height, width = size if len(size) == 2 else (1, *size)
    return height, width, x.shape[1]


def from_volume(volume: Tensor, size: Shape) -> Tensor:
    """Undo `to_volume` for lines or images of ``size``."""
    return from_last(volume.reshape(volume.shape[0], *size, volume.shape[-1]))


def _channels_first_axes(ndim: int) -> tuple[int, ...]:
    return 0, ndim - 1, *range(1, ndim - 1)
