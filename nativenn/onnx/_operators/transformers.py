"""The operators of ONNX Runtime's own domain that its optimiser writes for transformers.

Those that only join a few of ONNX's operators are in `_unfusing.py`.
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any, Literal

import numpy as np

from nativenn import ops
from nativenn._lengths import larger
from nativenn.onnx._description import MICROSOFT
from nativenn.onnx._operators.attention import (
    Attending,
    TensorScatter,
    joined_heads,
    rotated,
    split_heads,
)
from nativenn.onnx._operators.table import (
    Flag,
    Frozen,
    Ints,
    Known,
    Omissible,
    Value,
    Weight,
    operator,
)
from nativenn.ops._indexing import embedding

_FILTER = -10000.0  # what is added to the score of a masked key, by default


@operator(domain=MICROSOFT, results=3)
def EmbedLayerNormalization(
    ids: Value,
    segments: Omissible,
    words: Weight,
    places: Weight,
    kinds: Omissible,
    scale: Weight,
    bias: Weight,
    mask: Value = None,
    positions: Value = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Iterator[Any]:
    batch, length = ids.shape
    positions = ops.arange(length) if positions is None else positions
    total = embedding("it", words, ids, None) + embedding("it", places, positions, None)
    if segments is not None:
        total = total + embedding("it", kinds, segments, None)
    yield ops.layer_norm(total, scale, bias, eps=epsilon)
    yield ops.zeros(batch, np.int32) if mask is None else (mask == 1).sum(1).astype(np.int32)
    yield total


def _padding_mask(mask: Value, bias: Value, k: Value, filter_value: float) -> Any:
    """Return what to add to the scores, given a mask of 0 and 1, or each sample's span of keys."""
    if mask is None:
        return bias
    batch, _, keys, _ = k.shape
    if mask.ndim == 1:
        if mask.size != batch and mask.size != 2 * batch:
            raise ValueError("its mask needs an end for each sample, and then may have a start")
        seen = ops.arange(keys) < mask[:batch, None]
        mask = seen if mask.size == batch else seen & (ops.arange(keys) >= mask[batch:, None])
    if mask.ndim > 3:
        raise ValueError("its mask has more than 3 axes")
    seen = (mask[:, None] if mask.ndim == 3 else mask[:, None, None]) > 0
    added = ops.where(seen, ops.zeros((), k.dtype), filter_value)
    return added if bias is None else added + bias


@operator(domain=MICROSOFT, results=2)
def Attention(
    x: Value,
    w: Weight,
    bias: Weight = None,
    mask: Value = None,
    past: Value = None,
    added: Value = None,
    *,
    mask_filter_value: float = _FILTER,
    num_heads: int,
    qkv_hidden_sizes: Ints = (),
    scale: float = 0.0,
    unidirectional: Flag = 0,
) -> Iterator[Any]:
    cuts = [*accumulate(qkv_hidden_sizes[:2])] if qkv_hidden_sizes else 3
    q, k, v = ops.split(x @ w if bias is None else x @ w + bias, cuts, -1)
    y, *present = MultiHeadAttention(
        *(q, k, v, None, mask, added),
        *(() if past is None else (past[0], past[1])),
        mask_filter_value=mask_filter_value,
        num_heads=num_heads,
        scale=scale,
        unidirectional=unidirectional,
    )
    yield y
    yield ops.stack(present)


@operator(domain=MICROSOFT, results=3)
def MultiHeadAttention(
    q: Value,
    k: Value,
    v: Value,
    bias: Weight = None,
    mask: Value = None,
    added: Value = None,
    past_keys: Value = None,
    past_values: Value = None,
    *,
    mask_filter_value: float = _FILTER,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: Flag = 0,
) -> Any:
    if bias is not None:
        size = q.shape[2]
        q = q + bias[:size]
        if k.ndim == 3:  # Keys and values that come with their heads split have had their bias.
            k, v = k + bias[size : 2 * size], v + bias[2 * size :]
    q, k, v = (split_heads(t, num_heads) for t in (q, k, v))
    first = 0
    if past_keys is not None:
        first = past_keys.shape[2]
        k, v = ops.concat([past_keys, k], 2), ops.concat([past_values, v], 2)
    mask = _padding_mask(mask, added, k, mask_filter_value)
    # As in ONNX Runtime, a single query sees every key.
    ahead = 0 if unidirectional and q.shape[2] > 1 else -1
    attending = Attending(q=q, k=k, v=v, scale=scale or None, mask=mask, first=first, ahead=ahead)
    return joined_heads(attending.result()), k, v


