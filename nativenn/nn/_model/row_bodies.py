"""Writing loops and branches out, for the proof that a network keeps its rows apart.

The result is never run. It has the same ways from each input to each output, along the same axes.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nativenn._graph.bodies import bodies_of
from nativenn._graph.node import INPUT, Graph, Node, Operation, Origin
from nativenn._graph.tensor import PYTHON, Tensor

# Beyond this, as with loops in loops that have large carries, the rows count as mixed.
_MAX_NODES = 100_000

_EITHER = Operation("either", elementwise=True)
"""Its result is any one of its inputs."""
_ROW, _STACK = Operation("row_of_stack"), Operation("stack_of_rows")


def written_out(graph: Graph) -> Graph:
    """Return a graph whose nodes have no bodies, with the same values around those."""
    if not any(map(bodies_of, graph)):
        return graph
    writer = _BodyWriter()
    for node in graph:
        writer.add(node)
    return writer.graph


class _BodyWriter:
    def __init__(self) -> None:
        # The stand-ins read this, so that nothing takes their results for constants.
        self._unknown = Tensor((), PYTHON)
        options = {"port": ("step", 0), "external": False}
        self.graph = Graph([Node(INPUT, (), (self._unknown,), options, Origin(), 0)])

    def add(self, node: Node) -> None:
        bodies = bodies_of(node)
        if not bodies or len(self.graph) > _MAX_NODES:
            self.graph.append(node)
        elif len(bodies) == 1:
            self._add_loop(node)
        else:
            sides = [self._copy(node, number, {}) for number in range(len(bodies))]
            for y, *results in zip(node.outputs, *sides, strict=True):
                self._stand_in(_EITHER, y, [node.inputs[0], *filter(_is_given, results)])

    def _add_loop(self, node: Node) -> None:
        """A step for each value of the carry lets any reach any other, and one more reads them."""
        (body,), steps = bodies_of(node), node.options.get("steps")
        carried = len(body.carry)
        carry = list(node.inputs[:carried])
        rows = [
            self._stand_in(_ROW, Tensor(row.shape, row.dtype), [x])
            for row, x in zip(body.xs, node.inputs[carried:], strict=False)
        ]
        for _ in range(carried + 1):
            given = zip(body.parameters(), [*carry, *rows, self._unknown], strict=True)
            results = self._copy(node, 0, dict(given))
            flag = [carry[0], results[0]] if steps is None else []
            carry = [
                self._stand_in(_EITHER, Tensor(old.shape, old.dtype), [old, new, *flag])
                for old, new in zip(carry, results, strict=False)
            ]
        for y, last in zip(node.outputs, carry, strict=False):
            self._stand_in(_EITHER, y, [last], steps=steps)
        for y, row in zip(node.outputs[carried:], results[carried:], strict=True):
            self._stand_in(_STACK, y, [row], steps=steps)

    def _copy(self, node: Node, number: int, names: dict[Tensor, Tensor]) -> list[Any]:
        """Add the nodes of a body with new values, and return its next carry and its results."""
        body = bodies_of(node)[number].reading(node.inputs)
        for inner in body.nodes:
            outputs = tuple(Tensor(t.shape, t.dtype) for t in inner.outputs)
            self.add(replace(inner.renamed(names), outputs=outputs))
            names.update(zip(inner.outputs, outputs, strict=True))
        return [t if t is None else names.get(t, t) for t in (*body.next_carry, *body.ys)]

    def _stand_in(
        self, op: Operation, result: Tensor, inputs: Sequence[Tensor], **options: Any
    ) -> Tensor:
        self.graph.append(Node(op, (*inputs, self._unknown), (result,), options, Origin(), 0))
        return result


def _is_given(t: Tensor | None) -> bool:
    return t is not None
