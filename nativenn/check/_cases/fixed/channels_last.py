"""Fixed cases for convolution with the channels last.

The shapes are many, so each meets every setting of every option, and not every pair of them.
"""

import math
from collections.abc import Iterator
from typing import Any

from nativenn._arguments import Shape
from nativenn.check._cases._covering import IN_FLOAT64, Option, cover, each, meet, together
from nativenn.check._cases._operation import Params, given
from nativenn.check._cases.fixed._windows import fitting
from nativenn.check._cases.fixed.conv import widths_of

RELU: Params = {"clip": (0.0, math.inf)}
CLIPS: Option = [{}, RELU, *each("clip", (0.0, 6.0), (-1.5, 2.0))]
RESIDUALS = each("residual", None, True)
EPILOGUE = each("bias", None, True), CLIPS, RESIDUALS
OPTIONS: dict[str, tuple[Option, ...]] = {
    "forward": (each("packed", None, True), *EPILOGUE),
    "backward_input": (RESIDUALS,),
    "backward_filter": (),
}
"""The options of each pass."""


def _windows(*windows: tuple[Any, Any], dilation: int | None = None) -> Option:
    return [given(kernel=kernel, stride=stride, dilation=dilation) for kernel, stride in windows]


def _real(
    batch: int, size: Shape, widths: Params, kernel: int, stride: int | None = None
) -> Params:
    return widths | given(batch=batch, size=size, kernel=kernel, stride=stride, padding=kernel // 2)


_DENSE = [widths_of(*w) for w in ((16, 16), (32, 64), (5, 19), (24, 40), (19, 115), (8, 1))]
_STEMS = [widths_of(1, 8), widths_of(3, 32)]
_DEPTHWISE = [widths_of(1, 1, groups) for groups in (32, 83, 5)]
_GROUPED = [widths_of(*w) for w in ((16, 16, 2), (4, 4, 8), (8, 24, 3), (1, 2, 16))]
_SHAPES = [
    *together(_DENSE, _windows((1, None), (1, 2), (3, None), (3, 2))),
    *together(_STEMS, _windows((3, None), (3, 2), (5, None), (7, 2), (4, 4))),
    *together(_DEPTHWISE, _windows((3, None), (3, 2), (5, None), (5, 2))),
    *together(_GROUPED, _windows((1, None), (3, None), (3, 2))),
    *together(
        [widths_of(17, 32), _DEPTHWISE[0]],
        [
            *_windows((2, 2), (4, 2), (2, 3), (3, (1, 2)), ((1, 7), None), ((3, 1), None)),
            *_windows((3, None), (3, 2), (2, 3), dilation=2),
        ],
    ),
]
# The layers of real networks, which pass thresholds of size.
_REAL = [
    _real(1, (64, 64), widths_of(3, 64), 7, 2),
    _real(32, (8, 8), widths_of(16, 16), 3),
    _real(2, (14, 14), widths_of(64, 128), 3, 2),
    _real(1, (4, 4), widths_of(288, 80), 3),
    _real(2, (14, 14), widths_of(256, 64), 1),
    _real(1, (7, 7), widths_of(576, 160), 1),
    _real(2, (14, 14), widths_of(96, 576), 1, 2),
    _real(8, (1, 1), widths_of(64, 256), 1),
    _real(1, (56, 56), widths_of(1, 1, 32), 3),
    _real(2, (14, 14), widths_of(1, 1, 192), 5, 2),
]
_WINOGRAD_WIDTHS = ((16, 16), (32, 64), (19, 21), (64, 32), (17, 83), (40, 48), (3, 8))
_LINES = (1, 3), (5, 1), (1, 5), (3, 1)
_WINOGRAD_SHAPES = together([widths_of(*w) for w in _WINOGRAD_WIDTHS], each("kernel", 3, 5))
_WINOGRAD_SHAPES += together([widths_of(33, 47), widths_of(64, 32)], each("kernel", *_LINES))
_WINOGRAD_REAL = [
    _real(1, (56, 56), widths_of(32, 64), 3),
    _real(1, (28, 28), widths_of(64, 64), 3),
    _real(1, (14, 14), widths_of(128, 128), 3),
    _real(1, (7, 7), widths_of(272, 144), 3),
    _real(1, (8, 11), widths_of(72, 56), 3),
    _real(2, (4, 4), widths_of(528, 32), 3),
    _real(1, (4, 4), widths_of(128, 272), 3),
    _real(16, (8, 8), widths_of(64, 64), 3),
    _real(16, (14, 14), widths_of(32, 32), 5),
    _real(1, (7, 7), widths_of(128, 64), 5),
    widths_of(80, 96) | {"batch": 1, "size": (1, 400), "kernel": (1, 3), "padding": (0, 1)},
    widths_of(272, 64) | {"batch": 1, "size": (200, 1), "kernel": (5, 1)},
]
_BATCHES = each("batch", 1, 3)
_UNEVEN = ((0, 1), (2, 0))


def layers(*options: Option) -> Iterator[Params]:
    """Cross each layer with padding, size and batch, and with a pass's own ``options``."""
    paddings = each("padding", None, "half", "same", _UNEVEN)
    sizes = each("size", (8, 8), (7, 9), (14, 15), (7, 34))
    return _crossed(_SHAPES, _REAL, paddings, sizes, options)


def winograd_layers(*options: Option) -> Iterator[Params]:
    """As `layers`, with whole and ragged tiles, and padding that is wider than the filters."""
    paddings = each("padding", None, "half", "same", _UNEVEN, (4, 2), ((6, 0), (1, 7)))
    sizes = each("size", (8, 8), (7, 7), (5, 34), (13, 10), (16, 16), (22, 5))
    yield from _crossed(_WINOGRAD_SHAPES, _WINOGRAD_REAL, paddings, sizes, options)
    # Where a NaN must stay in its own sample, and in its own part of a row or of a column.
    special = widths_of(16, 16) | {"batch": 5, "padding": "same", "values": "special"}
    yield from cover(special, each("kernel", 3, 5), each("size", (4, 4), (3, 21), (21, 3), (6, 6)))
    yield from cover(special | widths_of(48, 48) | {"size": (8, 12)}, each("kernel", *_LINES))
    yield from _with_outliers(options)


def _with_outliers(options: tuple[Option, ...]) -> Iterator[Params]:
    """Values that must not reach a result outside their windows. Zeros must give exactly 0."""
    plain = widths_of(48, 48) | {"batch": 2, "values": "normal", "dtype": "float32"}
    shapes: Option = [
        {"kernel": 3, "size": (11, 14), "padding": 1},
        {"kernel": 5, "size": (12, 11), "padding": 2},
        {"kernel": (1, 3), "size": (1, 102), "padding": (0, 1)},
        {"kernel": (5, 1), "size": (75, 1), "padding": ((4, 0), (0, 0))},
    ]
    outliers = each("outlier", "nan", "-inf", "1e37", "1e9", "-9999", "0")
    for shape in together(shapes, each("extent", "element", "pixel", "region")):
        yield from meet(plain | shape, outliers, *options)


def _crossed(
    shapes: Option, real: Option, paddings: Option, sizes: Option, options: tuple[Option, ...]
) -> Iterator[Params]:
    kinds = [{}, *each("values", "integers", "special"), *IN_FLOAT64]
    rows = [row for s in shapes for row in meet(s, paddings, sizes, _BATCHES, kinds, *options)]
    rows += [row for s in real for row in meet(s, *(option[:2] for option in options))]
    for i, params in enumerate(rows):
        if params.get("padding") == "half":
            kernel = params["kernel"]
            params["padding"] = max(kernel if isinstance(kernel, tuple) else (kernel,)) // 2
        if params.get("residual") and i % 3 == 0:
            params["layout"] = "in place"
        yield from fitting([params])


def filter_shapes() -> Iterator[Params]:
    shapes = [(16, 16, 1, 1), (64, 32, 3, 3), (19, 5, 3, 3), (32, 1, 3, 3), (35, 1, 5, 5)]
    shapes += [(64, 3, 7, 7), (1, 8, 1, 1), (130, 257, 1, 1)]
    return cover({}, each("shape", *shapes), [{}, *IN_FLOAT64, *each("values", "special")])


def matrices() -> Iterator[Params]:
    """Cross whole and ragged tiles of a packed product with its epilogue."""
    sizes = [(1, 64, 64), (6, 32, 16), (7, 67, 19), (32, 384, 96), (67, 530, 115), (200, 24, 40)]
    sizes += [(1, 530, 243), (2, 67, 243)]  # One or two rows have wider tiles.
    shapes: Option = [{"m": m, "k": k, "n": n} for m, k, n in sizes]
    kinds = [{}, *each("values", "integers", "special"), *IN_FLOAT64]
    return cover({}, shapes, kinds, *EPILOGUE)
