"""Invariant work: nodes that depend on lengths and not on data, such as those that make a mask.

A replay keeps their results. So they run once for a shape, and again if a weight that they read
changes.
"""

from collections.abc import Collection

from nativenn._graph.gradients import downstream
from nativenn._graph.node import CONSTANT, INPUT, READ, Graph, Node
from nativenn._graph.tensor import PYTHON, Tensor
from nativenn._graph.trace import Port
from nativenn._lengths import symbols_in


class InvariantWork:
    """The invariant nodes of a graph. ``weights`` are the inputs that seldom change."""

    def __init__(self, graph: Graph, weights: Collection[Port] = ()) -> None:
        self.nodes: set[Node] = set()
        self.kept: dict[Tensor, int] = {}
        """The results that other nodes read, each with the free axes that it depends on."""
        self.reads_weights = False
        # A plan that reads lengths has one set of calls for all shapes, and keeps nothing.
        if not graph.has(READ):
            symbols = _without_data(graph, weights)
            if any(symbols.values()):
                self._select(graph, symbols)

    def _select(self, graph: Graph, symbols: dict[Node, int]) -> None:
        """Take the nodes that depend on a length, and those that only such nodes read."""
        readers = graph.readers()
        for node in reversed(graph):
            if node not in symbols or node.op in (CONSTANT, INPUT):
                continue
            needed = [
                t
                for t in node.outputs
                if any(r not in self.nodes or r.stage != node.stage for r in readers[t])
            ]
            if symbols[node] or not needed:
                self.nodes.add(node)
                self.kept.update(dict.fromkeys(needed, symbols[node]))
        inputs = [node.outputs[0] for node in symbols if node.op is INPUT]
        from_weights = downstream(symbols, inputs, through_integers=True)
        self.reads_weights = not from_weights.isdisjoint(self.kept)


def _without_data(graph: Graph, weights: Collection[Port]) -> dict[Node, int]:
    """Return the nodes that follow from constants, weights and lengths, with those free axes."""
    found: dict[Node, int] = {}
    known: dict[Tensor | None, int] = {None: 0}
    for node in graph:
        if node.op.effect or not node.outputs or not all(map(known.__contains__, node.inputs)):
            continue
        if node.op is INPUT and node.options["port"] not in weights:
            continue
        if any(t.dtype == PYTHON for t in node.outputs):
            continue
        symbols = 0 if node.op in (CONSTANT, INPUT) else symbols_in(node.options)
        for t in node.inputs:
            symbols |= known[t]
        found[node] = symbols
        known.update(dict.fromkeys(node.outputs, symbols))
    return found
