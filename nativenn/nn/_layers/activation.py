"""Layers that have no parameters and keep their input's shape."""

import math
from dataclasses import dataclass
from typing import Any

from nativenn import ops
from nativenn._arguments import MAX_AXES, choice, integer, probability, real
from nativenn._graph.tensor import Tensor
from nativenn.nn._layers.base import built_in
from nativenn.nn._layers.builtin import BuiltInLayer, checks_input
from nativenn.ops._base import passing


@dataclass(frozen=True, kw_only=True)
class _OverClasses(BuiltInLayer):
    axis: int = 1

    def __post_init__(self) -> None:
        self._check_setting("axis", integer, -MAX_AXES, MAX_AXES)

    def _class_axis(self, x: Tensor) -> int:
        if not 0 < abs(self.axis) < x.ndim:
            raise ValueError(
                f"it needs an axis of classes after the batch axis, and axis={self.axis} is none"
            )
        return self.axis


@built_in
class ReLU(BuiltInLayer):
    """``max(x, 0)``."""

    @checks_input
    def forward(self, x: Tensor) -> Tensor:
        return ops.relu(x)


@built_in
class Sigmoid(BuiltInLayer):
    """``1 / (1 + exp(-x))``."""

    @checks_input
    def forward(self, x: Tensor) -> Tensor:
        return ops.sigmoid(x)


@built_in
class Tanh(BuiltInLayer):
    """``tanh(x)``."""

    @checks_input
    def forward(self, x: Tensor) -> Tensor:
        return ops.tanh(x)


@built_in
class Softmax(_OverClasses):
    """Probabilities along ``axis``. `CrossEntropyLoss` takes logits, so leave this out there."""

    @checks_input
    def forward(self, x: Tensor) -> Tensor:
        return ops.softmax(x, axis=self._class_axis(x))


@built_in
class LogSoftmax(_OverClasses):
    """Log-probabilities along ``axis``, where the batch is axis 0."""

    @checks_input
    def forward(self, x: Tensor) -> Tensor:
        return ops.log_softmax(x, axis=self._class_axis(x))


def _finite(op: str, name: str, value: Any) -> float:
    number = real(op, name, value)
    if not math.isfinite(number):
        raise ValueError(f"{op}: {name} is {number}, but must be finite")
    return number


@built_in
@dataclass(frozen=True)
class GELU(BuiltInLayer):
    """``x * P(X <= x)`` for a standard normal ``X``, or with ``"tanh"`` as `ops.gelu` has it."""

    approximate: str = "none"

    def __post_init__(self) -> None:
        choice("GELU", "approximate", self.approximate, ("none", "tanh"))

    @checks_input
    def forward(self, x: Tensor) -> Tensor:
        return ops.gelu(x, self.approximate)


@built_in
class SiLU(BuiltInLayer):
    """``x * sigmoid(x)``."""

    @checks_input
    def forward(self, x: Tensor) -> Tensor:
        return ops.silu(x)


@built_in
@dataclass(frozen=True)
class LeakyReLU(BuiltInLayer):
    """``x`` where it is positive, and ``negative_slope * x`` elsewhere."""

    negative_slope: float = 0.01

    def __post_init__(self) -> None:
        self._check_setting("negative_slope", _finite)

    @checks_input
    def forward(self, x: Tensor) -> Tensor:
        return ops.leaky_relu(x, self.negative_slope)


@built_in
@dataclass(frozen=True)
class ELU(BuiltInLayer):
    """``x`` where it is positive, and ``alpha * (exp(x) - 1)`` elsewhere."""

    alpha: float = 1.0

    def __post_init__(self) -> None:
        self._check_setting("alpha", _finite)

    @checks_input
    def forward(self, x: Tensor) -> Tensor:
        return ops.elu(x, self.alpha)


@built_in
class ReLU6(BuiltInLayer):
    """``min(max(x, 0), 6)``. Its gradient at 0 and 6 is 0."""

    @checks_input
    def forward(self, x: Tensor) -> Tensor:
        # The graph's passes recognise both formulas, and move them into neighbouring kernels.
        y = ops.minimum(ops.relu(x), 6)
        return passing(y, x, backward=lambda dy, x: [None, ops.where((y <= 0) | (y >= 6), 0, dy)])


@built_in
class Hardswish(BuiltInLayer):
    """``x * clip(x / 6 + 0.5, 0, 1)``."""

    @checks_input
    def forward(self, x: Tensor) -> Tensor:
        return ops.hard_swish(x)


@built_in
class Hardsigmoid(BuiltInLayer):
    """``clip(x / 6 + 0.5, 0, 1)``."""

    @checks_input
    def forward(self, x: Tensor) -> Tensor:
        return ops.hard_sigmoid(x)


@built_in
@dataclass(frozen=True)
class Softplus(BuiltInLayer):
    """``log(1 + exp(beta * x)) / beta``, or ``x`` itself where ``beta * x > threshold``."""

    beta: float = 1.0
    threshold: float = 20.0

    def __post_init__(self) -> None:
        self._check_setting("beta", _finite)
        self._check_setting("threshold", _finite)
        if not self.beta:
            raise ValueError("Softplus: beta is 0, but the result is divided by it")

    @checks_input
    def forward(self, x: Tensor) -> Tensor:
        scaled = x * self.beta
        return ops.where(scaled > self.threshold, x, ops.softplus(scaled) / self.beta)


@built_in
@dataclass(frozen=True)
class Dropout(BuiltInLayer):
    """In training, zero each element with probability ``rate``, and divide by ``1 - rate``."""

    rate: float = 0.5

    def __post_init__(self) -> None:
        self._check_setting("rate", probability)

    @checks_input
    def forward(self, x: Tensor) -> Tensor:
        return ops.dropout(x, self.rate)
