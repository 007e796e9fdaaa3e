"""Attention, a block of queries at a time, so that memory grows with the length.

PyTorch's fused kernel keeps its statistics to itself, and has a dropout mask of its own.
"""

import math
from collections.abc import Iterator

import torch

from nativenn import traits
from nativenn.backends.torch._tensors import Tensor, product
from nativenn.backends.torch.elementwise import dropout_factors
from nativenn.traits import Heads
from nativenn.traits.attention import each_sample

_BLOCK_SCORES = 2**20
_FEWEST_QUERIES = 16


class Attention(traits.Attention[Tensor]):
    def _attention(
        self,
        y: Tensor,
        stats: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        heads: Heads,
        seed: int,
    ) -> None:
        _attend(y, stats, q, k, v, mask, heads, seed)

    def _ragged_attention(
        self,
        y: Tensor,
        stats: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        key_lengths: Tensor,
        heads: Heads,
    ) -> None:
        for sample in each_sample(y, stats, q, k, v, mask, key_lengths, heads):
            _attend(*sample, seed=0)

    def _attention_backward(
        self,
        dq: Tensor,
        dk: Tensor,
        dv: Tensor,
        dy: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        y: Tensor,
        stats: Tensor,
        mask: Tensor | None,
        heads: Heads,
        seed: int,
    ) -> None:
        if not (stats.numel() and heads.keys):
            dq.zero_(), dk.zero_(), dv.zero_()
            return
        dq, dk, dv, dy, q, k, v, y = (_grouped(t, heads) for t in (dq, dk, dv, dy, q, k, v, y))
        top, total = stats.unflatten(1, q.shape[1:3]).split(1, -1)
        key_sums, value_sums = (torch.zeros_like(t, dtype=torch.float64) for t in (k, v))
        for rows, scores, hidden, factors in _blocks(q, k, mask, heads, seed):
            at = (..., rows, slice(None))
            weights = _weights(scores.sub_(top[at]).clamp_max_(0).exp_(), total[at])
            kept = weights * factors
            dscores = product(dy[at], v.mT).mul_(kept)
            dscores -= weights * (dy[at] * y[at]).sum(-1, keepdim=True)
            dq[at] = _seen_product(dscores, k, hidden).mul_(heads.scale)
            hidden = None if hidden is None else hidden.mT
            key_sums += _seen_product(dscores.mT, q[at], hidden).sum(2, keepdim=True)
            value_sums += _seen_product(kept.mT, dy[at], hidden).sum(2, keepdim=True)
        dk.copy_(key_sums.mul_(heads.scale))
        dv.copy_(value_sums)


def _attend(
    y: Tensor,
    stats: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    heads: Heads,
    seed: int,
) -> None:
    if not (stats.numel() and heads.keys):
        y.zero_(), stats.zero_()
        return
    y, q, k, v = (_grouped(t, heads) for t in (y, q, k, v))
    for rows, scores, hidden, factors in _blocks(q, k, mask, heads, seed):
        top = scores.amax(-1, keepdim=True)
        powers = scores.sub_(top.masked_fill_(top == -math.inf, 0)).exp_()
        total = powers.sum(-1, keepdim=True)
        stats[:, :, rows] = torch.cat([top, total], -1).flatten(1, 2)
        y[..., rows, :] = _seen_product(_weights(powers, total) * factors, v, hidden)


def _grouped(t: Tensor, heads: Heads) -> Tensor:
    """View a tensor as ``(N, key heads, its heads for each of those, length, width)``."""
    t = t.transpose(1, 2) if heads.interleaved else t
    return t.unflatten(1, (heads.key_heads, t.shape[1] // heads.key_heads))


def _blocks(
    q: Tensor, k: Tensor, mask: Tensor | None, heads: Heads, seed: int
) -> Iterator[tuple[slice, Tensor, Tensor | None, Tensor | float]]:
    """Yield some queries, their scores, which of those are hidden, and dropout's factors."""
    batch, count, _, queries, keys, *_ = heads
    step = max(_BLOCK_SCORES // (batch * count * keys), _FEWEST_QUERIES)
    firsts = torch.arange(batch * count * queries, device=q.device).view(*q.shape[:4], 1) * keys
    columns = torch.arange(keys, device=q.device)
    for start in range(0, queries, step):
        rows = slice(start, start + step)
        scores = product(q[..., rows, :], k.mT).mul_(heads.scale)
        hidden = None
        if mask is not None:
            shifts = mask if mask.shape[2] == 1 else mask[:, :, rows]
            shifts = shifts.unflatten(1, q.shape[1:3] if mask.shape[1] > 1 else (1, 1))
            scores += shifts
            hidden = shifts == -math.inf
        if heads.causal:
            later = columns > torch.arange(keys - queries, keys, device=q.device)[rows, None]
            hidden = later if hidden is None else hidden | later
        if hidden is not None:
            scores.masked_fill_(hidden, -math.inf)
        factors: Tensor | float = 1.0
        if heads.dropout:
            factors = dropout_factors(firsts[..., rows, :] + columns, heads.dropout, seed, q.dtype)
        yield rows, scores, hidden, factors


def _seen_product(a: Tensor, b: Tensor, hidden: Tensor | None) -> Tensor:
    """Return ``a @ b`` without the terms whose element of ``a`` is hidden."""
    total = product(a, b)
    if hidden is None or total.sum().isfinite():  # Then those terms were zeros.
        return total
    a, wild = a.masked_fill(hidden, 0), ~b.isfinite()
    reached = product((~hidden).expand_as(a).to(a.dtype), wild.to(a.dtype)) > 0
    return torch.where(reached, product(a, b), product(a, b.masked_fill(wild, 0)))


def _weights(powers: Tensor, total: Tensor) -> Tensor:
    return powers.div_(total.masked_fill(total == 0, 1))
