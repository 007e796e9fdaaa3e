"""Moving a batch norm with fixed statistics into the weights before it."""

from typing import Any

from nativenn._graph.node import Graph, Node
from nativenn._graph.passes.retrace import may_reshape_networks, retrace
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import current


def fold_batch_norm(graph: Graph, backend: Any) -> Graph:
    """Fold each that is the only reader of its input. Its own gradient would be a second."""
    if not (any("folding" in node.op.rules for node in graph) and may_reshape_networks(backend)):
        return graph
    readers, learning = graph.readers(), any(node.stage for node in graph)

    def source(t: Tensor) -> Node | None:
        return current().producers[t] if len(readers.get(t, ())) == 1 else None

    def rewrite(node: Node) -> Any:
        rule = node.op.rules.get("folding")
        return rule and rule(source, learning, *node.inputs, **node.options)

    return retrace(graph, backend, rewrite)
