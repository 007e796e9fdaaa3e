"""Judging a gradient by finite differences along random directions, with kinks allowed for."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nativenn.check._judging.compare import Verdict
from nativenn.check._judging.rounding import Array, finite

Arrays = Sequence[Array]

# Each attempt moves the point by a share of itself, and steps by a share of its typical size. Data
# often lies on a kink, such as a zero or a tie, so it stays as it is only if it must. The long step
# is for code that works in float32, and the short one for what bends sharply.
_ATTEMPTS = ((1e-3, 1e-6), (1e-3, 3e-4), (1e-3, 1e-9), (0.0, 1e-6), (0.0, 1e-9))
_TOLERANCE = 1e-5
# An agreement counts if a gradient that is off by this share of its size would not have agreed.
_RESOLUTION = 0.03
# So does one to within this share of the results, as where the gradient is zero.
_NEGLIGIBLE = 1e-7
# Outputs are added up with random weights, so their errors add up as a random walk does.
_DEVIATIONS = 6


class _Slope(NamedTuple):
    claimed: float
    measured: float
    allowed: float
    conclusive: bool

    @property
    def wrong(self) -> bool:
        return bool(
            np.isfinite(self.allowed) and not abs(self.claimed - self.measured) <= self.allowed
        )


def judge_gradient(
    forward: Callable[[Arrays], Arrays],
    backward: Callable[[Arrays, Arrays], Arrays],
    point: Arrays,
    rng: np.random.Generator,
) -> Verdict:
    """Compare ``backward(point, dy)``, a gradient for each array, with the slope of ``forward``."""
    with np.errstate(all="ignore"):
        for attempt in _ATTEMPTS:
            slope = _measure(forward, backward, point, rng, *attempt)
            if slope.wrong:
                # A kink may have been crossed, so only two disagreements in a row count.
                second = _measure(forward, backward, point, rng, *attempt)
                if second.wrong:
                    return _failure(slope, second)
            elif slope.conclusive:
                return Verdict(abs(slope.claimed - slope.measured) / slope.allowed)
    return Verdict(skipped="the function is not finite and smooth near these inputs")


def _measure(
    forward: Callable[[Arrays], Arrays],
    backward: Callable[[Arrays, Arrays], Arrays],
    given: Arrays,
    rng: np.random.Generator,
    jitter: float,
    step: float,
) -> _Slope:
    point, direction = [], []
    for x in given:
        typical = _norm(finite(x)) / np.sqrt(max(x.size, 1)) or 1.0
        jittered = x * (1 + jitter * rng.normal(size=x.shape))
        point.append(np.where(x == 0, jitter * typical * rng.uniform(0.5, 1, x.shape), jittered))
        direction.append(typical * rng.normal(size=x.shape) * np.isfinite(x))
    results = forward(point)
    dy = [rng.normal(size=y.shape) * ~np.isinf(y) for y in results]
    claims = _joined(backward(point, dy)) * _joined(direction)
    claims = np.where(_joined(direction) == 0, 0.0, claims)

    weights, y = _joined(dy), _joined(results)

    def change(distance: float) -> Array:
        moved = _joined(forward([x + distance * d for x, d in zip(point, direction, strict=True)]))
        # An output that stays infinite, as a mask does, has no slope.
        terms: Array = np.where(moved == y, 0.0, moved - y) * weights / step
        return terms

    right, left = change(step), change(-step)
    slopes, size = (right - left) / 2, _norm(weights * finite(y))
    scale = _norm(slopes) + _norm(finite(claims))
    # Where the slopes on both sides differ, for a kink, a curve or noise, the truth lies between.
    doubt = _DEVIATIONS * _norm(right + left)
    # Results that float32 holds exactly, at a random point, were computed in float32.
    is_single = jitter > 0 and (y.astype(np.float32) == y).all()
    eps = np.finfo(np.float32 if is_single else np.float64).eps
    allowed = _TOLERANCE * scale + doubt + (8 * float(eps) * size + 1e-14) / step
    conclusive = allowed <= _RESOLUTION * scale + _NEGLIGIBLE * (1 + size)
    return _Slope(float(claims.sum()), float(slopes.sum()), allowed, conclusive)


def _failure(first: _Slope, second: _Slope) -> Verdict:
    detail = (
        f"along a random direction the gradient gives a slope of {first.claimed:.7g}, but the "
        f"forward pass has {first.measured:.7g} +- {first.allowed:.2g}"
    )
    a, b = (np.float64(slope.claimed) / slope.measured for slope in (first, second))
    pattern = None
    if not np.isfinite(first.claimed):
        pattern = "it is not finite"
    elif first.claimed == second.claimed == 0:
        pattern = "it is zero"
    elif abs(a - b) < 0.02 * min(abs(a), abs(a - 1)):
        pattern = f"a constant factor of {a:.4g}"
    return Verdict(np.inf, "wrong gradient", detail, pattern)


def _joined(arrays: Arrays) -> Array:
    return np.concatenate([np.ravel(array) for array in arrays], dtype=np.float64)


def _norm(values: Array) -> float:
    return float(np.linalg.norm(values.ravel()))
