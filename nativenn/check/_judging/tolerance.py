"""Bounds that follow from a precision, measured on the reference.

A probe runs the reference with its values rounded to a coarse grid. Independent roundings then
combine as a root sum of squares, and like ones add up, just as in a kernel.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from nativenn.check._judging.rounding import Array, size


@dataclass(frozen=True)
class Precision:
    """A number format that inputs, results and a kernel's stored steps may be rounded to."""

    unit: float
    """The largest relative error of one rounding."""
    normal: float
    """The smallest normal number."""
    largest: float
    negligible: float
    """An absolute error that underflow explains. Only float16 must keep its subnormals."""

    @property
    def low(self) -> bool:
        """Whether it is coarser than the float32 in which sums are kept."""
        return self.unit > 2.0**-24


_FLOAT32_RANGE = 2.0**-126, 3.38e38, 2.0**-120
PRECISIONS = {
    "float64": Precision(2.0**-53, 2.0**-1022, 1.79e308, 2.0**-1016),
    "float32": Precision(2.0**-24, *_FLOAT32_RANGE),
    "tf32": Precision(2.0**-11, *_FLOAT32_RANGE),
    "float16": Precision(2.0**-11, 2.0**-14, 65504.0, 2.0**-23),
    "bfloat16": Precision(2.0**-8, *_FLOAT32_RANGE),
}
CHOICES = (None, "float32", "tf32", "float16", "bfloat16")
"""What ``precision`` may be."""

# A probe's grid is this much coarser than the precision's, so that a few probes reach further than
# any honest error, and cross each jump, as of a maximum, that an honest kernel may cross.
_COARSER = 4
_MARGIN = 1.25
# Errors all over a result may be this many times those of rounding to the nearest. A kernel that
# truncates its weights and its result needs about 2.6.
_OVERALL = 3.2
_FEWEST_PROBES, _MOST_PROBES, _EVIDENCE = 3, 96, 32
_EXPONENT_BITS = 0x7FF << 52
# Values are rounded this many at a time, so that the steps stay in the cache.
_CACHED = 8192


def lower_precision_advice(name: str) -> str:
    """Return what a report says of errors that a lower precision explains."""
    also = " or float16" if name == "tf32" else ""
    return (
        f"the errors look like those of {name}{also}; "
        f"if the kernel computes in that, check it with precision={name!r}"
    )


def apparent_precision(got: Array, want: Array, own: str) -> str | None:
    """Name a precision below ``own`` whose rounding is about as large as a result's errors."""
    both = np.isfinite(got) & np.isfinite(want)
    scale = size(want).max(initial=0.0)
    errors, answers = (got - want)[both] / scale, want[both] / scale
    if 4 * np.count_nonzero(errors) < np.count_nonzero(answers):
        return None
    relative = np.linalg.norm(errors) / np.linalg.norm(answers)
    for name in ("tf32", "bfloat16"):
        unit = PRECISIONS[name].unit
        if unit > PRECISIONS[own].unit and unit / 8 < relative < 2 * unit:
            return name
    return None


class Grid:
    """Rounds to numbers with few digits, which lie at a random offset from a format's own.

    Equal values stay equal, order and zeros are kept, and a second rounding changes nothing.
    """

    def __init__(self, precision: Precision, unit: float, rng: np.random.Generator) -> None:
        # With one spacing, a product with a constant would round the same way at every offset.
        self._step, self._offset = _COARSER * unit * rng.uniform(0.85, 1.15), rng.random()
        self._normal = precision.normal

    def __call__(self, values: Array) -> Array:
        """Return float64 ``values``, rounded."""
        flat, rounded = np.ravel(values), np.empty(values.size)
        for start in range(0, flat.size, _CACHED):
            rounded[start : start + _CACHED] = self._round(flat[start : start + _CACHED])
        return rounded.reshape(values.shape)

    def _round(self, values: Array) -> Array:
        absolute = np.abs(values, dtype=np.float64)
        power_of_two = (absolute.view(np.int64) & _EXPONENT_BITS).view(np.float64)
        spacing = power_of_two.clip(self._normal, 2.0**1023) * (2 * self._step)
        rounded = (np.rint(absolute / spacing + self._offset) - self._offset) * spacing
        return np.asarray(np.maximum(rounded, 0.0) * np.sign(values))


class Noise(Grid):
    """Moves each value by itself, about as far as a grid does.

    A grid seldom parts two values that lie close together, and a kernel's finer one does so more
    often. Scores that nearly tie then get other weights.
    """

    def __init__(self, precision: Precision, unit: float, rng: np.random.Generator) -> None:
        super().__init__(precision, unit, rng)
        self._rng = rng

    def _round(self, values: Array) -> Array:
        return np.asarray(values * (1 + self._step * self._rng.uniform(-0.75, 0.75, values.size)))


