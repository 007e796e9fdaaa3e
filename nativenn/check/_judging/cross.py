"""Running every call on two backends."""

from typing import Any

import numpy as np

from nativenn._arguments import choice
from nativenn._dispatch.composite import TALLY_LOCK, Composite
from nativenn._dispatch.kernel_call import BoundCall, KernelCall
from nativenn._dispatch.registry import get_backend
from nativenn.check._cases import CATALOG
from nativenn.check._cases._operation import BOUNDS
from nativenn.check._judging.compare import (
    LOOKS_LIKE_ROUNDING,
    Expectation,
    Mismatch,
    Verdict,
    collect,
    evaluate,
)
from nativenn.check._judging.tolerance import CHOICES
from nativenn.traits import Backend
from nativenn.traits._kernel import KERNELS, TRAITS, Arguments


class CrossCheck(Composite):
    """A backend that runs each call on ``primary`` and on ``oracle``, and compares the results.

    It has the traits that both have, and the tensors and results of ``primary``. The oracle gets
    copies of the same inputs, so errors do not build up from call to call, and `Mismatch` names the
    first operation whose results differ by more than rounding explains. ``bound`` and
    ``precision`` are as in `check_backend`.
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
        *,
        bound: str = "elementwise",
        precision: str | None = None,
    ) -> None:
        choice("CrossCheck", "bound", bound, BOUNDS)
        choice("CrossCheck", "precision", precision, CHOICES)
        self._normwise, self._precision = bound == "normwise", precision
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

    def _intercept(self, call: KernelCall) -> BoundCall:
        return lambda: self._run(call.kernel.name, call.public_arguments())

    def _run(self, op: str, arguments: Arguments) -> Any:
        primary, oracle = self._members
        before = snapshot(self, op, arguments)
        result = KERNELS[op].invoke(primary, arguments)
        got, want = collect(primary, op, arguments, result), evaluate(oracle, op, before)
        expectation = Expectation(CATALOG[op], before, want, False, self._normwise, self._precision)
        self._record(
            op, before, self._changed_input(op, arguments, before) or expectation.judge(got)
        )
        return result

    def _record(self, op: str, arguments: Arguments, verdict: Verdict) -> None:
        if verdict.problem:
            primary, oracle = self._members
            lines = [
                f"{op}: {primary.name} differs from {oracle.name}, after {self.calls} calls agreed",
                f"call: {KERNELS[op].describe(arguments)}",
                f"{verdict.problem}: {verdict.detail}",
            ]
            if verdict.pattern:
                lines.append(f"pattern: {verdict.pattern}")
            if verdict.rounding:
                lines.append(LOOKS_LIKE_ROUNDING)
            elif verdict.advice:
                lines.append(verdict.advice)
            raise Mismatch("\n  ".join(lines))
        with TALLY_LOCK:
            self.calls += 1
            if verdict.share > self.worst_share:
                self.worst_share, self.worst_operation = verdict.share, op

    def _changed_input(self, op: str, arguments: Arguments, before: Arguments) -> Verdict | None:
        kernel = KERNELS[op]
        now, old = kernel.tensors(arguments), kernel.tensors(before)
        written = [t for label, t in now.items() if kernel.is_written(label)]
        for label, t in now.items():
            if any(t is other or self._overlaps(t, other) for other in written):
                continue
            if self.to_numpy(t).tobytes() != old[label].tobytes():
                return Verdict(problem="changed input", detail=f"{label} has other values now")
        return None


def snapshot(backend: Backend[Any], op: str, arguments: Arguments) -> Arguments:
    """Return a call that is about to be made, with copies in NumPy of all that it may change."""
    copied = KERNELS[op].map_tensors(arguments, lambda label, t: np.array(backend.to_numpy(t)))
    if "data" in copied:
        copied["data"] = copied["data"].copy()
    return copied
