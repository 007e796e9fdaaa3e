"""Cases for element-wise arithmetic, copies and dropout."""

import math
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace

import numpy as np

from nativenn._arguments import Shape
from nativenn.check._cases._draw import Draw, pick
from nativenn.check._cases._operation import (
    POINTWISE_VALUES,
    TIMED_LENGTHS,
    OperationCases,
    Outputs,
    Params,
    crossed,
    given,
    lengths,
)
from nativenn.check._cases.fixed import flat as fixed
from nativenn.check._judging.rounding import Array, Rounding, size
from nativenn.traits._kernel import Arguments
from nativenn.traits.elementwise import MASK_TYPE, mask_shape

pointwise = partial(
    OperationCases, timed=TIMED_LENGTHS, values=POINTWISE_VALUES, mixes=False, fixed=fixed.functions
)
SCALED = crossed(lengths, *({"scale": s} for s in (0.3, -1.7, 1.0, -1.0, 0.0, 2.0, 1e-6, 1234.5)))


def _pair(draw: Draw, shape: Shape) -> Arguments:
    return {"dst": draw(shape), "a": draw(shape)}


def _scaled_pair(draw: Draw, shape: Shape, scale: float = 0.3) -> Arguments:
    return {"dst": draw(shape), "scale": draw.scalar(scale), "a": draw(shape)}


def _axpys_bound(r: Rounding, call: SimpleNamespace, want: Outputs) -> Array:
    a, scale = size(call.a), abs(call.scale)
    bound = r.polynomial(5, size(call.dst) + scale * a * a, peak=np.maximum(a, scale) * a)
    return bound if r.whole else bound + scale * r.tiny


def _dropout(draw: Draw, shape: Shape, rate: float = 0.4) -> Arguments:
    seed = pick(draw.rng, (0, 1, 2**64 - 1, *map(int, draw.rng.integers(0, 2**64, 4, np.uint64))))
    return {"x": draw(shape), "rate": rate, "seed": seed}


def _by_mask(draw: Draw, shape: Shape, rate: float = 0.4) -> Arguments:
    """Two thirds of the bytes are alike throughout, as they mostly are at extreme rates."""
    choices = np.repeat(np.arange(256, dtype=MASK_TYPE), [254, *[1] * 254, 254])
    return {"x": draw(shape), "mask": draw.rng.choice(choices, mask_shape(shape)), "rate": rate}


def _with_mask_bound(r: Rounding, call: SimpleNamespace, want: Outputs) -> Outputs:
    y = _dropout_bound(r, call, {"out": want["out[0]"]})
    return {"out[0]": y, "out[1]": np.zeros(want["out[1]"].shape)}


def _over_x(arguments: Arguments, name: str) -> tuple[Array, Array]:
    return arguments[name], np.empty(mask_shape(arguments[name].shape), MASK_TYPE)


def _dropout_bound(r: Rounding, call: SimpleNamespace, want: Outputs) -> Array:
    # Rounding the rate before it is taken from 1 moves the factor by 1 / (1 - rate) units.
    factor = 1 / (1 - call.rate) if call.rate < 1 else 0.0
    return r.steps(4 + factor, np.where(want["out"] == 0, 0.0, size(call.x) * factor))


def _parts(rng: np.random.Generator) -> Iterator[Params]:
    """Yield the shape of a whole, with the lengths of its parts in place of that along the axis."""
    for _ in range(36):
        shape = tuple(pick(rng, (1, 2, 3, 4, 5, 8, 9)) for _ in range(rng.integers(1, 6)))
        sizes = tuple(pick(rng, (0, 1, 2, 3, 3, 8, 17)) for _ in range(rng.integers(1, 6)))
        yield {"shape": shape, "sizes": sizes, "axis": int(rng.integers(-len(shape), len(shape)))}
    yield {"shape": (0, 1, 3), "sizes": (2, 1)}
    yield {"shape": (3, 1, 5), "sizes": (2, 2, 2)}
    yield {"shape": (2, 1), "sizes": (1, 2) * 9}
    yield {"shape": (5, 1, 31, 33), "sizes": (19, 1, 33)}
    yield {"shape": (9001, 1), "sizes": (3, 7)}
    yield {"shape": (1, 1031), "sizes": (67, 130), "axis": 0}


def _concat(draw: Draw, shape: Shape, sizes: Shape, axis: int | None = None) -> Arguments:
    parts = tuple(draw(_with_length(shape, axis, n)) for n in sizes)
    return {"tensors": parts} | given(axis=axis)


def _split(draw: Draw, shape: Shape, sizes: Shape, axis: int | None = None) -> Arguments:
    return {"x": draw(_with_length(shape, axis, sum(sizes))), "sizes": sizes} | given(axis=axis)


def _with_length(shape: Shape, axis: int | None, length: int) -> Shape:
    changed = list(shape)
    changed[1 if axis is None else axis] = length
    return tuple(changed)


_joining = partial(
    pointwise,
    grid=_parts,
    fixed=fixed.parts,
    bound=None,
    timed=[{"shape": shape, "sizes": (32, 64)} for shape in ((64, 1), (8, 1, 56, 56))],
    work=lambda p: math.prod(_with_length(p["shape"], p.get("axis"), sum(p["sizes"]))),
)
_updating = partial(pointwise, in_place=("a",))
_dropping = partial(pointwise, in_place=("x",), fixed=fixed.dropout)
_RATES = crossed(lengths, *({"rate": rate} for rate in (0.0, 0.1, 0.25, 0.4, 0.5, 0.7, 0.97, 1.0)))

OPERATIONS = (
    _updating(
        "axpy",
        _scaled_pair,
        SCALED,
        lambda r, call, _: r.polynomial(4, size(call.dst) + abs(call.scale) * size(call.a)),
        fixed=fixed.scaled,
    ),
    _updating("axpys", _scaled_pair, SCALED, _axpys_bound, fixed=fixed.scaled),
    pointwise(
        "scale",
        lambda draw, shape, scale=-1.0: {"dst": draw(shape), "factor": draw.scalar(scale)},
        SCALED,
        lambda r, call, _: r.polynomial(3, size(call.dst) * abs(call.factor)),
        fixed=fixed.scaled,
    ),
    _updating(
        "add", _pair, lengths, lambda r, call, _: r.polynomial(2, size(call.dst) + size(call.a))
    ),
    pointwise(
        "sub",
        lambda draw, shape: {"a": draw(shape), "b": draw(shape)},
        lengths,
        lambda r, call, _: r.polynomial(2, size(call.a) + size(call.b)),
        in_place=("a", "b"),
    ),
    _updating(
        "mul",
        _pair,
        lengths,
        lambda r, call, _: r.polynomial(2, size(call.dst) * size(call.a)),
        # Repeated products of other values end as subnormals, which are slow.
        timed=[params | {"values": "integers"} for params in TIMED_LENGTHS],
    ),
    _updating("maximum", _pair, lengths, None),
    _updating(
        "copy", lambda draw, shape: {"dst": draw(shape), "a": draw(shape[::-1])}, lengths, None
    ),
    _joining("concat", _concat),
    _joining("split", _split),
    _dropping("dropout", _dropout, _RATES, _dropout_bound),
    _dropping("dropout_with_mask", _dropout, _RATES, _with_mask_bound, out_over=_over_x),
    _dropping("dropout_by_mask", _by_mask, _RATES, _dropout_bound),
)
