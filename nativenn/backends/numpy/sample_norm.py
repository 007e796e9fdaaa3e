"""Normalisation within each sample, in float64 and on centred values.

Layer and RMS norm are group norm with one group, on rows whose elements are the channels.
"""

import math

import numpy as np

from nativenn.backends.numpy._arrays import Array, along, quiet, sum_along, sum_except, wide
from nativenn.traits import GroupNorm, LayerNorm, RmsNorm


class SampleNorm(LayerNorm[Array], RmsNorm[Array], GroupNorm[Array]):
    def _layer_norm(self, out: Array, x: Array, weight: Array, bias: Array, eps: float) -> None:
        _forward(_rows(out), _rows(x), weight, bias, 1, eps)

    def _layer_norm_backward(
        self,
        dx: Array,
        dweight: Array,
        dbias: Array,
        dy: Array,
        x: Array,
        weight: Array,
        eps: float,
    ) -> None:
        _backward(_rows(dx), dweight, dbias, _rows(dy), _rows(x), weight, 1, eps)

    def _rms_norm(self, out: Array, x: Array, weight: Array, eps: float) -> None:
        _forward(_rows(out), _rows(x), weight, None, 1, eps)

    def _rms_norm_backward(
        self, dx: Array, dweight: Array, dy: Array, x: Array, weight: Array, eps: float
    ) -> None:
        _backward(_rows(dx), dweight, None, _rows(dy), _rows(x), weight, 1, eps)

    def _group_norm(
        self, out: Array, x: Array, weight: Array, bias: Array, groups: int, eps: float
    ) -> None:
        _forward(out, x, weight, bias, groups, eps)

    def _group_norm_backward(
        self,
        dx: Array,
        dweight: Array,
        dbias: Array,
        dy: Array,
        x: Array,
        weight: Array,
        groups: int,
        eps: float,
    ) -> None:
        _backward(dx, dweight, dbias, dy, x, weight, groups, eps)


@quiet
def _forward(
    out: Array, x: Array, weight: Array, bias: Array | None, groups: int, eps: float
) -> None:
    """Without a bias, as in RMS norm, the mean counts as 0."""
    xhat, _ = _normalised(_sets(x, groups), eps, centred=bias is not None)
    scaled = xhat.reshape(x.shape) * along(weight, 1, x.ndim)
    out[...] = scaled if bias is None else scaled + along(bias, 1, x.ndim)


@quiet
def _backward(
    dx: Array,
    dweight: Array,
    dbias: Array | None,
    dy: Array,
    x: Array,
    weight: Array,
    groups: int,
    eps: float,
) -> None:
    xhat, inv = _normalised(_sets(x, groups), eps, centred=dbias is not None)
    dweight[...] = sum_except(dy * xhat.reshape(x.shape), 1)
    g = _sets(wide(dy) * along(weight, 1, x.ndim), groups)
    inner = g - xhat * _average(g * xhat)
    if dbias is not None:
        dbias[...] = sum_except(dy, 1)
        inner -= _average(g)
    dx[...] = (inv * inner).reshape(x.shape)


def _rows(x: Array) -> Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _sets(x: Array, groups: int) -> Array:
    return wide(x).reshape(len(x) * groups, math.prod(x.shape[1:]) // groups)


def _average(sets: Array) -> Array:
    return np.asarray(sum_along(sets, 1) / sets.shape[1])


def _normalised(sets: Array, eps: float, centred: bool) -> tuple[Array, Array]:
    """Return ``xhat`` and ``inv``."""
    if centred:
        sets = sets - _average(sets)
        sets -= _average(sets)  # what rounding left of the mean
    inv = 1 / np.sqrt(_average(np.square(sets)) + eps)
    return sets * inv, inv
