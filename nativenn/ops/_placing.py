"""Putting elements at other places: by indices, by shifting them, or many times over."""

import math
from collections.abc import Sequence

from numpy.typing import DTypeLike

from nativenn._arguments import (
    axis_of,
    broadcast_shape,
    integer,
    is_sequence,
    per_axis,
    shape_of,
)
from nativenn._graph.tensor import Axes, Tensor
from nativenn._graph.trace import current
from nativenn._lengths import larger
from nativenn._lengths.sameness import same
from nativenn.ops._base import Operand, alike, public, tensor, tensor_type
from nativenn.ops._creation import arange
from nativenn.ops._indexing import positions, take, take_grad
from nativenn.ops._movement import broadcast_to
from nativenn.ops._table import padded


@public
def scatter_add(x: Operand, indices: Operand, updates: Operand, axis: int = -1) -> Tensor:
    """Return ``x`` plus each update, at the place where `take_along_axis` would read it.

    Updates at one place add up. ``indices`` and ``updates`` broadcast, to each other along
    ``axis``, and to ``x`` along the other axes.
    """
    op = "scatter_add"
    x, updates = alike(op, x, updates)
    axis = axis_of(op, axis, x.shape)
    indices = positions(op, indices, x.shape[axis])
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    shape = broadcast_shape(op, (*before, 1, *after), indices.shape, updates.shape)
    if indices.ndim != x.ndim or shape != (*before, shape[axis], *after):
        raise ValueError(
            f"{op}: indices of shape {indices.shape} and updates of shape {updates.shape} do not "
            f"fit shape {x.shape}; they need as many axes, and only axis {axis} may be longer"
        )
    updates = broadcast_to(updates, shape)
    if all(same(n, 1) for i, n in enumerate(indices.shape) if i != axis):  # Whole slices move.
        places = broadcast_to(indices.reshape(indices.size), shape[axis])
        return x + take_grad(updates, places, axis=axis, shape=x.shape)
    outer, inner = math.prod(before), math.prod(after)
    lines = arange(outer).reshape(*before, 1, *[1] * len(after)) * x.shape[axis]
    places = (lines + indices) * inner + arange(inner).reshape(after)
    sums = take_grad(updates, broadcast_to(places, shape), axis=0, shape=(x.size,))
    return x + sums.reshape(x.shape)


@public
def one_hot(indices: Operand, num_classes: int, dtype: DTypeLike | None = None) -> Tensor:
    """Add a last axis that is 1 at each index and 0 elsewhere, by default as floats."""
    count = integer("one_hot", "num_classes", num_classes, 1)
    hot = is_class(positions("one_hot", indices, count, 0), count)
    return hot.astype(current().dtype if dtype is None else tensor_type("one_hot", dtype))


def is_class(indices: Tensor, count: int) -> Tensor:
    """As `one_hot`, with booleans. An index that is no class gives none."""
    hot: Tensor = indices[..., None] == arange(count)
    return hot


@public
def roll(x: Operand, shift: int | Sequence[int], axis: Axes = None) -> Tensor:
    """Move the elements on along these axes, or else in C order. The last ones come first."""
    x = tensor("roll", x)
    if axis is None:
        return roll(x.reshape(x.size), shift, 0).reshape(x.shape)
    axes = axis if isinstance(axis, Sequence) and is_sequence(axis) else (axis,)
    for entry, places in zip(
        axes, per_axis("roll", "shift", shift, len(axes), -(2**60)), strict=True
    ):
        length = x.shape[axis_of("roll", entry, x.shape)]
        x = take(x, (arange(length) - places) % larger(length, 1), entry)
    return x


@public
def tile(x: Operand, reps: int | Sequence[int]) -> Tensor:
    """Repeat all of ``x`` so many times along its last axes, which it gains if it lacks them."""
    x, counts = tensor("tile", x), shape_of("tile", "reps", reps)
    ndim = max(x.ndim, len(counts))
    x = x.reshape(padded(x.shape, ndim))
    for axis, count in enumerate(padded(counts, ndim)):
        before, (length, *after) = x.shape[:axis], x.shape[axis:]
        outer, inner = math.prod(before), length * math.prod(after)
        copies = broadcast_to(x.reshape(outer, 1, inner), (outer, count, inner))
        x = copies.reshape(*before, count * length, *after)
    return x
