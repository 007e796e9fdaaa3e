"""A small, fast neural-network library for CPUs, on NumPy arrays."""

import importlib
from typing import TYPE_CHECKING

from nativenn import _threadpoolctl, traits
from nativenn._dispatch.chain import Chain
from nativenn._dispatch.registry import get_backend, list_backends
from nativenn._threads import get_num_threads, set_num_threads
from nativenn.traits import Unsupported

__version__ = "0.1.0"

__all__ = [
    "Chain",
    "Tensor",
    "Unsupported",
    "compile",
    "get_backend",
    "get_num_threads",
    "grad",
    "list_backends",
    "set_num_threads",
    "traits",
    "value_and_grad",
]

_threadpoolctl.introduce(__version__)

# These load on first use, which keeps ``import nativenn`` nearly as quick as ``import numpy``.
_SUBPACKAGES = ("bench", "check", "datasets", "models", "nn", "ops", "optim")
_TRANSFORMS = ("Tensor", "compile", "grad", "value_and_grad")

if TYPE_CHECKING:
    from nativenn._graph.tensor import Tensor
    from nativenn.ops._transforms import compile, grad, value_and_grad
else:

    def __getattr__(name: str) -> object:
        if name in _SUBPACKAGES:
            return importlib.import_module(f"{__name__}.{name}")
        if name in _TRANSFORMS:
            return getattr(importlib.import_module(f"{__name__}.ops._transforms"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
