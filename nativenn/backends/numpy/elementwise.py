"""Element-wise arithmetic and copies."""

from itertools import accumulate

import numpy as np

from nativenn.backends.numpy._arrays import Array, at, quiet
from nativenn.backends.numpy.broadcast import apply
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
    Axpy[Array],
    Axpys[Array],
    Maximum[Array],
    Scale[Array],
    Add[Array],
    Sub[Array],
    Mul[Array],
    Copy[Array],
    Concat[Array],
    Dropout[Array],
    DropoutMask[Array],
):
    @quiet
    def _axpy(self, dst: Array, scale: float, a: Array) -> None:
        dst += scale * a

    @quiet
    def _axpys(self, dst: Array, scale: float, a: Array) -> None:
        dst += scale * a * a

    @quiet
    def _scale(self, dst: Array, factor: float) -> None:
        dst *= factor

    def _add(self, dst: Array, a: Array) -> None:
        apply("add", dst, dst, a)

    def _sub(self, out: Array, a: Array, b: Array) -> None:
        apply("subtract", out, a, b)

    def _mul(self, dst: Array, a: Array) -> None:
        apply("multiply", dst, dst, a)

    def _maximum(self, dst: Array, a: Array) -> None:
        apply("maximum", dst, dst, a)

    def _copy(self, dst: Array, a: Array) -> None:
        dst[...] = a

    def _concat(self, out: Array, tensors: tuple[Array, ...], axis: int) -> None:
        np.concatenate(tensors, axis, out=out)

    def _split(self, out: tuple[Array, ...], x: Array, axis: int) -> None:
        for part, end in zip(out, accumulate(part.shape[axis] for part in out), strict=True):
            part[...] = x[at(axis, slice(end - part.shape[axis], end))]

    def _dropout(self, out: Array, x: Array, rate: float, seed: int) -> None:
        _drop(out, x, _kept(np.arange(x.size), rate, seed), rate)

    def _dropout_with_mask(self, y: Array, mask: Array, x: Array, rate: float, seed: int) -> None:
        kept = _kept(np.arange(x.size), rate, seed)
        mask[...] = np.packbits(kept, bitorder="little")
        _drop(y, x, kept, rate)

    def _dropout_by_mask(self, out: Array, x: Array, mask: Array, rate: float) -> None:
        _drop(out, x, np.unpackbits(mask, count=x.size, bitorder="little"), rate)


def _drop(out: Array, x: Array, kept: Array, rate: float) -> None:
    with np.errstate(all="ignore"):
        np.multiply(x, _factors(kept, rate).astype(x.dtype, copy=False).reshape(x.shape), out=out)


def dropout_factors(positions: Array, rate: float, seed: int) -> Array:
    """Return what dropout multiplies the elements at these flat positions by."""
    return _factors(_kept(positions, rate, seed), rate)


def _factors(kept: Array, rate: float) -> Array:
    return np.asarray(kept * (1 / (1 - rate) if rate < 1 else 0.0))


def _kept(positions: Array, rate: float, seed: int) -> Array:
    counters = (positions + 1).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    hashes = _mix(counters + _mix(np.array([seed], np.uint64)))
    return np.asarray((hashes >> np.uint64(11)) * 2.0**-53 >= rate)


def _mix(z: Array) -> Array:
    """Apply SplitMix64's finaliser, in place."""
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z ^= z >> np.uint64(shift)
        z *= np.uint64(multiplier)
    z ^= z >> np.uint64(31)
    return z
