"""Branches, dropout and random draws."""

import math
from collections.abc import Iterator
from typing import Any, Literal

from nativenn import ops
from nativenn.onnx._description import TYPES
from nativenn.onnx._errors import UnsupportedModel
from nativenn.onnx._operators.context import RUN
from nativenn.onnx._operators.table import Known, Outline, Unconverted, Value, operator

FloatType = Literal[0, 1, 11]


@operator(results=math.inf, limit="If floats decide it, both branches must give equal shapes")
def If(condition: Unconverted, *, then_branch: Any, else_branch: Any) -> Any:
    run = RUN.get()
    decided = run.decided(condition)
    if decided is not None:
        return then_branch() if decided.item() else else_branch()
    results = zip(then_branch(), else_branch(), strict=True)
    pairs = [(run.tensor(a), run.tensor(b)) for a, b in results]
    if any(a.shape != b.shape for a, b in pairs):
        raise UnsupportedModel("its branches give different shapes, and data decides between them")
    return [ops.where(condition.reshape(()), a, b) for a, b in pairs]


@operator(results=2, limit="Not with `training_mode` and a ratio above 0")
def Dropout(
    x: Value, ratio: Known = None, training_mode: Known = None, *, seed: int = 0
) -> Iterator[Any]:
    if training_mode is not None and training_mode.item() and (ratio is None or ratio.item()):
        raise UnsupportedModel("training_mode is not supported; export the model in eval mode")
    yield x
    yield ops.ones(x.shape, bool)


def _typed(draws: Any, like: Outline, dtype: int) -> Any:
    return draws.astype(RUN.get().type_for(TYPES[dtype]) if dtype else like.dtype)


@operator()
def RandomNormalLike(
    x: Outline, *, dtype: FloatType = 0, mean: float = 0.0, scale: float = 1.0
) -> Any:
    return _typed(mean + scale * ops.random_normal(x.shape), x, dtype)


@operator()
def RandomUniformLike(
    x: Outline, *, dtype: FloatType = 0, low: float = 0.0, high: float = 1.0
) -> Any:
    return _typed(low + (high - low) * ops.random_uniform(x.shape), x, dtype)
