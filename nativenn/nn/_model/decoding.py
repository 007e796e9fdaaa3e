"""Running a decoder on a sequence that grows, with its keys and values as state."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import INT64
from nativenn._graph.plan import Plan
from nativenn._graph.plan_cache import PlanCache
from nativenn._graph.tensor import Spec
from nativenn._graph.trace import tracing
from nativenn.nn._layers.cache import GROUP, Cache
from nativenn.nn._layers.scope import Scope, Tracer
from nativenn.nn._model.blocks import side_by_side
from nativenn.nn._model.network import ModelWorkspace, Network, Outputs, Shapes
from nativenn.nn._model.store import Store

PIECE = 512
"""The most tokens of one pass. Their activations take memory, and longer pieces are no quicker."""
SPARE = 128
"""A cache grows to leave room for at least so many more tokens, or for a quarter of its own."""


class _Tensors:
    """The keys and values of a cache, for ``capacity`` tokens. The first trace declares them."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.all: list[Any] = []
        self.capacity = 0

    def find(self, number: int) -> Any:
        return self.all[number]

    def declare(self, heads: Sequence[tuple[int, int]]) -> None:
        if not self.all:
            backend, dtype = self._store.backend, self._store.dtype
            self.all = [backend.empty((1, count, 0, width), dtype) for count, width in heads]
        self.resize(self.capacity)

    def resize(self, capacity: int) -> None:
        """Replace the tensors a few at a time. If that is interrupted, it may be done again."""
        backend = self._store.backend
        numbers = [i for i, t in enumerate(self.all) if t.shape[2] != capacity]
        shapes = [(*self.all[i].shape[:2], capacity, self.all[i].shape[3]) for i in numbers]
        for i, new in zip(numbers, side_by_side(backend, shapes, self._store.dtype), strict=True):
            old = backend.to_numpy(self.all[i])[:, :, :capacity]
            values = np.zeros(new.shape, old.dtype)
            values[:, :, : old.shape[2]] = old
            backend.load(new, values)
            self.all[i] = new
        self.capacity = capacity


class _CacheWorkspace(ModelWorkspace):
    def __init__(self, store: Store, plans: PlanCache, tensors: _Tensors) -> None:
        super().__init__(store, plans)
        self._finders = {**self._finders, GROUP: tensors.find}


class CachedSequence:
    """The tokens that a decoder has read last. One caller uses it at a time.

    ``_ids`` lists a token only once its keys and values are stored, so an interrupt does no harm.
    """

    def __init__(self, network: Network, max_length: int) -> None:
        self._network, self._store, self._max_length = network, network.store, max_length
        self._plans = PlanCache(self._store.backend, all_free=True)
        self._tensors = _Tensors(self._store)
        self._workspace: _CacheWorkspace | None = None
        self._ids: list[int] = []
        self._version: object = None
        self._weights_were_shared = False

    def begin(self) -> None:
        """Start a text. Forget the last one if a user had a weight, and so may have changed it."""
        store = self._store
        if self._weights_were_shared:
            self._ids = []
        self._weights_were_shared = store.exposed and any(
            map(store.aliases.is_referenced, store.names)
        )

    def logits(self, ids: list[int]) -> NDArray[Any]:
        """Return the logits of the token after ``ids``. A cached prefix is not computed again."""
        if self._version is not self._store.version:
            self._ids = []
            self._version = self._store.version
            self.begin()
        del self._ids[min(_shared_length(self._ids, ids), len(ids) - 1) :]
        workspace = self._with_room(len(ids))
        while True:
            start = len(self._ids)
            piece = ids[start : start + PIECE]
            logits = self._run(workspace, piece, start)
            self._ids += piece
            if len(self._ids) == len(ids):
                return logits

    def _with_room(self, length: int) -> _CacheWorkspace:
        if self._workspace is None or self._tensors.capacity < length:
            self._workspace = None  # Its calls hold the old tensors.
            wanted = min(length + max(length // 4, SPARE), self._max_length)
            self._tensors.resize(max(wanted, self._tensors.capacity))
            self._workspace = _CacheWorkspace(self._store, self._plans, self._tensors)
        return self._workspace

    def _run(self, workspace: _CacheWorkspace, piece: list[int], start: int) -> NDArray[Any]:
        shapes: Shapes = ((self._tensors.capacity,),)
        if len(piece) > 1:  # One token has a plan of its own, in which no heads are transposed.
            shapes += ((len(piece),),)
        replay = workspace.get((), shapes)
        if replay is None:
            replay = workspace.bind((), shapes, partial(_plan, self._network, self._tensors))
        replay.feed("x", (np.array([piece]), np.array(start)))
        replay.run()
        logits: NDArray[Any] = replay.interface.fetch(replay)
        return logits


def _plan(network: Network, tensors: _Tensors, shapes: Shapes) -> Plan:
    """Plan a pass, given the capacity of the cache and, unless it is 1, the count of tokens."""
    store, capacity = network.store, shapes[0][0]
    count = shapes[1][0] if len(shapes) > 1 else 1
    with tracing(store.dtype, store.backend, winograd=store.winograd) as trace:
        tracer = Tracer(frozen=store.frozen)
        ids = trace.input(("x", 0), Spec((1, count), INT64))
        cache = Cache(trace.input(("x", 1), Spec((), INT64)), capacity)
        output = Scope(tracer, network.root)(ids, cache=cache)
        tracer.mutations.check()
        tensors.declare(cache.heads)
        logits = output["logits"] if isinstance(output, dict) else output
        return network.preparation.plan(trace.graph, Outputs.deliver(logits[0, -1]))


def _shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    """Return the length of the longest prefix that both have."""
    count = min(len(a), len(b))
    if a[:count] == b[:count]:
        return count
    return next(i for i in range(count) if a[i] != b[i])
