"""Telling which library a tensor belongs to, without importing PyTorch for nothing."""

import sys
from functools import cache

import numpy as np

from nativenn.check._judging.rounding import Array
from nativenn.check._kernels.library import NUMPY, Library, LibraryTensor


def is_tensor(value: object) -> bool:
    """Say whether a value is a tensor. PyTorch's can exist only once it has been imported."""
    torch = sys.modules.get("torch")
    return isinstance(value, np.ndarray) or (torch is not None and isinstance(value, torch.Tensor))


def library_of(tensor: LibraryTensor) -> Library:
    """Return the library that a tensor belongs to."""
    return NUMPY if isinstance(tensor, np.ndarray) else _pytorch()


def read(tensor: LibraryTensor) -> Array:
    """Return a copy of any tensor in NumPy, with floats in float64."""
    return library_of(tensor).read(tensor)


@cache
def _pytorch() -> Library:
    from nativenn.check._kernels.pytorch import PyTorch

    return PyTorch()
