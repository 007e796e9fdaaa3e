"""Cases for attention."""

import math
from collections.abc import Iterator
from functools import partial, wraps
from types import SimpleNamespace
from typing import Any

import numpy as np

from nativenn._arguments import Shape, choice
from nativenn.check._cases._attention_bounds import backward_bound, forward_bound
from nativenn.check._cases._covering import each
from nativenn.check._cases._draw import Draw
from nativenn.check._cases._operation import (
    Caller,
    Derivative,
    OperationCases,
    Outputs,
    Params,
    around,
    deal,
    vectorised,
)
from nativenn.check._cases.fixed import attention as fixed
from nativenn.check._judging.rounding import Array, Rounding
from nativenn.traits._kernel import KERNELS, Arguments


def _sizes(rng: np.random.Generator) -> Iterator[Params]:
    few, widths = deal(rng, (1, 1, 2)), deal(rng, (1, 2, 3, 5, 8, 17))
    lengths = around(2, 6, 16)
    queries = deal(rng, lengths)
    shapes: list[Shape] = [(next(few), next(few), next(queries), s, next(widths)) for s in lengths]
    shapes += [(2, 2, 3, 4, 3), (1, 2, 4, 4, 2), (1, 1, 5, 3, 33), (1, 1, 7, 65, 3)]
    shapes += [(*(2,) * axis, 0, *(3,) * (4 - axis)) for axis in range(5)]
    shapes += [(1, 1, 3, int(rng.integers(257, 600)), 2), (1, 1, int(rng.integers(129, 400)), 3, 2)]
    shapes += [(3, 2, 33, 35, 9)]
    options = [deal(rng, o) for o in (*fixed.OPTIONS, each("value_width", None, None, 1, 7, 18))]
    for shape in shapes:
        yield {"shape": shape} | {k: v for option in options for k, v in next(option).items()}
    for shape in ((1, 1, 1, 2**16, 3), (1, 1, 2**16, 2, 2)):
        yield {"shape": shape, "values": "constant", "dtype": "float32"}


def _mask(draw: Draw, kind: str, shape: Shape) -> Array:
    choice("check", "mask", kind, fixed.MASKS)
    keys = np.arange(shape[3])
    if kind == "bias":
        return draw(shape, "normal")
    # A rising mask is so steep that exp overflows unless a kernel tracks the largest score.
    if kind == "rising":
        return draw.cast(draw(shape, "normal") + 200 * keys / max(shape[3], 1))
    if kind == "holes":
        mask = draw(shape, "masked")
        mask[:1, :1, 1::5] = -np.inf
        return mask
    padded = keys > draw.rng.integers(0, max(shape[3], 1), (*shape[:3], 1))
    filler = {"-1e9": -1e9, "lowest": np.finfo(draw.dtype).min}.get(kind, -np.inf)
    return draw.cast(np.where(padded[..., ::-1] if kind == "left padding" else padded, filler, 0))


def _forward(
    draw: Draw,
    shape: Shape,
    group: int = 1,
    value_width: int | None = None,
    mask: str | None = None,
    mask_axes: str = "NHLS",
    **options: Any,
) -> Arguments:
    """``shape`` is ``(N, G, L, S, D)``, and ``group`` heads of queries share each head of keys.

    The mask has a length of 1 along the axes that ``mask_axes`` lacks.
    """
    batch, key_heads, queries, keys, width = shape
    q = draw.tame((batch, key_heads * group, queries, width))
    k = draw.tame((batch, key_heads, keys, width))
    v = draw((batch, key_heads, keys, width if value_width is None else value_width))
    if draw.values == "constant":
        # Equal scores would make every exponential exactly 1, whose sum cannot drift.
        k[:, :, :1] += 1
    tensors = {"q": q, "k": k, "v": v}
    if options.get("interleaved"):
        tensors = {name: draw.cast(t.swapaxes(1, 2)) for name, t in tensors.items()}
    if mask is not None:
        axes = zip("NHLS", (*q.shape[:3], keys), strict=True)
        tensors["mask"] = _mask(draw, mask, tuple(n if a in mask_axes else 1 for a, n in axes))
    return tensors | options


