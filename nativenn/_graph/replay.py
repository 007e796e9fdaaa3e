"""Binding a planned graph to tensors and hooks, so that running it is a loop over calls."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn._dispatch.kernel_call import BoundCall
from nativenn._graph.lower import Backend, allocate, copier, lower, upload
from nativenn._graph.memory import Buffer, Memory
from nativenn._graph.node import CONSTANT, INPUT, OUTPUT, Graph, Node
from nativenn._graph.passes import optimise
from nativenn._graph.passes.target import Target
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import Port

LARGE = 2**14
"""From this many elements, binding a node to a lent tensor costs less than copying that."""

Held = Mapping[str, Callable[[Any], Any]]
"""For each group of outside ports whose tensors stay the same, the function that finds them."""


class Plan:
    """A graph after the passes, with its memory planned. ``notes`` is for whoever traced it."""

    def __init__(
        self,
        graph: Graph,
        backend: Backend,
        notes: Any,
        repeatable: bool = False,
        optimised: bool = False,
    ) -> None:
        self.memory = Memory(graph if optimised else optimise(graph, Target(backend)), repeatable)
        self.conditions: list[Callable[[], bool]] = []
        """The plan is right only for as long as each of these holds."""
        self.notes = notes
        self.bytes = sum(size * dtype.itemsize for dtype, size in self.memory.sizes.items())
        self.opaque = any(n.op.effect and n.op is not OUTPUT for n in self.memory.graph)


class _Tensors:
    """The backend's tensor for each value. Equal ones are one object, as work in place requires."""

    def __init__(self, backend: Backend, plan: Plan, arena: Mapping[Any, Any], held: Held) -> None:
        self._backend, self._arena, self._held = backend, arena, held
        self._buffers = plan.memory.buffers
        self._views: dict[Any, dict[tuple[int, ...], Any]] = {}
        self.lent: dict[Port, Any] = {}
        self.bound: dict[Node, tuple[list[int], list[Any], list[BoundCall]]] = {}

    def is_lent(self, port: Port | None) -> bool:
        return port is not None and port[0] not in self._held

    def at(self, port: Port) -> Any:
        return self.lent[port] if self.is_lent(port) else self._held[port[0]](port[1])

    def find(self, t: Tensor) -> Any:
        buffer = self._buffers[t]
        if buffer.port is not None:
            whole = self.at(buffer.port)
            return whole if whole.shape == t.shape else whole.reshape(t.shape)
        if buffer not in self._views:
            self._views[buffer] = {buffer.value.shape: self._make(buffer)}
        views = self._views[buffer]
        if t.shape not in views:
            views[t.shape] = views[buffer.value.shape].reshape(t.shape)
        return views[t.shape]

    def _make(self, buffer: Buffer) -> Any:
        t = buffer.value
        if buffer.constant is not None:
            return upload(self._backend, buffer.constant)
        if buffer.pooled and t.dtype in self._arena:
            return self._arena[t.dtype][buffer.offset :][: t.size].reshape(t.shape)
        return allocate(self._backend, t)

    def calls(self, node: Node) -> list[BoundCall]:
        if node.op is not OUTPUT:
            return lower(self._backend, node, self.find)
        return [copier(self._backend, self.at(node.options["port"]), self.find(node.inputs[0]))]

    def run(self, node: Node, ports: list[Port]) -> None:
        """Run a node that touches these lent ports. It is bound anew if one has another tensor."""
        tensors = [self.lent[port] for port in ports]
        identities = list(map(id, tensors))
        if node not in self.bound or self.bound[node][0] != identities:
            self.bound[node] = identities, tensors, self.calls(node)
        for call in self.bound[node][2]:
            call()


class Replay:
    """A plan's calls, bound to an arena and to the caller's tensors.

    An outside port that is not ``held`` takes whatever ``lent`` has for it when the plan runs, and
    only the nodes that touch it are bound anew when that changes.
    """

    def __init__(self, backend: Backend, plan: Plan, arena: Mapping[Any, Any], held: Held) -> None:
        tensors, buffers = _Tensors(backend, plan, arena, held), plan.memory.buffers
        self.plan, self.notes, self.lent = plan, plan.notes, tensors.lent
        self._bound = tensors.bound
        self.ports: dict[str, dict[Any, Any]] = defaultdict(dict)
        """The plan's own tensors for its inputs and outputs, by group and name."""
        self.kernels: list[tuple[Node, list[BoundCall]]] = []
        self._stages: dict[int, list[BoundCall]] = defaultdict(list)
        for node in plan.memory.graph:
            values = [*node.reads(), *node.outputs]
            ports = [buffers[t].port for t in values]
            if node.op in (INPUT, OUTPUT):
                port = group, name = node.options["port"]
                if not node.options["outside"]:
                    self.ports[group][name] = tensors.find(values[0])
                if not node.options["outside"] or port in ports:
                    continue
                ports.append(port)
            elif node.op.view or node.op is CONSTANT:
                continue
            late: list[Any] = [*filter(tensors.is_lent, ports)]
            calls: list[BoundCall] = (
                [partial(tensors.run, node, late)] if late else tensors.calls(node)
            )
            if calls:
                self.kernels.append((node, calls))
            self._stages[node.stage] += calls
        self._load = backend._load
        self.to_numpy: Callable[[Any], NDArray[Any]] = backend._to_numpy

    def feed(self, group: str, arrays: Sequence[NDArray[np.generic]]) -> None:
        """Copy arrays of the traced shapes to the numbered inputs of a group that are read."""
        for number, tensor in self.ports[group].items():
            self._load(tensor, arrays[number])

    def give_back(self, *ports: Port) -> None:
        """Let go of the tensors that were lent for these ports, or for all."""
        for port in ports or list(self.lent):
            del self.lent[port]
        self._bound.clear()

    def run(self, stage: int = 0) -> None:
        """Make the calls of a stage."""
        for call in self._stages[stage]:
            call()
