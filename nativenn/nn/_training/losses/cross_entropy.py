"""The loss of a classifier, for labels or for probabilities."""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nativenn import ops, traits
from nativenn._arguments import INT64, MAX_AXES, Shape, first_outside, integer, real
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
from nativenn.ops._base import floats, tensor
from nativenn.ops._indexing import positions
from nativenn.ops._losses import unchecked_cross_entropy, with_gradient

_OP = "CrossEntropyLoss"


class CrossEntropyLoss(BuiltInLoss):
    """The mean of ``-log_softmax(logits, axis)`` at the labels, as PyTorch has it.

    Labels are integers or whole floats, in the logits' shape without ``axis`` or with 1 there.
    Floats in the logits' own shape are probabilities. ``weight`` has a factor for each class, and
    the mean over labels is divided by the sum of theirs. Labels equal to ``ignore_index`` do not
    count. ``label_smoothing`` is the part of each target that is spread over all classes.
    """

    _kernel = traits.CrossEntropy
    _takes_labels = True
    _classifies = True

    weight = Setting(None)
    ignore_index = Setting(None)
    label_smoothing = Setting(0.0)
    axis = Setting(1)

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
        smoothing = real(_OP, "label_smoothing", label_smoothing)
        if not 0 <= smoothing <= 1:
            raise ValueError(f"{_OP}: label_smoothing is {smoothing}, but must be from 0 to 1")
        axis = integer(_OP, "axis", axis, -MAX_AXES, MAX_AXES)
        if axis == 0:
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
        axis: int = self.axis
        if not -len(shape) < axis < len(shape):
            rule = "not (N, C, *spatial)" if axis == 1 else f"with no axis {axis} after the batch's"
            raise ValueError(f"{_OP}: the output has shape {shape}, {rule}")
        return axis % len(shape)

    def _target_check(self, y: Shaped, output_shape: Shape) -> TargetCheck:
        axis = self._axis(output_shape)
        before, classes, after = output_shape[:axis], output_shape[axis], output_shape[axis + 1 :]
        if self.weight is not None and len(self.weight) != classes:
            raise ValueError(
                f"{_OP}: weight has {len(self.weight)} entries, but the model has {classes} classes"
            )
        shape = before + after
        check_labels = partial(_checked_labels, classes, self.ignore_index)
        if len(y.shape) == len(shape) and y.shape == shape:
            return TargetCheck(check_labels, Spec(shape, INT64))
        if y.shape == (*before, 1, *after):
            return TargetCheck(lambda batch: check_labels(batch.squeeze(axis)), Spec(shape, INT64))
        if y.shape != output_shape or y.dtype.kind != "f":
            message = (
                f"{_OP}: the labels have shape {y.shape}, but logits of shape {output_shape} "
                f"need {shape}"
            )
            if y.shape == output_shape:
                message += f"; pass y.argmax({axis}) for one-hot rows, or floats for probabilities"
            raise ValueError(message)
        if self.ignore_index is not None and self.ignore_index >= 0:
            raise ValueError(f"{_OP}: ignore_index needs labels, but the targets are probabilities")
        check = partial(check_range, f"{_OP}: a probability is")
        return TargetCheck(check, Spec(output_shape, y.dtype))

    def _positions(self, y: Shaped) -> Shape:
        """Return the shape of checked targets without any axis of classes."""
        if self._is_labels(y):
            return y.shape
        axis = self._axis(y.shape)
        return y.shape[:axis] + y.shape[axis + 1 :]

    def _factor_shapes(self, y: Shaped, is_weighted: bool) -> list[Shape]:
        is_fused = not is_weighted and self._is_labels(y) and self._is_fused()
        return [] if is_fused else [self._positions(y)] * 2

    def _count(self, y: Shaped) -> float:
        return y.shape[0] if self._is_plain() else math.prod(y.shape)

    def _with_factors(self, y: Array, sample_weight: Array | None) -> WeightedTargets:
        """The factors are each position's share of the mean, with and without class weights."""
        shape = self._positions(y)
        shares = np.ones(shape)
        if sample_weight is not None:
            shares *= per_sample(sample_weight, len(shape))
        if self._is_labels(y) and self.ignore_index is not None:
            counted = _not_ignored(y, self.ignore_index)
            y = y * counted
            shares *= counted
        weighted_shares = shares
        if self._is_labels(y) and self.weight is not None:
            weighted_shares = shares * self.weight[y]
        total = divisor = float(weighted_shares.sum())
        if not total and self.label_smoothing:
            # With smoothing, a label whose class has no weight still has a term.
            divisor = float(shares.sum())
        arrays = [y, weighted_shares / (divisor or 1), shares / (divisor or 1)]
        terms = self._terms_per_weight(math.prod(shape[1:]))
        return WeightedTargets(arrays, divisor / terms, total / terms)

    def _call_kernel(self, backend: Any, output: Any, target: Any, grad: Any) -> float:
        return float(backend.cross_entropy(output, target, grad=grad))

    def _value(self, output: Tensor, target: list[Tensor]) -> Tensor:
        axis = self._axis(output.shape)
        if len(target) == 1:
            # For the kernel, all the axes before the classes are the batch.
            rows = math.prod(output.shape[:axis])
            labels = target[0].reshape(rows, *output.shape[axis + 1 :])
            return unchecked_cross_entropy(output.reshape(rows, *output.shape[axis:]), labels)
        y, weighted_share, share = target
        weighted_share, share = ops.expand_dims(weighted_share, axis), ops.expand_dims(share, axis)
        logs, classes = ops.log_softmax(output, axis), output.shape[axis]
        class_shape = (classes, *[1] * (output.ndim - axis - 1))
        weight = 1 if self.weight is None else self.weight.reshape(class_shape)
        smoothing = self.label_smoothing
        # The loss is minus the sum of `factors * logs`. `total` sums the factors over the classes.
        if y.dtype.kind == "f":
            factors = (y * (1 - smoothing) + smoothing / classes) * weight * share
            total = factors.sum(axis, keepdims=True)
            value = -ops.sum(times(factors, logs))
        else:
            labels = ops.expand_dims(y, axis)
            total = weighted_share * (1 - smoothing)
            value = -ops.sum(times(total, ops.take_along_axis(logs, labels, axis)))
            factors = ops.where(_one_hot(labels, class_shape, output.dtype), total, 0)
            if smoothing:
                spread = share * (smoothing / classes)
                weighted_logs = logs if self.weight is None else times(weight, logs)
                value = value - ops.sum(times(spread, weighted_logs.sum(axis, keepdims=True)))
                factors = factors + spread * weight
                total = total + spread * float(np.broadcast_to(weight, class_shape).sum())
        # A derived gradient would be NaN where an ignored position has logits that are not finite.
        return with_gradient(value, output, times(total, ops.exp(logs)) - factors)

    def _of_tensors(self, output: Any, target: Any) -> Tensor:
        (logits,), y = floats(_OP, output), tensor(_OP, target)
        spec, axis = self._target_check(y, logits.shape).spec, self._axis(logits.shape)
        classes, smoothing = logits.shape[axis], self.label_smoothing
        if not self._is_labels(spec):
            # These gradients are derived, since the probabilities may learn too.
            factors = y.astype(logits.dtype) * (1 - smoothing) + smoothing / classes
            if self.weight is not None:
                factors = factors * self.weight.reshape(classes, *[1] * (y.ndim - axis - 1))
            total: Tensor = ops.sum(times(factors, ops.log_softmax(logits, axis)))
            return -total / math.prod(self._positions(spec))
        if y.dtype.kind == "f":
            raise TypeError(f"{_OP}: within another loss, labels must be integers, not {y.dtype}")
        y, shares = y.reshape(spec.shape).astype(INT64), ops.ones(spec.shape, logits.dtype)
        if self.ignore_index is not None:
            counted = y != self.ignore_index
            y, shares = y * counted, counted.astype(logits.dtype)
        labels = positions(_OP, y, classes, lowest=0)
        if self._is_fused():
            return self._value(logits, [labels])
        weighted = shares
        if self.weight is not None:
            weighted = shares * ops.take(floats(_OP, self.weight, logits)[0], labels, 0)
        divisor = ops.sum(weighted)
        divisor = ops.where(divisor == 0, ops.maximum(ops.sum(shares), 1), divisor)
        return self._value(logits, [labels, weighted / divisor, shares / divisor])

    def _hits(self, output: Array, y: Array) -> tuple[Array, Array | None]:
        axis, are_labels = self.axis, self._is_labels(y)
        right = output.argmax(axis) == (y if are_labels else y.argmax(axis))
        if math.isnan(np.maximum.reduce(output, None)):
            right &= ~np.isnan(output).any(axis)
        if are_labels and self.ignore_index is not None:
            return right, _not_ignored(y, self.ignore_index)
        return right, None


