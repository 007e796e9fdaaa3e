"""Fixed cases for convolution and for its windows as columns."""

import itertools
from collections.abc import Iterator
from typing import Any

from nativenn._arguments import Shape
from nativenn.check._cases._covering import IN_FLOAT64, Option, cover, each, together
from nativenn.check._cases._operation import Params, given
from nativenn.check._cases.fixed._windows import (
    fitting,
    flattened,
    generous_sizes,
    paddings,
    sizes,
    uneven,
)


def widths_of(channels: int, filters: int, groups: int | None = None) -> Params:
    """Name the channels and filters of one group."""
    return given(channels=channels, filters=filters, groups=groups)


_GREY, _STEM, _WIDENING, _EVEN = (
    widths_of(1, 32),
    widths_of(3, 32),
    widths_of(16, 32),
    widths_of(32, 32),
)
_GROUPED, _DEPTHWISE, _MULTIPLIED = widths_of(16, 16, 2), widths_of(1, 1, 32), widths_of(1, 2, 16)
_USUAL = [_STEM, _EVEN, _DEPTHWISE]
_OTHERS = [_WIDENING, _GROUPED, _MULTIPLIED]
_RARER = [_GREY, widths_of(64, 64), widths_of(5, 19), widths_of(8, 1), widths_of(4, 4, 32)]
_RARER += [widths_of(4, 2, 4), widths_of(1, 1, 35)]

# Each row has some widths, the kernels and strides to try them with, and whether generously too.
_LAYERS: dict[int, list[tuple[Option, list[tuple[Any, Any]], bool]]] = {
    2: [
        ([*_USUAL, *_OTHERS], [(1, None), (1, 2), (3, None), (3, 2)], True),
        (_RARER, [(1, None), (3, None), (3, 2)], False),
        (_USUAL, [(2, 2), (4, 2), (5, None), (5, 2), (7, None), (7, 2)], True),
        (_OTHERS[:2], [(2, 2), (4, 2), (5, None)], False),
        (_USUAL[1:], [(2, None), (1, (2, 1)), (3, (1, 2)), (3, (2, 1))], False),
        (_USUAL[1:], [((1, 3), None), ((3, 1), None), ((1, 3), (1, 2))], False),
        ([_EVEN], [((1, 7), None), ((7, 1), None)], False),
    ],
    3: [
        ([*_USUAL, _GROUPED], [(1, None), (3, None), (3, 2)], True),
        ([_GREY], [(3, None), (3, 2)], False),
        (_USUAL[1:], [(1, 2), (2, 2), (3, (1, 2, 2)), ((1, 3, 3), None), ((3, 1, 1), None)], False),
        ([_WIDENING], [((1, 3, 3), (1, 2, 2)), ((1, 3, 3), (2, 1, 1)), (1, (2, 1, 1))], False),
    ],
}
# The layers of real networks, which pass thresholds of size: (batch, size, widths, kernel).
_REAL: dict[int, list[tuple[int, Shape, Params, int]]] = {
    2: [
        (1, (64, 64), widths_of(3, 64), 7),
        (1, (32, 32), widths_of(32, 32), 3),
        (32, (8, 8), widths_of(16, 16), 3),
        (8, (13, 13), widths_of(6, 8), 3),
        (2, (7, 7), widths_of(128, 128), 3),
        (6, (4, 5), widths_of(48, 19), 3),
        (2, (14, 14), widths_of(256, 64), 1),
        (8, (1, 1), widths_of(64, 256), 1),
        (2, (56, 56), widths_of(1, 1, 32), 3),
        (4, (14, 14), widths_of(1, 1, 192), 5),
    ],
    3: [(2, (8, 16, 16), widths_of(16, 16), 3), (2, (4, 4, 4), widths_of(64, 64), 1)],
}
_BATCHES = each("batch", 1, 3)


def layers(axes: int, *options: Option) -> Iterator[Params]:
    """Cross each layer with padding, size and batch, and with a pass's own ``options``."""
    return fitting(_layers(axes, options))


