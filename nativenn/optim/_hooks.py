"""Skipping the argument checks of a call whose arguments are already known to be right."""

from typing import Any


def hook(backend: Any, public: Any) -> Any:
    """Return the hook behind a trait's method, or ``None`` if the backend overrides that method."""
    name = public.__name__
    inherited = getattr(getattr(backend, name), "__func__", None) is public
    return getattr(backend, "_" + name) if inherited else None
