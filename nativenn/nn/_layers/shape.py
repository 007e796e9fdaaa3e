"""Layers that change a sample's shape or size."""

import math
from dataclasses import dataclass, field

from nativenn import ops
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
from nativenn.nn._layers.base import built_in
from nativenn.nn._layers.builtin import BuiltInLayer, checks_input
from nativenn.nn._layers.window import WindowLayer
from nativenn.ops._resample import check_target, reframe
from nativenn.traits.resample import MODES
from nativenn.traits.window import Padding, PerAxis, padding_pairs


@built_in
@dataclass(frozen=True)
class Identity(BuiltInLayer):
    """Return the input as it is, where a layer is wanted but has nothing to do."""

    _keeps_integers = True

    @checks_input
    def forward(self, x: Tensor) -> Tensor:
        return x


@built_in
@dataclass(frozen=True)
class Flatten(BuiltInLayer):
    """Make each sample a vector. Nothing is copied."""

    _keeps_integers = True

    @checks_input
    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], math.prod(x.shape[1:]))


@built_in
@dataclass(frozen=True)
class Reshape(BuiltInLayer):
    """Give each sample another shape, in which one length may be -1. Nothing is copied."""

    shape: Shape

    _keeps_integers = True

    def __post_init__(self) -> None:
        given = self.shape if is_sequence(self.shape) else (self.shape,)
        shape = tuple(integer("Reshape", "a length", length, -1) for length in given)
        if 0 in shape or shape.count(-1) > 1 or len(shape) >= MAX_AXES:
            raise ValueError(
                f"Reshape: shape is {shape[:MAX_AXES]}, but needs fewer than {MAX_AXES} positive "
                "lengths, of which one may be -1"
            )
        object.__setattr__(self, "shape", shape)

    @checks_input
    def forward(self, x: Tensor) -> Tensor:
        size, known = math.prod(x.shape[1:]), abs(math.prod(self.shape))
        sample = tuple(size // known if length < 0 else length for length in self.shape)
        if math.prod(sample) != size:
            raise ValueError(f"{size} elements do not fill shape {self.shape}")
        return x.reshape(x.shape[0], *sample)


@built_in
@dataclass(frozen=True)
class Transpose(BuiltInLayer):
    """Reorder each sample's axes: ``(1, 0)`` makes ``(N, C, T)`` of ``(N, T, C)``.

    ``axes`` may also list the batch axis, which stays first, so ``(0, 2, 1)`` does the same.
    """

    axes: Shape

    _keeps_integers = True

    def __post_init__(self) -> None:
        count = len(self.axes) if is_sequence(self.axes) else 1
        if count > MAX_AXES:
            raise ValueError(f"Transpose: axes has {count} entries, but at most {MAX_AXES} work")
        object.__setattr__(self, "axes", permutation("Transpose", self.axes, (1,) * count))

    @checks_input
    def forward(self, x: Tensor) -> Tensor:
        if len(self.axes) == x.ndim - 1:
            return x.transpose((0, *(axis + 1 for axis in self.axes)))
        if len(self.axes) != x.ndim or self.axes[0] != 0:
            raise ValueError(
                f"axes is {self.axes}, but must list a sample's {x.ndim - 1} axes, or the batch "
                "axis 0 and then the others"
            )
        return x.transpose(self.axes)


@built_in
@dataclass(frozen=True)
class Interpolate(BuiltInLayer):
    """Resample lines, images or volumes to ``size``, or to ``floor(length * scale_factor)``.

    Either is one value or one per spatial axis. `traits.Interpolate` defines the modes.
    """

    size: PerAxis | None = None
    scale_factor: float | tuple[float, ...] | None = None
    mode: str = field(default="nearest", kw_only=True)
    align_corners: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        check_target("Interpolate", self.size, self.scale_factor)
        for name in ("size", "scale_factor"):
            object.__setattr__(self, name, plain(getattr(self, name)))
        choice("Interpolate", "mode", self.mode, MODES)
        self._check_setting("align_corners", flag)

    @checks_input
    def forward(self, x: Tensor) -> Tensor:
        return ops.interpolate(
            x, self.size, self.scale_factor, mode=self.mode, align_corners=self.align_corners
        )


@built_in
@dataclass(frozen=True)
class ZeroPadding2d(WindowLayer):
    """Pad images with zeros: an int, one int per axis, or ``((top, bottom), (left, right))``."""

    padding: Padding

    _axes = 2

    def __post_init__(self) -> None:
        if isinstance(self.padding, str):
            raise TypeError(f"ZeroPadding2d: padding must be made of ints, not {self.padding!r}")
        self._check_window()

    @checks_input
    def forward(self, x: Tensor) -> Tensor:
        self._check_layout(x.shape[1:])
        pairs = padding_pairs("ZeroPadding2d", self.padding, 2)
        assert pairs is not None
        (top, bottom), (left, right) = pairs
        size = top + x.shape[2] + bottom, left + x.shape[3] + right
        return reframe(x, size=size, to=(top, left), start=(0, 0))
