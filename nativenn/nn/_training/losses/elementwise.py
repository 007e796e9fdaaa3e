"""The losses with one term for each element of the output."""

import math
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from nativenn import ops, traits
from nativenn._arguments import Shape, real
from nativenn._graph.tensor import Shaped, Spec, Tensor
from nativenn.nn._training.losses.base import (
    Array,
    BuiltInLoss,
    Setting,
    TargetCheck,
    WeightedTargets,
    check_range,
    checked_weights,
    per_sample,
    times,
)
from nativenn.nn._training.losses.traced import is_column_of
from nativenn.ops._base import floats, passing
from nativenn.ops._losses import mean_squared_error, with_gradient


class _ElementwiseLoss(BuiltInLoss):
    _name: ClassVar[str]

    def _terms(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Return each element's term, and its slope.

        The slope is written out, since a derived one would be NaN beside an infinite output.
        """
        raise NotImplementedError

    def _target_check(self, y: Shaped, output_shape: Shape) -> TargetCheck:
        spec = Spec(output_shape, y.dtype)
        if len(y.shape) == len(output_shape) and y.shape == output_shape:
            return TargetCheck(lambda batch: batch, spec)
        if not is_column_of(y.shape, output_shape):
            raise ValueError(
                f"{self._name}: the targets have shape {y.shape}, but the output has "
                f"{output_shape}; they must be equal"
            )
        if len(y.shape) < len(output_shape):
            return TargetCheck(lambda batch: batch[..., None], spec)
        return TargetCheck(lambda batch: batch[..., 0], spec)

    def _factor_shapes(self, y: Shaped, is_weighted: bool) -> list[Shape]:
        return [(y.shape[0], *[1] * (len(y.shape) - 1))] if is_weighted else []

    def _count(self, y: Shaped) -> float:
        return math.prod(y.shape) / self._terms_per_weight(math.prod(y.shape[1:]))

    def _with_factors(self, y: Array, sample_weight: Array | None) -> WeightedTargets:
        assert sample_weight is not None
        width = math.prod(y.shape[1:])
        total = float(sample_weight.sum()) * width
        factors = per_sample(sample_weight / (total or 1), y.ndim)
        weight = total / self._terms_per_weight(width)
        return WeightedTargets([y, factors], weight, weight)

    def _value(self, output: Tensor, target: list[Tensor]) -> Tensor:
        terms, slopes = self._terms(output, target[0])
        if len(target) == 1:
            return with_gradient(ops.sum(terms / output.size), output, slopes / output.size)
        factors = target[1]
        return with_gradient(ops.sum(times(factors, terms)), output, times(factors, slopes))

    def _of_tensors(self, output: Any, target: Any) -> Tensor:
        output, target = floats(self._name, output, target)
        if not target.ndim:
            target = ops.broadcast_to(target, output.shape)
        target = target.reshape(self._target_check(target, output.shape).spec.shape)
        # Here the target may learn too, so its gradient is derived.
        terms, _ = self._terms(ops.stop_gradient(output), target)
        _, slopes = self._terms(output, target)

        def backward(dy: Tensor, output: Tensor, slopes: Tensor) -> list[Tensor]:
            return [dy, slopes * (dy / output.size)]

        return passing(ops.mean(terms), output, slopes, backward=backward)


class MseLoss(_ElementwiseLoss):
    """The mean of ``(output - target)**2`` over all elements. A single column may be a vector."""

    _name = "MseLoss"
    _kernel = traits.Mse

    def _terms(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        error = output - target
        return error * error, 2 * error

    def _call_kernel(self, backend: Any, output: Any, target: Any, grad: Any) -> float:
        backend.scaled_diff(output, target, 2 / max(math.prod(output.shape), 1), out=grad)
        return float(backend.mse(output, target))

    def _value(self, output: Tensor, target: list[Tensor]) -> Tensor:
        if len(target) == 1:
            return mean_squared_error(output, target[0])
        return super()._value(output, target)


class L1Loss(_ElementwiseLoss):
    """The mean of ``|output - target|`` over all elements. A single column may be a vector."""

    _name = "L1Loss"

    def _terms(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        error = output - target
        return abs(error), (error > 0).astype(error.dtype) - (error < 0).astype(error.dtype)


class HuberLoss(_ElementwiseLoss):
    """The mean of ``d**2 / 2`` where ``|d| <= delta``, and else of ``delta * (|d| - delta / 2)``.

    ``d`` is ``output - target``. A single column may be a vector.
    """

    _name = "HuberLoss"
    delta = Setting(1.0)

    def __init__(self, delta: float = 1.0) -> None:
        delta = real(self._name, "delta", delta)
        if not 0 < delta < math.inf:
            raise ValueError(f"{self._name}: delta is {delta}, but must be above 0 and finite")
        self._configure(delta=delta)

    def _terms(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        error = output - target
        slopes = ops.minimum(ops.maximum(error, -self.delta), self.delta)
        return slopes * (error - slopes / 2), slopes


class BCEWithLogitsLoss(_ElementwiseLoss):
    """The mean of ``-pos_weight * y * log(sigmoid(x)) - (1 - y) * log(1 - sigmoid(x))``.

    Targets ``y`` are from 0 to 1, in the shape of the logits ``x``. A single column may be a
    vector. ``pos_weight`` is a number, or an array that broadcasts to one sample's logits.
    """

    _name = "BCEWithLogitsLoss"
    _classifies = True
    pos_weight = Setting(None)

    def __init__(self, *, pos_weight: ArrayLike | None = None) -> None:
        if pos_weight is not None:
            self._configure(pos_weight=checked_weights(f"{self._name}: pos_weight", pos_weight))

    def _target_check(self, y: Shaped, output_shape: Shape) -> TargetCheck:
        shape, sample_shape = np.shape(self.pos_weight), (1, *output_shape[1:])
        pairs = zip(reversed(shape), reversed(sample_shape), strict=False)
        if len(shape) > len(output_shape) or any(length not in (1, n) for length, n in pairs):
            raise ValueError(
                f"{self._name}: pos_weight has shape {shape}, but must broadcast to one sample's "
                f"logits, of shape {output_shape[1:]}"
            )
        reshaped, spec = super()._target_check(y, output_shape)
        what = f"{self._name}: a target is"
        return TargetCheck(lambda batch: check_range(what, reshaped(batch), 1), spec)

    def _terms(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        positive, negative = target * self._options.get("pos_weight", 1), 1 - target
        # softplus(x) is relu(x) plus this, which is the same for x and -x.
        tail = ops.log1p(ops.exp(-abs(output)))
        terms = times(positive, tail + ops.relu(-output)) + times(negative, tail + ops.relu(output))
        return terms, negative * ops.sigmoid(output) - positive * ops.sigmoid(-output)

    def _hits(self, output: Array, y: Array) -> tuple[Array, Array | None]:
        return np.where(y > 0.5, output > 0, output <= 0), None
