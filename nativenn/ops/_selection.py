"""Functions whose results have a length that comes from values."""

import numbers
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import INT64, MAX_ELEMENTS, axis_of, integer
from nativenn._graph.reading import Measured, read, unpack
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import recorded
from nativenn.ops._base import Operand, mask_behind, public, tensor
from nativenn.ops._indexing import take
from nativenn.ops._movement import broadcast_to, expand_dims


def _count_nonzero(x: NDArray[Any]) -> Measured:
    places = np.array(x.nonzero(), INT64)
    return Measured([places.shape[1]], places)


@recorded
def nonzero_places(x: Tensor) -> Tensor:
    """Return a column with the index of each element that is not zero, in C order."""
    mask = mask_behind(x)
    source = x if mask is None else mask
    (count,), places = read("nonzero", _count_nonzero, [source], [x.size])
    return unpack(places, function=np.asarray, shape=(x.ndim, count), dtype=INT64)


@public
def nonzero(x: Operand) -> tuple[Tensor, ...]:
    """Return the indices of the elements that are not zero: an int64 vector for each axis."""
    x = tensor("nonzero", x)
    if not x.ndim:
        raise ValueError("nonzero: x is a scalar, but must have at least one axis")
    places = nonzero_places(x)
    if x.ndim == 1:
        return (places.reshape(places.size),)
    return tuple(places[axis] for axis in range(x.ndim))


def _count_repeats(counts: NDArray[Any]) -> Measured:
    if counts.min(initial=0) < 0:
        raise ValueError(f"repeat: a count is {counts.min()}, but none may be negative")
    # A sum of integers could wrap around. One of floats is exact at any length that can be run.
    total = min(int(counts.sum(dtype=np.float64)), MAX_ELEMENTS)
    return Measured([total], counts.astype(INT64))


def _places_of_repeats(counts: NDArray[Any]) -> NDArray[Any]:
    return np.arange(len(counts)).repeat(counts)


@recorded
def repeated_places(counts: Tensor) -> Tensor:
    """Return each ``i`` as many times as ``counts[i]`` says."""
    (total,), result = read("repeat", _count_repeats, [counts], [counts.size])
    return unpack(result, function=_places_of_repeats, shape=(total,), dtype=INT64)


@public
def repeat(x: Operand, repeats: Operand, axis: int | None = None) -> Tensor:
    """Repeat each element along ``axis``, or else in C order, by one count or by its own."""
    x = tensor("repeat", x)
    if axis is None:
        x, axis = x.reshape(x.size), 0
    axis = axis_of("repeat", axis, x.shape)
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if isinstance(repeats, numbers.Integral):
        count = integer("repeat", "repeats", repeats)
        copies = broadcast_to(expand_dims(x, axis + 1), (*before, length, count, *after))
        return copies.reshape(*before, length * count, *after)
    counts = tensor("repeat", repeats)
    if counts.dtype.kind == "f" and counts.size:
        raise TypeError(f"repeat: repeats is {counts.dtype}, but must hold integers")
    if counts.ndim > 1 or (counts.size != length and counts.size != 1):
        raise ValueError(
            f"repeat: repeats has shape {counts.shape}, but needs one count, or one for each of "
            f"the {length} elements along the axis"
        )
    return take(x, repeated_places(broadcast_to(counts, length)), axis)
