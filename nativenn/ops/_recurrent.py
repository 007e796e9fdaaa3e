"""One direction of one recurrent layer, as `nativenn.traits.recurrent` defines it.

Time comes first, and ``x`` already holds the input's products. ``lengths`` is in range, or absent.
The last result is what the gradient needs, and is left out where there is none.
"""

from collections.abc import Callable, Sequence

from nativenn._arguments import Shape
from nativenn._graph.node import Gradients
from nativenn._graph.tensor import Shaped, Spec, Tensor
from nativenn._graph.trace import operation, recorded
from nativenn.ops._arithmetic import where
from nativenn.ops._creation import arange
from nativenn.ops._elementwise import sigmoid, tanh
from nativenn.ops._movement import or_zeros, split, stack
from nativenn.ops._products import bias_grad, linear, weight_grad
from nativenn.traits.recurrent import GRU_SAVED, LSTM_SAVED, backward_shape, forward_shape

Tensors = Sequence[Tensor]


def real_steps(lengths: Tensor, steps: int) -> Tensor:
    """Return booleans ``(T, N, 1)`` that are false in the padding."""
    times: Tensor = arange(steps)
    return lengths[:, None] > times[:, None, None]


def _results(shape: Shape, states: Tensors, saved: int) -> list[Shaped]:
    dtype = states[0].dtype
    return [Spec(shape, dtype), *states, Spec((saved, *shape), dtype)]


def unrolled(
    step: Callable[..., Tensors], x: Tensor, states: Tensors, lengths: Tensor | None, reverse: bool
) -> Sequence[Tensor | None]:
    """Return the results of ``step(x[t], *states) -> states`` over time. Nothing is saved.

    The graph has nodes for each step, so this fixes their number.
    """
    times = range(len(x))
    inputs = split(x, len(times))
    real = None if lengths is None else real_steps(lengths, len(times))
    outputs = {}
    for t in reversed(times) if reverse else times:
        new = step(inputs[t].reshape(x.shape[1:]), *states)
        if real is not None:
            new = [where(real[t], after, before) for after, before in zip(new, states, strict=True)]
        outputs[t], states = new[0], new
    y = stack([outputs[t] for t in times])
    if real is not None:
        y = where(real, y, 0)
    return y, *states, None


@operation(several=True, hook="_lstm")
def lstm(
    x: Tensor, weight: Tensor, h: Tensor, c: Tensor, lengths: Tensor | None, reverse: bool
) -> list[Shaped]:
    shape = forward_shape("lstm", 4, x.shape, weight.shape, h=h.shape, c=c.shape)
    return _results(shape, [h, c], LSTM_SAVED)


@operation(several=True, hook="_lstm_backward")
def _lstm_grad(
    dy: Tensor,
    dh: Tensor,
    dc: Tensor,
    saved: Tensor,
    weight: Tensor,
    lengths: Tensor | None,
    reverse: bool,
) -> list[Shaped]:
    return [Spec(backward_shape("lstm", 4, dy.shape, weight.shape), dy.dtype), dh, dc]


@lstm.gradient
def _lstm_gradients(
    dy: Gradients,
    y: Tensors,
    x: Tensor,
    weight: Tensor,
    h: Tensor,
    c: Tensor,
    lengths: Tensor | None,
    reverse: bool,
) -> Gradients:
    *results, saved = y
    dx, dh, dc = _lstm_grad(*or_zeros(dy[:-1], results), saved, weight, lengths, reverse=reverse)
    return dx, weight_grad(dx, saved[0]), dh, dc


@lstm.decomposition
def _lstm_in_steps(
    x: Tensor, weight: Tensor, h: Tensor, c: Tensor, lengths: Tensor | None, reverse: bool
) -> Sequence[Tensor | None]:
    def step(x: Tensor, h: Tensor, c: Tensor) -> Tensors:
        i, f, g, o = split(x + linear(h, weight), 4, axis=1)
        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        return [sigmoid(o) * tanh(c), c]

    return unrolled(step, x, [h, c], lengths, reverse)


@operation(several=True, hook="_gru")
def gru(
    x: Tensor, weight: Tensor, bias: Tensor, h: Tensor, lengths: Tensor | None, reverse: bool
) -> list[Shaped]:
    shape = forward_shape("gru", 3, x.shape, weight.shape, h=h.shape)
    return _results(shape, [h], GRU_SAVED)


@operation(several=True, hook="_gru_backward")
def _gru_grad(
    dy: Tensor, dh: Tensor, saved: Tensor, weight: Tensor, lengths: Tensor | None, reverse: bool
) -> list[Shaped]:
    gates = Spec(backward_shape("gru", 3, dy.shape, weight.shape), dy.dtype)
    return [gates, gates, dh]


@gru.gradient
def _gru_gradients(
    dy: Gradients,
    y: Tensors,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    h: Tensor,
    lengths: Tensor | None,
    reverse: bool,
) -> Gradients:
    *results, saved = y
    dx, dp, dh = _gru_grad(*or_zeros(dy[:-1], results), saved, weight, lengths, reverse=reverse)
    return dx, weight_grad(dp, saved[0]), bias_grad(dp, axis=2), dh


@gru.decomposition
def _gru_in_steps(
    x: Tensor, weight: Tensor, bias: Tensor, h: Tensor, lengths: Tensor | None, reverse: bool
) -> Sequence[Tensor | None]:
    def step(x: Tensor, h: Tensor) -> Tensors:
        x_r, x_z, x_n = split(x, 3, axis=1)
        p_r, p_z, p_n = split(linear(h, weight, bias), 3, axis=1)
        z = sigmoid(x_z + p_z)
        return [(1 - z) * tanh(x_n + sigmoid(x_r + p_r) * p_n) + z * h]

    return unrolled(step, x, [h], lengths, reverse)


# A whole layer takes ``(weight_ih, weight_hh, bias_ih, bias_hh)``, and gives y and its last states.


@recorded
def lstm_layer(
    x: Tensor, tensors: Tensors, states: Tensors, lengths: Tensor | None, reverse: bool
) -> Tensors:
    weight_ih, weight_hh, bias_ih, bias_hh = tensors
    products = linear(x, weight_ih, bias_ih + bias_hh)
    return lstm(products, weight_hh, *states, lengths, reverse=reverse)[:-1]


@recorded
def gru_layer(
    x: Tensor, tensors: Tensors, states: Tensors, lengths: Tensor | None, reverse: bool
) -> Tensors:
    weight_ih, weight_hh, bias_ih, bias_hh = tensors
    products = linear(x, weight_ih, bias_ih)
    return gru(products, weight_hh, bias_hh, *states, lengths, reverse=reverse)[:-1]
