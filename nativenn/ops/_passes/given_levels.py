"""Reading a file's quantised weights as they are, where its nodes first dequantise them."""

import math
from typing import NamedTuple

import numpy as np

from nativenn._dispatch.owners import owner
from nativenn._graph.node import Node
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import current
from nativenn.ops._block_products import BlockWeight, block_product
from nativenn.ops._conv import conv_op
from nativenn.ops._indexing import take_op
from nativenn.ops._integer import BYTES, converted_from
from nativenn.ops._integer_products import (
    ByteWeight,
    byte_convolution,
    byte_product,
    suits_byte_convolution,
)
from nativenn.ops._levels import Array, array_behind, dequantize_op, dequantized
from nativenn.ops._movement import reshape_op, transposed_from
from nativenn.ops._passes.rewriter import Patterns, Replacement, Rewriter
from nativenn.ops._products import linear_op, matmul_op
from nativenn.traits._formats import BLOCK

# The file sums floats, which do not wrap as the integer sum of more terms might.
_MOST_TERMS = 2**31 // 255**2

use_given_levels = Patterns(dequantize_op)


class _Given(NamedTuple):
    """The constants that a `dequantize_op` reads."""

    node: Node
    levels: Array
    scale: Array
    zero: Array

    def is_by_filter(self, axis: int) -> bool:
        """Say whether it has plain bytes, with one scale for each index of ``axis`` at most."""
        lengths = ((t.size, t.shape[axis]) for t in (self.scale, self.zero) if t.size > 1)
        options = self.node.options
        is_plain = not (options["bits"] or options["block"]) and self.zero.dtype in BYTES
        return is_plain and all(size == length for size, length in lengths)


def _given(rewriter: Rewriter, w: Tensor) -> _Given | None:
    node = rewriter.producer(w)
    if node.op is not dequantize_op or not w.size:
        return None
    levels, scale, zero = map(array_behind, node.inputs)
    if levels is None or scale is None or zero is None or levels.dtype not in BYTES:
        return None
    return _Given(node, levels, scale, zero)


def _byte_operands(
    rewriter: Rewriter, x: Tensor, given: _Given, filters_last: bool
) -> tuple[Tensor, Tensor, ByteWeight, Array] | None:
    """Return the first arguments of `byte_product`, if ``x`` is dequantised bytes too."""
    source = x
    while rewriter.producer(source).op is reshape_op:
        (source,) = rewriter.producer(source).inputs
    found = converted_from(source)
    if found is None or not given.is_by_filter(-1 if filters_last else 0):
        return None
    levels, (scale, zero) = found
    w = ByteWeight(given.levels, given.zero, filters_last)
    if given.levels.size // w.filters > _MOST_TERMS:
        return None
    quantizer = current().constant(np.array([1, zero], x.dtype))
    return levels.reshape(x.shape), quantizer, w, np.float32(scale) * given.scale.astype(np.float32)


@use_given_levels.on(conv_op)
def _convolution(rewriter: Rewriter, node: Node) -> Replacement:
    x, w, bias = node.inputs
    given, geometry = _given(rewriter, w), dict(node.options)
    del geometry["winograd"]
    if given is None or not suits_byte_convolution(w.shape, geometry["groups"]):
        return None
    operands = _byte_operands(rewriter, x, given, filters_last=False)
    if operands is None or owner(rewriter.backend, "_integer_conv2d") is None:
        return None
    return byte_convolution(*operands, bias, **geometry)


@use_given_levels.on(linear_op)
def _linear(rewriter: Rewriter, node: Node) -> Replacement:
    x, w, bias = node.inputs
    return _product(rewriter, x, w, bias, filters_last=False)


@use_given_levels.on(matmul_op)
def _matmul(rewriter: Rewriter, node: Node) -> Replacement:
    a, b = node.inputs
    if node.options["trans_a"] or b.ndim > 2:
        return None
    return _product(rewriter, a, b, None, filters_last=not node.options["trans_b"])


def _product(
    rewriter: Rewriter, x: Tensor, w: Tensor, bias: Tensor | None, filters_last: bool
) -> Tensor | None:
    w, axes = transposed_from(w)
    given, filters_last = _given(rewriter, w), filters_last != (axes == (1, 0))
    if given is None:
        return None
    operands = _byte_operands(rewriter, x, given, filters_last)
    if operands is not None and owner(rewriter.backend, "_integer_linear") is not None:
        return byte_product(*operands, bias)
    if owner(rewriter.backend, "_quantized_linear") is None:
        return None
    options, terms_axis = given.node.options, 0 if filters_last else 1
    if given.is_by_filter(1 - terms_axis):
        block = math.ceil(w.shape[terms_axis] / BLOCK) * BLOCK
    elif options["block"] and options["block"] % BLOCK == 0 and options["axis"] == terms_axis:
        block = options["block"]
    else:
        return None
    weight = BlockWeight(*given[1:], filters_last, block, options["bits"], w.shape[terms_axis])
    return block_product(x, weight, bias, coarse=options["coarse"])


@use_given_levels.on(take_op)
def _lookup(rewriter: Rewriter, node: Node) -> Replacement:
    """Only the rows that are looked up are dequantised."""
    (table, indices), axis = node.inputs, node.options["axis"]
    source = rewriter.producer(table)
    if source.op is not dequantize_op:
        return None
    options = dict(source.options)
    cuts_blocks = options["block"] and options["axis"] == axis
    if cuts_blocks or (options["bits"] and axis == table.ndim - 1):
        return None

    def picked(t: Tensor) -> Tensor:
        if t.shape[axis] == 1:
            return t.reshape(*t.shape[:axis], *[1] * indices.ndim, *t.shape[axis + 1 :])
        return take_op(t, indices, axis=axis)

    levels, scale, zero = source.inputs
    if options["axis"] > axis:
        options["axis"] += indices.ndim - 1
    return dequantized(take_op(levels, indices, axis=axis), picked(scale), picked(zero), **options)
