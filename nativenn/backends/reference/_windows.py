"""Which inputs each window reads, for any number of spatial axes."""

from nativenn.backends.reference._storage import Shape
from nativenn.traits import Window

Reads = list[tuple[int, int]]


def windows(window: Window, inputs: Shape, outputs: Shape) -> list[Reads]:
    """Return each window's ``(tap, pixel)`` pairs, given the spatial shapes. Padding is left out.

    Windows, taps and pixels are all numbered in C order.
    """
    result: list[Reads] = [[(0, 0)]]
    for axis, (length, count) in enumerate(zip(inputs, outputs, strict=True)):
        kernel = window.kernel[axis]
        along_axis = [_reads(window, axis, o, length) for o in range(count)]
        result = [
            [(tap * kernel + t, pixel * length + i) for tap, pixel in outer for t, i in inner]
            for outer in result
            for inner in along_axis
        ]
    return result


def start(window: Window, axis: int, o: int) -> int:
    """Return the input index of the first tap of window ``o``, which is negative in the padding."""
    return o * window.stride[axis] - window.padding[axis][0]


def _reads(window: Window, axis: int, o: int, length: int) -> Reads:
    origin, dilation = start(window, axis, o), window.dilation[axis]
    # The taps t with 0 <= origin + t * dilation < length; the others may number billions.
    first = max(0, -(origin // dilation))
    stop = min(window.kernel[axis], (length - 1 - origin) // dilation + 1)
    return [(t, origin + t * dilation) for t in range(first, stop)]
