"""Cases for convolution and for its windows as columns."""

import math
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from nativenn._arguments import Shape
from nativenn.check._cases._draw import Draw, pick
from nativenn.check._cases._normwise import normwise_bound
from nativenn.check._cases._operation import (
    POINTWISE_VALUES,
    Derivative,
    OperationCases,
    Outputs,
    Params,
    crossed,
    deal,
    given,
    vectorised,
)
from nativenn.check._cases._windows import geometry, random_window, resolve, taps
from nativenn.check._cases.fixed import conv as fixed
from nativenn.check._cases.fixed.linalg import EPILOGUES
from nativenn.check._judging.rounding import Array, Rounding, size
from nativenn.traits._kernel import Arguments


def layer(batch: int, channels: int, size: Shape, filters: int, kernel: Any, **rest: Any) -> Params:
    """Name a convolution's sizes. ``channels`` and ``filters`` count those of one group."""
    sizes = {"batch": batch, "channels": channels, "size": size, "filters": filters}
    return sizes | {"kernel": kernel} | rest


DRIFT = {"values": "constant", "dtype": "float32"}
_LAYERS = {
    2: (
        layer(0, 2, (3, 5), 3, 2),
        layer(2, 0, (3, 5), 3, 2),
        layer(2, 2, (3, 5), 0, 2),
        layer(1, 1, (1, 1), 1, 1),
        layer(2, 3, (4, 4), 3, 4),
        layer(1, 2, (2, 3), 2, 1, padding=3),
        layer(1, 2, (13, 14), 3, 11, padding=2),
        layer(67, 1, (12, 12), 8, 3),  # many small images
        layer(9, 8, (13, 13), 8, 3),
        layer(3, 1, (28, 28), 32, 5, padding=2),
        layer(3, 32, (14, 14), 64, 3, padding=1),
        layer(1, 3, (131, 127), 18, 3, padding=1),  # one large image
        layer(1, 3, (67, 70), 33, 7, stride=2, padding=3),
        layer(1, 2, (260, 259), 2, 3, padding="same"),
        layer(1, 5, (2, 9001), 7, (2, 5), padding=(0, 2)),  # very long rows
        layer(1, 17, (1, 5003), 17, (1, 3), stride=(1, 2), dilation=(1, 3)),
        layer(2, 270, (5, 6), 19, 3, padding=1),  # many channels
        layer(2, 21, (7, 7), 261, 3, padding=1),
        layer(1, 530, (6, 7), 133, 1),
        layer(3, 67, (15, 17), 35, 1, stride=2),
        layer(2, 33, (21, 23), 3, 3, padding=1),  # few filters
        layer(2, 19, (23, 25), 37, 3, stride=2, padding=1),
        layer(2, 9, (25, 29), 20, 4, stride=3, padding=((1, 2), (0, 3)), dilation=2),
        layer(3, 1, (29, 35), 1, 3, padding=1, groups=35),  # depthwise
        layer(2, 1, (33, 37), 2, 5, stride=2, padding="same", groups=17),
        layer(2, 9, (15, 18), 17, 3, padding=2, dilation=2, groups=3),
        layer(2, 1, (71, 73), 1, 3, stride=2, padding=1, groups=19),
        layer(64, 1, (64, 64), 2, 1, **DRIFT),
        layer(2, 1, (200, 200), 1, 2, groups=8, **DRIFT),
        layer(3, 8, (230, 230), 16, 3, **DRIFT),
        layer(2**15, 2, (1, 2), 2, 1, **DRIFT),
        layer(1, 2, (400, 400), 2, 2, **DRIFT),
    ),
    3: (
        layer(0, 2, (2, 3, 5), 3, 2),
        layer(1, 0, (2, 3, 5), 3, 2),
        layer(1, 1, (1, 1, 1), 1, 1),
        layer(35, 1, (5, 6, 7), 8, 3),
        layer(2, 8, (9, 10, 17), 18, 3, padding=1),
        layer(1, 2, (33, 35, 37), 3, 3, padding="same"),
        layer(1, 3, (17, 19, 21), 33, (3, 5, 3), stride=2, padding=(1, 2, 1)),
        layer(1, 2, (2, 2, 4099), 5, (2, 1, 3)),
        layer(1, 131, (3, 4, 5), 19, 3, padding=1),
        layer(2, 35, (5, 6, 7), 133, 1),
        layer(2, 1, (9, 11, 19), 1, 3, padding=1, groups=17),
        layer(1, 5, (11, 12, 13), 9, 2, stride=(3, 1, 2), dilation=(1, 3, 2), groups=2),
        layer(8, 1, (32, 32, 32), 2, 1, **DRIFT),
    ),
}
TIMED = {
    2: (
        layer(1, 1, (28, 28), 8, 3),
        layer(64, 1, (28, 28), 8, 3),
        layer(64, 32, (14, 14), 64, 5, padding=2),
        layer(8, 64, (56, 56), 64, 3, padding=1),
        layer(8, 256, (56, 56), 64, 1),
        layer(8, 1, (56, 56), 1, 3, padding=1, groups=96),
    ),
    3: (
        layer(1, 1, (8, 8, 8), 8, 3),
        layer(2, 16, (24, 24, 24), 16, 3, padding=1),
    ),
}


