"""Layers that have no parameters and keep their input's shape."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from nativenn import ops, traits
from nativenn._arguments import MAX_AXES, Shape, choice, integer, real
from nativenn._graph.tensor import Tensor
from nativenn.nn._layers.base import Format2Layer, TracedLayer, built_in
from nativenn.nn._layers.scope import Scope
from nativenn.ops._base import passing
from nativenn.ops._random import fraction


@dataclass(frozen=True)
class _Activation(TracedLayer):
    _function: ClassVar[Callable[..., Any]]

    def _trace(self, scope: Scope, x: Tensor) -> Any:
        return type(self)._function(x)


@dataclass(frozen=True, init=False, repr=False, eq=False)
class _OverClasses(_Activation):
    """Its axis is no field, so that a subclass's own ``axis`` is not taken for it."""

    _axis = 1

    def __init__(self, *, axis: int = 1) -> None:
        vars(self)["_axis"] = integer(type(self).__name__, "axis", axis, -MAX_AXES, MAX_AXES)

    def __getattr__(self, name: str) -> Any:
        return self._axis if name == "axis" else object.__getattribute__(self, name)

    def __repr__(self) -> str:
        return f"{type(self).__qualname__}({f'axis={self._axis}' * (self._axis != 1)})"

    def __eq__(self, other: Any) -> bool:
        return type(other) is type(self) and other._axis == self._axis

    def __hash__(self) -> int:
        return hash(self._axis)

    def _saved_settings(self) -> dict[str, Any]:
        return {} if self._axis == 1 else {"axis": self._axis}

    def output_shape(self, input_shape: Shape) -> Shape:
        if not 0 < abs(self._axis) <= len(input_shape):
            raise ValueError(
                f"it needs an axis of classes after the batch axis, and axis={self._axis} is none"
            )
        return input_shape

    def _trace(self, scope: Scope, x: Tensor) -> Any:
        return type(self)._function(x, axis=self._axis)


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
@dataclass(frozen=True, init=False, repr=False, eq=False)
class Softmax(_OverClasses):
    """Probabilities along ``axis``. `CrossEntropyLoss` takes logits, so leave this out there."""

    _function = ops.softmax
    requires = (traits.Softmax,)


@built_in
@dataclass(frozen=True, init=False, repr=False, eq=False)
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
        # The graph's passes recognise both formulas, and move them into neighbouring kernels.
        y = ops.minimum(ops.relu(x), 6)
        return passing(y, x, backward=lambda dy, x: [None, ops.where((y <= 0) | (y >= 6), 0, dy)])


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
