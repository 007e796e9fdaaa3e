"""One direction of one recurrent layer, with PyTorch's formulas and order of gates.

Time comes first. ``x`` is ``(T, N, gates * H)``, and already holds the input's products and biases,
which one `Linear` makes for all steps. ``weight`` is ``(gates * H, H)``, and a state is ``(N, H)``.

Sample ``n`` has only its first ``lengths[n]`` steps, from 0 to ``T``, and ``reverse`` starts at the
last of those. At other steps its state stays, its inputs are ignored, and all that is written is 0.

A forward pass fills ``saved``, if that is given, for the backward pass. ``saved[0]`` has the ``h``
that each step started from, so the weight's gradient is one product with it.
"""

import math
from abc import abstractmethod

from nativenn._arguments import Shape, flag
from nativenn.traits._call import CheckedCall, Tensor, require_shape
from nativenn.traits._kernel import kernel
from nativenn.traits.backend import Backend, T, Unsupported

LSTM_SAVED, GRU_SAVED = 6, 5


def _count_forward(x: Tensor, weight: Tensor, **_: object) -> int:
    return math.prod(x.shape[:2]) * math.prod(weight.shape)


def _count_backward(dy: Tensor, weight: Tensor, **_: object) -> int:
    return _count_forward(dy, weight)


class Lstm(Backend[T]):
    """Long short-term memory. A step splits ``x[t] + h @ weight.T`` into four gates::

    i, f, g, o = sigmoid, sigmoid, tanh and sigmoid of those
    c = f * c + i * g
    h = y[t] = o * tanh(c)
    """

    @kernel(writes=("out", "saved"), multiply_adds=_count_forward)
    def lstm(
        self,
        x: T,
        weight: T,
        h: T,
        c: T,
        *,
        lengths: T | None = None,
        reverse: bool = False,
        saved: T | None = None,
        out: tuple[T, T, T] | None = None,
    ) -> tuple[T, T, T]:
        """Return ``y``, of shape ``(T, N, H)``, and the final ``h`` and ``c``.

        ``saved`` is ``(6, T, N, H)``, and gets each step's old ``h`` and ``c``, and ``i, f, g, o``.
        """
        call = CheckedCall(self, "lstm", x=x, weight=weight, h=h, c=c)
        shape = forward_shape(call.op, 4, x.shape, weight.shape, h=h.shape, c=c.shape)
        reverse = flag(call.op, "reverse", reverse)
        y, last_h, last_c = call.outputs(out, shape, h.shape, h.shape)
        saved = None if saved is None else call.output(saved, (LSTM_SAVED, *shape), "saved")
        x, weight, h, c = map(call.input, (x, weight, h, c))
        lengths = _lengths(call, lengths, shape)
        self._lstm(y, last_h, last_c, saved, x, weight, h, c, lengths, reverse)
        return y, last_h, last_c

    @kernel(optional=True, multiply_adds=_count_backward)
    def lstm_backward(
        self,
        dy: T,
        dh: T,
        dc: T,
        saved: T,
        weight: T,
        *,
        lengths: T | None = None,
        reverse: bool = False,
        out: tuple[T, T, T] | None = None,
    ) -> tuple[T, T, T]:
        """Return the gradients of ``x`` and of the first ``h`` and ``c``, given the results'."""
        call = CheckedCall(self, "lstm_backward", dy=dy, dh=dh, dc=dc, saved=saved, weight=weight)
        x_shape = backward_shape(call.op, 4, dy.shape, weight.shape, dh=dh.shape, dc=dc.shape)
        call.shaped("saved", saved, (LSTM_SAVED, *dy.shape), "to match dy")
        reverse = flag(call.op, "reverse", reverse)
        dx, first_dh, first_dc = call.outputs(out, x_shape, dh.shape, dh.shape)
        dy, dh, dc, saved, weight = map(call.input, (dy, dh, dc, saved, weight))
        lengths = _lengths(call, lengths, x_shape)
        self._lstm_backward(dx, first_dh, first_dc, dy, dh, dc, saved, weight, lengths, reverse)
        return dx, first_dh, first_dc

    @abstractmethod
    def _lstm(
        self,
        y: T,
        last_h: T,
        last_c: T,
        saved: T | None,
        x: T,
        weight: T,
        h: T,
        c: T,
        lengths: T | None,
        reverse: bool,
    ) -> None:
        """``lengths`` is int64, and in range."""

    def _lstm_backward(
        self,
        dx: T,
        first_dh: T,
        first_dc: T,
        dy: T,
        dh: T,
        dc: T,
        saved: T,
        weight: T,
        lengths: T | None,
        reverse: bool,
    ) -> None:
        raise Unsupported(f"{self.name} has no lstm_backward")


