"""BERT; RoBERTa, which numbers its tokens differently; and DistilBERT, which has other names."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from nativenn import Tensor, nn, ops
from nativenn.models._pretrained.base import Attend, Backbone, from_heads, real_keys, to_heads
from nativenn.models._pretrained.config import ACTIVATIONS, Config
from nativenn.nn._layers.base import built_in


def _self_attention(
    x: Tensor, wanted: Tensor, projections: Iterable[nn.Linear], heads: int, attend: Attend
) -> Tensor:
    """Let the ``wanted`` tokens of ``x`` attend to all of them."""
    query, key, value = projections
    q, k, v = (to_heads(t, heads) for t in (query(wanted), key(x), value(x)))
    return from_heads(attend(q, k, v))


def _encoded(x: Tensor, blocks: Sequence[nn.Module], attend: Attend, first_only: bool) -> Tensor:
    """Run the blocks. With ``first_only``, the last one computes only each text's first token."""
    *earlier, last = blocks
    for block in earlier:
        x = block(x, x, attend)
    states: Tensor = last(x, x[:, 0, None] if first_only else x, attend)
    return states


class BertOutput(nn.Module):
    """How both halves of a block end."""

    def __init__(self, width: int, norm: nn.LayerNorm, dropout: float) -> None:
        self.dense, self.LayerNorm, self.dropout = nn.Linear(width), norm, dropout

    def forward(self, branch: Tensor, shortcut: Tensor) -> Any:
        return self.LayerNorm(ops.dropout(self.dense(branch), self.dropout) + shortcut)


class BertBlock(nn.Module):
    def __init__(self, settings: Config, norm: nn.LayerNorm, dropout: float) -> None:
        width = settings.count("hidden_size")
        projections = dict.fromkeys(("query", "key", "value"), nn.Linear(width))
        output = BertOutput(width, norm, dropout)
        self.attention: dict[str, Any] = {"self": projections, "output": output}
        self.intermediate = {"dense": nn.Linear(settings.count("intermediate_size"))}
        self.output = output
        self.heads = settings.divisor("num_attention_heads", width)
        self.activation = settings.choice("hidden_act", "gelu", ACTIVATIONS)

    def forward(self, x: Tensor, wanted: Tensor, attend: Attend) -> Any:
        mixed = _self_attention(x, wanted, self.attention["self"].values(), self.heads, attend)
        x = self.attention["output"](mixed, wanted)
        return self.output(ACTIVATIONS[self.activation](self.intermediate["dense"](x)), x)


@built_in
class BertModel(Backbone):
    """Learned positions and types of tokens, and blocks that end each half with a layer norm."""

    prefix, causal = "bert", False
    default_padding_id = 0

    def set_up(self, settings: Config) -> None:
        settings.require(position_embedding_type="absolute", is_decoder=False)
        self.input_names = (*self.input_names, "token_type_ids")
        self.width = width = settings.count("hidden_size")
        self.max_length = settings.count("max_position_embeddings")
        self.dropout = settings.dropout("hidden_dropout_prob", 0.1)
        self.attention_dropout = settings.dropout("attention_probs_dropout_prob", 0.1)
        norm = nn.LayerNorm(eps=settings.number("layer_norm_eps", 1e-12))
        padding = settings.padding_id(self.default_padding_id)
        self.embeddings = {
            "word_embeddings": nn.Embedding(
                settings.count("vocab_size"), width, padding_idx=padding
            ),
            "position_embeddings": nn.Embedding(self.max_length, width),
            "token_type_embeddings": nn.Embedding(settings.count("type_vocab_size", 2), width),
            "LayerNorm": norm,
        }
        depth = settings.depth("num_hidden_layers")
        self.encoder = {"layer": [BertBlock(settings, norm, self.dropout)] * depth}
        self.pooler = (
            {"dense": nn.Linear(width)} if settings.flag("add_pooling_layer", True) else {}
        )

    def states(
        self,
        ids: Tensor,
        positions: Tensor,
        attend: Attend,
        types: Tensor | None = None,
        first_only: bool = False,
    ) -> Tensor:
        words, places, kinds, norm = self.embeddings.values()
        summed = words(ids) + kinds(np.array([0]) if types is None else types) + places(positions)
        x = ops.dropout(norm(summed), self.dropout)
        return _encoded(x, self.encoder["layer"], attend, first_only)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        *,
        first_only: bool = False,
    ) -> dict[str, Tensor]:
        attend = self.attention(real_keys(attention_mask))
        x = self.states(input_ids, self.positions(input_ids), attend, token_type_ids, first_only)
        outputs = {"last_hidden_state": x}
        if self.pooler:
            outputs["pooler_output"] = ops.tanh(self.pooler["dense"](x[:, 0]))
        return outputs


