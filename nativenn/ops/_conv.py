"""Convolution and its transpose, over 1, 2 or 3 spatial axes."""

import math
from typing import Any

from nativenn._arguments import Shape, integer, per_axis
from nativenn._dispatch.bind import bind
from nativenn._graph.layout import from_last, moved, to_last
from nativenn._graph.node import Calls
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import current, operation
from nativenn.ops._base import Operand, public
from nativenn.ops._conv_nhwc import (
    conv_filter_grad_nhwc,
    conv_nhwc,
    conv_transpose_nhwc,
    geometry_for,
)
from nativenn.ops._products import bias_add, bias_grad, check_bias, with_bias
from nativenn.ops._window import Sliding, lift, slide, spatial_shape
from nativenn.traits.window import MAX_STEP, Padding, PerAxis, padding_pairs


@operation(takes_activation=True)
def _conv(x: Tensor, w: Tensor, bias: Tensor | None, shape: Shape, **geometry: Any) -> Spec:
    return Spec(shape, x.dtype)


@operation()
def _conv_transpose(dy: Tensor, w: Tensor, shape: Shape, **geometry: Any) -> Spec:
    return Spec(shape, dy.dtype)


@operation()
def _conv_filter_grad(x: Tensor, dy: Tensor, shape: Shape, **geometry: Any) -> Spec:
    return Spec(shape, x.dtype)


# Each of the three passes is linear in both of its tensors, with the other two as its gradients.


@_conv.gradient
def _(dy: Tensor, y: Tensor, x: Tensor, w: Tensor, bias: Any, shape: Shape, **geometry: Any) -> Any:
    dw, dbias = _conv_filter_grad(x, dy, shape=w.shape, **geometry), bias_grad(dy, axis=1)
    return _conv_transpose(dy, w, shape=x.shape, **geometry), dw, dbias


@_conv_transpose.gradient
def _(dy: Tensor, y: Tensor, x: Tensor, w: Tensor, shape: Shape, **geometry: Any) -> Any:
    dw = _conv_filter_grad(dy, x, shape=w.shape, **geometry)
    return _conv(dy, w, None, shape=x.shape, **geometry), dw


@_conv_filter_grad.gradient
def _(dw: Tensor, y: Tensor, x: Tensor, dy: Tensor, shape: Shape, **geometry: Any) -> Any:
    dx = _conv_transpose(dy, dw, shape=x.shape, **geometry)
    return dx, _conv(x, dw, None, shape=dy.shape, **geometry)


@_conv.lowering
def _(
    backend: Any,
    out: Any,
    x: Any,
    w: Any,
    bias: Any,
    shape: Shape,
    sliding: Sliding,
    groups: int,
    winograd: bool,
    activation: str | None = None,
) -> Calls:
    name, arguments = f"conv{sliding.axes}d", sliding.arguments(out=out, x=x, w=w)
    via = f"_{name}_forward" if bias is None and activation is None else f"_{name}_fused"
    epilogue = {"bias": bias, "activation": activation}
    yield bind(backend, f"{name}_forward", via, groups=groups, **epilogue, **arguments)


@_conv_transpose.lowering
def _(
    backend: Any, out: Any, dy: Any, w: Any, shape: Shape, sliding: Sliding, groups: int, **_: Any
) -> Calls:
    arguments = sliding.arguments(out=out, dy=dy, w=w) | {"input_shape": lift(out).shape}
    yield bind(backend, f"conv{sliding.axes}d_backward_input", groups=groups, **arguments)


@_conv_filter_grad.lowering
def _(
    backend: Any, out: Any, x: Any, dy: Any, shape: Shape, sliding: Sliding, groups: int, **_: Any
) -> Calls:
    arguments = sliding.arguments(out=out, x=x, dy=dy) | {"filter_shape": lift(out).shape}
    yield bind(backend, f"conv{sliding.axes}d_backward_filter", groups=groups, **arguments)


@_conv.channels_last
def _(x: Tensor, w: Tensor, bias: Any, shape: Shape, **geometry: Any) -> Any:
    options = geometry_for(x, **geometry)
    return from_last(conv_nhwc(None, to_last(x), w, bias, shape=moved(shape), **options))


@_conv_transpose.channels_last
def _(dy: Tensor, w: Tensor, shape: Shape, **geometry: Any) -> Any:
    options = geometry_for(dy, **geometry)
    return from_last(conv_transpose_nhwc(None, to_last(dy), w, shape=moved(shape), **options))