def typical_size(values: Array) -> float:
    """Return a magnitude that nine in ten of the finite elements other than zero stay below."""
    sizes = size(values.reshape(-1)[:: values.size // 8192 | 1])
    sizes = sizes[sizes > 0]
    return float(np.sort(sizes)[sizes.size * 9 // 10]) if sizes.size else 0.0


class Tolerance:
    """How far each element of one result may be from ``want``. Each measurement widens it."""

    def __init__(self, want: Array, unit: float, least: Array | float = 0.0) -> None:
        """``unit`` is 0 for integers. ``least`` is an error that is allowed in any case."""
        self.want, self._unit = want, unit
        # The standard deviation of an honest error, as far as it is known without probes.
        self._deviation = unit / 2 * size(want)
        self.bound = np.asarray(np.maximum(2 * _COARSER * self._deviation, least))
        self._least = least
        self._squares, self._probes = np.zeros(()), 0

    def allow(self, deviation: Array | float) -> None:
        """Allow errors of this standard deviation."""
        self._deviation = np.maximum(self._deviation, deviation)
        self.bound = np.maximum(self.bound, 2 * _COARSER * deviation)

    def allow_steps_of(self, magnitude: float) -> None:
        """Allow for a stored step of this size in every element, as in ``1 + erf(x)``."""
        self.allow(self._unit / 2 * magnitude)

    def leave_open(self, where: Array) -> None:
        """Accept any value for these elements."""
        self.bound = np.where(where, np.inf, self.bound)

    def add_probe(self, result: Array) -> None:
        """Allow as much as a probe has moved the result, and anything where it has no answer."""
        change = self.errors(result)
        self.bound = np.maximum(self.bound, _MARGIN * change)
        self._squares = self._squares + (change / _COARSER) ** 2
        self._probes += 1
        # Wide integers are indices, of which a near tie can give any. Narrow ones are quantised.
        if result.dtype.kind in "iu" and result.itemsize >= 4:
            self.leave_open(change > 0)

    def errors(self, got: Array) -> Array:
        """Return absolute errors, which are infinite where only one side is NaN."""
        errors = np.abs(np.subtract(got, self.want, dtype=np.float64))
        if self.want.dtype.kind != "f":  # float64 cannot tell all large integers apart
            return np.where(got == self.want, 0.0, np.fmax(errors, 1e-9))
        if np.isfinite(errors).all():
            return np.asarray(errors)
        agree = (got == self.want) | (np.isnan(got) & np.isnan(self.want))
        return np.where(agree, 0.0, np.where(np.isnan(errors), np.inf, errors))

    def shares(self, got: Array) -> Array:
        """Return each error as a share of its bound."""
        errors = self.errors(got)
        return np.where((errors == 0) | np.isinf(self.bound), 0.0, errors / self.bound)

    def overall_share(self, got: Array) -> float:
        """Return the root mean square of the errors, as a share of its bound.

        This sees an error that is too small to prove in one element, but is in all of them.
        """
        judged = np.isfinite(self.bound) & np.isfinite(self.want) & (self.bound > 0)
        count = int(judged.sum())
        if count < 4 or self._unit < PRECISIONS["float16"].unit:
            return 0.0
        deviation = np.maximum(self._deviation, np.sqrt(self._squares / max(self._probes, 1)))
        deviation = np.maximum(deviation, self._least / _OVERALL)
        actual = np.linalg.norm((self.errors(got) / self.bound)[judged])
        honest = np.linalg.norm((deviation / self.bound)[judged])
        return float(actual / honest / (_OVERALL + 6 / math.sqrt(count)))


def settle(
    tolerances: Mapping[str, Tolerance], results: Mapping[str, Array], probes: Iterator[None]
) -> float:
    """Return the largest share of a bound that the results use, after as many probes as it takes.

    Each step of ``probes`` widens the tolerances. Most honest results need none. A failure stands
    once further probes have stopped excusing elements, which takes longer if only a few are wrong.
    """
    fewest, stalled = math.inf, 0
    for _ in range(_MOST_PROBES):
        share, wrong = 0.0, 0
        for label, tolerance in tolerances.items():
            shares = tolerance.shares(results[label])
            share = max(share, float(shares.max(initial=0.0)))
            wrong += int((shares > 1).sum())
        if not wrong:
            for label, tolerance in tolerances.items():
                overall = tolerance.overall_share(results[label])
                share = max(share, overall)
                if overall > 1:
                    wrong += tolerance.want.size
        stalled = 0 if wrong < 0.9 * fewest else stalled + 1
        fewest = min(fewest, wrong)
        if not wrong or (stalled >= _FEWEST_PROBES and stalled * wrong >= _EVIDENCE):
            break
        next(probes, None)
    return share
