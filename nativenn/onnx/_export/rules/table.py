"""The table of rules, by the name of the function or the operation."""

from collections.abc import Callable
from typing import Any, TypeVar

from nativenn._arguments import is_sequence
from nativenn.onnx._export.varying import Symbol, fixed

_Rule = TypeVar("_Rule", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}


def rule(function: _Rule) -> _Rule:
    """Enter a rule under its own name."""
    RULES[function.__name__.strip("_")] = function
    return function


def axes_of(x: Symbol, axis: Any) -> list[int]:
    """Return one axis, several, or for ``None`` all, counted from the front."""
    given = range(x.ndim) if axis is None else fixed(axis) if is_sequence(axis) else [fixed(axis)]
    return [int(i) % x.ndim for i in given]
