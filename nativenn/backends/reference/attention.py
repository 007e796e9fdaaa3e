"""Attention, one query at a time."""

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

Query = tuple[int, int, int]
"""A sample, a head and a position."""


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
        y, q, k, v = in_order(heads, y, q, k, v)
        for group, queries in groups(heads):
            for query in queries:
                row = scores(values(q[query]), k[group], mask, heads, query)
                top = reduce(maximum, row, -math.inf)
                top = 0.0 if top == -math.inf else top
                norm = total(exp(score - top) for score in row)
                store(stats[query], [top, norm])
                kept = dropped(weights(row, top, norm), heads, query, seed)
                store(y[query], combined(kept, v[group]))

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
            kept, dproducts = [], []
            for query in queries:
                row = scores(values(q[query]), k[group], mask, heads, query)
                ps, above = weights(row, *values(stats[query])), values(dy[query])
                dps = dropped(
                    [dot(above, value) for value in v[group].tolist()], heads, query, seed
                )
                expected = dot(above, values(y[query]))
                dscores = [p * (dp - expected) for p, dp in zip(ps, dps, strict=True)]
                kept.append(dropped(ps, heads, query, seed))
                dproducts.append([heads.scale * d for d in dscores])
                store(dq[query], combined(dproducts[-1], k[group]))
            asked, aboves = (stacked(t, queries) for t in (q, dy))
            for j in range(heads.keys):
                store(dk[group][j], combined([row[j] for row in dproducts], asked))
                store(dv[group][j], combined([row[j] for row in kept], aboves))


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


def scores(q: Vector, keys: Array, mask: Array | None, heads: Heads, query: Query) -> Vector:
    row = [heads.scale * dot(q, key) for key in keys.tolist()]
    if mask is not None:
        shifts = np.broadcast_to(mask, (heads.batch, heads.heads, heads.queries, heads.keys))
        row = [score + shift for score, shift in zip(row, values(shifts[query]), strict=True)]
    if heads.causal:
        last = query[2] + heads.keys - heads.queries
        row = [score if j <= last else -math.inf for j, score in enumerate(row)]
    # The largest must be stored exactly: under a mask of -1e9, float32 would be off by 32.
    return rounded(row, keys.dtype)


def weights(row: Vector, top: float, norm: float) -> Vector:
    """No score counts as above ``top``, which another backend may have rounded differently."""
    return [exp(minimum(score - top, 0.0)) / norm if norm else 0.0 for score in row]


def dropped(row: Vector, heads: Heads, query: Query, seed: int) -> Vector:
    if not heads.dropout:
        return row
    n, h, i = query
    first = ((n * heads.heads + h) * heads.queries + i) * heads.keys
    return [p * dropout_factor(first + j, heads.dropout, seed) for j, p in enumerate(row)]
