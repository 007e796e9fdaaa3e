"""Going straight to a hook, for callers whose arguments are known to be right."""

from collections.abc import Callable
from functools import partial
from typing import Any

from nativenn._dispatch.composite import Composite
from nativenn._dispatch.kernel_call import BoundCall, Cell, KernelCall
from nativenn._dispatch.owners import must_take_apart
from nativenn.traits._kernel import HOOKS
from nativenn.traits.backend import Backend, Unsupported


def bind(backend: Backend[Any], call: KernelCall) -> BoundCall:
    """Return a function that makes ``call`` on its tensors' present values, with no checks."""
    require_trait(backend, call)
    bound = route(backend, call)
    return bound if call.result is None else StoredResult(bound, call.result)


def binder(backend: Backend[Any], call: KernelCall) -> Callable[..., BoundCall]:
    """Return a function that binds calls like ``call``, given their arguments. None is a cell."""
    require_trait(backend, call)
    if isinstance(backend, Composite) or must_take_apart(backend, call):
        hook, operation = call.hook, call.operation
        return lambda *args: route(backend, KernelCall(hook, *args, operation=operation))
    return partial(partial, getattr(backend, call.hook))


def require_trait(backend: Backend[Any], call: KernelCall) -> None:
    """Name the trait of ``call`` if the backend lacks it."""
    trait = HOOKS[call.hook].kernel.trait
    if not isinstance(backend, trait):
        raise Unsupported(f"the {backend.name} backend lacks the trait {trait.__name__}")


def route(backend: Backend[Any], call: KernelCall) -> BoundCall:
    """Return a function that makes ``call`` on a backend with its trait, and returns its result."""
    if isinstance(backend, Composite):
        return backend._intercept(call)
    if must_take_apart(backend, call):
        return with_args(partial(HOOKS[call.hook].default, backend), call)
    return with_args(getattr(backend, call.hook), call)


def with_args(function: Callable[..., object], call: KernelCall) -> BoundCall:
    """Return a function that calls ``function`` with the arguments of ``call``."""
    if Cell not in map(type, call.args):
        return partial(function, *call.args)
    cells = [(i, arg) for i, arg in enumerate(call.args) if isinstance(arg, Cell)]
    args = list(call.args)

    def read_cells_and_call() -> object:
        for i, cell in cells:
            args[i] = cell.value
        return function(*args)

    return read_cells_and_call


class StoredResult:
    """A bound call that puts the number which it returns in a cell."""

    def __init__(self, bound: Callable[[], Any], cell: Cell) -> None:
        self.bound, self._cell = bound, cell

    def __call__(self) -> None:
        self._cell.value = float(self.bound())
