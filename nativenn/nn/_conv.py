"""Convolution layers. The model infers their input channels."""

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

from nativenn import traits
from nativenn.nn._layer import add_weights, built_in
from nativenn.nn._window import WindowLayer
from nativenn.traits._values import Shape, flag, integer
from nativenn.traits.window import Padding, PerAxis, padding_pairs, resolve_window

if TYPE_CHECKING:
    from nativenn.nn._context import Context
    from nativenn.nn._graph import InitContext


@dataclass(frozen=True)
class _Filters(WindowLayer):
    """The settings and the three passes that a convolution and its transpose both use."""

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

    def _add_weights(self, ctx: "InitContext", filters: int, channels: int) -> None:
        shape = (filters, channels // self.groups, *self._each("kernel_size"))
        add_weights(ctx, shape, self.out_channels if self.bias else None)

    def _new_output(self, ctx: "Context", x: Any) -> Any:
        ctx._kept = x
        return ctx.empty((x.shape[0], *self._output_shape(x.shape[1:])))

    def output_shape(self, input_shape: Shape) -> Shape:
        return self._output_shape(input_shape)

    def _output_shape(self, input_shape: Shape) -> Shape:
        raise NotImplementedError

    def _run(self, ctx: "Context", which: str, a: Any, b: Any, out: Any, **extra: Any) -> Any:
        """Call ``conv*d_<which>`` on two tensors. A backward pass also takes its result's shape."""
        lifted = self._lift(out)
        self._op(ctx.backend, "conv{}d_" + which)(
            self._lift(a),
            self._lift(b),
            *([] if which == "forward" else [lifted.shape]),
            groups=self.groups,
            out=lifted,
            **self._geometry("stride", "dilation"),
            **extra,
        )
        return out

    def _backward_params(self, ctx: "Context", dy: Any, wide: Any, narrow: Any) -> None:
        self._run(ctx, "backward_filter", wide, narrow, ctx.grads["weight"])
        if self.bias:
            ctx.backend.bias_grad(dy, axis=1, out=ctx.grads["bias"])


@dataclass(frozen=True)
class _Conv(_Filters):
    def _output_shape(self, input_shape: Shape) -> Shape:
        window = self.kernel_size, self.stride, self.padding, self.dilation
        _, size = resolve_window(type(self).__name__, self._spatial(input_shape), *window)
        return (self.out_channels, *size)

    def init(self, ctx: "InitContext", input_shape: Shape) -> None:
        self._add_weights(ctx, self.out_channels, input_shape[0])

    def forward(self, ctx: "Context", x: Any) -> Any:
        out = self._new_output(ctx, x)
        return self._run(ctx, "forward", x, ctx.params["weight"], out, bias=ctx.params.get("bias"))

    def backward_input(self, ctx: "Context", dy: Any) -> Any:
        dx = ctx.empty(ctx._kept.shape)
        return self._run(ctx, "backward_input", dy, ctx.params["weight"], dx)

    def backward_params(self, ctx: "Context", dy: Any) -> None:
        self._backward_params(ctx, dy, ctx._kept, dy)


@dataclass(frozen=True, kw_only=True)
class _ConvTranspose(_Filters):
    output_padding: PerAxis = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._settle_window(output_padding=0)
        op, extra = type(self).__name__, self._each("output_padding")
        if any(e >= s for e, s in zip(extra, self._each("stride"), strict=True)):
            raise ValueError(
                f"{op}: output_padding is {self.output_padding}, but must be less than the "
                f"stride, {self.stride}"
            )
        if self.padding == "same" and any(extra):
            raise ValueError(f"{op}: padding='same' fixes the size, so output_padding must be 0")

    def _output_shape(self, input_shape: Shape) -> Shape:
        spatial, strides = self._spatial(input_shape), self._each("stride")
        padding = padding_pairs(type(self).__name__, self.padding, self._axes)
        if padding is None:
            return (self.out_channels, *(n * s for n, s in zip(spatial, strides, strict=True)))
        others = map(self._each, ("kernel_size", "dilation", "output_padding"))
        size = tuple(
            (n - 1) * s + d * (k - 1) + 1 - sum(pair) + extra
            for n, s, pair, k, d, extra in zip(spatial, strides, padding, *others, strict=True)
        )
        if min(size) < 1:
            raise ValueError(f"padding {self.padding} leaves an output of size {size}")
        return (self.out_channels, *size)

    def init(self, ctx: "InitContext", input_shape: Shape) -> None:
        self._add_weights(ctx, input_shape[0], self.out_channels)

    def forward(self, ctx: "Context", x: Any) -> Any:
        out = self._run(ctx, "backward_input", x, ctx.params["weight"], self._new_output(ctx, x))
        if self.bias:
            ctx.backend.bias_add(out, ctx.params["bias"], axis=1)
        return out

    def backward_input(self, ctx: "Context", dy: Any) -> Any:
        return self._run(ctx, "forward", dy, ctx.params["weight"], ctx.empty(ctx._kept.shape))

    def backward_params(self, ctx: "Context", dy: Any) -> None:
        self._backward_params(ctx, dy, dy, ctx._kept)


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
