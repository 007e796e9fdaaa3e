"""Multi-head attention, and the transformer layer around it. Sequences are ``(N, T, C)``."""

import math
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

from nativenn import ops, traits
from nativenn._arguments import Shape, choice, flag, integer
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import current
from nativenn.nn._layers.activation import Dropout
from nativenn.nn._layers.base import Part, SequenceLayer, add_weights, built_in
from nativenn.nn._layers.context import InitContext
from nativenn.nn._layers.linear import Linear
from nativenn.nn._layers.norm import LayerNorm
from nativenn.nn._layers.scope import Scope
from nativenn.ops._attention import SWAP, additive
from nativenn.ops._base import tensor
from nativenn.ops._random import fraction

_ACTIVATIONS = {"relu": ops.relu, "gelu": ops.gelu}


@dataclass(frozen=True)
class _InProjection(Part):
    """Makes queries, keys and values. Their weights are one tensor if all widths are equal."""

    bias: bool

    def _declare(self, ctx: InitContext, widths: Shape) -> None:
        width = widths[0]
        shapes = {f"{name}_proj_weight": (width, n) for name, n in zip("qkv", widths, strict=True)}
        if len(set(widths)) == 1:
            shapes = {"in_proj_weight": (3 * width, width)}
        for name, shape in shapes.items():
            bound = math.sqrt(6 / sum(shape))
            ctx.add_param(name, shape, partial(ctx.rng.uniform, -bound, bound))
        if self.bias:
            ctx.add_param("in_proj_bias", (3 * width,))

    def _trace(self, scope: Scope, query: Tensor, key: Tensor, value: Tensor) -> Any:
        scope.declare((query.shape[2], key.shape[2], value.shape[2]))
        packed, bias = scope.tensor("in_proj_weight"), scope.tensor("in_proj_bias")
        # Either the result or the weight is cut. Training cuts it twice, and so picks the smaller.
        if query is key is value and not (scope.training and query.size > packed.size):
            return ops.split(ops.linear(query, packed, bias), 3, axis=2)
        separate = [scope.tensor(f"{name}_proj_weight") for name in "qkv"]
        weights = separate if packed is None else ops.split(packed, 3)
        biases = [None] * 3 if bias is None else ops.split(bias, 3)
        return list(map(ops.linear, (query, key, value), weights, biases))


@dataclass(frozen=True)
class OutProjection(Part):
    """A `Linear` back to the width of a layer's input, which only the call can tell."""

    bias: bool = True
    zero_bias: bool = False

    def _declare(self, ctx: InitContext, shape: Shape) -> None:
        add_weights(ctx, shape, shape[0] if self.bias and not self.zero_bias else None)
        if self.bias and self.zero_bias:
            ctx.add_param("bias", shape[0])

    def _trace(self, scope: Scope, x: Tensor, width: int) -> Any:
        scope.declare((width, x.shape[-1]))
        return ops.linear(x, scope.tensor("weight"), scope.tensor("bias"))


@dataclass(frozen=True)
class _WithHeads(SequenceLayer):
    num_heads: int

    requires = (traits.Linear,)

    def __post_init__(self) -> None:
        self._settle("num_heads", integer, 1)
        self._settle("dropout", fraction)

    def output_shape(self, input_shape: Shape) -> Shape:
        if super().output_shape(input_shape)[1] % self.num_heads:
            raise ValueError(f"num_heads={self.num_heads} must divide the width, {input_shape[1]}")
        return input_shape


