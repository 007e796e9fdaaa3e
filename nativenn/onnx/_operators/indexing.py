"""Gathers, scatters and sorting. NumPy finds the places, and the backend moves the floats."""

import math
from typing import Any, Literal

import numpy as np

from nativenn import ops
from nativenn._arguments import INT64, Shape, axis_of, integer
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import operation
from nativenn.onnx._operators.context import afford
from nativenn.onnx._operators.table import (
    Flag,
    Known,
    Value,
    are_arrays,
    as_matrix,
    is_float,
    on_host,
    operator,
)
from nativenn.ops._indexing import positions, take_grad

Reduction = Literal["none", "add", "mul", "max", "min"]
_UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
_NO_GRADIENT = "No gradient with `mul`, `max` or `min`"


@operator(on_arrays=True)
def Gather(x: Value, indices: Value, *, axis: int = 0) -> Any:
    return x.take(indices, axis) if are_arrays(x) else ops.take(x, indices, axis)


@operator()
def GatherElements(x: Value, indices: Value, *, axis: int = 0) -> Any:
    axis = _checked_axis(x, indices, axis)
    covered = [slice(None if i == axis else length) for i, length in enumerate(indices.shape)]
    return ops.take_along_axis(x[tuple(covered)], indices, axis)


@operator()
def GatherND(x: Value, indices: Value, *, batch_dims: int = 0) -> Any:
    picked = batch_dims + indices.shape[-1]
    rows = ops.take(as_matrix(x, picked), _row_places(x, indices, batch_dims), 0)
    return rows.reshape(indices.shape[:-1] + x.shape[picked:])


@operator(limit=_NO_GRADIENT)
def ScatterElements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: Reduction = "none"
) -> Any:
    return _scattered(x, x.ndim, _element_places(x, indices, axis), updates, reduction)


@operator(limit=_NO_GRADIENT)
def ScatterND(x: Value, indices: Value, updates: Value, *, reduction: Reduction = "none") -> Any:
    return _scattered(x, indices.shape[-1], _row_places(x, indices, 0), updates, reduction)


def _checked_axis(x: Value, indices: Value, axis: int) -> int:
    axis = axis_of("its indices", axis, x.shape)
    pairs = enumerate(zip(indices.shape, x.shape, strict=True))
    if any(i != axis and count > length for i, (count, length) in pairs):
        raise ValueError("its indices are longer than its data along another axis")
    return axis


def _element_places(x: Value, indices: Value, axis: int) -> Any:
    """Return the places in C order of those elements that an index for ``axis`` picks."""
    axis = _checked_axis(x, indices, axis)
    checked = positions("its indices", indices, x.shape[axis])
    return on_host(_along_axis, checked, spec=Spec(checked.shape, INT64), options=(x.shape, axis))


def _along_axis(indices: Any, shape: Shape, axis: int) -> Any:
    grid = list(np.indices(indices.shape, sparse=True))
    return np.ravel_multi_index((*grid[:axis], indices, *grid[axis + 1 :]), shape)


def _row_places(x: Value, indices: Value, batch_dims: int) -> Any:
    """Return the rows that tuples of indices pick, where the axes that they cover count rows."""
    batch, lengths = indices.shape[:batch_dims], x.shape[batch_dims:]
    if batch != x.shape[:batch_dims] or indices.shape[-1] > len(lengths):
        raise ValueError("its indices do not fit its data")
    afford(math.prod(batch))
    places = ops.arange(math.prod(batch)).reshape(batch + (1,) * (indices.ndim - 1 - batch_dims))
    for i, length in enumerate(lengths[: indices.shape[-1]]):
        places = places * length + positions("its indices", indices[..., i], length)
    return ops.broadcast_to(places, indices.shape[:-1])


def _scattered(x: Value, axes: int, places: Value, updates: Value, reduction: str) -> Any:
    rows, places = as_matrix(x, axes), places.reshape(places.size)
    updates = updates.reshape(places.size, rows.shape[1])
    if reduction == "none":
        count = rows.shape[0]
        sources = on_host(_sources, places, spec=Spec((count,), INT64), options=(count,))
        rows = ops.take(ops.concat([rows, updates]), sources, 0)
    elif reduction == "add" and is_float(x):
        rows = rows + take_grad(updates, places, axis=0, shape=rows.shape)
    else:
        spec = Spec(rows.shape, rows.dtype)
        rows = on_host(_reduced, rows, places, updates, spec=spec, options=(reduction,))
    return rows.reshape(x.shape)


def _sources(places: Any, count: int) -> Any:
    """Return where each row comes from, among ``count`` old rows and then the updates."""
    sources = np.arange(count)
    sources[places] = np.arange(count, count + len(places))
    return sources


def _reduced(rows: Any, places: Any, updates: Any, reduction: str) -> Any:
    result = rows.copy()
    _UFUNCS[reduction].at(result, places, updates)
    return result


@operator()
def OneHot(indices: Value, depth: Known, values: Value, *, axis: int = -1) -> Any:
    count = integer("OneHot", "depth", math.floor(depth.item()), 1)
    afford(count)
    ids = ops.expand_dims(indices.astype(INT64), axis)
    classes = ops.arange(count).reshape(count, *[1] * (ids.ndim - 1 - axis % ids.ndim))
    ids = ops.where(ids < 0, ids + count, ids)
    return ops.where(ids == classes, values[1], values[0])


@operator(results=2)
def TopK(x: Value, k: Known, *, axis: int = -1, largest: Flag = 1, sorted: Flag = 1) -> Any:
    axis = axis_of("TopK", axis, x.shape)
    count = integer("TopK", "k", k.item(), 0, x.shape[axis])
    places = _sorted_positions(x, axis=axis, count=count, descending=bool(largest))
    return ops.take_along_axis(x, places, axis), places


@operation()
def _sorted_positions(keys: Tensor, axis: int, count: int, descending: bool) -> Spec:
    """The positions of the first ``count`` keys in a stable sort, in which NaN is the largest."""
    return Spec((*keys.shape[:axis], count, *keys.shape[axis + 1 :]), INT64)


@_sorted_positions.on_host
def _sort_on_host(keys: Any, axis: int, count: int, descending: bool) -> Any:
    if descending:
        from_the_end = np.flip(keys, axis).argsort(axis, kind="stable")
        order = keys.shape[axis] - 1 - np.flip(from_the_end, axis)
    else:
        order = keys.argsort(axis, kind="stable")
    return order.take(np.arange(count), axis)
