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
        if not (stats.numel() and heads.keys):
            y.zero_(), stats.zero_()
            return
        y, q, k, v = (_grouped(t, heads) for t in (y, q, k, v))
        for rows, scores, factors in _blocks(q, k, mask, heads, seed):
            top = scores.amax(-1, keepdim=True)
            powers = scores.sub_(top.masked_fill_(top == -math.inf, 0)).exp_()
            total = powers.sum(-1, keepdim=True)
            stats[:, :, rows] = torch.cat([top, total], -1).flatten(1, 2)
            y[..., rows, :] = product(_weights(powers, total) * factors, v)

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
        for rows, scores, factors in _blocks(q, k, mask, heads, seed):
            at = (..., rows, slice(None))
            weights = _weights(scores.sub_(top[at]).clamp_max_(0).exp_(), total[at])
            kept = weights * factors
            dscores = product(dy[at], v.mT).mul_(kept)
            dscores -= weights * (dy[at] * y[at]).sum(-1, keepdim=True)
            dq[at] = product(dscores, k).mul_(heads.scale)
            key_sums += product(dscores.mT, q[at]).sum(2, keepdim=True)
            value_sums += product(kept.mT, dy[at]).sum(2, keepdim=True)
        dk.copy_(key_sums.mul_(heads.scale))
        dv.copy_(value_sums)


def _grouped(t: Tensor, heads: Heads) -> Tensor:
    """View a tensor as ``(N, key heads, its heads for each of those, length, width)``."""
    t = t.transpose(1, 2) if heads.interleaved else t
    return t.unflatten(1, (heads.key_heads, t.shape[1] // heads.key_heads))


def _blocks(
    q: Tensor, k: Tensor, mask: Tensor | None, heads: Heads, seed: int
) -> Iterator[tuple[slice, Tensor, Tensor | float]]:
    """Yield some queries, their scores, and what dropout multiplies their weights by."""
    batch, count, _, queries, keys, *_ = heads
    step = max(_BLOCK_SCORES // (batch * count * keys), _FEWEST_QUERIES)
    firsts = torch.arange(batch * count * queries, device=q.device).view(*q.shape[:4], 1) * keys
    columns = torch.arange(keys, device=q.device)
    for start in range(0, queries, step):
        rows = slice(start, start + step)
        scores = product(q[..., rows, :], k.mT).mul_(heads.scale)
        if mask is not None:
            scores += mask.expand(batch, count, queries, keys)[:, :, rows].unflatten(
                1, q.shape[1:3]
            )
        if heads.causal:
            last = torch.arange(keys - queries, keys, device=q.device)[rows, None]
            scores.masked_fill_(columns > last, -math.inf)
        if heads.dropout:
            positions = firsts[..., rows, :] + columns
            yield rows, scores, dropout_factors(positions, heads.dropout, seed, q.dtype)
        else:
            yield rows, scores, 1.0


def _weights(powers: Tensor, total: Tensor) -> Tensor:
    return powers.div_(total.masked_fill(total == 0, 1))
