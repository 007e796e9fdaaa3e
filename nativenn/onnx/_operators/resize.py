"""`Resize`. It runs as `ops.interpolate` if that samples the same places, or else axis by axis."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from nativenn import ops
from nativenn._arguments import FLOAT64, INT64, axis_of, integer
from nativenn._graph.tensor import Spec
from nativenn._lengths import comes_from_values, symbols_in
from nativenn._lengths.sameness import same
from nativenn.onnx._operators.context import afford
from nativenn.onnx._operators.length_arrays import entries_of, held_by, whole_if_exact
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
from nativenn.ops._base import BOOL, numpy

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
_CENTRED = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
_EXACT_PLACES = 2**21  # Up to this length, float32's rounding takes no place past a whole number.
_SLACK = 1e-5  # more than float64 loses in blending 32-bit integers


class _ResizeSettings(NamedTuple):
    """Where the outputs lie, and how neighbouring inputs are blended."""

    placing: str
    mode: str
    rounding: str
    cubic_coefficient: float
    antialias: int
    exclude_outside: int


@dataclass(frozen=True)
class _Axis:
    """One axis that goes from length ``old`` to ``new``."""

    index: int
    old: int
    new: int
    scale: float
    region: tuple[float, float]
    exact: float
    """The new length before it was rounded down."""

    def places(self, sampling: _ResizeSettings) -> Any:
        """Return where each output lies among the inputs."""
        # Which neighbour is nearest can hang on the last bit, and ONNX Runtime works in float32.
        dtype: Any = np.float32 if sampling.mode == "nearest" else np.float64
        placing = sampling.placing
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
    changed = [axis for axis in found if not _stays(axis)]
    for axis in changed:
        afford(axis.new)
    sampling = _ResizeSettings(
        placing, mode, nearest_mode, cubic_coeff_a, antialias, exclude_outside
    )
    unusual = mode == "cubic" and (exclude_outside or cubic_coeff_a != _KEYS)
    y = None if crops or antialias or unusual else _by_trait(x, changed, sampling)
    if y is not None:
        return y
    if mode == "nearest":
        y = x
        for axis in changed:
            y = ops.take(y, _table(_nearest, axis, sampling, INT64), axis.index)
    else:
        y = _filtered(x, changed, sampling)
    if crops:
        fill = np.array(extrapolation_value, x.dtype if is_float(x) else FLOAT64)
        if not is_float(x):
            fill = _as_integers(fill, x.dtype, False).astype(x.dtype)
        for axis in changed:
            y = ops.where(_along(_table(_is_inside, axis, sampling, BOOL), axis, x), y, fill)
    return y


def _stays(axis: _Axis) -> bool:
    """A side that data decides is resized anyway, since each answer would need its own plan."""
    if axis.index >= 2 and comes_from_values(axis.new):
        return False
    return (axis.new, axis.scale, axis.region) == (axis.old, 1, (0, 1))


def _table(
    function: Callable[[_Axis, _ResizeSettings], Any],
    axis: _Axis,
    sampling: _ResizeSettings,
    dtype: np.dtype[Any],
    *columns: int,
) -> Any:
    """Return a function's row for each output. That of a free axis is computed on each run."""
    if not symbols_in(axis):
        return function(axis, sampling)
    return numpy(
        function=function, spec=Spec((axis.new, *columns), dtype), options=(axis, sampling)
    )


def _nearest(axis: _Axis, sampling: _ResizeSettings) -> Any:
    return _ROUNDED[sampling.rounding](axis.places(sampling)).clip(0, axis.old - 1).astype(int)


def _is_inside(axis: _Axis, sampling: _ResizeSettings) -> Any:
    at = axis.places(sampling)
    return (at >= 0) & (at <= axis.old - 1)


def _axes(x: Value, axes: Ints, roi: Any, scales: Any, sizes: Any, policy: str) -> list[_Axis]:
    places = [axis_of("Resize", axis, x.shape) for axis in axes or range(x.ndim)]
    old = [integer("Resize", "a length", x.shape[i], int(i > 0)) for i in places]
    if sizes is not None and sizes.size:
        new = integers(sizes)
        factors = [m / n if n and not same(m, n) else 1 for m, n in zip(new, old, strict=True)]
        if policy != "stretch":
            factors = [min(factors) if policy == "not_larger" else max(factors)] * len(old)
            new = [math.floor(factors[0] * n + 0.5) for n in old]
        exact: list[Any] = new
    elif scales is not None and scales.size == len(old) and all(s > 0 for s in entries_of(scales)):
        factors = [whole_if_exact(scale) for scale in entries_of(scales)]
        lengths = [held_by(scales.dtype, n) for n in old]
        exact = [held_by(scales.dtype, s * n) for s, n in zip(factors, lengths, strict=True)]
        new = [math.floor(length) for length in exact]
    else:
        raise ValueError("it needs a size or a positive scale for each axis")
    corners = [0] * len(old) + [1] * len(old) if roi is None else entries_of(roi)
    regions = zip(corners[: len(old)], corners[len(old) :], strict=True)
    new = [integer("Resize", "a new length", length) for length in new]
    return [_Axis(*each) for each in zip(places, old, new, factors, regions, exact, strict=True)]


