"""Recurrent layers, one sample, step and hidden unit at a time."""

import math
from collections.abc import Sequence

from nativenn.backends.reference._ieee import dot
from nativenn.backends.reference._storage import Array, store, values
from nativenn.backends.reference.broadcast import sigmoid
from nativenn.traits import Gru, Lstm


class Recurrent(Lstm[Array], Gru[Array]):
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
        clear(y, saved)
        rows = weight.tolist()
        for s in range(len(h)):
            hs, cs = values(h[s]), values(c[s])
            for t in steps(len(x), lengths, s, reverse):
                sums = [v + dot(hs, row) for v, row in zip(values(x[t, s]), rows, strict=True)]
                for u in range(len(hs)):
                    i, f, g, o = sums[u :: len(hs)]
                    i, f, g, o = sigmoid(i), sigmoid(f), math.tanh(g), sigmoid(o)
                    if saved is not None:
                        store(saved[:, t, s, u], [hs[u], cs[u], i, f, g, o])
                    cs[u] = f * cs[u] + i * g
                    hs[u] = o * math.tanh(cs[u])
                store(y[t, s], hs)
            store(last_h[s], hs)
            store(last_c[s], cs)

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
        clear(dx)
        columns = weight.T.tolist()
        for s in range(len(dh)):
            dhs, dcs = values(dh[s]), values(dc[s])
            for t in steps(len(dy), lengths, s, not reverse):
                dsums = [0.0] * len(weight)
                for u in range(len(dhs)):
                    _, c, i, f, g, o = values(saved[:, t, s, u])
                    squashed, above = math.tanh(f * c + i * g), dhs[u] + dy.item(t, s, u)
                    cell = dcs[u] + above * o * (1 - squashed * squashed)
                    dsums[u :: len(dhs)] = (
                        cell * g * i * (1 - i),
                        cell * c * f * (1 - f),
                        cell * i * (1 - g * g),
                        above * squashed * o * (1 - o),
                    )
                    dcs[u] = cell * f
                store(dx[t, s], dsums)
                dhs = [dot(dsums, column) for column in columns]
            store(first_dh[s], dhs)
            store(first_dc[s], dcs)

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
        clear(y, saved)
        rows = list(zip(weight.tolist(), values(bias), strict=True))
        for s in range(len(h)):
            hs = values(h[s])
            for t in steps(len(x), lengths, s, reverse):
                xs, ps = values(x[t, s]), [dot(hs, row) + shift for row, shift in rows]
                for u in range(len(hs)):
                    (x_r, x_z, x_n), (p_r, p_z, p_n) = xs[u :: len(hs)], ps[u :: len(hs)]
                    r, z = sigmoid(x_r + p_r), sigmoid(x_z + p_z)
                    n = math.tanh(x_n + r * p_n)
                    if saved is not None:
                        store(saved[:, t, s, u], [hs[u], r, z, n, p_n])
                    hs[u] = (1 - z) * n + z * hs[u]
                store(y[t, s], hs)
            store(last_h[s], hs)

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
        clear(dx, dp)
        columns = weight.T.tolist()
        for s in range(len(dh)):
            dhs = values(dh[s])
            for t in steps(len(dy), lengths, s, not reverse):
                dxs, dps = [0.0] * len(weight), [0.0] * len(weight)
                for u in range(len(dhs)):
                    h, r, z, n, p_n = values(saved[:, t, s, u])
                    above = dhs[u] + dy.item(t, s, u)
                    dn = above * (1 - z) * (1 - n * n)
                    dr, dz = dn * p_n * r * (1 - r), above * (h - n) * z * (1 - z)
                    dxs[u :: len(dhs)], dps[u :: len(dhs)] = (dr, dz, dn), (dr, dz, dn * r)
                    dhs[u] = above * z
                store(dx[t, s], dxs)
                store(dp[t, s], dps)
                dhs = [d + dot(dps, column) for d, column in zip(dhs, columns, strict=True)]
            store(first_dh[s], dhs)


def clear(*outputs: Array | None) -> None:
    for out in outputs:
        if out is not None:
            store(out, [0.0] * out.size)


def steps(count: int, lengths: Array | None, sample: int, falling: bool) -> Sequence[int]:
    """Return the times of a sample's steps."""
    times = range(count if lengths is None else lengths.item(sample))
    return times[::-1] if falling else times
