"""Choosing an oracle for each case, and putting the case to every variant of a backend."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nativenn._dispatch.registry import get_backend
from nativenn.check._cases import CATALOG
from nativenn.check._cases._case import SMALL, Case, fixed_cases
from nativenn.check._cases._operation import kernel_of
from nativenn.check._judging.compare import Expectation, Verdict, evaluate, widened
from nativenn.check._judging.trial import Trial
from nativenn.traits import Backend, Unsupported

# The largest `Case.effort` for code that has been added to the reference's pure Python.
_SUBCLASS_LIMIT = 300_000


@dataclass(frozen=True)
class Setup:
    """What is known about a case before the backend runs it."""

    oracle: str = ""
    call: str = ""
    skipped: str | None = None
    error: str | None = None
    """Why the case cannot be built, or why the oracle refuses it."""


class CaseRunner:
    """Runs cases in the current process."""

    def __init__(
        self,
        backend: Backend[Any],
        against: Backend[Any],
        vary: bool = True,
        normwise: bool = False,
    ) -> None:
        """Without ``vary``, the backend is run only as it is."""
        self.backend, self._normwise = backend, normwise
        self.survives_fork = backend._survives_fork and against._survives_fork
        variants = backend._variants() if vary else {backend.name: backend}
        self.variants = {label: v for label, v in variants.items() if not isinstance(v, str)}
        self.unavailable = {label: v for label, v in variants.items() if isinstance(v, str)}
        reference = get_backend("reference")
        self._slow = type(reference)
        # An oracle that the backend inherits from shares its faults, and is the last resort.
        oracles = (against, reference, get_backend("numpy"))
        self._oracles = sorted(oracles, key=lambda oracle: isinstance(backend, type(oracle)))

    def lacks_trait(self, op: str) -> str | None:
        """Name the trait of ``op``, if the backend lacks it."""
        trait = kernel_of(op).trait
        return None if isinstance(self.backend, trait) else trait.__name__

    def run(self, case: Case, labels: Sequence[str]) -> Iterator[Setup | Verdict]:
        """Yield its setup and then, if the case can be run, one verdict for each variant."""
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            try:
                setup, trial = self._prepare(case)
            except Exception as error:
                setup, trial = Setup(error=f"{type(error).__name__}: {error}"), None
            yield setup
            if trial is not None:
                yield from (trial.run(self.variants[label]) for label in labels)

    def _prepare(self, case: Case) -> tuple[Setup, Trial | None]:
        op = case.operation
        if isinstance(self.backend, self._slow) and case.effort > self._limit(case):
            return Setup(skipped="too large for the reference's pure Python"), None
        oracles = [oracle for oracle in self._oracles if self._can_judge(oracle, case)]
        arguments = case.arguments() if oracles else {}
        for oracle in oracles:
            try:
                want = evaluate(
                    oracle, op, arguments if kernel_of(op).storage else widened(op, arguments)
                )
            except Unsupported:
                continue
            expectation = Expectation(CATALOG[op], arguments, want, True, self._normwise)
            return Setup(oracle.name, kernel_of(op).describe(arguments)), Trial(
                case, arguments, expectation
            )
        return Setup(skipped="the only oracle fast enough is this backend itself"), None

    def _can_judge(self, oracle: Backend[Any], case: Case) -> bool:
        kernel = kernel_of(case.operation)
        if not isinstance(oracle, kernel.trait):
            return False
        # Storage is NumPy's in every built-in backend, so it is never slow.
        slow = isinstance(oracle, self._slow) and not kernel.storage
        if slow and case.effort > (SMALL // 3 if kernel.has_products else SMALL):
            return False
        # A backend can judge itself only where it computes the answer in a wider type.
        itself = type(oracle) is type(self.backend) and vars(oracle) == vars(self.backend)
        return not (itself and (kernel.storage or case.dtype == "float64"))

    def _limit(self, case: Case) -> float:
        """Return the largest effort for the reference: more if a subclass has changed a hook.

        The fixed cases are many, and the reference itself has no fast paths, so they get less.
        """
        op = case.operation
        if kernel_of(op).storage:
            return np.inf
        own = [vars(c) for c in type(self.backend).__mro__ if c not in self._slow.__mro__]
        names = {name for members in (vars(self.backend), *own) for name in members}
        changed = names & (set(dir(kernel_of(op).trait)) - set(dir(Backend)))
        fixed = case in fixed_cases(op)
        if not changed:
            return SMALL // 4 if fixed else 4 * SMALL
        return 4 * SMALL if fixed and kernel_of(op).has_products else _SUBCLASS_LIMIT
