"""The losses with one term for each element of the output."""

import math
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from nativenn import ops, traits
from nativenn._arguments import Shape, real
from nativenn._dispatch.bind import bind
from nativenn._graph.node import Calls
from nativenn._graph.tensor import PYTHON, Spec, Tensor
from nativenn._graph.trace import operation
from nativenn.nn._training.losses.base import (
    Array,
    BuiltInLoss,
    Weighed,
    check_range,
    checked_weights,
    is_column_of,
    per_sample,
    times,
)


class _ElementwiseLoss(BuiltInLoss):
    _name: ClassVar[str]

    def _terms(self, output: Tensor, target: Tensor) -> tuple[Any, Any]:
        """Return each element's term, and its slope."""
        raise NotImplementedError

    def _targets(self, y: Array, output_shape: Shape) -> Array:
        if y.shape == output_shape:
            return y
        if not is_column_of(y.shape, output_shape):
            raise ValueError(
                f"{self._name}: the targets have shape {y.shape}, but the output has "
                f"{output_shape}; they must be equal"
            )
        return y.reshape(output_shape)

    def _weigh(self, y: Array, output_shape: Shape, sample_weight: Array | None) -> Weighed:
        width = math.prod(output_shape[1:])
        if sample_weight is None:
            weight = y.size / self._unit(width)
            return [y], weight, weight
        total = float(sample_weight.sum()) * width
        weight = total / self._unit(width)
        return [y, per_sample(sample_weight / (total or 1), y.ndim)], weight, weight

    def _trace(self, output: Tensor, given: list[Tensor], grad: bool = True) -> tuple[Tensor, ...]:
        terms, slopes = self._terms(output, given[0])
        if len(given) == 1:
            return ops.sum(terms / output.size), slopes / output.size
        return ops.sum(times(given[1], terms)), times(given[1], slopes)


@operation(several=True)
def _mse(a: Tensor, b: Tensor, grad: bool) -> list[Any]:
    return [Spec((), PYTHON), *[a] * grad]


@_mse.lowering
def _(backend: Any, out: Any, a: Any, b: Any, grad: bool) -> Calls:
    if grad:
        scale = 2 / max(math.prod(a.shape), 1)
        yield bind(backend, "scaled_diff", out=out[1], a=a, b=b, scale=scale)
    call = bind(backend, "mse", a=a, b=b)
    yield lambda: setattr(out[0], "value", float(call()))


class MseLoss(_ElementwiseLoss):
    """The mean of ``(output - target)**2`` over all elements. A single column may be a vector."""

    _name, _kernel = "MseLoss", traits.Mse

    def _terms(self, output: Tensor, target: Tensor) -> tuple[Any, Any]:
        error = output - target
        return error * error, 2 * error

    def _compute(self, backend: Any, output: Any, target: Any, grad: Any) -> float:
        backend.scaled_diff(output, target, 2 / max(math.prod(output.shape), 1), out=grad)
        return float(backend.mse(output, target))

    def _trace(self, output: Tensor, given: list[Tensor], grad: bool = True) -> Any:
        return _mse(output, *given, grad=grad) if len(given) == 1 else super()._trace(output, given)


class L1Loss(_ElementwiseLoss):
    """The mean of ``|output - target|`` over all elements. A single column may be a vector."""

    _name = "L1Loss"

    def _terms(self, output: Tensor, target: Tensor) -> tuple[Any, Any]:
        error = output - target
        return abs(error), (error > 0).astype(error.dtype) - (error < 0).astype(error.dtype)


class HuberLoss(_ElementwiseLoss):
    """The mean of ``d**2 / 2`` where ``|d| <= delta``, and else of ``delta * (|d| - delta / 2)``.

    ``d`` is ``output - target``. A single column may be a vector.
    """

    _name = "HuberLoss"
    _defaults: ClassVar[dict[str, Any]] = {"delta": 1.0}

    def __init__(self, delta: float = 1.0) -> None:
        if not 0 < (delta := real(self._name, "delta", delta)) < math.inf:
            raise ValueError(f"{self._name}: delta is {delta}, but must be above 0 and finite")
        self._configure(delta=delta)

    def _terms(self, output: Tensor, target: Tensor) -> tuple[Any, Any]:
        error, delta = output - target, self._setting("delta")
        slopes = ops.minimum(ops.maximum(error, -delta), delta)
        return slopes * (error - slopes / 2), slopes


class BCEWithLogitsLoss(_ElementwiseLoss):
    """The mean of ``-pos_weight * y * log(sigmoid(x)) - (1 - y) * log(1 - sigmoid(x))``.

    Targets ``y`` are from 0 to 1, in the shape of the logits ``x``. A single column may be a
    vector. ``pos_weight`` is a number, or an array that broadcasts to one sample's logits.
    """

    _name, _classifies = "BCEWithLogitsLoss", True
    _defaults: ClassVar[dict[str, Any]] = {"pos_weight": None}

    def __init__(self, *, pos_weight: ArrayLike | None = None) -> None:
        if pos_weight is not None:
            self._configure(pos_weight=checked_weights(f"{self._name}: pos_weight", pos_weight))

    def _targets(self, y: Array, output_shape: Shape) -> Array:
        shape, sample = np.shape(self._setting("pos_weight")), (1, *output_shape[1:])
        pairs = zip(reversed(shape), reversed(sample), strict=False)
        if len(shape) > len(output_shape) or any(ours not in (1, n) for ours, n in pairs):
            raise ValueError(
                f"{self._name}: pos_weight has shape {shape}, but must broadcast to one sample's "
                f"logits, of shape {output_shape[1:]}"
            )
        y = super()._targets(y, output_shape)
        check_range(f"{self._name}: a target is", y, 1)
        return y

    def _terms(self, output: Tensor, target: Tensor) -> tuple[Any, Any]:
        yes, no = target * self._options.get("pos_weight", 1), 1 - target
        # This is softplus(output) and softplus(-output), less the part that the two do not share.
        shared = ops.log1p(ops.exp(-abs(output)))
        terms = times(yes, shared + ops.relu(-output)) + times(no, shared + ops.relu(output))
        return terms, no * ops.sigmoid(output) - yes * ops.sigmoid(-output)

    def _hits(self, output: Array, y: Array) -> tuple[Array, Array | None]:
        return np.where(y > 0.5, output > 0, output <= 0), None
