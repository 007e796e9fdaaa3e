"""A small, fast neural-network library for CPUs, on NumPy arrays."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from nativenn import _threadpoolctl, traits
from nativenn._chain import Chain
from nativenn._registry import get_backend, list_backends
from nativenn._threads import get_num_threads, set_num_threads
from nativenn.traits import Unsupported

__version__ = "0.1.0"

__all__ = [
    "Chain",
    "Unsupported",
    "get_backend",
    "get_num_threads",
    "list_backends",
    "set_num_threads",
    "traits",
]

_threadpoolctl.introduce(__version__)

# These load on first use, which keeps ``import nativenn`` nearly as quick as ``import numpy``.
_SUBPACKAGES = ("bench", "check", "datasets", "models", "nn", "optim")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> ModuleType:
        if name in _SUBPACKAGES:
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
