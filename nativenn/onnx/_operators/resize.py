"""`Resize`. It runs as `ops.interpolate` if that samples the same places, or else axis by axis."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from nativenn import ops
from nativenn._arguments import FLOAT64, axis_of, integer
from nativenn.onnx._operators.context import afford
from nativenn.onnx._operators.table import (
    Flag,
    Ints,
    Known,
    Value,
    integers,
    is_float,
    map_on_host,
    operator,
)

Placing = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]

_ROUNDED: dict[str, Any] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_KEYS = -0.75  # the coefficient of the trait's cubic
_SLACK = 1e-5  # more than float64 loses in blending 32-bit integers


@dataclass
class _Axis:
    """One axis that goes from length ``old`` to ``new``."""

    index: int
    old: int
    new: int
    scale: float
    region: tuple[float, float]
    exact: float
    """The new length before it was rounded down."""

    def places(self, placing: str, dtype: Any) -> Any:
        """Return where each output lies among the inputs."""
        afford(self.new)
        at, scale, last = np.arange(self.new, dtype=dtype), dtype(self.scale), self.old - 1
        if placing == "asymmetric":
            return at / scale
        if placing == "tf_half_pixel_for_nn":
            return (at + 0.5) / scale
        if placing in ("align_corners", "tf_crop_and_resize"):
            start, end = (0, 1) if placing == "align_corners" else self.region
            if self.new == 1:
                return at + (0 if placing == "align_corners" else (start + end) / 2 * last)
            return start * last + at * ((end - start) * last) / dtype(self.new - 1)
        if placing == "pytorch_half_pixel" and self.new == 1:
            return at
        centring = 0.0
        if placing == "half_pixel_symmetric":
            centring = self.old / 2 * (1 - self.new / self.exact)
        return centring + (at + 0.5) / scale - 0.5


@operator()
def Resize(
    x: Value,
    roi: Known = None,
    scales: Known = None,
    sizes: Known = None,
    *,
    antialias: Flag = 0,
    axes: Ints = (),
    coordinate_transformation_mode: Placing = "half_pixel",
    cubic_coeff_a: float = _KEYS,
    exclude_outside: Flag = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Any:
    placing = coordinate_transformation_mode
    crops = placing == "tf_crop_and_resize"
    found = _axes(x, axes, roi if crops else None, scales, sizes, keep_aspect_ratio_policy)
    changed = [a for a in found if (a.new, a.scale, a.region) != (a.old, 1, (0, 1))]
    # Which neighbour is nearest can hang on the last bit, and ONNX Runtime works in float32.
    precision = np.float32 if mode == "nearest" else np.float64
    places = [(axis, axis.places(placing, precision)) for axis in changed]
    samples = places
    if mode == "nearest":
        rounded = _ROUNDED[nearest_mode]
        samples = [(axis, rounded(at).clip(0, axis.old - 1).astype(int)) for axis, at in places]
    unusual = mode == "cubic" and (exclude_outside or cubic_coeff_a != _KEYS)
    y = None if crops or antialias or unusual else _by_trait(x, samples, mode)
    if y is not None:
        return y
    if mode == "nearest":
        y = x
        for axis, at in samples:
            y = ops.take(y, at, axis.index)
    else:
        y = _filtered(x, samples, _Filter(mode, cubic_coeff_a, antialias, exclude_outside))
    if crops:
        fill = np.array(extrapolation_value, x.dtype if is_float(x) else FLOAT64)
        if not is_float(x):
            fill = _as_integers(fill, x.dtype, False).astype(x.dtype)
        for axis, at in places:
            inside = (at >= 0) & (at <= axis.old - 1)
            y = ops.where(_along(inside, axis, x), y, fill)
    return y


def _axes(x: Value, axes: Ints, roi: Any, scales: Any, sizes: Any, policy: str) -> list[_Axis]:
    places = [axis_of("Resize", axis, x.shape) for axis in axes or range(x.ndim)]
    old = [integer("Resize", "a length", x.shape[i], int(i > 0)) for i in places]
    if sizes is not None and sizes.size:
        new = integers(sizes)
        factors = [m / n if n else 1 for m, n in zip(new, old, strict=True)]
        if policy != "stretch":
            factors = [min(factors) if policy == "not_larger" else max(factors)] * len(old)
            new = [math.floor(factors[0] * n + 0.5) for n in old]
        exact: list[Any] = new
    elif scales is not None and scales.size == len(old) and (scales > 0).all():
        factors, exact = scales.tolist(), (scales * np.array(old, scales.dtype)).tolist()
        new = [math.floor(length) for length in exact]
    else:
        raise ValueError("it needs a size or a positive scale for each axis")
    regions = [(0, 1)] * len(old) if roi is None else [*map(tuple, roi.reshape(2, -1).T.tolist())]
    new = [integer("Resize", "a new length", length) for length in new]
    return [_Axis(*each) for each in zip(places, old, new, factors, regions, exact, strict=True)]


def _by_trait(x: Value, pairs: list[tuple[_Axis, Any]], mode: str) -> Any:
    """Return the result of `ops.interpolate`, or ``None`` if that would read other places."""
    size = {axis.index: axis.new for axis, _ in pairs}
    if not (pairs and is_float(x) and 3 <= x.ndim <= 5 and min(size) >= 2 and all(size.values())):
        return None

    def alike(axis: _Axis, at: Any, aligned: bool) -> bool:
        steps = np.arange(axis.new)
        if mode == "nearest":
            return bool((at == steps * axis.old // axis.new).all())
        ours = (steps + 0.5) * axis.old / axis.new - 0.5
        if aligned:
            ours = steps * (axis.old - 1) / max(axis.new - 1, 1)
        return bool(abs(at - ours).max() < 1e-6)

    lengths = [size.get(i, x.shape[i]) for i in range(2, x.ndim)]
    for aligned in (False, True):
        if all(alike(axis, at, aligned) for axis, at in pairs):
            return ops.interpolate(x, lengths, mode=mode, align_corners=aligned)
    return None


class _Filter(NamedTuple):
    """How neighbouring inputs are blended."""

    mode: str
    cubic_coefficient: float
    antialias: int
    exclude_outside: int


def _filtered(x: Value, samples: list[tuple[_Axis, Any]], settings: _Filter) -> Any:
    """Blend along one axis after another.

    Integers are rounded as ONNX Runtime does it. A cubic or antialiased filter rounds after each
    axis, from the last to the first, and a plain linear one truncates at the end.
    """
    to_nearest = settings.mode == "cubic" or bool(settings.antialias)
    y = x if is_float(x) else x.astype(FLOAT64)
    for axis, at in sorted(samples, key=lambda sample: sample[0].index, reverse=not is_float(x)):
        taps, weights = _taps(axis, at, settings)
        y = ops.sum(ops.take(y, taps, axis.index) * _along(weights, axis, x), axis.index + 1)
        if to_nearest and not is_float(x):
            y = map_on_host(_as_integers, y, options=(x.dtype, True))
    if not (to_nearest or is_float(x)):
        y = map_on_host(_as_integers, y, options=(x.dtype, False))
    return y.astype(x.dtype)


def _taps(axis: _Axis, at: Any, settings: _Filter) -> tuple[Any, Any]:
    """Return the inputs that each output blends, and their weights, which add up to 1."""
    stretch = 1 / min(axis.scale, 1) if settings.antialias else 1
    reach = math.ceil((1 if settings.mode == "linear" else 2) * stretch)
    afford(len(at) * 2 * reach)
    taps = np.floor(at).astype(int)[:, None] + np.arange(1 - reach, reach + 1)
    t = abs(taps - at[:, None]) / stretch
    if settings.mode == "linear":
        weights = np.maximum(1 - t, 0)
    else:
        a = settings.cubic_coefficient
        near = ((a + 2) * t - (a + 3)) * t * t + 1
        far = a * (((t - 5) * t + 8) * t - 4)
        weights = np.where(t <= 1, near, np.where(t < 2, far, 0))
    if settings.exclude_outside:
        weights = weights * ((taps >= 0) & (taps < axis.old))
    return taps.clip(0, axis.old - 1), weights / weights.sum(1, keepdims=True)


def _along(array: Any, axis: _Axis, x: Value) -> Any:
    """Return an array that broadcasts over the axes of ``x`` after ``axis``."""
    return array.reshape(array.shape + (1,) * (x.ndim - 1 - axis.index))


def _as_integers(x: Any, dtype: np.dtype[Any], to_nearest: bool) -> Any:
    """Round floats to whole numbers within the range of an integer type."""
    # Weights add up to 1 only within their rounding, which must not take 255 down to 254.
    x = x + np.copysign(_SLACK, x)
    whole = np.trunc(x + np.copysign(0.5, x) if to_nearest else x)
    limits = np.iinfo(dtype)
    # The largest 64-bit integers round up as floats, and so out of their range.
    highest = np.floor(np.nextafter(float(limits.max + 1), 0))
    return np.nan_to_num(whole).clip(limits.min, highest)
