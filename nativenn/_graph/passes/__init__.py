"""Rewrites of a graph. Each pass keeps the graph's results, and any may be left out.

Those here know no operation. `nativenn.ops` has the ones that match patterns of its operations.
"""

from collections.abc import Callable

from nativenn._graph.node import Graph
from nativenn._graph.passes.target import Target

Pass = Callable[[Graph, Target], Graph]

PASSES: list[Pass] = []
"""Every pass, in order. `nativenn.ops` enters them."""


def optimise(graph: Graph, target: Target) -> Graph:
    """Apply every pass."""
    for rewrite in PASSES:
        graph = rewrite(graph, target)
    return graph
