"""Scaled dot-product attention."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nativenn._dispatch.kernel_call import Cell, KernelCall
from nativenn._dispatch.owners import may_take_over
from nativenn._graph.lower import Backend, BackendTensor
from nativenn._graph.node import Calls, Gradients, Rule
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import current, operation
from nativenn._lengths import larger
from nativenn._lengths.sameness import same
from nativenn.ops._arithmetic import where
from nativenn.ops._base import Operand, filled, floats, public, stop_gradient, tensor
from nativenn.ops._creation import arange
from nativenn.ops._indexing import in_range
from nativenn.ops._movement import transposed_from
from nativenn.ops._random import dropout_seed, seeded_dropout
from nativenn.ops._second_order import differentiate_as, pullback
from nativenn.ops._softmax import softmax
from nativenn.ops._table import padded, sum_to
from nativenn.traits._call import require_shape
from nativenn.traits.attention import Heads, resolve_heads, result_shapes

SWAP = (0, 2, 1, 3)
"""The transpose between ``(N, heads, length, width)`` and the order of a linear layer."""


@operation(several=True)
def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, seed: Tensor | None, heads: Heads
) -> list[Spec]:
    """The result, and the statistics of its softmax. Without dropout there is no seed."""
    return [Spec(shape, q.dtype) for shape in result_shapes(heads)]


@operation(several=True)
def _attention_grad(
    dy: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Tensor | None, heads: Heads
) -> Gradients:
    """The other inputs are the two results, the mask and the seed."""
    return q, k, v


@operation(several=True, hook="_ragged_attention")
def _ragged_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, key_lengths: Tensor, heads: Heads
) -> list[Spec]:
    return [Spec(shape, q.dtype) for shape in result_shapes(heads)]


def _as_mask(
    mask: Tensor | None, key_lengths: Tensor, heads: Heads, dtype: np.dtype[Any]
) -> tuple[Tensor, Heads]:
    """Return the mask and the settings with which plain attention keeps to these lengths."""
    ends = key_lengths.reshape(heads.batch, 1, 1, 1)
    if heads.causal:
        ends = ends + arange(1 - heads.queries, 1)[:, None]
    shifts = filled((), 0, dtype) if mask is None else mask
    return where(arange(heads.keys) < ends, shifts, -math.inf), heads._replace(causal=False)


@_ragged_attention.gradient
def _ragged_attention_gradients(
    dresults: Sequence[Tensor],
    results: Sequence[Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    key_lengths: Tensor,
    heads: Heads,
) -> Gradients:
    joined, heads = _as_mask(mask, key_lengths, heads, q.dtype)
    *grads, dmask = _attention_gradients(dresults, results, q, k, v, joined, None, heads)
    if mask is None or dmask is None:
        return grads
    return *grads, sum_to(dmask, mask.shape)


@_attention.gradient
def _attention_gradients(
    dresults: Sequence[Tensor],
    results: Sequence[Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    heads: Heads,
) -> Gradients:
    grads = _attention_grad(dresults[0], q, k, v, *results, mask, seed, heads=heads)
    if mask is None:
        return grads
    # Only a mask that learns keeps these nodes, which hold all the scores.
    dy, y, q, k, v = (_ordered(t, heads) for t in (dresults[0], results[0], q, k, v))
    dweights = seeded_dropout(_by_group(dy, v.mT), seed, heads.dropout)
    weights = _weights(_by_group(q, k.mT), mask, heads)
    dscores = where(weights == 0, 0, weights * (dweights - (dy * y).sum(-1, keepdims=True)))
    return *grads, sum_to(dscores, mask.shape)


def _lowering_to(hook: str) -> Rule:
    def lower_attention(
        backend: Backend,
        out: Sequence[BackendTensor],
        *inputs: BackendTensor | Cell | None,
        heads: Heads,
    ) -> Calls:
        *tensors, seed = inputs
        yield KernelCall(hook, *out, *tensors, heads, 0 if seed is None else seed)

    return lower_attention


_attention.lowering(_lowering_to("_attention"))
_attention_grad.lowering(_lowering_to("_attention_backward"))


@_attention.decomposition
def _attention_in_steps(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, seed: Tensor | None, heads: Heads
) -> tuple[Tensor, None]:
    q, k, v = (_ordered(t, heads) for t in (q, k, v))
    if mask is None and not heads.causal:
        weights = seeded_dropout(_weights(_by_group(q, k.mT), None, heads), seed, heads.dropout)
        return _ordered(_by_group(weights, v), heads), None
    # A hidden key has the weight 0, and 0 times NaN is NaN. So the products that gradients pass
    # through take finite numbers alone, and the plain ones say where the others are seen.
    plain = stop_gradient(_by_group(q, k.mT))
    products = where(_is_finite(plain), _by_group(_finite_part(q), _finite_part(k).mT), plain)
    weights = seeded_dropout(_weights(products, mask, heads), seed, heads.dropout)
    seen = _by_group(stop_gradient(weights), (~_is_finite(v)).astype(v.dtype)) != 0
    y = where(seen, stop_gradient(_by_group(weights, v)), _by_group(weights, _finite_part(v)))
    return _ordered(y, heads), None


@differentiate_as(_attention_grad)
def _attention_grad_in_steps(
    dy: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Tensor | None, heads: Heads
) -> Gradients:
    *_, mask, seed = rest  # The two results are computed again, and so need no gradient.
    return pullback(_attention_in_steps, (q, k, v, mask, seed), [dy], heads=heads)[:3]


def _is_finite(t: Tensor) -> Tensor:
    return abs(t) < math.inf


def _finite_part(t: Tensor) -> Tensor:
    return where(_is_finite(t), t, 0)


def _ordered(t: Tensor, heads: Heads) -> Tensor:
    return t.transpose(SWAP) if heads.interleaved else t


def _by_group(a: Tensor, b: Tensor) -> Tensor:
    """Return ``a @ b``, where each head of ``b`` serves a run of the heads of ``a``."""
    (batch, heads, rows, width), groups = a.shape, b.shape[1]
    product = a.reshape(batch, groups, heads // larger(groups, 1) * rows, width) @ b
    return product.reshape(batch, heads, rows, b.shape[3])


def _weights(products: Tensor, mask: Tensor | None, heads: Heads) -> Tensor:
    scores = products * heads.scale
    if mask is not None:
        scores = where(mask == -math.inf, -math.inf, scores + mask)
    if heads.causal:
        last = arange(heads.keys - heads.queries, heads.keys)
        scores = where(arange(heads.keys) <= last[:, None], scores, -math.inf)
    if not heads.keys:
        return scores
    blind = stop_gradient(scores).max(-1, keepdims=True) == -math.inf
    return where(blind, 0, softmax(where(blind, 0, scores)))


def additive(op: str, mask: Operand, dtype: np.dtype[Any]) -> Operand:
    """Return a mask as floats to add to the scores. It keeps its own shape."""
    given = tensor(op, mask)
    if given.dtype.kind in "iu":
        raise TypeError(
            f"{op}: mask is {given.dtype}, but must be boolean, with True to attend, or floats to "
            "add to the scores; for zeros and ones, write mask != 0"
        )
    return where(given, filled((), 0, dtype), -math.inf) if given.dtype.kind == "b" else mask


def _swaps_freely(t: Tensor) -> bool:
    return any(same(length, 1) for length in t.shape[1:3]) or transposed_from(t)[1] == SWAP


@public
def attention(
    q: Operand,
    k: Operand,
    v: Operand,
    *,
    mask: Operand | None = None,
    causal: bool = False,
    scale: float | None = None,
    dropout: float = 0.0,
    key_lengths: Operand | None = None,
) -> Tensor:
    """Return ``softmax(scale * q @ k.mT + mask) @ v``, for ``(N, heads, length, width)``.

    ``k`` and ``v`` may have fewer heads, each of which serves a run of those of ``q``. ``mask``
    broadcasts to the scores: ``True`` means attend, and floats are added. With ``causal``, the last
    query sees every key. A query that sees none gives zeros. ``scale`` is ``1 / sqrt(width)`` by
    default, and ``dropout`` drops weights as `dropout` does. ``key_lengths`` has an integer for
    each sample, at which its keys and values end: none past that is read.
    """
    op = "attention"
    q, k, v = floats(op, q, k, v)
    if mask is not None:
        q, k, v, mask = floats(op, q, k, v, additive(op, mask, q.dtype))
        mask = mask.reshape(padded(mask.shape, 4))
    heads = resolve_heads(op, q, k, v, mask, causal, scale, dropout, False)
    seed = dropout_seed(op, heads.dropout) if heads.dropout else None
    # Transposes compose, so heads that come from a linear layer are read and written in place.
    # Keys that have lengths may be a long cache, and so the queries follow them.
    deciding = (q, k, v) if key_lengths is None else (k, v)
    heads = heads._replace(
        dropout=0.0 if seed is None else heads.dropout,
        interleaved=all(map(_swaps_freely, deciding)),
    )
    q, k, v = (_ordered(t, heads) for t in (q, k, v))
    if key_lengths is not None:
        lengths = _checked_lengths(op, key_lengths, heads)
        if seed is None and may_take_over(current().backend, "_ragged_attention", "_attention"):
            y, _ = _ragged_attention(q, k, v, mask, lengths, heads=heads)
            return _ordered(y, heads)
        mask, heads = _as_mask(mask, lengths, heads, q.dtype)
    y, _ = _attention(q, k, v, mask, seed, heads=heads)
    return _ordered(y, heads)


def _checked_lengths(op: str, key_lengths: Operand, heads: Heads) -> Tensor:
    lengths = tensor(op, key_lengths)
    if lengths.dtype.kind not in "iu":
        raise TypeError(f"{op}: key_lengths is {lengths.dtype}, but must be integers")
    require_shape(op, "key_lengths", lengths.shape, (heads.batch,), "for that batch")
    return in_range(f"{op}: key length", lengths, heads.keys + 1, "a k of {last} keys")
