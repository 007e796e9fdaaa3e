"""Checking a backend: the public entry points."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from nativenn._arguments import choice, flag, integer, non_negative
from nativenn._cpus import usable_cpus
from nativenn._dispatch.calls import METHODS
from nativenn._dispatch.registry import get_backend
from nativenn.check._case import Case, find_operation, list_cases, select_operations
from nativenn.check._compare import Mismatch, Verdict
from nativenn.check._report import Failure, Outcome, Report
from nativenn.check._runner import CaseRunner
from nativenn.check._shrink import common_conditions, shrink
from nativenn.check._trial import STALE_READ, UNWRITTEN
from nativenn.check._worker import CRASHED, HUNG, ISOLATIONS, Workers
from nativenn.traits import Backend, Unsupported

BackendLike = str | Backend[Any] | type[Backend[Any]]

TIMEOUT = 10.0
# After this many crashes, the rest of an operation's cases would add nothing.
_CRASHES = 12
# No kernel starts threads for this little `Case.effort`.
_TINY = 1100


class _Run(NamedTuple):
    """One case on one variant."""

    case: Case
    call: str
    variant: str
    verdict: Verdict


def check_backend(
    backend: BackendLike = "native",
    *,
    against: BackendLike = "reference",
    ops: str | Iterable[str] | None = None,
    seed: int = 0,
    quick: bool = False,
    timeout: float = TIMEOUT,
    isolation: str = "fork",
    jobs: int | None = None,
    progress: Callable[[Outcome], object] | None = None,
) -> Report:
    """Run the cases of the public methods ``ops``, or of all, on each variant of ``backend``.

    The oracle is ``against``, or ``numpy`` where ``reference`` would be too slow; both work in
    float64. ``quick`` runs a sample of the cases, and none of the largest. ``progress`` is
    called with each operation's outcome as soon as that is known.

    Cases run in ``jobs`` child processes, by default two. One that takes more than ``timeout``
    seconds, or proportionally more if it is large, has hung. ``isolation`` is ``"fork"``, which
    works for any object; ``"spawn"``, for a backend that cannot be used after a fork; or
    ``"none"``, which runs the cases in this process, for a debugger. On macOS, ``"fork"`` spawns
    too, unless the backend's class is the script's own or cannot be pickled.
    """
    names = select_operations(ops)
    flag("check", "quick", quick)
    jobs = min(usable_cpus(), 2) if jobs is None else jobs
    with start_workers(backend, against, timeout, isolation, jobs=jobs) as workers:
        runner = workers.runner
        report = Report(runner.backend.name, seed, list(runner.variants), runner.unavailable)
        for name in names:
            cases = list_cases(name, seed=seed, quick=quick)
            report.outcomes[name] = outcome = run_cases(workers, name, cases, source_of(backend))
            if progress is not None:
                progress(outcome)
    return report


def check_case(
    backend: BackendLike,
    case: Case,
    *,
    variant: str | None = None,
    against: BackendLike = "reference",
    timeout: float = TIMEOUT,
    isolation: str = "fork",
) -> float:
    """Run one case, on one ``variant`` or on all, and return the share of its bound that it used.

    Raise `Mismatch` if it fails, and `Unsupported` if it cannot be run.
    """
    if not isinstance(case, Case):
        raise TypeError(f"check_case: case must be a Case, not {type(case).__name__}")
    find_operation(case.operation).check_names(case.params)
    with start_workers(backend, against, timeout, isolation) as workers:
        choice("check_case", "variant", variant, [None, *workers.runner.variants])
        outcome = run_cases(
            workers, case.operation, [case], source_of(backend), variant, small=False
        )
    if outcome.failures:
        raise Mismatch("\n\n".join(map(str, outcome.failures)))
    if not outcome.passed:
        raise Unsupported("; ".join(outcome.skipped))
    return outcome.share


def start_workers(
    backend: BackendLike,
    against: BackendLike,
    timeout: float,
    isolation: str,
    *,
    jobs: int = 1,
    vary: bool = True,
) -> Workers:
    """Return workers for a ``with`` block, which leaves no process behind, even after Ctrl-C."""
    choice("check", "isolation", isolation, ISOLATIONS)
    if not non_negative("check", "timeout", timeout, 1e5):
        raise ValueError("check: timeout is 0, but must be a positive number of seconds")
    runner = CaseRunner(get_backend(backend), get_backend(against), vary)
    return Workers(runner, isolation, timeout, integer("check", "jobs", jobs, 1, 64))


def run_cases(
    workers: Workers,
    op: str,
    cases: list[Case],
    source: str,
    variant: str | None = None,
    small: bool = True,
) -> Outcome:
    """Run cases of one operation. ``small`` asks for each kind of failure to be shrunk."""
    outcome = Outcome(op)
    labels = list(workers.runner.variants) if variant is None else [variant]
    if not (labels and isinstance(workers.runner.backend, METHODS[op])):
        reason = f"no {METHODS[op].__name__} trait" if labels else "no variant can run here"
        outcome.skipped[reason] = len(cases) * max(len(labels), 1)
        return outcome
    failed: dict[str, list[_Run]] = defaultdict(list)
    passed = []
    requests = _requests(cases, labels)
    for i, (setup, verdicts) in enumerate(workers.run(requests)):
        case, labels = requests[i]
        if setup.error:
            raise ValueError(f"check: the oracle cannot run {case}: {setup.error}")
        for label in labels:
            verdict = verdicts.get(label, Verdict(skipped=setup.skipped or "after a hang"))
            if verdict.skipped:
                outcome.skipped[verdict.skipped] += 1
                continue
            outcome.oracles[setup.oracle] += 1
            if verdict.problem:
                outcome.failed += 1
                failed[verdict.problem].append(_Run(case, setup.call, label, verdict))
            else:
                outcome.passed += 1
                outcome.share = max(outcome.share, verdict.share)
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
        echo = leftovers and problem not in (UNWRITTEN, STALE_READ, CRASHED, HUNG)
        if echo and all(run.case.layout in ("no out", "overlapping") for run in runs):
            continue
        outcome.failures.append(_failure(workers, runs, passed, source, small))
        workers.stop()
    return outcome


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
    workers: Workers, runs: list[_Run], passed: list[Case], source: str, small: bool
) -> Failure:
    """Sum up the runs that failed in one way."""
    # One element says little about a fault, but an empty tensor says less.
    shown = next((run for run in runs if run.case.effort), runs[0])
    problem = shown.verdict.problem or ""
    hung = problem == HUNG

    def fails(case: Case) -> bool:
        nonlocal shown, hung
        if hung:
            return False
        ((setup, verdicts),) = workers.run([(case, [shown.variant])])
        verdict = verdicts.get(shown.variant, Verdict())
        hung = verdict.problem == HUNG
        # A case that only just exceeds its bound would make a poor example.
        alike = verdict.problem == problem and verdict.share >= min(shown.verdict.share, 3)
        if alike:
            shown = _Run(case, setup.call, shown.variant, verdict)
        return alike

    if small:
        shrink(shown.case, fails)
    variant = f", variant={shown.variant!r}" * (len(workers.runner.variants) > 1)
    reproducer = (
        "from nativenn.check import Case, check_case\n"
        f"case = {shown.case!r}\n"
        f"check_case({source}, case{variant})  # case.arguments() has the inputs"
    )
    return Failure(
        shown.case.operation,
        problem,
        shown.verdict.detail,
        shown.case,
        shown.call,
        tuple(dict.fromkeys([shown.variant, *(run.variant for run in runs)])) if variant else (),
        len(runs),
        _typical_pattern([shown, *runs]),
        tuple(common_conditions([run.case for run in runs], passed)),
        reproducer,
    )


def _typical_pattern(runs: list[_Run]) -> str | None:
    """Return the most common kind of pattern, since the smallest case may be too small for one."""
    kinds: dict[str, list[_Run]] = defaultdict(list)
    for run in runs:
        if run.verdict.pattern:
            kinds["".join(filter(str.isalpha, run.verdict.pattern)).replace("s", "")].append(run)
    if not kinds:
        return None
    typical = max(kinds.values(), key=len)
    example = next((run for run in typical if run.case.effort), typical[0])
    return f"{example.verdict.pattern}{f', as in {example.call}' * (example is not runs[0])}"


def source_of(backend: BackendLike) -> str:
    """Return Python that names a backend, as far as it can be named."""
    if isinstance(backend, str):
        return repr(backend)
    cls = backend if isinstance(backend, type) else type(backend)
    # An instance's class stands for it unless something may have set it up in a way of its own.
    built_in = getattr(cls.__init__, "__module__", "").startswith("nativenn.backends")
    plain = not vars(backend) or (built_in and not any(map(callable, vars(backend).values())))
    if "<locals>" in cls.__qualname__ or not (backend is cls or plain):
        return "backend"
    return repr(f"{cls.__module__}:{cls.__qualname__}")
