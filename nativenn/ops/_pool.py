"""Pooling over 1, 2 or 3 spatial axes. The stride defaults to the kernel size."""

from typing import Any

from nativenn import traits
from nativenn._arguments import Shape, flag
from nativenn._dispatch.bind import bind
from nativenn._graph.node import Calls
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import Primitive, current, operation
from nativenn.ops._base import Operand, floats, public
from nativenn.ops._window import (
    Sliding,
    as_volume,
    from_volume,
    lift,
    slide,
    spatial_shape,
    volume_size,
)
from nativenn.traits.window import Padding, PerAxis


def _pool_volumes(op: Primitive, trait: type) -> None:
    """Let ``op`` pool channels-last images as volumes, whose last axis is the channels."""

    @op.channels_last
    def _(*inputs: Tensor, size: Shape, sliding: Sliding, **counting: bool) -> Any:
        x = inputs[-1]
        if sliding.axes > 2 or not x.size or not isinstance(current().backend, trait):
            return None
        geometry = {"size": volume_size(x, size), "sliding": sliding.over_channels()}
        volume = op(*map(as_volume, inputs), **geometry, **counting)
        return from_volume(volume, volume.shape[-1 - len(size) : -1])


@operation()
def _max_pool(x: Tensor, size: Shape, sliding: Sliding) -> Spec:
    return Spec(x.shape[:2] + size, x.dtype)


@operation()
def _max_pool_grad(dy: Tensor, x: Tensor, size: Shape, sliding: Sliding) -> Tensor:
    return x


_max_pool.gradient(lambda dy, y, x, **options: [_max_pool_grad(dy, x, **options)])

_pool_volumes(_max_pool, traits.MaxPool3d)
_pool_volumes(_max_pool_grad, traits.MaxPool3d)


@_max_pool.lowering
def _(backend: Any, out: Any, x: Any, size: Shape, sliding: Sliding) -> Calls:
    yield bind(backend, f"max_pool{sliding.axes}d", **sliding.arguments(out=out, x=x))


@_max_pool_grad.lowering
def _(backend: Any, out: Any, dy: Any, x: Any, size: Shape, sliding: Sliding) -> Calls:
    arguments = sliding.arguments(out=out, dy=dy, x=x)
    yield bind(backend, f"max_pool{sliding.axes}d_backprop", indices=None, **arguments)


@public
def max_pool(
    x: Operand,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    *,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Any:
    """Return the largest element of each window over ``(N, C, *spatial)``. Padding never wins."""
    op, (x,) = "max_pool", floats("max_pool", x)
    window = kernel_size, stride, padding, dilation, flag(op, "ceil_mode", ceil_mode)
    sliding, size = slide(op, spatial_shape(op, x), *window)
    return _max_pool(x, size=size, sliding=sliding)


@operation()
def _avg_pool(x: Tensor, size: Shape, **options: Any) -> Spec:
    return Spec(x.shape[:2] + size, x.dtype)


@operation()
def _avg_pool_grad(dy: Tensor, size: Shape, **options: Any) -> Spec:
    return Spec(dy.shape[:2] + size, dy.dtype)


_avg_pool.gradient(lambda dy, y, x, size, **rest: [_avg_pool_grad(dy, size=x.shape[2:], **rest)])
_avg_pool_grad.gradient(lambda dy, y, x, size, **rest: [_avg_pool(dy, size=x.shape[2:], **rest)])

_pool_volumes(_avg_pool, traits.AvgPool3d)
_pool_volumes(_avg_pool_grad, traits.AvgPool3d)


@_avg_pool.lowering
def _(backend: Any, out: Any, x: Any, size: Shape, sliding: Sliding, **counting: bool) -> Calls:
    yield bind(backend, f"avg_pool{sliding.axes}d", **sliding.arguments(out=out, x=x), **counting)


@_avg_pool_grad.lowering
def _(backend: Any, out: Any, dy: Any, size: Shape, sliding: Sliding, **counting: bool) -> Calls:
    arguments = sliding.arguments(out=out, dy=dy) | {"input_shape": lift(out).shape}
    yield bind(backend, f"avg_pool{sliding.axes}d_backprop", **arguments, **counting)


@public
def avg_pool(
    x: Operand,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    *,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Any:
    """Return the mean of each window over ``(N, C, *spatial)``."""
    op, (x,) = "avg_pool", floats("avg_pool", x)
    window = kernel_size, stride, padding, 1, flag(op, "ceil_mode", ceil_mode)
    sliding, size = slide(op, spatial_shape(op, x), *window)
    counts = flag(op, "count_include_pad", count_include_pad)
    return _avg_pool(x, size=size, sliding=sliding, count_include_pad=counts)
