"""The error of each element-wise function, and what a chain of them makes of it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nativenn.check._cases._operation import vectorised
from nativenn.check._judging.rounding import EXP, Array, Rounding, size
from nativenn.traits._functions import FUNCTIONS


def _periodic(r: Rounding, result: Array, x: Array) -> Array:
    # Taking whole turns off x leaves an absolute error, which stays when the result is near 0.
    return r.steps(EXP, np.maximum(size(result), np.minimum(size(x), 1)))


def _sigmoid(r: Rounding, result: Array, x: Array) -> Array:
    # Scaling the exponent, as for exp2, rounds it, and exp turns that into |x| units.
    return r.steps(EXP + np.clip(-2 * np.nan_to_num(x), 0, 2000), size(result))


def _in_tail(r: Rounding, magnitude: Array, x: Array) -> Array:
    # In the lower tail of the normal distribution, each rounding of x / sqrt(2) costs x * x units.
    # There its mass may be flushed to 0 before x multiplies it.
    below = np.clip(np.nan_to_num(x), -40, 0)
    return r.steps(EXP + 2 + 3 * below**2, magnitude) + r.tiny * size(below)


def _gelu_grad(r: Rounding, result: Array, x: Array, d: Array) -> Array:
    # The two terms of the slope cancel near -0.75, where neither exceeds the bell curve.
    near = np.clip(np.nan_to_num(x), -40, 40)
    terms = np.where(near < 0, np.exp(-near * near / 2) * (0.5 - 0.4 * near), 1.13)
    bound = _in_tail(r, terms, x) * size(d) + r.steps(1, size(result))
    return np.where(np.isinf(d) & (near < 0), np.inf, bound)


def _power(r: Rounding, result: Array, x: Array, y: Array) -> Array:
    # Repeated products lose a unit each, and exp(y * log(x)) those of its exponent.
    return r.steps(EXP + size(y) + 4 * size(y * np.log(size(x))), size(result))


def _slope(r: Rounding, z: Array, d: Array, factor: Array) -> Array:
    """Bound ``d`` times a quadratic in ``z`` whose absolute terms add up to ``factor``."""
    bound = r.steps(4, size(d) * factor, peak=factor) + r.tiny * (size(d) + size(z))
    # Equal formulas disagree on whether an infinite operand gives infinity or NaN.
    return np.where(np.isinf(z) | np.isinf(d), np.inf, bound)


# The functions that may lose more than `EXP` units of their result.
_ILL_CONDITIONED: dict[str, Callable[..., Array]] = {
    "sin": _periodic,
    "cos": _periodic,
    "sigmoid": _sigmoid,
    "gelu": lambda r, result, x: _in_tail(r, size(result), x),
    "gelu_grad": _gelu_grad,
    "power": _power,
    "sigmoid_grad": lambda r, _, z, d: _slope(r, z, d, size(z) * (1 + size(z))),
    "tanh_grad": lambda r, _, z, d: _slope(r, z, d, 1 + size(z) ** 2),
}


def function_error(r: Rounding, function: str, operands: Sequence[Array], result: Array) -> Array:
    """Bound the error of ``result = function(*operands)``, for exact operands."""
    if function in _ILL_CONDITIONED:
        return _ILL_CONDITIONED[function](r, result, *operands)
    rounds = FUNCTIONS[function].rounds
    if rounds == "never":
        return np.zeros(())
    return r.steps(1 if rounds == "once" else EXP, size(result))


class _Interval(NamedTuple):
    """Where each element of one of a chain's values lies, in any backend that rounds correctly."""

    exact: Array
    low: Array
    high: Array
    open: Array
    """Where it may be anything, NaN included. Elsewhere, NaN at both ends stands for NaN."""

    @property
    def width(self) -> Array:
        return size(self.high - self.low)

    def points(self) -> Array:
        """Return, along a new first axis, the values at which a function of it has its extremes."""
        if self.low is self.high:
            return self.exact[None]
        points = [self.low, self.high]
        # Kinks, steps and poles lie at 0, and the sign of a zero that is computed is free.
        spans = (self.low <= 0) & (self.high >= 0)
        if spans.any():
            points += [np.where(spans, zero, self.low) for zero in (0.0, -0.0)]
        return np.stack(points)


