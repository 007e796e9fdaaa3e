"""Keeping one model alike on the ranks of an MPI communicator."""

import math
import platform
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import FLOAT64, describe, numpy_type
from nativenn._cpus import allowed_cpus
from nativenn._threads import share_machine
from nativenn.nn._model.model import Model

Weighted = tuple[Sequence[Any], float]
"""Tensors to average, with this rank's weight. With a weight of 0 they are not read."""

# Below this, a weight times a small gradient is lost in float32.
_LEAST_WEIGHT = 1e-12


class Ranks:
    """An mpi4py communicator, and the buffers of the one all-reduce that a step makes."""

    def __init__(self, comm: Any, model: Model) -> None:
        if not hasattr(comm, "Allreduce"):
            raise TypeError(f"Trainer: comm must be an mpi4py communicator, not {describe(comm)}")
        self.comm, self._model, store = comm, model, model._store
        self.rank, self.size = int(comm.Get_rank()), int(comm.Get_size())
        self._buffers: dict[np.dtype[Any], NDArray[Any]] = {}

        layout = [
            (name, tuple(t.shape), numpy_type(t.dtype).name) for name, t in store.tensors.items()
        ]
        if any(other != layout for other in comm.allgather(layout)):
            raise ValueError("Trainer: the ranks have different models, but need the same one")
        mine = (store.seed, store.passes, store.arrays()) if self.rank == 0 else None
        store.seed, store.passes, arrays = comm.bcast(mine, root=0)
        store.assign(arrays, strict=True)
        store.rank = self.rank

        host = platform.node()
        share_machine([cpus for at, cpus in comm.allgather((host, allowed_cpus())) if at == host])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._model._store.rank = self.rank

    def share(self, rows: Any) -> Any:
        """Return this rank's part of a batch's rows, which may be empty."""
        return np.array_split(rows, self.size)[self.rank]

    def reduce(self, numbers: Sequence[float], groups: Sequence[Weighted]) -> list[float]:
        """Return the sums of ``numbers``, and make each group's tensors their weighted mean.

        It takes one all-reduce, and a second in float64 if a rank's values do not fit float32.
        """
        backend, header = self._model.backend, [*numbers, *(weight for _, weight in groups)]
        tensors = [(t, i) for i, (group, _) in enumerate(groups, len(numbers)) for t in group]
        ends = np.cumsum([len(header), *(math.prod(t.shape) for t, _ in tensors)]).tolist()
        parts = list(zip(tensors, map(slice, ends, ends[1:]), strict=True))
        for dtype in dict.fromkeys((self._model.dtype, FLOAT64)):
            if dtype not in self._buffers or self._buffers[dtype].shape[1] <= ends[-1]:
                self._buffers[dtype] = np.empty((2, ends[-1] + 1), dtype)
            mine, total = self._buffers[dtype][:, : ends[-1] + 1]
            unfit: list[Any] = [weight for _, weight in groups if 0 < weight < _LEAST_WEIGHT]
            with np.errstate(all="ignore", over="call", call=lambda *e, to=unfit: to.append(e)):
                mine[: len(header)] = header
                for (t, i), part in parts:
                    values = backend.to_numpy(t).reshape(-1) if header[i] else 0
                    np.multiply(values, mine[i], out=mine[part], dtype=dtype)
            mine[-1] = bool(unfit)
            self.comm.Allreduce(mine, total)
            if not total[-1]:
                break
        with np.errstate(all="ignore"):
            for (t, i), part in parts:
                if total[i]:
                    total[part] /= total[i]
                    backend.load(t, total[part].reshape(t.shape))
        return list(total[: len(numbers)].tolist())
