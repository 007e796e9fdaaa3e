"""Recognising ReLU, ReLU6 and other clips to constant limits, and their gradients."""

import math
from typing import NamedTuple

from nativenn._graph.node import CONSTANT, Node
from nativenn._graph.tensor import Tensor
from nativenn.ops._arithmetic import less_equal_op, less_op, maximum_op, minimum_op, where_op
from nativenn.ops._elementwise import relu_grad, relu_op
from nativenn.ops._passes.rewriter import Rewriter
from nativenn.ops._products import RELU
from nativenn.ops._table import TableFunction
from nativenn.traits._epilogue import Clip


class Clipped(NamedTuple):
    """``x`` within ``limits``, in nodes of which ``reads`` read ``x``."""

    x: Tensor
    limits: Clip
    reads: int = 1


class ClipGradient(NamedTuple):
    """``dy``, but 0 where ``y`` has reached one of ``limits``."""

    dy: Tensor
    y: Tensor
    limits: Clip


def clip_of(rewriter: Rewriter, node: Node) -> Clipped | None:
    """Return what a node clips, if it is a clip."""
    if node.op is relu_op.op:
        return Clipped(node.inputs[0], RELU)
    if node.op is where_op.op:
        return _clip_by_comparison(rewriter, *node.inputs)
    for x, other in node.inputs, node.inputs[::-1]:
        limit = _number(rewriter, other)
        if limit is not None and node.op is maximum_op.op:
            return Clipped(x, (limit, math.inf))
        if limit is not None and node.op is minimum_op.op:
            return Clipped(x, (-math.inf, limit))
    return None


def clip_gradient_of(rewriter: Rewriter, node: Node) -> ClipGradient | None:
    """Match ReLU's gradient, or ``where((y <= low) | (high <= y), 0, dy)``."""
    if node.op is relu_grad.op:
        y, dy = node.inputs
        return ClipGradient(dy, y, RELU)
    if node.op is not where_op.op or _number(rewriter, node.inputs[1]) != 0:
        return None
    below, above = _operands(rewriter, node.inputs[0], maximum_op)
    y, start = _operands(rewriter, below, less_equal_op)
    end, same = _operands(rewriter, above, less_equal_op)
    low, high = _number(rewriter, start), _number(rewriter, end)
    if y is None or y is not same or low is None or high is None or low >= high:
        return None
    return ClipGradient(node.inputs[2], y, (low, high))


def _clip_by_comparison(
    rewriter: Rewriter, mask: Tensor, other: Tensor, x: Tensor
) -> Clipped | None:
    """Match ``where(x < limit, limit, x)`` and ``where(limit < x, limit, x)``."""
    limit = _number(rewriter, other)
    if limit is None or rewriter.reads(mask) > 1:
        return None
    smaller, larger = _operands(rewriter, mask, less_op)
    if smaller is x and _number(rewriter, larger) == limit:
        return Clipped(x, (limit, math.inf), reads=2)
    if larger is x and _number(rewriter, smaller) == limit:
        return Clipped(x, (-math.inf, limit), reads=2)
    return None


def _operands(
    rewriter: Rewriter, t: Tensor | None, function: TableFunction
) -> tuple[Tensor | None, ...]:
    """Return the two operands that ``function`` makes ``t`` of, or ``None`` twice."""
    if t is None or rewriter.producer(t).op is not function.op:
        return None, None
    return rewriter.producer(t).inputs


def _number(rewriter: Rewriter, t: Tensor | None) -> float | None:
    """Return the value of a scalar constant that is not NaN."""
    if t is None or t.shape or rewriter.producer(t).op is not CONSTANT:
        return None
    number = float(rewriter.producer(t).options["array"])
    return None if math.isnan(number) else number
