"""Fixed cases for transposes, slices and gathers."""

import itertools
from collections.abc import Iterator

from nativenn.check._cases._covering import IN_FLOAT64, IN_PLACE, cover, each
from nativenn.check._cases._operation import Params

_ALL = (None, None, 1)
# Crops, subsamplings, flips and one element.
_CUTS = (_ALL, (1, -1, 1), (0, None, 2), (1, None, 2), (None, None, -1), (-2, 0, -3), (2, 3, 1))


def permutations() -> Iterator[Params]:
    matrices = ((8, 8), (16, 64), (33, 31), (3, 259), (259, 2), (1, 67), (256, 256), (131, 530))
    for matrix in matrices:
        yield from cover({"shape": matrix, "axes": (1, 0)}, apart=IN_FLOAT64)
    yield from cover({"shape": (5, 16, 19)}, each("axes", *itertools.permutations(range(3))))
    # Channels to the end and back, attention's heads and keys, and orders that merge no axes.
    orders = each("axes", (0, 2, 3, 1), (0, 3, 1, 2), (0, 2, 1, 3), (0, 1, 3, 2), (3, 2, 1, 0))
    orders += each("axes", (1, 0, 2, 3), (0, 1, 2, 3))
    for shape in ((2, 3, 9, 7), (2, 8, 4, 16), (3, 1, 17, 1), (2, 32, 32, 32)):
        yield from cover({"shape": shape}, orders, apart=IN_FLOAT64)
    yield {"shape": (2, 4, 2, 2, 5, 7), "axes": (0, 1, 4, 2, 5, 3)}  # a pixel shuffle


def parts() -> Iterator[Params]:
    planes = [(rows, columns) for rows in _CUTS[:3] + _CUTS[4:5] for columns in _CUTS]
    cuts = each("slices", *((_ALL, *plane) for plane in planes))
    yield from cover({"shape": (3, 6, 37)}, cuts, apart=[*IN_FLOAT64] * 4)
    yield from cover({"shape": (64, 32, 32)}, each("slices", *((_ALL, c, c) for c in _CUTS)))
    yield from cover({"shape": (16, 16, 8)}, each("slices", *((c, _ALL, _ALL) for c in _CUTS)))
    yield from cover({"shape": (70_001,)}, each("slices", *((c,) for c in _CUTS[1::2])))


def updates() -> Iterator[Params]:
    # A token or a prompt in a cache of either layout, single columns, and the first axis.
    for shape, axis in (((2, 3, 40, 16), 2), ((2, 40, 3, 16), 1), ((33, 40), 1), ((40, 700), 0)):
        places = [{"count": n, "start": i} for n, i in ((1, 0), (1, 39), (19, 7), (40, 0), (0, 40))]
        layouts = [{}, *IN_PLACE]
        yield from cover({"shape": shape, "axis": axis}, places, layouts, apart=IN_FLOAT64)


def gathers() -> Iterator[Params]:
    orders = each("order", "ascending", "repeated")
    departures = [*IN_FLOAT64, *orders, *each("values", "integers", "special")]
    # Embeddings, single elements, columns, and an axis between others.
    for shape, picks, axis in (
        *(((50, width), (4, 9), 0) for width in (1, 3, 16, 67)),
        *(((300,), (259,), 0), ((16, 10), (33,), 1), ((3, 20, 17), (8,), 1), ((4, 6, 32), (), 1)),
    ):
        yield from cover({"shape": shape, "picks": picks, "axis": axis}, apart=departures)
    for shape, picks, axis in (((300, 128), (8, 64), 0), ((64, 512), (700,), 1)):
        yield from cover({"shape": shape, "picks": picks, "axis": axis}, apart=orders)
    # The largest index passes the ends of the 8-bit and the 16-bit integers.
    for rows, kinds in (
        (300, ("int64", "int8", "uint8")),
        (33_000, ("int64", "int16", "uint16")),
        (70_001, ("int64", "uint16", "int32", "uint32", "uint64")),
    ):
        yield from cover({"shape": (rows, 1), "picks": (37,)}, each("indices", *kinds))
