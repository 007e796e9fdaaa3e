"""Giving the products, convolutions and lookups that read a widened weight its packed bytes.

The choice of a kernel never follows from the number of rows, so neither does a row's result.
"""

import math

import numpy as np

from nativenn._arguments import INT64
from nativenn._graph.node import Node
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import current
from nativenn.ops._base import passing
from nativenn.ops._conv_nhwc import conv_nhwc, conv_transpose_nhwc
from nativenn.ops._indexing import take_op
from nativenn.ops._movement import transpose_op
from nativenn.ops._passes.rewriter import Patterns, Replacement, Rewriter, retrace
from nativenn.ops._products import linear_op, matmul_op
from nativenn.ops._quantized import (
    Encoding,
    quantized_conv,
    quantized_linear,
    quantized_take,
    widen,
)
from nativenn.traits._epilogue import NO_CLIP
from nativenn.traits._formats import BLOCK, blocks_of
from nativenn.traits.channels_last import LANES

use_quantized_kernels = Patterns(widen)
widen_by_lookup = Patterns(widen)


def weight_behind(t: Tensor) -> tuple[Node, bool]:
    """Return the node that makes ``t``, seen through transposes of a matrix, and if it is one."""
    producers, transposed = current().producers, False
    node = producers[t]
    while node.op is passing or (node.op is transpose_op and t.ndim == 2):
        transposed ^= node.op is transpose_op
        if node.inputs[0] not in producers:  # It is a step's own value, in a loop's body.
            break
        node = producers[node.inputs[0]]
    return node, transposed


def _packed(w: Tensor, by_columns: bool = False) -> tuple[Tensor, Tensor | None, Encoding] | None:
    """Return the bytes and the scales of ``w``, if it is packed for such a use."""
    node, transposed = weight_behind(w)
    if node.op is not widen or node.options["encoding"].by_columns != (by_columns != transposed):
        return None
    packed, *scales = node.inputs
    return packed, scales[0] if scales else None, node.options["encoding"]


@use_quantized_kernels.on(linear_op)
def _linear(rewriter: Rewriter, node: Node) -> Replacement:
    return _product(*node.inputs, by_columns=False)


@use_quantized_kernels.on(matmul_op)
def _matmul(rewriter: Rewriter, node: Node) -> Replacement:
    a, b = node.inputs
    if b.ndim != 2:
        return None
    a = a.T if node.options["trans_a"] else a
    return _product(a, b, None, by_columns=not node.options["trans_b"])


def _product(x: Tensor, w: Tensor, bias: Tensor | None, *, by_columns: bool) -> Tensor | None:
    """Each block of a row has its own scale, since transformers have outlying channels."""
    found = _packed(w, by_columns)
    if found is None:
        return None
    packed, scales, encoding = found
    options = {"filters": encoding.kernel_shape[0], "format": encoding.format, "by_row": False}
    return quantized_linear(None, x, packed, scales, bias, clip=NO_CLIP, **options)


@use_quantized_kernels.on(conv_nhwc)
def _convolution(rewriter: Rewriter, node: Node) -> Replacement:
    residual, x, w, bias = node.inputs
    found = _packed(w)
    if found is None or node.options["groups"] != 1:
        return None
    packed, scales, encoding = found
    options = {name: node.options[name] for name in ("shape", "clip", "window")}
    options |= {"format": encoding.format, "by_row": encoding.by_filter}
    return quantized_conv(residual, x, packed, scales, bias, **options)


@use_quantized_kernels.on(take_op)
def _lookup(rewriter: Rewriter, node: Node) -> Replacement:
    table, indices = node.inputs
    found = _packed(table) if table.ndim == 2 and node.options["axis"] == 0 else None
    if found is None:
        return None
    packed, scales, encoding = found
    return quantized_take(packed, scales, indices, format=encoding.format, terms=table.shape[1])


@use_quantized_kernels.on(matmul_op, conv_transpose_nhwc)
def _widen_just_before(rewriter: Rewriter, node: Node) -> Replacement:
    """A gradient widens its weight itself, so that a step holds only one in float32 at a time."""
    *others, w = node.inputs
    source = rewriter.producer(w)
    if source.op is not widen:
        return None
    return retrace(node, *others, widen(*source.inputs, **source.options))


@widen_by_lookup.on(widen)
def _look_up_all_rows(rewriter: Rewriter, node: Node) -> Replacement:
    """The taps of a convolution's filter lie like further terms of one row."""
    packed, *scales = node.inputs
    encoding: Encoding = node.options["encoding"]
    filters, *taps, terms = encoding.kernel_shape
    padded = blocks_of(terms) * BLOCK if scales and taps else terms
    rows = quantized_take(
        packed.reshape(packed.shape[0], -1, LANES, packed.shape[-1]),
        scales[0] if scales else None,
        current().constant(np.arange(filters, dtype=INT64)),
        format=encoding.format,
        terms=math.prod(taps) * padded,
    )
    wide: Tensor = encoding.from_kernel_order(rows.reshape(filters, *taps, padded)[..., :terms])
    return wide
