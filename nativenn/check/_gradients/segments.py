"""Running a part of a traced graph by itself, forward and backward, in float64."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from nativenn._arguments import FLOAT64
from nativenn._graph.gradients import downstream, gradients
from nativenn._graph.node import CONSTANT, INPUT, OUTPUT, Graph, Node, Origin
from nativenn._graph.plan import Plan
from nativenn._graph.replay import Replay
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import tracing
from nativenn._graph.workspace import Workspace
from nativenn.check._judging.rounding import Array
from nativenn.nn._model.network import ModelWorkspace
from nativenn.nn._model.store import Store
from nativenn.ops._base import no_gradient
from nativenn.ops._movement import zeros_like

Values = Mapping[Tensor, Array]


class EvaluatedGraph:
    """A graph, with the value of each tensor that passes from one layer to another.

    A value whose gradient is stopped counts as a constant, which it is to the gradient.
    """

    def __init__(
        self, graph: Graph, given: Values, results: list[Tensor], backend: Any, store: Store | None
    ) -> None:
        self.backend, self.store, self.results = backend, store, results
        self.producers = graph.producers()
        work = [node for node in graph if node.op not in (INPUT, CONSTANT, OUTPUT)]
        self.nodes = _nodes_behind(results, work)
        self.params: dict[Tensor, str] = {}
        """The parameters that learn, with their names."""
        self._state: dict[str, Array] = {}
        self.values = dict(given)
        if store is not None:
            self._copy_tensors(store)
        self.varying = downstream(self.nodes, [t for t in self.values if t.dtype.kind == "f"])
        by_layer = groupby(self.nodes, lambda node: node.origin.layer)
        self.layers = [list(nodes) for _, nodes in by_layer]
        """The runs of nodes that belong to one layer or module."""
        self._readers: dict[Tensor, set[Node]] = defaultdict(set)
        for node in self.nodes:
            for t in node.reads():
                self._readers[t].add(node)
        read = dict.fromkeys(t for nodes in self.layers for t in self.inputs_of(nodes))
        activations = [t for t in read if t not in self.values]
        computed = Segment(self, work, activations).forward({})
        self.values.update(zip(activations, computed, strict=True))

    def _copy_tensors(self, store: Store) -> None:
        """Remember a model's state, and the values of its parameters that learn."""
        arrays = {name: array.copy() for name, array in store.arrays().items()}
        self._state = {name: arrays[name] for name in store.state}
        learning = store.params.keys() - store.frozen
        for t, node in self.producers.items():
            if node.op is INPUT:
                group, name = node.options["port"]
                if group == "tensor" and name in learning:
                    self.params[t] = name
                    self.values[t] = arrays[name]

    def inputs_of(self, nodes: Sequence[Node]) -> list[Tensor]:
        """List what some nodes read from outside, except constants and a model's other tensors."""
        made = {t for node in nodes for t in node.outputs}
        read = dict.fromkeys(t for node in nodes for t in node.reads() if t not in made)
        return [
            t for t in read if t in self.values or self.producers[t].op not in (INPUT, CONSTANT)
        ]

    def outputs_of(self, nodes: Sequence[Node]) -> list[Tensor]:
        """List the floats with a gradient that some nodes make, and that others read."""
        inside, results = set(nodes), set(self.results)
        made = (t for node in nodes for t in node.outputs if t in self.varying)
        wanted = (t for t in made if t.dtype.kind == "f" and t.size)
        return [t for t in wanted if t in results or not inside.issuperset(self._readers[t])]

    def load(self, changes: Values, tensors: Iterable[Tensor]) -> None:
        """Give a model these parameters, and reset its state and its random draws."""
        store = self.store
        if store is None:
            return
        store.attempts += 1
        for name, array in self._state.items():
            self.backend.load(store.state[name], array)
        for t in tensors:
            if t in self.params:
                self.backend.load(store.params[self.params[t]], changes.get(t, self.values[t]))


def _nodes_behind(results: list[Tensor], nodes: list[Node]) -> list[Node]:
    """List the nodes through which a gradient could flow from ``results``, and what they read."""
    needed, found = set(results), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs) and node.options.get("backward") is not no_gradient:
            needed.update(node.reads())
            found.append(node)
    return found[::-1]


class Segment:
    """Some nodes of a graph, from the values that they read to ``outputs``."""

    def __init__(
        self, traced: EvaluatedGraph, nodes: Sequence[Node], outputs: list[Tensor]
    ) -> None:
        self._traced, self._nodes, self._outputs = traced, nodes, outputs
        self.inputs = traced.inputs_of(nodes)
        self._replays: dict[tuple[Tensor, ...], Replay] = {}

    def forward(self, changes: Values) -> list[Array]:
        """Return the outputs, with other values for some inputs."""
        replay = self._run(changes, ())
        return [self._fetch(replay.ports["y"][i], t) for i, t in enumerate(self._outputs)]

    def backward(
        self, changes: Values, dy: Sequence[Array], sources: tuple[Tensor, ...]
    ) -> dict[Tensor, Array]:
        """Return the gradients of ``sources``, given those of the outputs."""
        traced, replay = self._traced, self._run(changes, sources)
        if traced.store is not None:
            # A custom layer must overwrite these, and not add to them.
            for name in (traced.params[t] for t in sources if t in traced.params):
                traced.backend.fill_scalar(traced.store.grad(name), 1.0)
        replay.feed("dy", dy)
        replay.run(1)
        return {t: self._fetch(replay.ports["dx"][i], t) for i, t in enumerate(sources)}

    def _fetch(self, tensor: Any, like: Tensor) -> Array:
        return np.array(self._traced.backend.to_numpy(tensor), like.dtype)

    def _run(self, changes: Values, sources: tuple[Tensor, ...]) -> Replay:
        traced = self._traced
        if sources not in self._replays:
            if traced.store is None:
                workspace = Workspace(traced.backend, {})
            else:
                workspace = ModelWorkspace(traced.store)
            self._replays[sources] = workspace.bind(None, (), lambda _: self._plan(sources))
        replay = self._replays[sources]
        traced.load(changes, self.inputs)
        replay.feed("x", [changes.get(t, traced.values[t]) for t in self.inputs])
        replay.run()
        return replay

    def _plan(self, sources: tuple[Tensor, ...]) -> Plan:
        traced = self._traced
        with tracing(FLOAT64, traced.backend) as trace:
            for i, t in enumerate(self.inputs):
                if t not in traced.params:
                    port = {"port": ("x", i), "external": False}
                    trace.append(Node(INPUT, (), (t,), port, Origin(), 0))
            for node in self._nodes:
                for t in node.reads():
                    if t not in trace.producers:
                        trace.append(traced.producers[t])
                trace.append(node)
            for i, y in enumerate(self._outputs):
                trace.output(("y", i), y)
            if sources:
                trace.stage = 1
                seeds = [(y, trace.input(("dy", i), y)) for i, y in enumerate(self._outputs)]
                for i, (x, g) in enumerate(zip(sources, gradients(seeds, sources), strict=True)):
                    trace.output(("dx", i), zeros_like(x) if g is None else g)
        return Plan(trace.graph, traced.backend, None, repeatable=True)
