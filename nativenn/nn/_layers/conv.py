"""Convolution layers. The model infers their input channels."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from nativenn import ops, traits
from nativenn._arguments import Shape, flag, integer
from nativenn._graph.tensor import Tensor
from nativenn.nn._layers.base import Format2Layer, add_weights, built_in
from nativenn.nn._layers.context import InitContext
from nativenn.nn._layers.scope import Scope
from nativenn.nn._layers.window import WindowLayer
from nativenn.ops._conv import check_output_padding, transposed_size
from nativenn.traits.window import Padding, PerAxis, resolve_window


@dataclass(frozen=True)
class _Filters(WindowLayer):
    """The settings that a convolution and its transpose both use."""

    out_channels: int
    kernel_size: PerAxis
    _: KW_ONLY
    stride: PerAxis = 1
    padding: Padding = 0
    dilation: PerAxis = 1
    groups: int = 1
    bias: bool = True

    def __post_init__(self) -> None:
        self._settle("out_channels", integer, 1)
        self._settle("groups", integer, 1)
        self._settle("bias", flag)
        self._settle_window(kernel_size=1, stride=1, dilation=1)
        if self.out_channels % self.groups:
            raise ValueError(
                f"{type(self).__name__}: groups={self.groups} must divide "
                f"out_channels={self.out_channels}"
            )

    def _spatial(self, input_shape: Shape) -> Shape:
        spatial = super()._spatial(input_shape)
        if input_shape[0] % self.groups:
            raise ValueError(f"groups={self.groups} must divide the {input_shape[0]} channels")
        return spatial

    def _add_weights(self, ctx: InitContext, filters: int, channels: int) -> None:
        shape = (filters, channels // self.groups, *self._each("kernel_size"))
        add_weights(ctx, shape, self.out_channels if self.bias else None)

    def _apply(self, function: Any, scope: Scope, x: Tensor, *names: str) -> Any:
        self._spatial(x.shape[1:])
        settings = self._settings("dilation", "groups", *names)
        return function(x, scope.tensor("weight"), scope.tensor("bias"), **settings)


@dataclass(frozen=True)
class _Conv(_Filters):
    def output_shape(self, input_shape: Shape) -> Shape:
        window = self.kernel_size, self.stride, self.padding, self.dilation
        _, size = resolve_window(type(self).__name__, self._spatial(input_shape), *window)
        return (self.out_channels, *size)

    def init(self, ctx: InitContext, input_shape: Shape) -> None:
        self._add_weights(ctx, self.out_channels, input_shape[0])

    def _trace(self, scope: Scope, x: Tensor) -> Any:
        return self._apply(ops.conv, scope, x)


@dataclass(frozen=True, kw_only=True)
class _ConvTranspose(_Filters):
    output_padding: PerAxis = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._settle_window(output_padding=0)
        settings = self.stride, self.padding, self.output_padding
        check_output_padding(type(self).__name__, self._axes, *settings)

    def output_shape(self, input_shape: Shape) -> Shape:
        window = self.kernel_size, self.stride, self.padding, self.dilation, self.output_padding
        size = transposed_size(type(self).__name__, self._spatial(input_shape), *window)
        return (self.out_channels, *size)

    def init(self, ctx: InitContext, input_shape: Shape) -> None:
        self._add_weights(ctx, input_shape[0], self.out_channels)

    def _trace(self, scope: Scope, x: Tensor) -> Any:
        return self._apply(ops.conv_transpose, scope, x, "output_padding")


@built_in
class Conv1d(_Conv):
    """Cross-correlation of lines. ``weight`` is ``(out_channels, C / groups, k)``."""

    _axes = 1
    requires = (traits.Conv2d,)


@built_in
class Conv2d(_Conv):
    """Cross-correlation of images. ``weight`` is ``(out_channels, C / groups, kh, kw)``.

    It and ``bias`` start uniform within ``1 / sqrt(fan_in)``, where ``fan_in`` is a filter's size.
    """

    _axes = 2
    requires = (traits.Conv2d,)


@built_in
class Conv3d(_Conv):
    """Cross-correlation of volumes. ``weight`` is ``(out_channels, C / groups, kd, kh, kw)``."""

    _axes = 3
    requires = (traits.Conv3d,)


@built_in
class ConvTranspose1d(_ConvTranspose, Format2Layer):
    """The adjoint of `Conv1d`, with the size rule of `ConvTranspose2d`."""

    _axes = 1
    requires = (traits.Conv2d,)


@built_in
class ConvTranspose2d(_ConvTranspose):
    """The adjoint of `Conv2d`. ``weight`` is ``(C, out_channels / groups, kh, kw)``.

    Length ``n`` becomes ``(n - 1) * stride + dilation * (k - 1) + 1 + output_padding``, less the
    padding on both sides. With ``padding="same"`` it becomes ``n * stride``.
    """

    _axes = 2
    requires = (traits.Conv2d,)


@built_in
class ConvTranspose3d(_ConvTranspose):
    """The adjoint of `Conv3d`, with the size rule of `ConvTranspose2d`."""

    _axes = 3
    requires = (traits.Conv3d,)
