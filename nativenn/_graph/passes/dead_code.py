"""Dropping what nothing needs."""

from nativenn._graph.node import Graph
from nativenn._graph.passes.target import Target
from nativenn._graph.tensor import Tensor


def remove_dead_code(graph: Graph, target: Target) -> Graph:
    """Keep the nodes that have an effect, as an output has, and those that they depend on."""
    needed: set[Tensor] = set()
    kept = []
    for node in reversed(graph):
        if node.op.effect or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    return Graph(reversed(kept))
