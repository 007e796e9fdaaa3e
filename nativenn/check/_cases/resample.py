"""Cases for interpolation, and for padding and cropping."""

import itertools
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
    given,
    vectorised,
)
from nativenn.check._cases.elementwise import pointwise
from nativenn.check._cases.fixed import resample as fixed
from nativenn.check._judging.rounding import Array, Rounding, size
from nativenn.traits._kernel import Arguments
from nativenn.traits.resample import MODES

# How far a mode's taps reach, and the most that their absolute weights add up to.
_KERNELS = {"linear": (1, 1.0), "cubic": (2, 1.4), "lanczos3": (3, 1.6)}
_LARGE = (
    ((3, 5, 33, 35), (66, 70)),
    ((1, 2, 131, 259), (50, 111)),
    ((1, 3, 11, 13, 17), (23, 20, 35)),
    ((2, 2, 1031), (4099,)),
)


def _resamplings(rng: np.random.Generator) -> Iterator[Params]:
    for mode, align in itertools.product(MODES, (False, True)):
        options = {"mode": mode, "align_corners": align}
        for axes in (1, 1, 1, 2, 2, 2, 3, 3):
            choices = (1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 33)[: (11, 10, 6)[axes - 1]]
            old = tuple(pick(rng, choices) for _ in range(axes))
            new = tuple(pick(rng, (n, 2 * n, -(-n // 2), *choices[::2], 3 * n + 1)) for n in old)
            yield options | {"shape": (pick(rng, (1, 2)), pick(rng, (1, 2, 3)), *old), "size": new}
        yield options | {"shape": (1, 2, 4, 9), "size": (8, 18)}
        yield options | {"shape": (2, 1, 6, 1), "size": (1, 3)}
        for shape, new in _LARGE[align::2]:
            yield options | {"shape": shape, "size": new}
    # At these lengths, an index worked out in floating point leaves the integer rule.
    for n, m in ((2, 82), (14, 46), (26, 22), (6, 74), (2, 98), (4, 196), (30, 22), (26, 46)):
        yield {"shape": (1, 1, n), "size": (m,), "values": "normal"}
    yield {"shape": (0, 2, 3), "size": (5,), "mode": "linear"}
    yield {"shape": (1, 1, 2), "size": (2**18,), "values": "constant", "dtype": "float32"}


def _backward(
    draw: Draw, shape: Shape, size: Shape, mixed: bool = False, **options: Any
) -> Arguments:
    other = "float64" if draw.dtype == "float32" else "float32"
    dy = (draw.tame if mixed else draw)(shape[:2] + size)
    out = given(out=np.zeros(shape, other) if mixed else None)
    return {"dy": dy, "input_shape": shape} | options | out


def _bound(backward: bool, r: Rounding, call: SimpleNamespace, want: Outputs) -> Array:
    """Bound a result from the largest value within reach of its taps.

    A coordinate ``c`` is itself rounded, which moves the weights by a few times ``c`` units.
    """
    source, out = call.dy if backward else call.x, want["out"]
    old, new = (out.shape[2:], source.shape[2:]) if backward else (source.shape[2:], out.shape[2:])
    fan_in = [m // n + 1 if backward else 1 for n, m in zip(old, new, strict=True)]
    if call.mode == "nearest":
        if not backward:
            return np.zeros(())
        magnitude = vectorised().interpolate_backward(size(source), out.shape)
        return r.dot(math.prod(fan_in), magnitude, out)
    radius, gain = _KERNELS[call.mode]
    magnitude, units = size(source), np.zeros(())
    for axis, (n, m) in enumerate(zip(old, new, strict=True)):
        o, i = np.arange(m), np.arange(n)
        c = o * (n - 1) / max(m - 1, 1) if call.align_corners else (o + 0.5) * n / m - 0.5
        here, there = (i, c) if backward else (c, i)
        first, stop = (np.searchsorted(there, here + side * (radius + 0.01)) for side in (-1, 1))
        magnitude = _largest(magnitude, axis + 2, first, stop) * gain * (fan_in[axis] + backward)
        units = units[..., None] + 6 * (np.abs(here) + radius) + 8
    terms = math.prod(2 * radius * count for count in fan_in)
    bound = r.steps(units + r.growth(terms), magnitude)
    # A weight of zero, or one that rounds to it, may or may not spread NaN over its plane.
    special = (~np.isfinite(source)).astype(np.float64)
    if not special.any():
        return bound
    resample = vectorised().interpolate_backward if backward else vectorised().interpolate
    weight = resample(special, out.shape if backward else new, **_options(call))
    touched = special.any(tuple(range(2, source.ndim)), keepdims=True)
    return np.where(touched & (np.abs(weight) < 1e-3), np.inf, bound)


def _largest(x: Array, axis: int, first: Array, stop: Array) -> Array:
    """Return the maximum of each stretch ``first[j]:stop[j]`` along ``axis``, or of one nearby."""
    last = np.maximum(stop, 1) - 1
    largest = x.take(last, axis)
    for offset in range(int((stop - first).max()) - 1):
        np.maximum(largest, x.take(np.minimum(first + offset, last), axis), out=largest)
    return largest


def _options(call: SimpleNamespace) -> Params:
    return {"mode": call.mode, "align_corners": call.align_corners}


def _forward(run: Caller, call: SimpleNamespace, x: Array) -> object:
    return run("interpolate", x, call.dy.shape[2:], **_options(call))


def _blocks(rng: np.random.Generator) -> Iterator[Params]:
    def pair(*options: int) -> Shape:
        return pick(rng, options), pick(rng, options)

    for _ in range(60):
        yield given(
            lead=pick(rng, ((), (2,), (2, 3), (2, 3), (1, 2, 2), (0, 2))),
            dst=pair(1, 3, 5, 8, 9, 17, 33),
            src=pair(1, 3, 5, 8, 9, 17, 33),
            dst_offset=pick(rng, (None, pair(0, 1, 2), pair(0, 1, 2, 4, 9))),
            src_offset=pick(rng, (None, pair(0, 1, 2), pair(0, 1, 2, 4, 9))),
        )
    yield {"lead": (5, 19), "dst": (33, 35), "src": (29, 31), "dst_offset": (2, 1)}
    yield {"lead": (67, 3), "dst": (28, 28), "src": (32, 32), "src_offset": (2, 2)}
    yield {"lead": (2,), "dst": (259, 261), "src": (263, 270), "src_offset": (5, 3)}


def _padding_copy(draw: Draw, lead: Shape, dst: Shape, src: Shape, **offsets: Shape) -> Arguments:
    return {"dst": draw(lead + dst), "src": draw(lead + src)} | offsets


def _taps(params: Params) -> int:
    per_axis = 2 * _KERNELS[params["mode"]][0] if params.get("mode") in _KERNELS else 1
    lengths = map(max, params["shape"][2:], params["size"])
    return math.prod((*params["shape"][:2], *lengths, per_axis))


_resampling = partial(
    OperationCases,
    timed=[
        {"shape": (1, 3, 16, 16), "size": (32, 32), "mode": "linear"},
        *({"shape": (4, 16, 64, 64), "size": (128, 128), "mode": mode} for mode in MODES),
    ],
    work=_taps,
    rearranges=True,
)

OPERATIONS = (
    _resampling(
        "interpolate",
        lambda draw, shape, size, **options: {"x": draw(shape), "size": size} | options,
        _resamplings,
        partial(_bound, False),
        fixed=fixed.resizes,
    ),
    _resampling(
        "interpolate_backward",
        _backward,
        crossed(_resamplings, {}, {}, {"mixed": True}),
        partial(_bound, True),
        fixed=partial(fixed.resizes, each("mixed", None, True)),
        derivative=Derivative(_forward, "dy"),
    ),
    pointwise(
        "copy_with_padding2d",
        _padding_copy,
        _blocks,
        None,
        fixed=fixed.blocks,
        timed=[
            {"lead": lead, "dst": (58, 58), "src": (56, 56), "dst_offset": (1, 1)}
            for lead in ((1, 3), (8, 64))
        ],
        work=lambda params: math.prod(params["lead"] + params["dst"]),
    ),
)
