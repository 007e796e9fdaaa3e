"""Running an operation's cases, and summing up how they went."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from nativenn._dispatch.owners import owner
from nativenn.check._cases._case import Case
from nativenn.check._cases._waivers import Waiver, waiver_for
from nativenn.check._judging.compare import LOOKS_LIKE_ROUNDING, Verdict
from nativenn.check._judging.faults import STALE_READ, UNWRITTEN
from nativenn.check._report import Failure, Outcome
from nativenn.check._running.runner import CaseRunner
from nativenn.check._running.shrink import common_conditions, shrink
from nativenn.check._running.worker import CRASHED, HUNG, Workers
from nativenn.traits import Backend
from nativenn.traits._kernel import KERNELS

SKIPPED = "skipped a case"

# After this many crashes, the rest of an operation's cases would add nothing.
_CRASHES = 12
# No kernel starts threads for this little `Case.effort`.
_TINY = 1100


@dataclass
class Policy:
    """What counts as a failure, and how one is shown."""

    reproducer: Callable[[Case, str | None], str]
    """Returns Python that runs a case again, on a variant if there are several."""
    shrinks: bool = True
    strict: bool = False
    waivers: Sequence[Waiver] | None = None
    """``None`` where there is no way to give any."""
    used: set[str] = field(default_factory=set)
    """The waivers that have excused a failure."""

    def judge(self, verdict: Verdict) -> Verdict:
        """Return a verdict as it counts here."""
        refused = self.strict and verdict.skipped
        return Verdict(problem=SKIPPED, detail=verdict.skipped or "") if refused else verdict

    def excuses(self, case: Case) -> bool:
        """Say whether a failing case is waived."""
        covering = {waiver.text for waiver in self.waivers or () if waiver.covers(case)}
        self.used |= covering
        return bool(covering)


class _Attempt(NamedTuple):
    """One case on one variant."""

    case: Case
    call: str
    variant: str
    verdict: Verdict


def run_cases(
    workers: Workers[CaseRunner],
    op: str,
    cases: list[Case],
    policy: Policy,
    variant: str | None = None,
) -> Outcome:
    """Run cases of one operation, on one ``variant`` or on all."""
    runner = workers.runner
    outcome = Outcome(op, lacks=runner.lacks_trait(op))
    labels = list(runner.variants) if variant is None else [variant]
    if outcome.lacks or not labels:
        reason = f"no {outcome.lacks} trait" if labels else "no variant can run here"
        outcome.skipped[reason] = len(cases) * max(len(labels), 1)
        return outcome
    if policy.strict and _is_left_out(runner.backend, op):
        policy = replace(policy, strict=False)
    failed: dict[str, list[_Attempt]] = defaultdict(list)
    waived: dict[str, list[_Attempt]] = defaultdict(list)
    passed = []
    requests = _requests(cases, labels)
    for i, (setup, verdicts) in enumerate(workers.run(requests)):
        case, labels = requests[i]
        if setup.error:
            raise ValueError(f"check: the oracle cannot run {case}: {setup.error}")
        missing = Verdict(skipped=setup.skipped or "after a hang")
        for label in labels:
            verdict = policy.judge(verdicts.get(label, missing))
            run = _Attempt(case, setup.call or f"{op} with {case.params}", label, verdict)
            if verdict.skipped:
                outcome.skipped[verdict.skipped] += 1
            elif verdict.problem and policy.excuses(case):
                waived[verdict.problem].append(run)
            elif verdict.problem:
                outcome.failed += 1
                failed[verdict.problem].append(run)
            else:
                outcome.passed += 1
                outcome.share = max(outcome.share, verdict.share)
            if setup.oracle and not verdict.skipped:
                outcome.oracles[setup.oracle] += 1
        if verdicts and not any(v.problem or v.skipped for v in verdicts.values()):
            passed.append(case)
        if HUNG in failed or len(failed.get(CRASHED, ())) >= _CRASHES:
            reason = "after a hang" if HUNG in failed else f"after {_CRASHES} crashes"
            outcome.skipped += Counter({reason: sum(len(rest) for _, rest in requests[i + 1 :])})
            workers.stop()
            break
    leftovers = UNWRITTEN in failed or STALE_READ in failed
    for problem, runs in failed.items():
        # Where the checker does not choose what out holds, those two faults look like others.
        echo = leftovers and problem not in (UNWRITTEN, STALE_READ, CRASHED, HUNG, SKIPPED)
        if echo and all(run.case.layout in ("no out", "overlapping") for run in runs):
            continue
        outcome.failures.append(_failure(workers, runs, passed, policy))
        workers.stop()
    as_found = replace(policy, shrinks=False, waivers=None)
    outcome.waived = [_failure(workers, runs, passed, as_found) for runs in waived.values()]
    return outcome


def _is_left_out(backend: Backend[Any], op: str) -> bool:
    """Say whether an operation's hook is optional, and the backend does without it."""
    kernel = KERNELS[op]
    return kernel.optional and kernel.hook is not None and owner(backend, kernel.hook) is None


