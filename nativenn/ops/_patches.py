"""Functions that need the place of each tap of a sliding window."""

import math

from nativenn._arguments import Shape, per_axis
from nativenn._graph.tensor import Tensor
from nativenn.ops._arithmetic import where
from nativenn.ops._base import Operand, floats, public
from nativenn.ops._creation import arange
from nativenn.ops._indexing import take, take_along_axis, take_grad
from nativenn.ops._reduction import argmax
from nativenn.ops._window import spatial_shape
from nativenn.traits import Window
from nativenn.traits.pool import pooling_geometry
from nativenn.traits.window import Padding, PerAxis, resolve_window


def _tap_places(spatial: Shape, window: Window, size: Shape) -> Tensor:
    """Return ``(taps, windows)`` of places in C order. Padding has the place after the last."""
    axes = len(spatial)
    places, inside = arange(1), arange(1) == 0
    for axis, length in enumerate(spatial):
        taps = arange(window.kernel[axis]) * window.dilation[axis] - window.padding[axis][0]
        starts = arange(size[axis]) * window.stride[axis]
        later = [1] * (axes - 1 - axis)
        at = taps.reshape(taps.size, *later, *[1] * axes) + starts.reshape(starts.size, *later)
        places, inside = places * length + at, inside & (at >= 0) & (at < length)
    marked: Tensor = where(inside, places, math.prod(spatial))
    return marked.reshape(math.prod(window.kernel), math.prod(size))


@public
def fold(
    x: Operand,
    output_size: Shape,
    kernel_size: PerAxis,
    stride: PerAxis = 1,
    padding: Padding = 0,
    *,
    dilation: PerAxis = 1,
) -> Tensor:
    """Add up patches ``(N, C * taps, windows)`` into images ``(N, C, *output_size)``."""
    op = "fold"
    (x,) = floats(op, x)
    axes = len(output_size) if isinstance(output_size, (tuple, list)) else 2
    spatial = per_axis(op, "output_size", output_size, axes, 1)
    window, size = resolve_window(op, spatial, kernel_size, stride, padding, dilation)
    taps, windows, pixels = math.prod(window.kernel), math.prod(size), math.prod(spatial)
    if x.ndim != 3 or x.shape[1] % taps or x.shape[2] != windows:
        raise ValueError(f"{op}: x has shape {x.shape}, but must be (N, C * {taps}, {windows})")
    batch, channels = x.shape[0], x.shape[1] // taps
    patches, places = x.reshape(batch, channels, taps, windows), _tap_places(spatial, window, size)
    sums = take_grad(patches, places, axis=2, shape=(batch, channels, pixels + 1))
    return sums[..., :pixels].reshape(batch, channels, *spatial)


@public
def max_pool_indices(
    x: Operand,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    *,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """Return where `max_pool` finds each window's first maximum, in C order within its channel."""
    op = "max_pool_indices"
    (x,) = floats(op, x)
    spatial = spatial_shape(op, x)
    window, shape = pooling_geometry(op, x.shape, kernel_size, stride, padding, dilation, ceil_mode)
    places, pixels = _tap_places(spatial, window, shape[2:]), math.prod(spatial)
    # A tap in the padding stands for the window's first real one, so it never wins by itself.
    places = where(places < pixels, places, places.min(0))
    winners = argmax(take(x.reshape(*x.shape[:2], pixels), places, 2), 2, keepdims=True)
    return take_along_axis(places[None, None], winners, 2).reshape(shape)