@built_in
class RobertaModel(BertModel):
    """Padding has its own id as its position, and the other tokens are numbered on from there."""

    prefix = "roberta"
    default_padding_id = 1

    def set_up(self, settings: Config) -> None:
        super().set_up(settings)
        self.padding_id = settings.count("pad_token_id", self.default_padding_id, low=0)
        self.embeddings["position_embeddings"] = nn.Embedding(
            self.max_length, self.width, padding_idx=self.padding_id
        )
        self.max_length -= self.padding_id + 1

    def positions(self, ids: Tensor) -> Tensor:
        self.check_length(ids)
        is_real = (ids != self.padding_id).astype(np.int64)
        return ops.cumsum(is_real, 1) * is_real + self.padding_id


class DistilBertBlock(nn.Module):
    def __init__(self, settings: Config, norm: nn.LayerNorm, dropout: float) -> None:
        width = settings.count("dim")
        self.attention = dict.fromkeys(("q_lin", "k_lin", "v_lin", "out_lin"), nn.Linear(width))
        self.sa_layer_norm = norm
        self.ffn = {"lin1": nn.Linear(settings.count("hidden_dim")), "lin2": nn.Linear(width)}
        self.output_layer_norm = norm
        self.heads, self.dropout = settings.divisor("n_heads", width), dropout
        self.activation = settings.choice("activation", "gelu", ACTIVATIONS)

    def forward(self, x: Tensor, wanted: Tensor, attend: Attend) -> Any:
        *projections, project_out = self.attention.values()
        mixed = _self_attention(x, wanted, projections, self.heads, attend)
        x = self.sa_layer_norm(project_out(mixed) + wanted)
        hidden = ACTIVATIONS[self.activation](self.ffn["lin1"](x))
        return self.output_layer_norm(ops.dropout(self.ffn["lin2"](hidden), self.dropout) + x)


@built_in
class DistilBertModel(Backbone):
    """BERT without types of tokens and without a pooler."""

    prefix, causal = "distilbert", False

    def set_up(self, settings: Config) -> None:
        self.width = width = settings.count("dim")
        self.max_length = settings.count("max_position_embeddings")
        self.dropout = settings.dropout("dropout", 0.1)
        self.attention_dropout = settings.dropout("attention_dropout", 0.1)
        norm = nn.LayerNorm(eps=1e-12)
        self.embeddings = {
            "word_embeddings": nn.Embedding(
                settings.count("vocab_size"), width, padding_idx=settings.padding_id(0)
            ),
            "position_embeddings": nn.Embedding(self.max_length, width),
            "LayerNorm": norm,
        }
        block = DistilBertBlock(settings, norm, self.dropout)
        self.transformer = {"layer": [block] * settings.depth("n_layers")}

    def states(
        self, ids: Tensor, positions: Tensor, attend: Attend, first_only: bool = False
    ) -> Tensor:
        words, places, norm = self.embeddings.values()
        x = ops.dropout(norm(words(ids) + places(positions)), self.dropout)
        return _encoded(x, self.transformer["layer"], attend, first_only)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, *, first_only: bool = False
    ) -> dict[str, Tensor]:
        attend = self.attention(real_keys(attention_mask))
        x = self.states(input_ids, self.positions(input_ids), attend, first_only)
        return {"last_hidden_state": x}
