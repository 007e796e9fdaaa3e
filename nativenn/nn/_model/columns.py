"""The names of the columns that a model was trained on, if its data came in frames."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from nativenn.nn._names import listed


class Columns(dict[str, list[str]]):
    """By the name of the input, which is ``""`` for an only one. A model goes by their order."""

    def check(self, op: str, x: Any) -> None:
        """Warn of a frame with other columns."""
        for key, names in _names_in(x):
            if (known := self.get(key, names)) != names:
                pairs = enumerate(zip(names, known, strict=False))
                at = next((i for i, (a, b) in pairs if a != b), 0)
                what, start = f"x[{key!r}]" if key else "x", f" from column {at} on" * bool(at)
                warnings.warn(
                    f"{op}: {what} has the columns {listed(names[at:])}{start}, but the model "
                    f"was trained on {listed(known[at:])}, and goes by their order",
                    stacklevel=3,
                )

    def learn(self, x: Any) -> None:
        """Expect the columns of any frames in ``x`` from now on."""
        self.update(_names_in(x))

    def restore(self, saved: Any) -> None:
        """Take them from a checkpoint's description, which may be damaged."""
        for key, names in dict(saved).items():
            if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
                raise ValueError("its columns are not lists of names")
            self[key] = list(names)


def _names_in(x: Any) -> list[tuple[str, list[str]]]:
    if type(x) is np.ndarray:
        return []
    inputs = x.items() if isinstance(x, Mapping) else [("", x)]
    # The `columns` of an Arrow table are its data.
    return [
        (str(key), list(map(str, getattr(data, "column_names", data.columns))))
        for key, data in inputs
        if hasattr(data, "columns")
    ]
