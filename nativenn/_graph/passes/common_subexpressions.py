"""Computing equal values once."""

from collections.abc import Hashable

from nativenn._graph.node import CONSTANT, INPUT, Graph, Node
from nativenn._graph.passes.target import Target
from nativenn._graph.tensor import Tensor
from nativenn._lengths.sameness import same_shape

# Larger constants are not compared, since reading them would cost more than a second copy does.
_SMALL_CONSTANT = 4096


def merge_common_subexpressions(graph: Graph, target: Target) -> Graph:
    """Drop each node that repeats an earlier one of its stage, or passes a value on unchanged."""
    names: dict[Tensor, Tensor] = {}
    seen: dict[Hashable, Node] = {}
    kept = Graph()
    for node in graph:
        node = node.renamed(names)
        if node.op.view and same_shape(node.inputs[0].shape, node.outputs[0].shape):
            names[node.outputs[0]] = node.inputs[0]
            continue
        first = seen.setdefault(_identity(node), node)
        if first is node:
            kept.append(node)
        else:
            names.update(zip(node.outputs, first.outputs, strict=True))
    return kept


def _identity(node: Node) -> Hashable:
    if node.op is CONSTANT:
        array = node.options["array"]
        if array.size <= _SMALL_CONSTANT:
            return array.shape, array.dtype, array.tobytes()
    if node.op.effect or node.op in (CONSTANT, INPUT):
        return node
    return node.op, node.stage, tuple(map(id, node.inputs)), tuple(node.options.items())
