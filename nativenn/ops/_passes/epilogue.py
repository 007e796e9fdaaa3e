"""Moving what follows a product, a convolution or a norm into its kernel.

A kernel's epilogue is, in this order: a bias for each channel, a residual, and a clip such as ReLU.
Each rule here fills one of those places, if it and all that come after it are still free.
"""

from collections.abc import Callable
from typing import NamedTuple

from nativenn._graph.node import Node, Operation
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import current
from nativenn._lengths.sameness import match_now, same, same_shape
from nativenn.ops._arithmetic import add_op, maximum_op, minimum_op, multiply_op, where_op
from nativenn.ops._conv import conv_op
from nativenn.ops._conv_nhwc import conv_nhwc, conv_transpose_nhwc
from nativenn.ops._elementwise import relu_op
from nativenn.ops._integer import integer_conv, integer_linear
from nativenn.ops._movement import broadcast_to
from nativenn.ops._norm import batch_norm_grad_nhwc, batch_norm_nhwc
from nativenn.ops._packing import packed_linear
from nativenn.ops._passes.clips import clip_gradient_of, clip_of
from nativenn.ops._passes.folding_limits import are_moderate_shifts, is_moderate_scale
from nativenn.ops._passes.rewriter import Patterns, Replacement, Rewriter, retrace
from nativenn.ops._products import RELU, linear_op, matmul_add, matmul_op
from nativenn.ops._quantized import quantized_conv, quantized_linear, scaled_scales
from nativenn.traits._epilogue import NO_CLIP, Clip


class _Epilogue(NamedTuple):
    """The places that a kernel has."""

    bias: bool = False
    """Whether its last input is a bias along the result's last axis."""
    residual: bool = False
    """Whether its first input is added to the result."""
    takes_clip: Callable[[Clip], bool] = lambda limits: False
    """Says whether its option ``clip`` can have these limits."""


def _is_relu(limits: Clip) -> bool:
    return limits == RELU


def _is_interval(limits: Clip) -> bool:
    return limits[0] < limits[1]


_EPILOGUES: dict[Operation, _Epilogue] = {
    linear_op: _Epilogue(bias=True, takes_clip=_is_relu),
    conv_op: _Epilogue(takes_clip=_is_relu),
    packed_linear: _Epilogue(bias=True, residual=True, takes_clip=_is_interval),
    conv_nhwc: _Epilogue(bias=True, residual=True, takes_clip=_is_interval),
    quantized_linear: _Epilogue(bias=True, residual=True, takes_clip=_is_interval),
    quantized_conv: _Epilogue(bias=True, residual=True, takes_clip=_is_interval),
    integer_linear: _Epilogue(bias=True, residual=True, takes_clip=_is_interval),
    integer_conv: _Epilogue(bias=True, residual=True, takes_clip=_is_interval),
    conv_transpose_nhwc: _Epilogue(residual=True),
    batch_norm_nhwc: _Epilogue(residual=True, takes_clip=_is_interval),
}
_NONE = _Epilogue()

fuse_epilogue = Patterns(*_EPILOGUES, matmul_op, batch_norm_grad_nhwc)


@fuse_epilogue.on(multiply_op.op)
def _scale_filters(rewriter: Rewriter, node: Node) -> Replacement:
    """A scale for each channel goes into a convolution's filters and bias."""
    found = _per_channel(rewriter, node)
    if found is None or found[0].op is not conv_nhwc:
        return None
    kernel, scale = found
    _, x, w, bias = kernel.inputs
    if w not in rewriter.weight_only or not rewriter.weight_only.assume(is_moderate_scale, scale):
        return None
    current().origin = kernel.origin
    scale = scale.reshape(scale.size)
    w = w * scale.reshape(scale.size, *[1] * (w.ndim - 1))
    bias = None if bias is None else bias * scale
    return retrace(kernel, None, x, w, bias).reshape(node.outputs[0].shape)


@fuse_epilogue.on(multiply_op.op)
def _scale_quantized(rewriter: Rewriter, node: Node) -> Replacement:
    """A scale for each channel goes into the scales of integer weights, and into the bias."""
    found = _per_channel(rewriter, node)
    if found is None or found[0].op not in (quantized_linear, quantized_conv):
        return None
    kernel, scale = found
    _, x, w, scales, bias = kernel.inputs
    if scales is None or not rewriter.weight_only.assume(is_moderate_scale, scale):
        return None
    current().origin = kernel.origin
    scale = broadcast_to(scale.reshape(scale.size), kernel.outputs[0].shape[-1])
    scales = scaled_scales(scales, scale)
    if scales is None:
        return None
    bias = None if bias is None else bias * scale
    return retrace(kernel, None, x, w, scales, bias).reshape(node.outputs[0].shape)


