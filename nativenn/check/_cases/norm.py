"""Cases for batch normalisation."""

import math
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from nativenn._arguments import Shape
from nativenn.check._cases import _channels_last as last
from nativenn.check._cases._covering import each, together
from nativenn.check._cases._draw import Draw
from nativenn.check._cases._operation import (
    Caller,
    Derivative,
    OperationCases,
    Outputs,
    Params,
    around,
    crossed,
    deal,
    given,
)
from nativenn.check._cases.fixed import norm as fixed
from nativenn.check._cases.fixed.channels_last import CLIPS, RELU, RESIDUALS
from nativenn.check._judging.rounding import Array, Rounding, size
from nativenn.traits._kernel import Arguments


def _batches(rng: np.random.Generator) -> Iterator[Params]:
    few = deal(rng, (1, 2, 3, 5))
    shapes: list[Shape] = [(next(few) + 1, c) for c in (*around(2, 8, 16), 33, 67)]
    shapes += [(next(few), next(few), n) for n in (*around(2, 8, 16, 32), 67, 130)]
    shapes += [(0, 3), (2, 0, 3), (2, 3, 0), (1, 3), (3, 3, 3), (2, 3, 4, 5), (2, 2, 3, 4, 5)]
    shapes += [(1031, 3), (2, 3, 1031), (131, 530), (5, 19, 27, 29), (2, 2, 35_003), (67, 33, 7, 7)]
    yield from ({"shape": shape} for shape in shapes)
    yield {"shape": (9, 35, 57, 59), "values": "offset", "dtype": "float32"}
    for shape in ((2**17, 2), (1, 2, 2**18)):
        yield {"shape": shape, "values": "constant", "dtype": "float32"}


def _others(x: Array) -> Shape:
    return (0, *range(2, x.ndim))


def _count(x: Array) -> int:
    return max(math.prod(x.shape[i] for i in _others(x)), 1)


def _per_channel(vector: Array, x: Array) -> Array:
    return vector.reshape(vector.shape + (1,) * (x.ndim - 2))


def _batch(draw: Draw, shape: Shape) -> Array:
    x = draw(shape)
    if draw.values == "constant":
        # Two values in turn give equal squared deviations, whose sum can drift too.
        np.moveaxis(x, 0 if len(shape) == 2 else -1, 0)[::2] += 0.7
    return x


def _statistics(draw: Draw, shape: Shape, own: bool, unit_weight: bool) -> Arguments:
    """Return a batch and statistics: its ``own``, or others close by, as running ones are."""
    x = _batch(draw, shape)
    finite = np.where(np.isfinite(x), x, 0).astype(np.float64)
    mean = finite.sum(_others(x)) / _count(x)
    var = ((finite - _per_channel(mean, x)) ** 2).sum(_others(x)) / _count(x)
    if not own:
        mean += draw(mean.shape, "normal") * np.sqrt(var) / 2
        var *= draw.rng.uniform(0.5, 2, var.shape)
    weight = draw.cast(np.ones(var.shape)) if unit_weight else draw.tame(var.shape)
    return {"x": x, "mean": draw.cast(mean), "var": draw.cast(var), "weight": weight}


def _norm(draw: Draw, shape: Shape, unit_weight: bool = False, **options: Any) -> Arguments:
    return _statistics(draw, shape, False, unit_weight) | {"bias": draw.tame(shape[1:2])} | options


def _backward(draw: Draw, shape: Shape, unit_weight: bool = False, **options: Any) -> Arguments:
    own = options.get("training", True)
    return {"dy": draw.tame(shape)} | _statistics(draw, shape, own, unit_weight) | options


def _moments_bound(r: Rounding, call: SimpleNamespace, want: Outputs) -> Outputs:
    x, n, mean, var = call.x, _count(call.x), size(want["out[0]"]), size(want["out[1]"])
    magnitude = size(x).sum(_others(x))
    # Deviations are taken from a rounded mean. That adds the square of its error to a two-pass
    # variance, and a few times the product with the deviation to a running one.
    shift = r.sum(n, magnitude, mean * n, extra=4) / n
    centring = shift**2 + 8 * r.unit * mean * np.sqrt(var)
    return {"out[0]": shift, "out[1]": r.sum(n, var * n, var * n, extra=8) / n + centring}


def _normalised(r: Rounding, call: SimpleNamespace) -> tuple[Array, Array]:
    """Return ``1 / sqrt(var + eps)``, and the size of the terms of the normalised input.

    A kernel may scale ``x`` and the mean before it subtracts them, as long as the mean is within a
    few deviations of zero. Beyond that, only float64 has the digits to spare.
    """
    inverse, mean = (_per_channel(v, call.x) for v in (1 / np.sqrt(call.var + call.eps), call.mean))
    spare = 8 if r.single else np.inf
    terms = size((call.x - mean) * inverse) + 2 * np.minimum(size(mean * inverse), spare)
    return size(inverse), terms


def _norm_bound(r: Rounding, call: SimpleNamespace, want: Outputs) -> Array:
    weight, bias = (_per_channel(size(v), call.x) for v in (call.weight, call.bias))
    return r.steps(10, _normalised(r, call)[1] * weight + bias)


def _backward_bound(r: Rounding, call: SimpleNamespace, want: Outputs) -> Outputs:
    x, dy, n = call.x, size(call.dy), _count(call.x)
    inverse, xhat = _normalised(r, call)
    dweight = r.sum(n, (dy * xhat).sum(_others(x)), want["out[1]"], extra=10)
    dbias = r.sum(n, dy.sum(_others(x)), want["out[2]"])
    inner = r.steps(12, dy)
    if call.training:
        slope = _per_channel(dweight + r.steps(20, size(want["out[1]"])), x)
        inner = (
            inner + (_per_channel(dbias + r.steps(12, size(want["out[2]"])), x) + xhat * slope) / n
        )
    dx = inner * inverse * _per_channel(size(call.weight), x) + r.tiny
    return {"out[0]": dx, "out[1]": dweight, "out[2]": dbias}


