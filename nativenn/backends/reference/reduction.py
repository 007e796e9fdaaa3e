"""Reductions and running sums."""

import math
from collections.abc import Iterator
from functools import reduce

from nativenn.backends.reference._ieee import maximum, minimum, total
from nativenn.backends.reference._storage import Array, Vector, lines, store, store_lines
from nativenn.traits import Reduce


class Reduction(Reduce[Array]):
    def _reduce_sum(self, out: Array, x: Array, axis: int) -> None:
        store(out, map(total, lines(x, axis)) if x.size else [0.0] * out.size)

    def _reduce_max(self, out: Array, x: Array, axis: int) -> None:
        store(out, (reduce(maximum, line) for line in lines(x, axis)))

    def _reduce_min(self, out: Array, x: Array, axis: int) -> None:
        store(out, (reduce(minimum, line) for line in lines(x, axis)))

    def _argmax(self, out: Array, x: Array, axis: int) -> None:
        store(out, map(argmax, lines(x, axis)))

    def _cumsum(self, out: Array, x: Array, axis: int) -> None:
        store_lines(out, axis, (list(running_sums(line)) for line in lines(x, axis)))


def argmax(x: Vector) -> int:
    top = reduce(maximum, x)
    return next(i for i, v in enumerate(x) if v == top or math.isnan(v))


def running_sums(x: Vector) -> Iterator[float]:
    """Yield each sum so far. What rounding it loses goes into the next one."""
    rounded = lost = 0.0
    for v in x:
        terms = [rounded, lost, v]
        rounded = total(terms)
        lost = total([*terms, -rounded]) if math.isfinite(rounded) else 0.0
        yield rounded
