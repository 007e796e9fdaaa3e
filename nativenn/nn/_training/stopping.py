"""Early stopping."""

import math
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from nativenn.nn._model.model import Model


@dataclass
class Best:
    """The lowest validation loss of a run with ``patience``, and the model as it was then."""

    loss: float = math.inf
    epochs_since: int = 0
    tensors: dict[str, NDArray[Any]] = field(default_factory=dict)

    def after(self, loss: float, model: Model) -> "Best":
        """Return what holds after another epoch. NaN is never an improvement."""
        if loss < self.loss:
            plain = model._store.plain_arrays()
            return Best(loss, 0, {name: array.copy() for name, array in plain.items()})
        return Best(self.loss, self.epochs_since + 1, self.tensors)
