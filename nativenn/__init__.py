"""A small, fast neural-network library for CPUs, on NumPy arrays."""

from typing import TYPE_CHECKING

from nativenn._lazy import lazy_names
from nativenn._threads import get_num_threads, set_num_threads

__version__ = "0.1.0"

__all__ = [
    "Chain",
    "Length",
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

# These load on first use, which keeps ``import nativenn`` quick.
_SUBPACKAGES = (
    "bench",
    "check",
    "datasets",
    "models",
    "nn",
    "onnx",
    "ops",
    "optim",
    "sklearn",
    "text",
    "traits",
)
_LAZY_NAMES = {
    **{name: name for name in _SUBPACKAGES},
    "Chain": "_dispatch.chain",
    "Tensor": "ops._transforms",
    "Length": "_lengths",
    "Unsupported": "traits",
    "compile": "ops._transforms",
    "get_backend": "_dispatch.registry",
    "grad": "ops._transforms",
    "list_backends": "_dispatch.registry",
    "value_and_grad": "ops._transforms",
}

if TYPE_CHECKING:
    from nativenn import traits
    from nativenn._dispatch.chain import Chain
    from nativenn._dispatch.registry import get_backend, list_backends
    from nativenn._graph.tensor import Tensor
    from nativenn._lengths import Length
    from nativenn.ops._transforms import compile, grad, value_and_grad
    from nativenn.traits import Unsupported
else:
    __getattr__, __dir__ = lazy_names(__name__, _LAZY_NAMES)
