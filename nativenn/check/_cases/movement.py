"""Cases for transposes, slices and gathers. Only `take_backward` rounds."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from types import SimpleNamespace

import numpy as np

from nativenn._arguments import Shape
from nativenn.check._cases._draw import Draw, pick
from nativenn.check._cases._operation import (
    POINTWISE_VALUES,
    Derivative,
    OperationCases,
    Outputs,
    Params,
    around,
    deal,
    given,
    vectorised,
)
from nativenn.check._cases.fixed import movement as fixed
from nativenn.check._judging.rounding import Array, Rounding, size
from nativenn.traits._kernel import Arguments

Slices = Sequence[tuple[int | None, int | None, int]]
"""The arguments of Python's ``slice``, for each axis."""


def _shapes(rng: np.random.Generator) -> Iterator[Shape]:
    """Yield shapes of up to six axes, of which the last is about as long as whole vectors."""
    for axes, last in zip(deal(rng, (1, 2, 2, 3, 3, 4, 5)), around(2, 4, 8, 16, 32), strict=False):
        others = (3, 8, 17, 33) if axes == 2 else (1, 2, 3, 5) if axes > 3 else (1, 4, 9)
        yield (*(pick(rng, others) for _ in range(axes - 1)), last)
    yield from ((0, 3), (2, 3, 0), (2, 3, 2, 3, 2, 3), (67, 131), (5, 19, 31, 29), (3, 30_011))


def _permutations(rng: np.random.Generator) -> Iterator[Params]:
    yield {"shape": (), "axes": ()}
    for shape in _shapes(rng):
        axes = rng.permutation(len(shape)) - pick(rng, (0, 0, len(shape)))
        yield {"shape": shape, "axes": tuple(map(int, axes))}
    yield {"shape": (1029, 1031), "axes": (1, 0), "dtype": "float32", "values": "normal"}


def _parts(rng: np.random.Generator) -> Iterator[Params]:
    def one(length: int) -> tuple[int | None, int | None, int]:
        step, margin = pick(rng, (1, 1, 1, 2, 3, -1, -1, -2)), length // 3
        first, last = pick(rng, (0, margin)), length - 1 - pick(rng, (0, margin))
        return (first, last + 1, step) if step > 0 else (last, first - 1 if first else None, step)

    yield {"shape": (), "slices": ()}
    yield {"shape": (3, 5), "slices": ((0, 3, 1), (5, 5, 1))}
    yield {"shape": (4, 7), "slices": ((3, 4, 2**40), (6, None, -9))}
    yield from ({"shape": shape, "slices": tuple(map(one, shape))} for shape in _shapes(rng))
    inside = {"shape": (1029, 1031), "slices": ((1, None, 1), (2, -1, 1))}
    yield inside | {"dtype": "float32", "values": "normal"}


def _spacing(shape: Shape, slices: Slices) -> tuple[Shape, Arguments]:
    """Return the part's shape, and its starts and steps."""
    picked = [range(n)[slice(*ends)] for n, ends in zip(shape, slices, strict=True)]
    starts, steps = tuple(max(p.start, 0) for p in picked), tuple(p.step for p in picked)
    return tuple(map(len, picked)), {"starts": starts, "steps": steps}


def _slice(draw: Draw, shape: Shape, slices: Slices) -> Arguments:
    part, spacing = _spacing(shape, slices)
    return {"x": draw(shape), "shape": part} | spacing


def _slice_backward(draw: Draw, shape: Shape, slices: Slices) -> Arguments:
    part, spacing = _spacing(shape, slices)
    return {"dy": draw(part), "input_shape": shape} | spacing


