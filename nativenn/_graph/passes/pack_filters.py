"""Giving convolutions their filters in the order that the kernels read them."""

from typing import Any

from nativenn._graph.node import CONSTANT, INPUT, Graph, Node
from nativenn._graph.passes.fold import fold
from nativenn._graph.passes.retrace import retrace
from nativenn._graph.passes.share import share
from nativenn._graph.tensor import Tensor


def pack_filters(graph: Graph, backend: Any) -> Graph:
    """Pack those that can be kept between calls. A kernel packs the others as it goes."""
    if not any("packing" in node.op.rules for node in graph) or any(node.stage for node in graph):
        return graph
    steady: set[Tensor] = set()

    def rewrite(node: Node) -> Any:
        if _is_steady(node, steady):
            steady.update(node.outputs)
            return None
        rule = node.op.rules.get("packing")
        return rule and rule(steady, *node.inputs, **node.options)

    return fold(share(retrace(graph, backend, rewrite), backend), backend)


def _is_steady(node: Node, steady: set[Tensor]) -> bool:
    """Say whether a node depends on constants and a model's weights alone."""
    if node.op is INPUT:
        return bool(node.options["outside"] and node.options["port"][0] == "tensor")
    return node.op is CONSTANT or (not node.op.effect and steady.issuperset(node.reads()))
