"""Reading users' data a batch at a time."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn.traits._values import as_real_array, describe


def real_array(name: str, data: Any) -> NDArray[Any]:
    """Return an array-like as an array of real numbers, without a copy where possible."""
    if type(data) is not np.ndarray:
        if isinstance(data, np.ndarray) and np.any(getattr(data, "mask", False)):
            raise ValueError(f"{name} has masked values; fill or drop them first")
        if hasattr(data, "iloc") and np.asarray(data).dtype.kind == "O":
            data = _numeric_frame(name, data)
    return as_real_array(name, data)


def _numeric_frame(name: str, frame: Any) -> Any:
    """Convert pandas columns of mixed or nullable types, which NumPy sees as objects."""
    columns = frame.dtypes.items() if frame.ndim == 2 else [(frame.name, frame.dtype)]
    for column, dtype in columns:
        if dtype.kind not in "biuf":
            raise TypeError(f"{name}: column {column!r} has type {dtype}, but must hold numbers")
    return frame.to_numpy(np.float64, na_value=np.nan)


def batch_array(name: str, data: Any) -> NDArray[Any]:
    """Return one batch as an array whose first axis counts samples."""
    array = real_array(name, data)
    if not array.ndim:
        raise ValueError(f"{name} is a single number, but needs an axis that counts samples")
    return array


class Rows:
    """Samples that stay where they are until a batch of them is asked for."""

    def __init__(self, name: str, data: Any) -> None:
        indexable = hasattr(data, "__getitem__") and not isinstance(data, (str, bytes, Mapping))
        shape = getattr(data, "shape", None)
        if not indexable or shape == () or (shape is None and not hasattr(data, "__len__")):
            data = batch_array(name, data)
            shape = data.shape
        self.name, self.data = name, data
        self.count = len(data) if shape is None else int(shape[0])
        # An array-like takes an array of indices. A sequence takes one index at a time.
        self._one_by_one = isinstance(data, (list, tuple, range))
        self._maybe_sequence = shape is None

    def take(self, rows: NDArray[np.intp]) -> NDArray[Any]:
        """Return the samples at ``rows``, which ascend."""
        data = getattr(self.data, "iloc", self.data)
        if not self._one_by_one:
            try:
                batch = data[rows]
            except TypeError:
                if not self._maybe_sequence:
                    raise
                self._one_by_one = True
            else:
                return batch_array(self.name, batch)
        return batch_array(self.name, [data[row] for row in rows.tolist()])

    def between(self, start: int, stop: int) -> NDArray[Any]:
        """Return consecutive samples."""
        if isinstance(self.data, np.ndarray):
            return batch_array(self.name, self.data[start:stop])
        return self.take(np.arange(start, min(stop, self.count)))

    def chunks(self, size: int) -> Iterator[NDArray[Any]]:
        """Yield all samples in order, ``size`` at a time."""
        return (self.between(start, start + size) for start in range(0, self.count, size))


def check_lengths(op: str, inputs: int, targets: int) -> None:
    """Require one target for each sample."""
    if inputs != targets:
        raise ValueError(
            f"{op}: x has {inputs} samples, but y has {targets}; their lengths must be equal"
        )


def paired_rows(op: str, x: Any, y: Any) -> tuple[Rows, Rows]:
    """Return a data set's inputs and targets, of which there must be some."""
    inputs, targets = Rows(f"{op}: x", x), Rows(f"{op}: y", y)
    check_lengths(op, inputs.count, targets.count)
    if not inputs.count:
        raise ValueError(f"{op}: x is empty, but needs at least one sample")
    return inputs, targets


def check_stream(op: str, batches: Any, passes: int) -> None:
    """Require batches that can be read ``passes`` times."""
    if hasattr(batches, "shape") or not (
        isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    ):
        raise TypeError(
            f"{op}: y is missing, so x must be an iterable of (x, y) batches, "
            f"not {describe(batches)}"
        )
    if passes > 1 and isinstance(batches, Iterator):
        raise TypeError(
            f"{op}: the batches are an iterator, which one epoch uses up; for {passes} epochs "
            "pass a list, or an object whose __iter__ starts afresh"
        )


def pairs(op: str, batches: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    """Yield the items of a stream, each of which must be a pair."""
    for batch in batches:
        if not (isinstance(batch, (tuple, list)) and len(batch) == 2):
            raise TypeError(f"{op}: each batch must be a pair (x, y), not {describe(batch)}")
        yield batch[0], batch[1]
