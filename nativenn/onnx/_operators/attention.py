"""Attention, and the rotary embeddings and caches that go with it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from nativenn import ops
from nativenn._arguments import INT64, axis_of, integer
from nativenn._graph.tensor import Tensor
from nativenn._lengths import larger
from nativenn.onnx._operators.context import RUN
from nativenn.onnx._operators.table import Flag, Frozen, Value, operator
from nativenn.ops._attention import SWAP, additive
from nativenn.ops._indexing import in_range

_HIDDEN = 1e30  # A key whose mask is this far below another's has no weight at all.


def plain_mask(mask: Tensor) -> Tensor | None:
    """Drop a mask of zeros. In others, put ``-inf`` for the lowest float, so that it is skipped."""
    known = RUN.get().constant(mask)
    if known is not None and not known.any():
        return None
    # A mask for each head is as large as the scores, and would cost more than it saves.
    if not mask.ndim or mask.shape[-3:-2] not in ((), (1,)):
        return mask
    plain: Tensor = ops.where(mask < mask.max(-1, keepdims=True) - _HIDDEN, -math.inf, mask)
    return plain


def split_heads(x: Value, heads: int) -> Any:
    """Return ``(N, length, heads * width)`` as ``(N, heads, length, width)``, and that as it is."""
    if x.ndim == 4:
        return x
    batch, length, size = x.shape
    heads = integer("it", "the number of heads", heads, 1)
    return x.reshape(batch, length, heads, size // heads).transpose(SWAP)


def joined_heads(x: Value) -> Any:
    """Undo `split_heads`."""
    batch, heads, length, width = x.shape
    return x.transpose(SWAP).reshape(batch, length, heads * width)


@dataclass(kw_only=True)
class Attending:
    """Queries, keys and values with their heads split, and all that decides who sees whom."""

    q: Value
    k: Value
    v: Value
    scale: float | None
    mask: Value = None
    """Floats to add to the scores."""
    softcap: float = 0.0
    lengths: Value = None
    """For each sample, how many keys count."""
    first: int | None = None
    """The place of the first query among the keys. By default the last query is at the last key."""
    back: int = -1
    """How many keys before its own a query sees, or -1 for all."""
    ahead: int = -1
    """Likewise after its own, so 0 is causal."""

    def result(self) -> Any:
        """Return ``(N, heads, length, width)``."""
        q, k, v = self.q, self.k, self.v
        if self.softcap > 0:
            return _by_group(self.weights(), v)
        is_last = self.first is None
        if self.ahead == 0 and self.lengths is None and not is_last:
            is_last = self.first == k.shape[2] - q.shape[2]
        causal = self.ahead == 0 and is_last
        mask = self._within_reach(self.back, -1 if causal else self.ahead)
        if mask is not None and mask.size:
            mask = RUN.get().once(plain_mask, mask)
        return ops.attention(
            q, k, v, mask=mask, causal=causal, scale=self.scale, key_lengths=self.lengths
        )

    def products(self) -> Any:
        """Return the scaled products of the queries and the keys."""
        scale = self.q.shape[3] ** -0.5 if self.scale is None else self.scale
        return _by_group(self.q, self.k.mT) * scale

    def capped(self) -> Any:
        """Return the products, limited smoothly."""
        cap = self.softcap
        return ops.tanh(self.products() / cap) * cap if cap > 0 else self.products()

    def scores(self) -> Any:
        """Return what the softmax takes."""
        scores, mask = self.capped(), self._within_reach(self.back, self.ahead)
        if mask is not None:
            scores = ops.where(mask == -math.inf, -math.inf, scores + mask)
        if self.lengths is not None:
            counted = ops.arange(self.k.shape[2]) < self.lengths[:, None, None, None]
            scores = ops.where(counted, scores, -math.inf)
        return scores

    def weights(self) -> Any:
        """Return the softmax of the scores, or zeros for a query that sees no key."""
        scores = self.scores()
        blind = ops.stop_gradient(scores).max(-1, keepdims=True) == -math.inf
        return ops.where(blind, 0, ops.softmax(ops.where(blind, 0, scores)))

    def _within_reach(self, back: int, ahead: int) -> Any:
        """Return the mask, with the keys hidden that lie too far from a query."""
        if back < 0 and ahead < 0:
            return self.mask
        queries, keys, first = self.q.shape[2], self.k.shape[2], self.first
        if first is None:
            first = (keys if self.lengths is None else self.lengths[:, None, None, None]) - queries
        distances = ops.arange(keys) - (ops.arange(queries)[:, None] + first)
        near = distances <= ahead if back < 0 else distances >= -back
        if back >= 0 and ahead >= 0:
            near = near & (distances <= ahead)
        mask = ops.zeros((), self.q.dtype) if self.mask is None else self.mask
        return ops.where(near, mask, -math.inf)


def _by_group(a: Value, b: Value) -> Any:
    """Return ``a @ b``, where each head of ``b`` serves a run of the heads of ``a``."""
    (batch, heads, rows, width), groups = a.shape, b.shape[1]
    product = a.reshape(batch, groups, heads // groups, rows, width) @ b[:, :, None]
    return product.reshape(batch, heads, rows, b.shape[3])


@operator(results=4)
def Attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Frozen = None,
    past_keys: Value = None,
    past_values: Value = None,
    lengths: Value = None,
    *,
    is_causal: Flag = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
) -> Iterator[Any]:
    k, v = split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    first = 0 if lengths is None else None
    if past_keys is not None:
        first = past_keys.shape[2]
        k, v = ops.concat([past_keys, k], 2), ops.concat([past_values, v], 2)
    attending = Attending(
        q=split_heads(q, q_num_heads),
        k=k,
        v=v,
        scale=scale,
        mask=None if mask is None else _full_mask(mask, k),
        softcap=softcap,
        lengths=lengths,
        first=first,
        back=left_window_size,
        ahead=0 if is_causal else right_window_size,
    )
    yield attending.result() if q.ndim == 4 else joined_heads(attending.result())
    yield from (k, v)
    stages = attending.products, attending.capped, attending.scores, attending.weights
    yield stages[qk_matmul_output_mode]()


def _full_mask(mask: Value, k: Value) -> Any:
    """Return a mask as floats. The keys that it does not reach are hidden."""
    mask = additive("it", mask, k.dtype) if mask.dtype.kind == "b" else mask.astype(k.dtype)
    if mask.shape[-1] == k.shape[2]:
        return mask
    widths = [*[(0, 0)] * (mask.ndim - 1), (0, k.shape[2] - mask.shape[-1])]
    return ops.pad(mask, widths, constant_values=-math.inf)


def rotated(x: Value, cos: Value, sin: Value, positions: Value, interleaved: int) -> Any:
    """Turn ``(N, heads, length, width)`` by two tables, at ``(N, length)`` or as they are."""
    if positions is not None:
        rows = in_range("its position", positions, cos.shape[0], "a table of {length} rows")
        cos, sin = ops.take(cos, rows, 0), ops.take(sin, rows, 0)
    # In the order of a linear layer, which is how attention reads the heads in place.
    angles = cos[:, :, None], sin[:, :, None]
    y = ops.rotary_embedding(x.transpose(SWAP), *angles, interleaved=bool(interleaved))
    return y.transpose(SWAP)


@operator()
def RotaryEmbedding(
    x: Value,
    cos: Frozen,
    sin: Frozen,
    positions: Value = None,
    *,
    interleaved: Flag = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Any:
    heads = split_heads(x, num_heads)
    pairs = (rotary_embedding_dim or heads.shape[3]) // 2
    if cos.shape[-1] != pairs:
        raise ValueError(f"its tables must have {pairs} angles for each position")
    y = rotated(heads, cos, sin, positions, interleaved)
    return y if x.ndim == 4 else joined_heads(y)


@operator()
def TensorScatter(
    cache: Value,
    update: Value,
    starts: Value = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Any:
    axis = axis_of("it", axis, cache.shape)
    batch, length, count = cache.shape[0], cache.shape[axis], update.shape[axis]
    if starts is None:
        return ops.update_slice(cache, update, 0, axis)
    if not axis or starts.shape != (batch,) or count > length:
        raise ValueError("it needs a start for each sample, and room along another axis")
    if mode == "linear":
        if batch == 1:
            return ops.update_slice(cache, update, starts, axis)
        starts = in_range("its start", starts, length - count + 1, "the room in its cache")
    steps = ops.arange(length)
    offsets = (steps - starts.astype(INT64)[:, None]) % larger(length, 1)
    sources = ops.where(offsets < count, length + offsets, steps)
    lines = math.prod(cache.shape[1:axis])
    firsts = ops.arange(batch * lines).reshape(batch, lines, 1) * (length + count)
    both = ops.concat([cache, update], axis)
    rows = both.reshape(batch * lines * (length + count), math.prod(cache.shape[axis + 1 :]))
    return ops.take(rows, firsts + sources[:, None], 0).reshape(cache.shape)