def layers(axes: int, rng: np.random.Generator) -> Iterator[Params]:
    """Yield layers of every kind and size, and small ones with random windows."""
    yield from _LAYERS[axes]
    few, many = (1, 1, 2, 3, 4), (5, 7, 8, 9, 15, 16, 17, 31, 33, 65)
    kinds = deal(rng, ((few, few), (few, few), (few, many), (many, few), ((1,), (1, 1, 2))))
    for _ in range(60 if axes == 2 else 40):
        channels, filters = (pick(rng, options) for options in next(kinds))
        groups = pick(rng, (None, None, 2, 3) if channels > 1 else (None, 2, 5))
        sizes = given(batch=pick(rng, (1, 2, 3)), channels=channels, filters=filters, groups=groups)
        yield sizes | random_window(rng, axes, pooling=False)


def convolution(
    which: str,
    draw: Draw,
    batch: int,
    channels: int,
    size: Shape,
    filters: int,
    kernel: Any,
    bias: bool = False,
    **options: Any,
) -> Arguments:
    """Return the arguments of the pass ``which``."""
    groups = options.get("groups", 1)
    window, lengths = resolve(size, kernel, options)
    x, w = (batch, channels * groups, *size), (filters * groups, channels, *window.kernel)
    dy = (batch, filters * groups, *lengths)
    if which == "forward":
        return {"x": draw(x), "w": draw(w)} | given(bias=draw(w[:1]) if bias else None) | options
    if which == "backward_input":
        return {"dy": draw(dy), "w": draw(w), "input_shape": x} | options
    return {"x": draw(x), "dy": draw(dy), "filter_shape": w} | options


def pass_bound(which: str, axes: int, r: Rounding, call: SimpleNamespace, want: Outputs) -> Array:
    """Bound one pass, which multiplies a tensor that is padded with zeros by one that is not."""
    operation = partial(getattr(vectorised(), f"conv{axes}d_{which}"), **geometry(call))
    total, spatial = want["out"], (1,) * axes
    shape: tuple[Shape, ...]
    if which == "forward":
        padded, other, shape, terms = call.x, call.w, (), math.prod(call.w.shape[1:]) + 1
    elif which == "backward_input":
        padded, other, shape = call.dy, call.w, (call.input_shape,)
        terms = call.w.shape[0] // call.groups * math.prod(call.w.shape[2:])
    else:
        padded, other, shape = call.x, call.dy, (call.filter_shape,)
        terms = call.dy.shape[0] * math.prod(call.dy.shape[2:])
    magnitude = operation(size(padded), size(other), *shape)
    if which == "forward" and call.bias is not None:
        magnitude += size(call.bias).reshape(call.bias.shape + spatial)
    residual = getattr(call, "residual", None)
    if residual is not None:
        terms, magnitude, total = terms + 1, magnitude + size(residual), total - residual
    clipped = getattr(call, "activation", None) or getattr(call, "clip", None) is not None
    bound = r.dot(terms, magnitude, magnitude if clipped else total)
    special = (~np.isfinite(other)).astype(np.float64)
    if not special.any():
        return bound
    # Padding times infinity is unspecified, so any value passes where such a product occurs.
    met = operation(np.ones_like(padded), special, *shape)
    if which == "forward":
        specials = special.sum(tuple(range(1, axes + 2))).reshape((-1, *spatial))
    elif which == "backward_input":
        by_group = special.reshape(call.groups, -1, special.shape[1], math.prod(special.shape[2:]))
        specials = by_group.sum((1, 3)).reshape((-1, *spatial))
    else:
        specials = special.sum((0, *range(2, axes + 2))).reshape((-1, 1, *spatial))
    return np.where(met < specials, np.inf, bound)


