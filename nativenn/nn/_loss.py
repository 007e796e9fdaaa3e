"""Losses. A loss is any callable ``(backend, output, target) -> (float, gradient)``."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from nativenn import traits
from nativenn.nn._plan import Plan
from nativenn.traits._bind import hook
from nativenn.traits._values import INT64, Shape, describe, first_outside

Loss = Callable[[Any, Any, Any], tuple[float, Any]]


@dataclass(frozen=True)
class BuiltInLoss:
    """A loss that can check targets ahead of time, and write its gradient into a buffer."""

    _trait: ClassVar[type]
    _labels: ClassVar[bool] = False

    def __call__(self, backend: Any, output: Any, target: Any) -> tuple[float, Any]:
        """Return the mean loss, and its gradient with respect to ``output``."""
        output = backend.asarray(output)
        values = self._targets(backend.to_numpy(backend.asarray(target)), output.shape)
        target = backend.asarray(values, INT64 if self._labels else output.dtype)
        grad = backend.empty(output.shape, output.dtype)
        return self._compute(backend, output, target, grad), grad

    def _targets(self, y: NDArray[Any], output_shape: Shape) -> NDArray[Any]:
        """Check a batch of targets, and return them in the shape that `_compute` takes."""
        raise NotImplementedError

    def _compute(self, backend: Any, output: Any, target: Any, grad: Any) -> float:
        raise NotImplementedError

    def _compute_in_plan(self, backend: Any, output: Any, target: Any, grad: Any) -> float:
        """`_compute` on a plan's buffers and checked targets, which need no further checks."""
        return self._compute(backend, output, target, grad)


class MseLoss(BuiltInLoss):
    """The mean of ``(output - target)**2`` over all elements. A single column may be a vector."""

    _trait = traits.Mse

    def _targets(self, y: NDArray[Any], output_shape: Shape) -> NDArray[Any]:
        if y.shape == output_shape:
            return y
        if (*y.shape, 1) != output_shape and y.shape != (*output_shape, 1):
            raise ValueError(
                f"MseLoss: the targets have shape {y.shape}, but the output has {output_shape}; "
                "they must be equal"
            )
        return y.reshape(output_shape)

    def _compute(self, backend: Any, output: Any, target: Any, grad: Any) -> float:
        if grad is not None:
            backend.scaled_diff(output, target, 2 / max(math.prod(output.shape), 1), out=grad)
        return float(backend.mse(output, target))


class CrossEntropyLoss(BuiltInLoss):
    """The mean of ``-log_softmax(logits)`` at the labels, for logits ``(N, C, *spatial)``.

    Labels are ``(N, *spatial)`` or ``(N, 1, *spatial)``: integers of any type, or whole floats.
    """

    _trait = traits.CrossEntropy
    _labels = True

    def _targets(self, y: NDArray[Any], output_shape: Shape) -> NDArray[Any]:
        op = "CrossEntropyLoss"
        if len(output_shape) < 2:
            raise ValueError(f"{op}: the output has shape {output_shape}, not (N, C, *spatial)")
        batch, classes, *spatial = output_shape
        if y.shape != (shape := (batch, *spatial)):
            if y.shape != (batch, 1, *spatial):
                hint = "; pass y.argmax(1) for one-hot rows" if y.shape == output_shape else ""
                raise ValueError(
                    f"{op}: the labels have shape {y.shape}, but logits of shape {output_shape} "
                    f"need {shape}{hint}"
                )
            y = y.reshape(shape)
        if y.dtype.kind == "f":
            whole = np.isfinite(y) & (y == np.floor(y))
            if not whole.all():
                raise ValueError(f"{op}: a label is {y[~whole][0]}, but must be a whole number")
            labels = y.astype(np.float64).clip(-1, classes).astype(INT64)
        else:
            labels = y.astype(INT64, copy=False)
        if (at := first_outside(labels, classes)) is not None:
            raise ValueError(
                f"{op}: label {y.flat[at]} is out of range: the model has "
                f"{classes} classes, numbered 0 to {classes - 1}"
            )
        return labels

    def _compute(self, backend: Any, output: Any, target: Any, grad: Any) -> float:
        return float(backend.cross_entropy(output, target, grad=grad))

    def _compute_in_plan(self, backend: Any, output: Any, target: Any, grad: Any) -> float:
        direct = hook(backend, traits.CrossEntropy.cross_entropy)
        if direct is None:
            return self._compute(backend, output, target, grad)
        return float(direct(grad, output, target))


LOSSES: dict[str, type[BuiltInLoss]] = {cls.__name__: cls for cls in (CrossEntropyLoss, MseLoss)}


def targets_for(loss: Loss, y: NDArray[Any], output_shape: Shape) -> NDArray[Any]:
    """Return a batch of targets as ``loss`` takes them, checked if it is one of ours."""
    return loss._targets(y, output_shape) if isinstance(loss, BuiltInLoss) else y


def apply_loss(loss: Loss, backend: Any, plan: Plan, y: NDArray[Any]) -> float:
    """Return the loss of a plan's output for `targets_for`, and fill in any gradient it has."""
    output, grad = plan.output, plan.output_grad
    labels = loss._labels if isinstance(loss, BuiltInLoss) else y.dtype.kind in "iu"
    dtype = INT64 if labels else output.dtype
    if plan.target is None or plan.target.shape != y.shape or plan.target.dtype != dtype:
        plan.target = backend.empty(y.shape, dtype)
    plan.load(plan.target, y.astype(INT64, copy=False) if labels else y)
    if isinstance(loss, BuiltInLoss) and type(loss).__call__ is BuiltInLoss.__call__:
        return loss._compute_in_plan(backend, output, plan.target, grad)

    result = loss(backend, output, plan.target)
    if not (isinstance(result, (tuple, list)) and len(result) == 2):
        raise TypeError(f"a loss must return (value, gradient), not {describe(result)}")
    if grad is not None:
        gradient = backend.to_numpy(backend.asarray(result[1]))
        if gradient.shape != grad.shape:
            raise ValueError(
                f"the loss returned a gradient of shape {gradient.shape}, "
                f"but the output has {grad.shape}"
            )
        backend.load(grad, gradient)
    return float(result[0])
