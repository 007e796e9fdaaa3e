"""Layers that change a sample's shape or size."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from nativenn import traits
from nativenn.nn._layer import Layer, built_in, plain
from nativenn.nn._window import WindowLayer
from nativenn.traits._values import (
    MAX_AXES,
    MAX_ELEMENTS,
    Shape,
    choice,
    flag,
    integer,
    is_sequence,
    non_negative,
    per_axis,
    sequence,
)
from nativenn.traits.resample import MODES
from nativenn.traits.window import Padding, Pairs, PerAxis, padding_pairs

if TYPE_CHECKING:
    from nativenn.nn._context import Context


class _Resizing(Layer):
    """A layer whose passes need only the shapes on its two sides."""

    def output_shape(self, input_shape: Shape) -> Shape:
        return self._output_shape(input_shape)

    def _output_shape(self, input_shape: Shape) -> Shape:
        raise NotImplementedError

    def _batch_shape(self, ctx: "Context", x: Any) -> Shape:
        """Return the output's shape, and keep the input's."""
        ctx._kept = x.shape
        return (x.shape[0], *self._output_shape(x.shape[1:]))


class _View(_Resizing):
    def forward(self, ctx: "Context", x: Any) -> Any:
        return x.reshape(self._batch_shape(ctx, x))

    def backward_input(self, ctx: "Context", dy: Any) -> Any:
        return dy.reshape(ctx._kept)


@built_in
@dataclass(frozen=True)
class Flatten(_View):
    """Make each sample a vector. Nothing is copied."""

    def _output_shape(self, input_shape: Shape) -> Shape:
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

    def _output_shape(self, input_shape: Shape) -> Shape:
        size, known = math.prod(input_shape), abs(math.prod(self.shape))
        shape = tuple(size // known if length < 0 else length for length in self.shape)
        if math.prod(shape) != size:
            raise ValueError(f"{size} elements do not fill shape {self.shape}")
        return shape


@built_in
@dataclass(frozen=True)
class Interpolate(_Resizing):
    """Resample lines, images or volumes to ``size``, or to ``floor(length * scale_factor)``.

    Either is one value or one per spatial axis. `traits.Interpolate` defines the modes.
    """

    size: PerAxis | None = None
    scale_factor: float | tuple[float, ...] | None = None
    mode: str = field(default="nearest", kw_only=True)
    align_corners: bool = field(default=False, kw_only=True)

    requires = (traits.Interpolate,)

    def __post_init__(self) -> None:
        op = "Interpolate"
        if (self.size is None) == (self.scale_factor is None):
            raise ValueError(f"{op}: give either size or scale_factor, and not both")
        name = "scale_factor" if self.size is None else "size"
        value = getattr(self, name)
        for entry in value if is_sequence(value) else (value,):
            if name == "size":
                integer(op, name, entry, 1)
            elif not non_negative(op, name, entry, MAX_ELEMENTS):
                raise ValueError(f"{op}: scale_factor is 0, but must be positive")
        object.__setattr__(self, name, plain(value))
        choice(op, "mode", self.mode, MODES)
        self._settle("align_corners", flag)

    def _output_shape(self, input_shape: Shape) -> Shape:
        op, spatial = "Interpolate", input_shape[1:]
        if not 1 <= len(spatial) <= 3:
            raise ValueError("it needs (C, *spatial) with 1, 2 or 3 spatial axes")
        size = self.size
        if size is None:
            given = self.scale_factor
            factors = given if isinstance(given, tuple) else (given,) * len(spatial)
            scaled = zip(spatial, sequence(op, "scale_factor", factors, len(spatial)), strict=True)
            size = [math.floor(length * factor) for length, factor in scaled]
        return (input_shape[0], *per_axis(op, "the new size", size, len(spatial), 1))

    def forward(self, ctx: "Context", x: Any) -> Any:
        out = ctx.empty(self._batch_shape(ctx, x))
        return ctx.backend.interpolate(x, out.shape[2:], out=out, **self._options())

    def backward_input(self, ctx: "Context", dy: Any) -> Any:
        dx = ctx.empty(ctx._kept)
        return ctx.backend.interpolate_backward(dy, dx.shape, out=dx, **self._options())

    def _options(self) -> dict[str, Any]:
        return {"mode": self.mode, "align_corners": self.align_corners}


@built_in
@dataclass(frozen=True)
class ZeroPadding2d(_Resizing, WindowLayer):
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

    def _corner(self) -> Shape:
        return tuple(before for before, _ in self._pairs())

    def _output_shape(self, input_shape: Shape) -> Shape:
        padded = zip(self._spatial(input_shape), self._pairs(), strict=True)
        return (input_shape[0], *(length + sum(pair) for length, pair in padded))

    def forward(self, ctx: "Context", x: Any) -> Any:
        out = ctx.empty(self._batch_shape(ctx, x))
        ctx.backend.fill_scalar(out, 0.0)
        ctx.backend.copy_with_padding2d(out, x, dst_offset=self._corner())
        return out

    def backward_input(self, ctx: "Context", dy: Any) -> Any:
        dx = ctx.empty(ctx._kept)
        ctx.backend.copy_with_padding2d(dx, dy, src_offset=self._corner())
        return dx
