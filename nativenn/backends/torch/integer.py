"""Integer products, which are summed exactly in float64."""

import math

import torch

from nativenn.backends.torch._patches import patches, separated
from nativenn.backends.torch._tensors import Tensor, rounded
from nativenn.traits import IntegerProduct, Window
from nativenn.traits._epilogue import Clip
from nativenn.traits.integer import Quantizer


class Integers(IntegerProduct[Tensor]):
    def _integer_linear(
        self,
        out: Tensor,
        x: Tensor,
        quantizer: Tensor,
        w: Tensor,
        offsets: Tensor,
        scales: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        signed: bool,
        clip: Clip,
        out_zero: int,
    ) -> None:
        _multiply(
            out, x, quantizer, w, offsets, scales, bias, residual, signed, clip, out_zero, None
        )

    def _integer_conv2d(
        self,
        out: Tensor,
        x: Tensor,
        quantizer: Tensor,
        w: Tensor,
        offsets: Tensor,
        scales: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        signed: bool,
        clip: Clip,
        out_zero: int,
        window: Window,
        groups: int,
    ) -> None:
        _multiply(
            out, x, quantizer, w, offsets, scales, bias, residual, signed, clip, out_zero, window
        )

    def _dynamic_quantizer(self, out: Tensor, x: Tensor) -> None:
        numbers = torch.nn.functional.pad(x.float().flatten(), (0, 1))
        low, high = numbers.masked_fill(numbers.isnan(), 0).aminmax()
        scale = (high - low) / torch.full_like(low, 255)
        scale = scale.masked_fill(scale == 0, 1)
        out.copy_(torch.stack([scale, _levels(-low / scale, 0, torch.uint8)]))

    def _requantize(
        self,
        out: Tensor,
        x: Tensor,
        other: Tensor | None,
        x_quantizer: Quantizer,
        other_quantizer: Quantizer,
        out_quantizer: Quantizer,
        clip: Clip,
    ) -> None:
        y = _meant(x, x_quantizer)
        _store(out, y if other is None else y + _meant(other, other_quantizer), clip, out_quantizer)


def _multiply(
    out: Tensor,
    x: Tensor,
    quantizer: Tensor,
    w: Tensor,
    offsets: Tensor,
    scales: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    signed: bool,
    clip: Clip,
    out_zero: int,
    window: Window | None,
) -> None:
    if not out.numel():
        return
    floats = x.is_floating_point()
    kind = (torch.int8 if signed else torch.uint8) if floats else x.dtype
    scale, zero = quantizer[:1].float(), int(_levels(quantizer[1].float(), 0, kind))
    codes = _levels(x.float() / scale, zero, kind) if floats else x
    # The offsets hold the filters' part of the sums for x as int8.
    shift = 128 if kind == torch.uint8 else 0
    rows = patches(codes.double() - shift, out, window, zero - shift)
    zeros, totals, integer_bias = offsets.long()
    parts = []
    for packed, part, own in zip(
        w, rows.tensor_split(len(w), -1), zeros.chunk(len(w)), strict=True
    ):
        terms = part.flatten(-2)
        weight = separated(packed, len(own)).flatten(1)[:, : terms.shape[-1]].double()
        parts.append((terms @ weight.T).long() - terms.sum(-1, keepdim=True).long() * own)
    sums = (torch.cat(parts, -1) - (zero - shift) * totals + integer_bias).int()
    if scales is None:
        out.copy_(sums)
        return
    y = sums.float() * (scale * scales.float())
    if floats and out.is_floating_point():
        spoiled = patches(x.isnan().any(-1, keepdim=True).float(), out, window).amax(-2)
        y.masked_fill_(spoiled > 0, math.nan)
    for term in (bias, residual):
        if term is not None:
            y += term.float()
    _store(out, y, clip, (1.0, out_zero))


def _levels(y: Tensor, zero: int, kind: torch.dtype) -> Tensor:
    return (y.nan_to_num().round() + zero).clamp(torch.iinfo(kind).min, torch.iinfo(kind).max)


def _meant(t: Tensor, quantizer: Quantizer) -> Tensor:
    y, (scale, zero) = t.float(), quantizer
    return y if t.is_floating_point() else (y - zero) * rounded(scale, y)


def _store(out: Tensor, y: Tensor, clip: Clip, quantizer: Quantizer) -> None:
    y, (scale, zero) = y.clamp(*(rounded(limit, y) for limit in clip)), quantizer
    if not out.is_floating_point():
        # PyTorch turns a division by a plain number into a product with its reciprocal.
        y = _levels(y / torch.full_like(y, rounded(scale, y)), zero, out.dtype)
    out.copy_(y)
