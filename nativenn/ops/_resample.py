"""Changing the spatial size: by interpolation, or by padding and cropping images."""

import math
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
from nativenn._dispatch.kernel_call import KernelCall
from nativenn._graph.lower import Backend, BackendTensor
from nativenn._graph.node import Calls, Gradients
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import operation
from nativenn._lengths import smaller
from nativenn._lengths.sameness import same_shape
from nativenn.ops._base import Operand, floats, public
from nativenn.ops._window import spatial_shape
from nativenn.traits.resample import MODES, interpolated_shape
from nativenn.traits.window import PerAxis


@operation(hook="_interpolate")
def interpolate_op(x: Tensor, size: Shape, mode: str, align_corners: bool) -> Spec:
    return Spec(interpolated_shape("interpolate", x.shape, size), x.dtype)


@operation(hook="_interpolate_backward")
def interpolate_grad(dy: Tensor, size: Shape, mode: str, align_corners: bool) -> Spec:
    return Spec(dy.shape[:2] + size, dy.dtype)


# Interpolation is linear, so each of the two is the other's gradient.


@interpolate_op.gradient
def _interpolate_gradients(
    dy: Tensor, y: Tensor, x: Tensor, size: Shape, **rest: object
) -> Gradients:
    return [interpolate_grad(dy, size=x.shape[2:], **rest)]


@interpolate_grad.gradient
def _interpolate_grad_gradients(
    dy: Tensor, y: Tensor, x: Tensor, size: Shape, **rest: object
) -> Gradients:
    return [interpolate_op(dy, size=x.shape[2:], **rest)]


@public
def interpolate(
    x: Operand,
    size: PerAxis | None = None,
    scale_factor: float | tuple[float, ...] | None = None,
    *,
    mode: str = "nearest",
    align_corners: bool = False,
) -> Tensor:
    """Resample ``(N, C, *spatial)`` to ``size``, or to ``floor(length * scale_factor)``.

    Either is one value or one for each spatial axis. `traits.Interpolate` defines the modes.
    """
    op = "interpolate"
    (x,) = floats(op, x)
    check_target(op, size, scale_factor)
    choice(op, "mode", mode, MODES)
    spatial = spatial_shape(op, x)
    if 0 in spatial:
        raise ValueError(f"{op}: x has shape {x.shape}, but no spatial length may be 0")
    size = new_size(op, spatial, size, scale_factor)
    align_corners = flag(op, "align_corners", align_corners)
    return interpolate_op(x, size=size, mode=mode, align_corners=align_corners)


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
        size = [_scaled(length, factor) for length, factor in scaled]
    return per_axis(op, "the new size", size, len(spatial), 1)


def _scaled(length: int, factor: float) -> int:
    """A whole factor gives a plain product, which is seen to equal other lengths."""
    is_whole = isinstance(factor, float) and factor.is_integer()
    return math.floor(length * (int(factor) if is_whole else factor))


@operation()
def reframe(x: Tensor, size: Shape, to: Shape, start: Shape) -> Spec:
    """Images of ``size``: a block of ``x`` from ``start``, or else ``x`` at ``to`` among zeros."""
    return Spec(x.shape[:2] + size, x.dtype)


@reframe.gradient
def _reframe_gradients(
    dy: Tensor, y: Tensor, x: Tensor, size: Shape, to: Shape, start: Shape
) -> Gradients:
    return [reframe(dy, size=x.shape[2:], to=start, start=to)]


@reframe.lowering
def _lower_reframe(
    backend: Backend, out: BackendTensor, x: BackendTensor, size: Shape, to: Shape, start: Shape
) -> Calls:
    block = tuple(map(smaller, size, x.shape[2:]))
    if not same_shape(block, size):
        yield KernelCall("_fill_scalar", out, 0.0)
    yield KernelCall("_copy_with_padding2d", out, x, to, start, block)
