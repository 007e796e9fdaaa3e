"""Cases for pooling."""

import math
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from nativenn._arguments import Shape
from nativenn.check._cases._covering import each
from nativenn.check._cases._draw import Draw, pick
from nativenn.check._cases._operation import (
    Caller,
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
from nativenn.check._cases.fixed import pool as fixed
from nativenn.check._judging.rounding import Array, Rounding, size
from nativenn.traits._kernel import Arguments


def _pool(batch: int, channels: int, size: Shape, kernel: Any, **options: Any) -> Params:
    return {"batch": batch, "channels": channels, "size": size, "kernel": kernel} | options


_POOLS = {
    2: (
        _pool(0, 2, (4, 4), 2),
        _pool(2, 0, (4, 4), 2),
        _pool(1, 1, (1, 1), 1),
        _pool(1, 2, (1, 5), (1, 2), padding=(0, 1), ceil_mode=True),  # the last window is dropped
        _pool(1, 2, (4, 4), 3, stride=2, padding=1, ceil_mode=True),  # the last one hangs over
        *(_pool(2, 2, (4, n), 2) for n in (4, 14, 32, 35, 66)),
        *(_pool(1, 3, (5, n), 3, stride=s, padding=1) for n in (18, 67) for s in (1, 2)),
        _pool(2, 19, (7, 7), 7),
        _pool(1, 3, (17, 19), (17, 19)),
        _pool(1, 2, (23, 41), (9, 17), stride=(2, 5), padding=(4, 3), ceil_mode=True),
        _pool(9, 17, (26, 26), 2),
        _pool(2, 7, (67, 71), 3, stride=2, padding=1),
        _pool(3, 5, (35, 37), 3, stride=1, padding="same"),
        _pool(1, 1, (263, 259), 2, ceil_mode=True),  # positions beyond 16 bits
        _pool(4, 67, (63, 65), 2, values="normal", dtype="float32"),
        _pool(1, 2, (1, 9001), (1, 5), stride=(1, 3), padding=(0, 2)),
    ),
    3: (
        _pool(0, 2, (2, 4, 4), 2),
        _pool(1, 1, (1, 1, 1), 1),
        _pool(1, 2, (5, 5, 5), 2, padding=1, ceil_mode=True),
        _pool(1, 2, (4, 4, 4), 3, stride=2, padding=1, ceil_mode=True),
        *(_pool(1, 2, (4, 4, n), 2) for n in (4, 14, 35, 66)),
        *(_pool(1, 2, (3, 4, 35), 3, stride=s, padding=1) for s in (1, 2)),
        _pool(2, 9, (7, 7, 7), 7),
        _pool(3, 7, (12, 14, 18), 2),
        _pool(2, 3, (15, 17, 35), 3, stride=2, padding=1),
        _pool(1, 1, (41, 42, 43), 2, ceil_mode=True),
    ),
}
_TIMED = {
    2: (
        _pool(1, 8, (26, 26), 2),
        _pool(64, 32, (28, 28), 2),
        _pool(8, 64, (112, 112), 3, stride=2, padding=1),
    ),
    3: (
        _pool(1, 8, (8, 8, 8), 2),
        _pool(2, 16, (32, 32, 32), 2),
    ),
}


def _pools(axes: int, average: bool, rng: np.random.Generator) -> Iterator[Params]:
    counting = deal(rng, (None, False) if average else (None,))
    for params in _POOLS[axes]:
        yield params | given(count_include_pad=next(counting))
    for i in range(64):
        fixed = {"ceil_mode": i % 2 == 1 or None} | ({"dilation": None} if average else {})
        sizes = {"batch": pick(rng, (1, 2, 3)), "channels": pick(rng, (1, 1, 2, 3, 9))}
        window = random_window(rng, axes, pooling=True, **fixed)
        yield sizes | window | given(count_include_pad=next(counting))
    if average:
        whole = (300, 310) if axes == 2 else (44, 45, 46)
        yield _pool(1, 2, whole, whole, values="constant", dtype="float32")


def _forward(
    draw: Draw, batch: int, channels: int, size: Shape, kernel: Any, **options: Any
) -> Arguments:
    return {"x": draw((batch, channels, *size)), "kernel_size": kernel} | options


def _avg_backprop(
    draw: Draw, batch: int, channels: int, size: Shape, kernel: Any, **options: Any
) -> Arguments:
    dy = draw((batch, channels, *resolve(size, kernel, options, pooling=True)[1]))
    return {"dy": dy, "input_shape": (batch, channels, *size), "kernel_size": kernel} | options


def _max_backprop(
    draw: Draw,
    batch: int,
    channels: int,
    size: Shape,
    kernel: Any,
    indices: str | None = None,
    anywhere: bool = False,
    **params: Any,
) -> Arguments:
    """``indices`` names their type. They mark the maxima, unless they may be ``anywhere``."""
    options = _avg_backprop(draw, batch, channels, size, kernel, **params)
    shape, dy = options.pop("input_shape"), options.pop("dy")
    if draw.values not in ("normal", "integers"):
        dy = draw(dy.shape, "normal") if draw.values != "special" or draw.rng.random() < 0.7 else dy
    # Finite differences must not change which element wins.
    x = draw(shape, "distinct" if draw.values == "normal" else None)
    if anywhere:
        options["indices"] = draw.positions(dy.shape, math.prod(size), indices or "int64")
    elif indices:
        found = getattr(vectorised(), f"max_pool{len(size)}d_with_indices")(x, **options)[1]
        options["indices"] = found.astype(indices)
    return {"dy": dy, "x": x} | options


def _max_backprop_bound(name: str, r: Rounding, call: SimpleNamespace, want: Outputs) -> Array:
    scatter = partial(getattr(vectorised(), name), indices=call.indices, **geometry(call))
    terms = scatter(np.ones_like(call.dy), call.x, call.kernel_size).max(initial=0)
    return r.dot(int(terms), scatter(size(call.dy), call.x, call.kernel_size), want["out"], extra=0)


def _avg_bound(name: str, r: Rounding, call: SimpleNamespace, want: Outputs) -> Array:
    source, shape = (call.dy, (call.input_shape,)) if hasattr(call, "dy") else (call.x, ())
    average = getattr(vectorised(), name)
    magnitude = average(size(source), *shape, call.kernel_size, **geometry(call))
    terms = int(np.prod(np.broadcast_to(call.kernel_size, source.ndim - 2)))
    # The division may be a product with one rounded reciprocal per axis.
    return r.sum(terms, magnitude, want["out"], extra=7)


def _select(axes: int, run: Caller, call: SimpleNamespace, x: Array) -> object:
    """Apply the function whose gradient is the backward pass of max pooling."""
    if call.indices is None:
        return run(f"max_pool{axes}d", x, call.kernel_size, **geometry(call))
    planes = (*x.shape[:2], -1)
    taken = np.take_along_axis(x.reshape(planes), call.indices.reshape(planes).astype(np.intp), 2)
    return taken.reshape(call.dy.shape)


def _operations(axes: int) -> Iterator[OperationCases]:
    common = partial(
        OperationCases, timed=_TIMED[axes], work=lambda p: taps(p, pooling=True) * p["channels"]
    )
    maximum = partial(
        common,
        values=("special", "masked", "offset", "integers", "extreme"),
        mixes=False,
        fixed=partial(fixed.maxima, axes),
    )
    name, grid = f"max_pool{axes}d", partial(_pools, axes, False)
    yield maximum(name, _forward, grid, None)
    yield maximum(f"{name}_with_indices", _forward, grid, None)
    yield maximum(
        f"{name}_backprop",
        _max_backprop,
        crossed(grid, {}, {}, {}, {"indices": "int64"}, {"indices": "int32"}, {"anywhere": True}),
        partial(_max_backprop_bound, f"{name}_backprop"),
        derivative=Derivative(partial(_select, axes), "dy", lambda call: call.x),
        fixed=partial(fixed.maxima, axes, [*each("indices", None, "int64"), {"anywhere": True}]),
    )
    mean, grid = f"avg_pool{axes}d", partial(_pools, axes, True)
    average = partial(common, fixed=partial(fixed.means, axes))
    yield average(mean, _forward, grid, partial(_avg_bound, mean))
    yield average(
        f"{mean}_backprop",
        _avg_backprop,
        grid,
        partial(_avg_bound, f"{mean}_backprop"),
        derivative=Derivative(lambda run, c, x: run(mean, x, c.kernel_size, **geometry(c)), "dy"),
    )


OPERATIONS = (*_operations(2), *_operations(3))
