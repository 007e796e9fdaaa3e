"""Layers that have no parameters and keep their input's shape."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from nativenn import ops, traits
from nativenn._arguments import Shape, real
from nativenn._graph.tensor import Tensor
from nativenn.nn._layers.base import TracedLayer, built_in
from nativenn.nn._layers.scope import Scope


@dataclass(frozen=True)
class _Activation(TracedLayer):
    _function: ClassVar[Callable[..., Any]]

    def _trace(self, scope: Scope, x: Tensor) -> Any:
        return type(self)._function(x)


class _OverClasses(_Activation):
    def output_shape(self, input_shape: Shape) -> Shape:
        if not input_shape:
            raise ValueError("it needs an axis of classes after the batch axis")
        return input_shape

    def _trace(self, scope: Scope, x: Tensor) -> Any:
        return type(self)._function(x, axis=1)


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
    """Probabilities along axis 1. `CrossEntropyLoss` takes logits, so leave this out before it."""

    _function = ops.softmax
    requires = (traits.Softmax,)


@built_in
class LogSoftmax(_OverClasses):
    """Log-probabilities along axis 1."""

    _function = ops.log_softmax
    requires = (traits.Softmax,)


@built_in
@dataclass(frozen=True)
class Dropout(TracedLayer):
    """In training, zero each element with probability ``rate``, and divide by ``1 - rate``."""

    rate: float = 0.5

    requires = (traits.Dropout,)

    def __post_init__(self) -> None:
        self._settle("rate", real)
        if not 0 <= self.rate <= 1:
            raise ValueError(f"Dropout: rate is {self.rate}, but must be from 0 to 1")

    def _trace(self, scope: Scope, x: Tensor) -> Any:
        return ops.dropout(x, self.rate)
