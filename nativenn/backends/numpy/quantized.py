"""Weights of fewer bits, widened for each call. Quantised inputs are widened again too."""

import numpy as np

from nativenn.backends.numpy._arrays import Array, finish, quiet, wide
from nativenn.backends.numpy._patches import patches, runs
from nativenn.traits import Quantized, Window
from nativenn.traits._epilogue import Clip
from nativenn.traits._formats import BLOCK, unpack_weight, widen_weight
from nativenn.traits.channels_last import LANES
from nativenn.traits.quantized import PEAK_LEVEL, SMALLEST_PEAK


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

    @quiet
    def _quantized_take(
        self, out: Array, w: Array, scales: Array | None, indices: Array, format: str
    ) -> None:
        if not out.size:
            return
        panel, lane = np.divmod(indices.ravel(), LANES)
        # The chosen lanes, side by side, are one wide panel.
        chosen = w[panel, :, lane].swapaxes(0, 1)[None]
        scales = None if scales is None else _single(scales[panel, :, lane].T[None])
        stored = unpack_weight(chosen, scales, format, (indices.size, out.shape[-1]))
        out[...] = widen_weight(*stored, format, out.shape[-1]).reshape(out.shape)


@quiet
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
    filters, terms = out.shape[-1], x.shape[-1]
    values, scales = unpack_weight(w, _single(scales), format, (filters, *w.shape[1:-3], terms))
    by_filter = scales is not None and scales.size == filters
    weight = wide(widen_weight(values, None if by_filter else scales, format, terms))
    weight = weight.reshape(filters, -1).T
    for run in runs(x, out, window):
        rows = x[run].astype(np.float32)
        if scales is not None and terms:
            rows = _quantized(rows, terms if by_row else BLOCK)
        y = wide(patches(rows, out[run], window).reshape(*out[run].shape[:-1], -1)) @ weight
        if scales is not None and by_filter:
            y *= scales.ravel()
        y += 0 if bias is None else bias
        finish(out[run], y, None if residual is None else residual[run], clip)


def _single(t: Array | None) -> Array | None:
    return None if t is None else np.asarray(t, np.float32)


def _quantized(x: Array, block: int) -> Array:
    """Return the numbers that float32 rows stand for once they are quantised, in float64."""
    terms = x.shape[-1]
    sizes, pairs = np.abs(x), np.abs(x[..., :-1:2] + x[..., 1::2])
    sizes[..., 1::2] = np.maximum(sizes[..., 1::2], pairs)
    peaks = np.maximum.reduceat(sizes, np.arange(0, terms, block), -1)
    peaks = np.where(
        np.isinf(peaks), np.float32("nan"), np.maximum(peaks, np.float32(SMALLEST_PEAK))
    )
    factors, scales = np.float32(PEAK_LEVEL) / peaks, peaks / np.float32(PEAK_LEVEL)
    levels = np.rint(x * factors.repeat(block, -1)[..., :terms])
    return wide(levels) * scales.repeat(block, -1)[..., :terms]
