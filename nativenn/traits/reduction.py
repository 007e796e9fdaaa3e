"""Reductions and running sums along one axis. Their hooks count ``axis`` from 0."""

from abc import abstractmethod

from nativenn._arguments import INT64, Shape, axis_of
from nativenn.traits._call import CheckedCall
from nativenn.traits._kernel import kernel
from nativenn.traits.backend import Backend, T, Unsupported


class Reduce(Backend[T]):
    """Sums and extremes. A reduction's result lacks the axis, and only a sum's may be empty."""

    @kernel()
    def reduce_sum(self, x: T, *, axis: int = -1, out: T | None = None) -> T:
        """Return the sums along ``axis``."""
        call = CheckedCall(self, "reduce_sum", x=x)
        axis, shape = reduced_shape(call.op, x.shape, axis)
        out = call.output(out, shape)
        self._reduce_sum(out, call.input(x), axis)
        return out

    @kernel(optional=True)
    def reduce_max(self, x: T, *, axis: int = -1, out: T | None = None) -> T:
        """Return the largest elements along ``axis``, or NaN where there is one."""
        call = CheckedCall(self, "reduce_max", x=x)
        axis, shape = extreme_shape(call.op, x.shape, axis)
        out = call.output(out, shape)
        self._reduce_max(out, call.input(x), axis)
        return out

    @kernel(optional=True)
    def reduce_min(self, x: T, *, axis: int = -1, out: T | None = None) -> T:
        """Return the smallest elements along ``axis``, or NaN where there is one."""
        call = CheckedCall(self, "reduce_min", x=x)
        axis, shape = extreme_shape(call.op, x.shape, axis)
        out = call.output(out, shape)
        self._reduce_min(out, call.input(x), axis)
        return out

    @kernel(optional=True)
    def argmax(self, x: T, *, axis: int = -1, out: T | None = None) -> T:
        """Return, as int64, the index of the first NaN along ``axis``, or else first maximum."""
        call = CheckedCall(self, "argmax", x=x)
        axis, shape = extreme_shape(call.op, x.shape, axis)
        out = call.output(out, shape, dtype=INT64)
        self._argmax(out, call.input(x), axis)
        return out

    @kernel(optional=True)
    def cumsum(self, x: T, *, axis: int = -1, out: T | None = None) -> T:
        """Return the sum of each element and those before it along ``axis``."""
        call = CheckedCall(self, "cumsum", x=x)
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


def reduced_shape(op: str, x: Shape, axis: int) -> tuple[int, Shape]:
    """Return ``axis`` counted from 0, and ``x`` without it."""
    axis = axis_of(op, axis, x)
    return axis, x[:axis] + x[axis + 1 :]


def extreme_shape(op: str, x: Shape, axis: int) -> tuple[int, Shape]:
    """As `reduced_shape`, for a reduction that needs at least one element."""
    axis, shape = reduced_shape(op, x, axis)
    if not x[axis]:
        raise ValueError(f"{op}: axis {axis} of shape {x} is empty, so it has no extreme")
    return axis, shape
