"""Binding a plan that reads lengths from values, one segment at a time.

Segment 0 ends with the first `READ` node, segment 1 with the second, and so on. A buffer whose size
follows from a reading lies in the arena of the segment after that. Nothing in that arena is alive
when the segment starts, so it can grow in the middle of a run.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nativenn._dispatch.kernel_call import BoundCall
from nativenn._graph.arena import ArenaLayout
from nativenn._graph.lower import Backend, can_cut, stored_as
from nativenn._graph.memory import PlannedBuffer
from nativenn._graph.node import READ, Node
from nativenn._graph.plan_cache import CachedPlan
from nativenn._graph.replay import Binder, Finders, Placement
from nativenn._graph.schedule import OwnPort, View
from nativenn._lengths import symbols_in

# The buffers whose sizes come from values may take this many bytes together, and `GROWTH` times as
# many as the plan's other buffers.
MAX_BYTES, GROWTH = 2**31, 16


class Arenas:
    """The memory of a workspace's segments, which its plans share, and the plans bound to it."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.blocks: dict[int, dict[np.dtype[Any], Any]] = defaultdict(dict)
        self.bound: dict[CachedPlan, SegmentedPlan] = {}
        self._can_cut = can_cut(backend, backend.empty(0))

    def size_in_bytes(self) -> int:
        """Return the memory that all of them take."""
        return sum(block.nbytes for arena in self.blocks.values() for block in arena.values())

    def reserve(self, number: int, layout: ArenaLayout, user: CachedPlan) -> None:
        """Make room for a segment. Other plans would keep the old memory, so they are dropped."""
        arena = self.blocks[number]
        for dtype, size in layout.sizes.items():
            if self._can_cut and (dtype not in arena or len(arena[dtype]) < size):
                if arena.pop(dtype, None) is not None:
                    self.bound = {key: plan for key, plan in self.bound.items() if key is user}
                arena[dtype] = self.backend.empty(size, stored_as(dtype))


class _SegmentBinder(Binder):
    """Finds each buffer in the arena of its segment."""

    def __init__(self, arenas: Arenas, cached: CachedPlan, finders: Finders) -> None:
        placement = Placement(cached, ArenaLayout([], []), {}, finders)
        super().__init__(arenas.backend, placement, [], cached.schedule.slots.copy())
        self._blocks = arenas.blocks
        self.layouts: dict[int, ArenaLayout] = {}
        self.segment_of = {
            buffer: cached.lengths.readings_before(symbols_in(buffer.value.shape))
            for buffer in cached.plan.memory.scratch
        }

    def _place_of(self, buffer: PlannedBuffer) -> tuple[Any, int]:
        number = self.segment_of[buffer]
        return self._blocks[number].get(buffer.value.dtype), self.layouts[number].offsets[buffer]


@dataclass
class _BoundSegment:
    """Its steps, and all that can be bound once the readings before it are known."""

    steps: list[int] = field(default_factory=list)
    buffers: list[PlannedBuffer] = field(default_factory=list)
    views: list[View] = field(default_factory=list)
    ports: list[OwnPort] = field(default_factory=list)
    numbers: Sequence[float] = ()
    """The free axes, or the numbers of the reading before it, that it was last bound for."""
    stages: dict[int, list[BoundCall]] = field(default_factory=dict)
    """Its calls. The last segment also has those of the later stages."""


