"""Attention in float64, a block of queries at a time, so that memory grows with the length."""

from collections.abc import Iterator

import numpy as np

from nativenn import traits
from nativenn.backends.numpy._arrays import Array, product, quiet, sum_along, wide
from nativenn.backends.numpy.elementwise import dropout_factors
from nativenn.traits import Heads
from nativenn.traits.attention import each_sample

# A block has about this many scores, but enough queries for its products to be worth a call.
_BLOCK_SCORES = 2**18
_FEWEST_QUERIES = 16


class Attention(traits.Attention[Array]):
    @quiet
    def _attention(
        self,
        y: Array,
        stats: Array,
        q: Array,
        k: Array,
        v: Array,
        mask: Array | None,
        heads: Heads,
        seed: int,
    ) -> None:
        _attend(y, stats, q, k, v, mask, heads, seed)

    @quiet
    def _ragged_attention(
        self,
        y: Array,
        stats: Array,
        q: Array,
        k: Array,
        v: Array,
        mask: Array | None,
        key_lengths: Array,
        heads: Heads,
    ) -> None:
        for sample in each_sample(y, stats, q, k, v, mask, key_lengths, heads):
            _attend(*sample, seed=0)

    @quiet
    def _attention_backward(
        self,
        dq: Array,
        dk: Array,
        dv: Array,
        dy: Array,
        q: Array,
        k: Array,
        v: Array,
        y: Array,
        stats: Array,
        mask: Array | None,
        heads: Heads,
        seed: int,
    ) -> None:
        dy, q, k, v, y = (_for_each_head(t, heads) for t in (dy, q, k, v, y))
        key_sums, value_sums = np.zeros(k.shape), np.zeros(v.shape)
        for rows in _blocks(heads):
            scores, hidden = _scores(q, k, mask, heads, rows, stats.dtype)
            above = dy[:, :, rows]
            top, total = np.split(stats[:, :, rows], 2, 3)
            p = _weights(np.exp(np.minimum(scores - top, 0)), total)
            kept = _dropped(p, heads, rows, seed)
            dscores = kept * product(above, v.swapaxes(2, 3))
            dscores -= p * sum_along(above * y[:, :, rows], 3)
            _in_order(dq, heads)[:, :, rows] = heads.scale * _seen_product(dscores, k, hidden)
            hidden = hidden.swapaxes(2, 3)
            key_sums += _seen_product(dscores.swapaxes(2, 3), q[:, :, rows], hidden)
            value_sums += _seen_product(kept.swapaxes(2, 3), above, hidden)
        _store_by_group(_in_order(dk, heads), heads.scale * key_sums)
        _store_by_group(_in_order(dv, heads), value_sums)


def _attend(
    y: Array,
    stats: Array,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    heads: Heads,
    seed: int,
) -> None:
    q, k, v = (_for_each_head(t, heads) for t in (q, k, v))
    for rows in _blocks(heads):
        scores, hidden = _scores(q, k, mask, heads, rows, stats.dtype)
        top = scores.max(3, keepdims=True, initial=-np.inf)
        top[top == -np.inf] = 0
        powers = np.exp(scores - top)
        total = sum_along(powers, 3)
        stats[:, :, rows] = np.concatenate([top, total], 3)
        weights = _dropped(_weights(powers, total), heads, rows, seed)
        _in_order(y, heads)[:, :, rows] = _seen_product(weights, v, hidden)


def _in_order(t: Array, heads: Heads) -> Array:
    """View a tensor as ``(N, heads, length, width)``."""
    return t.swapaxes(1, 2) if heads.interleaved else t


def _for_each_head(t: Array, heads: Heads) -> Array:
    """Return a tensor in order and in float64, with a copy of a shared head for each user."""
    t = _in_order(t, heads)
    return wide(t.repeat(heads.heads // max(t.shape[1], 1), 1))


def _store_by_group(out: Array, gradients: Array) -> None:
    """Add up the gradients of the copies of each shared head."""
    batch, groups, *rest = out.shape
    out[...] = gradients.reshape(batch, groups, gradients.shape[1] // max(groups, 1), *rest).sum(2)


def _blocks(heads: Heads) -> Iterator[slice]:
    step = max(_BLOCK_SCORES // max(heads.batch * heads.heads * heads.keys, 1), _FEWEST_QUERIES)
    count = heads.queries if heads.batch * heads.heads else 0
    return (slice(i, min(i + step, count)) for i in range(0, count, step))


def _scores(
    q: Array, k: Array, mask: Array | None, heads: Heads, rows: slice, dtype: np.dtype[np.floating]
) -> tuple[Array, Array]:
    """Return the scores of some queries, and booleans that broadcast to them: which are hidden."""
    scores = heads.scale * product(q[:, :, rows], k.swapaxes(2, 3))
    hidden: Array = np.zeros((1, 1, 1, 1), bool)
    if mask is not None:
        mask = mask if mask.shape[2] == 1 else mask[:, :, rows]
        scores += mask
        hidden = mask == -np.inf
    if heads.causal:
        last = np.arange(rows.start, rows.stop)[:, None] + heads.keys - heads.queries
        hidden = hidden | (np.arange(heads.keys) > last)
    if hidden.any():
        np.copyto(scores, -np.inf, where=hidden)
    # The largest must be stored exactly: under a mask of -1e9, float32 would be off by 32.
    return wide(scores.astype(dtype, copy=False)), hidden


def _seen_product(a: Array, b: Array, hidden: Array) -> Array:
    """Return ``a @ b`` without the terms whose element of ``a`` is hidden."""
    total = product(a, b)
    if not hidden.any() or np.isfinite(total).all():  # Then those terms were zeros.
        return total
    a, wild = np.where(hidden, 0, a), ~np.isfinite(b)
    reached = wide(np.broadcast_to(~hidden, a.shape)) @ wide(wild) > 0
    return np.where(reached, product(a, b), product(a, np.where(wild, 0, b)))


def _weights(powers: Array, total: Array) -> Array:
    return np.asarray(powers / np.where(total == 0, 1, total))


def _dropped(weights: Array, heads: Heads, rows: slice, seed: int) -> Array:
    if not heads.dropout:
        return weights
    firsts = np.arange(heads.batch * heads.heads)[:, None] * (heads.queries * heads.keys)
    positions = firsts + np.arange(rows.start * heads.keys, rows.stop * heads.keys)
    return weights * dropout_factors(positions, heads.dropout, seed).reshape(weights.shape)