@_conv_filter_grad.channels_last
def _(x: Tensor, dy: Tensor, shape: Shape, **geometry: Any) -> Any:
    return conv_filter_grad_nhwc(
        to_last(x), to_last(dy), shape=shape, **geometry_for(x, **geometry)
    )


_conv.arithmetic(lambda y, x, w, bias, **_: y.size * math.prod(w.shape[1:]))
_conv_transpose.arithmetic(lambda dx, dy, w, **_: dy.size * math.prod(w.shape[1:]))
_conv_filter_grad.arithmetic(lambda dw, x, dy, **_: dy.size * math.prod(dw.shape[1:]))


@public
def conv(
    x: Operand,
    weight: Operand,
    bias: Operand = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Any:
    """Correlate ``(N, C, *spatial)`` with a ``weight`` of ``(filters, C / groups, *kernel)``."""
    x, w, bias = with_bias("conv", x, weight, bias)
    spatial, groups = spatial_shape("conv", x), integer("conv", "groups", groups, 1)
    if w.ndim != x.ndim or w.shape[1] * groups != x.shape[1] or w.shape[0] % groups:
        raise _misfit("conv", x, w, groups, "(filters, C / groups, *kernel)")
    check_bias("conv", bias, w.shape[0])
    sliding, size = slide("conv", spatial, w.shape[2:], stride, padding, dilation)
    geometry = {"sliding": sliding, "groups": groups, "winograd": current().winograd}
    return _conv(x, w, bias, shape=(x.shape[0], w.shape[0], *size), **geometry)


@public
def conv_transpose(
    x: Operand,
    weight: Operand,
    bias: Operand = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Any:
    """Apply the adjoint of `conv`. ``weight`` is ``(C, filters / groups, *kernel)``."""
    op = "conv_transpose"
    x, w, bias = with_bias(op, x, weight, bias)
    spatial, groups = spatial_shape(op, x), integer(op, "groups", groups, 1)
    if w.ndim != x.ndim or w.shape[0] != x.shape[1] or w.shape[0] % groups or 0 in spatial:
        raise _misfit(op, x, w, groups, "(C, filters / groups, *kernel)")
    check_bias(op, bias, w.shape[1] * groups)
    size = transposed_size(op, spatial, w.shape[2:], stride, padding, dilation, output_padding)
    sliding, _ = slide(op, size, w.shape[2:], stride, padding, dilation)
    shape = (x.shape[0], w.shape[1] * groups, *size)
    y = _conv_transpose(
        x, w, shape=shape, sliding=sliding, groups=groups, winograd=current().winograd
    )
    return y if bias is None else bias_add(y, bias, axis=1)


def _misfit(op: str, x: Tensor, w: Tensor, groups: int, layout: str) -> ValueError:
    return ValueError(
        f"{op}: x has shape {x.shape} and weight has {w.shape}, but with groups={groups} they must "
        f"be (N, C, *spatial) and {layout}"
    )


def check_output_padding(op: str, axes: int, stride: Any, padding: Any, extra: Any) -> Shape:
    """Return ``output_padding`` with one entry for each axis."""
    each = per_axis(op, "output_padding", extra, axes, 0)
    if any(e >= s for e, s in zip(each, per_axis(op, "stride", stride, axes, 1), strict=True)):
        raise ValueError(
            f"{op}: output_padding is {extra}, but must be less than the stride, {stride}"
        )
    if padding_pairs(op, padding, axes) is None and any(each):
        raise ValueError(f"{op}: padding='same' fixes the size, so output_padding must be 0")
    return each


def transposed_size(
    op: str, spatial: Shape, kernel: Any, stride: Any, padding: Any, dilation: Any, extra: Any
) -> Shape:
    """Return the lengths that a transposed convolution makes of ``spatial``."""
    axes = len(spatial)
    extras = check_output_padding(op, axes, stride, padding, extra)
    given = {"the kernel size": kernel, "stride": stride, "dilation": dilation}
    kernels, strides, dilations = (per_axis(op, k, v, axes, 1, MAX_STEP) for k, v in given.items())
    if (pairs := padding_pairs(op, padding, axes)) is None:
        return tuple(n * s for n, s in zip(spatial, strides, strict=True))
    settings = zip(spatial, strides, pairs, kernels, dilations, extras, strict=True)
    size = tuple((n - 1) * s + d * (k - 1) + 1 - sum(pair) + e for n, s, pair, k, d, e in settings)
    if min(size) < 1:
        raise ValueError(f"{op}: padding {padding} leaves an output of size {size}")
    return size
