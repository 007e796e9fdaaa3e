"""Fixed cases for layer, RMS and group normalisation."""

from collections.abc import Iterator

from nativenn.check._cases._covering import IN_FLOAT64, IN_PLACE, cover, each
from nativenn.check._cases._operation import Params

_ROWS = (
    *((1, 16), (8, 4), (6, 64), (2, 5, 128), (7, 100), (1, 768), (4, 1024), (2, 4096)),
    *((259, 32), (1100, 8), (130, 384)),  # rows for several threads, and several partial sums
)
_GROUPS = (
    *(((4, 32), 4), ((600, 16), 2), ((2, 64, 1, 1), 32), ((2, 64, 1), 1)),  # single pixels
    *(((3, 16, 2, 2), 4), ((2, 32, 7, 7), 8), ((2, 8, 8, 8), 8), ((2, 4, 4, 4, 4), 1)),
    *(((1, 3, 129, 131), 1), ((1, 4, 96, 96), 2), ((40, 32, 5, 8), 16)),  # few sets, and many
)
_DEPARTURES = [*IN_FLOAT64, *IN_PLACE, *each("values", "offset", "last NaN")]
_EPSILONS = each("eps", None, 0.5)


def rows() -> Iterator[Params]:
    for shape in _ROWS:
        yield from cover({"shape": shape}, _EPSILONS, apart=_DEPARTURES)


def groups() -> Iterator[Params]:
    for shape, count in _GROUPS:
        yield from cover({"shape": shape, "groups": count}, _EPSILONS, apart=_DEPARTURES)
