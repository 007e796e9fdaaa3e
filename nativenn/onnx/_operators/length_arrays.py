"""Small values that follow from free lengths, such as a shape."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import FLOAT32, Shape
from nativenn._lengths import Length, fixed, smaller, symbols_in

_FLOAT32_RANGE = float(np.finfo(FLOAT32).tiny), float(np.finfo(FLOAT32).max)
# Veltkamp's factor, which splits the 53 bits of a Python float into float32's 24 and the rest.
_SPLITTER = 2.0**29 + 1


@dataclass(frozen=True, eq=False)
class LengthArray:
    """Stands for an array of which some entries are a `Length`. NumPy fixes those if it reads it.

    Each entry has exactly the value that ``dtype`` would hold. A boolean is 0 or 1.
    """

    entries: tuple[Any, ...]
    shape: Shape
    dtype: np.dtype[Any]

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of entries."""
        return len(self.entries)

    def item(self) -> Any:
        """Return the only entry."""
        if self.size != 1:
            raise ValueError(f"it needs one number, but has {self.size}")
        return self.entries[0]

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray[Any]:
        return np.array(fixed(self.entries), self.dtype).reshape(self.shape)


def array_of(entries: Iterable[Any], shape: Shape, dtype: np.dtype[Any]) -> Any:
    """Return these entries as a `LengthArray`, or as NumPy's array if none is a length."""
    entries = tuple(entries)
    if symbols_in(entries):
        return LengthArray(entries, shape, dtype)
    return np.array(entries, dtype).reshape(shape)


def entries_of(array: Any) -> list[Any]:
    """Return the entries of an array or a `LengthArray`, in order."""
    return list(array.entries) if type(array) is LengthArray else array.reshape(-1).tolist()


def whole_if_exact(number: Any) -> Any:
    """Return a whole float as an ``int``, with which the formulas of lengths simplify."""
    is_whole = type(number) is float and number.is_integer() and abs(number) <= 2**24
    return int(number) if is_whole else number


def held_by(dtype: np.dtype[Any], number: Any) -> Any:
    """Return a number as this type holds it, by a formula that rounds as the type does.

    Where there is no such formula, as for an integer that wraps around, the lengths are fixed.
    """
    if isinstance(number, Length):
        is_whole = type(number.value) is int
        if dtype.kind == "b":
            return smaller(abs(number), 1) if is_whole else int(number != 0)
        if dtype.kind in "iu":
            whole = number if is_whole else _truncated(number)
            if np.iinfo(dtype).min <= whole <= np.iinfo(dtype).max:
                return whole
        elif is_whole:
            if abs(number) <= 2 ** (np.finfo(dtype).nmant + 1):
                return number
        elif dtype != FLOAT32:
            return number
        elif _FLOAT32_RANGE[0] <= abs(number) <= _FLOAT32_RANGE[1] or number == 0:
            scaled = number * _SPLITTER
            return scaled - (scaled - number)
    number = fixed(number)
    if type(number) is int and dtype.kind in "iu":
        number %= 2**64
    return np.array(number).astype(dtype).item()


def _truncated(number: Any) -> int:
    return math.floor(number) if number >= 0 else math.ceil(number)  # type: ignore[no-any-return]
