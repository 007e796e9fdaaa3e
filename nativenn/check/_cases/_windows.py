"""The geometries that the convolution and pooling cases share."""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np

from nativenn._arguments import Shape
from nativenn.check._cases._draw import pick
from nativenn.check._cases._operation import Params, given
from nativenn.traits.window import Window, resolve_window

_GEOMETRY = ("stride", "padding", "dilation", "ceil_mode", "count_include_pad", "groups")


def resolve(
    size: Shape, kernel: Any, options: Params, pooling: bool = False
) -> tuple[Window, Shape]:
    """Return the window and the output's lengths, or raise `ValueError` if there is none."""
    return resolve_window(
        "case",
        size,
        kernel,
        options.get("stride", None if pooling else 1),
        options.get("padding", 0),
        options.get("dilation", 1),
        ceil_mode=options.get("ceil_mode", False),
        pooling=pooling,
    )


def taps(params: Params, pooling: bool = False) -> int:
    """Count the taps of all windows over one channel of the batch."""
    window, lengths = resolve(params["size"], params["kernel"], params, pooling)
    return math.prod((params["batch"], *window.kernel, *lengths))


def geometry(call: SimpleNamespace) -> Params:
    """Return the options of a call that its sibling operations share."""
    return {name: value for name, value in vars(call).items() if name in _GEOMETRY}


def random_window(rng: np.random.Generator, axes: int, pooling: bool, **fixed: Any) -> Params:
    """Return a small input's size and a window that fits it, with any options in combination."""

    def per_axis(options: tuple[int, ...]) -> int | Shape:
        if rng.random() < 0.4:
            return pick(rng, options)
        return tuple(pick(rng, options) for _ in range(axes))

    while True:
        width = pick(rng, (1, 3, 4, 5, 7, 8, 9, 12, 15, 16, 17, 19, 33))
        uneven = tuple((int(rng.integers(3)), int(rng.integers(3))) for _ in range(axes))
        params = given(
            size=(*map(int, rng.integers(1, 10 if axes == 2 else 7, axes - 1)), width),
            kernel=per_axis((1, 2, 2, 3, 3, 3, 4, 5)),
            stride=pick(rng, (None, per_axis((1, 2)), per_axis((1, 2, 2, 3, 4)))),
            padding=pick(rng, (None, "same", 1, per_axis((0, 1, 2, 3)), uneven, uneven)),
            dilation=pick(rng, (None, per_axis((1, 2, 2, 3)))),
        )
        params = given(**params | fixed)
        try:
            resolve(params["size"], params["kernel"], params, pooling)
        except ValueError:
            continue
        return params
