"""Following rounding errors through the steps of a recurrent layer.

Within a step, errors add up as in the worst case. From step to step that would multiply them by
the absolute row sums of the weight, and soon allow anything, though a real error meets both signs.
So a step's worst errors are given random signs, in several probes, and each probe goes through the
derivative of the later steps. The bound grows only where the layer itself magnifies a change.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from nativenn.check._cases._operation import vectorised
from nativenn.check._judging.propagation import function_error
from nativenn.check._judging.rounding import Array, Rounding, size

_PROBES = 8
# The unit is a probe's mean size. This is four standard deviations if every step rounds its worst.
_MARGIN = 5
# Once a chaotic layer has moved an argument this far, slopes say nothing, so any result passes.
_LINEAR = 0.25


@dataclass(frozen=True)
class Rounded:
    """A matrix with a row for each sample, whose arithmetic keeps track of its errors."""

    r: Rounding
    value: Array
    error: Array
    """The most that this step's rounding has moved it."""
    probes: Array
    """How the earlier steps' rounding might have moved it, along a new first axis."""

    @classmethod
    def exact(cls, r: Rounding, value: Array) -> "Rounded":
        """Return an input."""
        return cls(r, value, np.zeros(value.shape), np.zeros((1, *value.shape)))

    def __add__(self, other: "Rounded") -> "Rounded":
        error = self.error + other.error + self.r.unit * (size(self.value) + size(other.value))
        return Rounded(self.r, self.value + other.value, error, self.probes + other.probes)

    def __sub__(self, other: "Rounded") -> "Rounded":
        return self + Rounded(self.r, -other.value, other.error, -other.probes)

    def __mul__(self, other: "Rounded") -> "Rounded":
        a, b = self.value, other.value
        error = self.error * size(b) + other.error * size(a) + self.r.unit * size(a * b)
        return Rounded(self.r, a * b, error, self.probes * b + other.probes * a)

    def complement(self) -> "Rounded":
        """Return ``1 - self``."""
        return Rounded.exact(self.r, np.ones(self.value.shape)) - self

    def sigmoid(self) -> "Rounded":
        """Return the logistic function of each element."""
        z = vectorised().sigmoid(self.value)
        return self._mapped("sigmoid", z, z * (1 - z))

    def tanh(self) -> "Rounded":
        """Return the hyperbolic tangent of each element."""
        z = np.tanh(self.value)
        return self._mapped("tanh", z, 1 - z * z)

    def _mapped(self, function: str, result: Array, slope: Array) -> "Rounded":
        error = self.error * slope + function_error(self.r, function, [self.value], result)
        probes = np.where(np.abs(self.probes) > _LINEAR, np.inf, self.probes * slope)
        return Rounded(self.r, result, error, probes)

    def plus_product(self, a: "Rounded", weight: "Weight") -> "Rounded":
        """Return ``self + a @ weight``, whose terms may be added in any order."""
        value = self.value + a.value @ weight.value
        magnitude = size(self.value) + size(a.value) @ weight.size
        error = self.error + a.error @ weight.size + self.r.sum(len(weight.size), magnitude, value)
        # One product for all probes reads the weight once.
        moved = np.tensordot(a.probes, weight.value, 1)
        return Rounded(self.r, value, error, self.probes + moved)

    def split(self, count: int) -> list["Rounded"]:
        """Cut the columns into equal parts."""
        fields = (np.split(t, count, -1) for t in (self.value, self.error, self.probes))
        return [Rounded(self.r, *part) for part in zip(*fields, strict=True)]

    def join(self, *others: "Rounded") -> "Rounded":
        """Append the columns of others that are shaped alike."""
        parts = (self, *others)
        value, error = np.hstack([p.value for p in parts]), np.hstack([p.error for p in parts])
        probes = np.concatenate(np.broadcast_arrays(*(p.probes for p in parts)), -1)
        return Rounded(self.r, value, error, probes)

    def bound(self) -> Array:
        """Return how far off each element may be."""
        # Factors in another order may underflow before a large one multiplies them.
        floor = self.r.tiny / self.r.unit
        bound = self.error + _MARGIN * np.abs(self.probes).mean(0) + floor
        return np.where(np.isfinite(self.value), bound, floor)


class Weight:
    """A matrix that many steps multiply by."""

    def __init__(self, value: Array) -> None:
        self.value, self.size = value, size(value)


RoundedStep = Callable[..., tuple[Sequence[Rounded], Sequence[Rounded]]]
"""``step(t, *states)`` returns what the step writes, and the new states."""


def follow(
    step: RoundedStep,
    states: Sequence[Rounded],
    written: Sequence[Array],
    active: Array,
    falling: bool,
) -> list[Array]:
    """Fill ``written`` with the bounds of each step, and return those of the final states.

    ``active`` says which samples have each step. The bounds of the others stay as they are.
    """
    rng, shape = np.random.default_rng(0), (_PROBES, *states[0].value.shape)
    signs = rng.choice([-1.0, 1.0], (len(states), *shape))
    for t in reversed(range(len(active))) if falling else range(len(active)):
        results, news = step(t, *states)
        rows = active[t, :, None]
        for bounds, result in zip(written, results, strict=True):
            np.copyto(bounds[t], result.bound(), where=rows)
        # Half of the probes keep their signs, as the errors of a biased function do.
        signs[:, ::2] = rng.choice([-1.0, 1.0], signs[:, ::2].shape)
        states = [_carried(*each, rows) for each in zip(states, news, signs, strict=True)]
    return [state.bound() for state in states]


def _carried(old: Rounded, new: Rounded, signs: Array, rows: Array) -> Rounded:
    """Return the state for the next step, with this step's errors moved into its probes."""
    # A gradient that has exploded this far may overflow in the next step, in some order of factors.
    error = np.where(size(new.value) > new.r.huge * new.r.unit, np.inf, new.error)
    probes = np.where(rows, new.probes + signs * error, old.probes)
    return Rounded(old.r, np.where(rows, new.value, old.value), old.error, probes)