def work(params: Params) -> int:
    """Size a case by the products of its direct sum."""
    return int(taps(params) * params["channels"] * params["filters"] * params.get("groups", 1))


def _passes(axes: int) -> Iterator[OperationCases]:
    forward = f"conv{axes}d_forward"
    derivatives = {
        "forward": None,
        "backward_input": Derivative(lambda run, c, x: run(forward, x, c.w, **geometry(c)), "dy"),
        "backward_filter": Derivative(lambda run, c, w: run(forward, c.x, w, **geometry(c)), "dy"),
    }
    for which, derivative in derivatives.items():
        grid = partial(layers, axes)
        yield OperationCases(
            f"conv{axes}d_{which}",
            partial(convolution, which),
            grid if derivative else crossed(grid, {}, *EPILOGUES),
            partial(pass_bound, which, axes),
            TIMED[axes],
            work,
            derivative=derivative,
            normwise=partial(normwise_bound, which),
            fixed=partial(fixed.layers, axes, *([] if derivative else [EPILOGUES])),
        )


def _images(rng: np.random.Generator) -> Iterator[Params]:
    for _ in range(60):
        sizes = {"batch": pick(rng, (1, 2, 3)), "channels": pick(rng, (1, 2, 3, 9))}
        yield sizes | random_window(rng, 2, pooling=False)
    yield {"batch": 0, "channels": 2, "size": (3, 4), "kernel": 2}
    yield {"batch": 3, "channels": 5, "size": (37, 35), "kernel": (3, 2)}
    yield {"batch": 33, "channels": 3, "size": (28, 28), "kernel": 5, "stride": (1, 2)}
    yield {"batch": 5, "channels": 17, "size": (19, 21), "kernel": 3, "padding": 1}
    yield {"batch": 1, "channels": 2, "size": (259, 263), "kernel": 3, "stride": 2, "padding": 1}
    yield {"batch": 1, "channels": 1, "size": (3, 4099), "kernel": (2, 5), "dilation": 2}


def _columns(
    back: bool, draw: Draw, batch: int, channels: int, size: Shape, kernel: Any, **options: Any
) -> Arguments:
    window, lengths = resolve(size, kernel, options)
    shape, options = (batch, channels, *size), {"kernel_size": kernel} | options
    if not back:
        return {"x": draw(shape)} | options
    cols = draw((batch, channels * math.prod(window.kernel), math.prod(lengths)))
    return {"cols": cols, "input_shape": shape} | options


def _col2im_bound(r: Rounding, call: SimpleNamespace, want: Outputs) -> Array:
    shape = call.input_shape
    magnitude = vectorised().col2im(size(call.cols), shape, call.kernel_size, **geometry(call))
    return r.dot(call.cols.shape[1] // max(shape[1], 1), magnitude, want["out"])


_of_columns = partial(
    OperationCases,
    grid=_images,
    fixed=fixed.images,
    timed=[{"batch": n, "channels": 2 * n, "size": (28, 28), "kernel": 3} for n in (1, 8)],
    work=lambda params: taps(params) * params["channels"],
)

OPERATIONS = (
    *_passes(2),
    *_passes(3),
    _of_columns(
        "im2col", partial(_columns, False), bound=None, values=POINTWISE_VALUES, mixes=False
    ),
    _of_columns(
        "col2im",
        partial(_columns, True),
        bound=_col2im_bound,
        derivative=Derivative(
            lambda run, call, x: run("im2col", x, call.kernel_size, **geometry(call)), "cols"
        ),
    ),
)
