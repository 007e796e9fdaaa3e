"""Choosing an oracle for each case, and putting the case to every variant of a backend."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import numpy as np
from threadpoolctl import ThreadpoolController

from nativenn._dispatch.registry import get_backend
from nativenn.check._cases import CATALOG
from nativenn.check._cases._case import SMALL, Case, fixed_cases
from nativenn.check._judging.compare import Expectation, Verdict, evaluate, widened
from nativenn.check._judging.trial import Trial
from nativenn.traits import Backend, Unsupported
from nativenn.traits._kernel import KERNELS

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


class Runner(Protocol):
    """What a child process needs to run cases."""

    @property
    def survives_fork(self) -> bool:
        """Whether a forked child can use it."""

    def run(self, case: Any, labels: Sequence[str]) -> Iterator[Setup | Verdict]:
        """Yield a case's setup and then, if it can be run, one verdict for each label."""


class CaseRunner:
    """Runs cases in the current process."""

    def __init__(
        self,
        backend: Backend[Any],
        against: Backend[Any],
        vary: bool = True,
        normwise: bool = False,
        precision: str | None = None,
    ) -> None:
        """Without ``vary``, the backend is run only as it is."""
        self.backend, self._normwise, self._precision = backend, normwise, precision
        self.survives_fork = backend._survives_fork and against._survives_fork
        variants = backend._variants() if vary else {backend.name: backend}
        self.variants = {label: v for label, v in variants.items() if not isinstance(v, str)}
        self.unavailable = {label: v for label, v in variants.items() if isinstance(v, str)}
        reference = get_backend("reference")
        self._slow = type(reference)
        # An oracle that the backend inherits from shares its faults, and is the last resort.
        oracles = (against, reference, get_backend("numpy"))
        self._oracles = sorted(oracles, key=lambda oracle: isinstance(backend, type(oracle)))
        _blas()  # Each forked child would otherwise search the loaded libraries again.

    def lacks_trait(self, op: str) -> str | None:
        """Name the trait of ``op``, if the backend lacks it."""
        trait = KERNELS[op].trait
        return None if isinstance(self.backend, trait) else trait.__name__

    def run(self, case: Case, labels: Sequence[str]) -> Iterator[Setup | Verdict]:
        """Yield its setup and then, if the case can be run, one verdict for each variant."""
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            try:
                # The idle threads of the oracle's BLAS would spin while the backend runs.
                with _blas().limit(limits=1):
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
        if self._spares_reference(case):
            oracles.sort(key=lambda oracle: type(oracle) is self._slow)
        arguments = case.arguments() if oracles else {}
        for oracle in oracles:
            try:
                want = evaluate(
                    oracle, op, arguments if KERNELS[op].storage else widened(op, arguments)
                )
            except Unsupported:
                continue
            expectation = Expectation(
                CATALOG[op], arguments, want, True, self._normwise, self._precision
            )
            return Setup(oracle.name, KERNELS[op].describe(arguments)), Trial(
                case, arguments, expectation
            )
        return Setup(skipped="the only oracle fast enough is this backend itself"), None

    def _spares_reference(self, case: Case) -> bool:
        """Say whether ``numpy`` judges a case that the reference could judge too, but slowly.

        The fixed cases are the same in every check, and that of ``numpy`` has compared the two.
        """
        op = case.operation
        is_numpy = type(self.backend) is type(get_backend("numpy"))
        return KERNELS[op].has_products and not is_numpy and case in fixed_cases(op)

    def _can_judge(self, oracle: Backend[Any], case: Case) -> bool:
        kernel = KERNELS[case.operation]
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
        if KERNELS[op].storage:
            return np.inf
        own = [vars(c) for c in type(self.backend).__mro__ if c not in self._slow.__mro__]
        names = {name for members in (vars(self.backend), *own) for name in members}
        changed = names & (set(dir(KERNELS[op].trait)) - set(dir(Backend)))
        fixed = case in fixed_cases(op)
        if not changed:
            return SMALL // 4 if fixed else 4 * SMALL
        return 4 * SMALL if fixed and KERNELS[op].has_products else _SUBCLASS_LIMIT


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")
