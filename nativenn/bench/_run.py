"""Timing the checker's cases on several backends."""

import math
import os
import platform
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import nativenn
from nativenn._arguments import numpy_type
from nativenn._cpus import usable_cpus
from nativenn._dispatch.registry import get_backend
from nativenn.bench._results import Result, Results
from nativenn.bench._timer import Timer
from nativenn.check._cases._case import Case, find_operation, select_operations
from nativenn.check._report import Outcome
from nativenn.check._running.backend import BackendLike, case_runner, reproducer
from nativenn.check._running.outcome import Policy, run_cases
from nativenn.check._running.worker import TIMEOUT, Workers
from nativenn.traits import Backend
from nativenn.traits._kernel import KERNELS, Arguments, returned


def bench_backends(
    backends: Sequence[BackendLike] = ("native", "numpy"),
    *,
    ops: str | Iterable[str] | None = None,
    cases: Iterable[Case] | None = None,
    dtype: str = "float32",
    rounds: int = 5,
    seconds: float = 0.03,
    pause: float = 0.15,
    bound: str = "elementwise",
    precision: str | None = None,
    timeout: float = TIMEOUT,
    isolation: str = "fork",
    progress: Callable[[list[Result]], object] | None = None,
) -> Results:
    """Check and then time the public methods ``ops``, or all, at typical sizes in ``dtype``.

    Give ``cases`` in place of ``ops`` for your own sizes. Every backend writes into an ``out`` that
    exists already. ``rounds``, ``seconds`` and ``pause`` are as in `measure`, and ``bound``,
    ``precision``, ``timeout`` and ``isolation`` as in `check_backend`. ``progress`` is called with
    each operation's results.
    """
    timer = Timer(rounds, seconds, pause)
    if ops is not None and cases is not None:
        raise ValueError("bench: both ops and cases are given, but they are alternatives")
    chosen = _typical_cases(ops, dtype) if cases is None else list(cases)
    sides = named_backends([backends] if isinstance(backends, (str, Backend, type)) else backends)
    results = Results(machine(sides, timer))
    for op in dict.fromkeys(case.operation for case in chosen):
        group = [case for case in chosen if case.operation == op]
        rows = {
            name: _check(name, b, group, bound, precision, timeout, isolation)
            for name, b in sides.items()
        }
        timed = time_jobs(sides, [Job(op, case.arguments) for case in group], rows, timer)
        results.results += timed
        if progress is not None:
            progress(timed)
    return results


def _typical_cases(ops: str | Iterable[str] | None, dtype: str) -> list[Case]:
    names = [
        name for name in select_operations(ops) if ops is not None or not KERNELS[name].storage
    ]
    return [
        Case(name, {k: v for k, v in p.items() if k != "values"}, dtype, p.get("values", "normal"))
        for name in names
        for p in find_operation(name).timed
    ]


def named_backends(backends: Sequence[BackendLike]) -> dict[str, Backend[Any]]:
    """Return backends by their names, which are numbered where they would be equal."""
    if not backends:
        raise ValueError("bench: no backend is given, but it needs at least one")
    sides: dict[str, Backend[Any]] = {}
    for backend in map(get_backend, backends):
        twin = f" #{len(sides) + 1}" if backend.name in sides else ""
        sides[backend.name + twin] = backend
    return sides


def _check(
    name: str,
    backend: Backend[Any],
    cases: list[Case],
    bound: str,
    precision: str | None,
    timeout: float,
    isolation: str,
) -> list[Result]:
    """Return a result without a time for each case, which says if it must not be timed."""
    # In float64, numpy would be its own oracle at these sizes.
    alone = type(backend) is type(get_backend("numpy")) and any(c.dtype == "float64" for c in cases)
    runner = case_runner(backend, "native" if alone else "reference", bound, precision, vary=False)
    policy, rows = Policy(partial(reproducer, backend, bound, precision), shrinks=False), []
    with Workers(runner, isolation, timeout, 1) as workers:
        for case in cases:
            title = " ".join([case.dtype, *(f"{k}={v}" for k, v in case.params.items())])
            rows.append(untimed(run_cases(workers, case.operation, [case], policy), title, name))
    return rows