@fuse_epilogue.on(add_op.op)
def _add_to_bias(rewriter: Rewriter, node: Node) -> Replacement:
    """A shift for each channel goes into the bias."""
    found = _per_channel(rewriter, node)
    if found is None:
        return None
    kernel, shift = found
    *inputs, bias = kernel.inputs
    terms = [shift] if bias is None else [shift, bias]
    if not rewriter.weight_only.assume(are_moderate_shifts, *terms):
        return None
    current().origin = kernel.origin
    shift = shift.reshape(shift.size)
    bias = broadcast_to(shift, kernel.outputs[0].shape[-1]) if bias is None else bias + shift
    return retrace(kernel, *inputs, bias).reshape(node.outputs[0].shape)


@fuse_epilogue.on(add_op.op)
def _add_residual(rewriter: Rewriter, node: Node) -> Replacement:
    """The kernel of either term moves to the sum's place, where the other term is ready."""
    earlier, later = sorted(node.inputs, key=rewriter.place)
    if not match_now(earlier.shape, later.shape):
        return None
    for t, residual in (later, earlier), (earlier, later):
        kernel = rewriter.exclusive_source(t)
        if kernel is not None and _epilogue_of(kernel).residual and _ends_with_bias(kernel):
            residual = residual.reshape(kernel.outputs[0].shape)
            return retrace(kernel, residual, *kernel.inputs[1:]).reshape(t.shape)
    return None


@fuse_epilogue.on(add_op.op)
def _add_in_product(rewriter: Rewriter, node: Node) -> Replacement:
    """A plain product adds to the earlier term, as an adapter or a branch's gradient does."""
    total, later = sorted(node.inputs, key=rewriter.place)
    product = rewriter.exclusive_source(later)
    if product is None or not _is_plain_product(product) or not match_now(total.shape, later.shape):
        return None
    current().origin = product.origin
    if product.op is linear_op:
        return matmul_add(total, *product.inputs[:2], trans_a=False, trans_b=True)
    return matmul_add(total, *product.inputs, **product.options)


@fuse_epilogue.on(relu_op.op, maximum_op.op, minimum_op.op, where_op.op)
def _apply_clip(rewriter: Rewriter, node: Node) -> Replacement:
    """A clip to constant limits narrows the kernel's own."""
    clip = clip_of(rewriter, node)
    kernel = None if clip is None else rewriter.exclusive_source(clip.x, clip.reads)
    if clip is None or kernel is None:
        return None
    lows, highs = zip(clip.limits, kernel.options.get("clip", NO_CLIP), strict=True)
    limits = max(lows), min(highs)
    if not _epilogue_of(kernel).takes_clip(limits):
        return None
    return retrace(kernel, *kernel.inputs, clip=limits).reshape(node.outputs[0].shape)


@fuse_epilogue.on(batch_norm_grad_nhwc)
def _mask_gradient(rewriter: Rewriter, node: Node) -> Replacement:
    """The gradient of a norm takes in that of the clip which follows the norm."""
    masked, _, *inputs = node.inputs
    masking = rewriter.exclusive_producer(masked)
    found = None if masking is None else clip_gradient_of(rewriter, masking)
    if found is None or not found.dy.shape == found.y.shape == masked.shape:
        return None
    options = {**node.options, "clip": found.limits}
    return batch_norm_grad_nhwc(found.dy, found.y, *inputs, **options)


def fused_steps(kernel: Node) -> list[str]:
    """Name what has been moved into a kernel after its bias."""
    steps = ["add"] if _has_residual(kernel) else []
    limits = kernel.options.get("clip", NO_CLIP)
    if limits != NO_CLIP:
        steps.append("relu" if limits == RELU else "clip")
    return steps


def _epilogue_of(kernel: Node) -> _Epilogue:
    return _EPILOGUES.get(kernel.op, _NONE)


def _has_residual(kernel: Node) -> bool:
    return _epilogue_of(kernel).residual and kernel.inputs[0] is not None


def _ends_with_bias(kernel: Node) -> bool:
    return not fused_steps(kernel)


def _is_plain_product(node: Node) -> bool:
    if node.op is linear_op:
        x, _, bias = node.inputs
        return x.ndim > 1 and bias is None and _ends_with_bias(node)
    return node.op is matmul_op


def _per_channel(rewriter: Rewriter, node: Node) -> tuple[Node, Tensor] | None:
    """Match a kernel's result and a weight with one element, or one for each of its channels."""
    y, vector = sorted(node.inputs, key=rewriter.weight_only.__contains__)
    if vector not in rewriter.weight_only or not same(y.size, node.outputs[0].size):
        return None
    is_row = vector.shape[-1:] == (vector.size,) and same_shape(vector.shape[-1:], y.shape[-1:])
    if not (is_row or vector.size == 1):
        return None
    kernel = rewriter.exclusive_source(y)
    if kernel is None or not (_epilogue_of(kernel).bias and _ends_with_bias(kernel)):
        return None
    return (kernel, vector) if same_shape(kernel.outputs[0].shape[-1:], y.shape[-1:]) else None
