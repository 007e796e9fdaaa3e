"""Batch normalisation, in float64 and on centred values, so that a large mean costs no digits."""

import math

import numpy as np

from nativenn.backends.numpy._arrays import (
    Array,
    along,
    channels_first,
    finish,
    quiet,
    sum_except,
    wide,
)
from nativenn.traits import BatchNorm, ChannelsLastBatchNorm
from nativenn.traits._epilogue import Clip


class Norm(BatchNorm[Array], ChannelsLastBatchNorm[Array]):
    @quiet
    def _batch_moments(self, mean: Array, var: Array, x: Array) -> None:
        rough = _average(x)
        centred = x - rough
        # What rounding left in the first mean. An infinite mean has no such remainder.
        remainder = _average(centred)
        mean[...] = np.where(np.isfinite(remainder), rough + remainder, rough).ravel()
        var[...] = _average(np.square(centred - remainder)).ravel()

    @quiet
    def _batch_norm(
        self, out: Array, x: Array, mean: Array, var: Array, weight: Array, bias: Array, eps: float
    ) -> None:
        mean, var, weight, bias = _per_channel(x, mean, var, weight, bias)
        out[...] = (x - mean) / np.sqrt(var + eps) * weight + bias

    @quiet
    def _batch_norm_backward(
        self,
        dx: Array,
        dweight: Array,
        dbias: Array,
        dy: Array,
        x: Array,
        mean: Array,
        var: Array,
        weight: Array,
        eps: float,
        training: bool,
    ) -> None:
        mean, var, weight = _per_channel(x, mean, var, weight)
        inv = 1 / np.sqrt(var + eps)
        xhat = (x - mean) * inv
        sums = sum_except(dy * xhat, 1), sum_except(dy, 1)
        dweight[...], dbias[...] = sums
        if training:
            slope, shift = _per_channel(x, *sums)
            dy = dy - (shift + xhat * slope) / _count(x)
        dx[...] = weight * inv * dy

    @quiet
    def _batch_norm_nhwc(
        self,
        out: Array,
        x: Array,
        mean: Array,
        var: Array,
        weight: Array,
        bias: Array,
        residual: Array | None,
        clip: Clip,
        eps: float,
    ) -> None:
        y = np.empty(out.shape)
        Norm._batch_norm(self, channels_first(y), channels_first(x), mean, var, weight, bias, eps)
        finish(out, y, residual, clip)

    @quiet
    def _batch_norm_nhwc_backward(
        self,
        dx: Array,
        dweight: Array,
        dbias: Array,
        dy: Array,
        x: Array,
        mean: Array,
        var: Array,
        weight: Array,
        y: Array | None,
        clip: Clip,
        eps: float,
        training: bool,
    ) -> None:
        if y is not None:
            low, high = np.array(clip, y.dtype)
            dy = np.where((y <= low) | (y >= high), 0, dy)
        dx, dy, x = map(channels_first, (dx, dy, x))
        Norm._batch_norm_backward(self, dx, dweight, dbias, dy, x, mean, var, weight, eps, training)


def _per_channel(x: Array, *vectors: Array) -> list[Array]:
    return [along(wide(vector), 1, x.ndim) for vector in vectors]


def _count(x: Array) -> int:
    return math.prod(x.shape[:1] + x.shape[2:])


def _average(x: Array) -> Array:
    return along(sum_except(x, 1) / _count(x), 1, x.ndim)
