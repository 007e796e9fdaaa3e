"""Allocating many tensors side by side, for a pass that reads them all from memory."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nativenn._arguments import Shape
from nativenn._graph.lower import Backend, can_cut

# NumPy asks for huge pages from 4 MB on. With small ones, a product of one row takes an eighth
# longer, since the CPU looks each page up and stops prefetching at its end.
_BLOCK_BYTES = 32 * 2**20
_ALIGNMENT = 64  # elements, so that each tensor starts on a cache line


def side_by_side(backend: Backend, shapes: Sequence[Shape], dtype: np.dtype[Any]) -> Iterator[Any]:
    """Yield an empty tensor of each shape. They share blocks, each allocated when it is reached."""
    most = _BLOCK_BYTES // dtype.itemsize if can_cut(backend, backend.empty(0)) else 0
    waiting: list[tuple[int, Shape]] = []
    size = 0
    for i, shape in enumerate(shapes):
        waiting.append((size, shape))
        size += -(-math.prod(shape) // _ALIGNMENT) * _ALIGNMENT
        if size < most and i + 1 < len(shapes):
            continue
        if len(waiting) == 1:
            yield backend.empty(shape, dtype)
        else:
            block = backend.empty(size, dtype)
            yield from (block[at : at + math.prod(part)].reshape(part) for at, part in waiting)
        waiting, size = [], 0
