"""Fixed cases for the recurrent layers."""

from collections.abc import Iterator

from nativenn.check._cases._covering import IN_FLOAT64, Option, cover, each
from nativenn.check._cases._operation import Params

_SHAPES = (
    *((1, 1, 64), (3, 3, 16), (2, 5, 37)),  # too few rows to be worth packing the weight
    *((3, 6, 16), (3, 12, 64), (14, 1, 32), (3, 7, 21)),  # whole register tiles, and ragged ones
    (4, 29, 70),  # samples for several threads
)
# So many hidden units for so few samples that threads share each step.
_WIDE = ((3, 1, 400), (5, 3, 419))


def sequences(*others: Option) -> Iterator[Params]:
    options = each("lengths", None, "int64"), each("reverse", None, True), *others
    for shape in _SHAPES:
        departures = [*IN_FLOAT64, *each("values", "last NaN", "spread")]
        yield from cover({"shape": shape}, *options, apart=departures)
    for shape in _WIDE:
        yield from cover({"shape": shape}, *options, apart=IN_FLOAT64)
    # The longest length is beyond the 8-bit integers.
    yield {"shape": (260, 3, 4), "lengths": "int64", "reverse": True}
