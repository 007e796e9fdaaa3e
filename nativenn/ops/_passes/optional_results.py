"""Sparing a kernel the result that serves only a backward pass, if there is none."""

from dataclasses import replace

from nativenn._graph.node import Graph, Node
from nativenn._graph.passes.target import Target
from nativenn.ops._losses import cross_entropy_op
from nativenn.ops._recurrent import gru, lstm

_LAST_RESULT_IS_OPTIONAL = lstm, gru, cross_entropy_op


def drop_optional_results(graph: Graph, target: Target) -> Graph:
    """Leave out the last result of each such node, unless something reads it."""
    if not graph.has(*_LAST_RESULT_IS_OPTIONAL):
        return graph
    read = {t for node in graph for t in node.inputs}

    def trimmed(node: Node) -> Node:
        if node.op in _LAST_RESULT_IS_OPTIONAL and node.outputs[-1] not in read:
            return replace(node, outputs=node.outputs[:-1])
        return node

    return Graph(map(trimmed, graph))
