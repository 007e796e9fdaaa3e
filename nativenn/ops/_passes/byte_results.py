"""Handing bytes from kernel to kernel, where a file quantises a result with a fixed scale."""

import numpy as np

from nativenn._graph.node import Node
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import current
from nativenn.ops._arithmetic import add_op, maximum_op, minimum_op, where_op
from nativenn.ops._elementwise import relu_op
from nativenn.ops._integer import (
    BYTES,
    UNSCALED,
    conversion,
    converted_from,
    integer_conv,
    integer_linear,
    requantize,
)
from nativenn.ops._movement import reshape_op, transpose_op
from nativenn.ops._passes.clips import clip_of
from nativenn.ops._passes.rewriter import Patterns, Replacement, Rewriter, retrace
from nativenn.ops._pool import max_pool_op
from nativenn.traits._epilogue import NO_CLIP, Clip
from nativenn.traits.integer import Quantizer

_CLIPS = relu_op.op, maximum_op.op, minimum_op.op, where_op.op

hand_over_bytes = Patterns(requantize)


@hand_over_bytes.on(requantize)
def _skip_round_trip(rewriter: Rewriter, node: Node) -> Replacement:
    """Quantising changes nothing in floats that were dequantised alike, and have only moved."""
    (y,) = node.outputs
    step = conversion(node)
    if step is None:
        return None
    x, quantizer = step
    if y.dtype in BYTES:
        levels = _levels_behind(rewriter, x, quantizer, y.dtype, reshape_op)
        return None if levels is None else levels.reshape(y.shape)
    before = converted_from(x)
    if before is None or before[1] != quantizer or before[0].dtype != y.dtype:
        return None
    moves = reshape_op, transpose_op, max_pool_op
    is_on_levels = _levels_behind(rewriter, before[0], quantizer, x.dtype, *moves) is not None
    return before[0] if is_on_levels else None


@hand_over_bytes.on(requantize)
def _quantize_in_kernel(rewriter: Rewriter, node: Node) -> Replacement:
    """A product takes the result's scale into its own, and rounds to bytes."""
    (y,), step = node.outputs, conversion(node)
    kernel = None if step is None or y.dtype not in BYTES else rewriter.exclusive_source(step[0])
    if step is None or kernel is None or kernel.op not in (integer_linear, integer_conv):
        return None
    residual, *inputs, scales, bias = kernel.inputs
    if residual is not None:
        return None
    scale, zero = step[1]
    current().origin = kernel.origin
    low, high = kernel.options["clip"]
    options = {"clip": (_over(low, scale), _over(high, scale)), "out_zero": zero, "dtype": y.dtype}
    bias = None if bias is None else bias / scale
    return retrace(kernel, None, *inputs, scales / scale, bias, **options).reshape(y.shape)


@hand_over_bytes.on(requantize)
def _quantize_sum(rewriter: Rewriter, node: Node) -> Replacement:
    """Dequantising two terms, adding, clipping and quantising are one pass over the elements."""
    (y,), step = node.outputs, conversion(node)
    if step is None or y.dtype not in BYTES:
        return None
    x, reads, clip = _before_clips(rewriter, step[0])
    total = rewriter.exclusive_producer(x, reads)
    terms = total.inputs if total is not None and total.op is add_op.op else (x,)
    if any(term.shape != x.shape for term in terms):
        terms = (x,)
    sources, quantizers = zip(*(converted_from(t) or (t, UNSCALED) for t in terms), strict=True)
    if len(sources) == 1 and sources[0] is step[0]:
        return None
    return requantize(*sources, dtype=y.dtype, quantizers=(*quantizers, step[1]), clip=clip)


@hand_over_bytes.on(transpose_op)
def _transpose_floats(rewriter: Rewriter, node: Node) -> Replacement:
    """A backend transposes floats, while bytes would be left to NumPy."""
    (x,) = node.inputs
    step, found = rewriter.exclusive_producer(x), converted_from(x)
    if step is None or found is None or x.dtype not in BYTES:
        return None
    return retrace(step, found[0].transpose(node.options["axes"]))


def _levels_behind(
    rewriter: Rewriter, x: Tensor, quantizer: Quantizer, dtype: np.dtype[np.generic], *moves: object
) -> Tensor | None:
    """Return the bytes that were dequantised so, and became ``x`` by these operations alone."""
    while rewriter.producer(x).op in moves:
        x = rewriter.producer(x).inputs[0]
    found = converted_from(x)
    is_alike = found is not None and found[1] == quantizer and found[0].dtype == dtype
    return found[0] if found is not None and is_alike else None


def _before_clips(rewriter: Rewriter, x: Tensor) -> tuple[Tensor, int, Clip]:
    """Return what ``x`` is a clip of, how often the clip reads that, and the limits."""
    limits, reads = NO_CLIP, 1
    while True:
        node = rewriter.exclusive_producer(x, reads)
        found = clip_of(rewriter, node) if node is not None and node.op in _CLIPS else None
        if found is None or found.x.shape != x.shape:
            return x, reads, limits
        low, high = max(limits[0], found.limits[0]), min(limits[1], found.limits[1])
        if low >= high:
            return x, reads, limits
        x, reads, limits = found.x, found.reads, (low, high)


def _over(limit: float, scale: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(limit) / np.float32(scale))
