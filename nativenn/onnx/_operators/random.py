"""Dropout and random draws. They follow the model's seed, whatever ``seed`` a node has."""

import math
from collections.abc import Iterator
from typing import Any, Literal

from nativenn import ops
from nativenn._arguments import integer, shape_of
from nativenn.onnx._description import TYPES
from nativenn.onnx._errors import UnsupportedModel
from nativenn.onnx._operators.context import RUN, afford
from nativenn.onnx._operators.table import AnyType, Ints, Known, Outline, Value, operator

FloatType = Literal[0, 1, 10, 11]


@operator(results=2, limit="Not with `training_mode` and a ratio above 0")
def Dropout(
    x: Value, ratio: Known = None, training_mode: Known = None, *, seed: int = 0
) -> Iterator[Any]:
    if training_mode is not None and training_mode.item() and (ratio is None or ratio.item()):
        raise UnsupportedModel("training_mode is not supported; export the model in eval mode")
    yield x
    yield ops.ones(x.shape, bool)


def _typed(draws: Any, dtype: int, like: Outline = None) -> Any:
    return draws.astype(RUN.get().type_for(TYPES[dtype]) if dtype else like.dtype)


def _affordable(shape: Ints) -> Ints:
    shape = shape_of("it", "shape", shape)
    afford(math.prod(shape))
    return shape


@operator()
def RandomNormal(
    *, dtype: FloatType = 1, mean: float = 0.0, scale: float = 1.0, seed: float = 0, shape: Ints
) -> Any:
    return _typed(mean + scale * ops.random_normal(_affordable(shape)), dtype)


@operator()
def RandomNormalLike(
    x: Outline, *, dtype: FloatType = 0, mean: float = 0.0, scale: float = 1.0, seed: float = 0
) -> Any:
    return _typed(mean + scale * ops.random_normal(x.shape), dtype, x)


@operator()
def RandomUniform(
    *, dtype: FloatType = 1, low: float = 0.0, high: float = 1.0, seed: float = 0, shape: Ints
) -> Any:
    return _typed(low + (high - low) * ops.random_uniform(_affordable(shape)), dtype)


@operator()
def RandomUniformLike(
    x: Outline, *, dtype: FloatType = 0, low: float = 0.0, high: float = 1.0, seed: float = 0
) -> Any:
    return _typed(low + (high - low) * ops.random_uniform(x.shape), dtype, x)


@operator()
def Bernoulli(chances: Value, *, dtype: AnyType = 0, seed: float = 0) -> Any:
    return _typed(ops.random_uniform(chances.shape) < chances, dtype, chances)


@operator()
def Multinomial(
    logits: Value, *, dtype: Literal[6, 7] = 6, sample_size: int = 1, seed: float = 0
) -> Any:
    """A draw's class is the number of running sums of chances that it has reached."""
    rows, _ = logits.shape
    sums = ops.cumsum(ops.softmax(logits), 1)
    draws = ops.random_uniform((rows, integer("it", "sample_size", sample_size), 1))
    return _typed((sums[:, None, :-1] <= draws * sums[:, None, -1:]).sum(2), dtype)
