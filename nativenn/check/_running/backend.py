"""Checking a backend: the public entry points."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from nativenn._arguments import choice, flag
from nativenn._dispatch.registry import get_backend
from nativenn.check._cases._case import Case, find_operation, list_cases, select_operations
from nativenn.check._cases._operation import BOUNDS
from nativenn.check._cases._waivers import parse_waivers
from nativenn.check._judging.compare import Mismatch
from nativenn.check._judging.tolerance import CHOICES
from nativenn.check._report import Outcome, Report
from nativenn.check._running.outcome import Policy, run_cases
from nativenn.check._running.runner import CaseRunner
from nativenn.check._running.worker import TIMEOUT, Workers
from nativenn.traits import Backend, Unsupported

BackendLike = str | Backend[Any] | type[Backend[Any]]


def check_backend(
    backend: BackendLike = "native",
    *,
    against: BackendLike = "reference",
    ops: str | Iterable[str] | None = None,
    seed: int = 0,
    quick: bool = False,
    bound: str = "elementwise",
    precision: str | None = None,
    strict: bool = False,
    waive: str | Case | Iterable[str | Case] = (),
    timeout: float = TIMEOUT,
    isolation: str = "fork",
    jobs: int | None = None,
    progress: Callable[[Outcome], object] | None = None,
) -> Report:
    """Run the cases of the public methods ``ops``, or of all, on each variant of ``backend``.

    The oracle is ``against``, or ``numpy`` where ``reference`` would be too slow; both work in
    float64. ``quick`` runs a sample of the cases, and none of the largest. ``progress`` is
    called with each operation's outcome as soon as that is known.

    ``bound="normwise"`` allows for convolutions by Winograd's or Fourier's transform. ``strict``
    makes it a failure to skip a case of an operation that the backend has. ``waive`` lists known
    failures, which are shown but do not count: a failure's ``case``, or ``"matmul:k=8192,n=1"``.

    ``precision`` is ``"tf32"``, ``"float16"`` or ``"bfloat16"`` for a backend that rounds its
    inputs and results to that, and keeps its sums in float32.

    Cases run in ``jobs`` child processes, by default two. One that takes more than ``timeout``
    seconds, or proportionally more if it is large, has hung. ``isolation`` is ``"fork"``, which
    works for any object; ``"spawn"``, for a backend that cannot be used after a fork; or
    ``"none"``, which runs the cases in this process, for a debugger. On macOS, ``"fork"`` spawns
    too, unless the backend's class is the script's own or cannot be pickled. So it does for a GPU.
    """
    names = select_operations(ops)
    flag("check", "quick", quick)
    waivers, strict = parse_waivers(waive), flag("check", "strict", strict)
    policy = Policy(partial(reproducer, backend, bound, precision), strict=strict, waivers=waivers)
    runner = case_runner(backend, against, bound, precision)
    report = Report(
        runner.backend.name,
        seed,
        [*runner.variants],
        runner.unavailable,
        bound=bound,
        precision=precision,
    )
    with Workers(runner, isolation, timeout, jobs) as workers:
        for name in names:
            cases = list_cases(name, seed=seed, quick=quick)
            report.outcomes[name] = outcome = run_cases(workers, name, cases, policy)
            if progress is not None:
                progress(outcome)
    report.idle_waivers = [
        w.text for w in waivers if w.operation in names and w.text not in policy.used
    ]
    return report


def check_case(
    backend: BackendLike,
    case: Case,
    *,
    variant: str | None = None,
    against: BackendLike = "reference",
    bound: str = "elementwise",
    precision: str | None = None,
    timeout: float = TIMEOUT,
    isolation: str = "fork",
) -> float:
    """Run one case, on one ``variant`` or on all, and return the share of its bound that it used.

    Raise `Mismatch` if it fails, and `Unsupported` if it cannot be run.
    """
    if not isinstance(case, Case):
        raise TypeError(f"check_case: case must be a Case, not {type(case).__name__}")
    find_operation(case.operation).check_names(case.params)
    policy = Policy(partial(reproducer, backend, bound, precision), shrinks=False)
    with Workers(case_runner(backend, against, bound, precision), isolation, timeout, 1) as workers:
        choice("check_case", "variant", variant, [None, *workers.runner.variants])
        outcome = run_cases(workers, case.operation, [case], policy, variant)
    if outcome.failures:
        raise Mismatch("\n\n".join(map(str, outcome.failures)))
    if not outcome.passed:
        raise Unsupported("; ".join(outcome.skipped))
    return outcome.share


def case_runner(
    backend: BackendLike, against: BackendLike, bound: str, precision: str | None, vary: bool = True
) -> CaseRunner:
    """Return what runs cases on a backend. Without ``vary``, it is run only as it is."""
    choice("check", "bound", bound, BOUNDS)
    choice("check", "precision", precision, CHOICES)
    return CaseRunner(
        get_backend(backend), get_backend(against), vary, bound == "normwise", precision
    )


def reproducer(
    backend: BackendLike, bound: str, precision: str | None, case: Case, variant: str | None
) -> str:
    """Return Python that runs one case again."""
    options = f", variant={variant!r}" if variant else ""
    if bound != BOUNDS[0]:
        options += f", bound={bound!r}"
    if precision:
        options += f", precision={precision!r}"
    return (
        "from nativenn.check import Case, check_case\n"
        f"case = {case!r}\n"
        f"check_case({source_of(backend)}, case{options})  # case.arguments() has the inputs"
    )


def source_of(backend: BackendLike) -> str:
    """Return Python that names a backend, as far as it can be named."""
    if isinstance(backend, str):
        return repr(backend)
    cls = backend if isinstance(backend, type) else type(backend)
    # An instance's class stands for it unless something may have set it up in a way of its own.
    built_in = getattr(cls.__init__, "__module__", "").startswith("nativenn.backends")
    plain = not vars(backend) or (built_in and not any(map(callable, vars(backend).values())))
    if not isinstance(backend, type) and backend.name != cls.name:
        return "backend"
    if "<locals>" in cls.__qualname__ or not (backend is cls or plain):
        return "backend"
    return repr(f"{cls.__module__}:{cls.__qualname__}")
