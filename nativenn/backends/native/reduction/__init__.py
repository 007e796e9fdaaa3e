"""Reductions and running sums."""

from nativenn import traits
from nativenn.backends.native._base import Array, Native
from nativenn.backends.native.reduction import _reduce


class NativeReduction(Native, traits.Reduce[Array]):
    def _reduce_sum(self, out: Array, x: Array, axis: int) -> None:
        _reduce.reduce(self._engine, out, x, axis, _reduce.SUM)

    def _reduce_max(self, out: Array, x: Array, axis: int) -> None:
        _reduce.reduce(self._engine, out, x, axis, _reduce.MAX)

    def _reduce_min(self, out: Array, x: Array, axis: int) -> None:
        _reduce.reduce(self._engine, out, x, axis, _reduce.MIN)

    def _argmax(self, out: Array, x: Array, axis: int) -> None:
        _reduce.reduce(self._engine, out, x, axis, _reduce.ARGMAX)

    def _cumsum(self, out: Array, x: Array, axis: int) -> None:
        _reduce.reduce(self._engine, out, x, axis, _reduce.CUMSUM)
