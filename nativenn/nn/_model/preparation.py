"""Keeping what a prediction computes from the weights alone, such as packed filters."""

from collections.abc import Callable, Collection, Hashable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from numpy.typing import NDArray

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
_RESULT = "y", 0


class Prepared:
    """A tensor that is kept, with the nodes that compute it from the weights named ``sources``."""

    def __init__(self, t: Tensor, nodes: list[Node]) -> None:
        self.value, self._nodes = t, nodes
        self.sources = [node.options["port"][1] for node in nodes if node.op is INPUT]
        self.reversible = len(self.sources) == 1 and all("undoing" in n.op.rules for n in nodes[1:])
        """Whether it only gives the elements of one weight other places."""
        self.tensor: Any = None
        self.version: object = None
        """The store's version that it was made from, unless that may have changed unseen."""

    def plan(self, backend: Any, outside: bool) -> Plan:
        """Plan its nodes. The result lies in the arena, or else in a tensor that is lent."""
        output = Node(OUTPUT, (self.value,), (), {"port": _RESULT, "outside": outside}, Origin(), 0)
        return Plan(Graph([*self._nodes, output]), backend, None, rewrite=lambda graph, _: graph)

    def recover(self, backend: Any) -> NDArray[Any]:
        """Return the weight that it is made of, if it is `reversible`."""
        array: NDArray[Any] = backend.to_numpy(self.tensor)
        for node in reversed(self._nodes[1:]):
            array = node.op.rules["undoing"](array, *node.inputs, **node.options)
        return array


class _Cost(NamedTuple):
    """Of a steady value: the weights that it comes from, and the elements read on the way."""

    weights: frozenset[Tensor]
    reads: int


class Preparation:
    """A model's prepared tensors. All plans and threads share each, for as long as one uses it.

    The weights named ``volatile`` can change at any time, so nothing is kept of them.
    """

    def __init__(self, store: Store, volatile: Collection[str]) -> None:
        self._store, self._volatile = store, volatile
        self._known = WeakValueDictionary[Hashable, Prepared]()
        self._workspace: Workspace | None = None

    def plan(self, graph: Graph, notes: Any) -> Plan:
        """Plan a graph with no backward pass. Each port of the group ``prepared`` finds itself."""
        return Plan(graph, self._store.backend, notes, rewrite=self._rewrite)

    def _rewrite(self, graph: Graph, backend: Any) -> Graph:
        """Make inputs of the values that are worth keeping, and start by refreshing those."""
        graph = optimise(graph, backend)
        steady: dict[Tensor, Node] = {}
        costs: dict[Tensor, _Cost] = {}
        stubs: set[Node] = set()
        rest = Graph()
        for node in graph:
            if self._is_steady(node, steady):
                steady.update(dict.fromkeys(node.outputs, node))
                costs.update(dict.fromkeys(node.outputs, cost := _cost_of(node, costs)))
                if node.op.prepares or _is_worth_keeping(node, cost):
                    own = [replace(node, outputs=(t,), inputs=()) for t in node.outputs]
                    stubs.update(own)
                    rest += own
                    continue
            rest.append(node)
        rest, needed = prune(rest, backend), []
        places = {node: i for i, node in enumerate(graph)}
        for i, node in enumerate(rest):
            if node in stubs:
                needed.append(self._find(node.outputs[0], steady, places.__getitem__))
                port = "prepared", partial(self._tensor, needed[-1], needed)
                rest[i] = replace(node, op=INPUT, options={"port": port, "outside": True})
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
        with self._store.lock:
            found = self._known.get(structure)
            if found is None:
                found = Prepared(t, sorted(nodes, key=place))
                self._known[structure] = found
            return found

    def _tensor(self, prepared: Prepared, needed: list[Prepared]) -> Any:
        """Each is made when it is first bound, and so can take memory that the last one freed."""
        with self._store.lock:
            if prepared.tensor is None and self._store.exposed:
                self._compute(needed)
            elif prepared.tensor is None:
                self._replace_weight(prepared)
            return prepared.tensor

    def _replace_weight(self, prepared: Prepared) -> None:
        """Make a tensor in a model whose weights nobody holds, and free one that it can restore."""
        store, backend = self._store, self._store.backend
        space = Workspace(backend, {"tensor": store.peek})
        replay = space.bind(None, partial(prepared.plan, backend, outside=True))
        replay.lent[_RESULT] = made = allocate(backend, prepared.value)
        replay.run()
        prepared.tensor, prepared.version = made, store.version
        if prepared.reversible:
            store.release(prepared.sources[0], partial(prepared.recover, backend))

    def _refresh(self, needed: list[Prepared]) -> None:
        version = self._store.version
        for prepared in needed:
            if prepared.version is not version:
                with self._store.lock:
                    return self._compute(needed)
        return None

    def _compute(self, needed: list[Prepared]) -> None:
        """Bring these up to date, one at a time in the same scratch memory."""
        store, backend, version = self._store, self._store.backend, self._store.version
        space = self._workspace or Workspace(backend, {"tensor": store.peek})
        stale = [p for p in needed if p.version is not version]
        # The largest comes first, since a workspace that grows binds all its plans anew.
        for prepared in sorted(stale, key=lambda p: -p.value.size):
            held = any(map(store.loans.is_held, prepared.sources))
            make = partial(prepared.plan, backend, outside=False)
            (replay := space.get(prepared) or space.bind(prepared, make)).run()
            if prepared.tensor is None:
                prepared.tensor = allocate(backend, prepared.value)
            # Other threads may be reading it, which only a copy of the same bits does not disturb.
            copier(backend, prepared.tensor, replay.ports["y"][0])()
            prepared.version = None if held else version
        # The scratch memory stays if it will be needed again, as it is by a model that trains.
        settled = not store.attempts and all(p.version is version for p in needed)
        self._workspace = None if settled else space


def _cost_of(node: Node, costs: dict[Tensor, _Cost]) -> _Cost:
    if node.op is INPUT:
        return _Cost(frozenset(node.outputs), 0)
    earlier = [costs[t] for t in node.reads()]
    reads = sum(cost.reads for cost in earlier) + sum(t.size for t in node.touched())
    return _Cost(frozenset().union(*(cost.weights for cost in earlier)), reads)


def _is_worth_keeping(node: Node, cost: _Cost) -> bool:
    """Say whether a node comes of reading all of its weights, and is no larger than those.

    A few rows of a table, or a broadcast, are quick to make, and differ for each shape of input.
    """
    if not cost.reads or node.op.view or any(t.dtype.kind != "f" for t in node.outputs):
        return False
    return 0 < sum(t.size for t in node.outputs) <= sum(t.size for t in cost.weights) <= cost.reads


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
