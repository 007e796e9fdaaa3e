"""Recurrent layers, a step at a time. PyTorch's fused ones do not give their gates out."""

from collections.abc import Callable, Sequence

import torch

from nativenn.backends.torch._tensors import Tensor, product
from nativenn.traits import Gru, Lstm

_ATEN = torch.ops.aten

Tensors = Sequence[Tensor]


class Recurrent(Lstm[Tensor], Gru[Tensor]):
    def _lstm(
        self,
        y: Tensor,
        last_h: Tensor,
        last_c: Tensor,
        saved: Tensor | None,
        x: Tensor,
        weight: Tensor,
        h: Tensor,
        c: Tensor,
        lengths: Tensor | None,
        reverse: bool,
    ) -> None:
        def step(t: int, h: Tensor, c: Tensor) -> tuple[Tensors, Tensors]:
            i, f, g, o = (x[t] + product(h, weight.T)).tensor_split(4, 1)
            i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
            cell = f * c + i * g
            hidden = o * cell.tanh()
            return (hidden, cell), (hidden, h, c, i, f, g, o)

        outputs = [y] if saved is None else [y, *saved]
        _scan(step, (last_h.copy_(h), last_c.copy_(c)), outputs, lengths, reverse)

    def _lstm_backward(
        self,
        dx: Tensor,
        first_dh: Tensor,
        first_dc: Tensor,
        dy: Tensor,
        dh: Tensor,
        dc: Tensor,
        saved: Tensor,
        weight: Tensor,
        lengths: Tensor | None,
        reverse: bool,
    ) -> None:
        def step(t: int, dh: Tensor, dc: Tensor) -> tuple[Tensors, Tensors]:
            _, c, i, f, g, o = saved[:, t]
            dh, squashed = dh + dy[t], (f * c + i * g).tanh()
            dc = dc + _ATEN.tanh_backward(dh * o, squashed)
            parts = (
                _ATEN.sigmoid_backward(dc * g, i),
                _ATEN.sigmoid_backward(dc * c, f),
                _ATEN.tanh_backward(dc * i, g),
                _ATEN.sigmoid_backward(dh * squashed, o),
            )
            gates = torch.cat(parts, 1)
            return (product(gates, weight), dc * f), [gates]

        _scan(step, (first_dh.copy_(dh), first_dc.copy_(dc)), [dx], lengths, not reverse)

    def _gru(
        self,
        y: Tensor,
        last_h: Tensor,
        saved: Tensor | None,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        h: Tensor,
        lengths: Tensor | None,
        reverse: bool,
    ) -> None:
        def step(t: int, h: Tensor) -> tuple[Tensors, Tensors]:
            given, p = x[t].tensor_split(3, 1), (product(h, weight.T) + bias).tensor_split(3, 1)
            r, z = (given[0] + p[0]).sigmoid(), (given[1] + p[1]).sigmoid()
            n = (given[2] + r * p[2]).tanh()
            hidden = (1 - z) * n + z * h
            return [hidden], (hidden, h, r, z, n, p[2])

        _scan(step, [last_h.copy_(h)], [y] if saved is None else [y, *saved], lengths, reverse)

    def _gru_backward(
        self,
        dx: Tensor,
        dp: Tensor,
        first_dh: Tensor,
        dy: Tensor,
        dh: Tensor,
        saved: Tensor,
        weight: Tensor,
        lengths: Tensor | None,
        reverse: bool,
    ) -> None:
        def step(t: int, dh: Tensor) -> tuple[Tensors, Tensors]:
            (h, r, z, n, p_n), dh = saved[:, t], dh + dy[t]
            dn = _ATEN.tanh_backward(dh * (1 - z), n)
            dr, dz = _ATEN.sigmoid_backward(dn * p_n, r), _ATEN.sigmoid_backward(dh * (h - n), z)
            products = torch.cat([dr, dz, dn * r], 1)
            return [dh * z + product(products, weight)], (torch.cat([dr, dz, dn], 1), products)

        _scan(step, [first_dh.copy_(dh)], (dx, dp), lengths, not reverse)


def _scan(
    step: Callable[..., tuple[Tensors, Tensors]],
    state: Tensors,
    outputs: Tensors,
    lengths: Tensor | None,
    falling: bool,
) -> None:
    """Update ``state`` and fill ``outputs`` from ``step(t, *state)``, which returns both.

    Past its length, a sample keeps its state and gives zeros.
    """
    times = range(len(outputs[0]) if outputs[0].numel() else 0)
    for t in reversed(times) if falling else times:
        new, results = step(t, *state)
        if lengths is not None:
            ended = (lengths <= t)[:, None]
            new = [old.where(ended, value) for old, value in zip(state, new, strict=True)]
            results = [result.masked_fill(ended, 0) for result in results]
        for out, result in zip(outputs, results, strict=False):
            out[t] = result
        for old, value in zip(state, new, strict=True):
            old.copy_(value)
