"""Fixed cases for softmax and cross-entropy."""

from collections.abc import Iterator

from nativenn.check._cases._covering import IN_FLOAT64, cover, each, together
from nativenn.check._cases._operation import Params
from nativenn.check._cases.fixed.linalg import axes

_LOGITS = each("values", "masked", "offset", "spread", "last largest", "masked runs")
# The counts of classes, and of samples, pass the ends of the 8-bit and the 16-bit integers.
_SHAPES = (
    *((n, c) for c in (1, 2, 10, 16, 100, 200, 300, 1000, 1024) for n in (1, 64)),
    *((5, 10), (7, 1000)),
    *((1031, 10), (3, 4096), (2, 33_000), (1, 39_000), (4, 50_257), (3, 70_001), (70_001, 2)),
    *((3, c, *plane) for c in (2, 21) for plane in ((1, 1), (9, 7), (32, 32))),
    *((1, 16, 8, 8), (2, 300, 8), (2, 300, 8, 8), (1, 33_000, 2, 2), (2, 4, 8, 8, 8)),
)


def lines() -> Iterator[Params]:
    return axes(_LOGITS)


def classes() -> Iterator[Params]:
    grads = each("grad", None, True)
    departures = [*IN_FLOAT64, *_LOGITS, *each("values", "last NaN")]
    departures += each("labels", "int32", "uint16", "uint8")
    for shape in _SHAPES:
        yield from cover({"shape": shape}, grads, apart=together(grads, departures))
