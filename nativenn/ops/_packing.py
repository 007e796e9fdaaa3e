"""Weights in the order that the kernels read them. Only the graph's passes make these nodes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import Shape
from nativenn._dispatch.kernel_call import KernelCall
from nativenn._graph.lower import Backend, BackendTensor
from nativenn._graph.node import Calls, Node, Operation
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import operation
from nativenn.ops._movement import reshape_op, transpose_op
from nativenn.ops._window import with_residual
from nativenn.traits._epilogue import Clip
from nativenn.traits.channels_last import LANES, packed_shape


def _as_filters(shape: Shape) -> Shape:
    """Return the shape of a matrix, or of filters over lines, as that of filters over images."""
    return *shape[:2], *(1,) * (4 - len(shape)), *shape[2:]


@operation()
def pack_filters(w: Tensor) -> Spec:
    return Spec(packed_shape(_as_filters(w.shape)), w.dtype)


@pack_filters.lowering
def _lower_pack_filters(backend: Backend, out: BackendTensor, w: BackendTensor) -> Calls:
    yield KernelCall("_pack_filters", out, w.reshape(_as_filters(w.shape)))


@operation()
def pack_columns(w: Tensor) -> Spec:
    """As `pack_filters` of ``w.T``, in one pass, for whole blocks of columns."""
    return Spec(packed_shape(_as_filters(w.shape[::-1])), w.dtype)


@pack_columns.lowering
def _lower_pack_columns(backend: Backend, out: BackendTensor, w: BackendTensor) -> Calls:
    blocks, depth = out.shape[:2]
    out, w = out.reshape((blocks, depth, LANES)), w.reshape((depth, blocks, LANES))
    yield KernelCall("_transpose", out, w, (1, 0, 2))


@operation(in_place=1)
def packed_linear(
    residual: Tensor | None, x: Tensor, w: Tensor, bias: Tensor | None, features: int, clip: Clip
) -> Spec:
    return Spec((*x.shape[:-1], features), x.dtype)


@packed_linear.lowering
def _lower_packed_linear(
    backend: Backend,
    out: BackendTensor,
    residual: BackendTensor | None,
    x: BackendTensor,
    w: BackendTensor,
    bias: BackendTensor | None,
    features: int,
    clip: Clip,
) -> Calls:
    rows = math.prod(x.shape[:-1])
    out, residual = with_residual(out, residual, (rows, features))
    yield KernelCall("_packed_linear", out, x.reshape((rows, x.shape[-1])), w, bias, residual, clip)


def _unpack_filters(packed: NDArray[Any], node: Node) -> NDArray[Any]:
    filters, *each = node.inputs[0].shape
    return np.moveaxis(packed, -1, 1).reshape(len(packed) * LANES, *each)[:filters]


INVERSES: dict[Operation, Callable[[NDArray[Any], Node], NDArray[Any]]] = {
    pack_filters: _unpack_filters,
    pack_columns: lambda packed, node: packed.swapaxes(0, 1).reshape(node.inputs[0].shape),
    reshape_op: lambda y, node: y.reshape(node.inputs[0].shape),
    transpose_op: lambda y, node: y.transpose(np.argsort(node.options["axes"])),
}
"""How to get a node's input back from its result, so that a packed weight needs no plain copy."""
