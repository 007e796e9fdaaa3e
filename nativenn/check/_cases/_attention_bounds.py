"""How far rounding can move the results of attention."""

from types import SimpleNamespace

import numpy as np
from numpy.typing import ArrayLike

from nativenn.check._cases._operation import Outputs, vectorised
from nativenn.check._judging.rounding import EXP, Array, Rounding, finite, size
from nativenn.traits.attention import resolve_heads

# A kernel may rescale its running sums once for each block of this many keys.
_KEY_BLOCK = 128
# Exponents are cut off here, so that a bound that says nothing is still 0 once multiplied by 0.
_CEILING = 300.0


class _Scores:
    """A call's scores ``(N, H, L, S)`` and their errors, with its NaN and infinity taken for 0."""

    def __init__(self, r: Rounding, call: SimpleNamespace) -> None:
        self._r, self._call = r, call
        options = call.mask, call.causal, call.scale, call.dropout, call.interleaved
        self.heads = heads = resolve_heads("attention", call.q, call.k, call.v, *options)
        self._group = heads.heads // max(heads.key_heads, 1)
        self.q, self.k, self.v = (self.per_head(finite(t)) for t in (call.q, call.k, call.v))
        products, error = _product(r, heads.scale * self.q, self.k.swapaxes(2, 3))
        mask = np.zeros(()) if call.mask is None else call.mask
        self.hidden = np.broadcast_to(mask == -np.inf, products.shape)
        if heads.causal:
            seen = np.tri(heads.queries, heads.keys, heads.keys - heads.queries, bool)
            self.hidden = self.hidden | ~seen
        self.values = np.where(self.hidden, -np.inf, products + finite(mask))
        self.error = error + 2 * r.unit * size(mask)
        self.kept = np.ones(products.shape)
        if heads.dropout:
            self.kept = vectorised().dropout(self.kept, heads.dropout, call.seed)

    def ordered(self, t: Array) -> Array:
        """Go from the call's layout to ``(N, heads, length, width)``, or back."""
        return t.swapaxes(1, 2) if self.heads.interleaved else t

    def per_head(self, t: Array) -> Array:
        t = self.ordered(t)
        return t if t.shape[1] == self.heads.heads else t.repeat(self._group, 1)

    def per_group(self, t: Array) -> Array:
        """Join the rows of the heads that share their keys."""
        return t.reshape(len(t), self.heads.key_heads, self._group * t.shape[2], t.shape[3])

    def powers(self, top: Array) -> tuple[Array, Array]:
        """Return ``exp(score - top)`` and its error."""
        r, exponent = self._r, self.values - top
        factors = 2 + self.heads.keys // _KEY_BLOCK
        slack = self.error + 3 * r.unit * size(exponent) + factors * (EXP + 2) * r.unit
        high = np.exp(np.minimum(exponent + slack, _CEILING))
        error = np.where(self.hidden, 0.0, r.tiny - high * np.expm1(-slack))
        return np.exp(np.minimum(exponent, _CEILING)), error

    def unsettled(self, *of_queries: Array) -> Array:
        """Return ``(N, H, L, 1)``, which is true for each query whose results are left open.

        Equal formulas disagree on what an infinity gives, and on whether dropout drops a NaN. What
        is hidden from a query does not count.
        """
        call = self._call

        def wild(t: Array) -> Array:
            return np.asarray(~np.isfinite(t) if self.heads.dropout else np.isinf(t))

        def rows(t: Array) -> Array:
            return np.asarray(self.per_head(wild(t)).any(3, keepdims=True))

        pairs = (rows(call.k) | rows(call.v)).swapaxes(2, 3)
        for t in (call.q, *of_queries):
            pairs = pairs | rows(t)
        if call.mask is not None:
            pairs = pairs | wild(call.mask)
        return np.asarray((pairs & ~self.hidden).any(3, keepdims=True))


def _open_where(unsettled: ArrayLike) -> Array:
    return np.where(unsettled, np.inf, 0.0)


def _product(r: Rounding, a: Array, b: Array, error: Array | None = None) -> tuple[Array, Array]:
    """Return ``a @ b`` and its error, given that of ``a``."""
    total = a @ b
    bound = r.sum(a.shape[3], np.abs(a) @ np.abs(b), total, extra=4)
    return total, bound if error is None else bound + error @ np.abs(b)


def forward_bound(r: Rounding, call: SimpleNamespace, want: Outputs) -> Outputs:
    """Bound the result and its statistics."""
    scores = _Scores(r, call)
    top = finite(scores.values.max(3, keepdims=True, initial=-np.inf))
    top_error = (scores.values - top + scores.error).max(3, keepdims=True, initial=0)
    powers, errors = scores.powers(top)
    total = powers.sum(3, keepdims=True)
    total_error = errors.sum(3, keepdims=True) + r.sum(scores.heads.keys, total, total)
    weights = powers / np.maximum(total, 1)
    # Scores as large as a mask of -1e9 have no digits left, and give any weights from 0 to 1.
    quotient = (errors + weights * total_error) / (np.maximum(total, 1) - total_error)
    errors = np.where(total_error < 0.5, quotient, ~scores.hidden)
    _, y = _product(r, weights * scores.kept, scores.v, errors * scores.kept)
    total_error += (total + total_error) * np.expm1(np.minimum(top_error, _CEILING))
    # A running maximum may pass over NaN, which the sum then shows.
    top_error = np.where(np.isnan(want["out[1]"][..., :1]), np.inf, top_error + r.tiny)
    stats, unsettled = np.concatenate([top_error, total_error], 3), _open_where(scores.unsettled())
    return {"out[0]": scores.ordered(y + unsettled), "out[1]": stats + unsettled}


def backward_bound(r: Rounding, call: SimpleNamespace, want: Outputs) -> Outputs:
    """Bound the three gradients."""
    scores = _Scores(r, call)
    top, total = np.split(finite(call.stats), 2, 3)
    p, p_error = (np.where(total == 0, 0.0, t / total) for t in scores.powers(top))
    dy, y = (scores.per_head(finite(t)) for t in (call.dy, call.y))
    dp, dp_error = (t * scores.kept for t in _product(r, dy, scores.v.swapaxes(2, 3)))
    expected, magnitude = (t.sum(3, keepdims=True) for t in (dy * y, np.abs(dy * y)))
    gap_error = dp_error + r.sum(y.shape[3], magnitude, expected, extra=4)
    scale, gap = scores.heads.scale, dp - expected
    dscores = scale * p * gap
    error = abs(scale) * (p_error * np.abs(gap) + (p + p_error) * gap_error + r.tiny) + r.tiny
    unsettled = scores.unsettled(call.dy, call.y)
    unsettled_keys = scores.per_group(unsettled & ~scores.hidden).any(2, keepdims=True)

    def over_queries(a: Array, b: Array, error: Array) -> Array:
        a, b, error = map(scores.per_group, (a, b, error))
        _, bound = _product(r, a.swapaxes(2, 3), b, error.swapaxes(2, 3))
        return np.asarray(bound + _open_where(unsettled_keys).swapaxes(2, 3))

    dq = _product(r, dscores, scores.k, error)[1] + _open_where(unsettled)
    dk = over_queries(dscores, scores.q, error)
    dv = over_queries(p * scores.kept, dy, p_error * scores.kept)
    return {f"out[{i}]": scores.ordered(bound) for i, bound in enumerate((dq, dk, dv))}