def _layers(axes: int, options: tuple[Option, ...]) -> Iterator[Params]:
    for widths, windows, generously in _LAYERS[axes]:
        for shape in together(widths, [given(kernel=k, stride=s) for k, s in windows]):
            yield from _with_geometry(shape, axes, *options)
            if generously:
                padded, lengths = paddings(shape["kernel"], axes)[:3], generous_sizes(axes)[:2]
                dilated = [{"dilation": 2} | padded[1]]
                yield from cover(shape | {"batch": 3}, padded, lengths, *options, apart=dilated)
    for patch in (4, 8, 16) if axes == 2 else (4,):
        shape = _STEM | {"kernel": patch, "stride": patch}
        yield from cover(shape, generous_sizes(axes), _BATCHES, *options, apart=each("padding", 1))
    for batch, size, layer, kernel in _REAL[axes]:
        shape = {"batch": batch, "size": size, "kernel": kernel, "padding": kernel // 2} | layer
        departures: list[Params] = [
            {"dilation": 2},
            {"padding": 0},
            {"padding": "same", "stride": 2},
        ]
        if "groups" not in layer:
            departures.append({"groups": 2})
        yield from cover(shape, each("stride", None, 2), *options, apart=departures)
    for layer, rate in itertools.product((_EVEN, _DEPTHWISE), (4, 18) if axes == 2 else ()):
        shape = layer | {"batch": 2, "kernel": 3, "dilation": rate, "padding": rate}
        yield from cover(shape, each("size", (16, 33), (33, 16)), *options)
    # A kernel as large as the image makes a dense layer, and an image of one row a line.
    whole: Params = {"size": (4,) * axes, "kernel": 4}
    line = {"size": (*[1] * (axes - 1), 128), "kernel": (*[1] * (axes - 1), 3)}
    for layer in (_EVEN, _GROUPED, _DEPTHWISE):
        yield from cover(layer | whole, each("batch", 1, 9), *options, apart=each("padding", 1))
        causal = each("padding", None, "same", (*[0] * (axes - 1), (2, 0)))
        steps = [{}, *({name: (*[1] * (axes - 1), 2)} for name in ("stride", "dilation"))]
        yield from cover(layer | line, causal, steps, _BATCHES, *options)
    short = {"batch": 700, "size": (*[1] * (axes - 1), 8), "kernel": line["kernel"]}
    yield from cover(widths_of(16, 12) | short, *options)


def _with_geometry(shape: Params, axes: int, *options: Option) -> Iterator[Params]:
    kernel = shape["kernel"]
    padded, lengths = paddings(kernel, axes), sizes(axes, kernel)
    departures = [*uneven(axes), *IN_FLOAT64, *each("values", "special")]
    if kernel != 1:
        departures += together([{"dilation": 2} | lengths[0]], [{"padding": 0}, *padded[1:3]])
        departures += [{"dilation": (*[1] * (axes - 1), 2), "padding": "same"}]
    if kernel == 3:
        departures += each("padding", 2, ((2, 0),) * axes)  # full, and causal
        departures += together(padded[1:2], flattened(axes)[::2])
    return cover(shape, padded, lengths, _BATCHES, *options, apart=departures)


def images() -> Iterator[Params]:
    windows = together(each("kernel", 1, 2, 3, 5, (1, 3)), each("stride", None, 2))
    windows += together(each("kernel", 1, 3), each("stride", (2, 1), (1, 2)))
    for shape in [*windows, *({"kernel": k, "stride": k} for k in (3, 4, 16))]:
        yield from fitting(_with_geometry(shape, 2, each("channels", 1, 3, 16)))
        padded, dilated = paddings(shape["kernel"], 2)[:3], each("dilation", 2)
        generous = shape | {"batch": 2, "channels": 8}
        yield from fitting(cover(generous, padded, generous_sizes(2)[:2], apart=dilated))
