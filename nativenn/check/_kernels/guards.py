"""Tensors between guards: a kernel's inputs, and what it allocates."""

import numpy as np

from nativenn._arguments import Shape
from nativenn.check._judging.memory import OUTPUT_GUARDS, place_in_guards
from nativenn.check._judging.rounding import Array
from nativenn.check._kernels.library import LibraryTensor
from nativenn.check._kernels.tensors import library_of, read

# Repeated, the first byte is a NaN in every float type, and the second a large finite number.
_POISON = (0xFF, 0x7B)
# A guard holds a whole block of a typical GPU kernel, and more for a large tensor.
_GUARD_BYTES, _MOST_GUARD_BYTES = 8192, 65536
# A kernel written as a loop may allocate without end, so only this many tensors are watched.
_MOST_ALLOCATIONS = 256


class Guarded:
    """A tensor that is a view of a larger block of memory."""

    def __init__(
        self, like: LibraryTensor, shape: Shape, strides: Shape, layout: str = "plain"
    ) -> None:
        self._library, self._itemsize = library_of(like), like.itemsize
        self._is_bool = self._library.type_name(like) == "bool"
        offset = 1 if layout == "shifted" else 0
        last = sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
        span = (offset + last + 1) * like.itemsize if all(shape) else offset * like.itemsize
        guard = min(_GUARD_BYTES + span // 512 * 512, _MOST_GUARD_BYTES)
        fenced = layout == "fenced"
        self._memory = self._library.memory(guard + span + (0 if fenced else guard), like, fenced)
        self._start, self._stop = guard, guard + span
        self.tensor = self._library.view(self._memory[guard:], like, shape, strides, offset)
        # An axis with a stride of 0 is written once.
        self._distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
        self._before: Array = np.zeros(0, np.uint8)
        self._values: Array = np.zeros(0)

    def fill(self, values: Array, turn: int) -> None:
        """Hold ``values``, with the poison of ``turn``, 0 or 1, around and between them."""
        self._memory[:] = 1 - turn if self._is_bool else _POISON[turn]
        self._values = values
        self._restore()
        self._before = read(self._memory)

    def poison(self, turn: int) -> None:
        """Become a result that is yet to be written."""
        self._memory[:] = OUTPUT_GUARDS[turn]
        self._memory[self._start : self._stop] = 1 - turn if self._is_bool else _POISON[turn]

    def stray_write(self, turn: int | None = None) -> str | None:
        """Say where memory outside the elements has changed. Give ``turn`` after `poison`."""
        now = read(self._memory)
        if turn is not None:
            changed = now != OUTPUT_GUARDS[turn]
            changed[self._start : self._stop] = False
        elif np.array_equal(now, self._before):
            return None
        else:
            self._restore()
            changed = read(self._memory) != self._before
        if not changed.any():
            return None
        before, after = changed[: self._start], changed[self._stop :]
        return place_in_guards(before, after, self._itemsize) or "between the elements"

    def _restore(self) -> None:
        self._library.write(self.tensor[(*self._distinct, ...)], self._values[self._distinct])


class Allocations:
    """The tensors that a kernel makes during one call."""

    def __init__(self, turn: int) -> None:
        self._turn = turn
        self._made: list[Guarded] = []

    def __call__(self, tensor: LibraryTensor, poisoned: bool) -> LibraryTensor:
        """Return a guarded tensor like this one, with poison or with the same values."""
        # An empty tensor is often made to be resized.
        if 0 in tensor.shape or len(self._made) == _MOST_ALLOCATIONS:
            return tensor
        guarded = Guarded(tensor, tuple(tensor.shape), library_of(tensor).strides(tensor))
        guarded.poison(self._turn)
        if not poisoned:
            guarded.tensor[...] = tensor
        self._made.append(guarded)
        return guarded.tensor

    def stray_write(self) -> str | None:
        """Say where the kernel has written outside one of them."""
        for guarded in self._made:
            where = guarded.stray_write(self._turn)
            if where:
                return f"{where} of a tensor of shape {tuple(guarded.tensor.shape)} that it made"
        return None


def poison_value(like: LibraryTensor, turn: int) -> Array:
    """Return what an unwritten element of this type holds."""
    guarded = Guarded(like, (1,), (1,))
    guarded.poison(turn)
    return read(guarded.tensor).reshape(())


def strides_for(shape: Shape, order: Shape, layout: str) -> Shape:
    """Return a layout's strides. ``order`` lists the axes from the outermost in memory."""
    if layout == "transposed":
        order = (*order[:-2], *order[-2:][::-1])
    strides, step = [0] * len(shape), 2 if layout == "strided" else 1
    for axis in reversed(order):
        strides[axis] = step
        padding = (8 if axis == order[-1] else 1) if layout == "padded" else 0
        step *= max(shape[axis], 1) + padding
    if layout == "broadcast" and len(shape) > 1:
        strides[order[0]] = 0
    return tuple(strides)