def _updates(rng: np.random.Generator) -> Iterator[Params]:
    for shape in _shapes(rng):
        axis = int(rng.integers(-len(shape), len(shape)))
        count = min(pick(rng, (0, 1, 1, shape[axis] // 2, shape[axis])), shape[axis])
        start = int(rng.integers(shape[axis] - count + 1))
        yield {"shape": shape, "count": count, "start": start, "axis": axis}


def _update(draw: Draw, shape: Shape, count: int, start: int, axis: int | None = None) -> Arguments:
    values = draw(_taken(shape, (count,), axis))
    return {"x": draw(shape), "values": values, "start": np.array(start)} | given(axis=axis)


def _gathers(rng: np.random.Generator) -> Iterator[Params]:
    kinds = deal(rng, ("int64", "int64", "int32", "uint8", "int16", "uint64"))
    for shape in _shapes(rng):
        axis = int(rng.integers(-len(shape), len(shape)))
        picks = pick(rng, ((), (1,), (5,), (2, 3), (shape[axis] + 2,))) if shape[axis] else (0,)
        yield {"shape": shape, "picks": picks, "axis": axis, "indices": next(kinds)}
    yield {"shape": (3, 4), "picks": (2, 0)}
    yield {"shape": (7, 33), "picks": (3001,)}
    yield {"shape": (70_001, 2), "picks": (67,)}


def _scatters(rng: np.random.Generator) -> Iterator[Params]:
    yield from _gathers(rng)
    drifting = {"order": "repeated", "values": "constant", "dtype": "float32"}
    yield drifting | {"shape": (3,), "picks": (2**18,)}
    yield drifting | {"shape": (3, 17), "picks": (2**14,)}


def _taken(shape: Shape, picks: Shape, axis: int | None) -> Shape:
    axis = range(len(shape))[axis or 0]
    return (*shape[:axis], *picks, *shape[axis + 1 :])


def _gather(
    backward: bool,
    draw: Draw,
    shape: Shape,
    picks: Shape,
    axis: int | None = None,
    indices: str = "int64",
    order: str = "random",
) -> Arguments:
    """``picks`` is the shape of the indices, and ``indices`` their type."""
    chosen = draw.positions(picks, shape[axis or 0], indices)
    if order == "repeated":
        chosen[...] = chosen.max(initial=0)
    elif order == "ascending":
        chosen.reshape(-1).sort()
    if backward:
        dy = draw(_taken(shape, picks, axis))
        return {"dy": dy, "indices": chosen, "input_shape": shape} | given(axis=axis)
    return {"x": draw(shape), "indices": chosen} | given(axis=axis)


def _gather_work(params: Params) -> int:
    taken = _taken(params["shape"], params["picks"], params.get("axis"))
    return max(math.prod(params["shape"]), math.prod(taken))


def _scatter_bound(r: Rounding, call: SimpleNamespace, want: Outputs) -> Array:
    terms = np.unique(call.indices, return_counts=True)[1].max(initial=0)
    sums = vectorised().take_backward(size(call.dy), call.indices, call.input_shape, axis=call.axis)
    return r.dot(int(terms), sums, want["out"])


_moving = partial(OperationCases, bound=None, values=POINTWISE_VALUES, mixes=False)
_slicing = partial(
    _moving,
    grid=_parts,
    timed=[
        {"shape": (64, 192), "slices": ((0, None, 1), (64, 128, 1))},
        {"shape": (512, 56, 56), "slices": ((0, None, 1), (0, None, 2), (0, None, 2))},
    ],
    fixed=fixed.parts,
)
_TIMED_GATHERS = ({"shape": (256, 64), "picks": (64,)}, {"shape": (4096, 256), "picks": (32, 128)})

OPERATIONS = (
    _moving(
        "transpose",
        lambda draw, shape, axes: {"x": draw(shape), "axes": axes},
        _permutations,
        timed=[
            {"shape": (64, 256), "axes": (1, 0)},
            {"shape": (1024, 1024), "axes": (1, 0)},
            {"shape": (8, 128, 8, 64), "axes": (0, 2, 1, 3)},
            {"shape": (8, 64, 56, 56), "axes": (0, 2, 3, 1)},
        ],
        fixed=fixed.permutations,
    ),
    _slicing("strided_slice", _slice, gathers=True),
    _slicing(
        "strided_slice_backward",
        _slice_backward,
        derivative=Derivative(
            lambda run, call, x: run("strided_slice", x, call.dy.shape, call.starts, call.steps),
            "dy",
        ),
    ),
    _moving(
        "update_slice",
        _update,
        _updates,
        timed=[
            {"shape": (64, 64), "count": 8, "start": 9},
            {"shape": (1, 8, 256, 64), "count": 32, "start": 100, "axis": 2},
        ],
        in_place=("x",),
        fixed=fixed.updates,
    ),
    _moving(
        "take",
        partial(_gather, False),
        _gathers,
        timed=_TIMED_GATHERS,
        work=_gather_work,
        fixed=fixed.gathers,
        gathers=True,
    ),
    OperationCases(
        "take_backward",
        partial(_gather, True),
        _scatters,
        _scatter_bound,
        _TIMED_GATHERS,
        _gather_work,
        derivative=Derivative(
            lambda run, call, x: run("take", x, call.indices, axis=call.axis), "dy"
        ),
        fixed=fixed.gathers,
    ),
)
