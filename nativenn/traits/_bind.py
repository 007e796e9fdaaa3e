"""Going straight to a hook, where a call's arguments are checked once or known to be right."""

from collections.abc import Callable
from functools import partial
from typing import Any

from nativenn.traits._catalog import OPERATIONS
from nativenn.traits.backend import Backend

_QUERIES = frozenset({"_is_tensor", "_is_contiguous", "_is_writable", "_overlaps", "_are_plain"})
# A check that uses one of these depends on the tensors' values, or hands the hook a temporary.
_STORAGE = frozenset({"_empty", "_clone", "_asarray", "_to_numpy"})


class _NotRepeatable(Exception):
    """The call needs its checks every time."""


class _Listener:
    """Stands in for a backend in a trait's public method, and notes the hook call it ends in."""

    def __init__(self, backend: Backend[Any]) -> None:
        self.backend = backend
        self.heard: list[Callable[[], object]] = []

    def __getattr__(self, name: str) -> Any:
        if name in _STORAGE:
            raise _NotRepeatable
        member = getattr(self.backend, name)
        if name in _QUERIES:
            return member

        def note(*args: object) -> float:
            self.heard.append(partial(member, *args))
            return 0.0

        return note


def _is_inherited(backend: Backend[Any], public: Callable[..., Any]) -> bool:
    return getattr(getattr(backend, public.__name__), "__func__", None) is public


def hook(backend: Backend[Any], public: Callable[..., Any]) -> Any:
    """Return the hook behind a trait's method, or ``None`` if the backend overrides that method."""
    return getattr(backend, "_" + public.__name__) if _is_inherited(backend, public) else None


def bind(backend: Backend[Any], op: str, /, *args: Any, **kwargs: Any) -> Callable[[], object]:
    """Return a function that runs ``backend.op(*args, **kwargs)`` on the tensors' current values.

    Nothing runs yet. Where it can, the function goes straight to the hook, so read results from
    the ``out`` that you pass, not from what it returns. It makes the whole public call instead if
    the backend overrides that method, or if the checks allocate, copy or read a tensor.
    """
    method = getattr(backend, op)
    if op in OPERATIONS and _is_inherited(backend, getattr(OPERATIONS[op], op)):
        listener = _Listener(backend)
        try:
            method.__func__(listener, *args, **kwargs)
        except _NotRepeatable:
            pass
        else:
            (call,) = listener.heard
            return call
    return partial(method, *args, **kwargs)
