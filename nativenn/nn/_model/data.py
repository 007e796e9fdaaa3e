"""Reading users' data a batch at a time."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import real_array

Batch = NDArray[Any] | dict[str, NDArray[Any]]
_Item = TypeVar("_Item")

_LARGEST_COPY = 2**30  # bytes


def as_batch(name: str, data: Any) -> tuple[Batch, int]:
    """Return one batch as an array or a dict of them, with its number of samples."""
    if type(data) is np.ndarray or not isinstance(data, Mapping):
        array = batch_array(name, data)
        return array, len(array)
    arrays = {key: batch_array(f"{name}[{key!r}]", value) for key, value in data.items()}
    return arrays, _common_length(name, {key: len(array) for key, array in arrays.items()})


def _common_length(name: str, lengths: dict[Any, int]) -> int:
    if len(set(lengths.values())) != 1:
        raise ValueError(
            f"{name} has arrays of lengths {lengths}, but needs some, all equally long"
        )
    return max(lengths.values())


def batch_array(name: str, data: Any) -> NDArray[Any]:
    """Return one batch as an array whose first axis counts samples."""
    array = real_array(name, data)
    if not array.ndim:
        raise ValueError(f"{name} is a single number, but needs an axis that counts samples")
    return array


def _is_frame(data: object) -> bool:
    return hasattr(data, "iloc") or (hasattr(data, "columns") and hasattr(data, "__array__"))


def _has_rows(data: object) -> bool:
    """Say whether ``data`` can tell its number of samples, and can be indexed for some."""
    if not hasattr(data, "__getitem__") or isinstance(data, (str, bytes, Mapping)):
        return False
    shape = getattr(data, "shape", None)
    return hasattr(data, "__len__") if shape is None else shape != ()


class Rows:
    """Samples that stay where they are until a batch of them is asked for."""

    def __init__(self, name: str, data: Any) -> None:
        self._is_frame = _is_frame(data)
        if self._is_frame:  # Indexing a frame is slower than a step, or selects columns.
            data = batch_array(name, data)
        elif hasattr(data, "tocsr"):
            data = data.tocsr()
        if not _has_rows(data):
            data = batch_array(name, data)
        shape = getattr(data, "shape", None)
        self.name, self.data = name, data
        self.count = len(data) if shape is None else int(shape[0])
        # An array-like takes an array of indices. A sequence takes one index at a time.
        self._one_by_one = isinstance(data, (list, tuple, range))
        self._maybe_sequence = shape is None
        self.in_memory = type(data) is np.ndarray and data.dtype.kind in "biuf" and data.flags.forc
        """Whether they are a contiguous array of numbers."""

    def lay_out_by_rows(self) -> None:
        """Copy a frame, whose rows are slow to gather, unless it is huge."""
        if self._is_frame and self.data.nbytes <= _LARGEST_COPY:
            self.data = np.ascontiguousarray(self.data)

    def take(self, rows: NDArray[np.intp]) -> NDArray[Any]:
        """Return the samples at ``rows``, which ascend."""
        data = self.data
        if self.in_memory:
            # `take` is quicker than indexing, but first copies an array that is not in C order.
            array: NDArray[Any] = data
            return array.take(rows, 0) if array.flags.c_contiguous else array.T.take(rows, -1).T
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
        if type(self.data) is np.ndarray and self.data.dtype.kind in "biuf":
            return self.data[start:stop]
        if isinstance(self.data, np.ndarray):
            return batch_array(self.name, self.data[start:stop])
        return self.take(np.arange(start, min(stop, self.count)))


class Table:
    """The `Rows` of an array-like, or of each array-like in a dict."""

    def __init__(self, name: str, data: Any) -> None:
        self.named = type(data) is not np.ndarray and isinstance(data, Mapping)
        if self.named:
            self.columns = {key: Rows(f"{name}[{key!r}]", value) for key, value in data.items()}
            self.count = _common_length(name, {key: c.count for key, c in self.columns.items()})
        else:
            self.columns = {"": Rows(name, data)}
            self.count = self.columns[""].count

    def sample_size(self) -> int:
        """Return the number of elements of the first sample."""
        return sum([rows.between(0, 1).size for rows in self.columns.values()])

    def each(self, read: Callable[[Rows], NDArray[Any]]) -> Batch:
        """Return a batch with what ``read`` takes from each column."""
        if not self.named:
            return read(self.columns[""])
        return {key: read(rows) for key, rows in self.columns.items()}

    def take(self, rows: NDArray[np.intp]) -> Batch:
        """Return the samples at ``rows``, which ascend."""
        return self.each(lambda column: column.take(rows))

    def between(self, start: int, stop: int) -> Batch:
        """Return consecutive samples."""
        return self.each(lambda column: column.between(start, stop))

    def chunks(self, size: int) -> Iterator[Batch]:
        """Yield all samples in order, ``size`` at a time."""
        between = self.between if self.named else self.columns[""].between
        return self.ahead(between(start, start + size) for start in range(0, self.count, size))

    def ahead(self, batches: Iterator[_Item]) -> Iterator[_Item]:
        """Return ``batches``. Where they come from files, each is read while the last is in use."""
        slow = any(getattr(rows.data, "_from_files", False) for rows in self.columns.values())
        return _read_ahead(batches) if slow else batches


def _read_ahead(batches: Iterator[_Item]) -> Iterator[_Item]:
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(lambda: next(batches, None))
        while (batch := coming.result()) is not None:
            coming = reader.submit(lambda: next(batches, None))
            yield batch


def paired_batch(op: str, x: Any, y: Any) -> tuple[Batch, Batch, int]:
    """Return a batch's inputs and targets, and their number of samples."""
    plain = type(x) is type(y) is np.ndarray and x.dtype.kind in "biuf" and y.dtype.kind in "biuf"
    if plain and x.ndim and x.shape[:1] == y.shape[:1]:
        return x, y, x.shape[0]
    x, inputs = as_batch(f"{op}: x", x)
    y, targets = as_batch(f"{op}: y", y)
    check_lengths(op, inputs, targets)
    return x, y, inputs


def check_lengths(op: str, inputs: int, targets: int) -> None:
    """Require one target for each sample."""
    if inputs != targets:
        raise ValueError(
            f"{op}: x has {inputs} samples, but y has {targets}; their lengths must be equal"
        )


def paired_rows(op: str, x: Any, y: Any) -> tuple[Table, Table]:
    """Return a data set's inputs and targets, of which there must be some."""
    inputs, targets = Table(f"{op}: x", x), Table(f"{op}: y", y)
    check_lengths(op, inputs.count, targets.count)
    if not inputs.count:
        raise ValueError(f"{op}: x is empty, but needs at least one sample")
    return inputs, targets
