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


class Aliases:
    """For each tensor an alias that users get, which shares its memory.

    The model never uses an alias itself, so the references to one are all the user's.
    """

    def __init__(self) -> None:
        self._aliases: dict[str, Any] = {}

    def of(self, name: str, tensor: Any) -> Any:
        """Return the alias of a tensor, which is the same object each time."""
        if name not in self._aliases:
            # A view of a plain view would refer to the tensor itself. Going through a memoryview
            # makes it refer to the alias, where it is counted.
            alias = np.asarray(tensor.data) if type(tensor) is np.ndarray else tensor
            self._aliases.setdefault(name, alias)
        return self._aliases[name]

    def is_referenced(self, name: str) -> bool:
        """Say whether a user may have the alias or a view of it. Only NumPy's arrays can tell."""
        if name not in self._aliases:
            return False
        if type(self._aliases[name]) is not np.ndarray:
            return True
        return _references(self._aliases, name) > _UNSHARED
