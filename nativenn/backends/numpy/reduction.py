"""Reductions and running sums."""

import numpy as np

from nativenn.backends.numpy._arrays import Array, quiet
from nativenn.traits import Reduce


class Reduction(Reduce[Array]):
    @quiet
    def _reduce_sum(self, out: Array, x: Array, axis: int) -> None:
        out[...] = x.sum(axis, np.float64)

    @quiet
    def _reduce_max(self, out: Array, x: Array, axis: int) -> None:
        out[...] = x.max(axis)

    @quiet
    def _reduce_min(self, out: Array, x: Array, axis: int) -> None:
        out[...] = x.min(axis)

    def _argmax(self, out: Array, x: Array, axis: int) -> None:
        out[...] = x.argmax(axis)

    @quiet
    def _cumsum(self, out: Array, x: Array, axis: int) -> None:
        if out.size:
            out[...] = x.cumsum(axis, np.float64)
