"""Multi-head attention. Sequences are ``(N, T, C)``."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from nativenn import ops
from nativenn._arguments import Shape, flag, integer, probability
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import current
from nativenn.nn._layers.base import Part, built_in
from nativenn.nn._layers.builtin import (
    BuiltInLayer,
    add_weights,
    checks_input,
    last_length,
    scope_of,
    sequence_width,
)
from nativenn.nn._layers.context import InitContext
from nativenn.nn._layers.module import broadcasts_to
from nativenn.nn._layers.scope import Scope
from nativenn.ops._attention import SWAP, additive
from nativenn.ops._base import tensor

_SEPARATE_WEIGHTS = ("q_proj_weight", "k_proj_weight", "v_proj_weight")


@dataclass(frozen=True)
class OutProjection(BuiltInLayer):
    """A `Linear` whose output is as wide as the input of the layer that it belongs to."""

    bias: bool = True
    zero_bias: bool = False

    _shadowed = ("bias",)

    def _input_sizes(self, sample: Shape) -> Shape:
        owner = scope_of(self).parent
        if owner is None or owner.input is None:
            raise ValueError("its width is unknown until the layer around it has been called")
        return owner.input.shape[-1], last_length(sample)

    def _declare(self, ctx: InitContext, sizes: Shape) -> None:
        add_weights(ctx, sizes, sizes[0] if self.bias and not self.zero_bias else None)
        if self.bias and self.zero_bias:
            ctx.add_param("bias", sizes[0])

    @checks_input
    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias)


@dataclass(frozen=True)
class AttentionLayer(BuiltInLayer):
    """A layer with attention heads. The layers within it follow from its settings."""

    num_heads: int

    def __post_init__(self) -> None:
        self._check_setting("num_heads", integer, 1)
        self._check_setting("dropout", probability)

    def _checked_width(self, sample: Shape) -> int:
        width = sequence_width(sample)
        if width % self.num_heads:
            raise ValueError(f"num_heads={self.num_heads} must divide the width, {width}")
        return width


@built_in
@dataclass(frozen=True, kw_only=True)
class MultiheadAttention(AttentionLayer):
    """Attention with ``num_heads`` heads, and projections into and out of them.

    It is called as ``(query, key=None, value=None, *, mask=None, key_mask=None, causal=False)``.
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
        self._check_setting("bias", flag)

    def _parts(self) -> list[tuple[str, Part]]:
        return [("out_proj", OutProjection(self.bias, zero_bias=True)), *super()._parts()]

    def _input_sizes(self, sample: Shape) -> Shape:
        width = self._checked_width(sample)
        return width, width, width

    def _declare(self, ctx: InitContext, sizes: Shape) -> None:
        """Queries, keys and values have one weight if their widths, ``sizes``, are equal."""
        width = sizes[0]
        if sizes == (width, width, width):
            shapes = {"in_proj_weight": (3 * width, width)}
        else:
            shapes = {name: (width, n) for name, n in zip(_SEPARATE_WEIGHTS, sizes, strict=True)}
        for name, shape in shapes.items():
            bound = math.sqrt(6 / sum(shape))
            ctx.add_param(name, shape, partial(ctx.rng.uniform, -bound, bound))
        if self.bias:
            ctx.add_param("in_proj_bias", (3 * width,))

    @checks_input
    def forward(
        self,
        query: Tensor,
        key: Any = None,
        value: Any = None,
        *,
        mask: Any = None,
        key_mask: Any = None,
        causal: bool = False,
    ) -> Tensor:
        scope = scope_of(self)
        width = self._checked_width(query.shape[1:])
        key = query if key is None else scope.floats(key)
        value = key if value is None else scope.floats(value)
        _check_keys(query, key, value)
        scope.declare((width, key.shape[2], value.shape[2]))
        real = None
        if key_mask is not None:
            real = real_keys(scope.info.label, key_mask, key)
            # Equal arguments stay one tensor, so that one product still projects them all.
            cleaned = {t: with_finite_padding(t, real) for t in dict.fromkeys((key, value))}
            query, key, value = cleaned.get(query, query), cleaned[key], cleaned[value]
        heads = self._heads(query, key, value)
        if mask is not None:
            scores = (query.shape[0], self.num_heads, query.shape[1], key.shape[1])
            mask = _score_mask(scope, mask, scores)
        if real is not None:
            visible = real[:, None, None]
            mask = visible if mask is None else ops.where(visible, mask, -math.inf)
        y = ops.attention(*heads, mask=mask, causal=causal, dropout=self.dropout)
        output: Tensor = self.out_proj(y.transpose(SWAP).reshape(query.shape))
        return output

    def _heads(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """Return the queries, keys and values, each as ``(N, heads, length, width)``."""
        width = query.shape[2] // self.num_heads
        return [
            t.reshape(*t.shape[:2], self.num_heads, width).transpose(SWAP)
            for t in _project(scope_of(self), query, key, value)
        ]


def _check_keys(query: Tensor, key: Tensor, value: Tensor) -> None:
    batch = query.shape[0]
    for t in (key, value):
        if t.ndim != 3 or t.shape[:2] != (batch, key.shape[1]) or t.shape[2] == 0:
            raise ValueError(
                f"key has shape {key.shape} and value has {value.shape}, but for a query of "
                f"{query.shape} each must be ({batch}, S, features), with one S"
            )


def _project(scope: Scope, query: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
    """Return the queries, keys and values of all heads."""
    packed, bias = scope.tensor("in_proj_weight"), scope.tensor("in_proj_bias")
    # Either the result or the weight is split. Training pays for that in both passes, and so
    # splits the smaller.
    if query is key is value and not (scope.training and query.size > packed.size):
        joined: Tensor = ops.linear(query, packed, bias)
        return ops.split(joined, 3, axis=2)
    if packed is None:
        weights = [scope.tensor(name) for name in _SEPARATE_WEIGHTS]
    else:
        weights = ops.split(packed, 3)
    biases = (None, None, None) if bias is None else ops.split(bias, 3)
    return list(map(ops.linear, (query, key, value), weights, biases))


def _score_mask(scope: Scope, given: Any, scores: Shape) -> Tensor:
    """Return a mask as floats that broadcast to the scores. It is not expanded."""
    mask = scope.floats(additive(scope.info.label, given, current().dtype))
    shape = (mask.shape[0], 1, *mask.shape[1:]) if mask.ndim == 3 else mask.shape
    if len(shape) not in (2, 4) or not broadcasts_to(shape, scores):
        raise ValueError(
            f"mask has shape {mask.shape}, but must be (L, S), (N, L, S) or (N, heads, L, S), and "
            f"broadcast to {scores}"
        )
    return mask.reshape(shape)


def real_keys(op: str, given: Any, key: Tensor) -> Tensor:
    """Return a checked ``key_mask`` as booleans."""
    key_mask = tensor(op, given)
    if key_mask.dtype.kind == "f":
        raise TypeError(
            f"{op}: key_mask is {key_mask.dtype}, but must be boolean or integer, and true for "
            'real tokens; declare that input as nn.Input(shape, "bool"), or write key_mask > 0'
        )
    if key_mask.shape != key.shape[:2]:
        raise ValueError(
            f"key_mask has shape {key_mask.shape}, but must be (N, S), which is {key.shape[:2]}"
        )
    return key_mask.astype(bool)


def with_finite_padding(x: Tensor, real: Tensor) -> Tensor:
    """Replace NaN and infinities in the padding, which would pass through a weight of zero."""
    return ops.where(abs(x) < math.inf, x, ops.where(real[:, :, None], x, 0))
