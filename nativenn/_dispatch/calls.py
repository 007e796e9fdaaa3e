"""Calls of public methods as data, for code that passes them on, repeats them or prints them."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, get_args

from nativenn.traits._catalog import OPERATIONS
from nativenn.traits.backend import Backend, T

Arguments = dict[str, Any]
"""A call's arguments by name. Those left at their defaults may be missing."""

STORAGE = (
    "empty",
    "zeros",
    "asarray",
    "to_numpy",
    "load",
    "fill_scalar",
    "fill_random",
    "resize_buffer",
)
METHODS: dict[str, type[Backend[Any]]] = {**dict.fromkeys(STORAGE, Backend), **OPERATIONS}
"""The class that defines each public method that makes or changes a tensor."""

FUNCTION = "function"
"""Takes the place of a method's name in a call of a kernel that is no trait's."""

_WRITTEN = {
    "adam_step": ("dst", "moms", "vels", "max_vels"),
    "sgd_step": ("dst", "velocity"),
    "cross_entropy": ("grad",),
    "lstm": ("out", "saved"),
    "gru": ("out", "saved"),
}


def _function(self: object, inputs: tuple[T, ...], *, out: T) -> None:
    """The signature of `FUNCTION`."""


@cache
def signature(op: str) -> inspect.Signature:
    """Return a public method's signature, without ``self``."""
    whole = inspect.signature(_function if op == FUNCTION else getattr(METHODS[op], op))
    return whole.replace(parameters=list(whole.parameters.values())[1:])


def named(op: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Arguments:
    """Return the arguments of ``op(*args, **kwargs)`` by name."""
    try:
        return dict(signature(op).bind(*args, **kwargs).arguments)
    except TypeError as error:
        raise TypeError(f"{op}: {error}") from None


def with_defaults(op: str, arguments: Arguments) -> Arguments:
    """Return ``arguments`` with a value for every parameter."""
    parameters = signature(op).parameters
    return {name: arguments.get(name, p.default) for name, p in parameters.items()}


def call_of(backend: Backend[Any], op: str, arguments: Arguments) -> Callable[[], Any]:
    """Return a function that makes the call, passing by position what has no default."""
    keywords = dict(arguments)
    positional = [keywords.pop(name) for name in _required(op)]
    return partial(getattr(backend, op), *positional, **keywords)


def invoke(backend: Backend[Any], op: str, arguments: Arguments) -> Any:
    """Make the call."""
    return call_of(backend, op, arguments)()


def map_tensors(op: str, arguments: Arguments, change: Callable[[str, Any], Any]) -> Arguments:
    """Replace each tensor with ``change(label, tensor)``. Labels look like ``x`` or ``out[1]``."""
    changed = dict(arguments)
    for name in _tensor_parameters(op):
        value = arguments.get(name)
        if isinstance(value, (tuple, list)):
            changed[name] = tuple(
                None if t is None else change(f"{name}[{i}]", t) for i, t in enumerate(value)
            )
        elif value is not None:
            changed[name] = change(name, value)
    return changed


def tensors(op: str, arguments: Arguments) -> dict[str, Any]:
    """Return a call's tensors by label."""
    found: dict[str, Any] = {}
    map_tensors(op, arguments, found.__setitem__)
    return found


def settings(op: str) -> list[str]:
    """Return the names of a method's optional arguments that are not tensors."""
    others = {*_required(op), *_tensor_parameters(op)}
    return [name for name in signature(op).parameters if name not in others]


def is_written(op: str, label: str) -> bool:
    """Say whether ``op`` writes the tensor with this label."""
    return label.partition("[")[0] in _WRITTEN.get(op, ("dst", "out"))


def returned(result: Any) -> dict[str, Any]:
    """Label what a call returned: its tensors as ``out``, and a float as ``loss``."""
    if isinstance(result, tuple):
        return {f"out[{i}]": t for i, t in enumerate(result)}
    if result is None:
        return {}
    return {
        "out" if hasattr(result, "reshape") and not isinstance(result, float) else "loss": result
    }


def describe(op: str, arguments: Arguments) -> str:
    """Write a call on one line, with the type and shape of each array in place of its values."""
    return f"{op}({', '.join(f'{name}={_brief(value)}' for name, value in arguments.items())})"


def _brief(value: Any) -> str:
    if getattr(value, "ndim", None) is not None and hasattr(value, "base"):
        return f"{value.dtype}{tuple(value.shape)}"
    if isinstance(value, (tuple, list)):
        text = f"({', '.join(map(_brief, value))}{',' * (len(value) == 1)})"
        return text if len(text) < 200 else f"{text[:200]}...)"
    return repr(value).partition(" at 0x")[0]


@cache
def _required(op: str) -> tuple[str, ...]:
    parameters = signature(op).parameters.values()
    return tuple(p.name for p in parameters if p.kind != p.KEYWORD_ONLY and p.default is p.empty)


@cache
def _tensor_parameters(op: str) -> tuple[str, ...]:
    def mentions_tensor(annotation: object) -> bool:
        return annotation is T or any(map(mentions_tensor, get_args(annotation)))

    return tuple(n for n, p in signature(op).parameters.items() if mentions_tensor(p.annotation))