@operator(domain=MICROSOFT, results=3)
def GroupQueryAttention(
    q: Value,
    k: Omissible,
    v: Omissible,
    past_keys: Omissible,
    past_values: Omissible,
    lasts: Value,
    total: Known,
    cos: Frozen = None,
    sin: Frozen = None,
    positions: Value = None,
    added: Value = None,
    *,
    causal: Literal[1] = 1,
    do_rotary: Flag = 0,
    k_quant_type: Literal["NONE"] = "NONE",
    kv_num_heads: int,
    local_window_size: int = -1,
    num_heads: int,
    qk_norm_epsilon: float = 1e-6,
    qk_output: Literal[0] = 0,
    rotary_interleaved: Flag = 0,
    scale: float = 0.0,
    sliding_window_cache: Literal[0] = 0,
    smooth_softmax: Literal[-1, 0] = 0,
    softcap: float = 0.0,
    v_quant_type: Literal["NONE"] = "NONE",
) -> Any:
    """``lasts`` has the place of each sample's last key. A first prompt may be padded after it."""
    (batch, count, size), total = q.shape, total.item()
    if k is None:
        width = size // (num_heads + 2 * kv_num_heads)
        q, k, v = ops.split(q, [num_heads * width, (num_heads + kv_num_heads) * width], 2)
    q, k, v = split_heads(q, num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    lengths, is_prompt = lasts.reshape(batch).astype(np.int64) + 1, count == total
    starts = None if is_prompt else lengths - count
    if do_rotary:
        if starts is None:  # Of a first prompt's positions, only the first one counts.
            positions = ops.arange(count)[None] + (0 if positions is None else positions[0, 0])
        elif positions is None:
            positions = ops.arange(count) + starts[:, None]
        q, k = (rotated(t, cos, sin, positions, rotary_interleaved) for t in (q, k))
    keys, values = _cached(past_keys, k, starts, total), _cached(past_values, v, starts, total)
    if not is_prompt:
        k, v = keys, values
    if added is not None:
        added = ops.pad(added, [(0, 0)] * 3 + [(0, k.shape[2] - added.shape[3])])
    attending = Attending(
        q=q,
        k=k,
        v=v,
        scale=scale or None,
        mask=added,
        softcap=softcap,
        lengths=None if is_prompt else lengths,  # No real token sees the padding after it.
        back=local_window_size - 1 if local_window_size > 0 else -1,
        ahead=0,
    )
    return joined_heads(attending.result()), keys, values


def _cached(past: Value, new: Value, starts: Value, total: int) -> Any:
    """Return a cache of at least ``total`` places, with the new entries from ``starts`` on."""
    room = total if past is None else larger(total, past.shape[2])
    kept = new if starts is None else past
    cache = ops.pad(kept, [(0, 0), (0, 0), (0, room - kept.shape[2]), (0, 0)])
    return cache if starts is None else TensorScatter(cache, new, starts, axis=2)


@operator(domain=MICROSOFT)
def RotaryEmbedding(
    x: Value,
    positions: Value,
    cos: Frozen,
    sin: Frozen,
    *,
    interleaved: Flag = 0,
    is_packed_batching: Literal[0] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Any:
    """One position is the first of all samples. ONNX Runtime does not use ``scale``."""
    width = x.shape[-1] // num_heads if rotary_embedding_dim and num_heads else 2 * cos.shape[1]
    heads = split_heads(x, x.shape[-1] // width)
    pairs = (rotary_embedding_dim or heads.shape[3]) // 2
    if cos.shape[1] < pairs:
        raise ValueError(f"its tables must have {pairs} angles for each position")
    if positions.ndim < 2:
        positions = positions.reshape(1, 1) + ops.arange(heads.shape[2])
    y = rotated(heads, cos[:, :pairs], sin[:, :pairs], positions, interleaved)
    return y if x.ndim == 4 else joined_heads(y)
