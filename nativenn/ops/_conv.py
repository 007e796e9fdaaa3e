"""Convolution and its transpose, over 1, 2 or 3 spatial axes."""

from nativenn._arguments import Shape, integer, per_axis
from nativenn._dispatch.kernel_call import KernelCall
from nativenn._graph.lower import Backend, BackendTensor
from nativenn._graph.node import Calls, Gradients
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import current, operation
from nativenn.ops._base import Operand, public
from nativenn.ops._products import (
    activation_of,
    bias_add,
    bias_grad,
    check_bias,
    with_bias,
    with_epilogue,
)
from nativenn.ops._window import lift, over_images, spatial_shape
from nativenn.traits import Window
from nativenn.traits._convolution import convolution_geometry
from nativenn.traits._epilogue import NO_CLIP, Clip
from nativenn.traits.window import MAX_STEP, Padding, PerAxis, padding_pairs

# Each pass has its result's ``shape`` as an option, and a geometry: ``window``, ``groups``, and
# ``winograd``, which says whether its channels-last form may use that method.


@operation()
def conv_op(x: Tensor, w: Tensor, bias: Tensor | None, shape: Shape, **rest: object) -> Spec:
    return Spec(shape, x.dtype)


@operation()
def conv_transpose_op(dy: Tensor, w: Tensor, shape: Shape, **geometry: object) -> Spec:
    return Spec(shape, dy.dtype)


@operation()
def conv_filter_grad(x: Tensor, dy: Tensor, shape: Shape, **geometry: object) -> Spec:
    return Spec(shape, x.dtype)


# Each of the three passes is linear in both of its tensors, with the other two as its gradients.


@conv_op.gradient
def _conv_gradients(
    dy: Tensor,
    y: Tensor,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    shape: Shape,
    **geometry: object,
) -> Gradients:
    dw, dbias = conv_filter_grad(x, dy, shape=w.shape, **geometry), bias_grad(dy, axis=1)
    return conv_transpose_op(dy, w, shape=x.shape, **geometry), dw, dbias


@conv_transpose_op.gradient
def _conv_transpose_gradients(
    dy: Tensor, y: Tensor, x: Tensor, w: Tensor, shape: Shape, **geometry: object
) -> Gradients:
    dw = conv_filter_grad(dy, x, shape=w.shape, **geometry)
    return conv_op(dy, w, None, shape=x.shape, **geometry), dw


@conv_filter_grad.gradient
def _conv_filter_grad_gradients(
    dw: Tensor, y: Tensor, x: Tensor, dy: Tensor, shape: Shape, **geometry: object
) -> Gradients:
    dx = conv_transpose_op(dy, dw, shape=x.shape, **geometry)
    return dx, conv_op(x, dw, None, shape=dy.shape, **geometry)


@conv_op.decomposition
def _conv_in_steps(
    x: Tensor, w: Tensor, bias: Tensor | None, clip: Clip = NO_CLIP, **options: object
) -> Tensor:
    # The plain convolution cannot be taken apart, so a backend that lacks it hears of that.
    return with_epilogue(conv_op.whole(x, w, None, **options), bias, 1, clip)


@conv_op.lowering
def _lower_conv(
    backend: Backend,
    out: BackendTensor,
    x: BackendTensor,
    w: BackendTensor,
    bias: BackendTensor | None,
    window: Window,
    groups: int,
    clip: Clip = NO_CLIP,
    **rest: object,
) -> Calls:
    tensors, activation = (lift(out), lift(x), lift(w)), activation_of(clip)
    if bias is None and activation is None:
        yield KernelCall(_hook(window, "forward"), *tensors, window, groups)
    else:
        yield KernelCall(_hook(window, "fused"), *tensors, bias, activation, window, groups)


@conv_transpose_op.lowering
def _lower_conv_transpose(
    backend: Backend, *tensors: BackendTensor, window: Window, groups: int, **rest: object
) -> Calls:
    yield KernelCall(_hook(window, "backward_input"), *map(lift, tensors), window, groups)


@conv_filter_grad.lowering
def _lower_conv_filter_grad(
    backend: Backend, *tensors: BackendTensor, window: Window, groups: int, **rest: object
) -> Calls:
    yield KernelCall(_hook(window, "backward_filter"), *map(lift, tensors), window, groups)


def _hook(window: Window, which_pass: str) -> str:
    return f"_conv{len(window.kernel)}d_{which_pass}"


@public
def conv(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """Correlate ``(N, C, *spatial)`` with a ``weight`` of ``(filters, C / groups, *kernel)``."""
    x, w, bias = with_bias("conv", x, weight, bias)
    spatial_shape("conv", x)
    settings = groups, stride, padding, dilation
    window, groups, shape = convolution_geometry("conv", x.shape, w.shape, *settings)
    check_bias("conv", bias, shape[1])
    return conv_op(x, w, bias, shape=shape, **_geometry(window, groups))


@public
def conv_transpose(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """Apply the adjoint of `conv`. ``weight`` is ``(C, filters / groups, *kernel)``."""
    op = "conv_transpose"
    x, w, bias = with_bias(op, x, weight, bias)
    spatial, groups = spatial_shape(op, x), integer(op, "groups", groups, 1)
    if w.ndim != x.ndim or w.shape[0] != x.shape[1] or w.shape[0] % groups or 0 in spatial:
        raise ValueError(
            f"{op}: x has shape {x.shape} and weight has {w.shape}, but with groups={groups} they "
            "must be (N, C, *spatial) and (C, filters / groups, *kernel)"
        )
    check_bias(op, bias, w.shape[1] * groups)
    size = transposed_size(op, spatial, w.shape[2:], stride, padding, dilation, output_padding)
    shape = (x.shape[0], w.shape[1] * groups, *size)
    window, _, _ = convolution_geometry(op, shape, w.shape, groups, stride, padding, dilation)
    y = conv_transpose_op(x, w, shape=shape, **_geometry(window, groups))
    return y if bias is None else bias_add(y, bias, axis=1)


def _geometry(window: Window, groups: int) -> dict[str, object]:
    return {"window": over_images(window), "groups": groups, "winograd": current().winograd}


def check_output_padding(
    op: str, axes: int, stride: PerAxis, padding: Padding, extra: PerAxis
) -> Shape:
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
    op: str,
    spatial: Shape,
    kernel: PerAxis,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    extra: PerAxis,
) -> Shape:
    """Return the lengths that a transposed convolution makes of ``spatial``."""
    axes = len(spatial)
    extras = check_output_padding(op, axes, stride, padding, extra)
    given = {"the kernel size": kernel, "stride": stride, "dilation": dilation}
    kernels, strides, dilations = (per_axis(op, k, v, axes, 1, MAX_STEP) for k, v in given.items())
    pairs = padding_pairs(op, padding, axes)
    if pairs is None:
        return tuple(n * s for n, s in zip(spatial, strides, strict=True))
    settings = zip(spatial, strides, pairs, kernels, dilations, extras, strict=True)
    size = tuple((n - 1) * s + d * (k - 1) + 1 - sum(pair) + e for n, s, pair, k, d, e in settings)
    if any(length < 1 for length in size):
        raise ValueError(f"{op}: padding {padding} leaves an output of size {size}")
    return size
