"""Who runs a hook: one answer for a backend, a subclass of one, and a `Chain`.

A backend is a stack of layers. Each member of a chain is one, and so is each subclass that
overrides hooks. A call belongs to the first layer that has its hook, and no optimisation may give
its work to a later layer.
"""

from functools import lru_cache
from typing import Any, NamedTuple

from nativenn._dispatch.composite import Composite
from nativenn._dispatch.kernel_call import KernelCall
from nativenn.traits._kernel import HOOKS, TRAITS
from nativenn.traits.backend import Backend


class Owner(NamedTuple):
    """The layer that runs a hook."""

    rank: tuple[int, ...]
    """Is lower for a layer that comes earlier."""
    name: str
    is_default: bool = False
    """Whether the hook is the trait's own body, which calls simpler hooks."""


def owner(backend: Backend[Any], hook: str) -> Owner | None:
    """Return the first layer of ``backend`` that has ``hook``, or ``None`` if none does."""
    if isinstance(backend, Composite):
        if not isinstance(backend, HOOKS[hook].kernel.trait):
            return None
        for place, member in enumerate(backend._runners):
            found = owner(member, hook)
            if found is not None:
                return found._replace(rank=(place, *found.rank))
        return None
    if hook in vars(backend):
        return Owner((-1,), backend.name)
    found = _owners_in(type(backend)).get(hook)
    if found is not None and found.rank == (0,):
        return found._replace(name=backend.name)
    return found


def may_take_over(backend: Backend[Any], new: str, old: str) -> bool:
    """Say whether the hook ``new`` exists, and may do the work of the hook ``old``."""
    taker, giver = owner(backend, new), owner(backend, old)
    return taker is not None and (giver is None or taker.rank <= giver.rank)


def must_take_apart(backend: Backend[Any], call: KernelCall) -> bool:
    """Say whether an earlier layer has one of the simpler hooks that a fused call stands for."""
    hook = HOOKS[call.hook]
    if not hook.has_parts or is_one_complete_layer(backend):
        return False
    parts = hook.parts(call.present_args())
    return not all(may_take_over(backend, call.hook, part) for part in parts)


def is_one_complete_layer(backend: Backend[Any]) -> bool:
    """Say whether one layer has every hook, so that nothing need be asked node by node."""
    if isinstance(backend, Composite) or not HOOKS.keys().isdisjoint(vars(backend)):
        return False
    return _is_one_complete_layer(type(backend))


@lru_cache(maxsize=256)
def _is_one_complete_layer(kind: type) -> bool:
    owners = _owners_in(kind)
    return len(owners) == len(HOOKS) and all(found.rank == (0,) for found in owners.values())


@lru_cache(maxsize=256)
def _owners_in(kind: type[Backend[Any]]) -> dict[str, Owner]:
    """Return the owner of each hook that a class has."""
    hooks = {name for name, hook in HOOKS.items() if issubclass(kind, hook.kernel.trait)}
    owners: dict[str, Owner] = {}
    for place, layer in enumerate(_layers_of(kind)):
        found = Owner((place,), getattr(layer[0], "name", layer[0].__name__))
        for cls in layer:
            for name in hooks & vars(cls).keys():
                owners.setdefault(name, found)
    # The traits' own bodies count as part of the last layer.
    for name in hooks - owners.keys():
        if not HOOKS[name].kernel.optional:
            owners[name] = found._replace(is_default=True)
    return owners


def _layers_of(kind: type) -> list[list[type]]:
    """Group a backend's classes into layers. Both are in the order of method resolution.

    The mixins of one backend make one layer. A new one starts at a class that overrides a hook,
    or replaces a trait's body that the older classes relied on.
    """
    layers: list[list[type]] = [[]]
    inherited: set[str] = set()
    for cls in reversed(kind.__mro__):
        if cls is not kind and (cls in TRAITS or cls in Backend.__mro__):
            continue
        own = {name for name in HOOKS.keys() & vars(cls) if not HOOKS[name].kernel.storage}
        if own & inherited:
            layers.insert(0, [])
        layers[0].insert(0, cls)
        if own:
            inherited |= own | _default_bodies_in(cls)
    return layers


def _default_bodies_in(cls: type) -> set[str]:
    return {name for name, hook in HOOKS.items() if hook.has_parts and hasattr(cls, name)}
