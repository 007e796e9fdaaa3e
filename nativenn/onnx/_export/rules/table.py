"""The table of rules, by the name of the function or the operation."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from nativenn._arguments import is_sequence
from nativenn.onnx._export.builder import Symbol

_Rule = TypeVar("_Rule", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}

BROADCASTS: dict[str, Callable[..., Sequence[Any]]] = {}
"""For a function that broadcasts, what gives its result's first axes, given its arguments."""


def rule(function: _Rule) -> _Rule:
    """Enter a rule under its own name."""
    RULES[function.__name__.strip("_")] = function
    return function


def axes_of(x: Symbol, axis: Any) -> list[int]:
    """Return one axis, several, or for ``None`` all, counted from the front."""
    given = range(x.ndim) if axis is None else axis if is_sequence(axis) else [axis]
    return [int(i) % x.ndim for i in given]
