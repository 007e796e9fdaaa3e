"""Fixed cases for reductions and running sums."""

from collections.abc import Iterator

from nativenn.check._cases._covering import IN_FLOAT64, Option, cover, each
from nativenn.check._cases._operation import Params

# Each is (before, along, after). A kernel has the axis in its lanes, or else what comes after it.
_SMALL = (
    *((64, 1, 1), (64, 2, 1), (67, 10, 1), (16, 64, 1), (3, 300, 1), (1, 1024, 1)),
    *((1, 300, 2), (1, 64, 10), (1, 16, 64), (3, 21, 49), (2, 2, 259)),
)
# Threads share the lines, the columns or one line. Indices pass the ends of the 16-bit integers.
_LARGE = ((128, 256, 1), (1, 33_000, 1), (1, 70_001, 1), (1, 70_001, 2), (2, 32, 1024))


def _lines(small: Option, large: Option) -> Iterator[Params]:
    for shapes, departures in ((_SMALL, [*IN_FLOAT64, *small]), (_LARGE, large)):
        for shape in shapes:
            yield from cover({"shape": shape, "axis": 1}, apart=departures)


def sums() -> Iterator[Params]:
    yield from _lines(each("values", "integers", "special", "last NaN"), each("values", "integers"))
    for shape in ((2, 8192, 1), (1, 8192, 3), (1, 8192, 16), (2, 2**16, 1)):
        yield {"shape": shape, "axis": 1, "values": "constant"}


def extremes() -> Iterator[Params]:
    """Integers tie, and so do several NaNs, of which the first counts."""
    everywhere = each("values", "integers", "last largest", "last NaN", "many NaNs")
    return _lines([*everywhere, *each("values", "negative", "masked runs")], everywhere)