class Gru(Backend[T]):
    """Gated recurrent units. A step splits ``x[t]`` and ``p = h @ weight.T + bias`` in three::

    r, z = sigmoid(x_r + p_r), sigmoid(x_z + p_z)
    n = tanh(x_n + r * p_n)
    h = y[t] = (1 - z) * n + z * h
    """

    @kernel(writes=("out", "saved"), multiply_adds=_count_forward)
    def gru(
        self,
        x: T,
        weight: T,
        bias: T,
        h: T,
        *,
        lengths: T | None = None,
        reverse: bool = False,
        saved: T | None = None,
        out: tuple[T, T] | None = None,
    ) -> tuple[T, T]:
        """Return ``y``, of shape ``(T, N, H)``, and the final ``h``.

        ``saved`` is ``(5, T, N, H)``, and gets each step's old ``h``, and ``r, z, n, p_n``.
        """
        call = CheckedCall(self, "gru", x=x, weight=weight, bias=bias, h=h)
        shape = forward_shape(call.op, 3, x.shape, weight.shape, h=h.shape)
        reverse = flag(call.op, "reverse", reverse)
        call.shaped("bias", bias, weight.shape[:1], "to match the rows of weight")
        y, last_h = call.outputs(out, shape, h.shape)
        saved = None if saved is None else call.output(saved, (GRU_SAVED, *shape), "saved")
        x, weight, bias, h = map(call.input, (x, weight, bias, h))
        self._gru(y, last_h, saved, x, weight, bias, h, _lengths(call, lengths, shape), reverse)
        return y, last_h

    @kernel(optional=True, multiply_adds=_count_backward)
    def gru_backward(
        self,
        dy: T,
        dh: T,
        saved: T,
        weight: T,
        *,
        lengths: T | None = None,
        reverse: bool = False,
        out: tuple[T, T, T] | None = None,
    ) -> tuple[T, T, T]:
        """Return the gradients of ``x``, of each step's ``p`` and of the first ``h``."""
        call = CheckedCall(self, "gru_backward", dy=dy, dh=dh, saved=saved, weight=weight)
        x_shape = backward_shape(call.op, 3, dy.shape, weight.shape, dh=dh.shape)
        call.shaped("saved", saved, (GRU_SAVED, *dy.shape), "to match dy")
        reverse = flag(call.op, "reverse", reverse)
        dx, dp, first_dh = call.outputs(out, x_shape, x_shape, dh.shape)
        dy, dh, saved, weight = map(call.input, (dy, dh, saved, weight))
        lengths = _lengths(call, lengths, x_shape)
        self._gru_backward(dx, dp, first_dh, dy, dh, saved, weight, lengths, reverse)
        return dx, dp, first_dh

    @abstractmethod
    def _gru(
        self,
        y: T,
        last_h: T,
        saved: T | None,
        x: T,
        weight: T,
        bias: T,
        h: T,
        lengths: T | None,
        reverse: bool,
    ) -> None:
        """``lengths`` is int64, and in range."""

    def _gru_backward(
        self,
        dx: T,
        dp: T,
        first_dh: T,
        dy: T,
        dh: T,
        saved: T,
        weight: T,
        lengths: T | None,
        reverse: bool,
    ) -> None:
        raise Unsupported(f"{self.name} has no gru_backward")


def forward_shape(op: str, gates: int, x: Shape, weight: Shape, **states: Shape) -> Shape:
    """Check the shapes of a forward pass, and return that of ``y``."""
    hidden = _hidden_size(op, gates, weight, "x", x, states)
    require_shape(op, "x", x, (*x[:2], gates * hidden), "to match the rows of weight")
    return (*x[:2], hidden)


def backward_shape(op: str, gates: int, dy: Shape, weight: Shape, **states: Shape) -> Shape:
    """Check the shapes of a backward pass, and return that of ``x``."""
    hidden = _hidden_size(op, gates, weight, "dy", dy, states)
    require_shape(op, "dy", dy, (*dy[:2], hidden), "to match the columns of weight")
    return (*dy[:2], gates * hidden)


def _hidden_size(
    op: str, gates: int, weight: Shape, name: str, steps: Shape, states: dict[str, Shape]
) -> int:
    """Check the weight and the states against a tensor of all steps, and return ``H``."""
    if len(weight) != 2 or weight[0] != gates * weight[1]:
        raise ValueError(f"{op}: weight has shape {weight}, but must be ({gates} * H, H)")
    if len(steps) != 3:
        raise ValueError(f"{op}: {name} has shape {steps}, but must be (T, N, features)")
    for label, state in states.items():
        require_shape(op, label, state, (steps[1], weight[1]), f"to match {name} and weight")
    return weight[1]


def _lengths(call: CheckedCall, lengths: T | None, shape: Shape) -> T | None:
    if lengths is None:
        return None
    return call.positions("lengths", lengths, shape[1:2], shape[0] + 1, f"{shape[0]} steps")
