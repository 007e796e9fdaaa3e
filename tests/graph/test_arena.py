from types import SimpleNamespace

import numpy as np
import pytest

from nativenn._graph.arena import ArenaLayout
from nativenn._graph.memory import PlannedBuffer

FLOAT = SimpleNamespace(dtype=np.dtype("float32"))


@pytest.mark.parametrize("seed", range(40))
def test_each_buffer_gets_the_lowest_offset_that_is_free_for_its_life(seed):
    rng = np.random.default_rng(seed)
    nodes, longest = 30, rng.integers(2, 60)
    sizes = sorted(16 * rng.choice([1, 2, 3, 7], 60), reverse=True)
    firsts = rng.integers(nodes, size=len(sizes))
    buffers = [PlannedBuffer(FLOAT, first, first + rng.integers(longest)) for first in firsts]

    layout = ArenaLayout(buffers, sizes)

    taken = np.zeros((nodes + longest, sum(sizes)), bool)
    for buffer, size in zip(buffers, sizes, strict=True):
        life = taken[buffer.first : buffer.last + 1]
        offset = next(at for at in range(0, sum(sizes), 16) if not life[:, at : at + size].any())
        assert layout.offsets[buffer] == offset
        life[:, offset : offset + size] = True
