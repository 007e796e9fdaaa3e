"""What a running graph takes from its model besides tensors: random draws, and custom layers."""

import hashlib
import math
import struct
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from nativenn._arguments import numpy_type
from nativenn._graph.lower import Cell, allocate
from nativenn._graph.replay import LARGE, Plan, Replay
from nativenn._graph.tensor import Spec
from nativenn._graph.trace import Port, tracing
from nativenn._graph.workspace import Workspace
from nativenn.nn._layers.base import Layer
from nativenn.nn._layers.context import Context, Declared
from nativenn.nn._layers.scope import Scope, Tracer
from nativenn.nn._layers.tree import LayerInfo
from nativenn.nn._model.store import Store
from nativenn.ops._transforms import deliver_gradients
from nativenn.traits._call import Call

Key = tuple[int, int]
"""A info's index, and how many draws it has made before in this pass."""


class Runtime:
    """The value of a graph's input ``runtime``."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.batch = 0
        """Which batch of one `predict` call is running, so that each draws other numbers."""

    def generator(self, key: Key) -> np.random.Generator:
        """Return the generator for a draw of this pass."""
        store, (index, earlier) = self.store, key
        more = (earlier, self.batch) if earlier or self.batch else ()
        spawn_key = (store.rank, index, store.passes, *more)
        return np.random.default_rng(np.random.SeedSequence(store.seed, spawn_key=spawn_key))

    def seed(self, key: Key) -> int:
        """Return 64 random bits for a draw of this pass."""
        return int(self.generator(key).bit_generator.random_raw())

    def state(self, key: Key) -> dict[str, Any]:
        """Return the state of a PCG64 for a draw of this pass. That is quicker than `generator`."""
        store = self.store
        numbers = struct.pack("<6Q", store.seed, store.rank, store.passes, self.batch, *key)
        state, step = divmod(int.from_bytes(hashlib.sha256(numbers).digest(), "little"), 2**128)
        position = {"state": state, "inc": step | 1}
        return {"bit_generator": "PCG64", "state": position, "has_uint32": 0, "uinteger": 0}

    def grad(self, name: str) -> Any:
        """Return a parameter's gradient, or ``None`` if it is frozen."""
        return None if name in self.store.frozen else self.store.grad(name)

    def context(self, info: LayerInfo, key: Key, mode: tuple[bool, bool]) -> Context:
        """Return the context for one use of a custom layer."""
        store, (training, backward) = self.store, mode
        frozen = info.is_frozen(store.frozen)
        params = {name: store.params[info.qualify(name)] for name in info.params}
        state = {name: store.state[info.qualify(name)] for name in info.state}
        grads = {}
        for name, param in params.items() if backward and not frozen else ():
            live = self.grad(info.qualify(name))
            grads[name] = store.backend.empty(param.shape, param.dtype) if live is None else live
        drawn: dict[int, np.random.Generator] = {}

        def rng() -> np.random.Generator:
            if store.attempts not in drawn:
                drawn.clear()
                drawn[store.attempts] = self.generator(key)
            return drawn[store.attempts]

        inherited = _Inherited(self, info, key, mode)
        tensors = [params, grads, state]
        return Context(store.backend, store.dtype, training and not frozen, tensors, rng, inherited)


@dataclass
class _Within:
    """The `Runtime` of a graph that runs within a custom layer, and shares its generator."""

    outer: Runtime
    key: Key
    ctx: Context

    def _nested(self, key: Key) -> Key:
        return key[0], key[1] + (self.key[1] << 32)

    def generator(self, key: Key) -> np.random.Generator:
        return self.ctx.rng if key[0] == self.key[0] else self.outer.generator(self._nested(key))

    def seed(self, key: Key) -> int:
        return int(self.generator(key).bit_generator.random_raw())

    def state(self, key: Key) -> dict[str, Any]:
        return self.outer.state(self._nested(key))

    def grad(self, name: str) -> Any:
        return self.outer.grad(name)

    def context(self, info: LayerInfo, key: Key, mode: tuple[bool, bool]) -> Context:
        return self.outer.context(info, self._nested(key), mode)


class _Use(NamedTuple):
    """A layer's forward pass, which its backward pass goes on from."""

    layer: Layer
    workspace: Workspace
    replay: Replay


