"""The base of the backends that are made of other backends."""

import threading
from collections.abc import Callable, Iterable
from functools import cache, wraps
from typing import Any

from nativenn._dispatch.calls import METHODS, Arguments, named
from nativenn.traits.backend import Backend

Traits = tuple[type[Backend[Any]], ...]

# Guards the tallies of every composite. One lock per instance would stop it from being pickled.
TALLY_LOCK = threading.Lock()

_STORAGE_HOOKS = (
    "_empty",
    "_asarray",
    "_to_numpy",
    "_load",
    "_fill_scalar",
    "_clone",
    "_is_tensor",
    "_is_contiguous",
    "_is_writable",
    "_overlaps",
)


class Composite(Backend[Any]):
    """Has the given traits, hands their public calls to `_run`, and stores as its first member."""

    def __init__(self, members: tuple[Backend[Any], ...], traits: Iterable[type]) -> None:
        self._members = members
        self._survives_fork = all(member._survives_fork for member in members)
        self._slices_are_views = members[0]._slices_are_views
        self._recipe = (type(self), tuple(traits))
        self.name = f"{type(self).name}({', '.join(member.name for member in members)})"
        # A subclass may choose its members in its own __init__, so __new__ cannot know the traits.
        self.__class__ = _with_traits(*self._recipe)

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, self._recipe, vars(self)

    def info(self) -> dict[str, str]:
        """Describe how each member runs here."""
        return {f"{m.name} {key}": text for m in self._members for key, text in m.info().items()}

    def synchronize(self) -> None:
        """Wait for the queued work of every member."""
        for member in self._members:
            member.synchronize()

    def _run(self, op: str, arguments: Arguments) -> Any:
        raise NotImplementedError


def _to_first_member(name: str) -> Callable[..., Any]:
    def method(self: Composite, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._members[0], name)(*args, **kwargs)

    return method


def _to_run(op: str) -> Callable[..., Any]:
    @wraps(getattr(METHODS[op], op))
    def method(self: Composite, *args: Any, **kwargs: Any) -> Any:
        return self._run(op, named(op, args, kwargs))

    return method


@cache
def _with_traits(base: type[Composite], traits: Traits) -> type[Composite]:
    """Return a subclass of ``base`` for which ``isinstance`` finds exactly ``traits``."""
    leaves = tuple(t for t in traits if not any(o is not t and issubclass(o, t) for o in traits))
    methods = {op: _to_run(op) for op, owner in METHODS.items() if owner in (Backend, *traits)}
    methods |= {name: _to_first_member(name) for name in (*_STORAGE_HOOKS, "empty", "to_numpy")}
    methods["asarray"] = _to_first_member("asarray")
    forwarding = type("Forwarding", leaves or (Backend,), methods)
    made: Any = type(base.__name__, (base, forwarding), {"__module__": base.__module__})
    # The public methods never reach the traits' abstract hooks.
    made.__abstractmethods__ = frozenset()
    return made  # type: ignore[no-any-return]


def _blank(base: type[Composite], traits: Traits) -> Composite:
    return object.__new__(_with_traits(base, traits))