class SegmentedPlan:
    """A plan's calls in one workspace. Each run binds anew what its lengths have changed."""

    def __init__(self, arenas: Arenas, cached: CachedPlan, finders: Finders) -> None:
        schedule, lengths = cached.schedule, cached.lengths
        self._schedule, self._lengths = schedule, lengths
        self.binder = _SegmentBinder(arenas, cached, finders)
        self.calls: list[list[BoundCall]] = [[] for _ in schedule.steps]
        self.ports: dict[str, dict[Any, Any]] = defaultdict(dict)
        self._changed = 0
        """A bit for each length that has changed since the last segment was bound."""
        self._is_moved = True
        """Whether the first segment's buffers have moved since then, which changes every step."""
        self._segments = segments = [_BoundSegment() for _ in range(len(lengths.readings) + 1)]
        number = 0
        for i, step in enumerate(schedule.steps):
            segments[number].steps.append(i)
            if step.node.op is READ:
                number += 1
        for buffer, number in self.binder.segment_of.items():
            segments[number].buffers.append(buffer)
        for view in schedule.varying_views:
            segments[lengths.readings_before(view.symbols)].views.append(view)
        for port in schedule.own_ports:
            segments[lengths.readings_before(port.view.symbols)].ports.append(port)

    def start(self, arenas: Arenas, values: Sequence[float]) -> list[float]:
        """Bind the first segment. Return the lengths' values, which a run goes on to fill in."""
        self.binder.values = self._values = list(values)
        self._bind_segment(arenas, 0, values[: len(self._lengths.axes)], first_bit=1)
        return self._values

    def run_first_stage(self, arenas: Arenas, found: dict[Hashable, Sequence[float]]) -> bool:
        """Run, and put the readings in ``found``. Return false once one breaks a condition."""
        for number, reading in enumerate(self._lengths.readings):
            for call in self._segments[number].stages[0]:
                call()
            cell = self.binder.tensor_of(self._read_node(number).outputs[0])
            numbers = found[reading.key] = cell.value.numbers
            if not reading.enter(numbers, self._values):
                return False
            self._bind_segment(arenas, number + 1, numbers, reading.first_bit)
        self._changed, self._is_moved = 0, False
        self.run_last_segment(0)
        return True

    def run_last_segment(self, stage: int) -> None:
        """Make the calls of a stage that come after all readings."""
        for call in self._segments[-1].stages.get(stage, ()):
            call()

    def _read_node(self, number: int) -> Node:
        return self._schedule.steps[self._segments[number].steps[-1]].node

    def _bind_segment(
        self, arenas: Arenas, number: int, numbers: Sequence[float], first_bit: int
    ) -> None:
        segment, steps, binder = self._segments[number], self._schedule.steps, self.binder
        for i, (new, old) in enumerate(zip(numbers, segment.numbers, strict=False)):
            if new != old:
                self._changed |= first_bit << i
        segment.numbers = numbers
        layout = binder.layouts.get(number)
        if layout is None or (self._changed and not layout.fits(self._values)):
            layout = self._new_layout(number, layout)
            self._changed |= first_bit * (2 ** len(numbers) - 1)
            if number == 0:
                self._is_moved, binder.slots = True, self._schedule.slots.copy()
            binder.layouts.pop(number, None)  # None is left if the memory runs out.
            arenas.reserve(number, layout, binder.placement.cached)
            binder.layouts[number] = layout
        changed = self._changed
        if not (changed or self._is_moved):
            return
        for view in segment.views:
            if view.symbols & changed:
                binder.slots[view.number] = None
        stages: dict[int, list[BoundCall]] = defaultdict(list)
        for i in segment.steps:
            if self._is_moved or steps[i].symbols & changed:
                self.calls[i] = binder.calls(steps[i])
            stages[steps[i].node.stage] += self.calls[i]
        segment.stages = stages
        for group, name, view in segment.ports:
            self.ports[group][name] = binder.find(view)

    def _new_layout(self, number: int, outgrown: ArenaLayout | None) -> ArenaLayout:
        """Return a segment's layout, with room ahead if the limit leaves any."""

        def laid_out(segment: _BoundSegment, outgrown: ArenaLayout | None = None) -> ArenaLayout:
            sizes = [buffer.value.size for buffer in segment.buffers]
            return ArenaLayout(segment.buffers, sizes, self._values, outgrown)

        roomy = laid_out(self._segments[number], outgrown)
        earlier = sum(self.binder.layouts[i].bytes for i in range(1, number))
        if number == 0 or earlier + roomy.bytes <= MAX_BYTES:
            return roomy
        first, *later = map(laid_out, self._segments[: number + 1])
        needed, most = sum(layout.bytes for layout in later), MAX_BYTES + GROWTH * first.bytes
        if needed > most:
            layer, line, _ = self._read_node(number - 1).origin
            raise ValueError(
                f"{layer or line}: a length that comes from values is too large: with "
                f"{list(self._segments[number].numbers[:8])}, the tensors that follow from it need "
                f"{needed:,} bytes, and the limit for these inputs is {most:,}"
            )
        return later[-1]
