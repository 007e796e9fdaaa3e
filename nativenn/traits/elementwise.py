"""Element-wise arithmetic and copies. Shapes must be equal: nothing is broadcast.

In the hooks of the arithmetic traits and of dropout, a float output may be any of the inputs.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from nativenn._arguments import (
    Shape,
    axis_of,
    describe,
    integer,
    is_sequence,
    numpy_type,
    probability,
    real,
    seed_of,
)
from nativenn.traits._call import CheckedCall, Tensor, binary, unary, update
from nativenn.traits._kernel import Arguments, kernel
from nativenn.traits.backend import Backend, T, Unsupported

MASK_TYPE = np.dtype("uint8")


def _sizes(out: Sequence[Tensor], axis: int, **_: object) -> Arguments:
    return {"sizes": tuple(part.shape[axis] for part in out)}


class Axpy(Backend[T]):
    """Adding a multiple of a tensor."""

    @kernel()
    def axpy(self, dst: T, scale: float, a: T) -> None:
        """``dst += scale * a``."""
        self._axpy(dst, real("axpy", "scale", scale), update(self, "axpy", dst, a))

    @abstractmethod
    def _axpy(self, dst: T, scale: float, a: T) -> None: ...


class Axpys(Backend[T]):
    """Adding a multiple of a tensor's square."""

    @kernel()
    def axpys(self, dst: T, scale: float, a: T) -> None:
        """``dst += scale * a * a``."""
        self._axpys(dst, real("axpys", "scale", scale), update(self, "axpys", dst, a))

    @abstractmethod
    def _axpys(self, dst: T, scale: float, a: T) -> None: ...


class Scale(Backend[T]):
    """Multiplying by a number."""

    @kernel()
    def scale(self, dst: T, factor: float) -> None:
        """``dst *= factor``."""
        CheckedCall(self, "scale", dst=dst).writable("dst", dst)
        self._scale(dst, real("scale", "factor", factor))

    @abstractmethod
    def _scale(self, dst: T, factor: float) -> None: ...


class Add(Backend[T]):
    """Addition in place."""

    @kernel(function="add")
    def add(self, dst: T, a: T) -> None:
        """``dst += a``."""
        self._add(dst, update(self, "add", dst, a))

    @abstractmethod
    def _add(self, dst: T, a: T) -> None: ...


class Sub(Backend[T]):
    """Subtraction."""

    @kernel(function="subtract")
    def sub(self, a: T, b: T, *, out: T | None = None) -> T:
        """Return ``a - b``."""
        out, a, b = binary(self, "sub", out, a=a, b=b)
        self._sub(out, a, b)
        return out

    @abstractmethod
    def _sub(self, out: T, a: T, b: T) -> None: ...


class Mul(Backend[T]):
    """Multiplication in place."""

    @kernel(function="multiply")
    def mul(self, dst: T, a: T) -> None:
        """``dst *= a``."""
        self._mul(dst, update(self, "mul", dst, a))

    @abstractmethod
    def _mul(self, dst: T, a: T) -> None: ...


class Maximum(Backend[T]):
    """The larger of two elements, in place."""

    @kernel(function="maximum")
    def maximum(self, dst: T, a: T) -> None:
        """``dst = max(dst, a)``, which is NaN if either is."""
        self._maximum(dst, update(self, "maximum", dst, a))

    @abstractmethod
    def _maximum(self, dst: T, a: T) -> None: ...


class Copy(Backend[T]):
    """Copying between tensors of one size."""

    @kernel(function="copy")
    def copy(self, dst: T, a: T) -> None:
        """Overwrite ``dst`` with the elements of ``a``, in C order. Their shapes may differ."""
        call = CheckedCall(self, "copy", dst=dst, a=a)
        if math.prod(dst.shape) != math.prod(a.shape):
            raise call.error(
                f"a has shape {a.shape} and dst has {dst.shape}, but their sizes must be equal"
            )
        call.writable("dst", dst)
        a = call.input(a, in_place=True)
        self._copy(dst, a if a.shape == dst.shape else a.reshape(dst.shape))

    @abstractmethod
    def _copy(self, dst: T, a: T) -> None:
        """``a`` comes in the shape of ``dst``."""


class Concat(Backend[T]):
    """Joining tensors along an axis, and splitting them. Its hooks count ``axis`` from 0."""

    @kernel()
    def concat(self, tensors: Sequence[T], *, axis: int = 1, out: T | None = None) -> T:
        """Return ``tensors`` side by side along ``axis``; their other lengths must be equal."""
        if not isinstance(tensors, (tuple, list)):
            raise TypeError(f"concat: tensors must be a list or a tuple, not {describe(tensors)}")
        call = CheckedCall(self, "concat", **{f"tensors[{i}]": t for i, t in enumerate(tensors)})
        axis, shape = concat_shape(call.op, [t.shape for t in tensors], axis)
        out = call.output(out, shape)
        self._concat(out, tuple(map(call.input, tensors)), axis)
        return out

    @kernel(optional=True, from_hook=_sizes)
    def split(
        self, x: T, sizes: Sequence[int], *, axis: int = 1, out: Sequence[T] | None = None
    ) -> tuple[T, ...]:
        """Return copies of the consecutive parts of ``x`` that have ``sizes`` along ``axis``."""
        call = CheckedCall(self, "split", x=x)
        axis, shapes = split_shapes(call.op, x.shape, sizes, axis)
        parts = tuple(call.outputs(out, *shapes))
        self._split(parts, call.input(x), axis)
        return parts

    @abstractmethod
    def _concat(self, out: T, tensors: tuple[T, ...], axis: int) -> None: ...

    def _split(self, out: tuple[T, ...], x: T, axis: int) -> None:
        raise Unsupported(f"{self.name} has no split")


