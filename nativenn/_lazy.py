"""Public names that load on first use, so that a process pays only for what it needs."""

import importlib
import sys
from collections.abc import Callable, Mapping


def lazy_names(
    package: str, homes: Mapping[str, str]
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """Return a package's ``__getattr__`` and ``__dir__``.

    ``homes`` maps each name to the submodule that defines it, or that it is.
    """
    namespace = vars(sys.modules[package])

    def attribute(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(f"{package}.{homes[name]}")
        namespace[name] = module if homes[name] == name else getattr(module, name)
        return namespace[name]

    return attribute, lambda: sorted({*namespace, *namespace["__all__"]})
