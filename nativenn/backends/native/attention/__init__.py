"""Attention."""

from nativenn import traits
from nativenn.backends.native._base import Array, Native
from nativenn.backends.native.attention import _attention
from nativenn.traits import Heads


class NativeAttention(Native, traits.Attention[Array]):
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
        _attention.attend(self._engine, heads, seed, mask, None, (q, k, v, y, stats))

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
        _attention.attend(self._engine, heads, 0, mask, key_lengths, (q, k, v, y, stats))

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
        _attention.attend(
            self._engine, heads, seed, mask, None, (q, k, v, y, stats, dq, dk, dv, dy)
        )
