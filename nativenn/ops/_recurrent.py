"""One direction of one recurrent layer, as `nativenn.traits.recurrent` defines it.

Time comes first, and ``x`` already holds the input's products. ``lengths`` is in range, or absent.
The last result is what the gradient needs, and is left out where there is none.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from nativenn import traits
from nativenn._dispatch.bind import bind
from nativenn._graph.node import Calls
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import operation, recorded
from nativenn.ops._arithmetic import where
from nativenn.ops._elementwise import sigmoid, tanh
from nativenn.ops._movement import split, stack, zeros_like
from nativenn.ops._products import bias_grad, linear, weight_grad
from nativenn.traits.recurrent import GRU_SAVED, LSTM_SAVED


def real_steps(lengths: Tensor, steps: int) -> Any:
    """Return booleans ``(T, N, 1)`` that are false in the padding."""
    return np.arange(steps)[:, None, None] < lengths[:, None]


def _results(x: Tensor, states: list[Tensor], saved: int) -> list[Any]:
    shape = (x.shape[0], *states[0].shape)
    return [Spec(shape, x.dtype), *states, Spec((saved, *shape), x.dtype)]


def _incoming(dy: Any, y: Any) -> list[Tensor]:
    """Return the gradients of all results but the last, with zeros for those that nothing reads."""
    return [zeros_like(t) if d is None else d for d, t in zip(dy[:-1], y, strict=False)]


def _all_steps(x: Tensor, weight: Tensor) -> int:
    return x.shape[0] * x.shape[1] * weight.size


def unrolled(
    step: Callable[..., list[Any]], x: Tensor, states: list[Any], lengths: Any, reverse: bool
) -> Any:
    """Return the results of ``step(x[t], *states) -> states`` over time."""
    inputs = split(x, len(x))
    real = None if lengths is None else real_steps(lengths, len(x))
    outputs = {}
    for t in range(len(x))[:: -1 if reverse else 1]:
        new = step(inputs[t].reshape(x.shape[1:]), *states)
        if real is not None:
            new = [where(real[t], after, before) for after, before in zip(new, states, strict=True)]
        outputs[t], states = new[0], new
    y = stack([outputs[t] for t in range(len(x))])
    return y if real is None else where(real, y, 0), *states, None


@operation(several=True, main_results=3, trait=traits.Lstm)
def lstm(x: Tensor, weight: Tensor, h: Tensor, c: Tensor, lengths: Any, reverse: bool) -> Any:
    return _results(x, [h, c], LSTM_SAVED)


@operation(several=True)
def _lstm_grad(dy: Tensor, dh: Tensor, dc: Tensor, *rest: Any, reverse: bool) -> Any:
    return Spec((*dy.shape[:2], 4 * dy.shape[2]), dy.dtype), dh, dc


@lstm.gradient
def _(dy: Any, y: Any, x: Any, weight: Any, h: Any, c: Any, lengths: Any, reverse: bool) -> Any:
    dx, dh, dc = _lstm_grad(*_incoming(dy, y), y[-1], weight, lengths, reverse=reverse)
    return dx, weight_grad(dx, y[-1][0]), dh, dc


@lstm.decomposition
def _(x: Tensor, weight: Tensor, h: Tensor, c: Tensor, lengths: Any, reverse: bool) -> Any:
    def step(x: Tensor, h: Tensor, c: Tensor) -> list[Any]:
        i, f, g, o = split(x + linear(h, weight), 4, axis=1)
        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        return [sigmoid(o) * tanh(c), c]

    return unrolled(step, x, [h, c], lengths, reverse)


@lstm.lowering
def _(backend: Any, out: Any, *inputs: Any, reverse: bool) -> Calls:
    named = dict(zip(("x", "weight", "h", "c", "lengths"), inputs, strict=True))
    named |= zip(("y", "last_h", "last_c", "saved"), (*out, None), strict=False)
    yield bind(backend, "lstm", out=out[:3], reverse=reverse, **named)


@_lstm_grad.lowering
def _(backend: Any, out: Any, *inputs: Any, reverse: bool) -> Calls:
    names = ("dx", "first_dh", "first_dc", "dy", "dh", "dc", "saved", "weight", "lengths")
    named = dict(zip(names, (*out, *inputs), strict=True))
    yield bind(backend, "lstm_backward", out=out, reverse=reverse, **named)


lstm.arithmetic(lambda out, x, weight, *rest, reverse: _all_steps(x, weight))
_lstm_grad.arithmetic(lambda out, dy, *rest, reverse: _all_steps(dy, rest[-2]))


@operation(several=True, main_results=2, trait=traits.Gru)
def gru(x: Tensor, weight: Tensor, bias: Tensor, h: Tensor, lengths: Any, reverse: bool) -> Any:
    return _results(x, [h], GRU_SAVED)


@operation(several=True)
def _gru_grad(dy: Tensor, dh: Tensor, *rest: Any, reverse: bool) -> Any:
    gates = Spec((*dy.shape[:2], 3 * dy.shape[2]), dy.dtype)
    return gates, gates, dh


@gru.gradient
def _(dy: Any, y: Any, x: Any, weight: Any, bias: Any, h: Any, lengths: Any, reverse: bool) -> Any:
    dx, dp, dh = _gru_grad(*_incoming(dy, y), y[-1], weight, lengths, reverse=reverse)
    return dx, weight_grad(dp, y[-1][0]), bias_grad(dp, axis=2), dh


@gru.decomposition
def _(x: Tensor, weight: Tensor, bias: Tensor, h: Tensor, lengths: Any, reverse: bool) -> Any:
    def step(x: Tensor, h: Tensor) -> list[Any]:
        (x_r, x_z, x_n), (p_r, p_z, p_n) = (split(t, 3, 1) for t in (x, linear(h, weight, bias)))
        z = sigmoid(x_z + p_z)
        return [(1 - z) * tanh(x_n + sigmoid(x_r + p_r) * p_n) + z * h]

    return unrolled(step, x, [h], lengths, reverse)


@gru.lowering
def _(backend: Any, out: Any, *inputs: Any, reverse: bool) -> Calls:
    named = dict(zip(("x", "weight", "bias", "h", "lengths"), inputs, strict=True))
    named |= zip(("y", "last_h", "saved"), (*out, None), strict=False)
    yield bind(backend, "gru", out=out[:2], reverse=reverse, **named)


@_gru_grad.lowering
def _(backend: Any, out: Any, *inputs: Any, reverse: bool) -> Calls:
    names = ("dx", "dp", "first_dh", "dy", "dh", "saved", "weight", "lengths")
    named = dict(zip(names, (*out, *inputs), strict=True))
    yield bind(backend, "gru_backward", out=out, reverse=reverse, **named)


gru.arithmetic(lstm.rules["arithmetic"])
_gru_grad.arithmetic(_lstm_grad.rules["arithmetic"])


# A whole layer takes ``(weight_ih, weight_hh, bias_ih, bias_hh)``, and gives y and its last states.


@recorded
def lstm_layer(x: Tensor, tensors: Any, states: Any, lengths: Any, reverse: bool) -> Any:
    weight_ih, weight_hh, bias_ih, bias_hh = tensors
    products = linear(x, weight_ih, bias_ih + bias_hh)
    return lstm(products, weight_hh, *states, lengths, reverse=reverse)[:-1]


@recorded
def gru_layer(x: Tensor, tensors: Any, states: Any, lengths: Any, reverse: bool) -> Any:
    weight_ih, weight_hh, bias_ih, bias_hh = tensors
    products = linear(x, weight_ih, bias_ih)
    return gru(products, weight_hh, bias_hh, *states, lengths, reverse=reverse)[:-1]
