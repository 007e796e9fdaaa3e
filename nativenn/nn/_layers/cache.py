"""What a decoder calls, so that it runs with or without a cache of keys and values."""

import math
from typing import Any

from nativenn import ops
from nativenn._arguments import integer
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import current
from nativenn.ops._attention import additive

GROUP = "cache"
"""The group of a cache's ports, which are numbered."""


class Cache:
    """The keys and values of ``start`` earlier tokens of one sequence, in a trace.

    Each of its tensors is ``(1, heads, capacity, width)``, and is both an input and an output of
    the graph, which so updates it in place. ``start`` is a value: a new token binds nothing anew.
    """

    def __init__(self, start: Tensor, capacity: int) -> None:
        self.start, self._capacity = start, capacity
        self.heads: list[tuple[int, int]] = []
        """The count and the width of the heads in each tensor that has been extended."""

    def extend(self, new: Tensor) -> Tensor:
        """Write the present tokens' keys or values to the next tensor, and return all of that."""
        trace, (_, heads, _, width) = current(), new.shape
        port = GROUP, len(self.heads)
        self.heads.append((heads, width))
        old = trace.input(port, Spec((1, heads, self._capacity, width), new.dtype), external=True)
        updated = ops.update_slice(old, new, self.start, 2)
        trace.output(port, updated, external=True)
        return updated


def positions(ids: Tensor, cache: Cache | None) -> Tensor:
    """Return the places ``(T,)`` that the tokens ``(N, T)`` have in their sequence."""
    return _places(ids.shape[1], cache)


def _places(count: int, cache: Cache | None) -> Tensor:
    places: Tensor = ops.arange(count)
    return places if cache is None else places + cache.start


def causal_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: Cache | None,
    *,
    window: int | None = None,
    mask: Any = None,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Let each token attend to itself and to those before it, which the cache may hold.

    With ``window``, it sees only so many keys, its own included. The rest is as in `ops.attention`.
    """
    count, lengths = q.shape[2], None
    if cache is not None:
        k, v = cache.extend(k), cache.extend(v)
        lengths = (cache.start + count).reshape(1)
    if window is not None:
        window = integer("causal_attention", "window", window, 1)
        near = ops.arange(k.shape[2]) > _places(count, cache)[:, None] - window
        if mask is not None:
            mask = ops.where(near, additive("causal_attention", mask, q.dtype), -math.inf)
        else:
            mask = near
    y: Tensor = ops.attention(
        q, k, v, mask=mask, causal=True, scale=scale, dropout=dropout, key_lengths=lengths
    )
    return y
