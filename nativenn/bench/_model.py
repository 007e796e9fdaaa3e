"""Timing the kernels that a model calls, on several backends."""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from nativenn._dispatch.binding import route
from nativenn._dispatch.chain import Chain
from nativenn._dispatch.composite import Composite
from nativenn._dispatch.kernel_call import BoundCall, KernelCall
from nativenn.bench._results import Result, Results
from nativenn.bench._run import Job, machine, named_backends, time_jobs, untimed
from nativenn.bench._timer import Timer
from nativenn.check._cases._case import select_operations
from nativenn.check._judging.cross import snapshot
from nativenn.check._running.model import Example, Tally, fast_oracle, run_pass
from nativenn.traits import Backend, Unsupported
from nativenn.traits._kernel import KERNELS, TRAITS, Arguments


class _Log:
    """The first call of each kind, and how many there have been, by operation and title."""

    def __init__(self) -> None:
        self.first: dict[tuple[str, str], Arguments] = {}
        self.counts = Counter[tuple[str, str]]()


class _LoggingBackend(Composite):
    def __init__(self, member: Backend[Any], log: _Log) -> None:
        super().__init__((member,), (trait for trait in TRAITS if isinstance(member, trait)))
        self._log = log

    def _intercept(self, call: KernelCall) -> BoundCall:
        bound = route(self._members[0], call)
        return bound if call.kernel.storage else partial(self._record, call, bound)

    def _record(self, call: KernelCall, bound: BoundCall) -> object:
        op = call.kernel.name
        before = snapshot(self, op, call.public_arguments())
        result = bound()
        key = op, _title(op, before)
        self._log.first.setdefault(key, before)
        self._log.counts[key] += 1
        return result


def bench_model(
    open_model: Callable[[Any], Any],
    example: Example,
    backends: Sequence[str],
    timer: Timer,
    *,
    ops: list[str] | None,
    training: bool,
    bound: str,
    precision: str | None,
    progress: Callable[[list[Result]], object] | None,
) -> Results:
    """Check and time each kind of call in a pass of ``open_model(backend)``, on its own values."""
    names, sides, log = select_operations(ops), named_backends(backends), _Log()
    # The backend with the fewest traits chooses the kernels, so that it can take part in them.
    members = sorted(sides.values(), key=lambda b: sum(isinstance(b, trait) for trait in TRAITS))
    chain = Chain(
        *(_LoggingBackend(b, log) for b in (*members, *named_backends(["native"]).values()))
    )
    model = open_model(chain)
    x = example(model, training)
    for _ in range(2):  # The first pass also packs the weights.
        log.first.clear()
        log.counts.clear()
        run_pass(model, x, training)

    results = Results(machine(sides, timer))
    for op in dict.fromkeys(op for op, _ in log.first if op in names):
        calls = {title: arguments for (own, title), arguments in log.first.items() if own == op}
        rows = {
            name: [
                replace(
                    _check(name, backend, op, title, call, bound, precision),
                    calls=log.counts[op, title],
                )
                for title, call in calls.items()
            ]
            for name, backend in sides.items()
        }
        jobs = [Job(op, partial(copy.deepcopy, call)) for call in calls.values()]
        timed = time_jobs(sides, jobs, rows, timer)
        results.results += timed
        if progress is not None:
            progress(timed)
    return results


def _title(op: str, arguments: Arguments) -> str:
    """Write a call without its outputs, and without what is absent or differs each time."""
    shown = {k: v for k, v in arguments.items() if v is not None and k not in ("out", "seed")}
    return KERNELS[op].describe(shown).removeprefix(f"{op}(").removesuffix(")")


def _check(
    name: str,
    backend: Backend[Any],
    op: str,
    title: str,
    arguments: Arguments,
    bound: str,
    precision: str | None,
) -> Result:
    kernel = KERNELS[op]
    if not isinstance(backend, kernel.trait):
        return Result(op, title, name, skipped=f"no {kernel.trait.__name__} trait")
    tally = Tally(backend, fast_oracle(backend), bound, precision)
    with suppress(Unsupported):
        kernel.invoke(tally, kernel.map_tensors(arguments, lambda _, t: backend.asarray(t.copy())))
    return untimed(tally.outcomes[op], title, name)
