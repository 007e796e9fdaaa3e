"""Sampling images at the points of a grid, whose coordinates run from -1 to 1."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from nativenn._arguments import INT64, choice, flag, shape_of
from nativenn._graph.tensor import Tensor
from nativenn._lengths import larger
from nativenn.ops._arithmetic import clip, where
from nativenn.ops._base import Operand, floats, public
from nativenn.ops._creation import arange
from nativenn.ops._elementwise import floor, round
from nativenn.ops._indexing import take_op
from nativenn.ops._movement import broadcast_to, stack

_CUBIC = -0.75  # the parameter of Keys' kernel


class _Neighbour(NamedTuple):
    """One of the pixels along an axis that each point is made of."""

    place: Tensor
    weight: Tensor | float
    inside: Tensor


@public
def grid_sample(
    x: Operand,
    grid: Operand,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
) -> Tensor:
    """Return ``(N, C, *spatial)`` at the points ``(N, *size, axes)``, as ``(N, C, *size)``.

    A point lists the last axis first. ``mode`` is ``"linear"``, ``"nearest"`` or ``"cubic"``, and
    outside the image ``padding_mode`` gives ``"zeros"``, its ``"border"`` or its ``"reflection"``.
    """
    op = "grid_sample"
    x, grid = floats(op, x, grid)
    choice(op, "mode", mode, ("linear", "nearest", "cubic"))
    choice(op, "padding_mode", padding_mode, ("zeros", "border", "reflection"))
    aligned, axes = flag(op, "align_corners", align_corners), x.ndim - 2
    fits = 1 <= axes <= 3 and grid.ndim == x.ndim
    if not fits or (grid.shape[0], grid.shape[-1]) != (x.shape[0], axes) or 0 in x.shape[2:]:
        raise ValueError(
            f"{op}: shapes {x.shape} and {grid.shape} are not (N, C, *spatial) and "
            "(N, *size, axes), for 1 to 3 axes that have pixels"
        )
    batch, channels, *spatial = x.shape
    pixels = x.transpose(0, *range(2, x.ndim), 1).reshape(batch * math.prod(spatial), channels)
    taps = [
        _taps(grid[..., axes - 1 - axis], length, mode, padding_mode, aligned)
        for axis, length in enumerate(spatial)
    ]
    images, terms = arange(batch).reshape(batch, *[1] * axes), []
    for corner in itertools.product(*taps):
        places, weight, inside = images, corner[0].weight, corner[0].inside
        for tap, length in zip(corner, spatial, strict=True):
            places = places * length + tap.place
        for tap in corner[1:]:
            weight, inside = weight * tap.weight, inside & tap.inside
        values = where(inside.astype(x.dtype)[..., None] > 0, take_op(pixels, places, axis=0), 0)
        terms.append(values * weight[..., None] if isinstance(weight, Tensor) else values)
    return sum(terms[1:], terms[0]).transpose(0, axes + 1, *range(1, axes + 1))


def _taps(points: Tensor, length: int, mode: str, padding: str, aligned: bool) -> list[_Neighbour]:
    at = (points + 1) / 2 * (length - 1) if aligned else ((points + 1) * length - 1) / 2
    weights: list[Tensor | float]
    if mode == "cubic":
        start = floor(at)
        t = at - start
        places = [_within(start + i, length, padding, aligned) for i in (-1, 0, 1, 2)]
        weights = [_far(t + 1), _near(t), _near(1 - t), _far(2 - t)]
    elif mode == "linear":
        at = _within(at, length, padding, aligned)
        start = floor(at)
        places, weights = [start, start + 1], [start + 1 - at, at - start]
    else:
        places, weights = [round(_within(at, length, padding, aligned))], [1.0]
    taps = []
    for place, weight in zip(places, weights, strict=True):
        inside = (place >= 0) & (place < length)  # NaN is outside, so every index is in range.
        taps.append(_Neighbour(where(inside, place, 0).astype(INT64), weight, inside))
    return taps


def _near(t: Tensor) -> Tensor:
    return ((_CUBIC + 2) * t - (_CUBIC + 3)) * t * t + 1


def _far(t: Tensor) -> Tensor:
    return _CUBIC * (((t - 5) * t + 8) * t - 4)


def _within(at: Tensor, length: int, padding: str, aligned: bool) -> Tensor:
    """Return the places in an axis that the padding shows at these."""
    if padding == "zeros":
        return at
    if padding == "reflection":
        edge, span = (0, larger(length - 1, 1)) if aligned else (-0.5, length)
        at = abs(at - edge - round((at - edge) / (2 * span)) * (2 * span)) + edge
    return clip(at, 0, length - 1)


@public
def affine_grid(theta: Operand, size: Sequence[int], *, align_corners: bool = False) -> Tensor:
    """Return the points for `grid_sample` that matrices ``(N, axes, axes + 1)`` map pixels to.

    ``size`` is the shape ``(N, C, *spatial)`` of the images to be made.
    """
    op = "affine_grid"
    (theta,), shape = floats(op, theta), shape_of(op, "size", size)
    aligned, axes = flag(op, "align_corners", align_corners), len(shape) - 2
    if axes < 1 or theta.shape != (shape[0], axes, axes + 1):
        raise ValueError(f"{op}: theta has shape {theta.shape}, which does not fit size {shape}")
    spatial, coordinates = shape[2:], []
    for axis, length in enumerate(spatial):
        centred = arange(length, dtype=theta.dtype) * 2 - (length - 1)
        line = centred / larger(length - 1 if aligned else length, 1)
        coordinates.append(broadcast_to(line.reshape(length, *[1] * (axes - 1 - axis)), spatial))
    points = stack(coordinates[::-1], -1).reshape(math.prod(spatial), axes)
    mapped: Tensor = points @ theta[..., :axes].mT + theta[:, None, :, axes]
    return mapped.reshape(shape[0], *spatial, axes)