def _not_ignored(labels: Array, ignore_index: int) -> Array:
    # An array, unlike a Python int, is compared in a type that holds both sides.
    mask: Array = labels != np.full(1, ignore_index)
    return mask


def _checked_labels(classes: int, ignore_index: int | None, y: Array) -> Array:
    """Return labels as int64. Each must be the number of a class, or ``ignore_index``."""
    if ignore_index is not None:
        counted = _not_ignored(y, ignore_index)
        labels = _checked_labels(classes, None, np.where(counted, y, y.dtype.type(0)))
        return np.where(counted, labels, ignore_index)
    if y.dtype is INT64:
        labels = y
    elif y.dtype.kind == "f":
        whole = np.isfinite(y) & (y == np.floor(y))
        if not whole.all():
            raise ValueError(f"{_OP}: a label is {y[~whole][0]}, but must be a whole number")
        labels = y.astype(np.float64).clip(-1, classes).astype(INT64)
    else:
        labels = y.astype(INT64, copy=False)
    wrong = first_outside(labels, classes)
    if wrong is not None:
        raise ValueError(
            f"{_OP}: label {y.flat[wrong]} is out of range: the model has "
            f"{classes} classes, numbered 0 to {classes - 1}"
        )
    return labels


def _one_hot(labels: Tensor, class_shape: Shape, dtype: np.dtype[Any]) -> Tensor:
    """Compare labels with the classes as floats, so that the result fuses with its readers."""
    classes, exact = class_shape[0], 2 ** (np.finfo(dtype).nmant + 1)
    if classes > exact:
        raise ValueError(f"{_OP}: with options, {dtype} serves {exact:,} classes, not {classes:,}")
    mask: Tensor = labels.astype(dtype) == np.arange(classes, dtype=dtype).reshape(class_shape)
    return mask
