"""Fixed cases for the storage methods."""

from collections.abc import Iterator

from nativenn._arguments import Shape
from nativenn.check._cases._covering import IN_FLOAT64, Option, cover, each, together
from nativenn.check._cases._operation import Params

_SHAPES = each("shape", (64,), (128, 128), (2, 3, 8, 8), (2, 3, 111, 113), (2, 3, 128, 128))


def sizes(first: Option = ({},), *others: Option) -> Iterator[Params]:
    for shape in _SHAPES:
        yield from cover(shape, first, *others, apart=together(first, IN_FLOAT64))


def resizes() -> Iterator[Params]:
    """Yield shrinking, growing and reshaping, by whole rows and not."""
    for rows, columns in ((8, 16), (256, 256)):
        shapes: list[Shape] = [(rows * k // 2, columns) for k in (1, 2, 3, 4, 8)]
        shapes += [(columns, rows), (rows, columns + 1), (rows, columns - 1), (rows * columns,)]
        shapes += [(rows // 2, 2 * columns), (rows // 2, 3 * columns)]
        sources = each("source", None, "int64")
        yield from cover({"shape": (rows, columns)}, each("to", *shapes), sources, apart=IN_FLOAT64)
