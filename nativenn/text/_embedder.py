"""`Embedder`: a vector for each text."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn import nn
from nativenn._arguments import describe, integer
from nativenn._files import Path
from nativenn.models._pretrained.heads import WithHead
from nativenn.text._packed import token_vectors
from nativenn.text._pooling import Pooling
from nativenn.text._source import Files, check_text, open_model

# So many texts are tokenized and sorted at a time, which bounds the memory for their ids.
_CHUNK = 4096
# A pass over more tokens than this is no quicker, and its activations leave the caches.
_MOST_TOKENS = 1024


class Embedder:
    """Turns texts into vectors, with the pooling and the longest length of the model's folder.

    ``model`` is a name on the Hugging Face Hub, a folder, or a model of `models.from_pretrained`
    or its checkpoint. ``weights`` is as for that function.
    """

    def __init__(
        self, model: Path | nn.Model, *, backend: Any = "native", weights: str | None = None
    ) -> None:
        self.model = open_model("Embedder", model, backend, weights, head="none")
        """The network, whose checkpoint opens as this embedder."""
        module = self.model.layers
        files = Files("Embedder", module)
        architecture = str((module.config.get("architectures") or [""])[0])
        self._pool = Pooling(files, is_language_model=architecture.endswith("ForCausalLM"))
        backbone = module.backbone if isinstance(module, WithHead) else module
        self.dimension: int = backbone.width * len(self._pool.modes)
        """The length of a vector."""

        own, tokenizing = files.settings("sentence_bert_config.json"), files.tokenizer_settings()
        _refuse_unsupported(own)
        longest = own.get("max_seq_length", tokenizing.get("model_max_length", module.max_length))
        self.max_length = integer("Embedder", "max_seq_length", min(longest, module.max_length), 1)
        """The number of tokens after which a text is cut."""
        self._tokenizer = files.new_tokenizer()
        side = tokenizing.get("truncation_side", "right")
        self._tokenizer.enable_truncation(self.max_length, direction=side)
        self._lowers = own.get("do_lower_case", False)

        general = files.settings("config_sentence_transformers.json")
        self._prompt = general.get("prompts", {}).get(general.get("default_prompt_name"), "")
        if self._prompt and not self._pool.includes_prompt:
            raise ValueError("Embedder: include_prompt is false, which is not supported")
        self.dimension = min(self.dimension, general.get("truncate_dim", self.dimension))

    def encode(self, texts: Iterable[str] | str, *, batch_size: int = 32) -> NDArray[Any]:
        """Return ``(texts, dimension)``, or one vector for one string.

        At most ``batch_size`` texts run together. Several threads may call this at once.
        """
        op = "encode"
        batch_size = integer(op, "batch_size", batch_size, 1)
        if isinstance(texts, str):
            vector: NDArray[Any] = self.encode([texts])[0]
            return vector
        if isinstance(texts, (Mapping, bytes)) or not isinstance(texts, Iterable):
            raise TypeError(f"{op}: texts must be a list of strings, not {describe(texts)}")
        checked = [check_text(op, f"text {i}", text) for i, text in enumerate(texts)]
        vectors = np.zeros((len(checked), self.dimension), self.model.dtype)
        for start in range(0, len(checked), _CHUNK):
            ids = self._ids(checked[start : start + _CHUNK])
            for batch in _batches([len(text) for text in ids], batch_size):
                tokens, end = token_vectors(self.model, [ids[i] for i in batch]), 0
                for i in batch:
                    begin, end = end, end + len(ids[i])
                    vectors[start + i] = self._pool(tokens[begin:end])[: self.dimension]
        return vectors

    def _ids(self, texts: list[str]) -> list[list[int]]:
        texts = [self._prompt + text for text in texts]
        if self._lowers:
            texts = [text.lower() for text in texts]
        return [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts)]


def _refuse_unsupported(settings: dict[str, Any]) -> None:
    """Refuse what ``sentence_bert_config.json`` may ask for beyond plain texts' token vectors."""
    wrong = [name for name in settings if name.endswith("args") and settings[name]]
    if settings.get("transformer_task", "feature-extraction") != "feature-extraction":
        wrong.append("transformer_task")
    if "message" in settings.get("modality_config", ()):
        wrong.append("modality_config")
    if wrong:
        raise ValueError(f"Embedder: this value of {wrong[0]!r:.60} is not supported")


def _batches(lengths: Sequence[int], most_texts: int) -> Iterator[list[int]]:
    """Group the texts that have tokens, from the longest down.

    Attention gives each text of a batch a row as long as the first, so half of that must be filled.
    """
    batch: list[int] = []
    tokens = 0
    for i in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if not lengths[i]:
            break
        tokens += lengths[i]
        is_sparse = bool(batch) and 2 * tokens < (len(batch) + 1) * lengths[batch[0]]
        if batch and (len(batch) == most_texts or tokens > _MOST_TOKENS or is_sparse):
            yield batch
            batch, tokens = [], lengths[i]
        batch.append(i)
    if batch:
        yield batch
