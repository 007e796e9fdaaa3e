"""The graphs within a node: the step of a loop, or a branch.

A body is traced like any other code, and its nodes are then cut out of the trace. What they read
from around them becomes the last inputs of the node that runs the body.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from nativenn._graph.memory import Memory
from nativenn._graph.node import INPUT, OUTPUT, Graph, Node, Origin
from nativenn._graph.tensor import Shaped, Tensor
from nativenn._graph.trace import Port, current
from nativenn._lengths import Length, hashing_by_formula, lengths_in

_PARAMETER: Port = ("parameter", 0)


@dataclass(eq=False)
class Body:
    """Nodes, with the values that they are given and those that they give. Nothing changes one."""

    nodes: list[Node]
    ys: list[Tensor | None] = field(default_factory=list)
    """The results of a branch, or those that a loop stacks. One that is ``None`` is not written."""
    carry: list[Tensor] = field(default_factory=list)
    next_carry: list[Tensor] = field(default_factory=list)
    xs: list[Tensor] = field(default_factory=list)
    """This step's row of each stack that a loop goes through."""
    step: Tensor | None = None
    """The number of this step, as a Python object."""
    free: list[Tensor] = field(default_factory=list)
    """The values from around it, which are the same in every step."""
    uncopied: frozenset[Port] = frozenset()
    """The ports of the rows that kernels read or write in their stacks. Others are copied."""

    def parameters(self) -> list[Tensor]:
        """Return the values that differ from step to step, and that no node makes."""
        return [*self.carry, *self.xs, *([] if self.step is None else [self.step])]

    def results(self) -> list[Tensor]:
        """Return the values that it gives."""
        return [*self.next_carry, *(t for t in self.ys if t is not None)]

    def reads(self) -> dict[Tensor, None]:
        """Return, in order, the values that it needs and does not make."""
        made = {t for node in self.nodes for t in node.outputs}
        read = [*(t for node in self.nodes for t in node.reads()), *self.results()]
        return dict.fromkeys(t for t in read if t not in made)

    def captured(self) -> list[Tensor]:
        """Return what it reads from around it."""
        own = set(self.parameters())
        return [t for t in self.reads() if t not in own]

    def renamed(self, names: Mapping[Tensor, Tensor]) -> "Body":
        """Return a body that reads other values."""
        return replace(
            self,
            nodes=[node.renamed(names) for node in self.nodes],
            ys=[None if t is None else names.get(t, t) for t in self.ys],
            next_carry=[names.get(t, t) for t in self.next_carry],
            free=[names.get(t, t) for t in self.free],
        )

    def reading(self, inputs: Sequence[Tensor]) -> "Body":
        """Return a body whose free values are the last of its node's ``inputs`` themselves."""
        free = inputs[len(inputs) - len(self.free) :]
        return self.renamed(dict(zip(self.free, free, strict=True)))

    def without_dead_code(self) -> "Body":
        """Return it with only the nodes that its results need."""
        return replace(self, nodes=needed_for(self.results(), self.nodes))

    def graph(self) -> Graph:
        """Return it with inputs and outputs. A carry has one port for its old and its new value."""
        graph, read = Graph(), self.reads()
        steps = [] if self.step is None else [self.step]
        given = {"carry": self.carry, "x": self.xs, "step": steps, "free": self.free}
        for group, values in given.items():
            for i, t in enumerate(values):
                if t in read:
                    is_external = group != "x" or (group, i) in self.uncopied
                    options = {"port": (group, i), "external": is_external}
                    graph.append(Node(INPUT, (), (t,), options, Origin(), 0))
        graph += [replace(node, stage=0) if node.stage else node for node in self.nodes]
        is_loop = self.step is not None
        for group, results in ("y", self.ys), ("carry", self.next_carry):
            for i, result in enumerate(results):
                if result is not None:
                    is_external = group == "carry" or not is_loop or (group, i) in self.uncopied
                    options = {"port": (group, i), "external": is_external}
                    graph.append(Node(OUTPUT, (result,), (), options, Origin(), 0))
        return graph

    def with_graph(self, graph: Graph) -> "Body":
        """Undo `graph`, after the passes have rewritten it."""
        results = {node.options["port"]: node.inputs[0] for node in graph if node.op is OUTPUT}
        return replace(
            self,
            nodes=[node for node in graph if node.op not in (INPUT, OUTPUT)],
            ys=[results.get(("y", i)) for i in range(len(self.ys))],
            next_carry=[results["carry", i] for i in range(len(self.carry))],
        )

    @cached_property
    def memory(self) -> Memory:
        """Its buffers, which every step uses again."""
        with hashing_by_formula():
            return Memory(self.graph(), repeatable=False)

    @cached_property
    def nodes_with_lengths(self) -> set[Node]:
        """The nodes of `memory` whose options must be evaluated for each shape."""
        return {node for node in self.memory.graph if node.depends_on_lengths()}


def needed_for(results: Iterable[Tensor], nodes: Sequence[Node]) -> list[Node]:
    """Return those of ``nodes`` that the results depend on."""
    needed, kept = set(results), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    return kept[::-1]


def bodies_of(node: Node) -> tuple[Body, ...]:
    """Return the bodies that a node runs, if any."""
    return node.options.get("bodies", ())  # type: ignore[no-any-return]


def flattened(nodes: Iterable[Node]) -> Iterator[Node]:
    """Yield every node that may run, to show who reads what. The result cannot be planned.

    The nodes of a body read the values around it, and the node that runs it reads its results.
    """
    for node in nodes:
        bodies = bodies_of(node)
        if bodies:
            start = len(node.inputs) - len(bodies[0].free)
            inputs = list(node.inputs[:start])
            for body in bodies:
                body = body.reading(node.inputs)
                yield from flattened(body.nodes)
                inputs += body.results()
            node = replace(node, inputs=tuple(inputs))
        yield node


def body_options(bodies: Sequence[Body]) -> dict[str, Any]:
    """Return the options of a node that runs these bodies.

    A body's shapes stay formulas. So that they can be evaluated, ``lengths`` lists each `Length` in
    them by its number, and a plan fills those in as it does in any other option.
    """
    lengths: dict[int, Length] = {}
    for body in bodies:
        made = [t for node in body.nodes for t in node.outputs]
        shapes = [t.shape for t in (*body.parameters(), *body.free, *made)]
        lengths |= lengths_in((shapes, [node.options for node in body.nodes]))
    return {"bodies": tuple(bodies), "lengths": tuple(lengths.items())}


@contextmanager
def cut_out() -> Iterator[list[Node]]:
    """Move the nodes that the block traces to a list. A model's inputs stay in the trace."""
    trace = current()
    start, nodes = len(trace.graph), list[Node]()
    trace.depth += 1
    try:
        yield nodes
    finally:
        trace.depth -= 1
        traced = trace.graph[start:]
        del trace.graph[start:]
        for node in traced:
            if node.op is INPUT and node.options["port"] != _PARAMETER:
                trace.graph.append(node)
                continue
            if node.op is not INPUT:
                nodes.append(node)
            for t in node.outputs:
                trace.producers.pop(t, None)


def parameter(spec: Shaped) -> Tensor:
    """Return a new value that the body which is being traced is given."""
    return current().input(_PARAMETER, spec)


def reopen(body: Body) -> None:
    """Put a body's values back in the trace, within `cut_out`, so that more nodes can read them."""
    trace = current()
    for t in body.parameters():
        trace.append(Node(INPUT, (), (t,), {"port": _PARAMETER}, Origin(), trace.stage))
    for node in body.nodes:
        trace.append(node)