class Dropout(Backend[T]):
    """Dropout with a mask that is the same on every backend.

    The element at flat position ``i`` is kept if ``(h >> 11) / 2**53 >= rate``, where
    ``h = mix(mix(seed) + (i + 1) * 0x9E3779B97F4A7C15)``, and ``mix`` is SplitMix64's finaliser.
    All of it is modulo ``2**64``::

        z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
        z = (z ^ (z >> 27)) * 0x94D049BB133111EB
        return z ^ (z >> 31)
    """

    @kernel()
    def dropout(self, x: T, rate: float, seed: int, *, out: T | None = None) -> T:
        """Return ``x`` times ``1 / (1 - rate)`` where it is kept, and times 0 elsewhere.

        The same call on the gradient from above is the backward pass.
        """
        rate, seed = probability("dropout", "rate", rate), seed_of("dropout", seed)
        out, x = unary(self, "dropout", out, x)
        self._dropout(out, x, rate, seed)
        return out

    @abstractmethod
    def _dropout(self, out: T, x: T, rate: float, seed: int) -> None: ...


class DropoutMask(Backend[T]):
    """Dropout that keeps its mask, which spares the backward pass the hash.

    A mask is a uint8 vector. Bit ``i % 8`` of its entry ``i // 8``, counted from the least, is set
    if the element at flat position ``i`` is kept.
    """

    @kernel()
    def dropout_with_mask(
        self, x: T, rate: float, seed: int, *, out: tuple[T, T] | None = None
    ) -> tuple[T, T]:
        """Return what `Dropout.dropout` does, and the mask, whose spare bits are 0."""
        call = CheckedCall(self, "dropout_with_mask", x=x)
        rate, seed = probability(call.op, "rate", rate), seed_of(call.op, seed)
        y, mask = call.several(out, 2)
        y = call.output(y, x.shape, "out[0]")
        mask = call.output(mask, mask_shape(x.shape), "out[1]", MASK_TYPE)
        self._dropout_with_mask(y, mask, call.input(x, in_place=True), rate, seed)
        return y, mask

    @kernel()
    def dropout_by_mask(self, x: T, mask: T, rate: float, *, out: T | None = None) -> T:
        """Return ``x`` times ``1 / (1 - rate)`` where its bit is set, and times 0 elsewhere.

        At a rate of 1, both factors are 0. Spare bits are ignored.
        """
        call = CheckedCall(self, "dropout_by_mask", x=x)
        rate = probability(call.op, "rate", rate)
        call.tensor("mask", mask)
        dtype = numpy_type(mask.dtype)
        if dtype != MASK_TYPE:
            raise TypeError(f"{call.op}: mask is {dtype}, but must be {MASK_TYPE}")
        call.shaped("mask", mask, mask_shape(x.shape), "for a bit of each element of x")
        out = call.output(out, x.shape)
        self._dropout_by_mask(out, call.input(x, in_place=True), call.input(mask), rate)
        return out

    @abstractmethod
    def _dropout_with_mask(self, y: T, mask: T, x: T, rate: float, seed: int) -> None: ...

    @abstractmethod
    def _dropout_by_mask(self, out: T, x: T, mask: T, rate: float) -> None: ...


def mask_shape(shape: Shape) -> Shape:
    """Return the shape of the mask for a tensor of ``shape``."""
    return ((math.prod(shape) + 7) // 8,)


def concat_shape(op: str, shapes: Sequence[Shape], axis: int) -> tuple[int, Shape]:
    """Return ``axis`` counted from 0, and the shape that ``shapes`` make side by side along it."""
    if not shapes:
        raise ValueError(f"{op}: tensors is empty, but needs at least one")
    first = shapes[0]
    axis = axis_of(op, axis, first)
    before, after = first[:axis], first[axis + 1 :]
    for i, shape in enumerate(shapes):
        if len(shape) != len(first) or shape[:axis] != before or shape[axis + 1 :] != after:
            raise ValueError(
                f"{op}: tensors[{i}] has shape {shape} and tensors[0] has {first}, "
                f"but they may differ only along axis {axis}"
            )
    return axis, (*before, sum(shape[axis] for shape in shapes), *after)


def split_shapes(op: str, x: Shape, sizes: Sequence[int], axis: int) -> tuple[int, list[Shape]]:
    """Return ``axis`` counted from 0, and the shapes of the parts that have ``sizes`` along it."""
    axis = axis_of(op, axis, x)
    if not is_sequence(sizes):
        raise TypeError(f"{op}: sizes must be a sequence of integers, not {describe(sizes)}")
    sizes = [integer(op, "a size", size) for size in sizes]
    if not sizes or sum(sizes) != x[axis]:
        raise ValueError(
            f"{op}: sizes is {sizes}, but must list parts that add up to {x[axis]}, "
            f"the length of axis {axis} in shape {x}"
        )
    return axis, [(*x[:axis], size, *x[axis + 1 :]) for size in sizes]
