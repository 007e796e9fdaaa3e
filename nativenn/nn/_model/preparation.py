"""Keeping what a prediction computes from the weights alone, such as packed filters."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from dataclasses import replace
from functools import partial
from threading import Lock
from typing import Any
from weakref import WeakValueDictionary

from nativenn._graph.lower import allocate, copier
from nativenn._graph.node import CONSTANT, INPUT, OUTPUT, Graph, Node, Operation, Origin
from nativenn._graph.passes import optimise
from nativenn._graph.passes.prune import prune
from nativenn._graph.replay import Plan
from nativenn._graph.tensor import Tensor
from nativenn._graph.workspace import Workspace
from nativenn.nn._model.store import Store

_PREPARE = Operation("prepare", several=True, early=True)
_PREPARE.lowering(lambda backend, out, call: [call])


class Prepared:
    """A tensor that is kept, with the plan that computes it from the weights named ``sources``."""

    def __init__(self, backend: Any, t: Tensor, nodes: list[Node]) -> None:
        output = Node(OUTPUT, (t,), (), {"port": ("y", 0), "outside": False}, Origin(), 0)
        self.plan = Plan(Graph([*nodes, output]), backend, None, rewrite=lambda graph, _: graph)
        self.sources = [node.options["port"][1] for node in nodes if node.op is INPUT]
        self.tensor = allocate(backend, t)
        self.version: object = None
        """The store's version that it was made from, unless that may have changed unseen."""


class Preparation:
    """A model's prepared tensors. All plans and threads share each, for as long as one uses it.

    The weights named ``volatile`` can change at any time, so nothing is kept of them.
    """

    def __init__(self, store: Store, volatile: Collection[str]) -> None:
        self._store, self._volatile = store, volatile
        self._known = WeakValueDictionary[Hashable, Prepared]()
        self._workspace: Workspace | None = None
        # One for each process, since a fork may come while another thread has the lock.
        self._locks: dict[int, Lock] = defaultdict(Lock)

    def plan(self, graph: Graph, notes: Any) -> Plan:
        """Plan a graph with no backward pass. It reads the group of ports ``prepared``."""
        return Plan(graph, self._store.backend, notes, rewrite=self._rewrite)

    def _rewrite(self, graph: Graph, backend: Any) -> Graph:
        """Make inputs of the values that are worth keeping, and start by refreshing those."""
        graph = optimise(graph, backend)
        steady: dict[Tensor, Node] = {}
        rest = Graph()
        for node in graph:
            if self._is_steady(node, steady):
                steady.update(dict.fromkeys(node.outputs, node))
                if node.op.prepares:
                    rest += [replace(node, inputs=(), outputs=(t,)) for t in node.outputs]
                    continue
            rest.append(node)
        rest, needed = prune(rest, backend), []
        places = {node: i for i, node in enumerate(graph)}
        for i, node in enumerate(rest):
            if node.op.prepares and node.outputs[0] in steady:
                needed.append(self._find(node.outputs[0], steady, places.__getitem__))
                options = {"port": ("prepared", needed[-1]), "outside": True}
                rest[i] = replace(node, op=INPUT, options=options)
        if needed:
            refresh = partial(self._refresh, needed)
            rest.insert(0, Node(_PREPARE, (), (), {"call": refresh}, Origin(), 0))
        return rest

    def _is_steady(self, node: Node, steady: Collection[Tensor]) -> bool:
        """Say whether a node gives the same results until the weights change."""
        if node.op is INPUT:
            group, name = node.options["port"]
            return group == "tensor" and name not in self._volatile
        return not node.op.effect and all(t in steady for t in node.reads())

    def _find(
        self, t: Tensor, producers: dict[Tensor, Node], place: Callable[[Node], int]
    ) -> Prepared:
        nodes, structure = _ancestry(t, producers)
        with self._locks[os.getpid()]:
            found = self._known.get(structure)
            if found is None:
                found = Prepared(self._store.backend, t, sorted(nodes, key=place))
                self._known[structure] = found
            return found

    def _refresh(self, needed: list[Prepared]) -> None:
        version = self._store.version
        if any(prepared.version is not version for prepared in needed):
            with self._locks[os.getpid()]:
                self._compute(needed)

    def _compute(self, needed: list[Prepared]) -> None:
        """Bring these up to date, one at a time in the same scratch memory."""
        store, version = self._store, self._store.version
        space = self._workspace or Workspace(store.backend, {"tensor": store.tensors.__getitem__})
        stale = [p for p in needed if p.version is not version]
        # The largest comes first, since a workspace that grows binds all its plans anew.
        for prepared in sorted(stale, key=lambda p: -p.plan.bytes):
            held = any(map(store.loans.is_held, prepared.sources))
            replay = space.get(prepared) or space.bind(prepared, partial(getattr, prepared, "plan"))
            replay.run()
            # Other threads may be reading it, which only a copy of the same bits does not disturb.
            copier(store.backend, prepared.tensor, replay.ports["y"][0])()
            prepared.version = None if held else version
        # The scratch memory stays if it will be needed again, as it is by a model that trains.
        settled = not store.attempts and all(p.version is version for p in needed)
        self._workspace = None if settled else space


def _ancestry(t: Tensor, producers: dict[Tensor, Node]) -> tuple[list[Node], Hashable]:
    """Return the nodes that ``t`` depends on, and a key that equal computations have in common."""
    nodes, numbers = [producers[t]], {producers[t]: 0}

    def name(value: Tensor) -> tuple[int, int]:
        node = producers[value]
        if numbers.setdefault(node, len(nodes)) == len(nodes):
            nodes.append(node)
        return numbers[node], list(map(id, node.outputs)).index(id(value))

    key: list[Hashable] = [name(t)]
    for node in nodes:  # which grows meanwhile
        options = {"data": node.options["array"].tobytes()} if node.op is CONSTANT else node.options
        inputs = tuple(None if value is None else name(value) for value in node.inputs)
        specs = tuple((value.shape, value.dtype) for value in node.outputs)
        key.append((node.op, inputs, specs, tuple(options.items())))
    return nodes, tuple(key)
