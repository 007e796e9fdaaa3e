"""A traced graph, made ready to run."""

from collections.abc import Callable, Collection
from typing import Any

from nativenn._graph.invariants import InvariantWork
from nativenn._graph.lower import Backend
from nativenn._graph.memory import Memory
from nativenn._graph.node import OUTPUT, READ, Graph
from nativenn._graph.passes import optimise
from nativenn._graph.passes.target import Target
from nativenn._graph.trace import Port
from nativenn._lengths import hashing_by_formula


class Plan:
    """A graph after the passes, with its memory planned. It serves every thread.

    ``interface`` is the caller's own record of which ports hold its inputs and outputs. If the
    later stages must be ``repeatable``, they never overwrite a value of the first. ``weights`` are
    the inputs that seldom change.
    """

    def __init__(
        self,
        graph: Graph,
        backend: Backend,
        interface: Any,
        repeatable: bool = False,
        optimised: bool = False,
        weights: Collection[Port] = (),
    ) -> None:
        with hashing_by_formula():
            graph = graph if optimised else optimise(graph, Target(backend))
            self.invariant = InvariantWork(graph, weights)
            self.memory = Memory(graph, repeatable, self.invariant.kept)
        self.interface = interface
        self.version: Callable[[], object] = lambda: True
        """Returns the same object until a weight that the invariant work reads has changed."""
        self.conditions: list[Callable[[], bool]] = []
        """The plan is right only for as long as each of these holds."""
        self.opaque = any(node.op.effect and node.op not in (OUTPUT, READ) for node in graph)
        """Whether it runs a user's Python, which may keep tensors of its own."""
        self.is_partial = False
        """Whether it only reads lengths, since its trace failed on guesses at them."""

    def is_outdated(self) -> bool:
        """Say whether a condition fails, as when a global that the trace read has changed."""
        return not all(holds() for holds in self.conditions)
