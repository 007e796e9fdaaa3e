"""The progress bar of one epoch."""

import threading
from functools import cache
from typing import Any


@cache
def _bar_class() -> Any:
    from tqdm import tqdm

    # Its own lock is one of `multiprocessing`, and making that fixes the program's start method.
    return type("Bar", (tqdm,), {"_lock": threading.RLock()})


class Progress:
    """A tqdm bar on standard error, or nothing at all unless ``shown``."""

    def __init__(self, title: str, batches: int | None, shown: bool) -> None:
        self._bar: Any = None
        if shown:
            self._bar = _bar_class()(desc=title, total=batches, unit="batch")

    def advance(self, loss: float) -> None:
        """Count a batch, and show the epoch's mean loss so far."""
        if self._bar is not None:
            self.show({"loss": loss})
            self._bar.update()

    def show(self, results: dict[str, float]) -> None:
        """Put ``results`` after the bar."""
        if self._bar is not None:
            text = ", ".join(f"{name}={value:.4f}" for name, value in results.items())
            self._bar.set_postfix_str(text, refresh=False)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
