"""Keeping one model alike on the ranks of an MPI communicator."""

import math
import platform
from typing import Any

import numpy as np

from nativenn._arguments import describe
from nativenn._cpus import allowed_cpus
from nativenn._threads import share_machine
from nativenn.nn._model.store import Store

_SAMPLES, _LOSS, _FAILURES, _HEADER = range(4)


class Ranks:
    """An mpi4py communicator, and the buffer of the one all-reduce that a step makes."""

    def __init__(self, comm: Any, store: Store) -> None:
        if not hasattr(comm, "Allreduce"):
            raise TypeError(f"Trainer: comm must be an mpi4py communicator, not {describe(comm)}")
        self.comm, self._store = comm, store
        self.rank, self.size = int(comm.Get_rank()), int(comm.Get_size())
        self._mine = self._total = np.empty(0, store.dtype)

        layout = [(name, t.shape, t.dtype.name) for name, t in store.tensors.items()]
        if any(other != layout for other in comm.allgather(layout)):
            raise ValueError("Trainer: the ranks have different models, but need the same one")
        mine = (store.seed, store.passes, store.arrays()) if self.rank == 0 else None
        store.seed, store.passes, arrays = comm.bcast(mine, root=0)
        store.assign(arrays, strict=True)
        store.rank = self.rank

        host = platform.node()
        share_machine([cpus for at, cpus in comm.allgather((host, allowed_cpus())) if at == host])

    def share(self, rows: Any) -> Any:
        """Return this rank's part of a batch's rows, which may be empty."""
        return np.array_split(rows, self.size)[self.rank]

    def average(self, loss: float, samples: int, failed: bool = False) -> tuple[float, int]:
        """Average the gradients and running statistics, each rank weighted by its samples.

        Return the loss and the number of samples of the joined batch. A rank that ``failed`` takes
        part too, so that the others raise an error and do not wait for ever.
        """
        store, backend = self._store, self._store.backend
        tensors = [grad for _, _, grad in store.trainable()]
        tensors += [
            t for name, t in store.state.items() if t.dtype.kind == "f" and name not in store.frozen
        ]
        ends = np.cumsum([_HEADER, *(math.prod(t.shape) for t in tensors)]).tolist()
        parts = list(zip(tensors, map(slice, ends, ends[1:]), strict=True))
        if self._mine.size != ends[-1]:
            self._mine, self._total = np.empty((2, ends[-1]), store.dtype)
        mine, total = self._mine, self._total
        with np.errstate(over="ignore", invalid="ignore"):
            if samples:
                mine[:_HEADER] = 1, loss, 0
                for tensor, part in parts:
                    mine[part] = backend.to_numpy(tensor).reshape(-1)
                mine *= samples
            else:
                mine.fill(0)
        mine[_FAILURES] = failed
        self.comm.Allreduce(mine, total)
        if total[_FAILURES] and not failed:
            raise ValueError("step: another rank failed on its part of this batch")
        joined = round(float(total[_SAMPLES]))
        if failed or not joined:
            return math.nan, 0
        total /= joined
        for tensor, part in parts:
            backend.load(tensor, total[part].reshape(tensor.shape))
        return float(total[_LOSS]), joined
