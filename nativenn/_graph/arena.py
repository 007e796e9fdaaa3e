"""Where each of a plan's scratch buffers lies in the arena, for a class of sizes."""

from bisect import insort
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from nativenn._graph.memory import PlannedBuffer
from nativenn._lengths import Length, evaluated

_CACHE_LINE = 64

# A layout that is outgrown makes room ahead, since moving a buffer binds its nodes anew. Twice the
# size costs little in a small arena, and a large one gets an eighth more.
_SMALL_ARENA_BYTES = 4 * 2**20
_SMALL_GROWTH, _LARGE_GROWTH = 2, 1.125


class ArenaLayout:
    """Offsets that serve all lengths at which no buffer is larger than its capacity."""

    def __init__(
        self,
        buffers: Sequence[PlannedBuffer],
        sizes: Sequence[int],
        values: Sequence[float] = (),
        outgrown: "ArenaLayout | None" = None,
    ) -> None:
        """``values`` are those of the lengths in ``sizes``. All that ``outgrown`` took will fit."""
        self._capacities = [evaluated(size, values) for size in sizes]
        varying = [i for i, size in enumerate(sizes) if isinstance(size, Length)]
        if outgrown is not None:
            growth = _SMALL_GROWTH if outgrown.bytes < _SMALL_ARENA_BYTES else _LARGE_GROWTH
            for i in varying:
                roomy = int(self._capacities[i] * growth)
                self._capacities[i] = max(roomy, outgrown._capacities[i])
        self._limits = [(sizes[i], self._capacities[i]) for i in varying]
        self.offsets: dict[PlannedBuffer, int] = {}
        self.sizes: dict[np.dtype[Any], int] = defaultdict(int)
        """The number of elements of each type that the arena needs."""
        self._place(buffers)
        self.bytes: int = sum(size * dtype.itemsize for dtype, size in self.sizes.items())

    def fits(self, values: Sequence[float]) -> bool:
        """Say whether every buffer has room at these values of the lengths."""
        return all(evaluated(size, values) <= capacity for size, capacity in self._limits)

    def _place(self, buffers: Sequence[PlannedBuffer]) -> None:
        """From the largest down, give each the lowest offset that is free throughout its life."""
        blocks: dict[np.dtype[Any], _FirstFit] = defaultdict(_FirstFit)
        by_size = sorted(zip(self._capacities, buffers, strict=True), key=lambda pair: -pair[0])
        for size, buffer in by_size:
            dtype = buffer.value.dtype
            size += -size % (_CACHE_LINE // dtype.itemsize)
            self.offsets[buffer] = offset = blocks[dtype].place(size, buffer.first, buffer.last)
            self.sizes[dtype] = max(self.sizes[dtype], offset + size)


class _FirstFit:
    """Finds room among the buffers of one type.

    The gradient of an unrolled loop keeps thousands of equal buffers alive at once, and searching
    from offset 0 for each would take quadratic time. So a search resumes at the floor, which is the
    end of the buffer placed last. That is exact if the new buffer has the same size, and its life
    overlaps that of every blocker: the buffers placed or skipped since the last search from 0.
    """

    def __init__(self) -> None:
        self._placed: list[tuple[int, int, int, int]] = []  # start, end, first node, last node
        self._size = self._floor = 0
        self._above_floor = self._placed
        self._latest_first = self._earliest_last = 0  # among the blockers

    def place(self, size: int, first: int, last: int) -> int:
        """Take the lowest offset that is free from the node ``first`` to the node ``last``."""
        if size != self._size or last < self._latest_first or first > self._earliest_last:
            self._size, self._floor, self._above_floor = size, 0, self._placed
            self._latest_first, self._earliest_last = first, last
        offset = self._floor
        firsts, lasts = [first, self._latest_first], [last, self._earliest_last]
        for start, end, their_first, their_last in self._above_floor:
            if start >= offset + size:
                break
            if end > offset and their_first <= last and first <= their_last:
                offset = end
                firsts.append(their_first)
                lasts.append(their_last)
        self._latest_first, self._earliest_last = max(firsts), min(lasts)
        self._floor = floor = offset + size
        self._above_floor = [entry for entry in self._above_floor if entry[1] > floor]
        insort(self._placed, (offset, floor, first, last))
        return offset
