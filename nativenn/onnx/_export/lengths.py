"""The lengths of an export's trace. Their comparisons are recorded, and can get other answers."""

import sys
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple

from nativenn._lengths import Condition, Length, LengthScope, evaluated, larger, present

# Each comparison as "<" or "==": whether that swaps its operands, and whether it is negated.
_NORMAL_FORMS = {
    "<": ("<", False, False),
    ">": ("<", True, False),
    ">=": ("<", False, True),
    "<=": ("<", True, True),
    "==": ("==", False, False),
    "!=": ("==", False, True),
}

Answers = Mapping[Hashable, bool]
"""The answers that a trace is to get, by the keys of their decisions."""


class Decision(NamedTuple):
    """``left op right``, on whose answer the rest of a trace may depend."""

    op: str
    left: Any
    right: Any
    answer: bool
    line: str
    is_users: bool


class ExportScope(LengthScope):
    """Tells decisions from the conditions that do not bind a file.

    A call's rule holds at every length, so no condition within it matters. Elsewhere, our own code
    checks arguments or saves time, and only a shortcut for equal lengths can be wrong for others.
    Every comparison of the user's is a decision.
    """

    def __init__(
        self, values: Sequence[int], answers: Answers, numbering: dict[Hashable, int]
    ) -> None:
        """``numbering`` is shared by all traces, so that a formula has the same key in each."""
        super().__init__(values)
        self.decisions: dict[Hashable, Decision] = {}
        self.fixes: list[Condition] = []
        self.plain_numbers: list[float] = []
        """The values that `fixes` has handed out as numbers, and not as text."""
        self.has_just_decided = False
        """Whether nothing has been computed or checked since the last decision."""
        self.asker: str | None = None
        """``"rule"`` or ``"user"`` where the call stack does not say who asks."""
        self._given, self._numbering = answers, numbering
        self._numbers: dict[int, int] = {}
        self._measurements, self._outer_error = count(), sys.exc_info()[1]
        self._heard: list[Condition] = []
        self.listener = self._hear

    def _hear(self, condition: Condition) -> None:
        (self.fixes if condition.fixes else self._heard).append(condition)

    @contextmanager
    def asked_by(self, asker: str) -> Iterator[None]:
        """Set `asker` for a while."""
        outer, self.asker = self.asker, asker
        try:
            yield
        finally:
            self.asker = outer

    def compute(self, op: str, a: Any, b: Any) -> Any:
        """The conditions of arithmetic only rule out errors, except for the sign of an exponent."""
        is_whole_power = op == "**" and type(present(a)) is type(present(b)) is int
        if is_whole_power and larger(b, 0) is not b and isinstance(b, Length):
            self.fix(b)
        with self.asked_by("rule"):
            return super().compute(op, a, b)

    def fix(self, length: Length) -> Any:
        """Only a length that is put into words can have no bearing on what is computed next."""
        if sys._getframe(1).f_locals.get("function") not in (repr, format):
            self.plain_numbers.append(length.value)
        return super().fix(length)

    def compare(self, op: str, a: Any, b: Any) -> bool:
        """Answer a decision as this trace was told to, and anything else by the present values."""
        answer = super().compare(op, a, b)
        if not self._heard:
            return answer
        line = self._heard.pop().line
        op, is_swapped, is_negated = _NORMAL_FORMS[op]
        left, right = (b, a) if is_swapped else (a, b)
        holds = answer != is_negated
        module = sys._getframe(2).f_globals.get("__name__", "")  # The frame between is `Length`'s.
        is_users = self.asker == "user" or not (self.asker or module.startswith("nativenn."))
        if is_users or sys.exc_info()[1] is self._outer_error:  # A handler only rewords an error.
            self.has_just_decided = is_users
        numbers = self._number(left), self._number(right)
        question = op, *(sorted(numbers) if op == "==" else numbers)
        key = is_users, question
        if is_users or (op == "==" and holds and not self.asker):
            holds = self._given.get(key, holds)
            self.decisions.setdefault(key, Decision(op, left, right, holds, line, is_users))
        else:  # What the user's code was told must hold for the calls that it then makes.
            holds = self._given.get((True, question), holds)
        return holds != is_negated

    def _number(self, number: Any) -> int:
        if not isinstance(number, Length):
            return self._numbering.setdefault(repr(number), len(self._numbering))
        if id(number) not in self._numbers:
            op, *operands = number.formula
            formula = op, *map(self._number, operands)
            self._numbers[id(number)] = self._numbering.setdefault(formula, len(self._numbering))
        return self._numbers[id(number)]

    def measured(self, value: int) -> Any:
        """Return a length that has no formula, so that a file must read it from a shape."""
        every_axis = (1 << len(self.axes)) - 1
        length = self._new(value, ("measured", next(self._measurements)), every_axis, None)
        self._non_negative.add(length._index)
        return length

    def read(self, key: Hashable, numbers: Sequence[Any], signed: bool) -> list[Any]:
        """A file finds a length that comes from values in the shape of the step's result."""
        return list(map(self.measured, numbers))

    def would_answer(self, axes: Sequence[int], answers: Answers) -> bool:
        """Say whether other lengths of the free axes would give these answers."""
        values = [*axes, *self._values[len(axes) :]]
        for result, function, left, right in self._steps:
            try:
                if result is not None:
                    values[result] = function(values[left], values[right])
            except (ArithmeticError, TypeError, ValueError):
                continue  # This formula may lie on the side that those lengths do not take.
        for key in answers.keys() & self.decisions.keys():
            op, left, right, _, _, is_users = self.decisions[key]
            left, right = evaluated((left, right), values)
            if is_users and answers[key] != (left == right if op == "==" else left < right):
                return False
        return True
