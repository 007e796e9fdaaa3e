"""The mean loss, the accuracy and the metrics of a data set."""

import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from nativenn._arguments import Shape, describe
from nativenn._graph.trees import flatten, mapped, unflatten
from nativenn.nn._model.model import Model
from nativenn.nn._model.prediction import choose_batch_size
from nativenn.nn._training.batches import CheckedBatch, DataSet, check_stream, checked_batch, stream
from nativenn.nn._training.losses.base import Array, BuiltInLoss, per_sample
from nativenn.nn._training.losses.traced import Loss
from nativenn.nn._training.objective import load_batch
from nativenn.nn._training.parts import PartSums

Metrics = Mapping[str, Callable[[Any, Any], Any]]

_OP = "evaluate"
_MAX_SAMPLE_SHAPES = 256


def checked_metrics(metrics: Any) -> Metrics:
    """Return a copy of a dict of functions by name."""
    if not (metrics is None or isinstance(metrics, Mapping)):
        raise TypeError(f"Trainer: metrics must be a dict of functions, not {describe(metrics)}")
    for name, metric in (metrics or {}).items():
        if not (isinstance(name, str) and callable(metric)):
            raise TypeError(
                f"Trainer: metrics has {describe(metric)} under {describe(name)}, but needs "
                "functions f(y_true, output) under names"
            )
        if name == "loss":
            raise ValueError("Trainer: a metric is named 'loss', which is the loss's own name")
    return dict(metrics or {})


class Evaluator:
    """Runs a model on data as `Model.predict` does, and scores its outputs."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._batch_sizes: dict[Shape, int] = {}
        """By the shape of a sample, how many rows are known to run as one batch."""

    def batches(
        self, loss: Loss, x: Any, y: Any, sample_weight: Any, size: int | None
    ) -> Iterable[CheckedBatch]:
        """Return the data of a call of `Trainer.evaluate`, a batch at a time."""
        plain = size is None and type(x) is np.ndarray and type(y) is np.ndarray and x.ndim > 0
        if plain and 0 < len(x) <= self._batch_sizes.get(x.shape[1:], 0):
            return [checked_batch(_OP, x, y, sample_weight)]
        if y is None:
            check_stream(_OP, x, sample_weight, 1)
            given = stream(_OP, x, self._model._columns, loss)
        else:
            x = self._model._columns.aligned(_OP, x)
            data = DataSet(_OP, x, y, sample_weight)
            size = choose_batch_size(_OP, self._model._network, data.x, size)
            given = data.x.ahead(data.in_order(size))
            if plain:
                if len(self._batch_sizes) >= _MAX_SAMPLE_SHAPES:
                    self._batch_sizes.clear()
                self._batch_sizes[x.shape[1:]] = size
        return (checked_batch(_OP, *batch) for batch in given)

    def score(
        self, loss: Loss, metrics: Metrics, batches: Iterable[CheckedBatch]
    ) -> dict[str, float]:
        """Return the results by name. A mean over nothing that counts is NaN."""
        model = self._model
        classifier = loss if isinstance(loss, BuiltInLoss) and loss._classifies else None
        total = weights = right = answers = 0.0
        seen, kept, parts = 0, [], PartSums()
        workspace = model._idle.take()
        try:
            for number, batch in enumerate(batches):
                _, given_y, sample_weight, samples = batch
                if not samples:
                    continue
                workspace.runtime.batch = number
                replay, y, divisor, weight = load_batch(
                    _OP, model._network, workspace, loss, batch, False
                )
                replay.run(0)
                if divisor:
                    total += replay.ports["loss"][0].value * divisor
                    parts.add(replay, divisor)
                seen += samples
                weights += weight
                if classifier is not None:
                    output = replay.to_numpy(replay.ports["y"][0])
                    batch_right, batch_answers = _count(classifier, output, y, sample_weight)
                    right += batch_right
                    answers += batch_answers
                if metrics:
                    kept.append((mapped(np.copy, given_y), replay.interface.outputs.fetch(replay)))
        finally:
            model._idle.append(workspace)
        if not seen:
            raise ValueError(f"{_OP}: the batches hold no samples")
        results = {"loss": total / weights if weights else math.nan, **parts.means()}
        for name in results.keys() & metrics.keys():
            raise ValueError(f"{_OP}: a metric and a part of the loss are both named {name!r}")
        if classifier is not None:
            results["accuracy"] = right / answers if answers else math.nan
        # Each metric gets arrays of its own, which it may change.
        for name, metric in metrics.items():
            results[name] = _number(name, metric(*_joined(kept)))
        return results


def _count(
    loss: BuiltInLoss, output: Array, y: Array, sample_weight: Array | None
) -> tuple[float, float]:
    """Return the weight of a classifier's right answers, and that of all."""
    right, counted = loss._hits(output, y)
    if counted is None and sample_weight is None:
        return int(np.count_nonzero(right)), right.size
    weights = np.ones(right.shape) if counted is None else counted.astype(np.float64)
    if sample_weight is not None:
        weights *= per_sample(sample_weight, right.ndim)
    return float(weights[right].sum()), float(weights.sum())


def _joined(batches: list[Any]) -> Any:
    """Join the arrays that lie at the same place of each batch."""
    columns = list(zip(*(flatten(batch)[0] for batch in batches), strict=True))
    for column in columns:
        if len(column) > 1 and (len({a.shape[1:] for a in column}) > 1 or not column[0].ndim):
            raise ValueError(
                f"{_OP}: a metric takes all batches at once, but arrays of shapes "
                f"{sorted({a.shape for a in column})[:4]} cannot be joined along axis 0"
            )
    arrays = (np.concatenate(column) if column[0].ndim else column[0].copy() for column in columns)
    return unflatten(flatten(batches[0])[1], arrays)


def _number(name: str, value: Any) -> float:
    if not (isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()):
        raise TypeError(f"{_OP}: the metric {name!r} returned {describe(value)}, not one number")
    return float(value)
