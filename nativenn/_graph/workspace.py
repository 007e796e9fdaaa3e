"""One thread's arena, and the replays that are bound to it."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from nativenn._graph.arena import ArenaLayout
from nativenn._graph.families import Shapes
from nativenn._graph.lower import Backend, can_cut, stored_as
from nativenn._graph.plan import Plan
from nativenn._graph.plan_cache import CachedPlan, PlanCache
from nativenn._graph.replay import Finders, Placement, Replay
from nativenn._graph.resuming import ResumingReplay
from nativenn._graph.segments import Arenas

MAX_UNSHARED = 8
"""How many replays are kept if each has tensors of its own."""
MAX_IDLE_BYTES = 256 * 2**20
"""An arena above this size is let go when another shape comes."""

# The limit for all replays' calls and kept results. A dropped replay is bound again, not traced.
_MAX_BOUND_BYTES = 8 * 2**20
_BYTES_PER_BOUND_STEP, _BYTES_PER_STEP, _BYTES_PER_REPLAY = 700, 40, 4000


class Workspace:
    """The replays that are ready to run. One caller uses it at a time, but may share ``plans``.

    They share an arena, so running one overwrites what another has left. With tensors that cannot
    be cut into parts, each replay has buffers of its own, and few are kept.
    """

    def __init__(self, backend: Backend, finders: Finders, plans: PlanCache | None = None) -> None:
        self._backend = backend
        # A called model's tensors are ports, each named by the function that returns its tensor.
        self._finders = {"called": lambda find: find(), **finders}
        self._plans = plans or PlanCache(backend)
        self._replays: dict[tuple[Hashable, Shapes], Replay] = {}
        self._latest: dict[CachedPlan, Replay] = {}
        self._bound_bytes = 0
        self._arena: dict[np.dtype[Any], Any] = {}
        self._has_arena = can_cut(backend, backend.empty(0))
        self._segment_arenas: Arenas | None = None
        self._segment_shapes: Shapes = ()

    def get(self, key: Hashable, shapes: Shapes = ()) -> Replay | None:
        """Return the replay for ``key`` at these shapes, if there is one and it is up to date."""
        replay = self._replays.get((key, shapes))
        if replay is not None and replay.plan.conditions and replay.plan.is_outdated():
            self._plans.drop(replay.placement.cached)
            return None
        return replay

    def bind(
        self, key: Hashable, shapes: Shapes, make: Callable[[Shapes], Plan], batched: bool = False
    ) -> Replay:
        """Return a new replay. If no plan for ``key`` serves these shapes, ``make`` traces one.

        ``make`` gets the shapes with lengths in them, as `PlanCache.find` says. If the plan reads
        lengths from values, the replay serves one call, and `get` never returns it.
        """
        cached, values = self._plans.find(key, shapes, make, batched, {})
        if cached.lengths.readings:
            choose = partial(self._plans.find, key, shapes, make, batched)
            arenas = self._arenas_for_segments(shapes)
            return ResumingReplay(arenas, self._finders, (cached, values), choose, self._save_state)
        self._forget([plan for plan in self._latest if plan.is_dropped])
        # One huge batch does not hold on to its memory for good.
        if sum(block.nbytes for block in self._arena.values()) > MAX_IDLE_BYTES:
            self._forget(list(self._latest))
            self._arena = {}
        placement = self._placement(cached, values)
        unshared = cached.plan.opaque or not self._has_arena
        self._make_room(unshared)
        previous = None if unshared else self._latest.get(cached)
        replay = Replay(self._backend, placement, values, previous)
        self._discard((key, shapes))
        self._replays[key, shapes] = self._latest[cached] = replay
        self._bound_bytes += _bytes_of(replay)
        return replay

    def _arenas_for_segments(self, shapes: Shapes) -> Arenas:
        arenas, is_new = self._segment_arenas, shapes != self._segment_shapes
        if arenas is None or (is_new and arenas.size_in_bytes() > MAX_IDLE_BYTES):
            arenas = self._segment_arenas = Arenas(self._backend)
        if not self._has_arena:  # Each plan has tensors of its own.
            arenas.bound = dict(list(arenas.bound.items())[-MAX_UNSHARED:])
        self._segment_shapes = shapes
        return arenas

    def _save_state(self) -> Callable[[], None]:
        """Return a function that undoes what a user's Python in a plan changes from now on."""
        return lambda: None

    def _placement(self, cached: CachedPlan, values: Sequence[float]) -> Placement:
        latest = self._latest.get(cached)
        outgrown = latest.placement.layout if latest is not None and self._has_arena else None
        if latest is not None and outgrown is not None:
            if outgrown.fits(values):
                return latest.placement
            self._forget([cached])
        del latest  # It would keep the old arena while a new one is allocated.
        buffers, sizes = cached.plan.memory.scratch, cached.schedule.scratch_sizes
        layout = ArenaLayout(buffers, sizes, values, outgrown)
        if self._has_arena:
            self._reserve(layout)
        return Placement(cached, layout, self._arena, self._finders)

    def _reserve(self, layout: ArenaLayout) -> None:
        for dtype, size in layout.sizes.items():
            if dtype in self._arena and len(self._arena[dtype]) < size:
                self._forget(list(self._latest))
                self._arena = {kind: block for kind, block in self._arena.items() if kind != dtype}
            if dtype not in self._arena:
                self._arena[dtype] = self._backend.empty(size, stored_as(dtype))

    def _make_room(self, unshared: bool) -> None:
        """Drop the oldest replays. Two always fit: a full batch and a last one."""
        while len(self._replays) > 1 and self._is_full(unshared):
            self._discard(next(iter(self._replays)))

    def _is_full(self, unshared: bool) -> bool:
        if not unshared:
            return self._bound_bytes > _MAX_BOUND_BYTES
        own_bytes = sum(replay.placement.layout.bytes for replay in self._replays.values())
        return len(self._replays) >= MAX_UNSHARED or own_bytes > MAX_IDLE_BYTES

    def _forget(self, plans: list[CachedPlan]) -> None:
        """Drop all replays of these plans."""
        if plans:
            for key, replay in list(self._replays.items()):
                if replay.placement.cached in plans:
                    self._discard(key)

    def _discard(self, key: tuple[Hashable, Shapes]) -> None:
        replay = self._replays.pop(key, None)
        if replay is not None:
            self._bound_bytes -= _bytes_of(replay)
            if self._latest.get(replay.placement.cached) is replay:
                del self._latest[replay.placement.cached]


def _bytes_of(replay: Replay) -> int:
    steps = len(replay.placement.cached.schedule.steps)
    calls = _BYTES_PER_STEP * steps + _BYTES_PER_BOUND_STEP * replay.steps_bound
    return _BYTES_PER_REPLAY + calls + replay.kept_bytes


_Space = TypeVar("_Space", bound=Workspace)


class Workspaces(list[_Space]):
    """Idle workspaces with the same plans. A caller takes one and appends it again."""

    def __init__(self, backend: Backend, make: Callable[[PlanCache], _Space]) -> None:
        self._plans, self._make = PlanCache(backend), make

    def take(self) -> _Space:
        """Return a workspace that nobody else is using."""
        try:
            return self.pop()
        except IndexError:
            return self._make(self._plans)
