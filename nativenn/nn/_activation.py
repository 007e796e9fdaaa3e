"""Layers that have no parameters and keep their input's shape."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from nativenn import traits
from nativenn.nn._layer import Layer, built_in
from nativenn.traits._values import Shape, real

if TYPE_CHECKING:
    from nativenn.nn._context import Context


@dataclass(frozen=True)
class _Activation(Layer):
    """A function whose gradient is found from its output."""

    _op: ClassVar[str]
    _options: ClassVar[dict[str, int]] = {}

    def output_shape(self, input_shape: Shape) -> Shape:
        if self._options and not input_shape:
            raise ValueError("it needs an axis of classes after the batch axis")
        return input_shape

    def forward(self, ctx: "Context", x: Any) -> Any:
        z = getattr(ctx.backend, self._op)(x, out=ctx.empty(x.shape), **self._options)
        ctx._kept = z
        return z

    def backward_input(self, ctx: "Context", dy: Any) -> Any:
        grad = getattr(ctx.backend, f"{self._op}_grad")
        return grad(ctx._kept, dy, out=ctx.empty(dy.shape), **self._options)


@built_in
class ReLU(_Activation):
    """``max(x, 0)``."""

    _op = "relu"
    requires = (traits.ReLU,)


@built_in
class Sigmoid(_Activation):
    """``1 / (1 + exp(-x))``."""

    _op = "sigmoid"
    requires = (traits.Sigmoid,)


@built_in
class Tanh(_Activation):
    """``tanh(x)``."""

    _op = "tanh"
    requires = (traits.Tanh,)


@built_in
class Softmax(_Activation):
    """Probabilities along axis 1. `CrossEntropyLoss` takes logits, so leave this out before it."""

    _op = "softmax"
    _options: ClassVar[dict[str, int]] = {"axis": 1}
    requires = (traits.Softmax,)


@built_in
class LogSoftmax(_Activation):
    """Log-probabilities along axis 1."""

    _op = "log_softmax"
    _options: ClassVar[dict[str, int]] = {"axis": 1}
    requires = (traits.Softmax,)


@built_in
@dataclass(frozen=True)
class Dropout(Layer):
    """In training, zero each element with probability ``rate``, and divide by ``1 - rate``."""

    rate: float = 0.5

    requires = (traits.Dropout,)

    def __post_init__(self) -> None:
        self._settle("rate", real)
        if not 0 <= self.rate <= 1:
            raise ValueError(f"Dropout: rate is {self.rate}, but must be from 0 to 1")

    def forward(self, ctx: "Context", x: Any) -> Any:
        return self._drop(ctx, x, draw=True)

    def backward_input(self, ctx: "Context", dy: Any) -> Any:
        return self._drop(ctx, dy, draw=False)

    def _drop(self, ctx: "Context", x: Any, draw: bool) -> Any:
        if not (ctx.training and self.rate):
            return x

        def drop(backend: Any, out: Any, x: Any) -> None:
            if draw:
                ctx._kept = int(ctx.rng.integers(2**64, dtype=np.uint64))
            backend.dropout(x, self.rate, ctx._kept, out=out)

        out = ctx.empty(x.shape)
        ctx._each_pass(drop, out, x)
        return out
