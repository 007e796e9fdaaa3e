"""Pooling layers. The stride defaults to the kernel size."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from nativenn import ops
from nativenn._arguments import flag, per_axis, plain
from nativenn._dispatch.registry import get_backend
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import recorded
from nativenn._lengths import symbols_in
from nativenn.nn._layers.base import built_in
from nativenn.nn._layers.builtin import BuiltInLayer, checks_input
from nativenn.nn._layers.window import WindowLayer
from nativenn.ops._window import lift
from nativenn.traits.window import Padding, PerAxis, Window, resolve_window

_MAX_ADAPTIVE = 2**16


@dataclass(frozen=True)
class _Pool(WindowLayer):
    kernel_size: PerAxis
    stride: PerAxis | None = None
    padding: Padding = 0
    _: KW_ONLY
    ceil_mode: bool = False

    def __post_init__(self) -> None:
        self._check_setting("ceil_mode", flag)
        self._check_window(kernel_size=1)
        if self.stride is not None:
            self._check_window(stride=1)


@dataclass(frozen=True, kw_only=True)
class _MaxPool(_Pool):
    dilation: PerAxis = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_window(dilation=1)

    @checks_input
    def forward(self, x: Tensor) -> Tensor:
        self._check_layout(x.shape[1:])
        window = self.kernel_size, self.stride, self.padding
        return ops.max_pool(x, *window, dilation=self.dilation, ceil_mode=self.ceil_mode)

    def forward_with_indices(self, backend: Any, x: Any) -> tuple[Any, Any]:
        """Return a batch's maxima, and their flat positions within one unpadded channel."""
        backend = get_backend(backend)
        x = backend.asarray(x)
        op = type(self).__name__
        try:
            self._check_layout(x.shape[1:])
            settings = self.kernel_size, self.stride, self.padding, self.dilation
            window, size = resolve_window(
                op, x.shape[2:], *settings, ceil_mode=self.ceil_mode, pooling=True
            )
        except ValueError as error:
            raise ValueError(f"{op}: x has shape {x.shape}: {error}") from error
        if self._axes == 1:  # Backends pool lines as images of height one.
            window = Window(
                (1, *window.kernel),
                (1, *window.stride),
                ((0, 0), *window.padding),
                (1, *window.dilation),
            )
        pool = (
            backend.max_pool3d_with_indices if self._axes == 3 else backend.max_pool2d_with_indices
        )
        y, indices = pool(
            lift(x),
            window.kernel,
            stride=window.stride,
            padding=window.padding,
            dilation=window.dilation,
            ceil_mode=self.ceil_mode,
        )
        return y.reshape(x.shape[:2] + size), indices.reshape(x.shape[:2] + size)


@dataclass(frozen=True, kw_only=True)
class _AvgPool(_Pool):
    count_include_pad: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_setting("count_include_pad", flag)

    @checks_input
    def forward(self, x: Tensor) -> Tensor:
        self._check_layout(x.shape[1:])
        window = self.kernel_size, self.stride, self.padding
        return ops.avg_pool(
            x, *window, ceil_mode=self.ceil_mode, count_include_pad=self.count_include_pad
        )


@built_in
class MaxPool1d(_MaxPool):
    """The largest element of each window over lines. Padding never wins."""

    _axes = 1


@built_in
class MaxPool2d(_MaxPool):
    """The largest element of each window over images. Padding never wins."""

    _axes = 2


@built_in
class MaxPool3d(_MaxPool):
    """The largest element of each window over volumes. Padding never wins."""

    _axes = 3


@built_in
class AvgPool1d(_AvgPool):
    """The mean of each window over lines."""

    _axes = 1


@built_in
class AvgPool2d(_AvgPool):
    """The mean of each window over images."""

    _axes = 2


@built_in
class AvgPool3d(_AvgPool):
    """The mean of each window over volumes."""

    _axes = 3


@built_in
@dataclass(frozen=True)
class GlobalAvgPool(BuiltInLayer):
    """Each channel's mean: ``(N, C, *spatial)`` becomes ``(N, C)``."""

    @checks_input
    def forward(self, x: Tensor) -> Tensor:
        if x.ndim < 3:
            raise ValueError("it needs (C, *spatial) after the batch axis")
        window = (1, math.prod(x.shape[2:]))
        return ops.avg_pool(x.reshape(x.shape[:2] + window), window).reshape(x.shape[:2])


@built_in
@dataclass(frozen=True)
class AdaptiveAvgPool2d(BuiltInLayer):
    """Average images down to ``size``: one length, or two, of which ``None`` keeps the input's.

    Output ``i`` of ``m`` covers inputs from ``floor(i * n / m)`` to ``ceil((i + 1) * n / m)``.
    """

    size: int | tuple[int | None, int | None]

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", plain(self.size))
        known = [1 if length is None else length for length in self._lengths()]
        per_axis("AdaptiveAvgPool2d", "size", known, 2, 1, _MAX_ADAPTIVE)

    def _lengths(self) -> tuple[int | None, ...]:
        return self.size if isinstance(self.size, tuple) else (self.size, self.size)

    @checks_input
    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 4:
            raise ValueError("it needs (C, H, W) after the batch axis")
        pooled: Tensor = _adaptive_avg_pool(x, self._lengths())
        return pooled


@recorded
def _adaptive_avg_pool(x: Tensor, lengths: tuple[int | None, ...]) -> Tensor:
    size = [length or n for length, n in zip(lengths, x.shape[2:], strict=True)]
    # One pooling serves the axes whose windows are all alike.
    kernel = [1 if n % m else n // m for n, m in zip(x.shape[2:], size, strict=True)]
    if kernel != [1, 1]:
        x = ops.avg_pool(x, kernel)
    for axis, length in enumerate(size, 2):
        if x.shape[axis] != length:
            x = _uneven_means(x, axis, length)
    return x


def _uneven_means(x: Tensor, axis: int, count: int) -> Tensor:
    """Return the means of ``count`` windows along an axis whose length is no multiple of that."""
    length, ones = x.shape[axis], (1,) * (x.ndim - 1 - axis)
    # For a fixed length the places are constants, and for a free one they are found on each run.
    arange = ops.arange if symbols_in(length) else np.arange
    edges = arange(count + 1).reshape(count + 1, 1) * length
    starts, stops = edges[:-1] // count, (edges[1:] + (count - 1)) // count
    places = starts + arange(length // count + 2)
    windows = ops.take(x, np.minimum(places, stops - 1), axis)
    real: Tensor = ops.where((places < stops).reshape(*places.shape, *ones), windows, 0)
    means: Tensor = real.sum(axis + 1) / (stops - starts).reshape(count, *ones)
    return means
