"""The network of `nativenn.models.gpt`. It is built in, so that its checkpoints open anywhere."""

from dataclasses import dataclass
from functools import partial

from nativenn import ops
from nativenn._arguments import Shape, integer, probability
from nativenn._graph.tensor import Tensor
from nativenn.nn._layers.attention import MultiheadAttention, OutProjection
from nativenn.nn._layers.base import Part, built_in
from nativenn.nn._layers.builtin import checks_input, scope_of
from nativenn.nn._layers.cache import Cache, causal_attention, positions
from nativenn.nn._layers.context import InitContext
from nativenn.nn._layers.embedding import Embedding
from nativenn.nn._layers.module import Module
from nativenn.nn._layers.norm import LayerNorm
from nativenn.nn._layers.transformer import TransformerEncoderLayer
from nativenn.ops._attention import SWAP

MAX_BLOCKS = 1000


class SmallEmbedding(Embedding):
    """It starts with a deviation of 0.02, so that logits made with its weight start near 0."""

    def _declare(self, ctx: InitContext, sizes: Shape) -> None:
        shape = self.num_embeddings, self.embedding_dim
        ctx.add_param("weight", shape, partial(ctx.rng.normal, 0, 0.02))


class _SmallProjection(OutProjection):
    def _declare(self, ctx: InitContext, sizes: Shape) -> None:
        ctx.add_param("weight", sizes, partial(ctx.rng.normal, 0, 0.01))
        ctx.add_param("bias", sizes[0])


class _Attention(MultiheadAttention):
    def _parts(self) -> list[tuple[str, Part]]:
        return [("out_proj", _SmallProjection())]

    @checks_input
    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:  # type: ignore[override]
        scope_of(self).declare(self._input_sizes(x.shape[1:]))
        q, k, v = self._heads(x, x, x)
        y = causal_attention(q, k, v, cache, dropout=self.dropout)
        output: Tensor = self.out_proj(y.transpose(SWAP).reshape(x.shape))
        return output


class GptBlock(TransformerEncoderLayer):
    """Its branches start small. At the usual size they drown the embeddings, and learning lags."""

    def _parts(self) -> list[tuple[str, Part]]:
        attention = _Attention(self.num_heads, dropout=self.dropout)
        small = {"self_attn": attention, "linear2": _SmallProjection()}
        return list((dict(super()._parts()) | small).items())

    @checks_input
    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:  # type: ignore[override]
        x = x + ops.dropout(self.self_attn(self.norm1(x), cache), self.dropout)
        hidden = ops.dropout(ops.gelu(self.linear1(self.norm2(x))), self.dropout)
        output: Tensor = x + ops.dropout(self.linear2(hidden), self.dropout)
        return output


@built_in
@dataclass(kw_only=True, eq=False)
class GPT(Module):
    """Logits ``(N, T, vocab_size)`` for the token that follows each of the ids ``(N, T)``."""

    vocab_size: int
    width: int
    depth: int
    heads: int
    length: int
    dropout: float

    def __post_init__(self) -> None:
        for name in ("vocab_size", "width", "heads", "length"):
            setattr(self, name, integer("gpt", name, getattr(self, name), 1))
        self.depth = integer("gpt", "depth", self.depth, 1, MAX_BLOCKS)
        if self.width % self.heads:
            raise ValueError(f"gpt: heads is {self.heads}, but must divide the width, {self.width}")
        self.dropout = probability("gpt", "dropout", self.dropout)
        block = GptBlock(
            self.heads, 4 * self.width, dropout=self.dropout, activation="gelu", norm_first=True
        )
        self.tokens = SmallEmbedding(self.vocab_size, self.width)
        self.positions = SmallEmbedding(self.length, self.width)
        self.blocks = [block] * self.depth
        self.norm = LayerNorm()

    @property
    def max_length(self) -> int:
        """The most tokens that it can see."""
        return self.length

    def forward(self, ids: Tensor, *, cache: Cache | None = None) -> Tensor:
        """With a ``cache`` of the earlier tokens, only the last position gets logits."""
        if ids.ndim != 2 or ids.shape[1] > self.length:
            raise ValueError(
                f"gpt: a sample has shape {ids.shape[1:]}, but must be a row of at most "
                f"length={self.length} ids"
            )
        x = self.tokens(ids) + self.positions(positions(ids, cache))
        x = ops.dropout(x, self.dropout)
        for block in self.blocks:
            x = block(x, cache)
        if cache is not None:
            x = x[:, -1:]
        logits: Tensor = ops.linear(self.norm(x), self.tokens.weight)
        return logits
