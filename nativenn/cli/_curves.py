"""The learning curves of ``nativenn train --plot``."""

from collections.abc import Mapping, Sequence
from typing import Any


def figure(title: str, history: Mapping[str, Sequence[float]], epoch: int) -> Any:
    """Return a figure of loss and accuracy, whose curves all end at ``epoch``."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    result = Figure(figsize=(9, 3.8), layout="constrained")
    result.suptitle(title, parse_math=False)
    loss, accuracy = result.subplots(1, 2, sharex=True)
    for axes, key, label, color in [
        (loss, "loss", "training", "C0"),
        (loss, "val_loss", "test", "C1"),
        (accuracy, "val_accuracy", "test", "C1"),
    ]:
        values = history[key]
        epochs = range(epoch - len(values) + 1, epoch + 1)
        axes.plot(epochs, values, marker="o", markersize=4, label=label, color=color)
    loss.set_title("Cross-entropy loss")
    loss.legend(frameon=False)
    accuracy.set_title(f"Test accuracy (last: {history['val_accuracy'][-1]:.4f})")
    for axes in (loss, accuracy):
        axes.set_xlabel("epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    return result