def _requests(cases: list[Case], labels: list[str]) -> list[tuple[Case, list[str]]]:
    """Pair each case with the variants to run it on.

    Many variants come in pairs, of one thread and of several, which a tiny case cannot tell apart.
    So tiny cases take the even and the odd ones in turn.
    """
    halve = len(labels) >= 4 and len(cases) > 1
    return [
        (case, labels[i % 2 :: 2] if halve and case.effort <= _TINY else labels)
        for i, case in enumerate(cases)
    ]


def _failure(
    workers: Workers[CaseRunner], runs: list[_Attempt], passed: list[Case], policy: Policy
) -> Failure:
    """Sum up the runs that failed in one way."""
    # Prefer a failure that rounding cannot explain. An empty tensor says little about a fault.
    shown = min(runs, key=lambda run: (run.verdict.rounding, not run.case.effort))
    problem, rounding = shown.verdict.problem or "", shown.verdict.rounding
    hung = problem == HUNG

    def fails(case: Case) -> bool:
        nonlocal shown, hung
        if hung:
            return False
        ((setup, verdicts),) = workers.run([(case, [shown.variant])])
        verdict = policy.judge(verdicts.get(shown.variant, Verdict()))
        hung = verdict.problem == HUNG
        # A case that only just exceeds its bound would make a poor example.
        alike = (verdict.problem, verdict.rounding) == (problem, rounding)
        alike = alike and verdict.share >= min(shown.verdict.share, 3)
        if alike:
            shown = _Attempt(case, setup.call, shown.variant, verdict)
        return alike

    if policy.shrinks:
        shrink(shown.case, fails)
    several = len(workers.runner.variants) > 1
    return Failure(
        shown.case.operation,
        problem,
        shown.verdict.detail,
        shown.case,
        shown.call,
        tuple(dict.fromkeys([shown.variant, *(run.variant for run in runs)])) if several else (),
        len(runs),
        _typical_pattern([shown, *runs]),
        tuple(common_conditions([run.case for run in runs], passed)),
        policy.reproducer(shown.case, shown.variant if several else None),
        LOOKS_LIKE_ROUNDING if rounding else _common_advice(runs),
        None if policy.waivers is None else waiver_for(shown.case),
    )


def _common_advice(runs: list[_Attempt]) -> str | None:
    """Return the advice of most runs. A single error may look like rounding by chance."""
    return Counter(run.verdict.advice for run in runs).most_common(1)[0][0]


def _typical_pattern(runs: list[_Attempt]) -> str | None:
    """Return the most common kind of pattern, since the smallest case may be too small for one."""
    kinds: dict[str, list[_Attempt]] = defaultdict(list)
    for run in runs:
        if run.verdict.pattern:
            kinds["".join(filter(str.isalpha, run.verdict.pattern)).replace("s", "")].append(run)
    if not kinds:
        return None
    typical = max(kinds.values(), key=len)
    example = next((run for run in typical if run.case.effort), typical[0])
    if example is runs[0]:
        return example.verdict.pattern
    return f"{example.verdict.pattern}, as in {example.call}"
