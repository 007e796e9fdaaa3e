"""Fixed cases for matrix products, and for work along one axis."""

from collections.abc import Iterator

from nativenn.check._cases._covering import IN_FLOAT64, IN_PLACE, Option, cover, each, together
from nativenn.check._cases._operation import Params, given

EPILOGUES = together(each("bias", None, True), each("activation", None, "relu"))

_PRODUCTS = [
    given(m=m, k=k, n=n, stack=stack)
    for stack, sizes in (
        (None, [(1, 64, 64), (1, 513, 1000), (1, 35, 10), (1, 256, 1)]),  # rows times matrices
        (None, [(64, 64, 1), (259, 131, 1), (32, 1, 48), (24, 3, 40)]),  # columns, and few terms
        (None, [(n, n, n) for n in (2, 3, 4, 8, 16, 32, 128)]),
        (None, [(48, 64, 96), (4, 128, 256), (64, 128, 10), (17, 33, 65), (32, 1024, 16)]),
        (None, [(2, 600, 3), (520, 16, 8), (256, 288, 256)]),
        (None, [(1, 2304, 256), (4, 2048, 64), (7, 1027, 128)]),  # long sums for few rows
        (None, [(100, 260, 48), (20, 256, 33)]),  # a transposed factor whose rows are short
        (1, [(8, 16, 24)]),
        (8, [(16, 64, 16), (1, 32, 24), (24, 32, 1)]),  # attention
        (67, [(4, 4, 4), (3, 3, 1)]),
    )
    for m, k, n in sizes
]
_DEPARTURES = [*IN_FLOAT64, *each("values", "special", "last NaN")]
_TRANSPOSES = together(each("trans_a", None, True), each("trans_b", None, True))
_FACTORS = together(each("alpha", None, -0.7), each("beta", None, 1.0, 0.3))

_ROWS = (
    *(
        (1000,),
        (64, 1),
        (64, 2),
        (32, 10),
        (259, 10),
        (1031, 4),
        (2, 32, 32, 3),
        (8, 16),
        (5, 100),
        (16, 128),
    ),
    *((64, 256), (1, 1000), (6, 1000), (2, 4096), (1, 50_257)),
    *((4, 8, 32), (2, 4, 16, 16), (1, 2, 64, 64), (2, 2, 4, 512)),
)
_MAPS = (
    *((3, c, *plane) for c in (2, 3, 32) for plane in ((1, 1), (7, 7), (32, 32))),
    *((1, 21, 16, 16), (1, 64, 1, 1), (1, 16, 8, 8), (2, 16, 35), (2, 16, 4, 4, 4)),
)


def products() -> Iterator[Params]:
    for sizes in _PRODUCTS:
        yield from cover(sizes, apart=[*_DEPARTURES, *each("layout", "same inputs")])
    # Kernels for vectors and for small matrices skip the blocking that keeps a sum from drifting.
    for m, n in ((1, 1), (1, 2), (2, 1), (2, 2), (5, 17)):
        for k in (4093, 4096, 8192, 2**16):
            yield {"m": m, "k": k, "n": n, "values": "constant"}


def scaled_products() -> Iterator[Params]:
    for sizes in _PRODUCTS:
        ones = [{"alpha": -1.0, "beta": -1.0}, {"alpha": 0.0, "beta": 0.5}, {"alpha": 0.0}]
        yield from cover(sizes, _TRANSPOSES, _FACTORS, apart=[*ones, *_DEPARTURES])
    for n in (4, 32):  # a matrix times its own transpose
        yield from cover({"m": n, "k": n, "n": n, "layout": "same inputs"}, _TRANSPOSES, _FACTORS)


def dense_layers() -> Iterator[Params]:
    for sizes in _PRODUCTS:
        yield from cover(sizes, EPILOGUES, apart=together(EPILOGUES[2:], _DEPARTURES))


def axes(values: Option = ()) -> Iterator[Params]:
    """Yield rows of classes, attention's scores and feature maps, along each of their axes."""
    departures = [*IN_FLOAT64, *IN_PLACE, *each("values", "special", "last NaN"), *values]
    for usual, shapes in ((-1, _ROWS), (1, _MAPS)):
        for shape in shapes:
            yield from cover({"shape": shape, "axis": usual}, apart=departures)
            yield from cover({"shape": shape}, each("axis", *range(len(shape))))
