"""Integer products, which BLAS sums exactly in float64."""

from typing import Any

import numpy as np

from nativenn.backends.numpy._arrays import Array, quiet, wide
from nativenn.backends.numpy._patches import patches, runs
from nativenn.traits import IntegerProduct, Window
from nativenn.traits._epilogue import Clip
from nativenn.traits._formats import separated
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

    @quiet
    def _dynamic_quantizer(self, out: Array, x: Array) -> None:
        low, high = (_single(end.reduce(x, None, initial=0)) for end in (np.fmin, np.fmax))
        scale = (high - low) / np.float32(255) or np.float32(1)
        out[...] = scale, _to_bytes(-low / scale, 0, np.dtype(np.uint8))

    @quiet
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
        _store(out, y if other is None else y + _meant(other, other_quantizer), clip, out_quantizer)


@quiet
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
    kind = np.dtype(np.int8 if signed else np.uint8) if floats else x.dtype
    scale, zero = _single(quantizer[0]), int(_to_bytes(_single(quantizer[1]), 0, kind))
    for run in runs(x, out, window):
        codes = _to_bytes(_single(x[run]) / scale, zero, kind) if floats else x[run]
        sums = _sums(out[run], codes, zero, w, offsets, window)
        if scales is None:
            out[run] = sums
            continue
        y = _single(sums) * (scale * _single(scales))
        if floats and out.dtype.kind == "f":
            spoiled = np.asarray(np.isnan(x[run]).any(-1, keepdims=True))
            y[patches(spoiled, out[run], window).any((-1, -2))] = np.nan
        if bias is not None:
            y += _single(bias)
        if residual is not None:
            y += _single(residual[run])
        _store(out[run], y, clip, (1.0, out_zero))


def _single(t: Any) -> Array:
    return np.asarray(t, np.float32)


def _to_bytes(y: Array, zero: int, kind: np.dtype[Any]) -> Array:
    levels = np.rint(wide(np.nan_to_num(y))) + zero
    return np.asarray(np.clip(levels, np.iinfo(kind).min, np.iinfo(kind).max), kind)


def _meant(t: Array, quantizer: Quantizer) -> Array:
    scale, zero = map(_single, quantizer)
    return _single(t if t.dtype.kind == "f" else (_single(t) - zero) * scale)


def _store(out: Array, y: Array, clip: Clip, quantizer: Quantizer) -> None:
    y = np.clip(y, *_single(clip))
    scale, zero = quantizer
    out[...] = y if out.dtype.kind == "f" else _to_bytes(y / _single(scale), zero, out.dtype)


def _sums(
    out: Array, x: Array, zero: int, w: Array, offsets: Array, window: Window | None
) -> Array:
    """Return the int32 sums. ``offsets`` holds the filters' part of them for ``x`` as int8."""
    shift = 128 if x.dtype == np.uint8 else 0
    zeros, totals, bias = offsets.astype(np.int64)
    filters = len(zeros) // len(w)
    parts = []
    for group, channels in enumerate(np.split(x, len(w), -1)):
        rows = channels
        if channels.size:
            rows = patches(channels, out, window, zero)
        rows = wide(rows).reshape(*out.shape[:-1], -1) - shift
        products = rows @ wide(separated(w[group], filters)[:, : rows.shape[-1]]).T
        row_sums = rows.sum(-1, keepdims=True).astype(np.int64)
        parts.append(products.astype(np.int64) - row_sums * zeros[group * filters :][:filters])
    sums: Array = np.concatenate(parts, -1) - (zero - shift) * totals + bias
    return sums.astype(np.int32)
