"""Moving numbers between tensors and Python lists."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]
Vector = Sequence[float]


def values(t: Array) -> list[Any]:
    """Return the elements in C order."""
    return list(t.ravel().tolist())


def store(t: Array, elements: Iterable[float]) -> None:
    """Overwrite the elements in C order. Nothing is written until all are known."""
    with np.errstate(all="ignore"):
        t[...] = np.array(list(elements), t.dtype).reshape(t.shape)


def rounded(elements: Vector, dtype: np.dtype[Any]) -> Vector:
    """Return the numbers as a tensor of this type would hold them."""
    stored = np.empty(len(elements), dtype)
    store(stored, elements)
    return values(stored)


def apply(out: Array, formula: Callable[..., float], *inputs: Array) -> None:
    """Store ``formula`` of the elements that the inputs have at each position."""
    store(out, map(formula, *map(values, inputs)))


def chunks(t: Array, axis: int) -> list[list[Any]]:
    """Return the elements of each ``t[i, j, ...]`` that has ``axis`` subscripts; none if empty."""
    return list(t.reshape(-1, math.prod(t.shape[axis:])).tolist()) if t.size else []


def lines(t: Array, axis: int) -> list[list[Any]]:
    """Return the vectors that run along ``axis``; none if ``t`` is empty."""
    return chunks(np.moveaxis(t, axis, -1), -1)


def store_lines(t: Array, axis: int, vectors: Iterable[Vector]) -> None:
    """Overwrite the vectors that `lines` returns."""
    store(np.moveaxis(t, axis, -1), (v for vector in vectors for v in vector))


def channels(t: Array, axis: int = 1) -> list[list[Any]]:
    """Return, for each index along ``axis``, all the elements that have it."""
    return [values(channel) for channel in np.moveaxis(t, axis, 0)]


def store_channels(t: Array, vectors: Iterable[Vector]) -> None:
    """Overwrite the elements that `channels` returns for axis 1."""
    store(np.moveaxis(t, 1, 0), (v for vector in vectors for v in vector))
