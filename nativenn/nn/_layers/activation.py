"""Layers that have no parameters and keep their input's shape."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from nativenn import ops, traits
from nativenn._arguments import MAX_AXES, Shape, choice, integer, real
from nativenn._graph.tensor import Tensor
from nativenn.nn._layers.base import SINCE_FORMAT, Format2Layer, TracedLayer, built_in
from nativenn.nn._layers.scope import Scope
from nativenn.ops._base import passing
from nativenn.ops._random import fraction


@dataclass(frozen=True)
class _Activation(TracedLayer):
    _function: ClassVar[Callable[..., Any]]

    def _trace(self, scope: Scope, x: Tensor) -> Any:
        return type(self)._function(x)


@dataclass(frozen=True)
class _OverClasses(_Activation):
    axis: int = field(default=1, kw_only=True, metadata={SINCE_FORMAT: 2})

    def __post_init__(self) -> None:
        self._settle("axis", integer, -MAX_AXES, MAX_AXES)

    def output_shape(self, input_shape: Shape) -> Shape:
        if not 0 < abs(self.axis) <= len(input_shape):
            raise ValueError(
                f"it needs an axis of classes after the batch axis, and axis={self.axis} is none"
            )
        return input_shape

    def _trace(self, scope: Scope, x: Tensor) -> Any:
        return type(self)._function(x, axis=self.axis)


@built_in
class ReLU(_Activation):
    """``max(x, 0)``."""

    _function = ops.relu
    requires = (traits.ReLU,)


@built_in
class Sigmoid(_Activation):
    """``1 / (1 + exp(-x))``."""

    _function = ops.sigmoid
    requires = (traits.Sigmoid,)


@built_in
class Tanh(_Activation):
    """``tanh(x)``."""

    _function = ops.tanh
    requires = (traits.Tanh,)


@built_in
class Softmax(_OverClasses):
    """Probabilities along ``axis``. `CrossEntropyLoss` takes logits, so leave this out there."""

    _function = ops.softmax
    requires = (traits.Softmax,)


@built_in
class LogSoftmax(_OverClasses):
    """Log-probabilities along ``axis``, where the batch is axis 0."""

    _function = ops.log_softmax
    requires = (traits.Softmax,)


class _Formula(_Activation, Format2Layer):
    requires = (traits.Elementwise,)


def _finite(op: str, name: str, value: Any) -> float:
    if not math.isfinite(number := real(op, name, value)):
        raise ValueError(f"{op}: {name} is {number}, but must be finite")
    return number


@built_in
@dataclass(frozen=True)
class GELU(_Formula):
    """``x * P(X <= x)`` for a standard normal ``X``, or with ``"tanh"`` as `ops.gelu` has it."""

    approximate: str = "none"

    def __post_init__(self) -> None:
        choice("GELU", "approximate", self.approximate, ("none", "tanh"))

    def _trace(self, scope: Scope, x: Tensor) -> Any:
        return ops.gelu(x, self.approximate)


@built_in
class SiLU(_Formula):
    """``x * sigmoid(x)``."""

    _function = ops.silu


@built_in
@dataclass(frozen=True)
class LeakyReLU(_Formula):
    """``x`` where it is positive, and ``negative_slope * x`` elsewhere."""

    negative_slope: float = 0.01

    def __post_init__(self) -> None:
        self._settle("negative_slope", _finite)

    def _trace(self, scope: Scope, x: Tensor) -> Any:
        return ops.leaky_relu(x, self.negative_slope)


@built_in
@dataclass(frozen=True)
class ELU(_Formula):
    """``x`` where it is positive, and ``alpha * (exp(x) - 1)`` elsewhere."""

    alpha: float = 1.0

    def __post_init__(self) -> None:
        self._settle("alpha", _finite)

    def _trace(self, scope: Scope, x: Tensor) -> Any:
        return ops.elu(x, self.alpha)


@built_in
class ReLU6(_Formula):
    """``min(max(x, 0), 6)``. Its gradient at 0 and 6 is 0."""

    def _trace(self, scope: Scope, x: Tensor) -> Any:
        y = ops.minimum(ops.relu(x), 6)
        return passing(y, x, backward=lambda dy, x: [None, ops.where((y > 0) & (y < 6), dy, 0)])


@built_in
class Hardswish(_Formula):
    """``x * clip(x / 6 + 0.5, 0, 1)``."""

    _function = ops.hard_swish


@built_in
class Hardsigmoid(_Formula):
    """``clip(x / 6 + 0.5, 0, 1)``."""

    _function = ops.hard_sigmoid


@built_in
@dataclass(frozen=True)
class Softplus(_Formula):
    """``log(1 + exp(beta * x)) / beta``, or ``x`` itself where ``beta * x > threshold``."""

    beta: float = 1.0
    threshold: float = 20.0

    def __post_init__(self) -> None:
        self._settle("beta", _finite)
        self._settle("threshold", _finite)
        if not self.beta:
            raise ValueError("Softplus: beta is 0, but the result is divided by it")

    def _trace(self, scope: Scope, x: Tensor) -> Any:
        scaled = x * self.beta
        return ops.where(scaled > self.threshold, x, ops.softplus(scaled) / self.beta)


@built_in
@dataclass(frozen=True)
class Dropout(TracedLayer):
    """In training, zero each element with probability ``rate``, and divide by ``1 - rate``."""

    rate: float = 0.5

    requires = (traits.Dropout,)

    def __post_init__(self) -> None:
        self._settle("rate", fraction)

    def _trace(self, scope: Scope, x: Tensor) -> Any:
        return ops.dropout(x, self.rate)