def _forward(run: Caller, call: SimpleNamespace, x: Array) -> object:
    mean, var = run("batch_moments", x) if call.training else (call.mean, call.var)
    return run("batch_norm", x, mean, var, call.weight, np.ones_like(call.weight), eps=call.eps)


def _batches_nhwc(rng: np.random.Generator) -> Iterator[Params]:
    for params in _batches(rng):
        n, c, *spatial = params["shape"]
        yield params | {"shape": (n, *spatial, c)}


def _norm_nhwc(
    draw: Draw, shape: Shape, unit_weight: bool = False, residual: bool = False, **options: Any
) -> Arguments:
    arguments = last.moved(_norm(draw, (shape[0], shape[-1], *shape[1:-1]), unit_weight, **options))
    return arguments | given(residual=draw.tame(shape) if residual else None)


def _backward_nhwc(
    draw: Draw, shape: Shape, unit_weight: bool = False, **options: Any
) -> Arguments:
    first = (shape[0], shape[-1], *shape[1:-1])
    y = np.clip(3 * draw.tame(shape), *options["clip"]) if "clip" in options else None
    return last.moved(_backward(draw, first, unit_weight, **options)) | given(y=y)


def _norm_nhwc_bound(r: Rounding, call: SimpleNamespace, want: Outputs) -> Array:
    bound = np.moveaxis(_norm_bound(r, last.as_first(call), want), 1, -1)
    if call.residual is not None:
        bound = bound + r.steps(10, size(call.residual))
    return np.asarray(bound + last.clip_rounding(r, call))


def _unclipped(call: SimpleNamespace, t: Array) -> Array:
    """Return ``t`` with zeros where the forward pass has clipped."""
    if call.y is None:
        return t
    return np.where((call.y <= call.clip[0]) | (call.y >= call.clip[1]), 0.0, t)


def _backward_nhwc_bound(r: Rounding, call: SimpleNamespace, want: Outputs) -> Outputs:
    bounds = _backward_bound(r, last.as_first(call, dy=_unclipped(call, call.dy)), want)
    return bounds | {"out[0]": np.moveaxis(bounds["out[0]"], 1, -1)}


def _forward_nhwc(run: Caller, call: SimpleNamespace, x: Array) -> object:
    rows = x.reshape(-1, x.shape[-1])
    mean, var = run("batch_moments", rows) if call.training else (call.mean, call.var)
    y = run("batch_norm_nhwc", x, mean, var, call.weight, np.ones_like(call.weight), eps=call.eps)
    return _unclipped(call, y)


def _dx_over_dy(arguments: Arguments, name: str) -> tuple[Array, Array, Array]:
    return arguments[name], np.empty_like(arguments["mean"]), np.empty_like(arguments["mean"])


_EPSILONS: tuple[Params, ...] = ({}, {}, {"eps": 1e-3}, {"eps": 0.5})
_WEIGHTS = each("unit_weight", None, True)  # as in a new layer, or one that is not affine
_MODES = each("training", None, False)
_TIMED_NHWC = ({"shape": (64, 256)}, {"shape": (8, 56, 56, 64)} | RELU)
_norm_operation = partial(
    OperationCases,
    timed=({"shape": (64, 256)}, {"shape": (8, 64, 56, 56)}),
    values=("offset", "special", "offset", "sparse", "extreme"),
    rearranges=True,
)

OPERATIONS = (
    _norm_operation(
        "batch_moments",
        lambda draw, shape: {"x": _batch(draw, shape)},
        _batches,
        _moments_bound,
        fixed=fixed.batches,
    ),
    _norm_operation(
        "batch_norm",
        _norm,
        crossed(_batches, *_EPSILONS),
        _norm_bound,
        in_place=("x",),
        fixed=partial(fixed.batches, [{}], _EPSILONS[1:], _WEIGHTS),
    ),
    _norm_operation(
        "batch_norm_backward",
        _backward,
        crossed(crossed(_batches, *_EPSILONS), {}, {}, {"training": False}),
        _backward_bound,
        fixed=partial(fixed.batches, _MODES, _EPSILONS[1:3], _WEIGHTS),
        derivative=Derivative(_forward, "dy", lambda call: call.x, "out[0]"),
    ),
    _norm_operation(
        "batch_norm_nhwc",
        _norm_nhwc,
        crossed(crossed(_batches_nhwc, *_EPSILONS), *together(RESIDUALS, CLIPS)),
        _norm_nhwc_bound,
        timed=_TIMED_NHWC,
        in_place=("x", "residual"),
        out_over=dict.get,
        fixed=partial(fixed.batches_nhwc, RESIDUALS, CLIPS, _EPSILONS[1:3], _WEIGHTS),
    ),
    _norm_operation(
        "batch_norm_nhwc_backward",
        _backward_nhwc,
        crossed(crossed(_batches_nhwc, *_EPSILONS), *together([{}, *_MODES], CLIPS)),
        _backward_nhwc_bound,
        timed=_TIMED_NHWC,
        in_place=("dy",),
        out_over=_dx_over_dy,
        fixed=partial(fixed.batches_nhwc, _MODES, CLIPS, _EPSILONS[1:3], _WEIGHTS),
        derivative=Derivative(_forward_nhwc, "dy", lambda call: call.x, "out[0]"),
    ),
)
