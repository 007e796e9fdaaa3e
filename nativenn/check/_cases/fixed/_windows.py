"""What the fixed cases of convolution and of pooling share."""

from collections.abc import Iterable, Iterator
from typing import Any

from nativenn.check._cases._covering import each
from nativenn.check._cases._operation import Params
from nativenn.check._cases._windows import resolve


def paddings(kernel: Any, axes: int) -> list[Params]:
    """Return no padding, half the kernel, ``"same"``, and some along the last axis alone."""
    half = tuple(k // 2 for k in kernel) if isinstance(kernel, tuple) else (kernel - 1) // 2 or 1
    same = [] if kernel == 1 else ["same"]
    return each("padding", None, half, *same, (*[0] * (axes - 1), 1))


def uneven(axes: int) -> list[Params]:
    """Return padding at the ends only, as TensorFlow's is, at the starts, and in the first axis."""
    return each("padding", ((0, 1),) * axes, ((1, 0),) * axes, (1, *[0] * (axes - 1)))


def flattened(axes: int) -> list[Params]:
    """Return sizes in which a window of three meets the padding on both sides at once."""
    return each("size", (1, *[9] * (axes - 1)), (*[9] * (axes - 1), 1), (1,) * axes, (2,) * axes)


def sizes(axes: int, kernel: Any = 3) -> list[Params]:
    """Return even lengths, odd ones, and both at once, with rows of several vectors."""
    if axes == 3:
        return each("size", (4, 8, 8), (5, 7, 7), (3, 4, 19))
    small = max(kernel if isinstance(kernel, tuple) else (kernel,)) < 4
    return each("size", *([(8, 8), (7, 7), (5, 34)] if small else [(16, 16), (15, 15)]))


def generous_sizes(axes: int) -> list[Params]:
    """Return sizes of whole vectors, and odd ones, in all axes or only in one."""
    if axes == 3:
        return each("size", (8, 8, 16), (9, 9, 17), (5, 8, 16))
    return each("size", (32, 32), (33, 35), (33, 32))


def fitting(entries: Iterable[Params], pooling: bool = False) -> Iterator[Params]:
    """Leave out the entries whose window does not fit."""
    for params in entries:
        try:
            resolve(params["size"], params["kernel"], params, pooling)
        except ValueError:
            continue
        yield params
