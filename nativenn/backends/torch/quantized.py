"""Weights of fewer bits, widened for each call. Quantised inputs are widened again too."""

import math

import torch

from nativenn.backends.torch._patches import patches, separated
from nativenn.backends.torch._tensors import Tensor, finish, padded
from nativenn.traits import Quantized, Window
from nativenn.traits._epilogue import Clip
from nativenn.traits._formats import BLOCK
from nativenn.traits.channels_last import LANES
from nativenn.traits.quantized import PEAK_LEVEL, SMALLEST_PEAK


class FewerBits(Quantized[Tensor]):
    def _quantized_linear(
        self,
        out: Tensor,
        x: Tensor,
        w: Tensor,
        scales: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        format: str,
        by_row: bool,
        clip: Clip,
    ) -> None:
        _multiply(out, x, w, scales, bias, residual, format, by_row, clip, None)

    def _quantized_conv2d(
        self,
        out: Tensor,
        x: Tensor,
        w: Tensor,
        scales: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        format: str,
        by_row: bool,
        clip: Clip,
        window: Window,
    ) -> None:
        _multiply(out, x, w, scales, bias, residual, format, by_row, clip, window)

    def _quantized_take(
        self, out: Tensor, w: Tensor, scales: Tensor | None, indices: Tensor, format: str
    ) -> None:
        if not out.numel():
            return
        panel, lane = indices.flatten() // LANES, indices.flatten() % LANES
        rows = _widened(w[panel, :, lane], format)
        if scales is not None:
            own = scales[panel, :, lane].float()
            rows = (rows.unflatten(1, (own.shape[1], -1)) * own[..., None]).flatten(1)
        out.copy_(rows[:, : out.shape[-1]].reshape(out.shape))


def _multiply(
    out: Tensor,
    x: Tensor,
    w: Tensor,
    scales: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    format: str,
    by_row: bool,
    clip: Clip,
    window: Window | None,
) -> None:
    if not out.numel():
        return
    filters, terms = out.shape[-1], x.shape[-1]
    weight, rows = _widened(separated(w, filters), format).double(), x.float()
    own = None if scales is None else separated(scales[..., None], filters).float()
    if own is not None and terms:
        rows = _quantized(rows, terms if by_row else BLOCK)
        if own.shape[1] > 1:
            weight = (weight.reshape(filters, -1, BLOCK) * own).reshape(weight.shape)
    y = patches(rows.double(), out, window).flatten(-2) @ weight[..., :terms].flatten(1).T
    if own is not None and own.shape[1] == 1:
        y *= own.flatten()
    finish(out, (y if bias is None else y + bias).to(out.dtype), residual, clip)


def _widened(lanes: Tensor, format: str) -> Tensor:
    """Return float32 ``(..., terms)``, with their padding, for bytes ``(..., steps, n)``."""
    if format == "int8":
        return lanes.flatten(-2).float() - 128
    if format == "int4":
        return torch.cat([lanes & 15, lanes >> 4], -1).flatten(-2).float() - 8
    bits = lanes[..., 0].short() | (lanes[..., 1].short() << 8)
    return bits.view(getattr(torch, format)).float()


def _quantized(x: Tensor, block: int) -> Tensor:
    """Return the numbers that float32 rows stand for once they are quantised, in float64."""
    terms = x.shape[-1]
    blocks = padded(x, [(0, -terms % block)]).unflatten(-1, (-1, block))
    pairs = blocks[..., :-1:2] + blocks[..., 1::2]
    peaks = torch.cat([blocks, pairs], -1).abs().amax(-1, keepdim=True).clamp(min=SMALLEST_PEAK)
    peaks = torch.where(peaks.isinf(), math.nan, peaks)
    # PyTorch turns a division with a plain number into a product with a reciprocal.
    top = torch.full_like(peaks, PEAK_LEVEL)
    return ((blocks * (top / peaks)).round().double() * (peaks / top)).flatten(-2)[..., :terms]
