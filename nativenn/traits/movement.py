"""Moving elements to other places: transposes, slices and gathers. Every result is a copy."""

from abc import abstractmethod
from collections.abc import Sequence

from nativenn._arguments import (
    MAX_ELEMENTS,
    Shape,
    axis_of,
    integer,
    permutation,
    sequence,
    shape_of,
)
from nativenn.traits._call import CheckedCall
from nativenn.traits._kernel import kernel
from nativenn.traits.backend import Backend, T, Unsupported


class Transpose(Backend[T]):
    """Putting axes in another order."""

    @kernel()
    def transpose(self, x: T, axes: Sequence[int], *, out: T | None = None) -> T:
        """Return the tensor whose axis ``i`` is axis ``axes[i]`` of ``x``."""
        call = CheckedCall(self, "transpose", x=x)
        axes, shape = transposed_shape(call.op, x.shape, axes)
        out = call.output(out, shape)
        self._transpose(out, call.input(x), axes)
        return out

    @abstractmethod
    def _transpose(self, out: T, x: T, axes: Shape) -> None:
        """``axes`` count from 0."""


class Slice(Backend[T]):
    """Evenly spaced elements. Along each axis, index ``i`` stands for ``start + i * step``.

    A step may be negative, and is never 0. All indices must lie inside the whole tensor.
    """

    @kernel()
    def strided_slice(
        self,
        x: T,
        shape: Shape,
        starts: Sequence[int],
        steps: Sequence[int],
        *,
        out: T | None = None,
    ) -> T:
        """Return the part of ``x`` that has ``shape``."""
        call = CheckedCall(self, "strided_slice", x=x)
        shape = shape_of(call.op, "shape", shape)
        starts, steps = slice_spacing(call.op, x.shape, shape, starts, steps)
        out = call.output(out, shape)
        self._strided_slice(out, call.input(x), starts, steps)
        return out

    @kernel(optional=True)
    def strided_slice_backward(
        self,
        dy: T,
        input_shape: Shape,
        starts: Sequence[int],
        steps: Sequence[int],
        *,
        out: T | None = None,
    ) -> T:
        """Return zeros of ``input_shape`` with ``dy`` as that part of them. This also pads."""
        call = CheckedCall(self, "strided_slice_backward", dy=dy)
        whole = shape_of(call.op, "input_shape", input_shape)
        starts, steps = slice_spacing(call.op, whole, dy.shape, starts, steps)
        out = call.output(out, whole)
        self._strided_slice_backward(out, call.input(dy), starts, steps)
        return out

    @kernel(optional=True)
    def update_slice(self, x: T, values: T, start: T, *, axis: int = 0, out: T | None = None) -> T:
        """Return ``x`` with ``values`` in its place from ``start`` on, along ``axis``.

        ``start`` is an integer tensor without axes. If ``out`` is ``x``, nothing else is touched.
        """
        call = CheckedCall(self, "update_slice", x=x, values=values)
        axis, starts = update_room(call.op, x.shape, values.shape, axis)
        out = call.output(out, x.shape)
        start = call.positions("start", start, (), starts, "the shapes")
        self._update_slice(out, call.input(x, in_place=True), call.input(values), start, axis)
        return out

    @abstractmethod
    def _strided_slice(self, out: T, x: T, starts: Shape, steps: Shape) -> None:
        """Along an axis where the part is empty, the start may lie outside the whole."""

    def _strided_slice_backward(self, out: T, dy: T, starts: Shape, steps: Shape) -> None:
        raise Unsupported(f"{self.name} has no strided_slice_backward")

    def _update_slice(self, out: T, x: T, values: T, start: T, axis: int) -> None:
        """``axis`` counts from 0, and ``start`` is an int64 that lets the values fit."""
        raise Unsupported(f"{self.name} has no update_slice")


