"""`Length`: a number that knows its formula, as traced code sees it."""

import numbers
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

import numpy as np

_Number = TypeVar("_Number", int, float)

_BY_FORMULA = ContextVar("by_formula", default=False)


class LengthOwner(Protocol):
    """What a length asks of the trace that it belongs to."""

    def compute(self, op: str, a: Any, b: Any) -> Any: ...

    def compare(self, op: str, a: Any, b: Any) -> bool: ...

    def fix(self, length: "Length") -> Any: ...

    def readings_before(self, symbols: int) -> int: ...


def _operand(value: object) -> object:
    """Return a number that keeps a formula free, or else ``None``."""
    if type(value) is int or type(value) is float or isinstance(value, Length):
        return value
    return value.item() if isinstance(value, (np.int64, np.float64)) else None


def _arithmetic(op: str) -> tuple[Callable[["Length", Any], Any], ...]:
    def forward(self: "Length", other: Any) -> Any:
        if type(other) is int:
            return self.scope.compute(op, self, other)
        number = _operand(int(other) if type(other) is bool else other)
        return NotImplemented if number is None else self.scope.compute(op, self, number)

    def reflected(self: "Length", other: Any) -> Any:
        number = _operand(int(other) if type(other) is bool else other)
        return NotImplemented if number is None else self.scope.compute(op, number, self)

    return forward, reflected


def _comparison(op: str) -> Callable[["Length", Any], Any]:
    def compare(self: "Length", other: Any) -> Any:
        number = _operand(int(other) if type(other) is bool else other)
        return NotImplemented if number is None else self.scope.compare(op, self, number)

    return compare


def _fixing(function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(self: "Length", *others: Any) -> Any:
        return function(self.scope.fix(self), *others)

    return apply


def _fixing_both_ways(function: Callable[[Any, Any], Any]) -> tuple[Callable[..., Any], ...]:
    return _fixing(function), _fixing(lambda own, other: function(other, own))


class Length:
    """The length of an axis that may vary, or a number that follows from such lengths.

    A traced function finds one in ``x.shape`` in place of an ``int``. ``+ - * / // % **``, ``min``,
    ``max``, ``math.floor``, ``math.ceil`` and arithmetic with tensors keep it free. A comparison
    answers for its present ``value``, and the plan then serves the shapes that give that answer.
    Any other use, such as ``int``, ``range``, ``len(x)`` or NumPy, fixes it: the plan serves that
    value alone, and another is traced anew.
    """

    __slots__ = ("_index", "_symbols", "formula", "scope", "value")

    def __init__(
        self, scope: LengthOwner, index: int, value: Any, formula: tuple[Any, ...], symbols: int
    ) -> None:
        self.scope, self.value = scope, value
        self.formula = formula
        """``("axis", number)`` or ``("read", number)``, or else an operator with its operands."""
        self._index = index
        self._symbols = symbols

    __add__, __radd__ = _arithmetic("+")
    __sub__, __rsub__ = _arithmetic("-")
    __mul__, __rmul__ = _arithmetic("*")
    __truediv__, __rtruediv__ = _arithmetic("/")
    __floordiv__, __rfloordiv__ = _arithmetic("//")
    __mod__, __rmod__ = _arithmetic("%")
    __pow__, __rpow__ = _arithmetic("**")

    __eq__, __ne__ = _comparison("=="), _comparison("!=")
    __lt__, __le__ = _comparison("<"), _comparison("<=")
    __gt__, __ge__ = _comparison(">"), _comparison(">=")

    def __bool__(self) -> bool:
        return self.scope.compare("!=", self, 0)

    def __pos__(self) -> "Length":
        return self

    def __neg__(self) -> Any:
        return self.scope.compute("*", self, -1)

    def __abs__(self) -> Any:
        return self.scope.compute("max", self, -self)

    def __floor__(self) -> Any:
        return self.scope.compute("floor", self, 0)

    def __ceil__(self) -> Any:
        return -self.scope.compute("floor", -self, 0)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    __index__, __int__, __float__ = _fixing(operator.index), _fixing(int), _fixing(float)
    __trunc__, __round__, __invert__ = _fixing(int), _fixing(round), _fixing(operator.invert)
    __repr__, __format__ = _fixing(repr), _fixing(format)
    __and__, __rand__ = _fixing_both_ways(operator.and_)
    __or__, __ror__ = _fixing_both_ways(operator.or_)
    __xor__, __rxor__ = _fixing_both_ways(operator.xor)
    __lshift__, __rlshift__ = _fixing_both_ways(operator.lshift)
    __rshift__, __rrshift__ = _fixing_both_ways(operator.rshift)

    def bit_length(self) -> int:
        """As ``int.bit_length``, which fixes the length."""
        return int.bit_length(self.scope.fix(self))

    def __hash__(self) -> int:
        return id(self) if _BY_FORMULA.get() else hash(self.scope.fix(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self.value), (self.scope.fix(self),)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self.scope.fix(self), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """Hand NumPy a Python number, which unlike an array never widens the other operand."""
        plain = [x.scope.fix(x) if isinstance(x, Length) else x for x in inputs]
        return getattr(ufunc, method)(*plain, **options)


class WholeLength(Length):
    """A `Length` whose value is an ``int``."""

    __slots__ = ()


numbers.Real.register(Length)
numbers.Integral.register(WholeLength)


def present(number: _Number) -> _Number:
    """Return a number's present value, without a condition. Nothing may depend on it but words."""
    return number.value if isinstance(number, Length) else number


def smaller(a: _Number, b: _Number) -> _Number:
    """As ``min``, but with a formula that holds whichever of the two is smaller."""
    return _extreme("min", a, b)


def larger(a: _Number, b: _Number) -> _Number:
    """As ``max``, but with a formula that holds whichever of the two is larger."""
    return _extreme("max", a, b)


def _extreme(op: str, a: _Number, b: _Number) -> _Number:
    for number in a, b:
        if isinstance(number, Length):
            return number.scope.compute(op, a, b)
    return min(a, b) if op == "min" else max(a, b)


@contextmanager
def hashing_by_formula() -> Iterator[None]:
    """Let lengths be keys without being fixed. Only equal formulas then find each other.

    That suits the passes, for which a missed match is only a missed saving.
    """
    token = _BY_FORMULA.set(True)
    try:
        yield
    finally:
        _BY_FORMULA.reset(token)
