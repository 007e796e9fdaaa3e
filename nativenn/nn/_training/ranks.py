"""Keeping one model alike on the ranks of an MPI communicator."""

import math
import platform
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import FLOAT64, describe
from nativenn._cpus import allowed_cpus
from nativenn._threads import share_machine
from nativenn.nn._model.model import Model

WeightedTensors = tuple[Sequence[Any], float]
"""Tensors to average, with this rank's weight. With a weight of 0 they are not read."""

# Below this, a weight times a small gradient is lost in float32.
_LEAST_WEIGHT = 1e-12

# MPI 3 counts in a C int, so no message may reach 2 GiB.
_MAX_MESSAGE_BYTES = 2**30


def _messages(array: NDArray[Any]) -> list[NDArray[Any]]:
    """Cut a contiguous array into views that MPI can send."""
    flat, length = array.reshape(-1), _MAX_MESSAGE_BYTES // array.itemsize
    return [flat[start : start + length] for start in range(0, flat.size, length)]


class Ranks:
    """An mpi4py communicator, and the buffers of the all-reduce that a step makes."""

    def __init__(self, comm: Any, model: Model) -> None:
        if not hasattr(comm, "Allreduce"):
            raise TypeError(f"Trainer: comm must be an mpi4py communicator, not {describe(comm)}")
        self.comm = comm
        self.rank, self.size = int(comm.Get_rank()), int(comm.Get_size())
        self._model = model
        self._buffers: dict[np.dtype[Any], NDArray[Any]] = {}
        self.module_buffers = dict.fromkeys(model._root.buffer_names())
        """The names of the model's `Buffer`s, which `align` keeps alike."""
        self._broadcast_model()
        host = platform.node()
        everyone = comm.allgather((host, allowed_cpus()))
        share_machine([cpus for other_host, cpus in everyone if other_host == host])

    def _broadcast_model(self) -> None:
        """Give every rank the tensors and the seed of rank 0."""
        comm, store = self.comm, self._model._store
        arrays = store.arrays()
        layout = [(name, array.shape, array.dtype.name) for name, array in arrays.items()]
        if any(other != layout for other in comm.allgather(layout)):
            raise ValueError("Trainer: the ranks have different models, but need the same one")
        seed, passes = comm.bcast((store.seed, store.passes), root=0)
        for name, own in arrays.items():
            # `own` may be the live tensor, which must not change until all of them have arrived.
            arrays[name] = own if self.rank == 0 else np.empty(own.shape, own.dtype)
            for message in _messages(arrays[name]):
                comm.Bcast(message, root=0)
        if self.rank != 0:
            store.assign(arrays, strict=True)
        store.seed, store.passes, store.rank = seed, passes, self.rank

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._model._store.rank = self.rank

    def share(self, rows: NDArray[np.intp]) -> NDArray[np.intp]:
        """Return this rank's part of a batch's rows, which may be empty."""
        return np.array_split(rows, self.size)[self.rank]

    def reduce(self, numbers: Sequence[float], groups: Sequence[WeightedTensors]) -> list[float]:
        """Return the sums of ``numbers``, and make each group's tensors their weighted mean.

        All travel in one buffer: the numbers, the groups' weights, the weighted tensors, and a flag
        that asks for a second round in float64, where a rank's values do not fit float32.
        """
        header = [*numbers, *(weight for _, weight in groups)]
        slots, end = [], len(header)
        for weight_index, (tensors, _) in enumerate(groups, len(numbers)):
            for tensor in tensors:
                start, end = end, end + math.prod(tensor.shape)
                slots.append(_ReducedRange(tensor, slice(start, end), weight_index))
        has_tiny_weight = any(0 < weight < _LEAST_WEIGHT for _, weight in groups)
        for dtype in dict.fromkeys((self._model.dtype, FLOAT64)):
            mine, total = self._buffers_for(dtype, end + 1)
            overflowed = self._pack(mine, header, slots)
            mine[-1] = overflowed or has_tiny_weight
            for sent, received in zip(_messages(mine), _messages(total), strict=True):
                self.comm.Allreduce(sent, received)
            if not total[-1]:
                break
        with np.errstate(all="ignore"):
            for tensor, part, weight_index in slots:
                if total[weight_index]:
                    total[part] /= total[weight_index]
                    self._model.backend.load(tensor, total[part].reshape(tensor.shape))
        return list(total[: len(numbers)].tolist())

    def align(self, before: Mapping[str, NDArray[Any]], weight: float) -> None:
        """Give all ranks the same `Buffer`s, after a pass that started with these values.

        Floats that differ are averaged, and integers are those of the first rank that has a weight.
        Only what has changed is sent.
        """
        store = self._model._store
        now = {name: store.array(name) for name in before}
        changed = {name: a for name, a in now.items() if a.tobytes() != before[name].tobytes()}
        everyone = [pair for pair in self.comm.allgather((weight, changed)) if pair[0]]
        weights = [share for share, _ in everyone]
        for name in {name for _, theirs in everyone for name in theirs}:
            values = np.stack([theirs.get(name, before[name]) for _, theirs in everyone])
            agreed = values[0]
            if values.dtype.kind == "f":
                mean = np.average(values, 0, weights)
                agreed = np.where((values == agreed).all(0), agreed, mean)
            store.backend.load(store.state[name], np.asarray(agreed, values.dtype))

    def _buffers_for(self, dtype: np.dtype[Any], length: int) -> NDArray[Any]:
        """Return a row to send and a row to receive into."""
        if dtype not in self._buffers or self._buffers[dtype].shape[1] < length:
            self._buffers[dtype] = np.empty((2, length), dtype)
        return self._buffers[dtype][:, :length]

    def _pack(
        self, buffer: NDArray[Any], header: list[float], slots: list["_ReducedRange"]
    ) -> bool:
        """Write the header and the weighted tensors, and say whether any value overflowed."""
        to_numpy = self._model.backend.to_numpy
        overflows = []
        with np.errstate(all="ignore", over="call", call=lambda *error: overflows.append(error)):
            buffer[: len(header)] = header
            for tensor, part, weight_index in slots:
                values = to_numpy(tensor).reshape(-1) if header[weight_index] else 0
                np.multiply(values, buffer[weight_index], out=buffer[part], dtype=buffer.dtype)
        return bool(overflows)


class _ReducedRange(NamedTuple):
    """Where a tensor and its weight lie in the buffer of an all-reduce."""

    tensor: Any
    part: slice
    weight_index: int
