"""The batches that a trainer takes from arrays and from streams."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from nativenn._arguments import describe
from nativenn._graph.tensor import Shaped
from nativenn.nn._model.columns import Columns
from nativenn.nn._model.data import Batch, Rows, Table, as_batch, paired_batch, paired_rows
from nativenn.nn._training.losses.base import Array, checked_weights
from nativenn.nn._training.losses.traced import FunctionLoss, Loss
from nativenn.nn._training.ranks import Ranks

CheckedBatch = tuple[Batch, Batch, Array | None, int]
"""A batch's inputs, its targets, any sample weights, and its number of samples."""

RawBatch = tuple[Any, Any, Any]
"""The inputs, the targets and the sample weights as a user passes them, still to be checked."""

AnyBatch = RawBatch | CheckedBatch

EMPTY_BATCH: RawBatch = (np.empty(0), np.empty(0), None)

# Shuffled rows are gathered in blocks of this size, which stay in the L2 cache.
_BLOCK_BYTES = 2**17


def no_targets(op: str, x: Any) -> Array:
    """Return what stands for the targets of samples that have none: rows without elements."""
    return np.empty((Table(f"{op}: x", x).count, 0))


def is_no_targets(y: Shaped) -> bool:
    """Say whether an array comes from `no_targets`."""
    return len(y.shape) == 2 and y.shape[1] == 0


def holds_samples(x: Any) -> bool:
    """Tell an array-like, or a dict of them, from a stream or a pair."""
    return hasattr(x, "shape") or isinstance(x, Mapping)


def checked_batch(op: str, x: Any, y: Any, sample_weight: Any) -> CheckedBatch:
    """Check one batch."""
    x, y, count = paired_batch(op, x, y)
    return x, y, None if sample_weight is None else _weights(op, sample_weight, count), count


def _weights(op: str, given: Any, count: int) -> Array:
    weights = checked_weights(f"{op}: sample_weight", given)
    if weights.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"{op}: sample_weight has shape {weights.shape}, but needs one weight for each of the "
            f"{count} samples"
        )
    return weights.reshape(count)


class DataSet:
    """Inputs and targets that stay where they are, with any sample weights."""

    def __init__(self, op: str, x: Any, y: Any, sample_weight: Any) -> None:
        self.x, self.y = paired_rows(op, x, y)
        self.count = self.x.count
        self.weights = None if sample_weight is None else _weights(op, sample_weight, self.count)

    def in_order(self, size: int) -> Iterator[RawBatch]:
        """Yield consecutive batches."""
        for start in range(0, self.count, size):
            stop = start + size
            weights = None if self.weights is None else self.weights[start:stop]
            yield self.x.between(start, stop), self.y.between(start, stop), weights

    def epoch(
        self, size: int, seed: "np.random.SeedSequence | None", ranks: Ranks | None
    ) -> Iterator[AnyBatch]:
        """Return this rank's part of each batch. They are shuffled, unless ``seed`` is ``None``."""
        order, size = np.arange(self.count), min(size, self.count)
        if seed is not None:
            np.random.default_rng(seed).shuffle(order)
        # Ascending rows read faster from a file, and HDF5 accepts no other order.
        whole = self.count - self.count % size
        order[:whole].reshape(-1, size).sort(axis=1)
        order[whole:].sort()
        if ranks is None and not (self.x.named or self.y.named):
            (x,), (y,) = self.x.columns.values(), self.y.columns.values()
            if x.in_memory and y.in_memory:
                return self._in_blocks(x, y, order, size)
        return self._one_by_one(order, size, ranks)

    def _one_by_one(self, order: Array, size: int, ranks: Ranks | None) -> Iterator[RawBatch]:
        for start in range(0, self.count, size):
            rows = order[start : start + size]
            if ranks is not None:
                rows = ranks.share(rows)
            weights = None if self.weights is None else self.weights[rows]
            yield (self.x.take(rows), self.y.take(rows), weights) if len(rows) else EMPTY_BATCH

    def _in_blocks(self, x: Rows, y: Rows, order: Array, size: int) -> Iterator[CheckedBatch]:
        """Gather many small batches at once, since two gathers would add a tenth to a step."""
        batch_bytes = max(x.data[:size].nbytes + y.data[:size].nbytes, 1)
        block_size = size * max(_BLOCK_BYTES // batch_bytes, 1)
        for start in range(0, self.count, block_size):
            rows = order[start : start + block_size]
            inputs, targets = x.take(rows), y.take(rows)
            weights = None if self.weights is None else self.weights[rows]
            for at in range(0, len(rows), size):
                part = slice(at, at + size)
                batch = inputs[part]
                yield batch, targets[part], None if weights is None else weights[part], len(batch)


def check_stream(op: str, batches: Any, sample_weight: Any, passes: int) -> None:
    """Require batches that can be read ``passes`` times."""
    is_iterable = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    if holds_samples(batches) or not is_iterable:
        raise TypeError(
            f"{op}: y is missing, so x must be an iterable of (x, y) batches, "
            f"not {describe(batches)}; only a loss of @nn.loss needs no targets"
        )
    if sample_weight is not None:
        raise TypeError(f"{op}: a stream carries its own weights, as (x, y, sample_weight) batches")
    if passes > 1 and isinstance(batches, Iterator):
        raise TypeError(
            f"{op}: the batches are an iterator, which one epoch uses up; for {passes} epochs "
            "pass a list, or an object whose __iter__ starts afresh"
        )


def stream(op: str, batches: Iterable[Any], columns: Columns, loss: Loss) -> Iterator[RawBatch]:
    """Yield the items of a stream: pairs, triples, or for a `FunctionLoss` the inputs alone."""
    for batch in batches:
        if isinstance(loss, FunctionLoss) and holds_samples(batch):
            batch = batch, no_targets(op, batch)
        if not (isinstance(batch, (tuple, list)) and len(batch) in (2, 3)):
            raise TypeError(
                f"{op}: each batch must be a pair (x, y), or (x, y, sample_weight), "
                f"not {describe(batch)}"
            )
        sample_weight = batch[2] if len(batch) == 3 else None
        yield columns.aligned(op, batch[0]), batch[1], sample_weight


def training_stream(
    batches: Iterable[Any], columns: Columns, loss: Loss, ranks: Ranks | None
) -> Iterator[RawBatch]:
    """Yield a stream's batches, and then empty ones while another rank may still have some."""
    for x, y, sample_weight in stream("fit", batches, columns, loss):
        columns.learn(x)
        x, samples = as_batch("fit: x", x)
        if samples:
            yield x, y, sample_weight
    while ranks is not None:
        yield EMPTY_BATCH


def validation_data(validation: Any) -> RawBatch:
    """Return the two or three array-likes of ``validation``, or a stream and ``None`` twice."""
    if isinstance(validation, (tuple, list)):
        if len(validation) == 2:
            x, y = validation
            if isinstance(validation, tuple) or not isinstance(x, (tuple, list)):
                return x, y, None
        elif len(validation) == 3 and not _is_batch(validation[2]):
            return validation[0], validation[1], validation[2]
    return validation, None, None


def _is_batch(item: Any) -> bool:
    """Tell a stream's third batch from sample weights, which are numbers."""
    return isinstance(item, (tuple, list)) and len(item) in (2, 3) and not np.isscalar(item[0])