@built_in
@dataclass(frozen=True, kw_only=True)
class MultiheadAttention(_WithHeads):
    """Called as ``(query, key=None, value=None, *, mask=None, key_mask=None, causal=False)``.

    ``query`` is ``(N, L, E)``, and so is the result. ``key`` defaults to it, and ``value`` to
    ``key``; both have ``S`` steps of any width. ``mask`` is ``(L, S)``, ``(N, L, S)`` or
    ``(N, heads, L, S)``: ``True`` means attend, and floats are added to the scores. ``key_mask`` is
    ``(N, S)``, and true for real tokens. The projections into the heads start Xavier uniform,
    ``out_proj.weight`` as `Linear`'s, and the biases at zero.
    """

    dropout: float = 0.0
    bias: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._settle("bias", flag)

    def _parts(self) -> list[tuple[str, Part]]:
        return [("", _InProjection(self.bias)), ("out_proj", OutProjection(self.bias, True))]

    def _trace(
        self,
        scope: Scope,
        query: Tensor,
        key: Any = None,
        value: Any = None,
        *,
        mask: Any = None,
        key_mask: Any = None,
        causal: bool = False,
    ) -> Any:
        op, (batch, queries, width) = scope.info.label, query.shape
        key = query if key is None else scope.floats(key)
        value = key if value is None else scope.floats(value)
        if not (key.ndim == value.ndim == 3 and key.shape[:2] == value.shape[:2]) or (
            len(key) != batch or 0 in key.shape[2:] + value.shape[2:]
        ):
            raise ValueError(
                f"{op}: key has shape {key.shape} and value has {value.shape}, but for a query of "
                f"{query.shape} each must be ({batch}, S, features), with one S"
            )
        with scope.fitting(query):
            projected = scope.children[""](query, key, value)
        split = (
            t.reshape(*t.shape[:2], self.num_heads, width // self.num_heads).transpose(SWAP)
            for t in projected
        )
        scores = (batch, self.num_heads, queries, key.shape[1])
        mask = None if mask is None else _score_mask(scope, mask, scores)
        if key_mask is not None:
            real = _real_keys(op, key_mask, key)[:, None, None]
            mask = real if mask is None else ops.where(real, mask, -math.inf)
        y = ops.attention(*split, mask=mask, causal=causal, dropout=self.dropout)
        return scope.children["out_proj"](y.transpose(SWAP).reshape(query.shape), width)


def _score_mask(scope: Scope, given: Any, scores: Shape) -> Tensor:
    """Return floats that broadcast to the scores, with no axis longer than it was."""
    op = scope.info.label
    mask = scope.floats(additive(op, given, current().dtype))
    shape = (len(mask), 1, *mask.shape[1:]) if mask.ndim == 3 else mask.shape
    pairs = zip(reversed(shape), reversed(scores), strict=False)
    if len(shape) not in (2, 4) or any(n not in (1, length) for n, length in pairs):
        raise ValueError(
            f"{op}: mask has shape {mask.shape}, but must be (L, S), (N, L, S) or "
            f"(N, heads, L, S), and broadcast to {scores}"
        )
    return mask.reshape(shape)


def _real_keys(op: str, given: Any, key: Tensor) -> Tensor:
    key_mask = tensor(op, given)
    if key_mask.dtype.kind == "f":
        raise TypeError(
            f"{op}: key_mask is {key_mask.dtype}, but must be boolean or integer, and true for "
            'real tokens; declare that input as nn.Input(shape, "bool"), or write key_mask > 0'
        )
    if key_mask.shape != key.shape[:2]:
        raise ValueError(
            f"{op}: key_mask has shape {key_mask.shape}, but must be (N, S), which is "
            f"{key.shape[:2]}"
        )
    return key_mask.astype(bool)


@built_in
@dataclass(frozen=True)
class TransformerEncoderLayer(_WithHeads):
    """Self-attention and then a perceptron, each with dropout, a shortcut and a `LayerNorm`.

    It is called as ``(x, *, mask=None, key_mask=None, causal=False)``, with the masks of
    `MultiheadAttention`. A norm follows each sum, or with ``norm_first`` starts each branch.
    """

    dim_feedforward: int
    _: KW_ONLY
    dropout: float = 0.1
    activation: str = "relu"
    norm_first: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._settle("dim_feedforward", integer, 1)
        choice(type(self).__name__, "activation", self.activation, _ACTIVATIONS)
        self._settle("norm_first", flag)

    def _parts(self) -> list[tuple[str, Part]]:
        return [
            ("self_attn", MultiheadAttention(self.num_heads, dropout=self.dropout)),
            ("linear1", Linear(self.dim_feedforward)),
            ("linear2", OutProjection()),
            ("norm1", LayerNorm()),
            ("norm2", LayerNorm()),
        ]

    def _trace(
        self,
        scope: Scope,
        x: Tensor,
        *,
        mask: Any = None,
        key_mask: Any = None,
        causal: bool = False,
    ) -> Any:
        parts, drop = scope.children, Dropout(self.dropout)
        attend = partial(parts["self_attn"], mask=mask, key_mask=key_mask, causal=causal)

        def feed_forward(x: Tensor) -> Any:
            hidden = _ACTIVATIONS[self.activation](parts["linear1"](x))
            return parts["linear2"](drop(hidden), x.shape[2])

        for branch, norm in (attend, parts["norm1"]), (feed_forward, parts["norm2"]):
            x = x + drop(branch(norm(x))) if self.norm_first else norm(x + drop(branch(x)))
        return x
