"""The names of the columns that a model was trained on, if its data came in frames."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from nativenn.nn._model.data import batch_array
from nativenn.nn._names import listed


class Columns(dict[str, list[str]]):
    """The columns' names for each input. The key of a model's only input is ``""``."""

    def aligned(self, op: str, x: Any) -> Any:
        """Return ``x``, with the columns of its frames in the order that the model knows."""
        if not self or type(x) is np.ndarray:
            return x
        if not isinstance(x, Mapping):
            return _aligned(f"{op}: x", x, self.get(""))
        aligned = {}
        for key, data in x.items():
            aligned[key] = _aligned(f"{op}: x[{key!r}]", data, self.get(str(key)))
        return aligned

    def learn(self, x: Any) -> None:
        """Expect the columns of any frames in ``x`` from now on."""
        if type(x) is np.ndarray:
            return
        inputs = x if isinstance(x, Mapping) else {"": x}
        for key, data in inputs.items():
            names = _column_names(data)
            if names is not None:
                self[str(key)] = names

    def restore(self, saved: Any) -> None:
        """Take them from a checkpoint's description, which may be damaged."""
        for key, names in dict(saved).items():
            if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
                raise ValueError("its columns are not lists of names")
            self[key] = list(names)


def _column_names(data: Any) -> list[str] | None:
    if not hasattr(data, "columns"):
        return None
    # The `columns` of an Arrow table are its data.
    return [str(name) for name in getattr(data, "column_names", data.columns)]


def _aligned(what: str, data: Any, known: list[str] | None) -> Any:
    """Reorder a frame that has the known columns, and refuse one that has only moved some."""
    names = _column_names(data)
    if names is None or known is None or names == known:
        return data
    positions = {name: i for i, name in enumerate(names)}
    if len(positions) == len(names) == len(known) and positions.keys() == set(known):
        return batch_array(what, data)[:, [positions[name] for name in known]]
    pairs = list(zip(names, known, strict=False))
    first = next((i for i, (name, expected) in enumerate(pairs) if name != expected), 0)
    where = f" from column {first} on" if first else ""
    problem = (
        f"{what} has the columns {listed(names[first:])}{where}, but the model was trained on "
        f"{listed(known[first:])}"
    )
    if not set(known).isdisjoint(name for name, expected in pairs if name != expected):
        raise ValueError(f"{problem}; rename them, or pass an array to go by their order")
    warnings.warn(f"{problem}, and goes by their order", stacklevel=4)
    return data
