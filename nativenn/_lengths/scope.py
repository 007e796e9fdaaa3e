"""The lengths of one trace: their formulas, and the conditions that the trace has relied on."""

import math
import operator
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from nativenn._frames import is_called_by_us, users_line
from nativenn._lengths import polynomials
from nativenn._lengths.length import Length, WholeLength
from nativenn._lengths.polynomials import Polynomial

Number = Length | int | float

_FOLDER = os.path.dirname(__file__) + os.sep
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    "min": min,
    "max": max,
    "floor": lambda number, unused: math.floor(number),
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}


class Condition(NamedTuple):
    """``left op right``, which was true when the code at ``line`` asked."""

    op: str
    left: Number
    right: Number
    line: str
    fixes: bool = False
    """Whether the code took ``left`` for a plain number, rather than comparing it."""


class _Evaluation(NamedTuple):
    """Computes the value at the place ``result``, or tests a condition if that is ``None``."""

    result: int | None
    function: Callable[[Any, Any], Any]
    left: int
    right: int


def _follow(steps: list[_Evaluation], values: list[Any]) -> bool:
    """Compute these steps' results in ``values``, and say whether their conditions hold."""
    try:
        for result, function, left, right in steps:
            value = function(values[left], values[right])
            if result is not None:
                values[result] = value
            elif not value:
                return False
    except (ArithmeticError, ValueError):
        return False  # A new trace gives the error its place in the user's code.
    return True


class Reading(NamedTuple):
    """Lengths that a plan reads from a tensor's values while it runs."""

    key: Hashable
    """What names the same reading in another trace of the function."""
    places: range
    first_bit: int
    """The symbol of its first length. Those of the others follow."""
    steps: list[_Evaluation]
    """The formulas and conditions that depend on it, and on no later one."""

    def enter(self, numbers: Sequence[Any], values: list[Any]) -> bool:
        """Put these numbers and their formulas in ``values``, unless they break a condition."""
        if len(numbers) != len(self.places):
            return False
        values[self.places.start : self.places.stop] = numbers
        return _follow(self.steps, values)


