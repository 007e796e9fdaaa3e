"""Taking a bias's gradient before that of the max pooling which follows it."""

from dataclasses import replace
from typing import Any

from nativenn._graph.node import Graph, Node


def sum_before_unpooling(graph: Graph, backend: Any) -> Graph:
    """Each pooled gradient goes to one element of its own channel, so the channels' sums stay."""
    producers = graph.producers()

    def rewrite(node: Node) -> Node:
        if node.op.name != "bias_grad" or node.options["axis"] != 1:
            return node
        pool = producers[node.inputs[0]]
        return replace(node, inputs=pool.inputs[:1]) if pool.op.name == "max_pool_grad" else node

    return Graph(map(rewrite, graph))
