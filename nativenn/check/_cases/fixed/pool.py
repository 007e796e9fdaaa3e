"""Fixed cases for pooling."""

import itertools
from collections.abc import Iterator
from typing import Any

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

# The first three of each are tried generously too.
_WINDOWS: dict[int, list[tuple[Any, Any]]] = {
    2: [
        *((2, None), (3, 2), (3, 1), (2, 1), (3, None), (4, None), (5, 1), (1, 2)),
        *(((1, 2), None), (2, (2, 1))),
    ],
    3: [(2, None), (3, 2), ((1, 2, 2), None), (3, 1), (2, 1), ((1, 3, 3), (1, 2, 2))],
}
_PLANES = [{"batch": 1, "channels": 1}, {"batch": 2, "channels": 3}, {"batch": 1, "channels": 32}]
_GENEROUS = {"batch": 3, "channels": 16}
_CEILINGS = each("ceil_mode", None, True)
_COUNTS = each("count_include_pad", None, False)


def maxima(axes: int, *options: Option) -> Iterator[Params]:
    """Ties, NaN and values below zero each have their own rule, also beside padding."""
    values = each("values", "integers", "special", "masked", "negative")
    return fitting(_pools(axes, [{}], [{"dilation": 2}, *values], options), pooling=True)


def means(axes: int) -> Iterator[Params]:
    return fitting(_pools(axes, _COUNTS, [], ()), pooling=True)


def _pools(
    axes: int, counts: Option, departures: Option, options: tuple[Option, ...]
) -> Iterator[Params]:
    others = [*together(uneven(axes), counts), *IN_FLOAT64, *each("values", "last NaN")]
    for i, (kernel, stride) in enumerate(_WINDOWS[axes]):
        shape, padded = given(kernel=kernel, stride=stride), paddings(kernel, axes)
        ends = together(sizes(axes), _CEILINGS)
        yield from cover(shape, together(padded[:3], counts), ends, _PLANES, *options)
        yield from cover(shape | padded[-1], counts, _PLANES[2:], ends[1:4], *options, apart=others)
        steps = each("stride", *itertools.permutations((1, *[2] * (axes - 1))), 2, 3)
        yield from cover(shape | _GENEROUS | sizes(axes)[0], *options, apart=steps)
        yield from cover(shape | _GENEROUS | padded[1], flattened(axes), counts)
        lengths = generous_sizes(axes) if i < 3 else sizes(axes)[:1]
        for padding in padded[:2]:
            usual = shape | _GENEROUS | padding
            yield from cover(usual, together(lengths, _CEILINGS), counts, *options)
            yield from cover(usual | lengths[0], *options, apart=together(departures, *options))
    yield from _wide_windows(axes, counts, departures, options)
    if axes == 3:
        yield from _channels_last(counts, departures, options)
    # Positions in these planes pass the ends of the 16-bit integers.
    for size in ((192, 192), (256, 288)) if axes == 2 else ((34, 32, 32), (32, 48, 48)):
        for window in ({"kernel": 2}, {"kernel": 3, "stride": 2, "padding": 1}, {"kernel": size}):
            shape = {"batch": 1, "channels": 2, "size": size, "values": "last largest"} | window
            yield from cover(shape, counts, *options)


def _channels_last(
    counts: Option, departures: Option, options: tuple[Option, ...]
) -> Iterator[Params]:
    """Yield images of (H, W, C), whose windows leave the last axis alone."""
    images = [
        {"batch": batch, "channels": 1, "size": size}
        for batch, size in ((2, (8, 8, 16)), (1, (7, 13, 3)), (1, (33, 30, 67)))
    ]
    apart = [*(d for d in departures if "dilation" not in d), *IN_FLOAT64]
    if departures:
        apart.append({"dilation": (2, 2, 1)})
    for kernel, stride, padding in ((2, 2, 0), (3, 2, 1), (3, 1, 1), (2, 3, 0), (7, 1, 3)):
        window = {"kernel": (kernel, kernel, 1), "stride": (stride, stride, 1)}
        window |= {"padding": (padding, padding, 0)}
        yield from cover(window, images, counts, _CEILINGS, *options)
        if kernel == 3:
            yield from cover(window | images[-1], *options, apart=apart)
    for height, width, channels in ((7, 7, 64), (4, 4, 1030), (24, 23, 19), (1, 300, 19)):
        shape = {"batch": 2, "channels": 1, "size": (height, width, channels)}
        yield from cover(shape | {"kernel": (height, width, 1)}, *options, apart=IN_FLOAT64)


def _wide_windows(
    axes: int, counts: Option, departures: Option, options: tuple[Option, ...]
) -> Iterator[Params]:
    """Yield global pooling, what only looks like it, and windows that reach across a plane."""
    planes = ((4, 4), (7, 7), (8, 8), (7, 10), (28, 28)) if axes == 2 else ((4, 4, 4), (8, 7, 7))
    for size in planes:
        shape: Params = {"batch": 2, "channels": 64, "size": size, "kernel": size}
        nearly = [{"padding": 1}, {"padding": 1, "stride": 1}, *uneven(axes)]
        for kernel in (tuple(n - 1 for n in size), (2, *size[1:]), (*size[:-1], 1)):
            nearly += [{"kernel": kernel}, {"kernel": kernel, "stride": 1}]
        apart = [*departures, *together(nearly, counts), *IN_FLOAT64, *_PLANES[:2]]
        yield from cover(shape, *options, apart=apart)
    for length in (7, 9, 13) if axes == 2 else ():
        shape = _GENEROUS | {
            "size": (14, 14),
            "kernel": length,
            "stride": 1,
            "padding": length // 2,
        }
        yield from cover(shape, counts, *options, apart=departures)