class LengthScope:
    """Makes the lengths of a trace, and then finds their values for other shapes.

    Equal formulas are one object. Once the scope is closed, its lengths are plain numbers to users'
    code, and an error in ours, where the value would be that of another run.
    """

    def __init__(self, values: Sequence[int]) -> None:
        """``values`` has the present length of each free axis."""
        self.conditions: list[Condition] = []
        self.listener: Callable[[Condition], object] | None = None
        """If set, it hears of each condition every time that it is relied on."""
        self._closed = False
        self._values: list[Any] = []
        self._steps: list[_Evaluation] = []
        self._fixed: dict[int, int] = {}
        self._polynomials: dict[int, Polynomial] = {}
        self._non_negative: set[int] = set()
        self._lengths: dict[Hashable, Number] = {}
        self._answers: dict[Hashable, tuple[bool, Condition | None]] = {}
        self.axes = [self._new(n, ("axis", i), 1 << i, None) for i, n in enumerate(values)]
        self._non_negative.update(range(len(values)))
        self.readings: list[Reading] = []
        self._readings_by_bit_length = [0] * (len(values) + 1)

    def read(self, key: Hashable, numbers: Sequence[Any], signed: bool) -> list[Any]:
        """Return a new length for each of these present values, which come from a tensor."""
        start, first_bit = len(self._values), 1 << len(self._readings_by_bit_length) - 1
        self.readings.append(Reading(key, range(start, start + len(numbers)), first_bit, []))
        self._readings_by_bit_length += [len(self.readings)] * len(numbers)
        if not signed:
            self._non_negative.update(self.readings[-1].places)
        return [
            self._new(n, ("read", start + i), first_bit << i, None) for i, n in enumerate(numbers)
        ]

    def readings_before(self, symbols: int) -> int:
        """Return how many readings must have been made for these symbols to be known."""
        return self._readings_by_bit_length[symbols.bit_length()]

    def close(self) -> None:
        """End the trace."""
        self._closed, self.listener = True, None
        self._lengths, self._answers, self._polynomials = {}, {}, {}

    def evaluate(self, axes: Sequence[int]) -> list[Any] | None:
        """Return the lengths' values for other free axes, unless those break a condition.

        What depends on a reading is left to `Reading.enter`.
        """
        for axis, value in self._fixed.items():
            if axes[axis] != value:
                return None
        values = [*axes, *self._values[len(axes) :]]
        return values if _follow(self._steps, values) else None

    def compute(self, op: str, a: Number, b: Number) -> Number:
        """Return ``a op b``, of which at least one is a length of this scope."""
        if not self._owns(a, b):
            return self._apply_outside(op, a, b, self.compute)  # type: ignore[no-any-return]
        if op in ("//", "%") and isinstance(b, Length):
            self.compare("!=", b, 0)
        if op == "**":
            self._keep_type_of_power(a, b)
        key = op, _key(a), _key(b)
        if key not in self._lengths:
            self._lengths[key] = self._derive(op, a, b)
        return self._lengths[key]

    def compare(self, op: str, a: Number, b: Number) -> bool:
        """Answer ``a op b`` for the present values, and record that as a condition."""
        if not self._owns(a, b):
            return bool(self._apply_outside(op, a, b, self.compare))
        key = op, _key(a), _key(b)
        if key not in self._answers:
            answer = bool(_OPERATORS[op](_value(a), _value(b)))
            holding = op if answer else _OPPOSITES[op]
            is_known = self._always_holds(holding, a, b)
            self._answers[key] = answer, None if is_known else self._require(holding, a, b)
        answer, condition = self._answers[key]
        if condition is not None and self.listener is not None:
            self.listener(condition._replace(line=users_line()))
        return answer

    def fix(self, length: Length) -> Any:
        """Return a length as a plain number, which the plan then requires it to be."""
        if self._closed:
            self._refuse_our_use()
            return length.value
        key = "fix", length._index
        if key not in self._answers:
            self._answers[key] = True, self._require("==", length, length.value, fixes=True)
        condition = self._answers[key][1]
        if condition is not None and self.listener is not None:
            self.listener(condition._replace(line=users_line()))
        return length.value

    def _owns(self, a: Number, b: Number) -> bool:
        if self._closed:
            return False
        return getattr(a, "scope", self) is self and getattr(b, "scope", self) is self

    def _apply_outside(self, op: str, a: Any, b: Any, again: Callable[..., Any]) -> Any:
        """Take the lengths of another trace, or of one that has ended, for plain numbers."""
        a, b = (
            x.scope.fix(x) if isinstance(x, Length) and (self._closed or x.scope is not self) else x
            for x in (a, b)
        )
        return _OPERATORS[op](a, b) if self._closed else again(op, a, b)

    def _refuse_our_use(self) -> None:
        if is_called_by_us(_FOLDER):
            raise RuntimeError(
                "a Length is used after its trace has ended, when the axis may have another "
                "length; keep int(length) in place of it"
            )

    def _keep_type_of_power(self, base: Number, exponent: Number) -> None:
        """Record the signs that decide whether a power is whole, a float or complex."""
        if type(_value(exponent)) is int and isinstance(exponent, Length):
            self.compare(">=", exponent, 0)
        elif type(_value(exponent)) is float and isinstance(base, Length):
            self.compare(">=", base, 0)

    def _derive(self, op: str, a: Number, b: Number) -> Number:
        value = _OPERATORS[op](_value(a), _value(b))
        p, q = self._polynomial(a), self._polynomial(b)
        if op in ("min", "max") and type(_value(a)) is not type(_value(b)):
            # Which of the two it is decides the type, so no one formula serves both.
            return a if self.compare("<=" if op == "min" else ">=", a, b) else b
        polynomial = None if p is None or q is None else self._simplified(op, p, q)
        symbols = getattr(a, "_symbols", 0) | getattr(b, "_symbols", 0)
        if polynomial is not None:
            if polynomial.keys() <= {()}:
                return polynomial.get((), 0)
            known = self._lengths.get(frozenset(polynomial.items()))
            # A reading may have cancelled out of an equal formula, which still has to wait for it.
            if isinstance(known, Length) and not (known._symbols & ~symbols) >> len(self.axes):
                return known
        left, right = self._place(a), self._place(b)
        formula = (op, a) if op == "floor" else (op, a, b)
        length = self._new(value, formula, symbols, polynomial)
        self._steps_for(symbols).append(_Evaluation(length._index, _OPERATORS[op], left, right))
        if p is not None and q is not None and self._is_never_negative(op, p, q):
            self._non_negative.add(length._index)
        return length

    def _simplified(self, op: str, p: Polynomial, q: Polynomial) -> Polynomial | None:
        """Return the polynomial of ``p op q``, or ``None`` if that is a new atom."""
        if op in ("+", "-"):
            return polynomials.add(p, q, 1 if op == "+" else -1)
        if op == "*":
            return polynomials.multiply(p, q)
        if op in ("//", "%"):
            quotient = polynomials.exact_quotient(p, q)
            return quotient if op == "//" or quotient is None else {}
        if op in ("min", "max"):
            for low, high in (p, q), (q, p):
                if self._is_at_least(polynomials.add(high, low, -1), 0):
                    return low if op == "min" else high
        return p if op == "floor" else None

    def _is_never_negative(self, op: str, p: Polynomial, q: Polynomial) -> bool:
        left, right = self._is_at_least(p, 0), self._is_at_least(q, 0)
        if op == "max":
            return left or right
        return right if op == "%" else op in ("min", "//") and left and right

    def _always_holds(self, op: str, a: Number, b: Number) -> bool:
        p, q = self._polynomial(a), self._polynomial(b)
        if p is None or q is None:
            return False
        above, below = polynomials.add(p, q, -1), polynomials.add(q, p, -1)
        if op == "==":
            return not above
        if op == "!=":
            return self._is_at_least(above, 1) or self._is_at_least(below, 1)
        return self._is_at_least(above if ">" in op else below, 0 if "=" in op else 1)

    def _is_at_least(self, p: Polynomial, least: int) -> bool:
        return polynomials.is_at_least(p, least, self._non_negative)

    def _require(self, op: str, a: Number, b: Number, fixes: bool = False) -> Condition:
        if op == "==" and isinstance(a, Length) and a._index < len(self.axes) and type(b) is int:
            self._fixed[a._index] = b
        else:
            steps = self._steps_for(getattr(a, "_symbols", 0) | getattr(b, "_symbols", 0))
            steps.append(_Evaluation(None, _OPERATORS[op], self._place(a), self._place(b)))
        self.conditions.append(Condition(op, a, b, users_line(), fixes))
        return self.conditions[-1]

    def _steps_for(self, symbols: int) -> list[_Evaluation]:
        count = self.readings_before(symbols)
        return self.readings[count - 1].steps if count else self._steps

    def _new(
        self, value: Any, formula: tuple[Any, ...], symbols: int, polynomial: Polynomial | None
    ) -> Length:
        index = len(self._values)
        self._values.append(value)
        if type(value) is not int:
            return Length(self, index, value, formula, symbols)
        length = WholeLength(self, index, value, formula, symbols)
        self._polynomials[index] = polynomial or {(index,): 1}
        self._lengths[frozenset(self._polynomials[index].items())] = length
        return length

    def _place(self, number: Number) -> int:
        if isinstance(number, Length):
            return number._index
        self._values.append(number)
        return len(self._values) - 1

    def _polynomial(self, number: Number) -> Polynomial | None:
        if isinstance(number, Length):
            return self._polynomials.get(number._index)
        return polynomials.constant(number) if isinstance(number, int) else None


def _value(number: Number) -> Any:
    return number.value if isinstance(number, Length) else number


def _key(number: Number) -> Hashable:
    """Tell a length from a number, and 1 from 1.0."""
    if type(number) is int:
        return number
    return (number._index,) if isinstance(number, Length) else repr(number)
