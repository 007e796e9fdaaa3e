"""A sliding window as strided slices, so that no padded copy of the input is ever made."""

from collections.abc import Iterator
from typing import NamedTuple

from nativenn.traits import Window


class Tap(NamedTuple):
    """One position in the kernel: the windows in which it meets the input, and what it reads."""

    number: int
    outputs: slice
    inputs: slice


def taps(window: Window, axis: int, length: int, windows: int) -> Iterator[Tap]:
    """Yield, in order, the taps along a spatial axis that meet an input of ``length``."""
    stride, dilation, (before, _) = window.stride[axis], window.dilation[axis], window.padding[axis]
    number = 0
    while number < window.kernel[axis]:
        offset = number * dilation - before
        first = max(0, -(offset // stride))
        last = min(windows - 1, (length - 1 - offset) // stride)
        if last < 0:
            return
        if first <= last:
            inputs = slice(first * stride + offset, last * stride + offset + 1, stride)
            yield Tap(number, slice(first, last + 1), inputs)
            number += 1
        else:
            # A kernel may span billions of padded places: jump to where window `last` leaves them.
            number = -((last * stride - before) // dilation)
