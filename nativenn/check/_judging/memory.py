"""Laying a case's arrays out in memory, between guards that show a stray read or write."""

import ctypes
import mmap
import os
from functools import cache
from typing import Any

import numpy as np

from nativenn.check._judging.rounding import Array

_LINE = 64
# Repeated, the first byte makes a NaN of either float type or the integer -1, and the second a
# large finite number. Guards round an output are finite, since adding to NaN would not change it.
STALE = (0xFF, 0x4B)
OUTPUT_GUARDS = (0x3F, 0xC1)


class Slot:
    """One tensor of a call, as a view of a larger buffer."""

    def __init__(self, array: Array, layout: str, *, written: bool, room: int = 0) -> None:
        """``room`` is the number of bytes to keep free for an output that overlaps this input."""
        self.array, self.written = array, written
        step = 2 if layout == "strided" and not written else 1
        length = max(array.nbytes * step, room)
        guard = _LINE * (4 + min(length // 512, 256))
        if layout == "fenced" and os.name == "posix":
            self._buffer = _fenced(guard + length)
            start = self._buffer.size - length
        else:
            self._buffer = np.empty(2 * guard + length + 2 * _LINE, np.uint8)
            start = guard + -self._buffer.ctypes.data % _LINE
            start += {"shifted": array.itemsize, "unaligned": not written}.get(layout, 0)
        self._start, self._stop = start, start + length
        flat = self._buffer[start : start + array.nbytes * step].view(array.dtype)[::step]
        self._target = flat.reshape(array.shape)
        if layout == "reversed" and not written:
            self._target = flat[::-1].reshape(array.shape)
        elif layout == "transposed" and not written:
            self._target = flat.reshape(array.shape[::-1]).T
        self.view = self._target.view()
        if layout == "broadcast" and array.ndim and not written:
            self.view = np.broadcast_to(self._target[:1], array.shape)
        elif layout == "read-only" and not written:
            self.view.flags.writeable = False
        self._guard = 0

    def overlap(self, like: Array) -> Array:
        """Return an array shaped as ``like`` that starts one element into this one."""
        start = self._start + like.itemsize
        return self._buffer[start : start + like.nbytes].view(like.dtype).reshape(like.shape)

    def fill(self, turn: int, values: Array | None) -> None:
        """Set the guards for ``turn``, 0 or 1, and the elements: ``values``, or else stale ones."""
        self._guard = (OUTPUT_GUARDS if self.written else STALE)[turn]
        self._buffer[: self._start] = self._buffer[self._stop :] = self._guard
        if values is None or self._stop - self._start > self.array.nbytes:
            self._buffer[self._start : self._stop] = STALE[turn]
        if values is not None:
            self._target[...] = values

    def stray_write(self) -> str | None:
        """Say where a guard has been written to."""
        before, after = self._buffer[: self._start], self._buffer[self._stop :]
        guard = bytes([self._guard])
        if before.tobytes() + after.tobytes() == guard * (before.size + after.size):
            return None
        return place_in_guards(before != self._guard, after != self._guard, self.array.itemsize)


def place_in_guards(before: Array, after: Array, itemsize: int) -> str | None:
    """Say which elements were written, from masks of the changed bytes on each side of a tensor."""
    for side, changed in (("past the end", after), ("before the start", before[::-1])):
        found = np.flatnonzero(changed) // itemsize + 1
        if found.size and found[0] == found[-1]:
            return f"element {found[0]} {side}"
        if found.size:
            return f"elements {found[0]} to {found[-1]} {side}"
    return None


def bits(array: Array) -> Array:
    """View an array as unsigned integers, which are equal exactly when their bits are."""
    return array.view(f"u{array.itemsize}")


def same_bits(a: Array, b: Array) -> bool:
    """Say whether two arrays are equal in shape, type and every bit."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    return a.tobytes() == b.tobytes() if a.size < 4096 else bool((bits(a) == bits(b)).all())


def is_stale(array: Array, turn: int) -> Array:
    """Mark the elements that still hold what `Slot.fill` put in an output."""
    return np.asarray(bits(array) == int.from_bytes(bytes([STALE[turn]] * array.itemsize), "big"))


def aligned_bytes(count: int, fenced: bool) -> Array:
    """Return bytes that start on a cache line, or that end before a page that cannot be read."""
    if fenced and os.name == "posix":
        return _fenced(count)[-count:]
    memory = np.empty(count + _LINE, np.uint8)
    return memory[-memory.ctypes.data % _LINE :][:count]


def _fenced(length: int) -> Array:
    """Return at least ``length`` bytes that are followed by a page that faults when touched."""
    length += -length % mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, length + mmap.PAGESIZE), np.uint8)
    if _libc().mprotect(ctypes.c_void_p(pages.ctypes.data + length), mmap.PAGESIZE, 0):
        raise MemoryError("check: cannot protect the page after a tensor")
    return pages[:length]


@cache
def _libc() -> Any:
    return ctypes.CDLL(None)
