"""The parts of batch normalisation."""

from functools import partial
from typing import Any

from nativenn import traits
from nativenn._dispatch.bind import bind
from nativenn._graph.layout import from_last, to_last
from nativenn._graph.lower import copier
from nativenn._graph.node import Calls
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import current, operation
from nativenn.ops._folding import folded
from nativenn.traits._epilogue import NO_CLIP


@operation(several=True)
def batch_moments(x: Tensor) -> list[Spec]:
    """Each channel's mean and variance. Their gradient is part of that of `batch_norm`."""
    return [Spec(x.shape[1:2], x.dtype)] * 2


@batch_moments.lowering
def _(backend: Any, out: Any, x: Any) -> Calls:
    yield bind(backend, "batch_moments", out=out, mean=out[0], var=out[1], x=x)


@batch_moments.channels_last
def _(x: Tensor) -> Any:
    return batch_moments(to_last(x).reshape(-1, x.shape[1])) if x.size else None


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


batch_norm.folding(folded)


@operation(in_place=2, takes_residual=True, takes_clip=True)
def _batch_norm_nhwc(residual: Tensor | None, x: Tensor, *vectors: Tensor, eps: float) -> Tensor:
    return x


@operation(several=True, in_place=1, takes_mask=True)
def _batch_norm_grad_nhwc(
    dy: Tensor, y: Tensor | None, x: Tensor, *vectors: Tensor, **options: Any
) -> list[Tensor]:
    return [x, vectors[0], vectors[0]]


@batch_norm.channels_last
def _(x: Tensor, *vectors: Tensor, eps: float, training: bool) -> Any:
    if not isinstance(current().backend, traits.ChannelsLastBatchNorm):
        return None
    return from_last(_batch_norm_nhwc(None, to_last(x), *vectors, eps=eps))


@_batch_norm_grad.channels_last
def _(dy: Tensor, x: Tensor, *vectors: Tensor, **options: Any) -> Any:
    if not isinstance(current().backend, traits.ChannelsLastBatchNorm):
        return None
    dx, dweight, dbias = _batch_norm_grad_nhwc(to_last(dy), None, to_last(x), *vectors, **options)
    return from_last(dx), dweight, dbias


@_batch_norm_nhwc.lowering
def _(backend: Any, out: Any, *inputs: Any, eps: float, clip: Any = NO_CLIP) -> Calls:
    named = dict(zip(("residual", "x", "mean", "var", "weight", "bias"), inputs, strict=True))
    yield bind(backend, "batch_norm_nhwc", out=out, eps=eps, clip=clip, **named)


@_batch_norm_grad_nhwc.lowering
def _(backend: Any, out: Any, *inputs: Any, clip: Any = NO_CLIP, **options: Any) -> Calls:
    names = ("dx", "dweight", "dbias", "dy", "y", "x", "mean", "var", "weight")
    named = dict(zip(names, (*out, *inputs), strict=True))
    call = bind(backend, "batch_norm_nhwc_backward", out=out, clip=clip, **named, **options)
    # The hook always takes limits, but the public method only with ``y``.
    yield partial(call, clip=None) if named["y"] is None and call.keywords else call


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
