"""Reductions and running sums along one axis. Their hooks count ``axis`` from 0."""

from abc import abstractmethod
from typing import Any

from nativenn._arguments import INT64, Shape, axis_of
from nativenn.traits._call import Call
from nativenn.traits._kernel import kernel
from nativenn.traits.backend import Backend, T, Unsupported

__all__ = ["Reduce"]


class Reduce(Backend[T]):
    """Sums and extremes. A reduction's result lacks the axis, and only a sum's may be empty."""

    @kernel()
    def reduce_sum(self, x: T, *, axis: int = -1, out: T | None = None) -> T:
        """Return the sums along ``axis``."""
        call = Call(self, "reduce_sum", x=x)
        axis = axis_of(call.op, axis, x.shape)
        out = call.output(out, x.shape[:axis] + x.shape[axis + 1 :])
        self._reduce_sum(out, call.input(x), axis)
        return out

    @kernel(optional=True)
    def reduce_max(self, x: T, *, axis: int = -1, out: T | None = None) -> T:
        """Return the largest elements along ``axis``, or NaN where there is one."""
        call, axis, shape = _extreme(self, "reduce_max", x, axis)
        out = call.output(out, shape)
        self._reduce_max(out, call.input(x), axis)
        return out

    @kernel(optional=True)
    def reduce_min(self, x: T, *, axis: int = -1, out: T | None = None) -> T:
        """Return the smallest elements along ``axis``, or NaN where there is one."""
        call, axis, shape = _extreme(self, "reduce_min", x, axis)
        out = call.output(out, shape)
        self._reduce_min(out, call.input(x), axis)
        return out

    @kernel(optional=True)
    def argmax(self, x: T, *, axis: int = -1, out: T | None = None) -> T:
        """Return, as int64, the index of the first NaN along ``axis``, or else first maximum."""
        call, axis, shape = _extreme(self, "argmax", x, axis)
        out = call.output(out, shape, dtype=INT64)
        self._argmax(out, call.input(x), axis)
        return out

    @kernel(optional=True)
    def cumsum(self, x: T, *, axis: int = -1, out: T | None = None) -> T:
        """Return the sum of each element and those before it along ``axis``."""
        call = Call(self, "cumsum", x=x)
        axis = axis_of(call.op, axis, x.shape)
        out = call.output(out, x.shape)
        self._cumsum(out, call.input(x), axis)
        return out

    @abstractmethod
    def _reduce_sum(self, out: T, x: T, axis: int) -> None: ...

    def _reduce_max(self, out: T, x: T, axis: int) -> None:
        raise Unsupported(f"{self.name} has no reduce_max")

    def _reduce_min(self, out: T, x: T, axis: int) -> None:
        raise Unsupported(f"{self.name} has no reduce_min")

    def _argmax(self, out: T, x: T, axis: int) -> None:
        raise Unsupported(f"{self.name} has no argmax")

    def _cumsum(self, out: T, x: T, axis: int) -> None:
        raise Unsupported(f"{self.name} has no cumsum")


def _extreme(backend: Backend[Any], op: str, x: Any, axis: Any) -> tuple[Call, int, Shape]:
    call = Call(backend, op, x=x)
    axis = axis_of(op, axis, x.shape)
    if not x.shape[axis]:
        raise call.error(f"axis {axis} of shape {x.shape} is empty, so it has no extreme")
    return call, axis, x.shape[:axis] + x.shape[axis + 1 :]
