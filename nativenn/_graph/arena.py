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
        placed: dict[np.dtype[Any], list[tuple[int, int, int, int]]] = defaultdict(list)
        by_size = sorted(zip(self._capacities, buffers, strict=True), key=lambda pair: -pair[0])
        for size, buffer in by_size:
            dtype = buffer.value.dtype
            size += -size % (_CACHE_LINE // dtype.itemsize)
            offset = 0
            for start, end, first, last in placed[dtype]:
                if start >= offset + size:
                    break
                if end > offset and first <= buffer.last and buffer.first <= last:
                    offset = end
            insort(placed[dtype], (offset, offset + size, buffer.first, buffer.last))
            self.offsets[buffer] = offset
            self.sizes[dtype] = max(self.sizes[dtype], offset + size)