@wraps(_forward)
def _backward(draw: Draw, **params: Any) -> Arguments:
    arguments = _forward(draw, **params)
    y, stats = vectorised().attention(**arguments)
    return {"dy": draw.tame(y.shape), "y": y, "stats": stats} | arguments


def _ragged_sizes(rng: np.random.Generator) -> Iterator[Params]:
    for params in _sizes(rng):
        yield {name: value for name, value in params.items() if name not in ("dropout", "seed")}


def _ragged(
    draw: Draw,
    shape: Shape,
    group: int = 1,
    value_width: int | None = None,
    mask: str | None = None,
    mask_axes: str = "NHLS",
    lengths: Shape | None = None,
    **options: Any,
) -> Arguments:
    """``lengths`` are drawn unless they are given. Then the keys and values past them are NaN."""
    arguments = _forward(draw, shape, group, value_width, mask, mask_axes, **options)
    if lengths is None:
        return arguments | {"key_lengths": draw.positions(shape[:1], shape[3] + 1, "int32")}
    for t in (arguments["k"], arguments["v"]):
        by_key = t if options.get("interleaved") else t.swapaxes(1, 2)
        for sample, length in zip(by_key, lengths, strict=True):
            sample[length:] = np.nan
    return arguments | {"key_lengths": np.array(lengths, np.int64)}


def _ragged_bound(r: Rounding, call: SimpleNamespace, want: Outputs) -> Outputs:
    """It is that of plain attention, with a mask that hides the same keys."""
    axis = 1 if call.interleaved else 2
    ends = call.key_lengths.astype(np.int64).reshape(-1, 1, 1, 1)
    if call.causal:
        ends = ends + np.arange(1 - call.q.shape[axis], 1)[:, None]
    shifts = 0.0 if call.mask is None else call.mask
    mask = np.where(np.arange(call.k.shape[axis]) < ends, shifts, -np.inf)
    masked = vars(call) | {"mask": mask, "causal": False, "dropout": 0.0}
    return forward_bound(r, SimpleNamespace(**masked), want)


def _work(products: int, params: Params) -> int:
    """Count so many products of each kind: over the keys' width, and over the values'."""
    *sizes, width = params["shape"]
    widths = width + params.get("value_width", width)
    return int(products * math.prod(sizes) * params.get("group", 1) * widths)


def _function(run: Caller, call: SimpleNamespace, q: Array) -> object:
    options = {name: getattr(call, name) for name in ("mask", *KERNELS["attention"].settings)}
    return run("attention", q, call.k, call.v, **options)[0]


_operation = partial(
    OperationCases,
    grid=_sizes,
    timed=(
        {"shape": (1, 2, 32, 32, 32)},
        {"shape": (16, 4, 64, 64, 32), "interleaved": True},
        {"shape": (1, 4, 512, 512, 64), "causal": True},
    ),
    values=("special", "offset", "spread", "sparse", "special", "extreme"),
    rearranges=True,
    fixed=fixed.blocks,
)

OPERATIONS = (
    _operation("attention", _forward, bound=forward_bound, work=partial(_work, 1)),
    _operation(
        "attention_backward",
        _backward,
        bound=backward_bound,
        work=partial(_work, 2),
        derivative=Derivative(_function, "dy", lambda call: call.q, "out[0]"),
        derived=True,
    ),
    _operation(
        "ragged_attention",
        _ragged,
        grid=_ragged_sizes,
        bound=_ragged_bound,
        work=partial(_work, 1),
        timed=(
            {"shape": (1, 2, 1, 128, 32), "group": 2, "lengths": (100,)},
            {"shape": (1, 3, 1, 1024, 64), "group": 3, "lengths": (1024,)},
            {"shape": (1, 3, 128, 512, 64), "group": 3, "lengths": (512,), "causal": True},
        ),
        fixed=fixed.ragged,
    ),
)
