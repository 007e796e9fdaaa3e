"""The seeded values that fill a case's tensors."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from nativenn._arguments import Shape
from nativenn.check._judging.rounding import Array

_Option = TypeVar("_Option")

VALUES = {
    "normal": "normal draws",
    "integers": "small integers, which tie and add up exactly",
    "sparse": "mostly zeros, so that a few terms make up each sum",
    "spread": "magnitudes from 1e-7 to 1e3",
    "extreme": "magnitudes near the ends of the type's range",
    "offset": "normal draws around a large mean",
    "special": "normal draws with NaN, infinities and zeros among them",
    "masked": "normal draws with many of them replaced by -inf",
    "masked runs": "normal draws with long runs of -inf, as padding and causal masks leave",
    "negative": "values below zero only",
    "last NaN": "normal draws, of which the last is NaN",
    "many NaNs": "normal draws, of which a tenth are NaN",
    "last largest": "normal draws, of which the last is 1000",
    "constant": "one value throughout, which makes a plain running sum drift",
}


def pick(rng: np.random.Generator, options: Sequence[_Option]) -> _Option:
    """Return one of ``options`` as it is, where ``rng.choice`` would make an array of them."""
    return options[int(rng.integers(len(options)))]


class Draw:
    """Makes the tensors of one case.

    In an operation that ``mixes`` many inputs into each output, special values are few and extreme
    ones share a scale. Otherwise every output would be NaN, or have a single term that counts.
    """

    def __init__(self, rng: np.random.Generator, dtype: str, values: str, mixes: bool) -> None:
        self.rng, self.dtype, self.values, self._mixes = rng, np.dtype(dtype), values, mixes

    def __call__(self, shape: Shape, values: str | None = None) -> Array:
        """Return a tensor of the case's kind of values, or of the kind named."""
        count = math.prod(shape)
        kind = (values or self.values).lower().replace(" ", "_")
        return self.cast(getattr(self, f"_{kind}")(count).reshape(shape))

    def cast(self, array: Any) -> Array:
        """Return ``array`` in the case's type."""
        return np.asarray(array, self.dtype, order="C")

    def tame(self, shape: Shape) -> Array:
        """Return a tensor of the case's values if they are moderate, and else of normal draws."""
        wild = self.values in ("extreme", "offset", "masked", "masked runs")
        return self(shape, "normal" if wild else None)

    def scalar(self, value: float) -> float:
        """Return ``value``, made whole in a case of integers so that the case stays exact."""
        return math.copysign(math.ceil(abs(value)), value) if self.values == "integers" else value

    def positions(self, shape: Shape, limit: int, dtype: str) -> Array:
        """Return labels or indices below ``limit``. Of several, the last is the largest allowed."""
        top = min(limit, np.iinfo(dtype).max + 1)
        positions = np.asarray(self.rng.integers(0, top, shape).astype(dtype))
        if positions.size > 1:
            positions.flat[-1] = top - 1
        if positions.size > 2:
            positions.flat[-2] = 0
        return positions

    def _normal(self, count: int) -> Array:
        return self.rng.standard_normal(count)

    def _integers(self, count: int) -> Array:
        return self.rng.integers(-3, 4, count)

    def _distinct(self, count: int) -> Array:
        return self.rng.permutation(count) / 8 - count / 16

    def _sparse(self, count: int) -> Array:
        return np.where(self.rng.random(count) < 0.12, self._normal(count), 0.0)

    def _spread(self, count: int) -> Array:
        # Most lie where exponentials saturate, overflow and switch from one formula to another.
        low = np.where(self.rng.random(count) < 0.3, -7.0, -0.5)
        return np.copysign(10 ** self.rng.uniform(low, 3.0), self._normal(count))

    def _extreme(self, count: int) -> Array:
        top = np.finfo(self.dtype).maxexp
        if self._mixes:
            return self._normal(count) * 2.0 ** (pick(self.rng, (-1, 1)) * (top // 4))
        reach = np.where(self.rng.random(count) < 0.5, top // 3, top)
        return np.ldexp(self.rng.uniform(-0.99, 0.99, count), self.rng.integers(-reach, reach + 1))

    def _offset(self, count: int) -> Array:
        return self._normal(count) + pick(self.rng, (-1000.0, 1000.0, -3e4))

    def _special(self, count: int) -> Array:
        values = self._normal(count)
        specials = np.array([np.nan, np.nan, np.inf, -np.inf, 0.0, -0.0])
        if not self._mixes:
            where = np.flatnonzero(self.rng.random(count) < 0.4)
        elif count and self.rng.random() < 0.75:
            where = self.rng.integers(0, count, 1 + min(count // 100, 4))
            where[0] = pick(self.rng, (0, count - 1, where[0], where[0]))
            specials = specials[1:4]
        else:
            return values
        values[where] = self.rng.choice(specials, where.size)
        return values

    def _masked(self, count: int) -> Array:
        share = pick(self.rng, (0.2, 0.5, 0.9))
        return np.where(self.rng.random(count) < share, -np.inf, self._normal(count))

    def _masked_runs(self, count: int) -> Array:
        run = pick(self.rng, (80, 150))
        return np.where(np.arange(count) // run % 2 == 0, -np.inf, self._normal(count))

    def _negative(self, count: int) -> Array:
        return -np.abs(self._normal(count))

    def _last_nan(self, count: int) -> Array:
        return np.append(self._normal(count), np.nan)[1:]

    def _many_nans(self, count: int) -> Array:
        return np.where(self.rng.random(count) < 0.1, np.nan, self._normal(count))

    def _last_largest(self, count: int) -> Array:
        return np.append(self._normal(count), 1000.0)[1:]

    def _constant(self, count: int) -> Array:
        return np.full(count, self.rng.uniform(0.1, 0.9))