def _meet(a: _Interval, b: _Interval) -> Array:
    return np.asarray((a.low <= b.high) & (b.low <= a.high) & (a.width + b.width > 0))


def _power_jumps(x: _Interval, y: _Interval) -> Array:
    """A negative base asks whether ``y`` is whole, and a wild exponent whether ``x`` is 1."""
    return np.asarray(((x.low < 0) & (y.width > 0)) | ((x.width > 0) & ~np.isfinite(y.exact)))


def _between_ends(x: _Interval, most: float) -> Array:
    """GELU and its slope turn only within 1.5 of 0, and neither has a second derivative above 1."""
    return np.where((x.low < 1.5) & (x.high > -1.5), np.minimum(x.width**2 / 8, most), 0.0)


# How far a function may go, between `_Interval.points`, beyond its values at them.
_OVERSHOOT: dict[str, Callable[..., Array]] = {
    "sin": lambda x: np.minimum(x.width**2 / 8, 2),
    "cos": lambda x: np.minimum(x.width**2 / 8, 2),
    "gelu": lambda x: _between_ends(x, 0.17),
    "gelu_grad": lambda x, d: _between_ends(x, 0.13) * (size(d.exact) + d.width),
    "sigmoid_grad": lambda z, d: z.width**2 / 4 * (size(d.exact) + d.width),
    "equal": lambda a, b: np.where(_meet(a, b), np.inf, 0.0),
    "power": lambda x, y: np.where(_power_jumps(x, y), np.inf, 0.0),
}


def _step(r: Rounding, function: str, operands: Sequence[_Interval]) -> _Interval:
    evaluate, count = vectorised().elementwise, len(operands)
    exact = evaluate(function, [operand.exact for operand in operands])
    # Each operand's points get an axis of their own, so one call evaluates all combinations.
    points = [
        np.expand_dims(operand.points(), [axis for axis in range(count) if axis != i])
        for i, operand in enumerate(operands)
    ]
    corners, axes = evaluate(function, points), tuple(range(count))
    # The second half is for the rounding of this very calculation.
    error = 2 * function_error(r, function, points, corners)
    if FUNCTIONS[function].rounds != "freely":
        flushed = np.where(np.abs(corners) < r.tiny, np.abs(corners), 0.0)
        error = np.where(corners == 0, 0.0, np.maximum(error, flushed))
    overshoot = _OVERSHOOT[function](*operands) if function in _OVERSHOOT else 0.0
    low, high = (corners - error).min(axes) - overshoot, (corners + error).max(axes) + overshoot

    unknown = np.zeros(low.shape, bool)
    if not np.isfinite(high - low).all():
        # NaN and infinity are certain if every point gives them, but an overflow never is.
        certain = np.isnan(corners).all(axes) & np.isnan(exact) & np.isfinite(overshoot)
        certain |= (low == high) & ~np.all(
            np.broadcast_arrays(*(np.isfinite(operand.exact) for operand in operands)), 0
        )
        unknown = ~(np.isfinite(high - low) | certain)
    for operand in operands:
        unknown = unknown | operand.open
    return _Interval(exact, low, high, unknown)


def chain_errors(
    r: Rounding, steps: Sequence[Sequence[Any]], inputs: Sequence[Array], numbers: Sequence[int]
) -> list[Array]:
    """Bound the errors of the values with these ``numbers``, however many steps are rounded.

    A step's operands are intervals, and so is its result: the range of the function over them,
    widened by its own error. It is open where a step may overflow, or cross a pole or the edge of
    a function's domain. Where a comparison may flip, it spans both outcomes.
    """
    shape = np.broadcast_shapes(*(t.shape for t in inputs))
    flat = [(t if t.size == 1 else np.broadcast_to(t, shape)).reshape(-1) for t in inputs]
    values = [_Interval(t, t, t, np.zeros((), bool)) for t in flat]
    for function, *operands in steps:
        values.append(_step(r, function, [values[i] for i in operands]))
    errors = []
    for exact, low, high, unknown in (values[number] for number in numbers):
        error = np.where(unknown, np.inf, np.maximum(size(high - exact), size(exact - low)))
        errors.append(error.reshape(() if error.size == 1 else shape))
    return errors
