"""Recording what a public method makes of a call, so that `_shortcut` can repeat it unchecked.

The trait's own method runs on a stand-in for the backend. So the checks are written once, on the
trait, and a new operation gets its shortcut with no further work.
"""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import Shape
from nativenn.backends.native.runtime import _shortcut
from nativenn.traits._kernel import HOOKS, KERNELS, Kernel

_Class = TypeVar("_Class", bound=type)

# A signature holds what these ask about a tensor, unless a subclass asks something else.
_QUERIES = ("_is_tensor", "_is_contiguous", "_is_writable", "_overlaps", "_are_plain")


class Recipe(NamedTuple):
    """How to make a call's hook call. A slot numbers the call's tensors, and then the steps."""

    limits: tuple[tuple[int, int], ...]
    """The slots of labels or indices, each with the number that they must lie below."""
    steps: tuple[tuple[int, Any, Any], ...]
    hook: str
    arguments: tuple[int, ...]
    """The slots of the hook's arguments."""
    result: int | None
    """The slot to return, or ``None`` for the float that the hook returns."""
    backend_type: type


def with_shortcuts(cls: _Class) -> _Class:
    """Give each operation of a class of backends a shortcut past its checks."""
    for name, kernel in KERNELS.items():
        if kernel.hook in HOOKS and issubclass(cls, kernel.trait):
            method = _shortcut.shortcut(kernel.method, partial(_record, cls, kernel))
            setattr(cls, name, update_wrapper(method, kernel.method, updated=()))
    return cls


def _record(
    base: type,
    kernel: Kernel,
    backend: object,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    tensors: list[NDArray[Any]],
) -> Recipe | None:
    """Return the recipe for calls of this signature, if there is one. No kernel runs."""
    if any(getattr(type(backend), query) is not getattr(base, query) for query in _QUERIES):
        return None
    recorder = _RecordingBackend(backend, tensors)
    try:
        # An array that stands for a setting, such as a shape, is read for its values.
        if len(kernel.tensors(kernel.named(args, kwargs))) != len(tensors):
            return None
        result = kernel.method(recorder, *args, **kwargs)
        return recorder.recipe(result)
    except (_NotRepeatable, TypeError, ValueError):
        return None  # If the call is wrong, the method itself says so next.


class _NotRepeatable(Exception):
    """The method did more than check, allocate, reshape and call one hook."""


class _RecordingBackend:
    """Stands in for a backend, and notes what a public method does with it."""

    def __init__(self, backend: object, tensors: list[NDArray[Any]]) -> None:
        self._backend = backend
        self._values: list[Any] = list(tensors)
        self._steps: list[tuple[int, Any, Any]] = []
        self._limits: list[tuple[int, int]] = []
        self._calls: list[tuple[str, tuple[int, ...]]] = []

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name in _QUERIES:
            query: Callable[..., bool] = getattr(self._backend, name)
            return query
        if name in HOOKS:
            return partial(self._note_call, name)
        raise _NotRepeatable

    def recipe(self, result: object) -> Recipe:
        """Return what has been recorded, given what the method returned."""
        if len(self._calls) != 1:
            raise _NotRepeatable
        hook, arguments = self._calls[0]
        slot = None if isinstance(result, float) else self._slot_of(result)
        limits, steps = tuple(self._limits), tuple(self._steps)
        return Recipe(limits, steps, hook, arguments, slot, type(self._backend))

    def _empty(self, shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
        t = np.empty(shape, dtype)
        self._add_step(t, _shortcut.ALLOCATE, shape, dtype)
        return t

    def _first_outside(self, positions: NDArray[Any], limit: int) -> None:
        self._limits.append((self._slot_of(positions), limit))

    def _note_call(self, hook: str, *args: object) -> float:
        self._calls.append((hook, tuple(map(self._slot_of, args))))
        return 0.0

    def _slot_of(self, value: object) -> int:
        """Return the slot that holds ``value``, and add the steps that make it."""
        for slot, known in enumerate(self._values):
            if known is value:
                return slot
        if isinstance(value, np.ndarray):
            return self._add_step(value, _shortcut.RESHAPE, self._source_of(value), value.shape)
        if type(value) is tuple and _holds_arrays(value):
            return self._add_step(value, _shortcut.GROUP, tuple(map(self._slot_of, value)))
        hash(value)  # This refuses a list, which its owner could change later.
        return self._add_step(value, _shortcut.CONSTANT, value)

    def _source_of(self, view: NDArray[Any]) -> int:
        """Return the slot of the tensor that ``view`` is a reshape of."""
        for slot, t in enumerate(self._values):
            if isinstance(t, np.ndarray) and _memory_of(t) == _memory_of(view):
                return slot
        raise _NotRepeatable

    def _add_step(self, value: object, kind: int, first: object, second: object = None) -> int:
        self._steps.append((int(kind), first, second))
        self._values.append(value)
        return len(self._values) - 1


def _holds_arrays(value: object) -> bool:
    if isinstance(value, tuple):
        return any(map(_holds_arrays, value))
    return isinstance(value, np.ndarray)


def _memory_of(t: NDArray[Any]) -> tuple[object, ...]:
    return t.ctypes.data, t.size, t.dtype, t.flags.c_contiguous
