"""The numbers that a loss reports beside the one that is minimised."""

from collections import defaultdict
from collections.abc import Iterable

from nativenn._graph.replay import Replay


class PartSums:
    """Adds up each part over batches, which weigh as they do in the mean loss."""

    def __init__(self) -> None:
        self._totals: dict[str, float] = defaultdict(float)
        self._weights: dict[str, float] = defaultdict(float)

    def add(self, replay: Replay, weight: float) -> None:
        """Add the parts of a batch whose first stage has run."""
        for name, number in replay.ports["part"].items():
            self._totals[name] += number.value * weight
            self._weights[name] += weight

    @classmethod
    def joined(cls, several: Iterable["PartSums"]) -> "PartSums":
        """Return the sums over the batches of several, such as those of all ranks."""
        whole = cls()
        for sums in several:
            for name, total in sums._totals.items():
                whole._totals[name] += total
                whole._weights[name] += sums._weights[name]
        return whole

    def means(self) -> dict[str, float]:
        """Return each part's mean."""
        return {name: total / self._weights[name] for name, total in self._totals.items()}
