"""Recurrent operators. The usual settings run on the traits' kernels, and others step by step."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal

import numpy as np

from nativenn import ops
from nativenn.onnx._errors import UnsupportedModel
from nativenn.onnx._operators.table import Flag, Value, Weight, operator
from nativenn.ops._base import filled
from nativenn.ops._indexing import in_range
from nativenn.ops._recurrent import gru_layer, lstm_layer, unrolled

Direction = Literal["forward", "reverse", "bidirectional"]
Activations = tuple[Literal["Sigmoid", "Tanh", "Relu", "Softplus"], ...]

MAX_UNROLLED = 10_000
_LIMIT = f"Unusual settings take at most {MAX_UNROLLED:,} steps"

# Where the traits' gates stand among ONNX's, which are i, o, f, c and z, r, h.
LSTM_ORDER, GRU_ORDER = (0, 2, 3, 1), (1, 0, 2)


def gate_rows(order: Any, hidden: int) -> Any:
    """Return the rows of a weight with its gates in this order."""
    return (np.array(order)[:, None] * hidden + np.arange(hidden)).reshape(-1)


def _directions(
    run: Callable[..., Any],
    gates: int,
    tensors: tuple[Value, ...],
    states: list[Value],
    direction: str,
    hidden_size: int,
    layout: int,
) -> Iterator[Any]:
    """Yield y and the last states of all directions.

    ``run(i, x, weights, states, lengths, reverse)`` runs direction ``i``. Its weights are those of
    the input and of the state, and then the two biases.
    """
    x, w, r, b, lengths = tensors
    reverses = {"forward": [False], "reverse": [True]}.get(direction, [False, True])
    swap = partial(ops.swapaxes, axis1=0, axis2=layout)
    x = swap(x)
    steps, batch, width = x.shape
    count, hidden = len(reverses), hidden_size or r.shape[-1]
    rows = gates * hidden
    b = filled((count, 2 * rows), 0, x.dtype) if b is None else b
    states = [filled((count, batch, hidden), 0, x.dtype) if t is None else swap(t) for t in states]
    shapes = [(count, rows, width), (count, rows, hidden), (count, 2 * rows)]
    if [t.shape for t in (w, r, b, *states)] != shapes + [(count, batch, hidden)] * len(states):
        raise ValueError(f"its weights or states do not fit {count} x {hidden} units")
    if lengths is not None:
        lengths = in_range("a length", lengths.reshape(batch), steps + 1, "{last} steps")
    results = [
        run(i, x, [w[i], r[i], *ops.split(b[i], 2)], [t[i] for t in states], lengths, reverse)
        for i, reverse in enumerate(reverses)
    ]
    ys, *last = zip(*results, strict=True)
    yield ops.stack(ys, 1).transpose((2, 0, 1, 3) if layout else (0, 1, 2, 3))
    for each in last:
        # A sample without steps ends with zeros, and not with its first state.
        state = ops.stack(each)
        yield swap(state if lengths is None else ops.where(lengths[:, None] > 0, state, 0))


def _functions(names: Activations, usual: tuple[str, ...], i: int, clip: float) -> list[Any]:
    """Return the activations of direction ``i``, or none if the kernel has just those."""
    own = names[i * len(usual) : (i + 1) * len(usual)] or usual
    if own == usual and not clip:
        return []
    return [partial(_activated, getattr(ops, name.lower()), clip) for name in own]


def _activated(f: Any, clip: float, x: Value, clipped: bool = True) -> Any:
    return f(ops.clip(x, -clip, clip) if clip and clipped else x)


def _stepped(step: Any, x: Value, tensors: Any, states: Any, lengths: Any, reverse: bool) -> Any:
    if len(x) > MAX_UNROLLED:
        raise UnsupportedModel(f"with these settings it takes at most {MAX_UNROLLED:,} steps")
    return unrolled(step, ops.linear(x, tensors[0], tensors[2]), states, lengths, reverse)[:-1]


def _reordered(tensors: list[Value], order: tuple[int, ...]) -> list[Value]:
    return [ops.take(t, gate_rows(order, len(t) // len(order)), 0) for t in tensors]


@operator(results=3, limit=_LIMIT)
def LSTM(
    x: Value,
    w: Weight,
    r: Weight,
    b: Weight = None,
    lengths: Value = None,
    h: Value = None,
    c: Value = None,
    peepholes: Weight = None,
    *,
    activations: Activations = (),
    clip: float = 0.0,
    direction: Direction = "forward",
    hidden_size: int = 0,
    input_forget: Flag = 0,
    layout: Flag = 0,
) -> Any:
    def run(side: int, x: Value, tensors: Any, *rest: Any) -> Any:
        functions = _functions(activations, ("Sigmoid", "Tanh", "Tanh"), side, clip)
        if not functions and peepholes is None and not input_forget:
            return lstm_layer(x, _reordered(tensors, LSTM_ORDER), *rest)
        gate, cell, last = functions or (ops.sigmoid, ops.tanh, partial(_activated, ops.tanh, 0))
        p_i, p_o, p_f = (0, 0, 0) if peepholes is None else ops.split(peepholes[side], 3)

        def step(x: Value, h: Value, c: Value) -> list[Any]:
            i, o, f, g = ops.split(x + ops.linear(h, tensors[1], tensors[3]), 4, axis=1)
            i = gate(i + p_i * c)
            c = (1 - i if input_forget else gate(f + p_f * c)) * c + i * cell(g)
            return [gate(o + p_o * c) * last(c, clipped=False), c]

        return _stepped(step, x, tensors, *rest)

    return _directions(run, 4, (x, w, r, b, lengths), [h, c], direction, hidden_size, layout)


@operator(results=2, limit=_LIMIT)
def GRU(
    x: Value,
    w: Weight,
    r: Weight,
    b: Weight = None,
    lengths: Value = None,
    h: Value = None,
    *,
    activations: Activations = (),
    clip: float = 0.0,
    direction: Direction = "forward",
    hidden_size: int = 0,
    layout: Flag = 0,
    linear_before_reset: int = 0,
) -> Any:
    def run(side: int, x: Value, tensors: Any, *rest: Any) -> Any:
        functions = _functions(activations, ("Sigmoid", "Tanh"), side, clip)
        if not functions and linear_before_reset:
            return gru_layer(x, _reordered(tensors, GRU_ORDER), *rest)
        gate, cell = functions or (ops.sigmoid, ops.tanh)
        cut = [len(tensors[1]) // 3 * 2]
        gates, new = zip(ops.split(tensors[1], cut), ops.split(tensors[3], cut), strict=True)

        def step(x: Value, h: Value) -> list[Any]:
            x_gates, x_new = ops.split(x, cut, axis=1)
            z, reset = ops.split(gate(x_gates + ops.linear(h, *gates)), 2, axis=1)
            if linear_before_reset:
                old = reset * ops.linear(h, *new)
            else:
                old = ops.linear(reset * h, *new)
            return [(1 - z) * cell(x_new + old) + z * h]

        return _stepped(step, x, tensors, *rest)

    return _directions(run, 3, (x, w, r, b, lengths), [h], direction, hidden_size, layout)


@operator(results=2, limit=f"At most {MAX_UNROLLED:,} steps")
def RNN(
    x: Value,
    w: Weight,
    r: Weight,
    b: Weight = None,
    lengths: Value = None,
    h: Value = None,
    *,
    activations: Activations = (),
    clip: float = 0.0,
    direction: Direction = "forward",
    hidden_size: int = 0,
    layout: Flag = 0,
) -> Any:
    def run(side: int, x: Value, tensors: Any, *rest: Any) -> Any:
        (f,) = _functions(activations, ("Tanh",), side, clip) or [ops.tanh]

        def step(x: Value, h: Value) -> list[Any]:
            return [f(x + ops.linear(h, tensors[1], tensors[3]))]

        return _stepped(step, x, tensors, *rest)

    return _directions(run, 1, (x, w, r, b, lengths), [h], direction, hidden_size, layout)
