"""Learning rates that are functions of the step, and that a checkpoint can hold."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from nativenn._arguments import integer, non_negative


@dataclass(frozen=True)
class Cosine:
    """What `cosine` returns."""

    lr: float
    steps: int
    warmup: int

    def __call__(self, step: int) -> float:
        if step <= self.warmup:
            return self.lr * step / max(self.warmup, 1)
        done = min((step - 1 - self.warmup) / (self.steps - self.warmup), 1)
        return self.lr * (1 + math.cos(math.pi * done)) / 2

    def __repr__(self) -> str:
        return f"cosine({self.lr}, {self.steps}, warmup={self.warmup})"


def cosine(lr: float, steps: int, *, warmup: int = 0) -> Callable[[int], float]:
    """Return a schedule that rises evenly to ``lr`` in ``warmup`` steps, and then falls to 0.

    The fall is PyTorch's ``CosineAnnealingLR`` over the rest of the ``steps`` updates: the first
    of those has the full rate, and any after the last have 0.
    """
    op = "cosine"
    lr, steps = non_negative(op, "lr", lr), integer(op, "steps", steps, 1)
    return Cosine(lr, steps, integer(op, "warmup", warmup, 0, steps - 1))
