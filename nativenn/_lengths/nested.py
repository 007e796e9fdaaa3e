"""Finding the lengths in a shape, a node's options, or any such nesting of plain values."""

import dataclasses
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from nativenn._lengths.length import Length, LengthOwner, WholeLength

_Nested = TypeVar("_Nested")

_PLAIN = {int, float, bool, str, type(None), np.ndarray}


def symbols_in(value: object) -> int:
    """Return a bit for each free axis that ``value`` depends on."""
    if isinstance(value, Length):
        return value._symbols
    symbols = 0
    for part in _parts(value):
        if type(part) not in _PLAIN:
            symbols |= symbols_in(part)
    return symbols


def comes_from_values(value: object) -> bool:
    """Say whether ``value`` holds a length that is known only once a plan has read a tensor."""
    if isinstance(value, Length):
        return value.scope.readings_before(value._symbols) > 0
    return any(comes_from_values(part) for part in _parts(value) if type(part) not in _PLAIN)


def lengths_in(value: object) -> dict[int, Length]:
    """Return each length in ``value``, by its place among the values that `evaluated` takes."""
    if isinstance(value, Length):
        return {value._index: value}
    found: dict[int, Length] = {}
    for part in _parts(value):
        if type(part) not in _PLAIN:
            found |= lengths_in(part)
    return found


def evaluated(value: _Nested, values: Sequence[Any]) -> _Nested:
    """Return ``value`` with a number for each length, given `LengthScope.evaluate`'s ``values``."""
    if isinstance(value, Length):
        return values[value._index]  # type: ignore[no-any-return]
    return _replaced(value, lambda length: values[length._index])  # type: ignore[no-any-return]


def evaluated_shape(shape: tuple[Any, ...], values: Sequence[Any]) -> tuple[int, ...]:
    """As `evaluated`, and several times as quick."""
    return tuple([values[n._index] if type(n) is WholeLength else n for n in shape])


def evaluator(value: object) -> Callable[[Sequence[Any]], Any]:
    """Return `evaluated` for this one value, as a function that visits only its lengths."""
    if isinstance(value, Length):
        index = value._index
        return lambda values: values[index]
    parts = list(_parts(value))
    varying = [(i, evaluator(part)) for i, part in enumerate(parts) if lengths_in(part)]

    def evaluate(values: Sequence[Any]) -> Any:
        numbers = parts.copy()
        for i, evaluate_part in varying:
            numbers[i] = evaluate_part(values)
        return _rebuilt(value, numbers)

    return evaluate


def fixed(value: _Nested) -> _Nested:
    """Return ``value`` with each length fixed at its present value."""
    return _replaced(value, lambda length: length.scope.fix(length))  # type: ignore[no-any-return]


def require_scope(scope: LengthOwner, value: object) -> None:
    """Refuse a length in ``value`` that belongs to another trace."""
    if isinstance(value, Length) and value.scope is not scope:
        raise RuntimeError(
            "a Length is used in another trace than its own, where the axis may have another "
            "length; keep int(length) in place of it"
        )
    for part in _parts(value):
        if type(part) not in _PLAIN:
            require_scope(scope, part)


def _replaced(value: Any, number_for: Callable[[Length], Any]) -> Any:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Length):
        return number_for(value)
    old = _parts(value)
    new = [part if type(part) in _PLAIN else _replaced(part, number_for) for part in old]
    return value if all(map(operator.is_, new, old)) else _rebuilt(value, new)


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, (tuple, list)):
        return value
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, slice):
        return value.start, value.stop, value.step
    # A frozen dataclass is a value, as a window is. Any other object is left alone.
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        is_frozen = value.__dataclass_params__.frozen  # type: ignore[attr-defined]
        return [getattr(value, f.name) for f in dataclasses.fields(value)] if is_frozen else ()
    return ()


def _rebuilt(value: Any, parts: list[Any]) -> Any:
    if isinstance(value, dict):
        return dict(zip(value, parts, strict=True))
    if type(value) in (tuple, list):
        return type(value)(parts)
    return type(value)(*parts)
