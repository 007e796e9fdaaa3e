"""Convolution layers. The model infers their input channels."""

from dataclasses import KW_ONLY, dataclass

from nativenn import ops
from nativenn._arguments import Shape, flag, integer, per_axis
from nativenn._graph.tensor import Tensor
from nativenn.nn._layers.base import built_in
from nativenn.nn._layers.builtin import add_weights, checks_input
from nativenn.nn._layers.context import InitContext
from nativenn.nn._layers.window import WindowLayer
from nativenn.ops._conv import check_output_padding
from nativenn.traits.window import Padding, PerAxis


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

    _shadowed = ("bias",)

    def __post_init__(self) -> None:
        self._check_setting("out_channels", integer, 1)
        self._check_setting("groups", integer, 1)
        self._check_setting("bias", flag)
        self._check_window(kernel_size=1, stride=1, dilation=1)
        if self.out_channels % self.groups:
            raise ValueError(
                f"{type(self).__name__}: groups={self.groups} must divide "
                f"out_channels={self.out_channels}"
            )

    def _input_sizes(self, sample: Shape) -> Shape:
        self._check_layout(sample)
        if sample[0] % self.groups:
            raise ValueError(f"groups={self.groups} must divide the {sample[0]} channels")
        return sample[:1]

    def _add_weights(self, ctx: InitContext, filters: int, channels: int) -> None:
        kernel = per_axis(type(self).__name__, "kernel_size", self.kernel_size, self._axes, 1)
        shape = (filters, channels // self.groups, *kernel)
        add_weights(ctx, shape, self.out_channels if self.bias else None)


class _Conv(_Filters):
    def _declare(self, ctx: InitContext, sizes: Shape) -> None:
        self._add_weights(ctx, self.out_channels, sizes[0])

    @checks_input
    def forward(self, x: Tensor) -> Tensor:
        return ops.conv(
            x,
            self.weight,
            self.bias,
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            groups=self.groups,
        )


@dataclass(frozen=True, kw_only=True)
class _ConvTranspose(_Filters):
    output_padding: PerAxis = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_window(output_padding=0)
        settings = self.stride, self.padding, self.output_padding
        check_output_padding(type(self).__name__, self._axes, *settings)

    def _declare(self, ctx: InitContext, sizes: Shape) -> None:
        self._add_weights(ctx, sizes[0], self.out_channels)

    @checks_input
    def forward(self, x: Tensor) -> Tensor:
        return ops.conv_transpose(
            x,
            self.weight,
            self.bias,
            stride=self.stride,
            padding=self.padding,
            output_padding=self.output_padding,
            dilation=self.dilation,
            groups=self.groups,
        )


@built_in
class Conv1d(_Conv):
    """Cross-correlation of lines. ``weight`` is ``(out_channels, C / groups, k)``."""

    _axes = 1


@built_in
class Conv2d(_Conv):
    """Cross-correlation of images. ``weight`` is ``(out_channels, C / groups, kh, kw)``.

    It and ``bias`` start uniform within ``1 / sqrt(fan_in)``, where ``fan_in`` is a filter's size.
    """

    _axes = 2


@built_in
class Conv3d(_Conv):
    """Cross-correlation of volumes. ``weight`` is ``(out_channels, C / groups, kd, kh, kw)``."""

    _axes = 3


@built_in
class ConvTranspose1d(_ConvTranspose):
    """The adjoint of `Conv1d`, with the size rule of `ConvTranspose2d`."""

    _axes = 1


@built_in
class ConvTranspose2d(_ConvTranspose):
    """The adjoint of `Conv2d`. ``weight`` is ``(C, out_channels / groups, kh, kw)``.

    Length ``n`` becomes ``(n - 1) * stride + dilation * (k - 1) + 1 + output_padding``, less the
    padding on both sides. With ``padding="same"`` it becomes ``n * stride``.
    """

    _axes = 2


@built_in
class ConvTranspose3d(_ConvTranspose):
    """The adjoint of `Conv3d`, with the size rule of `ConvTranspose2d`."""

    _axes = 3
