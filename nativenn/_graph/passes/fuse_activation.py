"""Applying ReLU in the product or convolution that comes before it."""

from dataclasses import replace
from typing import Any

from nativenn._graph.node import Graph, Node


def fuse_activation(graph: Graph, backend: Any) -> Graph:
    """Fuse each ReLU that is the only reader of such a result."""
    if not any(node.op.name == "relu" for node in graph):
        return graph
    readers = graph.readers()
    absorbed: set[Node] = set()
    fused = Graph()
    for node in graph:
        if node.op.takes_activation and len(after := readers[node.outputs[0]]) == 1:
            (relu,) = after
            if relu.op.name == "relu" and relu.stage == node.stage:
                absorbed.add(relu)
                options = {**node.options, "activation": "relu"}
                node = replace(node, outputs=relu.outputs, options=options)
        if node not in absorbed:
            fused.append(node)
    return fused
