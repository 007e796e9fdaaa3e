"""Element-wise arithmetic and copies."""

import math

import torch

from nativenn.backends.torch._tensors import Tensor, rounded
from nativenn.backends.torch.broadcast import apply
from nativenn.traits import (
    Add,
    Axpy,
    Axpys,
    Concat,
    Copy,
    Dropout,
    DropoutMask,
    Maximum,
    Mul,
    Scale,
    Sub,
)


class Elementwise(
    Axpy[Tensor],
    Axpys[Tensor],
    Maximum[Tensor],
    Scale[Tensor],
    Add[Tensor],
    Sub[Tensor],
    Mul[Tensor],
    Copy[Tensor],
    Concat[Tensor],
    Dropout[Tensor],
    DropoutMask[Tensor],
):
    def _axpy(self, dst: Tensor, scale: float, a: Tensor) -> None:
        dst.add_(a, alpha=rounded(scale, dst))

    def _axpys(self, dst: Tensor, scale: float, a: Tensor) -> None:
        dst.addcmul_(a, a, value=rounded(scale, dst))

    def _scale(self, dst: Tensor, factor: float) -> None:
        dst.mul_(factor)

    def _add(self, dst: Tensor, a: Tensor) -> None:
        apply("add", dst, dst, a)

    def _sub(self, out: Tensor, a: Tensor, b: Tensor) -> None:
        apply("subtract", out, a, b)

    def _mul(self, dst: Tensor, a: Tensor) -> None:
        apply("multiply", dst, dst, a)

    def _maximum(self, dst: Tensor, a: Tensor) -> None:
        apply("maximum", dst, dst, a)

    def _copy(self, dst: Tensor, a: Tensor) -> None:
        dst.copy_(a)

    def _concat(self, out: Tensor, tensors: tuple[Tensor, ...], axis: int) -> None:
        torch.cat(tensors, axis, out=out)

    def _split(self, out: tuple[Tensor, ...], x: Tensor, axis: int) -> None:
        for dst, part in zip(out, x.split([t.shape[axis] for t in out], axis), strict=True):
            dst.copy_(part)

    def _dropout(self, out: Tensor, x: Tensor, rate: float, seed: int) -> None:
        _drop(out, x, _kept(torch.arange(x.numel(), device=x.device), rate, seed), rate)

    def _dropout_with_mask(
        self, y: Tensor, mask: Tensor, x: Tensor, rate: float, seed: int
    ) -> None:
        kept = _kept(torch.arange(8 * len(mask), device=x.device), rate, seed)
        kept[x.numel() :] = False
        torch.sum(kept.view(-1, 8) * _bit_values(mask), 1, dtype=mask.dtype, out=mask)
        _drop(y, x, kept, rate)

    def _dropout_by_mask(self, out: Tensor, x: Tensor, mask: Tensor, rate: float) -> None:
        _drop(out, x, (mask[:, None] & _bit_values(mask)).view(-1) != 0, rate)


def _bit_values(mask: Tensor) -> Tensor:
    return 1 << torch.arange(8, dtype=mask.dtype, device=mask.device)


def _drop(out: Tensor, x: Tensor, kept: Tensor, rate: float) -> None:
    torch.mul(x, _factors(kept[: x.numel()].view(x.shape), rate, x.dtype), out=out)


def dropout_factors(positions: Tensor, rate: float, seed: int, dtype: torch.dtype) -> Tensor:
    """Return what dropout multiplies the elements at these flat positions by."""
    return _factors(_kept(positions, rate, seed), rate, dtype)


def _factors(kept: Tensor, rate: float, dtype: torch.dtype) -> Tensor:
    return kept.to(dtype).mul_(1 / (1 - rate) if rate < 1 else 0.0)


def _kept(positions: Tensor, rate: float, seed: int) -> Tensor:
    """PyTorch has no arithmetic in uint64, but that of int64 wraps round to the same bits."""
    start = _mix(positions.new_full((), _signed(seed)))
    hashes = _mix((positions + 1).mul_(_signed(0x9E3779B97F4A7C15)).add_(start))
    return _shifted(hashes, 11) >= math.ceil(rate * 2**53)


def _mix(z: Tensor) -> Tensor:
    """SplitMix64's finaliser."""
    z = z.bitwise_xor_(_shifted(z, 30)).mul_(_signed(0xBF58476D1CE4E5B9))
    z = z.bitwise_xor_(_shifted(z, 27)).mul_(_signed(0x94D049BB133111EB))
    return z.bitwise_xor_(_shifted(z, 31))


def _shifted(z: Tensor, count: int) -> Tensor:
    """Shift right, with zeros coming in."""
    return (z >> count).bitwise_and_(2 ** (64 - count) - 1)


def _signed(bits: int) -> int:
    return bits - (bits >> 63 << 64)
