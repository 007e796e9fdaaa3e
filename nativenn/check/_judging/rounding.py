"""How far rounding alone can move a result. Every bound of the checker is built from these."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

EXP = 16.0
"""The rounding units allowed for ``exp``, ``log``, ``tanh`` and the logistic function: 8 ULPs,
which is twice what vector maths libraries promise for their faster versions."""

# The longest run of float32 additions that is still a block, and not a drifting sum.
_BLOCK = 512


@dataclass(frozen=True)
class Rounding:
    """The rounding of one call. A bound of infinity means that the contract leaves a value open."""

    unit: float
    """The largest relative error of one operation: half an ULP."""
    tiny: float
    """The smallest normal number. Anything below it may be flushed to zero."""
    huge: float
    """Beyond this, a step on the way to a result may overflow."""
    whole: bool
    """Whether every input is a whole number, so that sums and products are exact."""

    @classmethod
    def of(cls, dtype: np.dtype[Any], whole: bool = False) -> "Rounding":
        """Return the rounding of arithmetic in ``dtype``."""
        info = np.finfo(dtype)
        return cls(float(info.eps) / 2, float(info.tiny), float(info.max) / 2, whole)

    @property
    def single(self) -> bool:
        """Whether the arithmetic is in float32."""
        return self.unit == 2.0**-24

    def steps(self, count: Any, magnitude: Any, peak: Any = 0.0) -> Array:
        """Bound ``count`` roundings of terms whose absolute values add up to ``magnitude``.

        ``peak`` is the size of any larger value that occurs on the way.
        """
        bound = count * self.unit * magnitude + 4 * self.tiny
        return np.where(np.maximum(magnitude, peak) < self.huge, bound, np.inf)

    def polynomial(self, count: int, magnitude: Any, peak: Any = 0.0) -> Array:
        """As `steps`, for a result of sums and products only, which may be exact."""
        return self._unless_exact(self.steps(count, magnitude, peak), magnitude)

    def growth(self, terms: int) -> float:
        """Return the rounding units that a sum of ``terms`` values of one sign may lose."""
        return min(terms, self._scattered(terms) + _BLOCK / 2)

    def sum(self, terms: int, magnitude: Any, total: Any, extra: int = 2) -> Array:
        """Bound a sum of ``terms`` values, each rounded ``extra`` times, that comes to ``total``.

        In any order of addition, the error is at most ``terms`` units of ``magnitude``, the sum of
        absolute values. That is the bound in float64. A long float32 sum must not drift, and gets
        less. Its errors scatter like a random walk, and four times the root of their number is
        about seven standard deviations. Only like terms round alike, which costs a block of them
        up to half a unit of the total per term.
        """
        blocked = self._scattered(terms) * magnitude + _BLOCK / 2 * size(total)
        chain = np.minimum(terms * magnitude, blocked) * self.unit
        return np.asarray(chain + terms * self.tiny + self.steps(extra, magnitude))

    def dot(self, terms: int, magnitude: Any, total: Any, extra: int = 2) -> Array:
        """As `sum`, for terms that are inputs or their products, which may be exact."""
        return self._unless_exact(self.sum(terms, magnitude, total, extra), magnitude)

    def _scattered(self, terms: int) -> float:
        return 4 * math.sqrt(terms) if self.single else terms

    def _unless_exact(self, bound: Array, magnitude: Any) -> Array:
        if not self.whole:
            return bound
        return np.where((magnitude * self.unit < 1) & np.isfinite(bound), 0.0, bound)


def finite(values: Array) -> Array:
    """Return ``values`` with 0 for NaN and infinity."""
    return np.where(np.isfinite(values), values, 0.0)


def size(values: Any) -> Array:
    """Return absolute values, and 0 for NaN and infinity, whose results need no bound."""
    absolute = np.abs(values)
    finite = np.isfinite(absolute)
    return np.asarray(absolute) if finite.all() else np.where(finite, absolute, 0.0)
