"""Cases for reductions and running sums."""

from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace

import numpy as np

from nativenn._arguments import Shape
from nativenn.check._cases._draw import Draw, pick
from nativenn.check._cases._operation import (
    OperationCases,
    Outputs,
    Params,
    around,
    deal,
    given,
)
from nativenn.check._cases.fixed import reduction as fixed
from nativenn.check._judging.rounding import Array, Rounding, size
from nativenn.traits._kernel import Arguments


def _lines(draw: Draw, shape: Shape, axis: int | None = None, negated: bool = False) -> Arguments:
    """``negated`` turns the values that test a maximum into those that test a minimum."""
    x = draw(shape)
    return {"x": -x if negated else x} | given(axis=axis)


def _axes(rng: np.random.Generator) -> Iterator[Params]:
    """Yield shapes, each with an axis that is not empty: first, last or between."""
    others = deal(rng, (1, 2, 3, 5, 9))
    for n in (1, 2, 3, *around(8, 16, 64), 33, 513):
        yield {"shape": (next(others), n)}
    for inner in (1, 3, 8, 17, 33, 67):
        yield {"shape": (next(others), next(others) + 1, inner), "axis": pick(rng, (1, -2))}
    for shape, axis in (((5,), 0), ((0, 3), 1), ((2, 3, 0), 1), ((2, 3, 4, 5), 0), ((3, 1, 4), 1)):
        yield {"shape": shape, "axis": axis}
    yield from ({"shape": shape} for shape in ((3, 4099), (9001, 10), (90_007,)))
    yield from ({"shape": shape, "axis": 0} for shape in ((1031, 3), (163, 530)))
    yield {"shape": (1029, 1031), "axis": pick(rng, (0, 1)), "dtype": "float32", "values": "normal"}


def _sums(rng: np.random.Generator) -> Iterator[Params]:
    yield from _axes(rng)
    yield from ({"shape": shape, "axis": 1} for shape in ((3, 0), (2, 0, 19)))
    for shape in ((1, 2**19), (1, 2**17, 2), (1, 2**14, 17)):
        yield {"shape": shape, "axis": 1, "values": "constant", "dtype": "float32"}


def _sum_bound(r: Rounding, call: SimpleNamespace, want: Outputs) -> Array:
    return r.dot(call.x.shape[call.axis], size(call.x).sum(call.axis), want["out"])


def _running_bound(r: Rounding, call: SimpleNamespace, want: Outputs) -> Array:
    return r.dot(call.x.shape[call.axis], size(call.x).cumsum(call.axis), want["out"])


_TIMED: tuple[Params, ...] = (
    {"shape": (64, 10)},
    {"shape": (256, 1000)},
    {"shape": (1000, 256), "axis": 0},
)
_summing = partial(OperationCases, build=_lines, grid=_sums, timed=_TIMED, fixed=fixed.sums)
_extreme = partial(
    OperationCases,
    grid=_axes,
    bound=None,
    timed=_TIMED,
    values=("special", "negative", "masked", "extreme", "last NaN", "last largest", "sparse"),
    fixed=fixed.extremes,
)

OPERATIONS = (
    _summing("reduce_sum", bound=_sum_bound),
    _extreme("reduce_max", _lines),
    _extreme("reduce_min", partial(_lines, negated=True)),
    _extreme("argmax", _lines),
    _summing("cumsum", bound=_running_bound),
)
