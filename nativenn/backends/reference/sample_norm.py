"""Normalisation within each sample."""

import math
from collections.abc import Iterator

from nativenn.backends.reference._ieee import average, divide, dot, sqrt, total
from nativenn.backends.reference._storage import Array, Vector, store, values
from nativenn.traits import GroupNorm, LayerNorm, RmsNorm

Set = list[tuple[int, int]]
"""The flat position and the channel of each element that shares one mean and variance."""


class SampleNorm(LayerNorm[Array], RmsNorm[Array], GroupNorm[Array]):
    def _layer_norm(self, out: Array, x: Array, weight: Array, bias: Array, eps: float) -> None:
        forward(out, x, weight, bias, rows(x), eps)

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
        backward(dx, dweight, dbias, dy, x, weight, rows(x), eps)

    def _rms_norm(self, out: Array, x: Array, weight: Array, eps: float) -> None:
        forward(out, x, weight, None, rows(x), eps)

    def _rms_norm_backward(
        self, dx: Array, dweight: Array, dy: Array, x: Array, weight: Array, eps: float
    ) -> None:
        backward(dx, dweight, None, dy, x, weight, rows(x), eps)

    def _group_norm(
        self, out: Array, x: Array, weight: Array, bias: Array, groups: int, eps: float
    ) -> None:
        forward(out, x, weight, bias, channel_groups(x, groups), eps)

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
        backward(dx, dweight, dbias, dy, x, weight, channel_groups(x, groups), eps)


def rows(x: Array) -> Iterator[Set]:
    for start in range(0, x.size, x.shape[-1] or 1):
        yield [(start + c, c) for c in range(x.shape[-1])]


def channel_groups(x: Array, groups: int) -> Iterator[Set]:
    plane, n = math.prod(x.shape[2:]), math.prod(x.shape[1:]) // groups
    for start in range(0, x.size, n or 1):
        yield [(i, i // plane % x.shape[1]) for i in range(start, start + n)]


def normalised(xs: Vector, eps: float, centred: bool) -> tuple[Vector, float]:
    """Return ``xhat``, and the root that it was divided by."""
    mean = average(list(xs)) if centred else 0.0
    root = sqrt(average([(v - mean) * (v - mean) for v in xs]) + eps)
    return [divide(v - mean, root) for v in xs], root


def forward(
    out: Array, x: Array, weight: Array, bias: Array | None, sets: Iterator[Set], eps: float
) -> None:
    """Without a bias, as in RMS norm, the mean counts as 0."""
    xs, w = values(x), values(weight)
    b = [0.0] * weight.size if bias is None else values(bias)
    ys = []
    for members in sets:
        xhats, _ = normalised([xs[i] for i, _ in members], eps, centred=bias is not None)
        ys += [xhat * w[c] + b[c] for xhat, (_, c) in zip(xhats, members, strict=True)]
    store(out, ys)


def backward(
    dx: Array,
    dweight: Array,
    dbias: Array | None,
    dy: Array,
    x: Array,
    weight: Array,
    sets: Iterator[Set],
    eps: float,
) -> None:
    xs, dys, w = values(x), values(dy), values(weight)
    dxs: list[float] = []
    weight_terms: list[list[float]] = [[] for _ in w]
    bias_terms: list[list[float]] = [[] for _ in w]
    for members in sets:
        xhats, root = normalised([xs[i] for i, _ in members], eps, centred=dbias is not None)
        gs = [dys[i] * w[c] for i, c in members]
        shift, slope = 0.0 if dbias is None else average(gs), dot(gs, xhats) / len(gs)
        for g, xhat, (i, c) in zip(gs, xhats, members, strict=True):
            dxs.append(divide(g - shift - xhat * slope, root))
            weight_terms[c].append(dys[i] * xhat)
            bias_terms[c].append(dys[i])
    store(dx, dxs)
    store(dweight, map(total, weight_terms))
    if dbias is not None:
        store(dbias, map(total, bias_terms))
