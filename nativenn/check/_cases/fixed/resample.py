"""Fixed cases for interpolation, and for padding and cropping."""

from collections.abc import Iterator

from nativenn.check._cases._covering import IN_FLOAT64, Option, cover, each, together
from nativenn.check._cases._operation import Params
from nativenn.traits.resample import MODES

_METHODS = together(each("mode", *MODES), each("align_corners", False, True))
# Whole factors up and down, of the lengths or of their gaps, one axis only, no change, and to
# and from a single element.
_RESIZES = (
    *(((192,), (m,)) for m in (384, 768, 96, 64, 192, 160)),
    *(((5, 5), (m, m)) for m in (9, 17, 33, 40)),
    *(((8, 8), new) for new in ((24, 24), (8, 8), (1, 1), (8, 16), (16, 8), (16, 32), (12, 12))),
    *(((8, 8), (15, 15)), ((7, 5), (14, 10)), ((7, 9), (3, 4)), ((9, 9), (3, 3))),
    *(((2, 1000), (2, 777)), ((2, 1920), (1, 1283)), ((1, 333), (2, 2000))),
    *(((1, 1), (8, 8)), ((1, 8), (2, 16)), ((4, 4, 4), (6, 8, 8))),
)
# These are tried on colour images, and generously.
_USUAL = (
    *(((16, 16), (m, m)) for m in (32, 64, 8, 4)),
    *(((4, 4, 4), new) for new in ((8, 8, 8), (4, 8, 8), (2, 2, 2))),
)


def resizes(*options: Option) -> Iterator[Params]:
    departures = [*IN_FLOAT64, *each("values", "special"), *together(*options)[1:]]
    for pairs, planes in ((_RESIZES, (2, 8)), (_USUAL, (1, 3)), (_USUAL, (3, 16))):
        for old, new in pairs:
            yield from cover({"shape": (*planes, *old), "size": new}, _METHODS, apart=departures)
    for old, new in (((64, 64), (128, 128)), ((128, 128), (64, 64)), ((300,), (70_001,))):
        yield from cover({"shape": (1, 3, *old), "size": new}, _METHODS[:6])


def blocks() -> Iterator[Params]:
    """Yield padding and cropping by a border, by whole rows, which are one run, and by nothing."""
    offsets = together(
        each("dst_offset", None, (1, 1), (2, 0), (0, 2)), each("src_offset", None, (1, 1), (2, 0))
    )
    leads = each("lead", (), (1, 3), (2, 8))
    for other in ((16, 16), (18, 18), (20, 16), (16, 20), (22, 22)):
        for dst, src in ((other, (16, 16)), ((16, 16), other)):
            yield from cover({"dst": dst, "src": src}, offsets, leads, apart=IN_FLOAT64)
