"""Picking elements: by slices, and by integer tensors."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import (
    INT64,
    Shape,
    axis_of,
    broadcast_shape,
    first_outside,
    subscript,
)
from nativenn._graph.node import Gradients, Node
from nativenn._graph.tensor import FUNCTIONS, Axes, Spec, Tensor
from nativenn._graph.trace import operation, recorded
from nativenn._lengths import Length
from nativenn._lengths.sameness import same, same_shape
from nativenn.ops._arithmetic import where
from nativenn.ops._base import Operand, numpy, passing, present_array, public, tensor
from nativenn.ops._movement import axes_of
from nativenn.ops._quantized import quantized_take
from nativenn.ops._slices import AxisSlice, from_front, part_of
from nativenn.traits.movement import taken_shape


class OutOfRange(IndexError, ValueError):
    """An index, a label or an id lies outside its axis."""


@operation(hook="_strided_slice")
def slice_op(x: Tensor, shape: Shape, starts: Shape, steps: Shape) -> Spec:
    return Spec(shape, x.dtype)


@operation(hook="_strided_slice_backward")
def place(dy: Tensor, shape: Shape, starts: Shape, steps: Shape) -> Spec:
    """Zeros of ``shape``, with ``dy`` as that slice of them."""
    return Spec(shape, dy.dtype)


slice_op.gradient(lambda dy, y, x, shape, **spacing: [place(dy, shape=x.shape, **spacing)])
place.gradient(lambda dy, y, x, shape, **spacing: [slice_op(dy, shape=x.shape, **spacing)])
slice_op.on_host(lambda x, shape, starts, steps: x[subscript(shape, starts, steps)])


@place.on_host
def _place_in_numpy(x: NDArray[Any], shape: Shape, starts: Shape, steps: Shape) -> NDArray[Any]:
    whole = np.zeros(shape, x.dtype)
    whole[subscript(x.shape, starts, steps)] = x
    return whole


def _sliced(x: Tensor, parts: list[AxisSlice]) -> Tensor:
    shape, steps = tuple(part.length for part in parts), tuple(part.step for part in parts)
    if same_shape(shape, x.shape) and all(same(step, 1) for step in steps):
        return x
    return slice_op(x, shape=shape, starts=tuple(part.start for part in parts), steps=steps)


@public
def flip(x: Operand, axis: Axes = None) -> Tensor:
    """Reverse the order of the elements along these axes, or along all."""
    x = tensor("flip", x)
    axes = axes_of("flip", axis, x.shape)
    steps = [-1 if i in axes else 1 for i in range(x.ndim)]
    pairs = zip(x.shape, steps, strict=True)
    return _sliced(x, [part_of(n, slice(None, None, step)) for n, step in pairs])


def positions(op: str, indices: Operand, length: int, lowest: int | None = None) -> Tensor:
    """Return indices as int64 from 0, checked on each run. Negative ones count from the end."""
    if isinstance(indices, (list, tuple)) and not indices:
        indices = np.zeros(0, INT64)
    indices = tensor(op, indices)
    if indices.dtype.kind not in "iu":
        hint = "; for a mask, write x[mask]" if indices.dtype.kind == "b" else ""
        raise TypeError(f"{op}: the indices are {indices.dtype}, but must be integers{hint}")
    lowest = -length if lowest is None else lowest
    return in_range(f"{op}: index", indices, length, "an axis of length {length}", lowest)


@recorded
def in_range(what: str, values: Tensor, length: int, owner: str, lowest: int = 0) -> Tensor:
    """As `positions`, for an integer tensor. ``what`` and ``owner`` word the error.

    ``owner`` may have the fields ``{length}`` and ``{last}``, which are filled in if it is raised.
    """
    options = (what, length, owner, lowest)
    return numpy(values, function=checked_indices, spec=Spec(values.shape, INT64), options=options)


def checked_indices(
    indices: NDArray[Any], what: str, length: int, owner: str, lowest: int
) -> NDArray[Any]:
    """Return the indices as int64, counted from the front, or refuse one that is out of range."""
    wide = indices.astype(INT64, copy=False)
    if first_outside(wide, length) is None:
        return wide
    wrong = indices[(indices < lowest) | (indices >= length)]
    if wrong.size:
        owner = owner.format(length=length, last=length - 1)
        raise OutOfRange(
            f"{what} {wrong[0]} is out of range for {owner}, which takes {lowest} to {length - 1}"
        )
    return wide % length


@operation(hook="_take")
def take_op(x: Tensor, indices: Tensor, axis: int) -> Spec:
    _, shape = taken_shape("take", x.shape, indices.shape, axis)
    return Spec(shape, x.dtype)


@operation(hook="_take_backward")
def take_grad(dy: Tensor, indices: Tensor, axis: int, shape: Shape) -> Spec:
    return Spec(shape, dy.dtype)


take_op.on_host(lambda x, indices, axis: x.take(indices, axis))


@take_grad.on_host
def _take_grad_in_numpy(
    dy: NDArray[Any], indices: NDArray[Any], axis: int, shape: Shape
) -> NDArray[Any]:
    sums = np.zeros(shape, dy.dtype)
    places: Any = (slice(None),) * axis + (indices,)
    np.add.at(sums, places, dy)
    return sums


@take_op.gradient
def _take_gradients(dy: Tensor, y: Tensor, x: Tensor, indices: Tensor, axis: int) -> Gradients:
    return [take_grad(dy, indices, axis=axis, shape=x.shape)]


@take_grad.gradient
def _take_grad_gradients(
    dy: Tensor, y: Tensor, x: Tensor, indices: Tensor, axis: int, shape: Shape
) -> Gradients:
    return [take_op(dy, indices, axis=axis)]


def fetched_by(node: Node) -> Sequence[Tensor]:
    """Return values that are as large as what a node fetches: for a part of a tensor, that part."""
    if node.op.view:
        return ()
    return node.outputs if node.op in (take_op, quantized_take, slice_op) else node.reads()


@public
def take(x: Operand, indices: Operand, axis: int | None = None) -> Tensor:
    """Return ``x`` at ``indices`` along ``axis``, or else in C order. Repeats add gradients."""
    x = tensor("take", x)
    if axis is None:
        x, axis = x.reshape(x.size), 0
    axis = axis_of("take", axis, x.shape)
    return take_op(x, positions("take", indices, x.shape[axis]), axis=axis)


def embedding(op: str, table: Tensor, ids: Tensor, padding_id: int | None) -> Tensor:
    """Return the rows of ``table`` at integer ``ids``. Those at ``padding_id`` pass no gradient."""
    ids = in_range(f"{op}: id", ids, table.shape[0], "a table of {length} rows")
    rows = take_op(table, ids, axis=0)
    if padding_id is None:
        return rows
    return passing(rows, ids, backward=lambda dy, ids: [where(ids[..., None] == padding_id, 0, dy)])


@public
def take_along_axis(x: Operand, indices: Operand, axis: int = -1) -> Tensor:
    """Pick from each line along ``axis`` by the same line of ``indices``. Other axes broadcast."""
    op = "take_along_axis"
    x = tensor(op, x)
    axis = axis_of(op, axis, x.shape)
    indices = positions(op, indices, x.shape[axis])
    if indices.ndim != x.ndim:
        raise ValueError(f"{op}: shapes {x.shape} and {indices.shape} need equally many axes")
    lines = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    spec = Spec(broadcast_shape(op, lines, indices.shape), INT64)
    flat = numpy(indices, function=flat_positions, spec=spec, options=(x.shape, axis))
    return take_op(x.reshape(x.size), flat, axis=0)


def flat_positions(indices: NDArray[Any], shape: Shape, axis: int) -> NDArray[Any]:
    """Turn indices along ``axis`` of ``shape`` into positions in the flattened tensor."""
    lines = np.indices((*shape[:axis], 1, *shape[axis + 1 :]), sparse=True)
    subscripts = (indices if i == axis else line for i, line in enumerate(lines))
    return np.asarray(sum(at * math.prod(shape[i + 1 :]) for i, at in enumerate(subscripts)))


@public
def index(x: Tensor, key: object) -> Tensor:
    """Return ``x[key]``, for integers, slices, ``None``, ``...`` and one tensor or mask."""
    given = key if isinstance(key, tuple) else (key,)
    masks = [i for i, entry in enumerate(given) if _is_mask(entry)]
    if masks:
        x, given = _with_mask_as_indices(x, given, masks[0])
    entries = _spelled_out(given, x.shape)
    picks: list[tuple[int, Operand]] = []
    for i, entry in enumerate(entries):
        if not (entry is None or isinstance(entry, slice) or _is_integer(entry)):
            picks.append((i - sum(map(_is_integer, entries[:i])), entry))
            entries[i] = slice(None)
    result = _subscripted(x, entries)
    if not picks:
        return result
    if len(picks) > 1:
        raise TypeError("index: only one index may be a tensor; use ops.take_along_axis for more")
    ((axis, indices),) = picks
    indices = positions("index", indices, result.shape[axis])
    result = take_op(result, indices, axis=axis)
    # As in NumPy, the tensor's axes come first if anything stands between it and an integer.
    picking = [
        i for i, e in enumerate(given) if not (e is None or e is ... or isinstance(e, slice))
    ]
    if picking[-1] - picking[0] < len(picking):
        return result
    own = range(axis, axis + indices.ndim)
    return result.transpose([*own, *(i for i in range(result.ndim) if i not in own)])


def _is_mask(entry: object) -> bool:
    if isinstance(entry, (list, tuple)):
        entry = present_array("index", entry)
    return isinstance(entry, bool) or getattr(entry, "dtype", None) == np.dtype(bool)


def _with_mask_as_indices(
    x: Tensor, key: tuple[object, ...], place: int
) -> tuple[Tensor, tuple[object, ...]]:
    """Join the axes that the mask at ``place`` covers, and index them where it is true."""
    given = key[place]
    mask = given if isinstance(given, Tensor) else np.asarray(given)
    before, after = key[:place], key[place + 1 :]
    if any(entry is ... for entry in before):
        first = x.ndim - mask.ndim - sum(entry is not None for entry in after)
    else:
        first = sum(entry is not None for entry in before)
    last = first + mask.ndim
    if first < 0 or x.shape[first:last] != mask.shape:
        raise IndexError(
            f"index: a mask of shape {mask.shape} does not match the axes that it stands for in "
            f"shape {x.shape}"
        )
    flat = mask.reshape(mask.size)
    (indices,) = FUNCTIONS["nonzero"](flat) if isinstance(flat, Tensor) else flat.nonzero()
    joined = x.reshape((*x.shape[:first], math.prod(x.shape[first:last]), *x.shape[last:]))
    return joined, (*before, indices, *after)


def _is_integer(entry: object) -> bool:
    return isinstance(entry, numbers.Integral) and not isinstance(entry, bool)


@recorded
def _subscripted(x: Tensor, entries: list[Any]) -> Tensor:
    """Return ``x[entries]``, for an integer or a slice for each axis, and any ``None``s."""
    parts: list[AxisSlice] = []
    shape: list[int] = []
    for entry in entries:
        if entry is None:
            shape.append(1)
            continue
        length = x.shape[len(parts)]
        if isinstance(entry, slice):
            parts.append(part_of(length, entry))
            shape.append(parts[-1].length)
            continue
        at: Any = entry if isinstance(entry, Length) else int(entry)
        if not -length <= at < length:
            raise OutOfRange(f"index: {entry} is outside axis {len(parts)} of shape {x.shape}")
        parts.append(AxisSlice(from_front(at, length), 1))
    return _sliced(x, parts).reshape(shape)


def _spelled_out(key: tuple[object, ...], shape: Shape) -> list[Any]:
    """Return the entries with slices for the axes that ``...`` stands for, or that are left."""
    dots = [i for i, entry in enumerate(key) if entry is ...] or [len(key)]
    left = len(shape) - sum(entry is not None and entry is not ... for entry in key)
    if left < 0 or len(dots) > 1:
        raise IndexError(f"index: there are too many indices, or '...', for shape {shape}")
    return [*key[: dots[0]], *[slice(None)] * left, *key[dots[0] + 1 :]]
