"""Pooling over 1, 2 or 3 spatial axes. The stride defaults to the kernel size."""

from nativenn._arguments import Shape, flag
from nativenn._dispatch.kernel_call import KernelCall
from nativenn._graph.lower import Backend, BackendTensor
from nativenn._graph.node import Calls, Gradients
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import operation
from nativenn.ops._base import Operand, floats, public
from nativenn.ops._window import lift, over_images, spatial_shape
from nativenn.traits import Window
from nativenn.traits.pool import pooling_geometry
from nativenn.traits.window import Padding, PerAxis


@operation()
def max_pool_op(x: Tensor, size: Shape, window: Window) -> Spec:
    return Spec(x.shape[:2] + size, x.dtype)


@operation()
def max_pool_grad(dy: Tensor, x: Tensor, size: Shape, window: Window) -> Tensor:
    return x


@max_pool_op.gradient
def _max_pool_gradients(dy: Tensor, y: Tensor, x: Tensor, **options: object) -> Gradients:
    return [max_pool_grad(dy, x, **options)]


@max_pool_op.lowering
def _lower_max_pool(
    backend: Backend, *tensors: BackendTensor, size: Shape, window: Window
) -> Calls:
    yield KernelCall(f"_max_pool{len(window.kernel)}d", *map(lift, tensors), window)


@max_pool_grad.lowering
def _lower_max_pool_grad(
    backend: Backend, *tensors: BackendTensor, size: Shape, window: Window
) -> Calls:
    hook, indices = f"_max_pool{len(window.kernel)}d_backprop", None
    yield KernelCall(hook, *map(lift, tensors), indices, window)


@public
def max_pool(
    x: Operand,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    *,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """Return the largest element of each window over ``(N, C, *spatial)``. Padding never wins."""
    op = "max_pool"
    (x,) = floats(op, x)
    spatial_shape(op, x)
    window, shape = pooling_geometry(op, x.shape, kernel_size, stride, padding, dilation, ceil_mode)
    return max_pool_op(x, size=shape[2:], window=over_images(window))


@operation()
def avg_pool_op(x: Tensor, size: Shape, window: Window, count_include_pad: bool) -> Spec:
    return Spec(x.shape[:2] + size, x.dtype)


@operation()
def avg_pool_grad(dy: Tensor, size: Shape, window: Window, count_include_pad: bool) -> Spec:
    return Spec(dy.shape[:2] + size, dy.dtype)


# Average pooling is linear, so each of the two is the other's gradient.


@avg_pool_op.gradient
def _avg_pool_gradients(dy: Tensor, y: Tensor, x: Tensor, size: Shape, **rest: object) -> Gradients:
    return [avg_pool_grad(dy, size=x.shape[2:], **rest)]


@avg_pool_grad.gradient
def _avg_pool_grad_gradients(
    dy: Tensor, y: Tensor, x: Tensor, size: Shape, **rest: object
) -> Gradients:
    return [avg_pool_op(dy, size=x.shape[2:], **rest)]


@avg_pool_op.lowering
def _lower_avg_pool(
    backend: Backend, *tensors: BackendTensor, size: Shape, window: Window, count_include_pad: bool
) -> Calls:
    hook = f"_avg_pool{len(window.kernel)}d"
    yield KernelCall(hook, *map(lift, tensors), window, count_include_pad)


@avg_pool_grad.lowering
def _lower_avg_pool_grad(
    backend: Backend, *tensors: BackendTensor, size: Shape, window: Window, count_include_pad: bool
) -> Calls:
    hook = f"_avg_pool{len(window.kernel)}d_backprop"
    yield KernelCall(hook, *map(lift, tensors), window, count_include_pad)


@public
def avg_pool(
    x: Operand,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    *,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """Return the mean of each window over ``(N, C, *spatial)``."""
    op = "avg_pool"
    (x,) = floats(op, x)
    spatial_shape(op, x)
    window, shape = pooling_geometry(op, x.shape, kernel_size, stride, padding, 1, ceil_mode)
    counts = flag(op, "count_include_pad", count_include_pad)
    return avg_pool_op(x, size=shape[2:], window=over_images(window), count_include_pad=counts)
