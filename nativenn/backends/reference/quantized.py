"""Weights of fewer bits: how each packed term is read, and how inputs are quantised."""

import math
import struct
from collections.abc import Sequence

import numpy as np

from nativenn.backends.reference._channels_last import finish, window_pixels
from nativenn.backends.reference._ieee import dot, single, total
from nativenn.backends.reference._storage import Array, Vector, chunks, store, values
from nativenn.traits import Quantized, Window
from nativenn.traits._epilogue import Clip
from nativenn.traits._formats import BLOCK
from nativenn.traits.channels_last import LANES
from nativenn.traits.quantized import PEAK_LEVEL, SMALLEST_PEAK

Block = tuple[float, Vector]
"""A scale, and the terms that it multiplies."""


class FewerBits(Quantized[Array]):
    def _quantized_linear(
        self,
        out: Array,
        x: Array,
        w: Array,
        scales: Array | None,
        bias: Array | None,
        residual: Array | None,
        format: str,
        by_row: bool,
        clip: Clip,
    ) -> None:
        _multiply(out, x, w, scales, bias, residual, format, by_row, clip, None)

    def _quantized_conv2d(
        self,
        out: Array,
        x: Array,
        w: Array,
        scales: Array | None,
        bias: Array | None,
        residual: Array | None,
        format: str,
        by_row: bool,
        clip: Clip,
        window: Window,
    ) -> None:
        _multiply(out, x, w, scales, bias, residual, format, by_row, clip, window)

    def _quantized_take(
        self, out: Array, w: Array, scales: Array | None, indices: Array, format: str
    ) -> None:
        results: list[float] = []
        for k in values(indices) if out.size else ():
            (row,), own = _filter(w, k, format), _scales(scales, k)
            for i in range(out.shape[-1]):
                results.append(single(row[i] * own[i // BLOCK if len(own) > 1 else 0]))
        store(out, results)


def _multiply(
    out: Array,
    x: Array,
    w: Array,
    scales: Array | None,
    bias: Array | None,
    residual: Array | None,
    format: str,
    by_row: bool,
    clip: Clip,
    window: Window | None,
) -> None:
    if not out.size:
        return
    terms = x.shape[-1]
    length = max(terms, 1) if by_row or scales is None else BLOCK

    def blocks(row: Vector) -> list[Block]:
        parts = _cut(list(map(single, row)), length)
        return [(1.0, part) if scales is None else _quantized(part) for part in parts]

    pixels, padding = list(map(blocks, chunks(x, -1))), blocks([0.0] * terms)
    filters = [
        [part for tap in _filter(w, k, format) for part in _cut(tap[:terms], length)]
        for k in range(out.shape[-1])
    ]
    own_scales = [_scales(scales, k) for k in range(len(filters))]
    shifts = [0.0] * len(filters) if bias is None else values(bias)
    results: list[float] = []
    for reads in window_pixels(x, out, window):
        row = [block for at in reads for block in (padding if at is None else pixels[at])]
        for parts, own, shift in zip(filters, own_scales, shifts, strict=True):
            sums = [dot(a, b) * scale for (scale, a), b in zip(row, parts, strict=True)]
            results.append((total(sums) * own[0] if len(own) == 1 else dot(sums, own)) + shift)
    y = np.empty(out.shape)
    store(y, results)
    finish(out, y, residual, clip)


def _cut(row: Vector, length: int) -> list[Vector]:
    return [row[start : start + length] for start in range(0, len(row), length)]


def _quantized(part: Vector) -> Block:
    pairs = [single(a + b) for a, b in zip(part[::2], part[1::2], strict=False)]
    if not all(map(math.isfinite, [*part, *pairs])):
        return math.nan, [0] * len(part)
    peak = max(SMALLEST_PEAK, *map(abs, part), *map(abs, pairs))
    factor = single(PEAK_LEVEL / peak)
    return single(peak / PEAK_LEVEL), [round(single(v * factor)) for v in part]


def _scales(scales: Array | None, k: int) -> Vector:
    return [1.0] if scales is None else list(map(single, values(scales[k // LANES, :, k % LANES])))


def _filter(w: Array, k: int, format: str) -> list[Vector]:
    """Return the terms of each tap of filter ``k``, with their padding and without scales."""
    taps = chunks(w[k // LANES, ..., k % LANES, :], -2)
    width = w.shape[-1]
    return [
        [v for at in range(0, len(tap), width) for v in _lane(tap[at : at + width], format)]
        for tap in taps
    ]


def _lane(codes: Sequence[int], format: str) -> Vector:
    if format == "int8":
        return [code - 128 for code in codes]
    if format == "int4":
        return [code % 16 - 8 for code in codes] + [code // 16 - 8 for code in codes]
    if format == "float16":
        return struct.unpack("<e", bytes(codes))
    return struct.unpack("<f", bytes([0, 0, *codes]))
