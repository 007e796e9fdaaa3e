"""The progress bar of one epoch."""

from typing import Any


class Progress:
    """A tqdm bar on standard error, or nothing at all unless ``shown``."""

    def __init__(self, title: str, batches: int | None, shown: bool) -> None:
        self._bar: Any = None
        if shown:
            from tqdm import tqdm

            self._bar = tqdm(desc=title, total=batches, unit="batch")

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
