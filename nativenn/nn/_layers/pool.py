"""Pooling layers. The stride defaults to the kernel size."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from nativenn import ops, traits
from nativenn._arguments import Shape, flag, is_sequence, per_axis, plain
from nativenn._dispatch.registry import get_backend
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import recorded
from nativenn.nn._layers.base import Format2Layer, TracedLayer, built_in
from nativenn.nn._layers.scope import Scope
from nativenn.nn._layers.window import WindowLayer
from nativenn.ops._window import lift, slide
from nativenn.traits.window import Padding, PerAxis, resolve_window

_MAX_ADAPTIVE = 2**16


@dataclass(frozen=True)
class _Pool(WindowLayer):
    kernel_size: PerAxis
    stride: PerAxis | None = None
    padding: Padding = 0
    _: KW_ONLY
    ceil_mode: bool = False

    def __post_init__(self) -> None:
        self._settle("ceil_mode", flag)
        self._settle_window(kernel_size=1, **({} if self.stride is None else {"stride": 1}))

    def output_shape(self, input_shape: Shape) -> Shape:
        op, spatial = type(self).__name__, self._spatial(input_shape)
        window = self.kernel_size, self.stride, self.padding, getattr(self, "dilation", 1)
        _, size = resolve_window(op, spatial, *window, ceil_mode=self.ceil_mode, pooling=True)
        return (input_shape[0], *size)


@dataclass(frozen=True, kw_only=True)
class MaxPool(_Pool):
    """Max pooling over any number of axes."""

    dilation: PerAxis = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._settle_window(dilation=1)

    def _trace(self, scope: Scope, x: Tensor) -> Any:
        return ops.max_pool(x, **self._settings("kernel_size", "dilation", "ceil_mode"))

    def forward_with_indices(self, backend: Any, x: Any) -> tuple[Any, Any]:
        """Return a batch's maxima, and their flat positions within one unpadded channel."""
        backend = get_backend(backend)
        x = backend.asarray(x)
        op, window = (
            type(self).__name__,
            (self.kernel_size, self.stride, self.padding, self.dilation),
        )
        try:
            sliding, size = slide(op, self._spatial(x.shape[1:]), *window, self.ceil_mode)
        except ValueError as error:
            raise ValueError(f"{op}: x has shape {x.shape}: {error}") from error
        method = getattr(backend, f"max_pool{sliding.axes}d_with_indices")
        settings = dict(sliding.settings)
        y, indices = method(lift(x), settings.pop("kernel_size"), **settings)
        return y.reshape(x.shape[:2] + size), indices.reshape(x.shape[:2] + size)


@dataclass(frozen=True, kw_only=True)
class _AvgPool(_Pool):
    count_include_pad: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._settle("count_include_pad", flag)

    def _trace(self, scope: Scope, x: Tensor) -> Any:
        return ops.avg_pool(x, **self._settings("kernel_size", "ceil_mode", "count_include_pad"))


@built_in
class MaxPool1d(MaxPool):
    """The largest element of each window over lines. Padding never wins."""

    _axes = 1
    requires = (traits.MaxPool2d,)


@built_in
class MaxPool2d(MaxPool):
    """The largest element of each window over images. Padding never wins."""

    _axes = 2
    requires = (traits.MaxPool2d,)


@built_in
class MaxPool3d(MaxPool):
    """The largest element of each window over volumes. Padding never wins."""

    _axes = 3
    requires = (traits.MaxPool3d,)


@built_in
class AvgPool1d(_AvgPool):
    """The mean of each window over lines."""

    _axes = 1
    requires = (traits.AvgPool2d,)


@built_in
class AvgPool2d(_AvgPool):
    """The mean of each window over images."""

    _axes = 2
    requires = (traits.AvgPool2d,)


@built_in
class AvgPool3d(_AvgPool):
    """The mean of each window over volumes."""

    _axes = 3
    requires = (traits.AvgPool3d,)


@built_in
@dataclass(frozen=True)
class GlobalAvgPool(TracedLayer):
    """Each channel's mean: ``(N, C, *spatial)`` becomes ``(N, C)``."""

    requires = (traits.AvgPool2d,)

    def output_shape(self, input_shape: Shape) -> Shape:
        if len(input_shape) < 2:
            raise ValueError("it needs (C, *spatial) after the batch axis")
        return input_shape[:1]

    def _trace(self, scope: Scope, x: Tensor) -> Any:
        window = (1, math.prod(x.shape[2:]))
        return ops.avg_pool(x.reshape(x.shape[:2] + window), window).reshape(x.shape[:2])


@built_in
@dataclass(frozen=True)
class AdaptiveAvgPool2d(Format2Layer):
    """Average images down to ``size``: one length, or two, of which ``None`` keeps the input's.

    Output ``i`` of ``m`` covers inputs from ``floor(i * n / m)`` to ``ceil((i + 1) * n / m)``.
    """

    size: int | tuple[int | None, int | None]

    requires = (traits.AvgPool2d,)

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", plain(self.size))
        self._lengths((1, 1))

    def _lengths(self, spatial: Shape) -> Shape:
        given: Any = self.size if is_sequence(self.size) else (self.size,) * 2
        known = [1 if length is None else length for length in given]
        per_axis("AdaptiveAvgPool2d", "size", known, 2, 1, _MAX_ADAPTIVE)
        return tuple(length or n for length, n in zip(given, spatial, strict=True))

    def output_shape(self, input_shape: Shape) -> Shape:
        if len(input_shape) != 3:
            raise ValueError("it needs (C, H, W) after the batch axis")
        return (input_shape[0], *self._lengths(input_shape[1:]))

    def _trace(self, scope: Scope, x: Tensor) -> Any:
        given: Any = self.size if is_sequence(self.size) else (self.size,) * 2
        return _adaptive_avg_pool(x, given)


@recorded
def _adaptive_avg_pool(x: Tensor, lengths: tuple[int | None, ...]) -> Any:
    size = [length or n for length, n in zip(lengths, x.shape[2:], strict=True)]
    even = [1 if n % m else n // m for n, m in zip(x.shape[2:], size, strict=True)]
    x = x if even == [1, 1] else ops.avg_pool(x, even)
    for axis, length in enumerate(size, 2):
        x = x if x.shape[axis] == length else _uneven_means(x, axis, length)
    return x


def _uneven_means(x: Tensor, axis: int, count: int) -> Any:
    """Return the means of ``count`` windows along an axis whose length that does not divide."""
    edges = np.arange(count + 1)[:, None] * x.shape[axis]
    starts, stops = edges[:-1] // count, -(-edges[1:] // count)
    places = starts + np.arange((stops - starts).max())
    windows = ops.take(x, np.minimum(places, stops - 1), axis)
    inside = (places < stops).reshape(places.shape + (1,) * (x.ndim - 1 - axis))
    return ops.where(inside, windows, 0).sum(axis + 1) / inside.sum(1)
