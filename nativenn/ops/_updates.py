"""Replacing a part of a tensor, from a place that is known only when the graph runs."""

from nativenn._graph.node import Gradients
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import operation
from nativenn.ops._arithmetic import where
from nativenn.ops._base import Operand, alike, public, tensor
from nativenn.ops._creation import arange
from nativenn.ops._indexing import in_range, take_op
from nativenn.ops._movement import concat, zeros_like
from nativenn.traits._call import require_shape
from nativenn.traits.movement import update_room


@operation(hook="_update_slice", in_place=1)
def _update_slice(x: Tensor, values: Tensor, start: Tensor, axis: int) -> Tensor:
    return x


@_update_slice.gradient
def _update_slice_gradients(
    dy: Tensor, y: Tensor, x: Tensor, values: Tensor, start: Tensor, axis: int
) -> Gradients:
    dvalues = take_op(dy, start + arange(values.shape[axis]), axis=axis)
    return _update_slice(dy, zeros_like(values), start, axis=axis), dvalues


@_update_slice.decomposition
def _update_by_gathering(x: Tensor, values: Tensor, start: Tensor, axis: int) -> Tensor:
    length, count = x.shape[axis], values.shape[axis]
    places = arange(length)
    offsets = places - start
    sources = where((offsets >= 0) & (offsets < count), length + offsets, places)
    return take_op(concat([x, values], axis), sources, axis=axis)


@public
def update_slice(x: Operand, values: Operand, start: Operand, axis: int = 0) -> Tensor:
    """Return ``x`` with ``values`` in its place from ``start`` on, along ``axis``.

    ``start`` is one integer, which may be a tensor, and the values must fit. If nothing reads ``x``
    afterwards, a graph writes the values into its memory, and copies nothing else.
    """
    op = "update_slice"
    x, values = alike(op, x, values)
    axis, starts = update_room(op, x.shape, values.shape, axis)
    start = tensor(op, start)
    if start.dtype.kind not in "iu":
        raise TypeError(f"{op}: start is {start.dtype}, but must be an integer")
    if start.size != 1:
        require_shape(op, "start", start.shape, (), "as one integer")
    start = in_range(f"{op}: start", start.reshape(()), starts, "the room that x leaves")
    update = _update_slice if x.dtype.kind == "f" else _update_by_gathering
    return update(x, values, start, axis=axis)