class Gather(Backend[T]):
    """Elements at given indices. Its hooks count ``axis`` from 0, and get int64 in range."""

    @kernel()
    def take(self, x: T, indices: T, *, axis: int = 0, out: T | None = None) -> T:
        """Return ``x`` at ``indices`` along ``axis``, whose place the axes of ``indices`` take."""
        call = CheckedCall(self, "take", x=x)
        call.tensor("indices", indices)
        axis, taken = taken_shape(call.op, x.shape, indices.shape, axis)
        out = call.output(out, shape_of(call.op, "the result", taken))
        indices = call.positions("indices", indices, indices.shape, x.shape[axis], "the lengths")
        self._take(out, call.input(x), indices, axis)
        return out

    @kernel(optional=True)
    def take_backward(
        self, dy: T, indices: T, input_shape: Shape, *, axis: int = 0, out: T | None = None
    ) -> T:
        """Apply the adjoint of `take`: each element sums the entries of ``dy`` taken from it."""
        call = CheckedCall(self, "take_backward", dy=dy)
        whole = shape_of(call.op, "input_shape", input_shape)
        call.tensor("indices", indices)
        axis, taken = taken_shape(call.op, whole, indices.shape, axis)
        call.shaped("dy", dy, taken, "for those indices and that input_shape")
        out = call.output(out, whole)
        indices = call.positions("indices", indices, indices.shape, whole[axis], "the lengths")
        self._take_backward(out, call.input(dy), indices, axis)
        return out

    @abstractmethod
    def _take(self, out: T, x: T, indices: T, axis: int) -> None: ...

    def _take_backward(self, out: T, dy: T, indices: T, axis: int) -> None:
        raise Unsupported(f"{self.name} has no take_backward")


def transposed_shape(op: str, x: Shape, axes: Sequence[int]) -> tuple[Shape, Shape]:
    """Return ``axes`` counted from 0, and the shape that they make of ``x``."""
    order = permutation(op, axes, x)
    return order, tuple(x[axis] for axis in order)


def slice_spacing(
    op: str, whole: Shape, part: Shape, starts: Sequence[int], steps: Sequence[int]
) -> tuple[Shape, Shape]:
    """Require a part to lie inside the whole, and return the starts and steps for a hook."""
    axes = len(whole)
    if len(part) != axes:
        raise ValueError(f"{op}: a part of shape {part} needs as many axes as the whole, {whole}")
    starts = tuple(integer(op, "a start", n) for n in sequence(op, "starts", starts, axes))
    steps = sequence(op, "steps", steps, axes)
    steps = tuple(integer(op, "a step", n, -MAX_ELEMENTS) for n in steps)
    for axis, (length, count, start, step) in enumerate(
        zip(whole, part, starts, steps, strict=True)
    ):
        if not step:
            raise ValueError(f"{op}: steps is {steps}, but no step may be 0")
        if count and not (start < length and 0 <= start + (count - 1) * step < length):
            raise ValueError(
                f"{op}: along axis {axis}, {count} elements from {start} in steps of {step} do not "
                f"lie inside shape {whole}"
            )
    # The step of a single element could overflow an offset, and makes no difference.
    return starts, tuple(s if count > 1 else 1 for s, count in zip(steps, part, strict=True))


def update_room(op: str, whole: Shape, part: Shape, axis: int) -> tuple[int, int]:
    """Return ``axis`` counted from 0, and at how many places along it the part can start."""
    axis = axis_of(op, axis, whole)
    if (
        len(part) != len(whole)
        or (*part[:axis], *part[axis + 1 :]) != (*whole[:axis], *whole[axis + 1 :])
        or part[axis] > whole[axis]
    ):
        raise ValueError(
            f"{op}: values has shape {part}, but must have that of x, {whole}, or be shorter "
            f"along axis {axis}"
        )
    return axis, whole[axis] - part[axis] + 1


def taken_shape(op: str, whole: Shape, indices: Shape, axis: int) -> tuple[int, Shape]:
    """Return ``axis`` counted from 0, and the shape of what indices take from along it."""
    axis = axis_of(op, axis, whole)
    return axis, (*whole[:axis], *indices, *whole[axis + 1 :])
