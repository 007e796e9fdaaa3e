"""The loss of a classifier, for labels or for probabilities."""

import math
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from nativenn import ops, traits
from nativenn._arguments import INT64, MAX_AXES, Shape, first_outside, integer, real
from nativenn._graph.tensor import Tensor
from nativenn.nn._training.losses.base import (
    Array,
    BuiltInLoss,
    Weighed,
    check_range,
    checked_weights,
    per_sample,
    times,
)
from nativenn.ops._softmax import mean_cross_entropy

_OP = "CrossEntropyLoss"


class CrossEntropyLoss(BuiltInLoss):
    """The mean of ``-log_softmax(logits, axis)`` at the labels, as PyTorch has it.

    Labels are integers or whole floats, in the logits' shape without ``axis`` or with 1 there.
    Floats in the logits' own shape are probabilities. ``weight`` has a factor for each class, and
    the mean over labels is divided by the sum of theirs. Labels equal to ``ignore_index`` do not
    count. ``label_smoothing`` is the part of each target that is spread over all classes.
    """

    _kernel, _labels, _classifies = traits.CrossEntropy, True, True
    _defaults: ClassVar[dict[str, Any]] = {
        "weight": None,
        "ignore_index": None,
        "label_smoothing": 0.0,
        "axis": 1,
    }

    def __init__(
        self,
        *,
        weight: ArrayLike | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        axis: int = 1,
    ) -> None:
        if weight is not None:
            weight = checked_weights(f"{_OP}: weight", weight)
            if weight.ndim != 1 or not weight.any():
                found = f"has shape {weight.shape}" if weight.ndim != 1 else "has nothing above 0"
                raise ValueError(f"{_OP}: weight {found}, but needs a factor for each class")
        if ignore_index is not None:
            ignore_index = integer(_OP, "ignore_index", ignore_index, -(2**63), 2**63 - 1)
        if not 0 <= (smoothing := real(_OP, "label_smoothing", label_smoothing)) <= 1:
            raise ValueError(f"{_OP}: label_smoothing is {smoothing}, but must be from 0 to 1")
        if not (axis := integer(_OP, "axis", axis, -MAX_AXES, MAX_AXES)):
            raise ValueError(f"{_OP}: axis is 0, which counts the samples and not the classes")
        self._configure(
            weight=weight, ignore_index=ignore_index, label_smoothing=smoothing, axis=axis
        )

    def _is_fused(self) -> bool:
        return self._options.keys() <= {"axis"}

    def _traits(self) -> tuple[type, ...]:
        unfused = traits.Softmax, traits.Elementwise, traits.Reduce, traits.Gather
        return super()._traits() if self._is_fused() else unfused

    def _axis(self, shape: Shape) -> int:
        axis: int = self._options.get("axis", 1)
        if not -len(shape) < axis < len(shape):
            rule = "not (N, C, *spatial)" if axis == 1 else f"with no axis {axis} after the batch's"
            raise ValueError(f"{_OP}: the output has shape {shape}, {rule}")
        return axis % len(shape)

    def _targets(self, y: Array, output_shape: Shape) -> Array:
        axis = self._axis(output_shape)
        before, classes, after = output_shape[:axis], output_shape[axis], output_shape[axis + 1 :]
        if "weight" in self._options and len(weight := self._options["weight"]) != classes:
            raise ValueError(
                f"{_OP}: weight has {len(weight)} entries, but the model has {classes} classes"
            )
        if y.shape == (shape := before + after):
            return self._checked_labels(y, classes)
        if y.shape == (*before, 1, *after):
            return self._checked_labels(y.reshape(shape), classes)
        if y.shape != output_shape or y.dtype.kind != "f":
            hint = f"; pass y.argmax({axis}) for one-hot rows, or floats for probabilities"
            raise ValueError(
                f"{_OP}: the labels have shape {y.shape}, but logits of shape {output_shape} "
                f"need {shape}{hint * (y.shape == output_shape)}"
            )
        if self._options.get("ignore_index", -1) >= 0:
            raise ValueError(f"{_OP}: ignore_index needs labels, but the targets are probabilities")
        check_range(f"{_OP}: a probability is", y)
        return y

    def _checked_labels(self, y: Array, classes: int) -> Array:
        kept = self._kept(y) if self._options else None
        given = y if kept is None else np.where(kept, y, y.dtype.type(0))
        if y.dtype.kind == "f":
            whole = np.isfinite(given) & (given == np.floor(given))
            if not whole.all():
                raise ValueError(f"{_OP}: a label is {y[~whole][0]}, but must be a whole number")
            labels = given.astype(np.float64).clip(-1, classes).astype(INT64)
        else:
            labels = given.astype(INT64, copy=False)
        if (at := first_outside(labels, classes)) is not None:
            raise ValueError(
                f"{_OP}: label {y.flat[at]} is out of range: the model has "
                f"{classes} classes, numbered 0 to {classes - 1}"
            )
        return labels if kept is None else np.where(kept, labels, self._options["ignore_index"])

    def _kept(self, labels: Array) -> Array | None:
        ignored = self._options.get("ignore_index")
        return None if ignored is None else labels != np.full(1, ignored)

    def _weigh(self, y: Array, output_shape: Shape, sample_weight: Array | None) -> Weighed:
        if sample_weight is None and y.dtype == INT64 and self._is_fused():
            count = y.size if self._options else len(y)
            return [y], count, count
        axis = self._axis(output_shape)
        shape = output_shape[:axis] + output_shape[axis + 1 :]
        shares = np.ones(shape)
        if sample_weight is not None:
            shares *= per_sample(sample_weight, len(shape))
        masses = shares
        if y.dtype == INT64:
            if (kept := self._kept(y)) is not None:
                y, masses = y * kept, np.multiply(shares, kept, out=shares)
            if "weight" in self._options:
                masses = shares * self._options["weight"][y]
        total, unit = float(masses.sum()), self._unit(math.prod(shape[1:]))
        # With smoothing, a label whose class has no weight still has a term.
        divisor = total or float(shares.sum()) * ("label_smoothing" in self._options)
        factors = [part / (divisor or 1) for part in (masses, shares)]
        return [y, *factors], divisor / unit, total / unit

    def _compute(self, backend: Any, output: Any, target: Any, grad: Any) -> float:
        return float(backend.cross_entropy(output, target, grad=grad))

    def _trace(self, output: Tensor, given: list[Tensor], grad: bool = True) -> tuple[Tensor, ...]:
        axis = self._axis(output.shape)
        if len(given) == 1:
            return self._fused(output, given[0], axis, grad)
        y, mass, share = given
        mass, share = ops.expand_dims(mass, axis), ops.expand_dims(share, axis)
        logs, classes = ops.log_softmax(output, axis), output.shape[axis]
        along = (classes, *[1] * (output.ndim - axis - 1))
        weight = self._options["weight"].reshape(along) if "weight" in self._options else 1
        smoothing = self._setting("label_smoothing")
        # `wanted` is the factor of each log, and `total` is the sum of those along the axis.
        if y.dtype.kind == "f":
            wanted = (y * (1 - smoothing) + smoothing / classes) * weight * share
            total, value = wanted.sum(axis, keepdims=True), -ops.sum(times(wanted, logs))
        else:
            labels, total = ops.expand_dims(y, axis), mass * (1 - smoothing)
            value = -ops.sum(times(total, ops.take_along_axis(logs, labels, axis)))
            wanted = ops.where(_one_hot(labels, along, output.dtype), total, 0)
            if smoothing:
                share = share * (smoothing / classes)
                weighted = times(weight, logs) if "weight" in self._options else logs
                value = value - ops.sum(times(share, weighted.sum(axis, keepdims=True)))
                wanted = wanted + share * weight
                total = total + share * float(np.broadcast_to(weight, along).sum())
        return value, times(total, ops.exp(logs)) - wanted

    def _fused(self, logits: Tensor, labels: Tensor, axis: int, grad: bool) -> tuple[Tensor, ...]:
        """Run the kernel, for which all the axes before the classes are the batch."""
        rows, after = math.prod(logits.shape[:axis]), logits.shape[axis + 1 :]
        value, *grads = mean_cross_entropy(
            logits.reshape(rows, *logits.shape[axis:]), labels.reshape(rows, *after), grad=grad
        )
        return value, *(t.reshape(logits.shape) for t in grads)

    def _hits(self, output: Array, y: Array) -> tuple[Array, Array | None]:
        axis, soft = self._options.get("axis", 1), y.dtype != INT64
        right = output.argmax(axis) == (y.argmax(axis) if soft else y)
        if math.isnan(np.maximum.reduce(output, None)):
            right &= ~np.isnan(output).any(axis)
        return right, self._kept(y) if self._options and not soft else None


def _one_hot(labels: Tensor, along: Shape, dtype: np.dtype[Any]) -> Any:
    """Compare labels with the classes as floats, so that the result never leaves its chain."""
    classes, exact = along[0], 2 ** (np.finfo(dtype).nmant + 1)
    if classes > exact:
        raise ValueError(f"{_OP}: with options, {dtype} serves {exact:,} classes, not {classes:,}")
    return labels.astype(dtype) == np.arange(classes, dtype=dtype).reshape(along)
