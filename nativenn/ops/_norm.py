"""The parts of batch normalisation."""

from nativenn._dispatch.kernel_call import KernelCall
from nativenn._graph.lower import Backend, BackendTensor, copy_call
from nativenn._graph.node import Calls, Gradients
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import operation
from nativenn.ops._elementwise import sqrt
from nativenn.ops._second_order import differentiate_as
from nativenn.traits._epilogue import Clip
from nativenn.traits.norm import channel_shape


@operation(several=True, hook="_batch_moments")
def batch_moments(x: Tensor) -> list[Spec]:
    """Each channel's mean and variance. Their gradient is part of that of `batch_norm`."""
    return [Spec(channel_shape("batch_norm", x.shape, 1), x.dtype)] * 2


@operation(in_place=1, hook="_batch_norm")
def batch_norm(
    x: Tensor, mean: Tensor, var: Tensor, weight: Tensor, bias: Tensor, eps: float, training: bool
) -> Tensor:
    """In ``training``, the mean and the variance are those of ``x``."""
    channels = channel_shape("batch_norm", x.shape, 1)
    for vector in mean, var, weight, bias:
        if (vector.shape, vector.dtype) != (channels, x.dtype):
            raise ValueError(f"batch_norm: {vector} does not fit the channels of {x}")
    return x


@operation(several=True, hook="_batch_norm_backward")
def batch_norm_grad(
    dy: Tensor, x: Tensor, mean: Tensor, var: Tensor, weight: Tensor, eps: float, training: bool
) -> list[Tensor]:
    return [x, weight, weight]


@batch_norm.gradient
def _batch_norm_gradients(
    dy: Tensor, y: Tensor, x: Tensor, *vectors: Tensor, eps: float, training: bool
) -> Gradients:
    mean, var, weight, _ = vectors
    dx, dweight, dbias = batch_norm_grad(dy, x, mean, var, weight, eps=eps, training=training)
    return dx, None, None, dweight, dbias


@differentiate_as(batch_norm_grad)
def _batch_norm_grad_in_steps(
    dy: Tensor, x: Tensor, mean: Tensor, var: Tensor, weight: Tensor, eps: float, training: bool
) -> Gradients:
    axes, column = (0, *range(2, x.ndim)), x.shape[1:2] + (1,) * (x.ndim - 2)
    if training:  # The statistics follow from `x`, and gradients must pass through them.
        mean = x.mean(axes)
        var = ((x - mean.reshape(column)) ** 2).mean(axes)
    deviation = sqrt(var.reshape(column) + eps)
    normed, dx = (x - mean.reshape(column)) / deviation, dy
    if training:
        dx = dy - dy.mean(axes, keepdims=True) - normed * (dy * normed).mean(axes, keepdims=True)
    return dx * (weight.reshape(column) / deviation), (dy * normed).sum(axes), dy.sum(axes)


# Only the graph's passes make the two with channels last.


@operation(in_place=2, hook="_batch_norm_nhwc")
def batch_norm_nhwc(
    residual: Tensor | None,
    x: Tensor,
    mean: Tensor,
    var: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    clip: Clip,
) -> Tensor:
    return x


@operation(several=True, in_place=1, hook="_batch_norm_nhwc_backward")
def batch_norm_grad_nhwc(
    dy: Tensor,
    y: Tensor | None,
    x: Tensor,
    mean: Tensor,
    var: Tensor,
    weight: Tensor,
    eps: float,
    training: bool,
    clip: Clip,
) -> list[Tensor]:
    """It takes ``dy`` for 0 where ``y`` has reached a limit of ``clip``."""
    return [x, weight, weight]


@operation(in_place=1)
def running_average(old: Tensor, new: Tensor, keep: float, take: float) -> Tensor:
    """``keep * old + take * new``."""
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        raise ValueError(f"batch_norm: the running {old} does not fit the batch's {new}")
    return old


@running_average.lowering
def _lower_running_average(
    backend: Backend,
    out: BackendTensor,
    old: BackendTensor,
    new: BackendTensor,
    keep: float,
    take: float,
) -> Calls:
    if out is not old:
        yield copy_call(backend, out, old)
    yield KernelCall("_scale", out, keep)
    yield KernelCall("_axpy", out, take, new)


@operation(in_place=1)
def increment(counter: Tensor) -> Tensor:
    return counter


@increment.lowering
def _lower_increment(backend: Backend, out: BackendTensor, counter: BackendTensor) -> Calls:
    yield lambda: backend.load(out, backend.to_numpy(counter) + 1)
