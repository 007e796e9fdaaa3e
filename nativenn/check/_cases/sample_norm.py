"""Cases for layer, RMS and group normalisation."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from nativenn._arguments import Shape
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
from nativenn.check._cases.fixed import sample_norm as fixed
from nativenn.check._judging.rounding import Array, Rounding, finite
from nativenn.traits._kernel import Arguments


def _rows(rng: np.random.Generator) -> Iterator[Params]:
    few = deal(rng, (1, 2, 3, 7))
    shapes: list[Shape] = [(next(few), n) for n in (*around(2, 8, 16, 32, 64), 130)]
    shapes += [(5,), (0, 3), (3, 0), (2, 3, 5), (2, 1, 3, 4), (1031, 3), (3, 4099), (131, 530)]
    yield from ({"shape": shape} for shape in shapes)
    for shape in ((2**16, 2), (1, 2**17)):
        yield {"shape": shape, "values": "constant", "dtype": "float32"}


def _groups(rng: np.random.Generator) -> Iterator[Params]:
    few = deal(rng, (1, 2, 3))
    planes: list[Shape] = [(), (0,), (3, 5), (2, 3, 4), *((n,) for n in around(2, 8, 16, 32))]
    for plane in planes:
        groups = next(few)
        yield {"shape": (next(few), groups * next(few), *plane), "groups": groups}
    yield from ({"shape": shape, "groups": 1} for shape in ((0, 3, 2), (2, 0, 3), (2, 67)))
    yield from ({"shape": shape, "groups": 3} for shape in ((531, 6), (5, 18, 27, 29)))
    for shape in ((2**16, 2), (1, 2, 2**16)):
        yield {"shape": shape, "groups": 1, "values": "constant", "dtype": "float32"}


def _operands(draw: Draw, shape: Shape, options: Arguments) -> Arguments:
    x = draw(shape)
    if draw.values == "constant":
        # Two values in turn give equal squared deviations, whose sum can drift too.
        x[..., ::2] += 0.7
    return {"x": x, "weight": draw.tame(shape[1:2] if "groups" in options else shape[-1:])}


def _forward(op: str, draw: Draw, shape: Shape, **options: Any) -> Arguments:
    operands = _operands(draw, shape, options)
    bias = None if op == "rms_norm" else draw.tame(operands["weight"].shape)
    return operands | given(bias=bias) | options


def _backward(draw: Draw, shape: Shape, **options: Any) -> Arguments:
    return {"dy": draw.tame(shape)} | _operands(draw, shape, options) | options


def _grouped(
    build: Callable[..., Arguments], draw: Draw, shape: Shape, groups: int, **options: Any
) -> Arguments:
    return build(draw, shape, groups=groups, **options)


def _over_dy(op: str, arguments: Arguments, name: str) -> tuple[Array, ...]:
    sums = (np.empty_like(arguments["weight"]) for _ in range(1 if op == "rms_norm" else 2))
    return arguments[name], *sums


class _Sets:
    """A call's sets, laid out as ``(samples, groups, channels, plane)``, and their statistics."""

    def __init__(self, op: str, r: Rounding, call: SimpleNamespace) -> None:
        shape = call.x.shape
        if op == "group_norm":
            self._shape = (shape[0], call.groups, shape[1] // call.groups, math.prod(shape[2:]))
        else:
            self._shape = (math.prod(shape[:-1]), 1, shape[-1], 1)
        self._r, self._count = r, max(math.prod(self._shape[2:]), 1)
        x = self.elements(call.x)
        mean = 0.0 if op == "rms_norm" else self.average(x)
        var = self.average((x - mean) ** 2)
        self.inv = 1 / np.sqrt(var + call.eps)
        self.xhat = (x - mean) * self.inv
        # A kernel may work on x as it is while the mean is within a few deviations of zero.
        # Beyond that, only float64 has the digits to spare.
        offset = np.minimum(np.abs(mean) * self.inv, 8)
        centred = op != "rms_norm"
        shift = self.average_error(np.abs(self.xhat) + offset, offset) if centred else 0.0
        shift += (self._count + 4) * 2.0**-53 * np.abs(mean) * self.inv
        self.inv_error = (self.average_error(var, var, 8) * self.inv**2 + shift**2) / 2 + 4 * r.unit
        """Relative to `inv`."""
        self.xhat_error = shift + np.abs(self.xhat) * self.inv_error

    def elements(self, t: Array) -> Array:
        return finite(t).reshape(self._shape)

    def channels(self, vector: Array) -> Array:
        return finite(vector).reshape(*self._shape[1:3], 1)

    def average(self, terms: Array) -> Array:
        """Return the mean of each set. One that is constant may be given as a single term."""
        every = np.broadcast_to(terms, self._shape)
        return np.asarray(every.sum((2, 3), keepdims=True) / self._count)

    def average_error(self, magnitudes: Array, mean: Array, extra: int = 4) -> Array:
        n = self._count
        return self._r.sum(n, self.average(magnitudes) * n, mean * n, extra) / n

    def channel_sum_error(self, terms: Array, errors: Array | float = 0.0) -> Array:
        """Bound the sum of each channel's ``terms``, which have these ``errors`` already."""
        magnitude, total, inherited = (
            np.broadcast_to(t, self._shape).sum((0, 3)).ravel()
            for t in (np.abs(terms), terms, errors)
        )
        return np.asarray(
            self._r.sum(self._shape[0] * self._shape[3], magnitude, total) + inherited
        )


def _forward_bound(op: str, r: Rounding, call: SimpleNamespace, want: Outputs) -> Array:
    sets = _Sets(op, r, call)
    weight = np.abs(sets.channels(call.weight))
    bias = 0.0 if op == "rms_norm" else np.abs(sets.channels(call.bias))
    bound = sets.xhat_error * weight + r.steps(4, np.abs(sets.xhat) * weight + bias)
    return np.reshape(bound, call.x.shape)


def _backward_bound(op: str, r: Rounding, call: SimpleNamespace, want: Outputs) -> Outputs:
    sets = _Sets(op, r, call)
    dy, xhat, error = sets.elements(call.dy), sets.xhat, sets.xhat_error
    g = dy * sets.channels(call.weight)
    slope = sets.average(g * xhat)
    slope_error = sets.average_error(np.abs(g * xhat), slope) + sets.average(np.abs(g) * error)
    terms = np.abs(g) + np.abs(xhat * slope)
    inner = np.abs(xhat) * slope_error + error * np.abs(slope)
    if op != "rms_norm":
        shift = sets.average(g)
        terms += np.abs(shift)
        inner += sets.average_error(np.abs(g), shift)
    dx = sets.inv * (inner + r.steps(6, terms) + terms * sets.inv_error)
    return {
        "out[0]": np.reshape(dx + r.tiny, call.x.shape),
        "out[1]": sets.channel_sum_error(dy * xhat, np.abs(dy) * error),
        "out[2]": sets.channel_sum_error(dy),
    }


def _function(op: str, run: Caller, call: SimpleNamespace, x: Array) -> object:
    bias = None if op == "rms_norm" else call.weight
    others = given(bias=bias, groups=getattr(call, "groups", None))
    return run(op, x, call.weight, eps=call.eps, **others)


def _passes(op: str) -> tuple[OperationCases, OperationCases]:
    grouped = op == "group_norm"
    builds: tuple[Callable[..., Arguments], ...] = partial(_forward, op), _backward
    forward, backward = (partial(_grouped, build) if grouped else build for build in builds)
    operation = partial(
        OperationCases,
        grid=crossed(_groups if grouped else _rows, {}, {}, {"eps": 1e-12}, {"eps": 0.5}),
        timed=(
            [{"shape": (2, 128, 7, 7), "groups": 8}, {"shape": (8, 64, 56, 56), "groups": 32}]
            if grouped
            else [{"shape": (64, 256)}, {"shape": (1024, 768)}]
        ),
        values=("offset", "special", "offset", "sparse", "extreme"),
        rearranges=True,
        fixed=fixed.groups if grouped else fixed.rows,
    )
    return (
        operation(op, forward, bound=partial(_forward_bound, op), in_place=("x",)),
        operation(
            f"{op}_backward",
            backward,
            bound=partial(_backward_bound, op),
            in_place=("dy",),
            out_over=partial(_over_dy, op),
            derivative=Derivative(partial(_function, op), "dy", lambda call: call.x, "out[0]"),
        ),
    )


OPERATIONS = (*_passes("layer_norm"), *_passes("rms_norm"), *_passes("group_norm"))
