"""Keeping what a prediction computes from the weights alone, such as packed filters."""

from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from numpy.typing import NDArray

from nativenn._graph.families import Shapes
from nativenn._graph.lower import Backend, copier, run_now
from nativenn._graph.node import CONSTANT, INPUT, OUTPUT, Graph, Node, Operation, Origin
from nativenn._graph.passes import optimise
from nativenn._graph.passes.dead_code import remove_dead_code
from nativenn._graph.passes.target import Target
from nativenn._graph.passes.weights import WeightOnly
from nativenn._graph.plan import Plan
from nativenn._graph.tensor import Tensor
from nativenn._graph.workspace import Workspace
from nativenn._lengths import hashing_by_formula
from nativenn.nn._model.blocks import side_by_side
from nativenn.nn._model.store import Store
from nativenn.ops._indexing import fetched_by
from nativenn.ops._packing import INVERSES, pack_columns, pack_filters
from nativenn.ops._quantized import widen

_PREPARE = Operation("prepare", several=True, early=True)
_PREPARE.lowering(lambda backend, out, call: [call])


class Prepared:
    """A tensor that is kept, with the nodes that compute it from the weights named ``sources``."""

    def __init__(self, t: Tensor, nodes: list[Node]) -> None:
        self.value, self._nodes = t, nodes
        self.sources = [node.options["port"][1] for node in nodes if node.op is INPUT]
        self.reversible = len(self.sources) == 1 and all(n.op in INVERSES for n in nodes[1:])
        """Whether it only gives the elements of one weight other places."""
        self.tensor: Any = None
        self.version: object = None
        """The store's version that it was made from, unless that may have changed unseen."""

    def plan(self, backend: Backend, shapes: Shapes = ()) -> Plan:
        """Plan its nodes, for when they run again and again. The result lies in the arena."""
        options = {"port": ("y", 0), "external": False}
        output = Node(OUTPUT, (self.value,), (), options, Origin(), 0)
        return Plan(Graph([*self._nodes, output]), backend, None, optimised=True)

    def compute_once(self, store: Store, out: Any) -> None:
        """Write it to a tensor, which is quicker than planning it."""
        tensors = {self.value: out}
        for node in self._nodes:
            if node.op is INPUT:
                tensors[node.outputs[0]] = store.peek(node.options["port"][1])
            else:
                run_now(store.backend, node, tensors)

    def recover(self, backend: Backend) -> NDArray[Any]:
        """Return the weight that it is made of, if it is `reversible`."""
        array = backend.to_numpy(self.tensor)
        for node in reversed(self._nodes[1:]):
            array = INVERSES[node.op](array, node)
        return array


class _Assumptions:
    """What the passes took for true of a model's weights. It is tested again when they change."""

    def __init__(self, store: Store) -> None:
        self.tests: list[Callable[[], bool]] = []
        self._store = store
        self._names: set[str] = set()
        self._version: object = None

    def read_weight(self, name: str) -> NDArray[Any]:
        """Return a weight's values for a test."""
        self._names.add(name)
        array: NDArray[Any] = self._store.backend.to_numpy(self._store.peek(name))
        return array

    def confirm(self, version: object) -> None:
        """Note that all tests passed at this version, unless a user may write to a weight."""
        is_shared = any(map(self._store.aliases.is_referenced, self._names))
        self._version = None if is_shared else version

    def hold(self) -> bool:
        """Say whether all are still true."""
        version = self._store.version
        if self._version is not version:
            if not all(test() for test in self.tests):
                return False
            self.confirm(version)
        return True


class _Version:
    """Gives the store's version, or a new object on each call while a user holds these weights."""

    def __init__(self, store: Store, names: list[str]) -> None:
        self._store, self._names = store, names
        self._trusted: object = None

    def __call__(self) -> object:
        version = self._store.version
        if version is not self._trusted and any(
            map(self._store.aliases.is_referenced, self._names)
        ):
            return object()
        self._trusted = version
        return version