class _Inherited:
    """Runs a built-in layer's graph for a custom layer, as in ``super().forward(ctx, x)``.

    The layer's own tensors are whatever ``ctx`` holds at the time. Outputs are new tensors.
    """

    def __init__(
        self, runtime: Runtime, info: LayerInfo, key: Key, mode: tuple[bool, bool]
    ) -> None:
        self._source, self._info, self._key, self._mode = runtime, info, key, mode
        self._store, self._cell = runtime.store, Cell()
        self._uses: list[_Use] = []
        self._spare: list[_Use] = []

    def begin_pass(self) -> None:
        self._uses, self._spare = [], self._uses

    def forward(self, ctx: Context, layer: Layer, x: Any) -> Any:
        backend, info, cell = self._store.backend, self._info, self._cell
        if not _same(layer, info.layer) and layer._parts():
            raise TypeError(
                f"{info.label} passed its ctx to a {type(layer).__name__}, whose layers have no "
                "place in the model; to build from other layers, subclass nn.Module"
            )
        if not backend._are_plain(None, x):
            x = Call(backend, type(layer).__name__, x=x).input(x)
        for use in self._uses + self._spare:
            if _same(layer, use.layer):
                workspace = use.workspace
                break
        else:
            workspace = Workspace(backend, {"runtime": lambda _: cell})
        own = ctx.params | ctx.state
        key = (x.shape, x.dtype, ctx.training, *[(n, t.shape, t.dtype) for n, t in own.items()])
        cell.value = _Within(self._source, self._key, ctx)
        try:
            replay = workspace.get(key) or workspace.bind(key, lambda: self._plan(ctx, layer, x))
            self._uses.append(_Use(layer, workspace, replay))
            replay.lent["x", 0] = x
            self._lend(replay, "tensor", self._store.tensors.get, own)
            return self._run(replay, 0, ("y", 0), replay.notes)
        finally:
            cell.value = None

    def backward(self, ctx: Context, layer: Layer, dy: Any, input_grad: bool) -> Any:
        backend, op = self._store.backend, type(layer).__name__
        if not self._uses:
            raise ValueError(f"{op}: its gradient needs what its forward keeps; call that first")
        replays = (use.replay for use in reversed(self._uses) if _same(layer, use.layer))
        replay = next(replays, self._uses[-1].replay)
        y = replay.lent["y", 0]
        if not (backend._are_plain(None, y, dy) and y.shape == dy.shape):
            call = Call(backend, op, y=y, dy=dy)
            call.alike(y=y, dy=dy)
            dy = call.input(dy)
        replay.lent["dy", 0] = dy
        for name, grad in ctx.grads.items():
            if name in ctx.params and grad is not replay.lent.get(
                ("grad", self._info.qualify(name))
            ):
                Call(backend, op, y=dy).output(grad, ctx.params[name].shape, name)
        self._lend(replay, "grad", self._source.grad, ctx.grads)
        self._cell.value = _Within(self._source, self._key, ctx)
        try:
            if input_grad:
                return self._run(replay, 2, ("dx", 0), replay.lent["x", 0])
            return replay.run(1)
        finally:
            self._cell.value = None

    def _run(self, replay: Replay, stage: int, port: Port, like: Any) -> Any:
        """Return a stage's result. Copying a small one costs less than binding to a new tensor."""
        backend, small = self._store.backend, math.prod(like.shape) < LARGE
        if not (small and port in replay.lent):
            replay.lent[port] = allocate(backend, like)
        replay.run(stage)
        result = replay.lent[port]
        if small:
            return backend._clone(result)
        if stage:  # the backward pass may read the output, but nothing reads a gradient again
            replay.give_back(port)
        return result

    def _lend(self, replay: Replay, group: str, find: Any, own: dict[str, Any]) -> None:
        for child in self._info.children.values():
            for name in child.parameters() if group == "grad" else child.tensors():
                replay.lent[group, name] = find(name)
        for name, t in own.items():
            if replay.lent.get(port := (group, self._info.qualify(name))) is not t:
                call = Call(self._store.backend, self._info.label)
                call.tensor(name, t)
                replay.lent[port] = call.input(t)

    def _plan(self, ctx: Context, layer: Layer, given: Any) -> Plan:
        store, (training, backward) = self._store, self._mode
        params, state = (
            {name: Declared(tuple(t.shape), numpy_type(t.dtype)) for name, t in own.items()}
            for own in (ctx.params, ctx.state)
        )
        spec = Spec(tuple(given.shape), numpy_type(given.dtype))
        children = self._info.children if layer._parts() else {}
        info = replace(self._info, params=params, state=state, children=children)
        with tracing(store.dtype, store.backend, winograd=store.winograd) as trace:
            tracer = Tracer(training=training, backward=backward, frozen=store.frozen)
            scope, x = Scope(tracer, info), trace.input(("x", 0), spec, outside=True)
            scope.training = ctx.training
            with scope.entered():
                y = layer._trace(scope, x)
            trace.output(("y", 0), y, outside=True)
            tracer.store_updates()
            names = [n for n in info.parameters() if n in tracer.read and n not in store.frozen]
            wanted: list[Any] = [
                {("grad", name): tracer.read[name] for name in names},
                {("dx", 0): x},
            ]
            for sources in wanted if backward else ():
                trace.stage += 1
                deliver_gradients([(y, trace.input(("dy", 0), y, outside=True))], sources)
        return Plan(trace.graph, store.backend, y, repeatable=True)


def _same(a: object, b: object) -> bool:
    return a is b or a == b
