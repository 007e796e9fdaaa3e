"""Running a kernel's cases, and summing up how they went."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from nativenn.check._judging.compare import WRONG, Verdict
from nativenn.check._judging.faults import RAISED
from nativenn.check._judging.tolerance import PRECISIONS, lower_precision_advice
from nativenn.check._kernels.case import KernelCase
from nativenn.check._kernels.report import KernelReport
from nativenn.check._kernels.trial import KernelRunner, KernelVerdict
from nativenn.check._report import Failure, Outcome
from nativenn.check._running.worker import CRASHED, HUNG, Workers

# After this many failures, or a few crashes, more cases would add nothing.
_MOST_FAILURES, _MOST_CRASHES = 12, 4
_SHRINK_TRIES, _SHRINK_SECONDS = 120, 10.0
_IN_RANGE = ("example", "in range")


class _JudgedCase(NamedTuple):
    case: KernelCase
    verdict: Verdict


class Ledger:
    """Runs each case once, and keeps its verdict."""

    def __init__(self, name: str, runner: KernelRunner, workers: Workers[KernelRunner]) -> None:
        self._name, self._runner, self._workers = name, runner, workers
        self.outcome = Outcome(name)
        self._seen: dict[KernelCase, KernelVerdict | None] = {}
        self._failed: dict[str, list[_JudgedCase]] = defaultdict(list)
        self._refused: dict[str, dict[str, None]] = defaultdict(dict)
        # The kernel must not raise for a size and a layout that are given, or that it has taken.
        self._taken = {(i, e.shapes, "plain") for i, e in enumerate(runner.examples)}

    def attempt(self, case: KernelCase, given: bool = False) -> KernelVerdict | None:
        """Run a case, and return its verdict if it passed. Nobody may refuse a ``given`` one."""
        crashes = len(self._failed.get(CRASHED, ()))
        enough = self.outcome.failed >= _MOST_FAILURES or crashes >= _MOST_CRASHES
        if case in self._seen or ((enough or HUNG in self._failed) and not given):
            return self._seen.get(case)
        self._seen[case] = None
        verdict = self._run(case, given=given or case.values == "example")
        place = case.example, case.shapes, case.layout
        if verdict.skipped:
            self.outcome.skipped[verdict.skipped] += 1
        elif verdict.problem == RAISED and not given and not self._is_taken(case):
            # Errors that differ only in their sizes are one error.
            error = re.sub(r"\b\d+\b(?!\)$)", "N", " ".join(verdict.detail.split()))
            layout = "" if case.layout == "plain" else f", {case.layout}"
            self._refused[error][self._describe(case) + layout] = None
        elif verdict.problem:
            self.outcome.failed += 1
            self._failed[verdict.problem].append(_JudgedCase(case, verdict))
        else:
            assert isinstance(verdict, KernelVerdict)
            self.outcome.passed += 1
            self.outcome.share = max(self.outcome.share, verdict.share)
            self._taken.add(place)
            self._seen[case] = verdict
        return self._seen[case]

    def _is_taken(self, case: KernelCase) -> bool:
        return case.layout == "plain" and (case.example, case.shapes, "plain") in self._taken

    def _describe(self, case: KernelCase) -> str:
        return self._runner.examples[case.example].describe(self._name, case.shapes)

    def _run(self, case: KernelCase, precision: str | None = None, given: bool = False) -> Verdict:
        precision = precision or self._runner.precision_of(case)
        ((setup, verdicts),) = self._workers.run([(case, [precision])])
        if setup.error and given:
            role = "reference" if self._runner.ulps is None else "oracle"
            raise ValueError(f"check: the {role} cannot run {self._describe(case)}: {setup.error}")
        if setup.error or setup.skipped:
            return Verdict(skipped=setup.skipped or "the reference refuses them")
        return verdicts[precision]

    def report(
        self, seed: int, reproducer: Callable[[KernelCase], str], shrinks: bool
    ) -> KernelReport:
        """Sum up, with each kind of failure on its smallest case."""
        self.outcome.failures = [
            self._failure(runs, reproducer, shrinks) for runs in self._failed.values()
        ]
        passed = {case: verdict for case, verdict in self._seen.items() if verdict}
        precisions = dict.fromkeys(map(self._runner.precision_of, self._seen))
        checked = f"{self._name} in {' and '.join(precisions)}"
        if self._runner.gradients:
            checked += ", with its gradients"
        report = KernelReport(self._name, seed, [checked], {}, {self._name: self.outcome})
        report.precision = self._runner.precision
        report.refused = {error: list(calls) for error, calls in self._refused.items()}
        report.longest = max((n for c in passed for shape in c.shapes for n in shape), default=0)
        if report.ok and len(passed) > 1:
            report.trivial = self._trivial(passed)
            in_range = self._trivial({c: v for c, v in passed.items() if c.values in _IN_RANGE})
            report.trivial_in_range = [name for name in in_range if name not in report.trivial]
        return report

    def _trivial(self, passed: dict[KernelCase, KernelVerdict]) -> list[str]:
        """Return what would have passed in all these cases. A constant may depend on the size."""
        if not passed:
            return []
        found = sorted(set.intersection(*(set(verdict.trivial) for verdict in passed.values())))
        by_size = defaultdict(list)
        for case, verdict in passed.items():
            by_size[case.example, case.shapes].append(verdict.constants)
        constant = all(
            max(a for a, _ in ends) <= min(b for _, b in ends) for ends in by_size.values()
        )
        return [*found, "a constant"] if constant and "zeros" not in found else found

    def _failure(
        self, runs: list[_JudgedCase], reproducer: Callable[[KernelCase], str], shrinks: bool
    ) -> Failure:
        # A case that only just exceeds its bound would make a poor example.
        shown = min(runs, key=lambda run: (-min(run.verdict.share, 3), run.case.effort))
        problem, pattern = shown.verdict.problem or "", shown.verdict.pattern
        advice = shown.verdict.advice or (self._lower_precision(runs) if problem == WRONG else None)
        if shrinks and problem != HUNG:
            shown = self._shrink(shown)
        case, verdict = shown
        return Failure(
            operation=self._name,
            problem=problem,
            detail=verdict.detail,
            case=case,
            call=self._describe(case),
            variants=(),
            count=len(runs),
            pattern=verdict.pattern or pattern,
            conditions=self._conditions([run.case for run in runs]),
            reproducer=reproducer(case),
            advice=advice,
        )

    def _lower_precision(self, runs: list[_JudgedCase]) -> str | None:
        """Say so if the worst cases pass in a lower precision."""
        worst = sorted(runs, key=lambda run: -run.verdict.share)[:4]
        own = PRECISIONS[self._runner.precision_of(worst[0].case)]
        if len(runs) < len(worst) + 2 and self.outcome.passed > 4 * len(runs):
            return None  # Fewer digits would show in most cases.
        for name in ("float32", "tf32", "float16", "bfloat16"):
            lower = PRECISIONS[name].unit > own.unit
            if lower and not any(self._run(run.case, name).problem for run in worst):
                return lower_precision_advice(name)
        return None

    def _conditions(self, failed: list[KernelCase]) -> tuple[str, ...]:
        """Return what the failing cases have in common, if others have passed."""
        found = []
        if self.outcome.passed and self.outcome.failed < _MOST_FAILURES:
            if all(case.layout != "plain" for case in failed):
                found.append("in layouts other than the example's")
            elif all(case.shapes != self._runner.examples[case.example].shapes for case in failed):
                found.append("at sizes other than the example's")
        return tuple(found)

    def _shrink(self, shown: _JudgedCase) -> _JudgedCase:
        """Return the smallest and plainest case found that fails in the same way."""
        tried, deadline = {shown.case}, time.monotonic() + _SHRINK_SECONDS
        clear = min(shown.verdict.share, 1.5)
        while True:
            for case in self._simpler(shown):
                if case in tried:
                    continue
                if len(tried) > _SHRINK_TRIES or time.monotonic() > deadline:
                    return shown
                tried.add(case)
                verdict = self._run(case)
                if verdict.problem == HUNG:
                    return shown
                if verdict.problem == shown.verdict.problem and verdict.share >= clear:
                    shown = _JudgedCase(case, verdict)
                    break
            else:
                return shown

    def _simpler(self, shown: _JudgedCase) -> Iterator[KernelCase]:
        case, example = shown.case, self._runner.examples[shown.case.example]
        if case.layout != "plain":
            yield replace(case, layout="plain", only=None)
        else:
            yield replace(case, values="normal", only=None)
        if shown.verdict.problem == RAISED:  # At another size, the kernel may raise.
            return
        lengths = example.lengths_in(case.shapes)
        for share in (1, 2, 4, 16, 2**62):
            for length in example.lengths:
                n = lengths[length]
                shorter = [n - max((n - 1) // share, 1)] if n > 1 else []
                # A fault of a ragged tail needs a length just past a block.
                if share == 2:
                    shorter = [2**k + 1 for k in range(1, 12) if 2**k + 1 < n] + shorter
                for other in shorter:
                    yield replace(case, shapes=example.shapes_for(lengths | {length: other}))
