"""Giving products and convolutions their weights in the order that the kernels read them.

Only weights that can be kept between calls are packed here. A kernel packs others as it goes.
"""

from nativenn._graph.node import Node
from nativenn._graph.tensor import Tensor
from nativenn.ops._conv_nhwc import conv_nhwc
from nativenn.ops._movement import transposed_from
from nativenn.ops._packing import pack_columns, pack_filters, packed_linear
from nativenn.ops._passes.rewriter import Patterns, Replacement, Rewriter, retrace
from nativenn.ops._products import linear_op, matmul_op
from nativenn.traits._epilogue import NO_CLIP
from nativenn.traits.channels_last import LANES

# Packing gains nothing for a matrix that stays in the L1 cache, or for this few rows' dot products.
_SMALL_MATRIX = 4096
_FEW_ROWS = 4

pack_matrices = Patterns(linear_op, matmul_op)
pack_conv_filters = Patterns(conv_nhwc)


@pack_matrices.on(linear_op)
def _pack_linear(rewriter: Rewriter, node: Node) -> Replacement:
    return _packed_product(rewriter, *node.inputs, by_columns=False)


@pack_matrices.on(matmul_op)
def _pack_matmul(rewriter: Rewriter, node: Node) -> Replacement:
    a, b = node.inputs
    if node.options["trans_a"] or b.ndim > 2:
        return None
    return _packed_product(rewriter, a, b, None, by_columns=not node.options["trans_b"])


@pack_conv_filters.on(conv_nhwc)
def _pack_conv(rewriter: Rewriter, node: Node) -> Replacement:
    residual, x, w, bias = node.inputs
    if not _is_worth_packing(rewriter, x, w):
        return None
    return retrace(node, residual, x, pack_filters(w), bias)


def _is_worth_packing(rewriter: Rewriter, x: Tensor, w: Tensor) -> bool:
    weight_only = rewriter.weight_only
    return w in weight_only and x not in weight_only and not rewriter.has_backward_pass


def _packed_product(
    rewriter: Rewriter, x: Tensor, w: Tensor, bias: Tensor | None, *, by_columns: bool
) -> Tensor | None:
    """Return ``linear(x, w, bias)``, or with ``by_columns`` that of ``w.T``, if packing pays."""
    if not _is_worth_packing(rewriter, x, w) or w.size <= _SMALL_MATRIX or not x.size:
        return None
    w, axes = transposed_from(w)
    if axes == (1, 0):
        by_columns = not by_columns
    features, depth = w.shape[::-1] if by_columns else w.shape
    if features < LANES or (not by_columns and x.size <= _FEW_ROWS * depth):
        return None
    if by_columns and not features % LANES:
        packed = pack_columns(w)
    else:
        packed = pack_filters(w.T if by_columns else w)
    return packed_linear(None, x, packed, bias, features=features, clip=NO_CLIP)
