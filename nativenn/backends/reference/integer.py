"""Integer products, and the steps between bytes and floats."""

import math
from collections.abc import Iterable
from operator import mul

from nativenn.backends.reference._channels_last import window_pixels
from nativenn.backends.reference._ieee import divide, maximum, minimum, single
from nativenn.backends.reference._storage import Array, chunks, store, values
from nativenn.traits import IntegerProduct, Window
from nativenn.traits._epilogue import Clip
from nativenn.traits.channels_last import LANES
from nativenn.traits.integer import Quantizer


class Integers(IntegerProduct[Array]):
    def _integer_linear(
        self,
        out: Array,
        x: Array,
        quantizer: Array,
        w: Array,
        offsets: Array,
        scales: Array | None,
        bias: Array | None,
        residual: Array | None,
        signed: bool,
        clip: Clip,
        out_zero: int,
    ) -> None:
        _multiply(
            out, x, quantizer, w, offsets, scales, bias, residual, signed, clip, out_zero, None
        )

    def _integer_conv2d(
        self,
        out: Array,
        x: Array,
        quantizer: Array,
        w: Array,
        offsets: Array,
        scales: Array | None,
        bias: Array | None,
        residual: Array | None,
        signed: bool,
        clip: Clip,
        out_zero: int,
        window: Window,
        groups: int,
    ) -> None:
        _multiply(
            out, x, quantizer, w, offsets, scales, bias, residual, signed, clip, out_zero, window
        )

    def _dynamic_quantizer(self, out: Array, x: Array) -> None:
        numbers = [0.0, *(single(v) for v in values(x) if not math.isnan(v))]
        low, high = min(numbers), max(numbers)
        scale = single(single(high - low) / 255) or 1.0
        store(out, [scale, _to_byte(-low, (scale, 0), 0)])

    def _requantize(
        self,
        out: Array,
        x: Array,
        other: Array | None,
        x_quantizer: Quantizer,
        other_quantizer: Quantizer,
        out_quantizer: Quantizer,
        clip: Clip,
    ) -> None:
        y = _meant(x, x_quantizer)
        if other is not None:
            y = _added(y, _meant(other, other_quantizer))
        _store(out, y, clip, out_quantizer)


def _multiply(
    out: Array,
    x: Array,
    quantizer: Array,
    w: Array,
    offsets: Array,
    scales: Array | None,
    bias: Array | None,
    residual: Array | None,
    signed: bool,
    clip: Clip,
    out_zero: int,
    window: Window | None,
) -> None:
    if not out.size:
        return
    floats = x.dtype.kind == "f"
    lowest = -128 if x.dtype.kind == "i" or (floats and signed) else 0
    scale, given_zero = map(single, values(quantizer))
    zero = _to_byte(given_zero, (1.0, 0), lowest)
    pixels = chunks(x, -1)
    spoiled = {at for at, pixel in enumerate(pixels) if any(map(math.isnan, pixel))}
    if floats:
        pixels = [[_to_byte(v, (scale, zero), lowest) for v in pixel] for pixel in pixels]
    channels, filters = x.shape[-1] // len(w), out.shape[-1] // len(w)
    weights = [values(group[k // LANES, :, k % LANES]) for group in w for k in range(filters)]
    columns = offsets.T.tolist()
    # The offsets hold the filters' part of the sums for x as int8.
    shift = lowest + 128
    sums, row_scales = [], []
    for reads in window_pixels(x, out, window):
        taps = [[zero] * x.shape[-1] if at is None else pixels[at] for at in reads]
        for k, (w_zero, total, integer_bias) in enumerate(columns):
            if k % filters == 0:
                first = k // filters * channels
                row = [v - shift for tap in taps for v in tap[first : first + channels]]
            exact = sum(map(mul, row, weights[k])) - w_zero * sum(row)
            exact += integer_bias - (zero - shift) * total
            sums.append((exact + 2**31) % 2**32 - 2**31)
        is_spoiled = out.dtype.kind == "f" and not spoiled.isdisjoint(reads)
        row_scales.append(math.nan if is_spoiled else scale)
    if scales is None:
        store(out, sums)
        return
    factors = [single(a * single(b)) for a in row_scales for b in values(scales)]
    y = [single(single(a) * b) for a, b in zip(sums, factors, strict=True)]
    if bias is not None:
        y = _added(y, values(bias) * len(row_scales))
    _store(out, y if residual is None else _added(y, values(residual)), clip, (1.0, out_zero))


def _to_byte(v: float, quantizer: Quantizer, lowest: int) -> int:
    scale, zero = quantizer
    level = single(divide(single(v), single(scale)))
    if math.isnan(level):
        return zero
    return round(min(max(level, lowest - zero), lowest + 255 - zero)) + zero


def _meant(t: Array, quantizer: Quantizer) -> list[float]:
    scale, zero = (1.0, 0) if t.dtype.kind == "f" else quantizer
    return [single((v - zero) * single(scale)) for v in values(t)]


def _added(y: Iterable[float], terms: Iterable[float]) -> list[float]:
    return [single(a + single(b)) for a, b in zip(y, terms, strict=True)]


def _store(out: Array, y: Iterable[float], clip: Clip, quantizer: Quantizer) -> None:
    low, high = map(single, clip)
    clipped = (minimum(maximum(v, low), high) for v in y)
    lowest = -128 if out.dtype.kind == "i" else 0
    store(
        out, clipped if out.dtype.kind == "f" else (_to_byte(v, quantizer, lowest) for v in clipped)
    )