class _Cost(NamedTuple):
    """The weights that a value comes from, and how many elements are read on the way to it."""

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

    def plan(self, graph: Graph, interface: Any) -> Plan:
        """Plan a graph that has no backward pass."""
        store = self._store
        assumptions, version = _Assumptions(store), store.version
        graph = store.packed.widened_in(graph)
        ports = (node.options["port"] for node in graph if node.op is INPUT)
        weights = {
            (group, name): partial(assumptions.read_weight, name)
            for group, name in ports
            if group == "tensor" and name not in self._volatile
        }
        target = Target(store.backend, weights, assumptions.tests)
        with hashing_by_formula():
            graph = self._with_prepared_inputs(optimise(graph, target), target)
        ports = (node.options["port"] for node in graph if node.op is INPUT)
        unchanging = {port for port in ports if port in weights or port[0] == "prepared"}
        plan = Plan(graph, store.backend, interface, optimised=True, weights=unchanging)
        if plan.invariant.reads_weights:
            plan.version = _Version(store, [name for _, name in weights])
        if assumptions.tests:
            assumptions.confirm(version)
            plan.conditions.append(assumptions.hold)
        return plan

    def _with_prepared_inputs(self, graph: Graph, target: Target) -> Graph:
        """Make inputs of the values that are worth keeping, and start by refreshing those.

        Such an input is in the group ``prepared``, and its name is the function that gives it.
        """
        weight_only = WeightOnly(target)
        costs: dict[Tensor, _Cost] = {}
        stubs: set[Node] = set()
        rest = Graph()
        for node in graph:
            if weight_only.add(node):
                cost = _cost_of(node, costs)
                costs.update(dict.fromkeys(node.outputs, cost))
                if _is_worth_keeping(node, cost):
                    own = [replace(node, outputs=(t,), inputs=()) for t in node.outputs]
                    stubs.update(own)
                    rest += own
                    continue
            rest.append(node)
        rest = remove_dead_code(rest, target)
        needed: list[Prepared] = []
        for i, node in enumerate(rest):
            if node in stubs:
                (t,) = node.outputs
                needed.append(self._find(t, weight_only.ancestry(t)))
                port = "prepared", partial(self._tensor, needed[-1], needed)
                rest[i] = replace(node, op=INPUT, options={"port": port, "external": True})
        if needed:
            refresh = partial(self._refresh, needed)
            rest.insert(0, Node(_PREPARE, (), (), {"call": refresh}, Origin(), 0))
        return rest

    def _find(self, t: Tensor, nodes: list[Node]) -> Prepared:
        """Return what keeps ``t``. Another plan may compute the same already."""
        key = _structure(t, nodes)
        with self._store.lock:
            found = self._known.get(key)
            if found is None:
                found = self._known[key] = Prepared(t, nodes)
            return found

    def _tensor(self, prepared: Prepared, needed: list[Prepared]) -> Any:
        with self._store.lock:
            if prepared.tensor is None and self._store.exposed:
                self._compute(needed)
            elif prepared.tensor is None:
                self._replace_weights(needed)
            return prepared.tensor

    def _new_tensors(self, needed: list[Prepared]) -> Iterator[tuple[Prepared, Any]]:
        """Yield an empty tensor for each that lacks one, in the order that a run reads them."""
        lacking = [prepared for prepared in dict.fromkeys(needed) if prepared.tensor is None]
        for dtype, run in groupby(lacking, lambda prepared: prepared.value.dtype):
            group = list(run)
            shapes = [prepared.value.shape for prepared in group]
            yield from zip(group, side_by_side(self._store.backend, shapes, dtype), strict=True)

    def _replace_weights(self, needed: list[Prepared]) -> None:
        """Make the tensors of a model whose weights nobody holds, and free those that they restore.

        Each weight is freed at once, so that the next tensors can take its memory.
        """
        store, backend = self._store, self._store.backend
        for prepared, tensor in self._new_tensors(needed):
            prepared.compute_once(store, tensor)
            prepared.tensor, prepared.version = tensor, store.version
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
        for prepared, tensor in self._new_tensors(needed):
            prepared.tensor = tensor
        # The largest comes first, since a workspace that grows binds all its plans anew.
        for prepared in sorted(stale, key=lambda p: -p.value.size):
            is_shared = any(map(store.aliases.is_referenced, prepared.sources))
            make = partial(prepared.plan, backend)
            replay = space.get(prepared) or space.bind(prepared, (), make)
            replay.run()
            # Other threads may be reading it, which only a copy of the same bits does not disturb.
            copier(backend, prepared.tensor, replay.ports["y"][0])()
            prepared.version = None if is_shared else version
        # The scratch memory stays if it will be needed again, as it is by a model that trains.
        settled = not store.attempts and all(p.version is version for p in needed)
        self._workspace = None if settled else space


def _cost_of(node: Node, costs: dict[Tensor, _Cost]) -> _Cost:
    if node.op is INPUT:
        return _Cost(frozenset(node.outputs), 0)
    earlier = [costs[t] for t in node.reads()]
    reads = sum(cost.reads for cost in earlier) + sum(t.size for t in fetched_by(node))
    return _Cost(frozenset().union(*(cost.weights for cost in earlier)), reads)


def _is_worth_keeping(node: Node, cost: _Cost) -> bool:
    """Say whether a node packs, or comes of reading all of its weights and is no larger than those.

    A few rows of a table, or a broadcast, are quick to make, and differ for each shape of input.
    """
    if node.op in (pack_filters, pack_columns, widen):
        return True
    if not cost.reads or node.op.view or any(t.dtype.kind != "f" for t in node.outputs):
        return False
    return 0 < sum(t.size for t in node.outputs) <= sum(t.size for t in cost.weights) <= cost.reads


def _structure(t: Tensor, nodes: list[Node]) -> Hashable:
    """Return a key that equal computations of a value have in common."""
    numbers: dict[Tensor | None, int] = {None: 0}
    key: list[Hashable] = []
    for node in nodes:
        options = {"data": node.options["array"].tobytes()} if node.op is CONSTANT else node.options
        inputs = tuple(numbers[value] for value in node.inputs)
        specs = tuple((value.shape, value.dtype) for value in node.outputs)
        key.append((node.op, inputs, specs, tuple(options.items())))
        for value in node.outputs:
            numbers[value] = len(numbers)
    return numbers[t], *key
