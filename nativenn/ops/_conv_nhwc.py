"""The three passes of a convolution with channels last. Only the graph's passes make them.

Lines ``(N, L, C)`` run as images of height one. A residual comes first, to be overwritten.
"""

from nativenn._arguments import Shape
from nativenn._dispatch.kernel_call import KernelCall
from nativenn._graph.lower import Backend, BackendTensor
from nativenn._graph.node import Calls
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import operation
from nativenn.ops._window import lift, with_residual
from nativenn.traits import Window
from nativenn.traits._epilogue import Clip


@operation(in_place=1)
def conv_nhwc(
    residual: Tensor | None, x: Tensor, w: Tensor, bias: Tensor | None, shape: Shape, **rest: object
) -> Spec:
    return Spec(shape, x.dtype)


@operation(in_place=1)
def conv_transpose_nhwc(
    residual: Tensor | None, dy: Tensor, w: Tensor, shape: Shape, **rest: object
) -> Spec:
    return Spec(shape, dy.dtype)


@operation()
def conv_filter_grad_nhwc(x: Tensor, dy: Tensor, shape: Shape, **rest: object) -> Spec:
    return Spec(shape, x.dtype)


@conv_nhwc.lowering
def _lower_forward(
    backend: Backend,
    out: BackendTensor,
    residual: BackendTensor | None,
    x: BackendTensor,
    w: BackendTensor,
    bias: BackendTensor | None,
    shape: Shape,
    clip: Clip,
    window: Window,
    groups: int,
    winograd: bool,
) -> Calls:
    out, residual = with_residual(out, residual, _as_images(shape))
    yield _call("", winograd, groups, out, _images(x), lift(w), bias, residual, clip, window)


@conv_transpose_nhwc.lowering
def _lower_input_gradient(
    backend: Backend,
    out: BackendTensor,
    residual: BackendTensor | None,
    dy: BackendTensor,
    w: BackendTensor,
    shape: Shape,
    window: Window,
    groups: int,
    winograd: bool,
) -> Calls:
    out, residual = with_residual(out, residual, _as_images(shape))
    yield _call("_backward_input", winograd, groups, out, _images(dy), lift(w), residual, window)


@conv_filter_grad_nhwc.lowering
def _lower_filter_gradient(
    backend: Backend,
    out: BackendTensor,
    x: BackendTensor,
    dy: BackendTensor,
    shape: Shape,
    window: Window,
    groups: int,
    winograd: bool,
) -> Calls:
    yield _call("_backward_filter", winograd, groups, lift(out), _images(x), _images(dy), window)


def _call(which_pass: str, winograd: bool, groups: int, *args: object) -> KernelCall:
    if winograd:
        return KernelCall(f"_winograd_conv2d{which_pass}", *args)
    return KernelCall(f"_conv2d_nhwc{which_pass}", *args, groups)


def _as_images(shape: Shape) -> Shape:
    return shape if len(shape) == 4 else (shape[0], 1, *shape[1:])


def _images(t: BackendTensor) -> BackendTensor:
    images: BackendTensor = t.reshape(_as_images(t.shape))
    return images
