"""Timing the checker's cases on several backends."""

import os
import platform
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import nativenn
from nativenn._cpus import usable_cpus
from nativenn._dispatch.calls import (
    STORAGE,
    call_of,
    invoke,
    map_tensors,
    returned,
    signature,
    tensors,
)
from nativenn._dispatch.registry import get_backend
from nativenn.bench._results import Result, Results
from nativenn.bench._timer import Schedule
from nativenn.check._case import Case, find_operation, select_operations
from nativenn.check._run import TIMEOUT, BackendLike, run_cases, source_of, start_workers
from nativenn.traits import Backend


def bench_backends(
    backends: Sequence[BackendLike] = ("native", "numpy"),
    *,
    ops: str | Iterable[str] | None = None,
    cases: Iterable[Case] | None = None,
    dtype: str = "float32",
    rounds: int = 5,
    seconds: float = 0.03,
    pause: float = 0.15,
    timeout: float = TIMEOUT,
    isolation: str = "fork",
    progress: Callable[[list[Result]], object] | None = None,
) -> Results:
    """Check and then time the public methods ``ops``, or all, at typical sizes in ``dtype``.

    Give ``cases`` in place of ``ops`` for your own sizes. Every backend writes into an ``out`` that
    exists already. ``rounds``, ``seconds`` and ``pause`` are as in `measure`, and ``timeout`` and
    ``isolation`` as in `check_backend`. ``progress`` is called with each operation's results.
    """
    schedule = Schedule(rounds, seconds, pause)
    if ops is not None and cases is not None:
        raise ValueError("bench: both ops and cases are given, but they are alternatives")
    chosen = _typical_cases(ops, dtype) if cases is None else list(cases)
    sides = _named([backends] if isinstance(backends, (str, Backend, type)) else backends)
    results = Results(_machine(sides) | {"schedule": vars(schedule)})
    for op in dict.fromkeys(case.operation for case in chosen):
        group = [case for case in chosen if case.operation == op]
        rows = {name: _check(name, b, group, timeout, isolation) for name, b in sides.items()}
        with np.errstate(all="ignore"):
            timed = _time(sides, group, rows, schedule)
        results.results += timed
        if progress is not None:
            progress(timed)
    return results


def _typical_cases(ops: str | Iterable[str] | None, dtype: str) -> list[Case]:
    names = [name for name in select_operations(ops) if ops is not None or name not in STORAGE]
    return [
        Case(name, {k: v for k, v in p.items() if k != "values"}, dtype, p.get("values", "normal"))
        for name in names
        for p in find_operation(name).timed
    ]


def _named(backends: Sequence[BackendLike]) -> dict[str, Backend[Any]]:
    if not backends:
        raise ValueError("bench: no backend is given, but it needs at least one")
    sides: dict[str, Backend[Any]] = {}
    for backend in map(get_backend, backends):
        twin = f" #{len(sides) + 1}" if backend.name in sides else ""
        sides[backend.name + twin] = backend
    return sides


def _check(
    name: str, backend: Backend[Any], cases: list[Case], timeout: float, isolation: str
) -> list[Result]:
    """Return a result without a time for each case, which says if it must not be timed."""
    # In float64, numpy would be its own oracle at these sizes.
    alone = type(backend) is type(get_backend("numpy")) and any(c.dtype == "float64" for c in cases)
    rows = []
    oracle = "native" if alone else "reference"
    with start_workers(backend, oracle, timeout, isolation, vary=False) as workers:
        for case in cases:
            outcome = run_cases(workers, case.operation, [case], source_of(backend), small=False)
            title = " ".join([case.dtype, *(f"{k}={v}" for k, v in case.params.items())])
            failure = next((f"{f.problem}: {f.detail}" for f in outcome.failures), None)
            skipped = next(iter(outcome.skipped), None)
            rows.append(Result(case.operation, title, name, skipped=skipped, failure=failure))
    return rows


def _time(
    sides: dict[str, Backend[Any]],
    cases: list[Case],
    rows: dict[str, list[Result]],
    schedule: Schedule,
) -> list[Result]:
    """Add times to the ``rows`` that passed their check, and return them all, case by case."""
    calls = {
        name: {
            i: _prepare(backend, cases[i])
            for i, row in enumerate(rows[name])
            if not (row.skipped or row.failure)
        }
        for name, backend in sides.items()
    }
    timings = schedule.alternate({name: [f for f, _ in c.values()] for name, c in calls.items()})
    results = []
    for i, case in enumerate(cases):
        op, first = find_operation(case.operation), None
        for name in sides:
            row = rows[name][i]
            if i in calls[name]:
                timing = timings[name].pop(0)
                first = first or timing.median
                row = replace(row, timing=timing, ratio=timing.median / first)
                if op.multiplies:
                    row = replace(row, amount=2 * op.work(case.params), unit="GFLOP/s")
                else:
                    row = replace(row, amount=calls[name][i][1])
            results.append(row)
    return results


def _prepare(backend: Backend[Any], case: Case) -> tuple[Callable[[], object], int]:
    """Return a function that makes the case's call and waits for it, and its tensors' bytes."""
    op = case.operation
    arguments = map_tensors(op, case.arguments(), lambda _, array: backend.asarray(array))
    result = invoke(backend, op, arguments)
    if "out" in signature(op).parameters:
        arguments["out"] = result
    touched = returned(result) | tensors(op, arguments)
    size = sum(
        int(np.prod(t.shape)) * t.dtype.itemsize for label, t in touched.items() if label != "loss"
    )
    call = call_of(backend, op, arguments)
    if type(backend).synchronize is Backend.synchronize:
        return call, size
    return partial(_finish, call, backend), size


def _finish(call: Callable[[], object], backend: Backend[Any]) -> None:
    call()
    backend.synchronize()


def _machine(sides: dict[str, Backend[Any]]) -> dict[str, Any]:
    versions = {"nativenn": nativenn.__version__, "numpy": np.__version__}
    return {
        "processor": processor_name(),
        "cpus": usable_cpus(),
        "system": platform.platform(),
        "versions": versions | {"python": platform.python_version()},
        "threads": {k: v for k, v in os.environ.items() if k.endswith("_NUM_THREADS")},
        "backends": {name: backend.info() for name, backend in sides.items()},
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