def _by_trait(x: Value, axes: list[_Axis], sampling: _ResizeSettings) -> Any:
    """Return the result of `ops.interpolate`, or ``None`` if that would read other places."""
    size = {axis.index: axis.new for axis in axes}
    if not (axes and is_float(x) and 3 <= x.ndim <= 5 and min(size) >= 2 and all(size.values())):
        return None
    lengths = [size.get(i, x.shape[i]) for i in range(2, x.ndim)]
    for aligned in (False, True):
        if all(_samples_as_trait(axis, sampling, aligned) for axis in axes):
            return ops.interpolate(x, lengths, mode=sampling.mode, align_corners=aligned)
    return None


def _samples_as_trait(axis: _Axis, sampling: _ResizeSettings, aligned: bool) -> bool:
    if symbols_in(axis):
        return _always_samples_as_trait(axis, sampling, aligned)
    steps = np.arange(axis.new)
    if sampling.mode == "nearest":
        return bool((_nearest(axis, sampling) == steps * axis.old // axis.new).all())
    ours = (steps + 0.5) * axis.old / axis.new - 0.5
    if aligned:
        ours = steps * (axis.old - 1) / max(axis.new - 1, 1)
    return bool(abs(axis.places(sampling) - ours).max() < 1e-6)


def _always_samples_as_trait(axis: _Axis, sampling: _ResizeSettings, aligned: bool) -> bool:
    """Decide by the settings, since the places of a free axis cannot be compared one by one."""
    centred = sampling.placing in _CENTRED and axis.new > 1
    if sampling.mode != "nearest":
        if aligned:
            return sampling.placing == "align_corners"
        return centred and axis.scale == axis.new / axis.old
    floored = (sampling.placing, sampling.rounding) == ("asymmetric", "floor")
    repeats = floored or (centred and sampling.rounding.startswith("round"))
    factor = axis.new // axis.old
    is_multiple = repeats and axis.new == factor * axis.old and axis.scale == factor
    return is_multiple and axis.new <= _EXACT_PLACES


def _filtered(x: Value, axes: list[_Axis], sampling: _ResizeSettings) -> Any:
    """Blend along one axis after another.

    Integers are rounded as ONNX Runtime does it. A cubic or antialiased filter rounds after each
    axis, from the last to the first, and a plain linear one truncates at the end.
    """
    to_nearest = sampling.mode == "cubic" or bool(sampling.antialias)
    y = x if is_float(x) else x.astype(FLOAT64)
    for axis in sorted(axes, key=lambda axis: axis.index, reverse=not is_float(x)):
        width = 2 * _reach(axis, sampling)
        afford(axis.new * width)
        taps = _table(_taps, axis, sampling, INT64, width)
        weights = _table(_weights, axis, sampling, y.dtype, width)
        y = ops.sum(ops.take(y, taps, axis.index) * _along(weights, axis, x), axis.index + 1)
        if to_nearest and not is_float(x):
            y = map_on_host(_as_integers, y, options=(x.dtype, True))
    if not (to_nearest or is_float(x)):
        y = map_on_host(_as_integers, y, options=(x.dtype, False))
    return y.astype(x.dtype)


def _stretch(axis: _Axis, sampling: _ResizeSettings) -> float:
    return 1 / axis.scale if sampling.antialias and axis.scale < 1 else 1


def _reach(axis: _Axis, sampling: _ResizeSettings) -> int:
    return math.ceil((1 if sampling.mode == "linear" else 2) * _stretch(axis, sampling))


def _neighbours(axis: _Axis, sampling: _ResizeSettings) -> Any:
    reach = _reach(axis, sampling)
    return np.floor(axis.places(sampling)).astype(int)[:, None] + np.arange(1 - reach, reach + 1)


def _taps(axis: _Axis, sampling: _ResizeSettings) -> Any:
    """Return the inputs that each output blends."""
    return _neighbours(axis, sampling).clip(0, axis.old - 1)


def _weights(axis: _Axis, sampling: _ResizeSettings) -> Any:
    """Return the weights of each output's taps, which add up to 1."""
    taps = _neighbours(axis, sampling)
    t = abs(taps - axis.places(sampling)[:, None]) / _stretch(axis, sampling)
    if sampling.mode == "linear":
        weights = np.maximum(1 - t, 0)
    else:
        a = sampling.cubic_coefficient
        near = ((a + 2) * t - (a + 3)) * t * t + 1
        far = a * (((t - 5) * t + 8) * t - 4)
        weights = np.where(t <= 1, near, np.where(t < 2, far, 0))
    if sampling.exclude_outside:
        weights = weights * ((taps >= 0) & (taps < axis.old))
    return weights / weights.sum(1, keepdims=True)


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
