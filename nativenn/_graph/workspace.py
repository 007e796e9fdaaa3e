"""Keeping plans for many shapes on one arena."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from nativenn._graph.lower import Backend, can_cut, stored_as
from nativenn._graph.replay import Held, Plan, Replay
from nativenn._graph.watching import watching

MAX_PLANS = 512
MAX_UNSHARED = 8
MAX_IDLE_BYTES = 256 * 2**20


class Workspace(dict[Hashable, Replay]):
    """The replays that are ready to run, by key. One caller uses it at a time.

    They share an arena, so running one overwrites what another has left. With tensors that cannot
    be cut into parts, each replay has buffers of its own, and few are kept.
    """

    def __init__(self, backend: Backend, held: Held) -> None:
        self._backend, self._held = backend, held
        self._plans: dict[Hashable, Plan] = {}
        self._arena: dict[np.dtype[Any], Any] = {}
        self._cuts = can_cut(backend, backend.empty(0))

    def get(self, key: Hashable) -> Replay | None:  # type: ignore[override]
        """Return the replay for ``key``, if there is one and it is up to date."""
        replay = dict.get(self, key)
        if replay is not None and replay.plan.conditions and self._forget_if_outdated(key):
            return None
        return replay

    def bind(self, key: Hashable, make: Callable[[], Plan]) -> Replay:
        """Return a new replay of the plan for ``key``, which is made if it is not known."""
        self._forget_if_outdated(key)
        plan = self._plans.get(key)
        if plan is None:
            with watching() as watchlist:
                plan = make()
            if watchlist.captures:
                plan.conditions.append(lambda: not watchlist.has_changed())
            self._plans[key] = plan
            if len(self._plans) > MAX_PLANS:
                self._forget(next(iter(self._plans)))
            # One huge batch does not hold on to its memory for good.
            if sum(block.nbytes for block in self._arena.values()) > MAX_IDLE_BYTES:
                self.clear()
                self._arena.clear()
        if self._cuts:
            self._reserve(plan)
        # Custom layers keep tensors of their own too. Two always fit: a full batch and a last one.
        while (plan.opaque or not self._cuts) and (
            len(self) >= MAX_UNSHARED
            or (len(self) > 1 and sum(r.plan.bytes for r in self.values()) > MAX_IDLE_BYTES)
        ):
            del self[next(iter(self))]
        self[key] = replay = Replay(self._backend, plan, self._arena, self._held)
        return replay

    def _forget_if_outdated(self, key: Hashable) -> bool:
        """Drop a plan whose conditions fail, as when a global that it read has changed."""
        plan = self._plans.get(key)
        if plan is None or all(holds() for holds in plan.conditions):
            return False
        self._forget(key)
        return True

    def _forget(self, key: Hashable) -> None:
        self.pop(key, None)
        self._plans.pop(key, None)

    def _reserve(self, plan: Plan) -> None:
        for dtype, size in plan.memory.sizes.items():
            if dtype not in self._arena or len(self._arena[dtype]) < size:
                if self._arena.pop(dtype, None) is not None:
                    self.clear()
                self._arena[dtype] = self._backend.empty(size, stored_as(dtype))


_Space = TypeVar("_Space", bound=Workspace)


class Workspaces(list[_Space]):
    """Idle workspaces. A caller takes one and appends it again, so no two threads share."""

    def __init__(self, make: Callable[[], _Space]) -> None:
        self._make = make

    def take(self) -> _Space:
        """Return a workspace that nobody else is using."""
        try:
            return self.pop()
        except IndexError:
            return self._make()
