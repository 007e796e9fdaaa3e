"""What differs between the probes, and finding how that follows from the lengths of tensors."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, combinations_with_replacement, permutations
from typing import Any

import numpy as np

DIGITS = 1e-6
"""The relative error with which a number that was computed in float32 follows its formula."""

_RECENT = 12  # Sums and products are sought among this many of the latest lengths.
_DIVISORS = range(1, 17)


class Unexplained(Exception):
    """Something differs between the first probe and this one, in a way that has no ONNX form."""

    def __init__(self, probe: int, reason: str) -> None:
        super().__init__(reason)
        self.probe = probe


@dataclass(frozen=True)
class Varying:
    """An argument or a length, with its value in each probe."""

    values: tuple[Any, ...]

    def unexplained(self, reason: str) -> Unexplained:
        """Return the error that names a probe in which it differs."""
        return Unexplained([_equal(v, self.values[0]) for v in self.values].index(False), reason)


@dataclass(frozen=True, eq=False)
class Symbol:
    """A value of the ONNX graph. Each of its lengths is a number or `Varying`."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[Any, ...]

    @property
    def ndim(self) -> int:
        return len(self.shape)


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, (np.ndarray, float)) and isinstance(b, (np.ndarray, float)):
        return np.array_equal(a, b, equal_nan=True)
    return bool(a == b)


def varying(each: Sequence[Any]) -> Any:
    """Return the value that all probes have, or else all of theirs."""
    return each[0] if all(_equal(value, each[0]) for value in each) else Varying(tuple(each))


def first(value: Any) -> Any:
    """Return what a value is in the first probe."""
    return value.values[0] if type(value) is Varying else value


def across(f: Callable[..., Any], *given: Any) -> Any:
    """Apply a function within each probe."""
    count = max(len(v.values) if type(v) is Varying else 1 for v in given)
    columns = (v.values if type(v) is Varying else (v,) * count for v in given)
    return varying(list(map(f, *columns)))


def shape_across(shapes: Sequence[tuple[int, ...]]) -> tuple[Any, ...]:
    """Return a shape for all probes."""
    rank = varying([len(shape) for shape in shapes])
    if type(rank) is Varying:
        raise rank.unexplained("gives another number of axes when it changes")
    return tuple(map(varying, zip(*shapes, strict=True)))


def fixed(setting: Any) -> Any:
    """Return a setting that ONNX takes as an attribute."""
    if type(setting) is Varying:
        raise setting.unexplained("has a setting that depends on it")
    return tuple(map(fixed, setting)) if isinstance(setting, tuple) else setting


Formula = Any
"""A number, a ``(symbol, axis)`` for its length, or an operator's name with its operands."""


class Lengths:
    """The varying lengths that the graph has so far. The one that was seen last comes first."""

    def __init__(self) -> None:
        self._known: dict[Varying, tuple[Symbol, int]] = {}

    def note(self, symbol: Symbol) -> None:
        """Let formulas use a value's lengths."""
        for axis, length in enumerate(symbol.shape):
            if type(length) is Varying:
                self._known.pop(length, None)
                self._known[length] = symbol, axis

    def formula(self, wanted: Varying) -> Formula:
        """Return the simplest one that gives these integers in every probe, or ``None``."""
        if wanted in self._known:
            return self._known[wanted]
        goal = np.array(wanted.values, object)
        for divisor in _DIVISORS:
            for values, formula in self._terms(simple=divisor > 1):
                found = _line(goal, values, divisor)
                if found is not None:
                    factor, offset = found
                    formula = formula if factor == 1 else ("Mul", formula, factor)
                    formula = ("Add", formula, offset) if offset else formula
                    return formula if divisor == 1 else ("Div", formula, divisor)
        return None

    def _terms(self, simple: bool) -> Iterator[tuple[Any, Formula]]:
        lengths = [
            (np.array(n.values, object), place) for n, place in reversed(self._known.items())
        ]
        yield from lengths
        recent = [] if simple else lengths[:_RECENT]
        for count in (2, 3, 4):
            for factors in combinations_with_replacement(recent, count):
                yield math.prod(values for values, _ in factors), ("Mul", *(p for _, p in factors))
        for op, f in ("Add", np.add), ("Min", np.minimum), ("Max", np.maximum):
            yield from ((f(a, b), (op, p, q)) for (a, p), (b, q) in combinations(recent, 2))
        yield from ((a - b, ("Sub", p, q)) for (a, p), (b, q) in permutations(recent, 2))


def _line(goal: Any, term: Any, divisor: int) -> tuple[int, int] | None:
    """Return ``(a, b)`` with ``goal == (a * term + b) // divisor``, if the probes show that."""
    low, high = term.argmin(), term.argmax()
    if len(set(term)) < 3 or (divisor > 1 and goal.min() < 0):
        return None
    factor = round(divisor * (goal[high] - goal[low]) / (term[high] - term[low]))
    offsets = divisor * goal - factor * term
    least, most = offsets.max(), offsets.min() + divisor - 1
    # Where several offsets fit, only none at all is more than a guess.
    if least <= 0 <= most:
        return factor, 0
    return (factor, least) if least == most else None
