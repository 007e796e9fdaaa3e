"""The heads for classes, for tokens and for next tokens, on any family that has them."""

from typing import Any

from nativenn import Tensor, nn, ops
from nativenn.models._pretrained.base import Backbone, CausalBackbone, Pretrained
from nativenn.models._pretrained.bert import BertModel, DistilBertModel, RobertaModel
from nativenn.models._pretrained.config import Config
from nativenn.models._pretrained.gpt2 import GPT2Model
from nativenn.models._pretrained.llama import LlamaModel
from nativenn.nn._layers.base import built_in
from nativenn.nn._layers.cache import Cache, positions

FAMILIES: dict[str, type[Backbone]] = {
    "bert": BertModel,
    "roberta": RobertaModel,
    "xlm-roberta": RobertaModel,
    "distilbert": DistilBertModel,
    "gpt2": GPT2Model,
    "llama": LlamaModel,
    "qwen2": LlamaModel,
    "qwen3": LlamaModel,
}


def family_of(settings: Config) -> type[Backbone]:
    """Return the class of a model's backbone."""
    return FAMILIES[settings.choice("model_type", None, FAMILIES)]


def label_count(settings: Config) -> int:
    """Return the number of classes that a head tells apart."""
    names = settings.get("id2label")
    return len(names) if isinstance(names, dict) and names else settings.count("num_labels", 2)


class WithHead(Pretrained):
    """A backbone, under its family's prefix, and the layers that make ``logits`` of its vectors."""

    def add_backbone(self, settings: Config, pooled: bool = False) -> Backbone:
        """Make the backbone. BERT's has a pooler if it is ``pooled``."""
        backbone = family_of(settings)(config=self.config | {"add_pooling_layer": pooled})
        self.prefix = backbone.prefix
        self.input_names, self.max_length = backbone.input_names, backbone.max_length
        setattr(self, backbone.prefix, backbone)
        return backbone

    @property
    def backbone(self) -> Any:
        """The network below the head."""
        return getattr(self, self.prefix)


@built_in
class CausalLM(WithHead):
    """Gives logits ``(N, T, vocabulary)`` for the token that follows each."""

    def set_up(self, settings: Config) -> None:
        backbone = self.add_backbone(settings)
        if not isinstance(backbone, CausalBackbone):
            raise ValueError(f"a {self.config['model_type']} model does not predict next tokens")
        self.vocab_size = settings.count("vocab_size")
        is_tied = settings.flag("tie_word_embeddings", backbone.ties_by_default)
        self.lm_head = None if is_tied else nn.Linear(self.vocab_size, bias=False)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, *, cache: Cache | None = None
    ) -> dict[str, Tensor]:
        """With a ``cache``, the ids follow those that it holds, and only the last gets logits."""
        backbone = self.backbone
        if cache is None:
            x = backbone(input_ids, attention_mask)["last_hidden_state"]
        else:
            attend = backbone.attention(None, cache)
            x = backbone.states(input_ids, positions(input_ids, cache), attend)[:, -1:]
        if self.lm_head is None:
            return {"logits": ops.linear(x, getattr(backbone, backbone.table_name).weight)}
        return {"logits": self.lm_head(x)}


@built_in
class TokenClassifier(WithHead):
    """Gives logits ``(N, T, labels)``."""

    def set_up(self, settings: Config) -> None:
        backbone = self.add_backbone(settings)
        usual = settings.dropout("hidden_dropout", 0.1) if backbone.causal else backbone.dropout
        self.dropout = settings.dropout("classifier_dropout", usual)
        self.last = "score" if isinstance(backbone, LlamaModel) else "classifier"
        bias = settings.flag("token_classification_bias", True)
        setattr(self, self.last, nn.Linear(label_count(settings), bias=bias))

    def forward(self, *args: Tensor, **inputs: Tensor) -> dict[str, Tensor]:
        x = self.backbone(*args, **inputs)["last_hidden_state"]
        return {"logits": getattr(self, self.last)(ops.dropout(x, self.dropout))}


@built_in
class SequenceClassifier(WithHead):
    """Gives logits ``(N, labels)``, from an encoder's first token or a decoder's last."""

    classifier: Any

    def set_up(self, settings: Config) -> None:
        backbone = self.add_backbone(settings, pooled=settings.get("model_type") == "bert")
        hidden = nn.Linear(backbone.width)
        last = nn.Linear(label_count(settings), bias=not backbone.causal)
        if backbone.causal:
            self.score, self.padding_id = last, settings.padding_id()
        elif isinstance(backbone, DistilBertModel):
            self.pre_classifier, self.classifier = hidden, last
            self.dropout = settings.dropout("seq_classif_dropout", 0.2)
        else:
            self.dropout = settings.dropout("classifier_dropout", backbone.dropout)
            is_roberta = isinstance(backbone, RobertaModel)
            self.classifier = {"dense": hidden, "out_proj": last} if is_roberta else last

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **types: Tensor
    ) -> dict[str, Tensor]:
        if self.backbone.causal:
            x = self.backbone(input_ids, attention_mask)["last_hidden_state"]
            return {"logits": self.score(self._last_token(x, input_ids, attention_mask))}
        outputs = self.backbone(input_ids, attention_mask, first_only=True, **types)
        x = outputs["last_hidden_state"]
        if isinstance(self.backbone, DistilBertModel):
            pooled, last = ops.relu(self.pre_classifier(x[:, 0])), self.classifier
        elif isinstance(self.backbone, RobertaModel):
            hidden, last = self.classifier.values()
            pooled = ops.tanh(hidden(ops.dropout(x[:, 0], self.dropout)))
        else:
            pooled, last = outputs["pooler_output"], self.classifier
        return {"logits": last(ops.dropout(pooled, self.dropout))}

    def _last_token(self, x: Tensor, ids: Tensor, attention_mask: Tensor | None) -> Any:
        """Padding is known by its id, as it was in training, or else by the mask."""
        if self.padding_id is not None:
            is_real = ids != self.padding_id
        elif attention_mask is not None:
            is_real = attention_mask != 0
        else:
            return x[:, -1]
        last = ops.where(is_real, ops.arange(ids.shape[1]), 0).max(1)
        return ops.take_along_axis(x, last[:, None, None], 1)[:, 0]
