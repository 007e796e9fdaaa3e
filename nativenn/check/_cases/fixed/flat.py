"""Fixed cases for the operations that treat their tensors as flat, or only move them."""

from collections.abc import Iterator

from nativenn.check._cases._covering import IN_FLOAT64, IN_PLACE, Option, cover, each, together
from nativenn.check._cases._operation import Params

# Whole vectors and ragged ends, on both sides of the sizes at which threads start.
_FULLY_CROSSED = each("shape", (64,), (4, 259), (2, 32, 32, 32))
_OTHERS = each("shape", (64, 128), (4, 16, 64), (4, 3, 32, 32), (3, 30_011))
_LARGEST = {"shape": (2**18 + 5,)}
_DEPARTURES = [*IN_FLOAT64, *IN_PLACE, *each("values", "special")]


def lengths(first: Option = ({},), *others: Option, values: Option = ()) -> Iterator[Params]:
    """Cross each length with the options, and the ``first`` of them with each departure too."""
    for shape in _FULLY_CROSSED:
        yield from cover(shape, first, *others, apart=together(first, [*_DEPARTURES, *values]))
    for shape in _OTHERS:
        yield from cover(shape, first, *others, apart=[*_DEPARTURES, *values])
    yield from cover(_LARGEST, first, *others[:1], apart=_DEPARTURES[1:])


def functions() -> Iterator[Params]:
    """For operations without options, whose fast paths are chosen by size or by value."""
    return lengths(values=each("values", "integers", "spread", "extreme", "last NaN"))


def scaled() -> Iterator[Params]:
    return lengths(each("scale", 1.0, -1.0, 0.0, 0.5, 2.0, -1.7))


def dropout() -> Iterator[Params]:
    return lengths(each("rate", 0.0, 0.1, 0.25, 0.5, 0.9, 1.0))


def parts() -> Iterator[Params]:
    sizes = each("sizes", (8, 8), (16, 3), (5,), (4, 0, 4), (8, 8, 8, 3), (2, 1) * 5)
    sizes += each("sizes", (1,) * 2, (1,) * 3, (1,) * 4)
    for shape in ((7,), (1, 4), (6, 4), (1, 4, 8, 8), (3, 4, 5, 7), (2, 4, 1, 1), (2, 2, 3, 4, 4)):
        for axis in sorted({0, -1, min(len(shape) - 1, 1), len(shape) // 2}):
            yield from cover({"shape": shape, "axis": axis}, sizes, apart=IN_FLOAT64)
    channels = each("sizes", (32, 32), (16, 48), (64, 32, 16), (16, 32, 8, 8), (32,) * 3, (16,) * 4)
    for whole in ((1, 0, 32, 32), (3, 0, 32, 32), (3, 0, 7, 7), (64, 0), (4, 16, 0), (0, 64)):
        yield from cover({"shape": whole, "axis": whole.index(0)}, channels)
