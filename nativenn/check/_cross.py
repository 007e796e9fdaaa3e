"""Running every call on two backends."""

import copy
from typing import Any

import numpy as np

from nativenn._dispatch.calls import Arguments, describe, invoke, is_written, map_tensors, tensors
from nativenn._dispatch.composite import TALLY_LOCK, Composite
from nativenn._dispatch.registry import get_backend
from nativenn.check._compare import Expectation, Mismatch, Verdict, collect, evaluate
from nativenn.traits import Backend
from nativenn.traits._catalog import TRAITS


class CrossCheck(Composite):
    """A backend that runs each call on ``primary`` and on ``oracle``, and compares the results.

    It has the traits that both have, and the tensors and results of ``primary``. The oracle gets
    copies of the same inputs, so errors do not build up from call to call, and `Mismatch` names the
    first operation whose results differ by more than rounding explains.
    """

    calls: int
    """How many calls have been compared."""
    worst_share: float
    """The largest share of its bound that any element's difference has used, from 0 to 1."""
    worst_operation: str | None
    """The operation that used it, or ``None`` while all results have been equal."""

    def __init__(
        self,
        primary: str | Backend[Any] | type[Backend[Any]],
        oracle: str | Backend[Any] | type[Backend[Any]] = "reference",
    ) -> None:
        members = (get_backend(primary), get_backend(oracle))
        super().__init__(members, (t for t in TRAITS if all(isinstance(m, t) for m in members)))
        self.calls, self.worst_share, self.worst_operation = 0, 0.0, None

    def report(self) -> str:
        """Say in one line how far apart the two backends have been."""
        primary, oracle = self._members
        text = f"{primary.name} agrees with {oracle.name} on {self.calls} calls"
        if self.worst_operation is None:
            return f"{text}, exactly"
        share = f"{self.worst_share:.1%}"
        return f"{text}; the largest difference, in {self.worst_operation}, is {share} of its bound"

    def _run(self, op: str, arguments: Arguments) -> Any:
        primary, oracle = self._members
        # What is not a tensor goes through as it is, for the primary's checks to refuse.
        before = map_tensors(
            op, arguments, lambda _, t: np.array(self.to_numpy(t)) if self._is_tensor(t) else t
        )
        if "rng" in before:
            before["rng"] = copy.deepcopy(before["rng"])
        if "data" in before:
            before["data"] = np.array(self.to_numpy(self.asarray(before["data"])))
        result = invoke(primary, op, arguments)
        got = collect(primary, op, arguments, result)
        expectation = Expectation(op, before, evaluate(oracle, op, before), precise=False)
        verdict = self._changed_input(op, arguments, before) or expectation.judge(got)
        if verdict.problem:
            lines = [
                f"{op}: {primary.name} differs from {oracle.name}, after {self.calls} calls agreed",
                f"call: {describe(op, before)}",
                f"{verdict.problem}: {verdict.detail}",
            ]
            raise Mismatch(
                "\n  ".join(lines + [f"pattern: {verdict.pattern}"] * bool(verdict.pattern))
            )
        with TALLY_LOCK:
            self.calls += 1
            if verdict.share > self.worst_share:
                self.worst_share, self.worst_operation = verdict.share, op
        return result

    def _changed_input(self, op: str, arguments: Arguments, before: Arguments) -> Verdict | None:
        now, old = tensors(op, arguments), tensors(op, before)
        written = [t for label, t in now.items() if is_written(op, label)]
        for label, t in now.items():
            if any(t is other or self._overlaps(t, other) for other in written):
                continue
            if self.to_numpy(t).tobytes() != old[label].tobytes():
                return Verdict(problem="changed input", detail=f"{label} has other values now")
        return None
