"""Fixed cases for attention."""

from collections.abc import Iterator
from itertools import combinations

from nativenn.check._cases._covering import IN_FLOAT64, cover, each, together
from nativenn.check._cases._operation import Params

MASKS = ("bias", "rising", "holes", "padding", "left padding", "-1e9", "lowest")

_AXES = each("mask_axes", *("".join(c) for n in range(5) for c in combinations("NHLS", n)))
_CAUSAL = each("causal", None, True)
_LAYOUTS = each("interleaved", None, True)
_GROUPS = each("group", None, 2)
_DROPOUT: list[Params] = [{}, {"dropout": 0.25, "seed": 2**63 + 5}]
_WIDTHS = each("value_width", None, 19)
_USUAL_MASKS: list[Params] = [{}, {"mask": "holes"}, {"mask": "padding", "mask_axes": "NS"}]

OPTIONS = (
    _CAUSAL,
    _LAYOUTS,
    each("group", None, None, 2, 3),
    each("mask", None, None, None, *MASKS),
    [*_AXES, *[{}] * 8],
    [*_DROPOUT, {}, {}, {"dropout": 0.9}],
    each("scale", None, None, None, 1.0, -0.3),
)
"""The options that the seeded cases are dealt."""

# Whole vectors and register tiles, ragged ones, one query as in decoding, and many heads.
_ONE_BLOCK = (
    *((2, 2, 12, 16, 16), (1, 2, 24, 64, 64), (2, 1, 7, 19, 5), (1, 1, 67, 67, 33)),
    *((2, 2, 1, 70, 32), (2, 1, 21, 9, 8), (7, 5, 17, 17, 24)),
)
# Several blocks of queries, of keys and of both, with one head that threads have to share.
_BLOCKS = ((1, 1, 5, 600, 4), (1, 1, 300, 20, 4), (1, 1, 133, 290, 3), (1, 1, 270, 270, 8))
_UNUSUAL = [*IN_FLOAT64, *each("values", "special", "last NaN")]


def blocks() -> Iterator[Params]:
    options = _USUAL_MASKS, _CAUSAL, _LAYOUTS, _GROUPS, _DROPOUT, _WIDTHS
    departures = [*IN_FLOAT64, *each("values", "last NaN")]
    for shape in (*_ONE_BLOCK, *_BLOCKS):
        yield from cover({"shape": shape}, *options, apart=departures)
    for shape in ((2, 2, 7, 19, 5), (1, 1, 7, 530, 4)):
        edges = [*each("scale", 0.0, -0.5, 30.0), {"dropout": 1.0}, {"value_width": 0}]
        yield from cover({"shape": shape}, each("mask", None, *MASKS), _CAUSAL, apart=edges)
        yield from cover({"shape": shape, "mask": "left padding"} | IN_FLOAT64[0], _DROPOUT)
    yield from together([{"shape": (2, 2, 7, 19, 5), "group": 2, "mask": "holes"}], _AXES)
    # NaN and infinities, which must not reach a query that they are hidden from.
    hiding: list[Params] = [{"causal": True}, *each("mask", "holes", "padding", "left padding")]
    for shape in ((2, 2, 12, 16, 16), (1, 2, 21, 9, 3), (1, 1, 110, 270, 3)):
        special = each("values", "special", "last NaN")
        yield from cover({"shape": shape}, hiding, special, _GROUPS, _LAYOUTS)
    for axes in ("L", "S", "LS"):
        yield {"shape": (1, 1, 133, 290, 3), "mask": "left padding", "mask_axes": axes}
    yield {"shape": (4, 2, 3, 300, 3), "mask": "padding"}  # each query ends at a key of its own
    yield {"shape": (1, 1, 133, 290, 3), "mask": "holes", "mask_axes": "L"}
    yield {"shape": (1, 1, 400, 260, 2), "causal": True}  # a whole block of queries sees no key
    # One query of heads that share their keys, which are enough for threads to take parts of them.
    for shape in ((1, 1, 1, 700, 24), (1, 3, 1, 290, 16)):
        masks = [*_USUAL_MASKS, {"mask": "left padding"}, {"mask": "rising"}]
        yield from cover({"shape": shape, "group": 3}, masks, _LAYOUTS, _DROPOUT, apart=_UNUSUAL)
    yield {"shape": (1, 1, 13, 21, 130), "value_width": 70}
    yield from together([{"shape": (1, 1, 330, 330, 48)}], _CAUSAL)


def ragged() -> Iterator[Params]:
    groups = each("group", None, 3)
    # A token after many, a batch of such, prompts, and lengths that end within and at a block.
    for shape, lengths in (
        *(((1, 3, 1, 640, 16), (n,)) for n in (1, 33, 257, 513)),
        *(((1, 1, 1, 900, 64), (700,)), ((3, 1, 1, 300, 24), (290, 0, 17))),
        *(((4, 2, 7, 19, 5), (0, 3, 7, 19)), ((2, 1, 5, 600, 4), (256, 530))),
        ((1, 1, 133, 290, 3), (270,)),
    ):
        case = {"shape": shape, "lengths": lengths}
        yield from cover(case, _USUAL_MASKS, _CAUSAL, _LAYOUTS, groups, _WIDTHS, apart=_UNUSUAL)
