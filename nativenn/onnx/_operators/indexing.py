"""Gathers, scatters and sorting. NumPy finds the places, and the backend moves the floats."""

import math
from typing import Any, Literal

import numpy as np

from nativenn import ops
from nativenn._arguments import INT64, Shape, axis_of, integer, shape_of
from nativenn._graph.tensor import Spec
from nativenn.onnx._operators.context import afford
from nativenn.onnx._operators.table import (
    Flag,
    Ints,
    Known,
    Value,
    are_arrays,
    as_matrix,
    integers,
    is_float,
    on_host,
    operator,
)
from nativenn.ops._indexing import in_range, positions
from nativenn.ops._placing import is_class

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
_UFUNCS = {"mul": np.multiply, "max": np.maximum, "min": np.minimum}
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
    elif reduction in ("add", "mean"):
        sums = ops.scatter_add(rows, places[:, None], updates, 0)
        rows = sums if reduction == "add" else _means(sums, places)
    else:
        spec = Spec(rows.shape, rows.dtype)
        rows = on_host(_reduced, rows, places, updates, spec=spec, options=(reduction,))
    return rows.reshape(x.shape)


def _means(sums: Value, places: Value) -> Any:
    """Divide each row by the number of its terms, of which its old value is one."""
    counts = ops.scatter_add(ops.ones(sums.shape[0], INT64), places, 1)[:, None]
    return sums / counts if is_float(sums) else (sums // counts).astype(sums.dtype)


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
    ids = indices.astype(INT64)
    hot, axes = is_class(ops.where(ids < 0, ids + count, ids), count), list(range(ids.ndim))
    axes.insert(axis_of("OneHot", axis, hot.shape), ids.ndim)
    return ops.where(hot.transpose(axes), values[1], values[0])


@operator(results=2)
def TopK(x: Value, k: Known, *, axis: int = -1, largest: Flag = 1, sorted: Flag = 1) -> Any:
    return ops.top_k(x, k.item(), axis, largest=bool(largest))


@operator()
def Hardmax(x: Value, *, axis: int = -1) -> Any:
    axis = axis_of("Hardmax", axis, x.shape)
    lines = ops.swapaxes(x, axis, -1)
    return ops.swapaxes(is_class(ops.argmax(lines, -1), x.shape[axis]), axis, -1).astype(x.dtype)


@operator()
def ReverseSequence(x: Value, lengths: Value, *, batch_axis: Flag = 1, time_axis: Flag = 0) -> Any:
    if batch_axis == time_axis or lengths.shape != (x.shape[batch_axis],):
        raise ValueError("it needs a length for each sample, along another axis than that of time")
    count = x.shape[time_axis]
    ends = in_range("its length", lengths, count + 1, "a sequence of {last} steps")
    steps, ends = ops.arange(count), ends[:, None]
    sources = ops.where(steps < ends, ends - 1 - steps, steps).transpose(batch_axis, time_axis)
    return ops.take_along_axis(x, sources.reshape(*x.shape[:2], *[1] * (x.ndim - 2)), time_axis)


@operator()
def MaxUnpool(
    x: Value,
    indices: Value,
    shape: Known = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Any:
    axes = x.ndim - 2
    strides, pads = strides or (1,) * axes, pads or (0,) * (2 * axes)
    windows = zip(x.shape[2:], kernel_shape, strides, pads[:axes], pads[axes:], strict=True)
    spatial = [(n - 1) * s + k - before - after for n, k, s, before, after in windows]
    lengths = shape_of(
        "it", "its shape", [*x.shape[:2], *spatial] if shape is None else integers(shape)
    )
    count = math.prod(lengths)
    places = positions("its indices", indices.reshape(x.shape), count, 0)
    return _scattered(ops.zeros(count, x.dtype), 1, places, x, "none").reshape(lengths)
