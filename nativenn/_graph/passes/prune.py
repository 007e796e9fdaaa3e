"""Dropping what nothing needs."""

from dataclasses import replace
from typing import Any

from nativenn._graph.node import Graph
from nativenn._graph.tensor import Tensor


def prune(graph: Graph, backend: Any) -> Graph:
    """Keep the nodes that have an effect, as an output has, and those that they depend on."""
    needed: set[Tensor] = set()
    kept = []
    for node in reversed(graph):
        if node.op.effect or not needed.isdisjoint(node.outputs):
            needed.update(node.reads())
            unread = needed.isdisjoint(spare := node.outputs[node.op.main_results :])
            if node.op.main_results and spare and unread:
                node = replace(node, outputs=node.outputs[: node.op.main_results])
            kept.append(node)
    return Graph(reversed(kept))
