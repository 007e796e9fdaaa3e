"""The layers of a transformer's encoder and decoder. Sequences are ``(N, T, C)``."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

from nativenn import ops
from nativenn._arguments import choice, flag, integer
from nativenn._graph.tensor import Tensor
from nativenn.nn._layers.attention import (
    AttentionLayer,
    MultiheadAttention,
    OutProjection,
    real_keys,
    with_finite_padding,
)
from nativenn.nn._layers.base import Part, built_in
from nativenn.nn._layers.builtin import checks_input, scope_of
from nativenn.nn._layers.linear import Linear
from nativenn.nn._layers.norm import LayerNorm

_ACTIVATIONS = {"relu": ops.relu, "gelu": ops.gelu}

Branch = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class _TransformerLayer(AttentionLayer):
    """Branches in turn, each with dropout, a shortcut and a `LayerNorm`."""

    dim_feedforward: int
    _: KW_ONLY
    dropout: float = 0.1
    activation: str = "relu"
    norm_first: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_setting("dim_feedforward", integer, 1)
        choice(type(self).__name__, "activation", self.activation, _ACTIVATIONS)
        self._check_setting("norm_first", flag)

    def _parts_with(self, *attentions: str) -> list[tuple[str, Part]]:
        """List its layers, given the names of those that attend."""
        attention = MultiheadAttention(self.num_heads, dropout=self.dropout)
        return [
            *((name, attention) for name in attentions),
            ("linear1", Linear(self.dim_feedforward)),
            ("linear2", OutProjection()),
            *((f"norm{i + 1}", LayerNorm()) for i in range(len(attentions) + 1)),
        ]

    def _self_attention(self, x: Tensor, mask: Any, key_mask: Any, causal: bool) -> Tensor:
        self._checked_width(x.shape[1:])
        if key_mask is not None:  # The norms and the shortcuts see the padding too.
            x = with_finite_padding(x, real_keys(scope_of(self).info.label, key_mask, x))
        attend = partial(self.self_attn, mask=mask, key_mask=key_mask, causal=causal)
        return self._with_shortcut(x, attend, self.norm1)

    def _feed_forward(self, x: Tensor) -> Tensor:
        hidden = _ACTIVATIONS[self.activation](self.linear1(x))
        y: Tensor = self.linear2(ops.dropout(hidden, self.dropout))
        return y

    def _with_shortcut(self, x: Tensor, branch: Branch, norm: Branch) -> Tensor:
        if self.norm_first:
            return x + ops.dropout(branch(norm(x)), self.dropout)
        return norm(x + ops.dropout(branch(x), self.dropout))


@built_in
@dataclass(frozen=True)
class TransformerEncoderLayer(_TransformerLayer):
    """Self-attention and then a perceptron, each with dropout, a shortcut and a `LayerNorm`.

    It is called as ``(x, *, mask=None, key_mask=None, causal=False)``, with the masks of
    `MultiheadAttention`. A norm follows each sum, or with ``norm_first`` starts each branch.
    """

    def _parts(self) -> list[tuple[str, Part]]:
        return [*self._parts_with("self_attn"), *super()._parts()]

    @checks_input
    def forward(
        self, x: Tensor, *, mask: Any = None, key_mask: Any = None, causal: bool = False
    ) -> Tensor:
        x = self._self_attention(x, mask, key_mask, causal)
        return self._with_shortcut(x, self._feed_forward, self.norm2)


@built_in
@dataclass(frozen=True)
class TransformerDecoderLayer(_TransformerLayer):
    """As `TransformerEncoderLayer`, with attention to a ``memory`` before the perceptron.

    It is called as ``(x, memory, *, mask=None, key_mask=None, causal=False, memory_mask=None,
    memory_key_mask=None)``. The last two are the masks of the attention to ``memory``.
    """

    def _parts(self) -> list[tuple[str, Part]]:
        return [*self._parts_with("self_attn", "multihead_attn"), *super()._parts()]

    @checks_input
    def forward(
        self,
        x: Tensor,
        memory: Any,
        *,
        mask: Any = None,
        key_mask: Any = None,
        causal: bool = False,
        memory_mask: Any = None,
        memory_key_mask: Any = None,
    ) -> Tensor:
        x = self._self_attention(x, mask, key_mask, causal)
        keys = scope_of(self).floats(memory)
        attend = partial(self.multihead_attn, key=keys, mask=memory_mask, key_mask=memory_key_mask)
        x = self._with_shortcut(x, attend, self.norm2)
        return self._with_shortcut(x, self._feed_forward, self.norm3)
