"""The base of the backends that are made of other backends."""

import threading
from abc import abstractmethod
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from nativenn._arguments import numpy_type
from nativenn._dispatch.kernel_call import BoundCall, KernelCall
from nativenn.traits._kernel import HOOKS, KERNELS, Kernel
from nativenn.traits.backend import Backend

# Guards the tallies of every composite. One lock per instance would stop it from being pickled.
TALLY_LOCK = threading.Lock()

_STORAGE_QUERIES = (
    "_empty",
    "_asarray",
    "_to_numpy",
    "_clone",
    "_is_tensor",
    "_is_contiguous",
    "_is_writable",
    "_overlaps",
    "_are_plain",
)


class Composite(Backend[Any]):
    """A backend whose every call of a hook, from a plan or a public method, goes to `_intercept`.

    ``isinstance`` finds exactly ``traits`` in it, and its tensors are those of its first member.
    """

    def __init__(self, members: tuple[Backend[Any], ...], traits: Iterable[type]) -> None:
        self._members = members
        self._traits = frozenset(traits)
        self._survives_fork = all(member._survives_fork for member in members)
        self._slices_are_views = members[0]._slices_are_views
        self.name = f"{type(self).name}({', '.join(member.name for member in members)})"

    @property
    def _runners(self) -> tuple[Backend[Any], ...]:
        """The members whose results it may return, in the order in which it asks them."""
        return self._members[:1]

    @abstractmethod
    def _intercept(self, call: KernelCall) -> BoundCall:
        """Return a function that makes the call, and returns what its hook does."""

    def info(self) -> dict[str, str]:
        """Describe how each member runs here."""
        return {
            f"{member.name} {key}": text
            for member in self._members
            for key, text in member.info().items()
        }

    def synchronize(self) -> None:
        """Wait for the queued work of every member."""
        for member in self._members:
            member.synchronize()

    def _load(self, dst: Any, data: Any) -> None:
        self._intercept(KernelCall("_load", dst, data))()

    def _fill_scalar(self, dst: Any, value: float) -> None:
        if numpy_type(dst.dtype).kind == "f":
            self._intercept(KernelCall("_fill_scalar", dst, value))()
        else:
            # This serves `zeros`. No public call, which `_intercept` may make, fills integers.
            self._members[0]._fill_scalar(dst, value)


class HookView:
    """A composite as a trait's code sees it: with hooks, each of which is intercepted.

    ``kernel`` is the public operation that is running, if one is.
    """

    def __init__(self, composite: Composite, kernel: Kernel | None = None) -> None:
        self._composite, self._kernel = composite, kernel

    def __getattr__(self, name: str) -> Any:
        if name in HOOKS and not HOOKS[name].kernel.storage:
            return partial(self._call, name)
        return getattr(self._composite, name)

    def _call(self, hook: str, *args: Any) -> object:
        kernel = self._kernel
        operation = kernel.name if kernel is not None and kernel.hook == hook else None
        return self._composite._intercept(KernelCall(hook, *args, operation=operation))()


class _PublicMethod:
    """An operation of a composite. It exists only on those that have its trait."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel

    def __get__(self, composite: Composite | None, owner: type) -> Callable[..., Any]:
        kernel = self._kernel
        if composite is None:
            return kernel.method
        if kernel.trait not in composite._traits:
            raise AttributeError(
                f"{composite.name} has no {kernel.name}: it lacks the trait {kernel.trait.__name__}"
            )
        return partial(kernel.method, HookView(composite, kernel))


def _ask_first_member(name: str) -> Callable[..., Any]:
    def query(self: Composite, *args: Any) -> Any:
        return getattr(self._members[0], name)(*args)

    return query


for _name in _STORAGE_QUERIES:
    setattr(Composite, _name, _ask_first_member(_name))
for _kernel in KERNELS.values():
    if not _kernel.storage:
        setattr(Composite, _kernel.name, _PublicMethod(_kernel))
