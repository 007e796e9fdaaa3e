"""Reverse-mode differentiation. A gradient is more nodes in the same trace."""

from collections.abc import Iterable, Sequence

from nativenn._graph.node import Node, Origin
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import current


def downstream(
    nodes: Iterable[Node], sources: Iterable[Tensor], through_integers: bool = False
) -> set[Tensor]:
    """Return ``sources``, and the values that depend on them."""
    reached = set(sources)
    for node in nodes:
        if not reached.isdisjoint(node.inputs):
            reached.update(t for t in node.outputs if through_integers or t.dtype.kind not in "biu")
    return reached


def gradients(
    seeds: Iterable[tuple[Tensor, Tensor]], sources: Sequence[Tensor], start: int = 0
) -> list[Tensor | None]:
    """Return the gradient of each of ``sources``, or ``None`` where it is zero.

    ``seeds`` pairs results with their gradients. No node before ``start`` reads a source.
    """
    trace = current()
    nodes, origin = trace.graph[start:], trace.origin
    reached = downstream(nodes, sources)
    sums: dict[Tensor, Tensor] = {}

    def accumulate(t: Tensor, term: Tensor | None) -> None:
        if term is not None and t in reached:
            sums[t] = sums[t] + term if t in sums else term

    for t, seed in seeds:
        accumulate(t, seed)
    for node in reversed(nodes):
        if sums.keys().isdisjoint(node.outputs) or reached.isdisjoint(node.inputs):
            continue
        if node.op.gradient_rule is None:
            raise _no_derivative(node)
        layer, line, gradient_of = node.origin
        trace.origin = Origin(layer, line, gradient_of or node.op.name)
        dy, y = node.result(map(sums.get, node.outputs)), node.result(node.outputs)
        options = dict(node.options)
        if node.op.selective:
            options["wanted"] = [t in reached for t in node.inputs]
        terms = node.op.gradient_rule(dy, y, *node.inputs, **options)
        for t, term in zip(node.inputs, terms, strict=False):
            accumulate(t, term)
    trace.origin = origin
    return [sums.get(t) for t in sources]


def _no_derivative(node: Node) -> NotImplementedError:
    layer, line, gradient_of = node.origin
    place = f"{layer}, {line}" if layer else line
    if gradient_of:
        return NotImplementedError(f"{gradient_of} has no second derivative ({place})")
    return NotImplementedError(f"{node.op.name} has no derivative ({place})")
