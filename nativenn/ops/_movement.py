"""Functions that give elements other places. They keep the type."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nativenn._arguments import (
    Shape,
    axis_of,
    broadcast_shape,
    describe,
    integer,
    is_sequence,
    permutation,
    shape_of,
)
from nativenn._dispatch.kernel_call import KernelCall
from nativenn._graph.lower import Backend, BackendTensor
from nativenn._graph.node import Calls, Gradients
from nativenn._graph.tensor import Axes, Spec, Tensor
from nativenn._graph.trace import current, operation
from nativenn._lengths import larger, smaller
from nativenn._lengths.sameness import same, same_shape
from nativenn.ops._base import Operand, alike, filled, numpy, public, tensor, tensor_type
from nativenn.ops._slices import from_front
from nativenn.ops._table import TableFunction
from nativenn.traits.elementwise import concat_shape, split_shapes
from nativenn.traits.movement import transposed_shape

_copy = TableFunction("copy", lambda dy, y, x: dy)


def _entries(value: Any) -> Sequence[Any]:
    """Return a sequence as it is, and anything else as the only entry of one."""
    return value if is_sequence(value) else (value,)


def axes_of(op: str, axis: Axes, shape: Shape) -> Shape:
    """Return one axis, several, or for ``None`` all, counted from the front and in order."""
    if axis is None:
        return tuple(range(len(shape)))
    axes = sorted(axis_of(op, entry, shape) for entry in _entries(axis))
    if len(set(axes)) < len(axes):
        raise ValueError(f"{op}: axis is {axis}, which names an axis of shape {shape} twice")
    return tuple(axes)


@operation(view=True)
def reshape_op(x: Tensor, shape: Shape) -> Spec:
    return Spec(shape, x.dtype)


reshape_op.gradient(lambda dy, y, x, shape: [dy.reshape(x.shape)])


@public
def reshape(x: Operand, shape: int | Sequence[int]) -> Tensor:
    """Return the elements in another shape, in which one length may be -1. Nothing is copied."""
    x = tensor("reshape", x)
    wanted = tuple([integer("reshape", "a length", n, -1) for n in _entries(shape)])
    found = wanted
    if -1 in wanted:
        known = math.prod(n for n in wanted if n != -1)
        if known and wanted.count(-1) == 1:
            found = tuple(x.size // known if n == -1 else n for n in wanted)
    if -1 in found or math.prod(found) != x.size:
        raise ValueError(f"reshape: a tensor of shape {x.shape} does not fit shape {wanted}")
    return x if same_shape(found, x.shape) else reshape_op(x, shape=found)


@public
def squeeze(x: Operand, axis: Axes = None) -> Tensor:
    """Drop these axes of length 1, or all such."""
    x = tensor("squeeze", x)
    axes = axes_of("squeeze", axis, x.shape)
    if axis is not None and any(x.shape[i] != 1 for i in axes):
        raise ValueError(f"squeeze: axis {axis} of shape {x.shape} does not have length 1")
    return x.reshape([n for i, n in enumerate(x.shape) if i not in axes or n != 1])


@public
def expand_dims(x: Operand, axis: int | tuple[int, ...]) -> Tensor:
    """Insert axes of length 1, which have these places in the result."""
    x, added = tensor("expand_dims", x), len(_entries(axis))
    axes = axes_of("expand_dims", axis, x.shape + (1,) * added)
    lengths = iter(x.shape)
    return x.reshape([1 if i in axes else next(lengths) for i in range(x.ndim + added)])


@operation(hook="_transpose")
def transpose_op(x: Tensor, axes: Shape) -> Spec:
    _, shape = transposed_shape("transpose", x.shape, axes)
    return Spec(shape, x.dtype)


transpose_op.on_host(lambda x, axes: x.transpose(axes))


@transpose_op.gradient
def _transpose_gradients(dy: Tensor, y: Tensor, x: Tensor, axes: Shape) -> Gradients:
    return [dy.transpose([axes.index(axis) for axis in range(x.ndim)])]


def transposed_from(t: Tensor) -> tuple[Tensor, Shape]:
    """Return what ``t`` is a transpose of, and by which axes. That may be itself, in order."""
    node = current().producers.get(t)
    if node is not None and node.op is transpose_op:
        return node.inputs[0], node.options["axes"]
    return t, tuple(range(t.ndim))


@public
def transpose(x: Operand, axes: Sequence[int] | None = None) -> Tensor:
    """Return the tensor whose axis ``i`` is axis ``axes[i]`` of ``x``. The default reverses."""
    x = tensor("transpose", x)
    axes = permutation("transpose", range(x.ndim)[::-1] if axes is None else axes, x.shape)
    x, earlier = transposed_from(x)
    axes = tuple(earlier[axis] for axis in axes)
    moving = [axis for axis in axes if not same(x.shape[axis], 1)]
    if moving == sorted(moving):
        return x.reshape([x.shape[axis] for axis in axes])
    return transpose_op(x, axes=axes)


@public
def swapaxes(x: Operand, axis1: int, axis2: int) -> Tensor:
    """Let two axes change places."""
    x = tensor("swapaxes", x)
    a, b = (axis_of("swapaxes", axis, x.shape) for axis in (axis1, axis2))
    return transpose(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.ndim)])


@public
def broadcast_to(x: Operand, shape: int | Sequence[int]) -> Tensor:
    """Repeat ``x`` along the axes that it lacks or has once."""
    x, shape = tensor("broadcast_to", x), shape_of("broadcast_to", "shape", shape)
    if broadcast_shape("broadcast_to", shape, x.shape) != shape:
        raise ValueError(f"broadcast_to: shape {x.shape} does not broadcast to {shape}")
    if same(x.size, math.prod(shape)):
        return x.reshape(shape)
    if x.dtype.kind == "f":
        return _copy.op(x, shape=shape)
    return numpy(x, function=np.broadcast_to, spec=Spec(shape, x.dtype), options=(shape,))


def _like(op: str, x: Operand, value: int, dtype: DTypeLike | None) -> Tensor:
    """A broadcast, unlike a constant, need never be written if a chain reads it."""
    x = tensor(op, x)
    wanted = x.dtype if dtype is None else tensor_type(op, dtype)
    return broadcast_to(filled((), value, wanted), x.shape)


@public
def zeros_like(x: Operand, dtype: DTypeLike | None = None) -> Tensor:
    """Return zeros of the shape of ``x``, and by default of its type."""
    return _like("zeros_like", x, 0, dtype)


@public
def ones_like(x: Operand, dtype: DTypeLike | None = None) -> Tensor:
    """Return ones of the shape of ``x``, and by default of its type."""
    return _like("ones_like", x, 1, dtype)


def or_zeros(gradients: Gradients, values: Sequence[Tensor]) -> list[Tensor]:
    """Return the gradients of several results, with zeros for those that nothing reads."""
    return [zeros_like(t) if d is None else d for d, t in zip(gradients, values, strict=True)]


@operation()
def concat_op(*parts: Tensor, axis: int) -> Spec:
    _, shape = concat_shape("concat", [t.shape for t in parts], axis)
    return Spec(shape, parts[0].dtype)


concat_op.on_host(lambda *parts, axis: np.concatenate(parts, axis))


@concat_op.gradient
def _concat_gradients(dy: Tensor, y: Tensor, *parts: Tensor, axis: int) -> Gradients:
    return split_op(dy, sizes=tuple(t.shape[axis] for t in parts), axis=axis)


@concat_op.lowering
def _lower_concat(backend: Backend, out: BackendTensor, *parts: BackendTensor, axis: int) -> Calls:
    yield KernelCall("_concat", out, parts, axis)


def _several(op: str, tensors: Sequence[Operand]) -> list[Tensor]:
    if not isinstance(tensors, (tuple, list)):
        raise TypeError(f"{op}: tensors must be a list or a tuple, not {describe(tensors)}")
    if not tensors:
        raise ValueError(f"{op}: tensors is empty, but needs at least one")
    return alike(op, *tensors)


@public
def concat(tensors: Sequence[Operand], axis: int = 0) -> Tensor:
    """Join tensors along an axis that they have."""
    parts = _several("concat", tensors)
    axis = axis_of("concat", axis, parts[0].shape)
    return concat_op(*parts, axis=axis) if len(parts) > 1 else parts[0]


@public
def stack(tensors: Sequence[Operand], axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    parts = _several("stack", tensors)
    if any(t.shape != parts[0].shape for t in parts):
        shapes = dict.fromkeys(t.shape for t in parts)
        raise ValueError(f"stack: shapes {' and '.join(map(str, shapes))} must be equal")
    axis = axis_of("stack", axis, (*parts[0].shape, len(parts)))
    return concat([expand_dims(t, axis) for t in parts], axis)


@operation(several=True, hook="_split")
def split_op(x: Tensor, sizes: Shape, axis: int) -> list[Spec]:
    _, shapes = split_shapes("split", x.shape, sizes, axis)
    return [Spec(shape, x.dtype) for shape in shapes]


@split_op.gradient
def _split_gradients(
    dy: Gradients, y: Sequence[Tensor], x: Tensor, sizes: Shape, axis: int
) -> Gradients:
    return [concat(or_zeros(dy, y), axis)]


@public
def split(x: Operand, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """Return a list of so many equal parts, or of the parts between these indices."""
    x, cuts = tensor("split", x), indices_or_sections
    axis = axis_of("split", axis, x.shape)
    length = x.shape[axis]
    if is_sequence(cuts):
        indices = [integer("split", "an index", n, -length) for n in _entries(cuts)]
        marks = [smaller(from_front(n, length), length) for n in indices]
    else:
        count = integer("split", "the number of sections", cuts, 1, larger(length, 2**16))
        if length % count:
            raise ValueError(f"split: axis {axis} of shape {x.shape} has no {count} equal parts")
        marks = [length // count * i for i in range(1, count)]
    parts = list(pairwise([0, *marks, length]))
    sizes = [larger(stop - start, 0) for start, stop in parts]
    # Where two indices cross, the parts overlap.
    if x.dtype.kind == "f" and len(parts) > 1 and sum(sizes) == length:
        if not is_sequence(cuts):
            sizes = [sizes[0]] * len(sizes)  # One formula for all, so that they are seen to match.
        return list(split_op(x, sizes=tuple(sizes), axis=axis))
    return [x[(slice(None),) * axis + (slice(start, stop),)] for start, stop in parts]
