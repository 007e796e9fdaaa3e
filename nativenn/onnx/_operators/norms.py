"""Normalisation. Statistics have at least float32, whatever ``stash_type`` would allow."""

import math
from collections.abc import Iterator
from typing import Any, Literal

from nativenn import ops
from nativenn._arguments import axis_of, integer, non_negative
from nativenn.onnx._operators.table import Flag, Ints, Statistic, Value, Weight, operator
from nativenn.ops._base import floats
from nativenn.ops._norm import batch_moments, batch_norm


@operator(results=3)
def BatchNormalization(
    x: Value,
    scale: Weight,
    bias: Weight,
    mean: Statistic,
    var: Statistic,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: Flag = 0,
) -> Iterator[Any]:
    (x,) = floats("BatchNormalization", x)
    images = x if x.ndim > 1 else x[:, None]
    moments = batch_moments(images) if training_mode else (mean, var)
    vectors = (t.astype(x.dtype) for t in (*moments, scale, bias))
    eps = non_negative("BatchNormalization", "epsilon", epsilon)
    yield batch_norm(images, *vectors, eps=eps, training=bool(training_mode)).reshape(x.shape)
    for old, new in zip((mean, var), moments, strict=True):
        yield old * momentum + ops.stop_gradient(new) * (1 - momentum)


@operator()
def InstanceNormalization(x: Value, scale: Weight, bias: Weight, *, epsilon: float = 1e-5) -> Any:
    return ops.group_norm(x, x.shape[1], scale, bias, eps=epsilon)


@operator()
def GroupNormalization(
    x: Value,
    scale: Weight,
    bias: Weight,
    *,
    epsilon: float = 1e-5,
    num_groups: int,
    stash_type: int = 1,
) -> Any:
    return ops.group_norm(x, num_groups, scale, bias, eps=epsilon)


def _normalised(norm: Any, x: Value, vectors: list[Value], axis: int, eps: float) -> Any:
    """Apply a norm over the axes from ``axis`` on, with a scale and any bias that broadcast."""
    axis = axis_of("its axis", axis, x.shape)
    shape = x.shape[axis:]
    rows = x.reshape(*x.shape[:axis], math.prod(shape))
    if all(vector.shape == shape for vector in vectors):
        flat = (vector.reshape(vector.size) for vector in vectors)
        return norm(rows, *flat, eps=eps).reshape(x.shape)
    y = norm(rows, eps=eps).reshape(x.shape) * vectors[0]
    return y + vectors[1] if len(vectors) > 1 else y


@operator(results=3)
def LayerNormalization(
    x: Value,
    scale: Weight,
    bias: Weight = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Iterator[Any]:
    yield _normalised(ops.layer_norm, x, [scale] if bias is None else [scale, bias], axis, epsilon)
    axes = tuple(range(x.ndim)[axis:])
    yield ops.mean(x, axes, keepdims=True)
    yield 1 / ops.sqrt(ops.var(x, axes, keepdims=True) + epsilon)


@operator()
def RMSNormalization(
    x: Value, scale: Weight, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    return _normalised(ops.rms_norm, x, [scale], axis, epsilon)


@operator()
def LpNormalization(x: Value, *, axis: int = -1, p: Literal[1, 2] = 2) -> Any:
    sums = ops.sum(abs(x) if p == 1 else x * x, axis, keepdims=True)
    sums = ops.where(sums == 0, 1, sums)
    return x / (sums if p == 1 else ops.sqrt(sums))


@operator()
def MeanVarianceNormalization(x: Value, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Any:
    return (x - x.mean(axes, keepdims=True)) / (ops.std(x, axes, keepdims=True) + epsilon)


@operator()
def LRN(x: Value, *, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0, size: int) -> Any:
    squares = (x * x).reshape(x.shape[0], 1, x.shape[1], math.prod(x.shape[2:]))
    size = integer("LRN", "size", size, 1, 2**16)
    around = (size - 1) // 2, size // 2
    means = ops.avg_pool(squares, (size, 1), 1, (around, 0)).reshape(x.shape)
    return x / (bias + alpha * means) ** beta
