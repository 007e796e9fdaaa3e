"""Changing the spatial size: by interpolation, or by padding and cropping images."""

import math
from functools import partial
from typing import Any

from nativenn._arguments import (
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
from nativenn._dispatch.bind import bind
from nativenn._graph.layout import from_last, to_last
from nativenn._graph.node import Calls
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import Primitive, operation
from nativenn.ops._base import Operand, floats, public
from nativenn.ops._window import as_volume, from_volume, spatial_shape, volume_size
from nativenn.traits.resample import MODES
from nativenn.traits.window import PerAxis


@operation()
def _interpolate(x: Tensor, size: Shape, **options: Any) -> Spec:
    return Spec(x.shape[:2] + size, x.dtype)


@operation()
def _interpolate_grad(dy: Tensor, size: Shape, **options: Any) -> Spec:
    return Spec(dy.shape[:2] + size, dy.dtype)


@_interpolate.gradient
def _(dy: Tensor, y: Tensor, x: Tensor, size: Shape, **options: Any) -> Any:
    return [_interpolate_grad(dy, size=x.shape[2:], **options)]


@_interpolate_grad.gradient
def _(dy: Tensor, y: Tensor, x: Tensor, size: Shape, **options: Any) -> Any:
    return [_interpolate(dy, size=x.shape[2:], **options)]


@_interpolate.lowering
def _(backend: Any, out: Any, x: Any, **options: Any) -> Calls:
    yield bind(backend, "interpolate", out=out, x=x, **options)


@_interpolate_grad.lowering
def _(backend: Any, out: Any, dy: Any, size: Shape, **options: Any) -> Calls:
    yield bind(backend, "interpolate_backward", out=out, dy=dy, input_shape=out.shape, **options)


def _as_volumes(op: Primitive, x: Tensor, size: Shape, mode: str, align_corners: bool) -> Any:
    """Take the channels for one more axis. Other modes would spread a NaN along that."""
    if x.ndim > 4 or not x.size or mode != "nearest":
        return None
    volume = op(as_volume(x), size=volume_size(x, size), mode=mode, align_corners=align_corners)
    return from_volume(volume, size)


_interpolate.channels_last(partial(_as_volumes, _interpolate))
_interpolate_grad.channels_last(partial(_as_volumes, _interpolate_grad))


@public
def interpolate(
    x: Operand,
    size: PerAxis | None = None,
    scale_factor: float | tuple[float, ...] | None = None,
    *,
    mode: str = "nearest",
    align_corners: bool = False,
) -> Any:
    """Resample ``(N, C, *spatial)`` to ``size``, or to ``floor(length * scale_factor)``.

    Either is one value or one for each spatial axis. `traits.Interpolate` defines the modes.
    """
    op, (x,) = "interpolate", floats("interpolate", x)
    check_target(op, size, scale_factor)
    choice(op, "mode", mode, MODES)
    if 0 in (spatial := spatial_shape(op, x)):
        raise ValueError(f"{op}: x has shape {x.shape}, but no spatial length may be 0")
    size, aligned = (
        new_size(op, spatial, size, scale_factor),
        flag(op, "align_corners", align_corners),
    )
    return _interpolate(x, size=size, mode=mode, align_corners=aligned)


def check_target(op: str, size: Any, scale_factor: Any) -> None:
    """Require a positive size or a positive factor."""
    if (size is None) == (scale_factor is None):
        raise ValueError(f"{op}: give either size or scale_factor, and not both")
    value = scale_factor if size is None else size
    for entry in value if is_sequence(value) else (value,):
        if size is not None:
            integer(op, "size", entry, 1)
        elif not non_negative(op, "scale_factor", entry, MAX_ELEMENTS):
            raise ValueError(f"{op}: scale_factor is 0, but must be positive")


def new_size(op: str, spatial: Shape, size: Any, scale_factor: Any) -> Shape:
    """Return the lengths after interpolation."""
    if size is None:
        factors = scale_factor if is_sequence(scale_factor) else (scale_factor,) * len(spatial)
        scaled = zip(spatial, sequence(op, "scale_factor", factors, len(spatial)), strict=True)
        size = [math.floor(length * factor) for length, factor in scaled]
    return per_axis(op, "the new size", size, len(spatial), 1)


@operation()
def reframe(x: Tensor, size: Shape, to: Shape, start: Shape) -> Spec:
    """Images of ``size``: a block of ``x`` from ``start``, or else ``x`` at ``to`` among zeros."""
    return Spec(x.shape[:2] + size, x.dtype)


@reframe.gradient
def _(dy: Tensor, y: Tensor, x: Tensor, size: Shape, to: Shape, start: Shape) -> Any:
    return [reframe(dy, size=x.shape[2:], to=start, start=to)]


@reframe.lowering
def _(backend: Any, out: Any, x: Any, size: Shape, to: Shape, start: Shape) -> Calls:
    block = tuple(map(min, size, x.shape[2:]))
    if block != size:
        yield partial(backend.fill_scalar, out, 0.0)
    corners = {"dst_offset": to, "src_offset": start}
    yield bind(backend, "copy_with_padding2d", dst=out, src=x, size=block, **corners)


@reframe.channels_last
def _(x: Tensor, size: Shape, to: Shape, start: Shape) -> Any:
    batch, channels, height, width = x.shape
    rows = to_last(x).reshape(batch, 1, height, width * channels)
    wide, to, start = ((down, across * channels) for down, across in (size, to, start))
    return from_last(reframe(rows, size=wide, to=to, start=start).reshape(batch, *size, channels))
