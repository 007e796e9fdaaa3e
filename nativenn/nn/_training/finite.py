"""Looking for NaN and infinity in a model's tensors, which every step does."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from nativenn import traits
from nativenn._arguments import numpy_type
from nativenn._dispatch.binding import bind
from nativenn._dispatch.kernel_call import BoundCall, KernelCall
from nativenn._graph.lower import Backend, can_cut


class FiniteCheck:
    """Finds which of some float tensors of one type hold a value that is not finite.

    A finite sum clears a tensor in one quick pass, and from a device only the sums cross to the
    host. The elements themselves are read if a sum overflows, or if the backend cannot sum.
    """

    def __init__(self, backend: Backend, tensors: Mapping[str, Any]) -> None:
        self._tensors = {name: t for name, t in tensors.items() if math.prod(t.shape)}
        self._to_numpy = backend._to_numpy
        self._add_up: list[BoundCall] = []
        first = next(iter(self._tensors.values()), None)
        if first is not None and isinstance(backend, traits.Reduce) and can_cut(backend, first):
            self._sums = backend.empty(len(self._tensors), numpy_type(first.dtype))
            for i, tensor in enumerate(self._tensors.values()):
                out, row = self._sums[i : i + 1], tensor.reshape((1, math.prod(tensor.shape)))
                self._add_up.append(bind(backend, KernelCall("_reduce_sum", out, row, 1)))

    def failures(self) -> list[str]:
        """Return the names of the tensors that are not finite now."""
        if self._add_up:
            for call in self._add_up:
                call()
            if math.isfinite(sum(self._to_numpy(self._sums).tolist())):
                return []
        tensors = self._tensors.items()
        return [name for name, t in tensors if not np.isfinite(self._to_numpy(t)).all()]
