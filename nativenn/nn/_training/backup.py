"""Undoing what a forward pass does to a model's state."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nativenn import traits
from nativenn._arguments import numpy_type
from nativenn._dispatch.bind import unchecked
from nativenn._graph.lower import copier, upload
from nativenn.nn._layers.tree import LayerInfo
from nativenn.nn._model.store import Store


class Backup:
    """A spare tensor for all that a model keeps besides its parameters."""

    def __init__(self, root: LayerInfo, store: Store) -> None:
        backend = store.backend
        both = {name: (t, backend.empty(t.shape, t.dtype)) for name, t in store.state.items()}
        self.keep = [copier(backend, spare, t) for t, spare in both.values()]
        self.restore = [copier(backend, t, spare) for t, spare in both.values()]
        self._to_numpy = unchecked(backend, "to_numpy")
        names = root.running_variances()
        self._variances = [(name, *both[name]) for name in names if name in both]
        self._screen = _screen(backend, [t for _, t, _ in self._variances])

    def spoiled(self) -> str | None:
        """Name a running variance that was finite when it was kept, and no longer is."""
        for name, t, spare in self._variances if self._screen() else ():
            now = self._to_numpy(t)
            if (
                not math.isfinite(np.maximum.reduce(now))
                and np.isfinite(self._to_numpy(spare)).all()
            ):
                return name
        return None


def _screen(backend: Any, variances: list[Any]) -> Callable[[], bool]:
    """Return a function that says whether any may not be finite. On a device, one index crosses."""
    able = isinstance(backend, traits.Concat) and isinstance(backend, traits.Reduce)
    if not (variances and able) or type(variances[0]) is np.ndarray:
        return lambda: True
    # Only NaN and infinity beat this first element.
    largest = upload(backend, np.array([np.finfo(numpy_type(variances[0].dtype)).max]))
    parts = [largest, *variances]
    return lambda: bool(backend.to_numpy(backend.argmax(backend.concat(parts, axis=0))))
