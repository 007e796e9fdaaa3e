"""Finding a backend by name."""

import importlib
from typing import Any

from nativenn.traits import Backend

_ENTRY_POINT_GROUP = "nativenn.backends"
_BUILT_IN = {
    "native": "nativenn.backends.native:NativeBackend",
    "numpy": "nativenn.backends.numpy:NumpyBackend",
    "reference": "nativenn.backends.reference:ReferenceBackend",
}
# These need an extra, and have tensors of their own.
_ON_REQUEST = {
    "torch": "nativenn.backends.torch:TorchBackend",
    "torch-cuda": "nativenn.backends.torch:_OnGpu",
}


def get_backend(backend: str | Backend[Any] | type[Backend[Any]] = "native") -> Any:
    """Return a backend, given its name, ``"pkg.module:Class"``, its class or the backend itself.

    The result is typed ``Any`` because its traits are only known at run time; ask with
    ``isinstance(backend, traits.Conv2d)``.
    """
    if isinstance(backend, Backend):
        return backend
    found = _load(backend) if isinstance(backend, str) else backend
    if not (isinstance(found, type) and issubclass(found, Backend)):
        raise TypeError(
            f"get_backend: {backend!r} is not a backend; expected a name, or a subclass or an "
            "instance of nativenn.traits.Backend"
        )
    return found()


def list_backends() -> list[str]:
    """Return the names of the built-in backends on NumPy's arrays, then of installed ones.

    `get_backend` also knows ``"torch"`` and ``"torch-cuda"``.
    """
    return [*_BUILT_IN, *sorted(_installed().keys() - _BUILT_IN.keys())]


def _installed() -> dict[str, str]:
    from importlib.metadata import entry_points  # slow to import, and seldom needed

    points = entry_points(group=_ENTRY_POINT_GROUP)
    return {point.name: "".join(point.value.partition("[")[0].split()) for point in points}


def _load(name: str) -> object:
    target: str | None = name
    if ":" not in name:
        target = _BUILT_IN.get(name) or _installed().get(name) or _ON_REQUEST.get(name)
    if target is None:
        raise ValueError(
            f"get_backend: no backend is named {name!r}; use one of "
            f"{', '.join([*list_backends(), *_ON_REQUEST])}, or 'pkg.module:Class'"
        )
    module, _, path = target.partition(":")
    if not module or module.startswith(".") or not path:
        raise ValueError(f"get_backend: {name!r} does not have the form 'pkg.module:Class'")
    try:
        found: object = importlib.import_module(module)
        for attribute in path.split("."):
            found = getattr(found, attribute)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"get_backend: cannot load {name!r}: {error}") from error
    return found
