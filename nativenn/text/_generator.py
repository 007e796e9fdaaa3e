"""`Generator`: a language model that continues text or answers messages."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from nativenn import models, nn
from nativenn._arguments import describe, integer
from nativenn._files import Path
from nativenn.models._pretrained.heads import CausalLM
from nativenn.text._chat import ChatTemplate, template_source
from nativenn.text._pieces import Pieces
from nativenn.text._source import Files, check_text, open_model

if TYPE_CHECKING:
    from tokenizers import Tokenizer

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | np.ndarray[Any, Any]
Stop = str | int | Iterable[str | int]

_OP = "generate"
# Other ways to choose tokens that a folder may ask for, each with the value that turns it off.
_UNSUPPORTED = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "min_p": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "suppress_tokens": [],
    "typical_p": 1,
}


class Generator:
    """Writes text with a language model, and reuses what a prompt shares with the last one.

    ``model`` is a name on the Hugging Face Hub, a folder, or a model of `models.from_pretrained`
    or its checkpoint. ``weights`` is as for that function.
    """

    def __init__(
        self, model: Path | nn.Model, *, backend: Any = "native", weights: str | None = None
    ) -> None:
        self.model = open_model("Generator", model, backend, weights, head="next_token")
        """The network, whose checkpoint opens as this generator."""
        module = self.model.layers
        if not isinstance(module, CausalLM):
            raise ValueError(f"Generator: the model is a {module!r}, which predicts no next tokens")
        self._decoder = models.Decoder(self.model)
        self.max_length = self._decoder.max_length
        """The most tokens that the model can see."""
        self._files = Files("Generator", module)
        self.has_chat_template = template_source(self._files) is not None
        """Whether a prompt may be a list of messages."""
        name = "generation_config.json"
        # Older folders keep these settings with those of the network.
        settings = self._files.settings(name) if name in self._files.texts else module.config
        self._defaults = {key: value for key, value in settings.items() if value is not None}
        self._defaults.setdefault("eos_token_id", module.config.get("eos_token_id"))
        ignored = [key for key, off in _UNSUPPORTED.items() if self._defaults.get(key, off) != off]
        if ignored:
            message = (
                f"Generator: the folder's {', '.join(ignored)} is not supported, and is ignored"
            )
            warnings.warn(message, stacklevel=2)

    @cached_property
    def _tokenizer(self) -> "Tokenizer":
        return self._files.new_tokenizer()

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._files, self._tokenizer)

    def tokenize(self, prompt: Prompt, variables: Mapping[str, Any] | None = None) -> list[int]:
        """Return the ids that the model reads for a prompt: text, messages, or ids.

        Messages go through the chat template, which also sees ``variables``, such as ``tools``.
        """
        if _is_chat(prompt):
            return self._template.ids(list(prompt), variables or {})
        if variables:
            raise ValueError(f"{_OP}: variables are for the chat template, which needs messages")
        if isinstance(prompt, str):
            ids: list[int] = self._tokenizer.encode(check_text(_OP, "the prompt", prompt)).ids
            start = self._defaults.get("bos_token_id")
            return ids or ([] if start is None else [start])
        if isinstance(prompt, (Mapping, bytes)) or not isinstance(prompt, Iterable):
            raise TypeError(
                f"{_OP}: a prompt is a string, a list of messages or a list of ids, not "
                f"{describe(prompt)}"
            )
        return [integer(_OP, "a token id of the prompt", token) for token in prompt]

    def stream(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
        stop: Stop | None = None,
        seed: int | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> Iterator[str]:
        """Yield the new text in pieces. An option that is ``None`` has the folder's value.

        The text ends at the model's end token, before a string or an id of ``stop``, after
        ``max_tokens``, or at `max_length`. A ``temperature`` of 0 takes the likeliest token.
        """
        ids = self.tokenize(prompt, variables)
        strings, ends = self._stops(stop)
        sampling = self._sampling(max_tokens, temperature, top_k, top_p, repetition_penalty)
        tokens = self._decoder.stream(ids, stop=ends, seed=seed, **sampling)
        pieces = Pieces(self._tokenizer.decode, [] if _is_chat(prompt) else ids, strings)
        return _texts((token for token in tokens if token not in ends), pieces)

    def generate(self, prompt: Prompt, **options: Any) -> str:
        """Return the new text, for the options of `stream`."""
        return "".join(self.stream(prompt, **options))

    def generate_ids(
        self,
        ids: Prompt,
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
        stop: Stop | None = None,
        seed: int | None = None,
    ) -> list[int]:
        """Return the new ids, with the one that ended the text. The options are `stream`'s."""
        prompt = self.tokenize(ids)
        strings, ends = self._stops(stop)
        sampling = self._sampling(max_tokens, temperature, top_k, top_p, repetition_penalty)
        tokens = self._decoder.stream(prompt, stop=ends, seed=seed, **sampling)
        if not strings:
            return list(tokens)
        pieces, new = Pieces(self._tokenizer.decode, prompt, strings), []
        for token in tokens:
            new.append(token)
            pieces.add(token)
            if pieces.has_stopped:
                break
        return new

    def _stops(self, stop: Stop | None) -> tuple[list[str], set[int]]:
        """Return the strings and the ids that end a text."""
        given = _listed(self._defaults.get("stop_strings") if stop is None else stop)
        given += _listed(self._defaults["eos_token_id"])
        strings = [item for item in given if isinstance(item, str)]
        if "" in strings:
            raise ValueError(f"{_OP}: stop holds an empty string")
        ids = {integer(_OP, "an id in stop", item) for item in given if not isinstance(item, str)}
        # A special token is no part of the text, so its spelling stands for its id.
        if strings:
            added = self._tokenizer.get_added_tokens_decoder()
            ids |= {n for n, token in added.items() if token.special and token.content in strings}
        return strings, ids

    def _sampling(
        self,
        max_tokens: int | None,
        temperature: float | None,
        top_k: int | None,
        top_p: float | None,
        repetition_penalty: float | None,
    ) -> dict[str, Any]:
        """Fill in the folder's values. Unless it or the caller asks to sample, choose greedily."""

        def chosen(value: Any, name: str, usual: Any) -> Any:
            return self._defaults.get(name, usual) if value is None else value

        samples = self._defaults.get("do_sample") or top_k is not None or top_p is not None
        if temperature is None and not samples:
            temperature = 0
        return {
            "max_tokens": chosen(max_tokens, "max_new_tokens", None),
            "temperature": chosen(temperature, "temperature", 1),
            "top_k": chosen(top_k, "top_k", 0),
            "top_p": chosen(top_p, "top_p", 1),
            "repetition_penalty": chosen(repetition_penalty, "repetition_penalty", 1),
        }


def _is_chat(prompt: object) -> bool:
    return isinstance(prompt, Sequence) and any(isinstance(item, Mapping) for item in prompt)


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _texts(tokens: Iterator[int], pieces: Pieces) -> Iterator[str]:
    for token in tokens:
        text = pieces.add(token)
        if text:
            yield text
        if pieces.has_stopped:
            return
    text = pieces.finish()
    if text:
        yield text
