"""Recurrent layers in float64, with one product for all samples at each step."""

from collections.abc import Iterator

import numpy as np

from nativenn.backends.numpy._arrays import Array, product, quiet, wide
from nativenn.backends.numpy.broadcast import sigmoid
from nativenn.traits import Gru, Lstm


class Recurrent(Lstm[Array], Gru[Array]):
    @quiet
    def _lstm(
        self,
        y: Array,
        last_h: Array,
        last_c: Array,
        saved: Array | None,
        x: Array,
        weight: Array,
        h: Array,
        c: Array,
        lengths: Array | None,
        reverse: bool,
    ) -> None:
        weight, h, c = _copies(weight, h, c)
        _clear(y, saved)
        for t, rows in _steps(x, lengths, reverse):
            i, f, g, o = np.split(x[t, rows] + product(h[rows], weight.T), 4, 1)
            i, f, g, o = sigmoid(i), sigmoid(f), np.tanh(g), sigmoid(o)
            if saved is not None:
                saved[:, t, rows] = h[rows], c[rows], i, f, g, o
            c[rows] = f * c[rows] + i * g
            h[rows] = y[t, rows] = o * np.tanh(c[rows])
        last_h[...], last_c[...] = h, c

    @quiet
    def _lstm_backward(
        self,
        dx: Array,
        first_dh: Array,
        first_dc: Array,
        dy: Array,
        dh: Array,
        dc: Array,
        saved: Array,
        weight: Array,
        lengths: Array | None,
        reverse: bool,
    ) -> None:
        weight, dh, dc = _copies(weight, dh, dc)
        _clear(dx)
        for t, rows in _steps(dy, lengths, not reverse):
            _, c, i, f, g, o = wide(saved[:, t, rows])
            squashed, above = np.tanh(f * c + i * g), dh[rows] + dy[t, rows]
            cell = dc[rows] + above * o * (1 - squashed * squashed)
            di, df, dg = cell * g * i * (1 - i), cell * c * f * (1 - f), cell * i * (1 - g * g)
            dx[t, rows] = gates = np.hstack([di, df, dg, above * squashed * o * (1 - o)])
            dh[rows], dc[rows] = product(gates, weight), cell * f
        first_dh[...], first_dc[...] = dh, dc

    @quiet
    def _gru(
        self,
        y: Array,
        last_h: Array,
        saved: Array | None,
        x: Array,
        weight: Array,
        bias: Array,
        h: Array,
        lengths: Array | None,
        reverse: bool,
    ) -> None:
        weight, h = _copies(weight, h)
        _clear(y, saved)
        for t, rows in _steps(x, lengths, reverse):
            x_r, x_z, x_n = np.split(x[t, rows], 3, 1)
            p_r, p_z, p_n = np.split(product(h[rows], weight.T) + bias, 3, 1)
            r, z = sigmoid(x_r + p_r), sigmoid(x_z + p_z)
            n = np.tanh(x_n + r * p_n)
            if saved is not None:
                saved[:, t, rows] = h[rows], r, z, n, p_n
            h[rows] = y[t, rows] = (1 - z) * n + z * h[rows]
        last_h[...] = h

    @quiet
    def _gru_backward(
        self,
        dx: Array,
        dp: Array,
        first_dh: Array,
        dy: Array,
        dh: Array,
        saved: Array,
        weight: Array,
        lengths: Array | None,
        reverse: bool,
    ) -> None:
        weight, dh = _copies(weight, dh)
        _clear(dx, dp)
        for t, rows in _steps(dy, lengths, not reverse):
            h, r, z, n, p_n = wide(saved[:, t, rows])
            above = dh[rows] + dy[t, rows]
            dn = above * (1 - z) * (1 - n * n)
            dr, dz = dn * p_n * r * (1 - r), above * (h - n) * z * (1 - z)
            dx[t, rows] = np.hstack([dr, dz, dn])
            dp[t, rows] = products = np.hstack([dr, dz, dn * r])
            dh[rows] = above * z + product(products, weight)
        first_dh[...] = dh


def _copies(*tensors: Array) -> list[Array]:
    return [t.astype(np.float64) for t in tensors]


def _clear(*outputs: Array | None) -> None:
    for out in outputs:
        if out is not None:
            out.fill(0)


def _steps(x: Array, lengths: Array | None, falling: bool) -> Iterator[tuple[int, slice | Array]]:
    """Yield each time, with the samples that have a step then."""
    count = len(x) if x.size else 0
    for t in reversed(range(count)) if falling else range(count):
        yield t, slice(None) if lengths is None else np.flatnonzero(lengths > t)
