"""The tensors that `Model.parameters` gives out, and whether anyone can still write to them."""

import sys
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np


def _references(arrays: Mapping[str, Any], name: str) -> int:
    return sys.getrefcount(arrays[name]) + weakref.getweakrefcount(arrays[name])


# What the call itself adds to a count depends on the version of Python.
_UNSHARED = _references({"": np.empty(0)}, "")


class Loans:
    """For each tensor one public twin, which shares its memory and which the model never uses."""

    def __init__(self) -> None:
        self._twins: dict[str, Any] = {}

    def lend(self, name: str, tensor: Any) -> Any:
        """Return the twin of a tensor, which is the same object each time."""
        if name not in self._twins:
            # A view of a view refers to the first array, but to the twin if its base is no array.
            twin = np.asarray(tensor.data) if type(tensor) is np.ndarray else tensor
            self._twins.setdefault(name, twin)
        return self._twins[name]

    def is_held(self, name: str) -> bool:
        """Say whether anyone has the twin or a view of it. Only NumPy's arrays can tell."""
        twins = self._twins
        return name in twins and (
            type(twins[name]) is not np.ndarray or _references(twins, name) > _UNSHARED
        )
