"""Fixed cases of the operations with fewer bits. Their options serve the seeded cases too."""

from collections.abc import Iterator, Sequence

from nativenn.check._cases._covering import meet
from nativenn.check._cases._operation import Params

TABLES: tuple[Params, ...] = (
    *({"format": name} for name in ("bfloat16", "float16", "int8", "int4")),
    {"format": "int8", "by_filter": True},
)
WEIGHTS: tuple[Params, ...] = (*TABLES, {"format": "int8", "by_row": True})
TYPES: tuple[Params, ...] = (
    {"types": ("float", "int8", "float")},
    {"types": ("float", "uint8", "int8"), "signed": True},
    {"types": ("uint8", "int8", "int32")},
    {"types": ("uint8", "int8", "uint8")},
    {"types": ("int8", "uint8", "float")},
    {"types": ("int8", "int8", "int32")},
    {"types": ("uint8", "int8", "int32"), "calibrated": True},
)
CONVERSIONS: tuple[Params, ...] = (
    {"types": ("float", None, "uint8")},
    {"types": ("float", None, "int8")},
    {"types": ("uint8", None, "float")},
    {"types": ("int8", "float", "float")},
    {"types": ("uint8", "uint8", "uint8")},
    {"types": ("int8", "uint8", "int8")},
)
ENDINGS: tuple[Params, ...] = (
    {},
    {"bias": True},
    {"residual": True},
    {"bias": True, "clip": (0.0, float("inf"))},
    {"bias": True, "residual": True, "clip": (-0.7, 6.0)},
)
# Constant inputs meet weights at the ends of their range, where a product of bytes may saturate.
_HARD: tuple[Params, ...] = (
    {"ties": True},
    {"values": "constant"},
    {"values": "last NaN", "clip": (0.0, 6.0)},
    {"residual": True, "layout": "in place"},
    {"dtype": "float64"},
)


def products(kinds: Sequence[Params]) -> Iterator[Params]:
    """Yield one row and many, with whole and ragged blocks, for each kind of weight."""
    for m, k, n in ((1, 128, 64), (1, 77, 83), (2, 64, 144), (8, 100, 17), (32, 384, 384)):
        yield from meet({"m": m, "k": k, "n": n}, kinds, ENDINGS)
    yield from ({"m": 7, "k": 70, "n": 18} | kind | hard for kind in kinds for hard in _HARD)


def convolutions(kinds: Sequence[Params], *others: Params) -> Iterator[Params]:
    """Yield the windows of common networks for each kind of weight."""
    for channels, filters, window in (
        (64, 64, {"kernel": 1}),
        (32, 48, {"kernel": 1, "stride": 2}),
        (64, 64, {"kernel": 3, "padding": 1}),
        (3, 16, {"kernel": 7, "stride": 2, "padding": 3}),
    ):
        shape = {"batch": 2, "channels": channels, "filters": filters, "size": (7, 8)}
        yield from meet(shape | window, kinds, ENDINGS, ({}, *others))
    small = {"batch": 2, "channels": 5, "filters": 3, "size": (3, 3), "kernel": 2, "padding": 1}
    yield from (small | kind | hard for kind in kinds for hard in _HARD)


def tables() -> Iterator[Params]:
    """Yield whole and ragged rows in each format."""
    for shape, dtype in (((48, 64), "float32"), ((19, 45), "float32"), ((19, 45), "float64")):
        yield from ({"shape": shape, "picks": (2, 5), "dtype": dtype} | kind for kind in TABLES)


def ranges() -> Iterator[Params]:
    """Yield values that leave out 0, or have an end in the last place."""
    for values in ("negative", "constant", "last largest", "last NaN", "many NaNs"):
        yield from ({"shape": shape, "values": values} for shape in ((67,), (64, 384)))
    yield {"shape": (67,), "dtype": "float64"}


def conversions() -> Iterator[Params]:
    """Yield ties, and values that no byte holds, for each pair of types."""
    for hard in (
        {"ties": True},
        {"values": "special"},
        {"layout": "in place"},
        {"dtype": "float64"},
    ):
        yield from ({"shape": (3, 67)} | kind | hard for kind in CONVERSIONS)
