"""Weights of fewer bits: widening one, and the kernels that read it as it is packed.

A model's plan makes the `widen` nodes, and only the passes make the others.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import FLOAT32, Shape
from nativenn._dispatch.kernel_call import KernelCall
from nativenn._graph.lower import Backend, BackendTensor
from nativenn._graph.node import Calls
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import current, operation
from nativenn.ops._base import filled
from nativenn.ops._movement import concat_op
from nativenn.ops._window import with_residual
from nativenn.traits import Window
from nativenn.traits._epilogue import Clip
from nativenn.traits._formats import (
    BLOCK,
    packed_shapes,
    stored_shapes,
    unpack_weight,
    widen_weight,
)
from nativenn.traits.channels_last import LANES

Array = NDArray[Any]


class Encoding(NamedTuple):
    """How a weight of ``shape`` is stored: a matrix, or the filters of a 1-D or 2-D convolution."""

    format: str
    shape: Shape
    by_columns: bool = False
    """Whether each column of the matrix makes one result, as in ``x @ w``, and not each row."""
    by_filter: bool = False
    """Whether int8 has one scale for each filter, which is quicker than one for each block."""

    @property
    def has_kernel(self) -> bool:
        """Whether a kernel reads weights of this shape."""
        return 0 not in self.shape and len(self.shape) in ((2,) if self.by_columns else (2, 3, 4))

    @property
    def axes(self) -> Shape:
        """The weight's axes in the kernels' order: the filters first, and the summed terms last."""
        return (1, 0) if self.by_columns else (0, *range(2, len(self.shape)), 1)

    @property
    def kernel_shape(self) -> Shape:
        """The shape in that order. Filters over lines are those over images of height one."""
        filters, *rest = (self.shape[axis] for axis in self.axes)
        return (filters, 1, *rest) if len(rest) == 2 else (filters, *rest)

    def stored_shapes(self) -> tuple[Shape, Shape | None]:
        """Return the shapes of the values and of the scales in a file."""
        return stored_shapes(self.format, self.kernel_shape, self.by_filter)

    def packed_shapes(self) -> tuple[Shape, Shape | None]:
        """Return the shapes of the bytes and of the scales in memory."""
        return packed_shapes(self.format, self.kernel_shape, self.by_filter)

    def to_kernel_order(self, w: Any) -> Any:
        """Return a view of the weight that has `kernel_shape`."""
        return w.transpose(self.axes).reshape(self.kernel_shape)

    def from_kernel_order(self, t: Any) -> Any:
        """Undo `to_kernel_order`, for an array or a tensor. Scales have such axes too."""
        if len(self.shape) == 3:
            t = t.reshape(t.shape[0], *t.shape[2:])
        return t.transpose([self.axes.index(axis) for axis in range(t.ndim)])

    def widened(self, values: Array, scales: Array | None) -> Array:
        """Return the float32 weight that stored values and scales stand for."""
        wide = widen_weight(values, scales, self.format, self.kernel_shape[-1])
        return np.ascontiguousarray(self.from_kernel_order(wide))


def int4_values(levels: Array) -> Array:
    """Return the stored values of int8 levels from -8 to 7, whose last axis has the terms."""
    amounts = [*[(0, 0)] * (levels.ndim - 1), (0, -levels.shape[-1] % BLOCK)]
    codes = np.pad(levels + 8, amounts, constant_values=8).view(np.uint8)
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


@operation()
def widen(w: Tensor, *scales: Tensor, encoding: Encoding) -> Spec:
    """The float32 weight that packed bytes and any scales stand for."""
    return Spec(encoding.shape, FLOAT32)


@widen.on_host
def _widen_in_numpy(w: Array, scales: Array | None = None, *, encoding: Encoding) -> Array:
    return encoding.widened(*unpack_weight(w, scales, encoding.format, encoding.kernel_shape))


def scaled_filters(w: Tensor, scale: Tensor) -> Tensor | None:
    """Multiply each of ``w``'s filters by its ``scale``, unless that takes its format away."""
    node = current().producers[w]
    if node.op is not widen:
        return w * scale.reshape(-1, *[1] * (w.ndim - 1))
    packed, *scales = node.inputs
    if not scales or node.options["encoding"].by_columns:
        return None
    scaled = scaled_scales(scales[0], scale)
    return None if scaled is None else widen(packed, scaled, **node.options)


def scaled_scales(scales: Tensor, scale: Tensor) -> Tensor | None:
    """Return packed scales times one ``scale`` for each filter, if each filter has only one.

    A second copy of the scales of all blocks would add a fifth to the size of an int4 weight.
    """
    panels, blocks, _ = scales.shape
    if blocks > 1:
        return None
    spare = panels * LANES - scale.size
    if spare:
        scale = concat_op(scale, filled((spare,), 0, scale.dtype), axis=0)
    return scales * scale.reshape(panels, 1, LANES)


# The kernels' inputs have the places that the epilogue expects: the residual first, the bias last.


@operation(in_place=1)
def quantized_linear(
    residual: Tensor | None, x: Tensor, *weights: Tensor | None, filters: int, **rest: object
) -> Spec:
    return Spec((*x.shape[:-1], filters), x.dtype)


@quantized_linear.lowering
def _lower_linear(
    backend: Backend,
    out: BackendTensor,
    residual: BackendTensor | None,
    x: BackendTensor,
    w: BackendTensor,
    scales: BackendTensor | None,
    bias: BackendTensor | None,
    filters: int,
    format: str,
    by_row: bool,
    clip: Clip,
) -> Calls:
    rows = math.prod(x.shape[:-1])
    out, residual = with_residual(out, residual, (rows, filters))
    x = x.reshape((rows, x.shape[-1]))
    yield KernelCall("_quantized_linear", out, x, w, scales, bias, residual, format, by_row, clip)


@operation(in_place=1)
def quantized_conv(
    residual: Tensor | None, x: Tensor, *weights: Tensor | None, shape: Shape, **rest: object
) -> Spec:
    """Channels are last. Lines ``(N, L, C)`` run as images of height one."""
    return Spec(shape, x.dtype)


@quantized_conv.lowering
def _lower_conv(
    backend: Backend,
    out: BackendTensor,
    residual: BackendTensor | None,
    x: BackendTensor,
    w: BackendTensor,
    scales: BackendTensor | None,
    bias: BackendTensor | None,
    shape: Shape,
    format: str,
    by_row: bool,
    clip: Clip,
    window: Window,
) -> Calls:
    if len(shape) == 3:
        shape, x = (shape[0], 1, *shape[1:]), x.reshape((x.shape[0], 1, *x.shape[1:]))
    out, residual = with_residual(out, residual, shape)
    tensors = out, x, w, scales, bias, residual
    yield KernelCall("_quantized_conv2d", *tensors, format, by_row, clip, window)


@operation(hook="_quantized_take")
def quantized_take(
    w: Tensor, scales: Tensor | None, indices: Tensor, format: str, terms: int
) -> Spec:
    return Spec((*indices.shape, terms), FLOAT32)
