"""Attention, one query at a time. Each sum runs over the keys that its query sees."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from nativenn import traits
from nativenn.backends.reference._ieee import dot, exp, maximum, minimum, total
from nativenn.backends.reference._storage import Array, Vector, rounded, store, values
from nativenn.backends.reference.elementwise import dropout_factor
from nativenn.traits import Heads
from nativenn.traits.attention import each_sample

Query = tuple[int, int, int]
"""A sample, a head and a position."""
Seen = dict[int, float]
"""The keys that a query sees, each with what the mask adds to its score."""


class Attention(traits.Attention[Array]):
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
        attend(y, stats, q, k, v, mask, heads, seed)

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
            attend(*sample, seed=0)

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
        dq, dk, dv, dy, q, k, v, y = in_order(heads, dq, dk, dv, dy, q, k, v, y)
        for group, queries in groups(heads):
            # For each key, the queries that see it, with their factors in dk and in dv.
            viewers: list[list[tuple[Query, float, float]]] = [[] for _ in range(heads.keys)]
            for query in queries:
                seen = seen_keys(mask, heads, query)
                keys, above = k[group][list(seen)], values(dy[query])
                ps = weights(scores(values(q[query]), keys, seen, heads), *values(stats[query]))
                dkept = [dot(above, value) for value in v[group][list(seen)].tolist()]
                dps = dropped(dkept, seen, heads, query, seed)
                expected = dot(above, values(y[query]))
                dscores = [p * (dp - expected) for p, dp in zip(ps, dps, strict=True)]
                dproducts = [heads.scale * d for d in dscores]
                store(dq[query], combined(dproducts, keys))
                kept = dropped(ps, seen, heads, query, seed)
                for j, dproduct, weight in zip(seen, dproducts, kept, strict=True):
                    viewers[j].append((query, dproduct, weight))
            for j, terms in enumerate(viewers):
                seeing = [query for query, _, _ in terms]
                store(dk[group][j], combined([d for _, d, _ in terms], stacked(q, seeing)))
                store(dv[group][j], combined([p for _, _, p in terms], stacked(dy, seeing)))


def attend(
    y: Array,
    stats: Array,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    heads: Heads,
    seed: int,
) -> None:
    y, q, k, v = in_order(heads, y, q, k, v)
    for group, queries in groups(heads):
        for query in queries:
            seen = seen_keys(mask, heads, query)
            row = scores(values(q[query]), k[group][list(seen)], seen, heads)
            top = reduce(maximum, row, -math.inf)
            top = 0.0 if top == -math.inf else top
            norm = total(exp(score - top) for score in row)
            store(stats[query], [top, norm])
            kept = dropped(weights(row, top, norm), seen, heads, query, seed)
            store(y[query], combined(kept, v[group][list(seen)]))


def in_order(heads: Heads, *tensors: Array) -> list[Array]:
    """View tensors as ``(N, heads, length, width)``."""
    return [t.swapaxes(1, 2) if heads.interleaved else t for t in tensors]


def groups(heads: Heads) -> Iterator[tuple[tuple[int, int], list[Query]]]:
    """Yield each sample and head of the keys, with all the queries that use it."""
    for n, g in itertools.product(range(heads.batch), range(heads.key_heads)):
        users = [h for h in range(heads.heads) if h * heads.key_heads // heads.heads == g]
        yield (n, g), [(n, h, i) for h in users for i in range(heads.queries)]


def stacked(t: Array, queries: Sequence[Query]) -> Array:
    """Return the matrix that has a row of ``t`` for each query."""
    return np.array([t[query] for query in queries]).reshape(len(queries), t.shape[3])


def combined(factors: Vector, matrix: Array) -> Vector:
    """Return the sum of a matrix's rows, each times its factor."""
    return [dot(factors, column) for column in matrix.T.tolist()]


def seen_keys(mask: Array | None, heads: Heads, query: Query) -> Seen:
    shifts = [0.0] * heads.keys
    if mask is not None:
        shape = heads.batch, heads.heads, heads.queries, heads.keys
        shifts = values(np.broadcast_to(mask, shape)[query])
    last = query[2] + heads.keys - heads.queries if heads.causal else heads.keys
    return {j: shift for j, shift in enumerate(shifts) if j <= last and shift != -math.inf}


def scores(q: Vector, keys: Array, seen: Seen, heads: Heads) -> Vector:
    pairs = zip(keys.tolist(), seen.values(), strict=True)
    row = [heads.scale * dot(q, key) + shift for key, shift in pairs]
    # The largest must be stored exactly: under a mask of -1e9, float32 would be off by 32.
    return rounded(row, keys.dtype)


def weights(row: Vector, top: float, norm: float) -> Vector:
    """No score counts as above ``top``, which another backend may have rounded differently."""
    return [exp(minimum(score - top, 0.0)) / norm if norm else 0.0 for score in row]


def dropped(row: Vector, seen: Seen, heads: Heads, query: Query, seed: int) -> Vector:
    if not heads.dropout:
        return row
    n, h, i = query
    first = ((n * heads.heads + h) * heads.queries + i) * heads.keys
    pairs = zip(seen, row, strict=True)
    return [p * dropout_factor(first + j, heads.dropout, seed) for j, p in pairs]
