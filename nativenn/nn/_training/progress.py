"""The progress bar of one epoch."""

import math
import threading
from functools import cache
from typing import Any


@cache
def _bar_class() -> Any:
    from tqdm import tqdm

    # tqdm's own lock comes from `multiprocessing`, where making one fixes the start method.
    return type("Bar", (tqdm,), {"_lock": threading.RLock()})


class Progress:
    """A tqdm bar on standard error, or nothing at all unless ``shown``."""

    def __init__(self, title: str, batches: int | None, shown: bool) -> None:
        self._bar: Any = None
        if shown:
            self._bar = _bar_class()(desc=title, total=batches, unit="batch")

    def advance(self, total_loss: float, weight: float) -> None:
        """Count a batch, and show the epoch's mean loss so far."""
        if self._bar is not None:
            self.show({"loss": total_loss / weight if weight else math.nan})
            self._bar.update()

    def show(self, results: dict[str, float]) -> None:
        """Put ``results`` after the bar."""
        if self._bar is not None:
            text = ", ".join(f"{name}={value:.4f}" for name, value in results.items())
            self._bar.set_postfix_str(text, refresh=False)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
