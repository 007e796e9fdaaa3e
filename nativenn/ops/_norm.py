"""The parts of batch normalisation."""

from typing import Any

from nativenn._dispatch.bind import bind
from nativenn._graph.lower import copier
from nativenn._graph.node import Calls
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import operation


@operation(several=True)
def batch_moments(x: Tensor) -> list[Spec]:
    """Each channel's mean and variance. Their gradient is part of that of `batch_norm`."""
    return [Spec(x.shape[1:2], x.dtype)] * 2


@batch_moments.lowering
def _(backend: Any, out: Any, x: Any) -> Calls:
    yield bind(backend, "batch_moments", out=out, mean=out[0], var=out[1], x=x)


@operation(in_place=1)
def batch_norm(x: Tensor, *vectors: Tensor, eps: float, training: bool) -> Tensor:
    """Takes the mean, variance, weight and bias. In ``training`` the first two are those of x."""
    for vector in vectors:
        if (vector.shape, vector.dtype) != (x.shape[1:2], x.dtype):
            raise ValueError(f"batch_norm: {vector} does not fit the channels of {x}")
    return x


@operation(several=True)
def _batch_norm_grad(dy: Tensor, x: Tensor, *vectors: Tensor, **options: Any) -> list[Tensor]:
    return [x, vectors[0], vectors[0]]


@batch_norm.gradient
def _(dy: Tensor, y: Tensor, x: Tensor, *vectors: Tensor, **options: Any) -> Any:
    dx, dweight, dbias = _batch_norm_grad(dy, x, *vectors[:3], **options)
    return dx, None, None, dweight, dbias


@batch_norm.lowering
def _(backend: Any, out: Any, x: Any, *vectors: Any, eps: float, training: bool) -> Calls:
    named = dict(zip(("mean", "var", "weight", "bias"), vectors, strict=True))
    yield bind(backend, "batch_norm", out=out, x=x, eps=eps, **named)


@_batch_norm_grad.lowering
def _(backend: Any, out: Any, *inputs: Any, **options: Any) -> Calls:
    names = ("dx", "dweight", "dbias", "dy", "x", "mean", "var", "weight")
    named = dict(zip(names, (*out, *inputs), strict=True))
    yield bind(backend, "batch_norm_backward", out=out, **named, **options)


@operation(in_place=1)
def running_average(old: Tensor, new: Tensor, keep: float, take: float) -> Tensor:
    """``keep * old + take * new``."""
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        raise ValueError(f"batch_norm: the running {old} does not fit the batch's {new}")
    return old


@running_average.lowering
def _(backend: Any, out: Any, old: Any, new: Any, keep: float, take: float) -> Calls:
    if out is not old:
        yield copier(backend, out, old)
    yield bind(backend, "scale", dst=out, factor=keep)
    yield bind(backend, "axpy", dst=out, scale=take, a=new)


@operation(in_place=1)
def increment(counter: Tensor) -> Tensor:
    return counter


@increment.lowering
def _(backend: Any, out: Any, counter: Any) -> Calls:
    yield lambda: backend.load(out, backend.to_numpy(counter) + 1)
