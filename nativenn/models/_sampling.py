"""Choosing the next token from its logits. Only the likely ones are ever sorted."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import integer, non_negative, probability, seed_of

# A running sum is slow, so a draw picks a block of so many tokens first, and then one of those.
_BLOCK = 256
# Below this, the inverse of a temperature would overflow float32.
_COLDEST = 1e-30


class Sampler:
    """Applies the penalty, the temperature, ``top_k`` and ``top_p`` in turn, and then draws."""

    def __init__(
        self,
        op: str,
        temperature: float,
        top_k: int | None,
        top_p: float,
        repetition_penalty: float,
        seed: int | None,
    ) -> None:
        self._op = op
        self._temperature = non_negative(op, "temperature", temperature)
        self._top_k = 0 if top_k is None else integer(op, "top_k", top_k)
        self._top_p = probability(op, "top_p", top_p)
        self._penalty = non_negative(op, "repetition_penalty", repetition_penalty)
        if not self._penalty:
            raise ValueError(f"{op}: repetition_penalty is 0, but must be positive; 1 is none")
        seed = None if seed is None else seed_of(op, seed)
        self._rng = np.random.default_rng(seed)

    def choose(self, logits: NDArray[Any], earlier: Sequence[int]) -> int:
        """Return the token that follows ``earlier``. It may overwrite ``logits``."""
        if self._penalty != 1:
            seen = np.array(earlier)
            scores = logits[seen]
            logits[seen] = np.where(scores < 0, scores * self._penalty, scores / self._penalty)
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise ValueError(f"{self._op}: the model's logits hold {logits[best]}")
        if not self._temperature:
            return best
        top, tokens = logits[best], None
        if 0 < self._top_k < len(logits):
            tokens = _largest(logits, self._top_k)
            logits = logits[tokens]
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((logits - top) * (1 / max(self._temperature, _COLDEST)))
        if self._top_p < 1:
            weights *= weights >= _least_in_nucleus(weights, self._top_p)
        first = _BLOCK * self._draw(np.add.reduceat(weights, range(0, len(weights), _BLOCK)))
        place = first + self._draw(weights[first : first + _BLOCK])
        return int(place if tokens is None else tokens[place])

    def _draw(self, weights: NDArray[Any]) -> int:
        """Return a place with a chance in proportion to its weight, and never one of weight 0."""
        sums = weights.cumsum(dtype=np.float64)
        return int(sums.searchsorted((1 - self._rng.random()) * sums[-1]))


def _largest(logits: NDArray[Any], count: int) -> NDArray[np.intp]:
    """Return the places of the ``count`` largest logits, and of any that equal the last."""
    # The largest of each of `count` rows make that many logits, so none below them all counts.
    floor = logits[: len(logits) // count * count].reshape(count, -1).max(1).min()
    places = np.flatnonzero(logits >= floor)
    candidates = logits[places]
    return np.extract(candidates >= np.partition(candidates, -count)[-count], places)


def _least_in_nucleus(weights: NDArray[Any], share: float) -> float:
    """Return the last of the fewest largest weights that make up ``share`` of their sum."""
    total = float(weights.sum())
    # All the weights below this floor together are less than what is left out. The largest is 1.
    floor = min((1 - share) * total / len(weights), 1)
    falling = np.sort(weights[weights >= floor])[::-1]
    return float(falling[falling[:-1].cumsum(dtype=np.float64).searchsorted(share * total)])