def untimed(outcome: Outcome, title: str, backend: str) -> Result:
    """Return the result of a call that has been checked."""
    failures = (
        "; ".join(filter(None, [f"{f.problem}: {f.detail}", f.advice])) for f in outcome.failures
    )
    skipped, failure = next(iter(outcome.skipped), None), next(failures, None)
    return Result(outcome.operation, title, backend, skipped=skipped, failure=failure)


class Job(NamedTuple):
    """A call to time."""

    operation: str
    arguments: Callable[[], Arguments]
    """Makes them, with new NumPy arrays for the tensors."""


class _ReadyCall(NamedTuple):
    """A call that is ready to time."""

    function: Callable[[], object]
    amount: int
    """Its floating-point operations, or the bytes of its tensors."""
    unit: str


def time_jobs(
    sides: dict[str, Backend[Any]],
    jobs: list[Job],
    rows: dict[str, list[Result]],
    timer: Timer,
) -> list[Result]:
    """Add times to the ``rows`` that passed their check, and return them all, job by job."""
    with np.errstate(all="ignore"):
        calls = {
            name: {
                i: _prepare(backend, jobs[i])
                for i, row in enumerate(rows[name])
                if not (row.skipped or row.failure)
            }
            for name, backend in sides.items()
        }
        functions = {name: [call.function for call in own.values()] for name, own in calls.items()}
        timings = timer.alternate(functions)
    results = []
    for i in range(len(jobs)):
        first = None
        for name in sides:
            row = rows[name][i]
            if i in calls[name]:
                timing = timings[name].pop(0)
                first = first or timing.median
                _, amount, unit = calls[name][i]
                ratio = timing.median / first
                row = replace(row, timing=timing, ratio=ratio, amount=amount, unit=unit)
            results.append(row)
    return results


def _prepare(backend: Backend[Any], job: Job) -> _ReadyCall:
    """Return a function that makes the call and waits for it, with the work that it does."""
    kernel = KERNELS[job.operation]
    arguments = kernel.map_tensors(job.arguments(), lambda _, array: backend.asarray(array))
    result = kernel.invoke(backend, arguments)
    if "out" in kernel.signature.parameters:
        arguments["out"] = result
    call = kernel.bound(backend, arguments)
    if type(backend).synchronize is not Backend.synchronize:
        call = partial(_finish, call, backend)
    if kernel.has_products:
        return _ReadyCall(call, 2 * kernel.multiply_adds(arguments), "GFLOP/s")
    touched = returned(result) | kernel.tensors(arguments)
    touched.pop("loss", None)
    if find_operation(kernel.name).gathers:
        touched["x"] = touched["out"]
    size = sum(math.prod(t.shape) * numpy_type(t.dtype).itemsize for t in touched.values())
    return _ReadyCall(call, size, "GB/s")


def _finish(call: Callable[[], object], backend: Backend[Any]) -> None:
    call()
    backend.synchronize()


def machine(sides: dict[str, Backend[Any]], timer: Timer) -> dict[str, Any]:
    """Describe all that a time depends on."""
    versions = {"nativenn": nativenn.__version__, "numpy": np.__version__}
    return {
        "processor": processor_name(),
        "cpus": usable_cpus(),
        "system": platform.platform(),
        "versions": versions | {"python": platform.python_version()},
        "threads": {k: v for k, v in os.environ.items() if k.endswith("_NUM_THREADS")},
        "backends": {name: backend.info() for name, backend in sides.items()},
        "schedule": vars(timer),
    }


def processor_name() -> str:
    """Return the model of this CPU."""
    try:
        with open("/proc/cpuinfo", encoding="utf-8", errors="replace") as file:
            names = [
                line.partition(":")[2].strip() for line in file if line.startswith("model name")
            ]
    except OSError:
        names = []
    return names[0] if names else platform.processor() or platform.machine()
