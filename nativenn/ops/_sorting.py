"""Sorting. NumPy finds the places, and the backend moves the floats."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import INT64, axis_of, flag, integer
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import operation
from nativenn.ops._base import Operand, public, tensor
from nativenn.ops._indexing import take_along_axis

# Selecting the first keys before sorting them repays its passes if they are under this share.
_FEW = 0.25


@operation()
def _sorted_positions(keys: Tensor, axis: int, count: int, descending: bool) -> Spec:
    """The positions of the first ``count`` keys in a stable sort, in which NaN is the largest."""
    return Spec((*keys.shape[:axis], count, *keys.shape[axis + 1 :]), INT64)


@_sorted_positions.on_host
def _sort_in_numpy(keys: NDArray[Any], axis: int, count: int, descending: bool) -> NDArray[np.intp]:
    lines = np.moveaxis(keys, axis, -1)
    if 0 < count < _FEW * lines.shape[-1] and not np.isnan(lines).any():
        chosen = _first_positions(lines, count, descending)
        order = _stable_order(np.take_along_axis(lines, chosen, -1), descending)
        return np.moveaxis(np.take_along_axis(chosen, order, -1), -1, axis)
    return np.moveaxis(_stable_order(lines, descending)[..., :count], -1, axis)


def _stable_order(lines: NDArray[Any], descending: bool) -> NDArray[np.intp]:
    if not descending:
        return lines.argsort(kind="stable")
    last: int = lines.shape[-1] - 1
    return last - lines[..., ::-1].argsort(kind="stable")[..., ::-1]


def _first_positions(lines: NDArray[Any], count: int, descending: bool) -> NDArray[np.intp]:
    """Return the positions of the keys that would be sorted first, in the order of the line."""
    length: int = lines.shape[-1]
    place = length - count if descending else count - 1
    last = np.partition(lines, place)[..., place, None]
    chosen = lines >= last if descending else lines <= last
    excess = np.count_nonzero(chosen, -1, keepdims=True) - count
    if excess.any():
        ties = lines == last
        chosen &= ~ties | (ties[..., ::-1].cumsum(-1)[..., ::-1] > excess)
    return np.flatnonzero(chosen).reshape(*lines.shape[:-1], count) % length


def _order(op: str, x: Tensor, axis: int, descending: bool) -> Tensor:
    axis, descending = axis_of(op, axis, x.shape), flag(op, "descending", descending)
    return _sorted_positions(x, axis=axis, count=x.shape[axis], descending=descending)


@public
def argsort(x: Operand, axis: int = -1, *, descending: bool = False) -> Tensor:
    """Return the indices that sort each line. Equal elements keep their order, and NaN is large."""
    return _order("argsort", tensor("argsort", x), axis, descending)


@public
def sort(x: Operand, axis: int = -1, *, descending: bool = False) -> Tensor:
    """Return each line along ``axis`` in the order of `argsort`."""
    x = tensor("sort", x)
    return take_along_axis(x, _order("sort", x, axis, descending), axis)


@public
def top_k(x: Operand, k: int, axis: int = -1, *, largest: bool = True) -> tuple[Tensor, Tensor]:
    """Return the ``k`` largest or smallest of each line, and their indices, as `argsort` orders."""
    x = tensor("top_k", x)
    axis = axis_of("top_k", axis, x.shape)
    count = integer("top_k", "k", k, 0, x.shape[axis])
    largest = flag("top_k", "largest", largest)
    indices = _sorted_positions(x, axis=axis, count=count, descending=largest)
    return take_along_axis(x, indices, axis), indices
