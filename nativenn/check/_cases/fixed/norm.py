"""Fixed cases for batch normalisation."""

from collections.abc import Iterator

from nativenn.check._cases._covering import (
    IN_FLOAT64,
    IN_PLACE,
    Option,
    cover,
    each,
    meet,
    together,
)
from nativenn.check._cases._operation import Params

_SHAPES = (
    *((1, 16), (2, 8), (32, 16), (64, 10), (259, 64), (16, 512)),  # features
    *((8, 64, 1, 1), (1, 16, 1, 1), (4, 16, 1), (4, 128, 2, 2)),  # single pixels, and nearly
    *((1, 3, 32, 32), (1, 16, 8, 8), (4, 16, 8, 8), (4, 64, 7, 7), (8, 1, 16, 16), (4, 8, 100)),
    *((2, 16, 4, 8, 8), (32, 8, 14, 14), (2, 16, 64, 64), (3, 32, 32, 32), (3, 32, 33, 35)),
)


def batches(first: Option = ({},), *others: Option) -> Iterator[Params]:
    departures = [*IN_FLOAT64, *IN_PLACE, *each("values", "offset", "last NaN")]
    for shape in _SHAPES:
        yield from cover({"shape": shape}, first, *others, apart=together(first, departures))


_SHAPES_NHWC = (
    *((1, 16), (2, 8), (259, 64), (16, 530), (8, 1, 1, 64), (1, 32, 32, 3), (8, 16, 16, 1)),
    *((4, 8, 8, 16), (4, 7, 7, 96), (3, 9, 11, 35), (2, 4, 8, 8, 24), (3, 33, 35, 32)),
)


def batches_nhwc(*options: Option) -> Iterator[Params]:
    departures = [{}, {}, *IN_FLOAT64, *IN_PLACE, *each("values", "offset", "many NaNs")]
    for shape in _SHAPES_NHWC:
        yield from meet({"shape": shape}, departures, *options)
