"""Going straight to a hook, for callers whose arguments are known to be right."""

import inspect
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

from nativenn._dispatch.composite import Composite
from nativenn.traits._catalog import OPERATIONS
from nativenn.traits.backend import Backend, Unsupported


def _is_inherited(backend: Backend[Any], method: Callable[..., Any]) -> bool:
    return getattr(getattr(backend, method.__name__), "__func__", None) is method


def hook(backend: Backend[Any], public: Callable[..., Any]) -> Any:
    """Return the hook behind a trait's method, or ``None`` if the backend overrides that method."""
    return getattr(backend, "_" + public.__name__) if _is_inherited(backend, public) else None


def leaves_out(backend: Backend[Any], op: str) -> bool:
    """Say whether a backend has a trait, but not the optional hook that ``op`` needs."""
    if isinstance(backend, Composite):
        return all(leaves_out(m, op) for m in backend._members if isinstance(m, OPERATIONS[op]))
    default: Any = getattr(OPERATIONS[op], f"_{op}", None)
    optional = default is not None and Unsupported.__name__ in default.__code__.co_names
    return optional and all(
        _is_inherited(backend, m) for m in (default, getattr(OPERATIONS[op], op))
    )


def unchecked(backend: Backend[Any], name: str) -> Callable[..., Any]:
    """Return ``load`` or ``to_numpy`` for a caller's own tensors: the hook, where that will do."""
    found: Callable[..., Any] = hook(backend, getattr(Backend, name)) or getattr(backend, name)
    return found


def bind(backend: Backend[Any], op: str, via: str = "", /, **arguments: Any) -> "partial[Any]":
    """Return a function that runs ``op`` on the tensors' current values, with no checks.

    It calls the hook ``_op``, or the one named ``via``. For a backend that overrides the public
    method it calls that. Each takes those of ``arguments`` that its signature names.
    """
    trait = OPERATIONS[op]
    if not isinstance(backend, trait):
        raise Unsupported(f"the {backend.name} backend lacks the trait {trait.__name__}")
    if _is_inherited(backend, getattr(trait, op)):
        via = via or f"_{op}"
        return partial(getattr(backend, via), *[arguments[n] for n in _parameters(trait, via)[0]])
    required, optional = _parameters(trait, op)
    keywords = {name: arguments[name] for name in optional if name in arguments}
    return partial(getattr(backend, op), *[arguments[name] for name in required], **keywords)


@cache
def _parameters(trait: type, method: str) -> tuple[list[str], list[str]]:
    """Return the names of those that are passed by position, and of the others."""
    _, *found = inspect.signature(getattr(trait, method)).parameters.values()
    required = [p.name for p in found if p.kind != p.KEYWORD_ONLY and p.default is p.empty]
    return required, [p.name for p in found if p.name not in required]


def replaces(backend: Backend[Any], new: str, old: str) -> bool:
    """Say whether the operation ``new`` has a kernel of its own that may do the work of ``old``.

    It may not if a subclass has changed ``old`` and only inherits ``new``: its author expects the
    change to run, and the inherited kernel may not even know that subclass's tensors.
    """
    owner, replaced = OPERATIONS[new], OPERATIONS[old]
    if isinstance(backend, Composite):
        users = [member for member in backend._members if isinstance(member, (owner, replaced))]
        return isinstance(backend, owner) and replaces(users[0], new, old)
    kernel = getattr(type(backend), f"_{new}", None)
    if not isinstance(backend, owner) or kernel is getattr(owner, f"_{new}"):
        return False
    if not isinstance(backend, replaced):
        return True
    first = _first_with(type(backend), replaced, f"_{new}", kernel)
    return all(
        name not in vars(backend)
        and getattr(type(backend), name, None) is getattr(first, name, None)
        for name in (old, f"_{old}", f"_{old}".replace("_forward", "_fused"))
    )


@lru_cache(maxsize=256)
def _first_with(kind: type, trait: type, name: str, kernel: object) -> type:
    """Return the oldest complete base of ``kind`` that has a trait and a kernel."""
    *_, first = (
        base
        for base in kind.__mro__
        if issubclass(base, trait)
        and getattr(base, name, None) is kernel
        and not inspect.isabstract(base)
    )
    return first
