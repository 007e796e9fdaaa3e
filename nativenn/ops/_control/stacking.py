"""Tracing a node of a loop's body once for all steps, on stacks whose first axis is the step."""

from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from nativenn._graph.node import Node
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import Primitive, current
from nativenn._lengths.sameness import same, same_shape
from nativenn.ops._arithmetic import add_op
from nativenn.ops._base import numpy
from nativenn.ops._indexing import checked_indices, take_grad, take_op
from nativenn.ops._movement import reshape_op, transpose_op
from nativenn.ops._products import bias_grad, linear_op, matmul_op
from nativenn.ops._table import padded

_ALONG_AXIS = ("softmax", "log_softmax", "split", "concat")


def can_stack(node: Node, varying: Container[Tensor]) -> bool:
    """Say whether `stacked` takes a node, of whose inputs these differ from step to step."""
    varies = [t in varying for t in node.inputs]
    if _is_elementwise(node):  # A stack of broadcasts could take far more memory than the loop.
        return any(t in varying and same(t.size, node.outputs[0].size) for t in node.inputs)
    if node.op in (reshape_op, transpose_op):
        return True
    if node.op is matmul_op and (node.options["trans_a"] or node.inputs[1].ndim > 2):
        return False
    if node.op in (linear_op, matmul_op):
        return not any(varies[1:])
    if node.op is take_op:
        return not varies[0] and node.options["axis"] == 0
    return node.op.name in _ALONG_AXIS and all(varies)


def gains_by_stacking(node: Node) -> bool:
    """One large product reads its weights once, and NumPy's work is mostly the cost of a call."""
    return node.op in (linear_op, matmul_op, take_op, numpy)


def _is_elementwise(node: Node) -> bool:
    if node.op is not numpy:
        return node.op.elementwise or node.op.name == "astype"
    function = node.options["function"]
    is_ufunc = isinstance(function, np.ufunc) and function.signature is None
    return is_ufunc or function in (np.where, checked_indices)


def stacked(node: Node, stacks: Mapping[Tensor, Tensor], steps: int) -> dict[Tensor, Tensor]:
    """Return the stack of each of a node's results. An input without a stack serves every step."""
    inputs, options = [stacks.get(t, t) for t in node.inputs], dict(node.options)
    result = node.outputs[0]
    if _is_elementwise(node):
        for i, t in enumerate(node.inputs):
            if t in stacks:
                inputs[i] = stacks[t].reshape(steps, *padded(t.shape, result.ndim))
    if "shape" in options:
        options["shape"] = (steps, *result.shape)
    if "spec" in options:
        options["spec"] = Spec((steps, *result.shape), result.dtype)
    if node.op is transpose_op:
        options["axes"] = (0, *(axis + 1 for axis in options["axes"]))
    if node.op.name in _ALONG_AXIS:
        options["axis"] += 1
    results = _retraced(node, inputs, options)
    return dict(zip(node.outputs, results if node.op.several else [results], strict=True))


def _retraced(node: Node, inputs: list[Tensor], options: dict[str, Any]) -> Any:
    assert isinstance(node.op, Primitive)
    trace = current()
    outer, trace.origin = trace.origin, node.origin
    try:
        return node.op.whole(*inputs, **options)
    finally:
        trace.origin = outer


def split_sum(t: Tensor, varying: Container[Tensor]) -> tuple[list[Node], list[Tensor]]:
    """Split a value into terms of its size: the nodes that `summed` takes, and other values."""
    nodes, others, waiting = [], [], [t]
    while waiting:
        term = waiting.pop()
        node = current().producers[term]
        operands_vary = term in varying and all(x in varying for x in node.reads())
        is_sum = node.op is add_op.op and all(same_shape(x.shape, term.shape) for x in node.inputs)
        if term in varying and (is_sum or node.op is reshape_op):
            waiting += node.inputs
        elif operands_vary and _sums_over_rows(node):
            nodes.append(node)
        else:
            others.append(term)
    return nodes, others


def _sums_over_rows(node: Node) -> bool:
    if node.op is matmul_op:
        return bool(node.inputs[0].ndim == node.inputs[1].ndim)
    if node.op is bias_grad:
        return bool(node.options["axis"] == node.inputs[0].ndim - 1)
    return node.op is take_grad and node.options["axis"] == 0


def summed(node: Node, stacks: Mapping[Tensor, Tensor]) -> Tensor:
    """Return the sum of a node's result over all steps, as one node of its kind."""
    inputs, options = [stacks[t] for t in node.inputs], dict(node.options)
    if node.op is matmul_op:
        a, b = inputs
        a_terms, b_terms = -2 if options["trans_a"] else -1, -1 if options["trans_b"] else -2
        inputs = [_steps_into(a, a_terms), _steps_into(b, b_terms)]
    elif node.op is bias_grad:
        options["axis"] += 1
    result: Tensor = _retraced(node, inputs, options)
    return result


def _steps_into(stack: Tensor, axis: int) -> Tensor:
    """Merge the steps with an axis that a product sums over."""
    axis += stack.ndim
    shape = stack.shape
    moved = stack.transpose([*range(1, axis), 0, *range(axis, stack.ndim)])
    return moved.reshape(*shape[1:axis], shape[0] * shape[axis], *shape[axis + 1 :])
