"""One call of a function that reads lengths from values, which may take several plans."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from nativenn._graph.plan_cache import CachedPlan
from nativenn._graph.reading import Found
from nativenn._graph.replay import Finders, Replay
from nativenn._graph.segments import Arenas, SegmentedPlan

Chosen = tuple[CachedPlan, Sequence[float]]

# A plan is chosen by what the last one read, so only numbers that keep changing can fail it.
_MAX_VAIN_ATTEMPTS = 8


class ResumingReplay(Replay):
    """Runs a plan, and if a length that it reads breaks a condition, starts again with another.

    So its interface, its ports and its lengths are final only once the first stage has run. Nothing
    is delivered before the last reading. ``choose`` finds or traces the plan for what has been
    read, and ``save_state`` returns a function that undoes what a user's Python has changed since.
    """

    def __init__(
        self,
        arenas: Arenas,
        finders: Finders,
        chosen: Chosen,
        choose: Callable[[Found], Chosen],
        save_state: Callable[[], Callable[[], None]],
    ) -> None:
        self._arenas, self._finders, self._backend = arenas, finders, arenas.backend
        self._load, self.to_numpy = self._backend._load, self._backend._to_numpy
        self._rerun: tuple[Callable[[Found], Chosen], Callable[[], Callable[[], None]]] | None
        self._rerun = choose, save_state
        self._fed: dict[str, Sequence[NDArray[np.generic]]] = {}
        self._allocated: list[str] = []
        self._take(chosen)

    def _take(self, chosen: Chosen) -> None:
        (cached, values), arenas = chosen, self._arenas
        arenas.bound = {key: plan for key, plan in arenas.bound.items() if not key.is_dropped}
        bound = arenas.bound.get(cached) or SegmentedPlan(arenas, cached, self._finders)
        if not cached.plan.is_partial:
            arenas.bound[cached] = bound
        self._values = bound.start(arenas, values)
        self._bound, self.placement, self.plan = bound, bound.binder.placement, cached.plan
        self.interface, self.borrowed = self.plan.interface, self.placement.borrowed
        self._external = cached.schedule.external
        self.ports, self._calls = bound.ports, bound.calls

    def allocate(self, group: str) -> None:
        """As `Replay.allocate`. A plan that is tried later may know its outputs' shapes."""
        self._allocated.append(group)
        super().allocate(group)

    def feed(self, group: str, arrays: Sequence[NDArray[np.generic]]) -> None:
        """As `Replay.feed`. The arrays must stay as they are until the first stage has run."""
        if self._rerun is not None:
            self._fed[group] = arrays
        super().feed(group, arrays)

    def complete(self) -> None:
        """Run partial plans on what has been fed, until there is a plan with an interface."""
        self._attempt_while(lambda: self.plan.is_partial)

    def run(self, stage: int = 0) -> None:
        """Make the calls of a stage. The first runs once."""
        if stage:
            self._bound.run_last_segment(stage)
            return
        try:
            self._attempt_while(lambda: True)
        finally:
            # A model keeps its last forward pass, which must not keep the data or the model.
            self._rerun, self._fed = None, {}

    def _attempt_while(self, is_needed: Callable[[], bool]) -> None:
        assert self._rerun is not None
        choose, save_state = self._rerun
        found: dict[Hashable, Sequence[float]] = {}
        vain_attempts = 0
        while is_needed():
            restore, known = save_state() if self.plan.opaque else None, len(found)
            if self._bound.run_first_stage(self._arenas, found) and not self.plan.is_partial:
                return
            if restore is not None:
                restore()
            vain_attempts += len(found) == known
            if vain_attempts > _MAX_VAIN_ATTEMPTS:
                raise RuntimeError("a length that comes from values differs on each run")
            self.release()
            self._take(choose(found))
            for group in self._allocated:
                super().allocate(group)
            for group, arrays in self._fed.items():
                super().feed(group, arrays)
