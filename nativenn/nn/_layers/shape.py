"""Layers that change a sample's shape or size."""

import math
from dataclasses import dataclass, field
from typing import Any

from nativenn import ops, traits
from nativenn._arguments import (
    MAX_AXES,
    Shape,
    choice,
    flag,
    integer,
    is_sequence,
    permutation,
    plain,
)
from nativenn._graph.tensor import Tensor
from nativenn.nn._layers.base import Format2Layer, TracedLayer, built_in
from nativenn.nn._layers.scope import Scope
from nativenn.nn._layers.window import WindowLayer
from nativenn.ops._resample import check_target, new_size, reframe
from nativenn.traits.resample import MODES
from nativenn.traits.window import Padding, Pairs, PerAxis, padding_pairs


class _View(TracedLayer):
    _keeps_integers = True

    def output_shape(self, input_shape: Shape) -> Shape:
        return self._new_shape(input_shape)

    def _new_shape(self, input_shape: Shape) -> Shape:
        """Return what `_trace` makes of a sample, also if a subclass changes that afterwards."""
        raise NotImplementedError

    def _trace(self, scope: Scope, x: Tensor) -> Any:
        return x.reshape(x.shape[0], *self._new_shape(x.shape[1:]))


@built_in
@dataclass(frozen=True)
class Flatten(_View):
    """Make each sample a vector. Nothing is copied."""

    def _new_shape(self, input_shape: Shape) -> Shape:
        return (math.prod(input_shape),)


@built_in
@dataclass(frozen=True)
class Reshape(_View):
    """Give each sample another shape, in which one length may be -1. Nothing is copied."""

    shape: Shape

    def __post_init__(self) -> None:
        given = self.shape if is_sequence(self.shape) else (self.shape,)
        shape = tuple(integer("Reshape", "a length", length, -1) for length in given)
        if 0 in shape or shape.count(-1) > 1 or len(shape) >= MAX_AXES:
            raise ValueError(
                f"Reshape: shape is {shape[:MAX_AXES]}, but needs fewer than {MAX_AXES} positive "
                "lengths, of which one may be -1"
            )
        object.__setattr__(self, "shape", shape)

    def _new_shape(self, input_shape: Shape) -> Shape:
        size, known = math.prod(input_shape), abs(math.prod(self.shape))
        shape = tuple(size // known if length < 0 else length for length in self.shape)
        if math.prod(shape) != size:
            raise ValueError(f"{size} elements do not fill shape {self.shape}")
        return shape


@built_in
@dataclass(frozen=True)
class Transpose(Format2Layer):
    """Reorder each sample's axes: ``(1, 0)`` makes ``(N, C, T)`` of ``(N, T, C)``.

    ``axes`` may also list the batch axis, which stays first, so ``(0, 2, 1)`` does the same.
    """

    axes: Shape

    requires = (traits.Transpose,)
    _keeps_integers = True

    def __post_init__(self) -> None:
        count = len(self.axes) if is_sequence(self.axes) else 1
        if count > MAX_AXES:
            raise ValueError(f"Transpose: axes has {count} entries, but at most {MAX_AXES} work")
        object.__setattr__(self, "axes", permutation("Transpose", self.axes, (1,) * count))

    def _order(self, sample: Shape) -> Shape:
        """Return the order of all the axes, with the batch axis."""
        if len(self.axes) == len(sample):
            return (0, *(axis + 1 for axis in self.axes))
        if len(self.axes) != len(sample) + 1 or self.axes[0]:
            raise ValueError(
                f"axes is {self.axes}, but must list a sample's {len(sample)} axes, or the batch "
                "axis 0 and then the others"
            )
        return self.axes

    def output_shape(self, input_shape: Shape) -> Shape:
        return tuple(input_shape[axis - 1] for axis in self._order(input_shape)[1:])

    def _trace(self, scope: Scope, x: Tensor) -> Any:
        return x.transpose(self._order(x.shape[1:]))


@built_in
@dataclass(frozen=True)
class Interpolate(TracedLayer):
    """Resample lines, images or volumes to ``size``, or to ``floor(length * scale_factor)``.

    Either is one value or one per spatial axis. `traits.Interpolate` defines the modes.
    """

    size: PerAxis | None = None
    scale_factor: float | tuple[float, ...] | None = None
    mode: str = field(default="nearest", kw_only=True)
    align_corners: bool = field(default=False, kw_only=True)

    requires = (traits.Interpolate,)

    def __post_init__(self) -> None:
        check_target("Interpolate", self.size, self.scale_factor)
        for name in ("size", "scale_factor"):
            object.__setattr__(self, name, plain(getattr(self, name)))
        choice("Interpolate", "mode", self.mode, MODES)
        self._settle("align_corners", flag)

    def output_shape(self, input_shape: Shape) -> Shape:
        if not 2 <= len(input_shape) <= 4:
            raise ValueError("it needs (C, *spatial) with 1, 2 or 3 spatial axes")
        size = new_size("Interpolate", input_shape[1:], self.size, self.scale_factor)
        return (input_shape[0], *size)

    def _trace(self, scope: Scope, x: Tensor) -> Any:
        options: dict[str, Any] = {"mode": self.mode, "align_corners": self.align_corners}
        return ops.interpolate(x, self.size, self.scale_factor, **options)


@built_in
@dataclass(frozen=True)
class ZeroPadding2d(WindowLayer):
    """Pad images with zeros: an int, one int per axis, or ``((top, bottom), (left, right))``."""

    padding: Padding

    _axes = 2
    requires = (traits.PaddingCopy2d,)

    def __post_init__(self) -> None:
        if isinstance(self.padding, str):
            raise TypeError(f"ZeroPadding2d: padding must be made of ints, not {self.padding!r}")
        self._settle_window()

    def _pairs(self) -> Pairs:
        return padding_pairs("ZeroPadding2d", self.padding, 2) or ()

    def _size(self, input_shape: Shape) -> Shape:
        padded = zip(self._spatial(input_shape), self._pairs(), strict=True)
        return tuple(length + sum(pair) for length, pair in padded)

    def output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:1], *self._size(input_shape))

    def _trace(self, scope: Scope, x: Tensor) -> Any:
        corner = tuple(before for before, _ in self._pairs())
        return reframe(x, size=self._size(x.shape[1:]), to=corner, start=(0, 0))
