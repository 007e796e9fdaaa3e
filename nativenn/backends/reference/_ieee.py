"""Arithmetic that gives NaN or infinity, as IEEE 754 does, where Python would raise."""

import math
import struct
from collections.abc import Iterable
from itertools import starmap
from operator import mul


def total(terms: Iterable[float]) -> float:
    """Return the exact sum, rounded once."""
    terms = list(terms)
    try:
        return math.fsum(terms)
    except ValueError:  # infinities of both signs
        return math.nan
    except OverflowError:  # of a partial sum, which later terms may bring back
        return total(term * 2.0**-64 for term in terms) * 2.0**64


def single(x: float) -> float:
    """Round to float32. A sum, product or quotient of two such then rounds as it does there."""
    try:
        return float(struct.unpack("<f", struct.pack("<f", x))[0])
    except OverflowError:
        return math.copysign(math.inf, x)


def dot(a: Iterable[float], b: Iterable[float]) -> float:
    return total(starmap(mul, zip(a, b, strict=True)))


def average(terms: list[float]) -> float:
    return divide(total(terms), len(terms))


def divide(a: float, b: float) -> float:
    return a / b if b else a * math.copysign(math.inf, b)


def exp(x: float) -> float:
    try:
        return math.exp(x)
    except OverflowError:
        return math.inf


def sqrt(x: float) -> float:
    return math.nan if x < 0 else math.sqrt(x)


def maximum(a: float, b: float) -> float:
    """Return the larger number, or NaN if either is."""
    return b if b > a or math.isnan(b) else a


def minimum(a: float, b: float) -> float:
    """Return the smaller number, or NaN if either is."""
    return b if b < a or math.isnan(b) else a
