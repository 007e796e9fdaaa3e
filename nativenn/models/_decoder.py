"""`Decoder`: generating token ids."""

import inspect
from collections.abc import Collection, Iterable, Iterator
from threading import RLock
from typing import Any

from numpy.typing import ArrayLike, NDArray

from nativenn import nn
from nativenn._arguments import as_real_array, describe, integer
from nativenn.models._sampling import Sampler
from nativenn.nn._model.decoding import CachedSequence


class Decoder:
    """Generates token ids with a model of `gpt`, or a language model of `from_pretrained`.

    It keeps one cache of keys and values, which grows as needed, so a call computes only the tokens
    after those that it shares with the last. Threads take turns, and any call may be interrupted.
    """

    def __init__(self, model: nn.Model) -> None:
        module = model.layers if isinstance(model, nn.Model) else None
        if not isinstance(module, nn.Module) or not _takes_cache(module):
            given = describe(model) if module is None else f"one of {type(module).__name__}"
            raise TypeError(
                "Decoder: model must predict next tokens with a cache, as those of models.gpt and "
                f"the language models of models.from_pretrained do, but is {given}"
            )
        decoder: Any = module
        self.max_length: int = decoder.max_length
        """The most tokens that the model can see."""
        self._vocab_size: int = decoder.vocab_size
        self._sequence = CachedSequence(model._network, self.max_length)
        self._lock = RLock()

    def logits(self, ids: ArrayLike) -> NDArray[Any]:
        """Return the logits ``(vocab_size,)`` of the token that follows ``ids``."""
        tokens = self._prompt("logits", ids)
        with self._lock:
            self._sequence.begin()
            return self._sequence.logits(tokens)

    def stream(
        self,
        ids: ArrayLike,
        *,
        max_tokens: int | None = None,
        temperature: float = 1.0,
        top_k: int | None = 0,
        top_p: float = 1.0,
        repetition_penalty: float = 1.0,
        stop: Iterable[int] = (),
        seed: int | None = None,
    ) -> Iterator[int]:
        """Yield the tokens that follow ``ids``, up to and including one of ``stop``.

        They also end after ``max_tokens``, or once the model has seen `max_length`. A temperature
        of 0 takes the likeliest token. ``top_k=0`` keeps all, and ``seed=None`` draws afresh.
        """
        op = "generate"
        tokens = self._prompt(op, ids)
        sampler = Sampler(op, temperature, top_k, top_p, repetition_penalty, seed)
        most = self.max_length + 1 - len(tokens)
        if max_tokens is not None:
            most = min(most, integer(op, "max_tokens", max_tokens))
        if not isinstance(stop, Iterable):
            raise TypeError(f"{op}: stop must be a list of token ids, not {describe(stop)}")
        ends = {integer(op, "an id in stop", token) for token in stop}
        return self._continued(tokens, most, sampler, ends)

    def generate(self, ids: ArrayLike, **options: Any) -> list[int]:
        """Return the tokens that `stream` yields for these arguments."""
        return list(self.stream(ids, **options))

    def _continued(
        self, tokens: list[int], most: int, sampler: Sampler, ends: Collection[int]
    ) -> Iterator[int]:
        with self._lock:
            self._sequence.begin()
        for _ in range(most):
            with self._lock:
                logits = self._sequence.logits(tokens)
            tokens.append(sampler.choose(logits, tokens))
            yield tokens[-1]
            if tokens[-1] in ends:
                return

    def _prompt(self, op: str, ids: ArrayLike) -> list[int]:
        array = as_real_array(f"{op}: ids", ids)
        if array.ndim != 1 or not array.size:
            raise ValueError(f"{op}: ids has shape {array.shape}, but must be one row, not empty")
        if array.dtype.kind not in "iu":
            raise TypeError(f"{op}: ids is {array.dtype}, but must be integers")
        if array.size > self.max_length:
            raise ValueError(
                f"{op}: the prompt has {array.size:,} tokens, but the model takes at most "
                f"{self.max_length:,}"
            )
        wrong = array[(array < 0) | (array >= self._vocab_size)]
        if wrong.size:
            raise ValueError(
                f"{op}: ids holds {wrong[0]}, but the vocabulary has 0 to {self._vocab_size - 1}"
            )
        tokens: list[int] = array.tolist()
        return tokens


def _takes_cache(module: nn.Module) -> bool:
    return "cache" in inspect.signature(module.forward).parameters
