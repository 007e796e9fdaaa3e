"""Weights in the order that the kernels read them. Only the graph's passes make these nodes.

A product by a packed matrix runs as a 1x1 convolution of one line, with a pixel for each row.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import Shape
from nativenn._dispatch.bind import bind
from nativenn._graph.node import Calls, Steady
from nativenn._graph.passes.retrace import may_replace_products
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import operation
from nativenn.ops._movement import broadcast_to, transposed_from
from nativenn.ops._window import reshaped, slide
from nativenn.traits._epilogue import NO_CLIP
from nativenn.traits.channels_last import LANES, packed_shape

_POINTWISE = slide("linear", (1, 1), 1, 1, 0, 1)[0].arguments()

# Packing gains nothing for a matrix that stays in the L1 cache, or for this few rows' dot products.
_SMALL, _FEW_ROWS = 4096, 4


def _as_filters(shape: Shape) -> Shape:
    return *shape[:2], *(1, 1, *shape[2:])[-2:]


@operation(prepares=True)
def pack_filters(w: Tensor) -> Spec:
    return Spec(packed_shape(_as_filters(w.shape)), w.dtype)


@pack_filters.lowering
def _(backend: Any, out: Any, w: Any) -> Calls:
    yield bind(backend, "pack_filters", out=out, w=w.reshape(_as_filters(w.shape)))


@pack_filters.undoing
def _(packed: NDArray[Any], w: Tensor) -> NDArray[Any]:
    return np.moveaxis(packed, -1, 1).reshape(len(packed) * LANES, *w.shape[1:])[: len(w)]


@operation(prepares=True)
def _pack_columns(w: Tensor) -> Spec:
    """As `pack_filters` of ``w.T``, in one pass, for whole blocks of columns."""
    return Spec(packed_shape(_as_filters(w.shape[::-1])), w.dtype)


@_pack_columns.lowering
def _(backend: Any, out: Any, w: Any) -> Calls:
    blocks, depth = out.shape[:2]
    tensors = {"out": out.reshape((blocks, depth, LANES)), "x": w.reshape((depth, blocks, LANES))}
    yield bind(backend, "transpose", axes=(1, 0, 2), **tensors)


_pack_columns.undoing(lambda packed, w: packed.swapaxes(0, 1).reshape(w.shape))


@operation(in_place=1, takes_residual=True, takes_clip=True, takes_view=True)
def _packed_linear(residual: Any, x: Tensor, w: Tensor, bias: Any, features: int) -> Spec:
    return Spec((*x.shape[:-1], features), x.dtype)


@_packed_linear.lowering
def _(
    backend: Any, out: Any, residual: Any, x: Any, w: Any, bias: Any, features: int, **clip: Any
) -> Calls:
    line = 1, 1, math.prod(x.shape[:-1])
    tensors = reshaped((*line, features), out=out, residual=residual)
    tensors |= {"x": x.reshape((*line, x.shape[-1])), "w": w, "bias": bias}
    options = {"filters": features, "groups": 1, "clip": NO_CLIP, **clip}
    yield bind(backend, "conv2d_nhwc", **tensors, **options, **_POINTWISE)


_packed_linear.arithmetic(lambda y, residual, x, w, bias, **_: y.size * x.shape[-1])


def shifted(bias: Tensor | None, shift: Tensor, channels: int) -> Any:
    """Return the bias of a layer whose results get ``shift`` too."""
    if bias is None:
        return shift if shift.size == channels else broadcast_to(shift, channels)
    return bias + shift


@_packed_linear.shifting
def _(steady: Steady, shift: Tensor, _: None, x: Any, w: Any, bias: Any, features: int) -> Any:
    return _packed_linear(None, x, w, shifted(bias, shift, features), features=features)


def with_packed_matrix(
    steady: Steady, x: Tensor, w: Tensor, bias: Any, by_columns: bool = False
) -> Any:
    """Return ``linear(x, w, bias)``, or that of ``w.T``, if packing is possible and pays."""
    source, axes = transposed_from(w)
    if w not in steady or w.size <= _SMALL or not x.size:
        return None
    w, by_columns = source, by_columns != (axes == (1, 0))
    features, depth = w.shape[::-1] if by_columns else w.shape
    if features < LANES or (not by_columns and x.size <= _FEW_ROWS * depth):
        return None
    if not may_replace_products():
        return None
    if by_columns and not features % LANES:
        packed = _pack_columns(w)
    else:
        packed = pack_filters(w.T if by_columns else w)
    return _packed_linear(None, x, packed, bias, features=features)
