"""Undoing what a forward pass does to a model's state."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn._graph.lower import copier
from nativenn.nn._layers.tree import LayerInfo
from nativenn.nn._model.store import Store
from nativenn.nn._training.finite import FiniteCheck


class Backup:
    """A copy of all that a model keeps besides its parameters, such as running statistics."""

    def __init__(self, root: LayerInfo, store: Store) -> None:
        backend, state = store.backend, store.state
        self._backend = backend
        self._copies = {name: backend.empty(t.shape, t.dtype) for name, t in state.items()}
        self._save = [copier(backend, self._copies[name], t) for name, t in state.items()]
        self._restore = [copier(backend, t, self._copies[name]) for name, t in state.items()]
        variances = {name: state[name] for name in root.running_variances() if name in state}
        self._variances = FiniteCheck(backend, variances)

    def save(self) -> None:
        """Copy the model's state."""
        for call in self._save:
            call()

    def restore(self) -> None:
        """Give the model the state of the last `save`."""
        for call in self._restore:
            call()

    def saved(self, names: Iterable[str]) -> dict[str, NDArray[Any]]:
        """Return what these tensors held at the last `save`."""
        return {name: self._backend.to_numpy(self._copies[name]) for name in names}

    def spoiled_variance(self) -> str | None:
        """Name a running variance that was finite when it was saved, and no longer is."""
        for name in self._variances.failures():
            if np.isfinite(self._backend.to_numpy(self._copies[name])).all():
                return name
        return None
