"""Losses over classes, which lie along axis 1."""

from collections.abc import Iterator
from typing import Any, Literal

from nativenn import ops
from nativenn.onnx._operators.activations import LogSoftmax
from nativenn.onnx._operators.table import Frozen, Value, operator
from nativenn.ops._indexing import positions

Reduction = Literal["none", "sum", "mean"]


@operator()
def NegativeLogLikelihoodLoss(
    x: Value,
    labels: Value,
    weights: Frozen = None,
    *,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
) -> Any:
    if labels.shape != (x.shape[0], *x.shape[2:]):
        raise ValueError("it needs one label for each set of scores")
    counted = ops.ones(labels.shape, bool) if ignore_index is None else labels != ignore_index
    labels = positions("its labels", ops.where(counted, labels, 0), x.shape[1], 0)
    shares = ops.where(counted, 1 if weights is None else ops.take(weights, labels), 0)
    picked = ops.take_along_axis(x, labels[:, None], 1).reshape(labels.shape)
    losses = ops.where(counted, -picked * shares, 0)
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / shares.sum()


@operator(results=2)
def SoftmaxCrossEntropyLoss(
    x: Value,
    labels: Value,
    weights: Frozen = None,
    *,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
) -> Iterator[Any]:
    logs = LogSoftmax(x, axis=1)
    yield NegativeLogLikelihoodLoss(
        logs, labels, weights, ignore_index=ignore_index, reduction=reduction
    )
    yield logs
