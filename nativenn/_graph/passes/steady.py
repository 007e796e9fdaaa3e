"""Values that stay the same from one prediction to the next."""

from collections.abc import Callable, Iterable
from typing import Any

from nativenn._graph.node import INPUT, Graph, Node
from nativenn._graph.passes.fold import fold
from nativenn._graph.passes.retrace import retrace
from nativenn._graph.passes.share import share
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import current


def around_steady(graph: Graph, backend: Any, rewrite: Callable[[Node, set[Tensor]], Any]) -> Graph:
    """As `retrace`, for the nodes that depend on more than constants and a model's weights.

    ``rewrite`` also gets the values that do not. A graph that learns has none, and stays as it is.
    """
    if _learns(graph):
        return graph
    steady: set[Tensor] = set()
    seen, changed = 0, False

    def visit(node: Node) -> Any:
        nonlocal seen, changed
        traced = current().graph
        _add_steady(steady, traced[seen:])
        seen = len(traced)
        results = None if steady.issuperset(node.reads()) else rewrite(node, steady)
        changed |= results is not None
        return results

    rewritten = retrace(graph, backend, visit)
    return fold(share(rewritten, backend), backend) if changed else graph


def steady_values(graph: Graph) -> set[Tensor]:
    """Return those that a prediction may keep between calls. A graph that learns has none."""
    steady: set[Tensor] = set()
    if not _learns(graph):
        _add_steady(steady, graph)
    return steady


def _learns(graph: Graph) -> bool:
    return any(node.stage for node in graph)


def _add_steady(steady: set[Tensor], nodes: Iterable[Node]) -> None:
    for node in nodes:
        if _is_steady(node, steady):
            steady.update(node.outputs)


def _is_steady(node: Node, steady: set[Tensor]) -> bool:
    if node.op is INPUT:
        return bool(node.options["outside"] and node.options["port"][0] == "tensor")
    return not node.op.effect and steady.issuperset(node.reads())
