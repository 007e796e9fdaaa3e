"""Cases for the recurrent layers."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from nativenn._arguments import Shape
from nativenn.check._cases._covering import each
from nativenn.check._cases._draw import Draw
from nativenn.check._cases._operation import (
    Bound,
    OperationCases,
    Outputs,
    Params,
    around,
    crossed,
    deal,
    given,
    vectorised,
)
from nativenn.check._cases.fixed import recurrent as fixed
from nativenn.check._judging.recurrence import Rounded, Weight, follow
from nativenn.check._judging.rounding import Array, Rounding
from nativenn.traits._kernel import Arguments
from nativenn.traits.recurrent import GRU_SAVED, LSTM_SAVED

_GATES = {"lstm": 4, "gru": 3}
_SAVED = {"lstm": LSTM_SAVED, "gru": GRU_SAVED}
_STATES = {"lstm": ("h", "c"), "gru": ("h",)}
_Outcome = tuple[Sequence[Rounded], Sequence[Rounded]]


def _sizes(rng: np.random.Generator) -> Iterator[Params]:
    steps, samples = deal(rng, (1, 2, 3, 4)), deal(rng, (1, 2, 3, 5, 7))
    shapes: list[Shape] = [(next(steps), next(samples), h) for h in (*around(2, 8, 16), 33)]
    shapes += [(0, 2, 3), (2, 0, 3), (2, 3, 0), (12, 3, 2), (3, 13, int(rng.integers(34, 90)))]
    directions = deal(rng, each("reverse", None, True))
    lengths = deal(rng, each("lengths", None, "int64", "int32"))
    return ({"shape": shape} | next(directions) | next(lengths) for shape in shapes)


def _active(steps: Array, lengths: Array | None) -> Array:
    """Say for each time and sample whether it has a step."""
    count, samples = steps.shape[:2]
    return np.arange(count)[:, None] < (np.full(samples, count) if lengths is None else lengths)


def _forward(
    op: str,
    draw: Draw,
    shape: Shape,
    lengths: str | None = None,
    saved: bool = False,
    **options: Any,
) -> Arguments:
    """``shape`` is ``(T, N, H)``, and ``lengths`` names an integer type."""
    steps, samples, hidden = shape
    rows = _GATES[op] * hidden
    # Larger weights make a layer chaotic, and then any result is right after some steps.
    weight = draw((rows, hidden), "normal") / math.sqrt(max(hidden, 1))
    counts = None if lengths is None else draw.positions((samples,), steps + 1, lengths)
    x = draw((steps, samples, rows))
    x[~_active(x, counts)] = np.nan
    return (
        {"x": x, "weight": weight}
        | given(bias=draw((rows,), "normal") if op == "gru" else None)
        | {name: draw.tame((samples, hidden)) for name in _STATES[op]}
        | given(lengths=counts, saved=draw.cast(np.zeros((_SAVED[op], *shape))) if saved else None)
        | options
    )


def _backward(
    op: str, draw: Draw, shape: Shape, lengths: str | None = None, **options: Any
) -> Arguments:
    forward = _forward(op, draw, shape, lengths, saved=True, **options)
    getattr(vectorised(), op)(**forward)
    dy = draw.tame(shape)
    dy[~_active(dy, forward.get("lengths"))] = np.nan
    states = {f"d{name}": draw.tame(shape[1:]) for name in _STATES[op]}
    shared = {name: forward[name] for name in ("saved", "weight", "lengths") if name in forward}
    return {"dy": dy} | states | shared | options


def _lstm_bound(r: Rounding, call: SimpleNamespace, want: Outputs) -> Outputs:
    exact, weight = partial(Rounded.exact, r), Weight(call.weight.T)

    def step(t: int, h: Rounded, c: Rounded) -> _Outcome:
        i, f, g, o = exact(call.x[t]).plus_product(h, weight).split(4)
        i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
        cell = f * c + i * g
        y = o * cell.tanh()
        return (y, h, c, i, f, g, o), (y, cell)

    y, *saved = np.zeros((1 + LSTM_SAVED, *want["out[0]"].shape))
    active = _active(y, call.lengths)
    h, c = follow(step, (exact(call.h), exact(call.c)), (y, *saved), active, call.reverse)
    return {"out[0]": y, "out[1]": h, "out[2]": c, "saved": np.array(saved)}


def _lstm_backward_bound(r: Rounding, call: SimpleNamespace, want: Outputs) -> Outputs:
    exact, weight = partial(Rounded.exact, r), Weight(call.weight)
    zeros = exact(np.zeros(call.dh.shape))

    def step(t: int, dh: Rounded, dc: Rounded) -> _Outcome:
        _, c, i, f, g, o = map(exact, call.saved[:, t])
        squashed, above = (f * c + i * g).tanh(), dh + exact(call.dy[t])
        cell = dc + above * o * (squashed * squashed).complement()
        di, df = cell * (g * i * i.complement()), cell * (c * f * f.complement())
        dg, do = cell * (i * (g * g).complement()), above * (squashed * o * o.complement())
        dx = di.join(df, dg, do)
        return (dx,), (zeros.plus_product(dx, weight), cell * f)

    dx, active = np.zeros(want["out[0]"].shape), _active(call.dy, call.lengths)
    dh, dc = follow(step, (exact(call.dh), exact(call.dc)), (dx,), active, not call.reverse)
    return {"out[0]": dx, "out[1]": dh, "out[2]": dc}


def _gru_bound(r: Rounding, call: SimpleNamespace, want: Outputs) -> Outputs:
    exact, weight = partial(Rounded.exact, r), Weight(call.weight.T)
    b_r, b_z, b_n = exact(np.tile(call.bias, (len(call.h), 1))).split(3)

    def step(t: int, h: Rounded) -> _Outcome:
        x_r, x_z, x_n = exact(call.x[t]).split(3)
        reset, z, p_n = (x_r + b_r).join(x_z + b_z, b_n).plus_product(h, weight).split(3)
        reset, z = reset.sigmoid(), z.sigmoid()
        n = (x_n + reset * p_n).tanh()
        y = z.complement() * n + z * h
        return (y, h, reset, z, n, p_n), (y,)

    y, *saved = np.zeros((1 + GRU_SAVED, *want["out[0]"].shape))
    (h,) = follow(step, (exact(call.h),), (y, *saved), _active(y, call.lengths), call.reverse)
    return {"out[0]": y, "out[1]": h, "saved": np.array(saved)}


def _gru_backward_bound(r: Rounding, call: SimpleNamespace, want: Outputs) -> Outputs:
    exact, weight = partial(Rounded.exact, r), Weight(call.weight)

    def step(t: int, dh: Rounded) -> _Outcome:
        h, reset, z, n, p_n = map(exact, call.saved[:, t])
        above = dh + exact(call.dy[t])
        dn = above * (z.complement() * (n * n).complement())
        dr, dz = dn * (p_n * reset * reset.complement()), above * ((h - n) * z * z.complement())
        dp = dr.join(dz, dn * reset)
        return (dr.join(dz, dn), dp), ((above * z).plus_product(dp, weight),)

    (dx, dp), active = np.zeros((2, *want["out[0]"].shape)), _active(call.dy, call.lengths)
    (dh,) = follow(step, (exact(call.dh),), (dx, dp), active, not call.reverse)
    return {"out[0]": dx, "out[1]": dp, "out[2]": dh}


def _passes(op: str, forward: Bound, backward: Bound) -> tuple[OperationCases, OperationCases]:
    operation = partial(
        OperationCases,
        timed=[{"shape": shape} for shape in ((8, 4, 32), (32, 32, 128), (32, 1, 512))],
        work=lambda params: _GATES[op] * math.prod(params["shape"]) * params["shape"][2],
        values=("special", "spread", "sparse", "special", "extreme"),
        rearranges=True,
    )
    saving = each("saved", None, True)
    return (
        operation(
            op,
            partial(_forward, op),
            crossed(_sizes, *saving),
            forward,
            fixed=partial(fixed.sequences, saving),
        ),
        operation(
            f"{op}_backward",
            partial(_backward, op),
            _sizes,
            backward,
            fixed=fixed.sequences,
            derived=True,
        ),
    )


OPERATIONS = (
    *_passes("lstm", _lstm_bound, _lstm_backward_bound),
    *_passes("gru", _gru_bound, _gru_backward_bound),
)
