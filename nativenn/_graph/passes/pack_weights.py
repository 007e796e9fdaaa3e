"""Giving convolutions and products their weights in the order that the kernels read them."""

from typing import Any

from nativenn._graph.node import Graph, Node
from nativenn._graph.passes.steady import around_steady
from nativenn._graph.tensor import Tensor


def pack_weights(graph: Graph, backend: Any) -> Graph:
    """Pack those that can be kept between calls. A kernel packs the others as it goes."""
    if not any("packing" in node.op.rules for node in graph):
        return graph

    def rewrite(node: Node, steady: set[Tensor]) -> Any:
        rule = node.op.rules.get("packing")
        return rule and rule(steady, *node.inputs, **node.options)

    return around_steady(graph, backend, rewrite)
