"""Checking the calls that a model makes, on its own shapes and weights."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from nativenn._dispatch.chain import Chain
from nativenn._dispatch.registry import get_backend
from nativenn._graph.trees import mapped
from nativenn.check._cases._case import select_operations
from nativenn.check._judging.compare import LOOKS_LIKE_ROUNDING, Verdict
from nativenn.check._judging.cross import CrossCheck, snapshot
from nativenn.check._judging.faults import RAISED
from nativenn.check._report import Failure, Outcome, Report
from nativenn.check._running.outcome import SKIPPED
from nativenn.traits import Backend, Unsupported
from nativenn.traits._kernel import KERNELS, Arguments

Example = Callable[[Any, bool], Any]
"""``example(model, training)`` returns a batch for the model."""


def fast_oracle(backend: Backend[Any]) -> Any:
    """Return a backend that can judge another at any size."""
    return get_backend("native" if type(backend) is type(get_backend("numpy")) else "numpy")


def run_pass(model: Any, x: Any, training: bool) -> None:
    """Predict, or else go forward and backward as a training step does."""
    if training:
        rng = np.random.default_rng(0)
        model.backward(mapped(lambda y: rng.normal(size=y.shape), model.forward(x, training=True)))
    else:
        model.predict(x)


class Tally(CrossCheck):
    """Records how each call went, and goes on. One that does not finish counts as unsupported."""

    def __init__(
        self, primary: Any, oracle: Any, bound: str, precision: str | None, strict: bool = False
    ) -> None:
        super().__init__(primary, oracle, bound=bound, precision=precision)
        self.outcomes: dict[str, Outcome] = {}
        self._strict = strict

    def _run(self, op: str, arguments: Arguments) -> Any:
        try:
            return super()._run(op, arguments)
        except Unsupported as error:
            reason = f"Unsupported: {error}"
            if self._strict:
                verdict = Verdict(problem=SKIPPED, detail=reason)
            else:
                verdict = Verdict(skipped=reason)
        except Exception as error:
            detail = f"{type(error).__name__}: {error}"
            verdict = Verdict(problem=RAISED, detail=detail)
        self._record(op, snapshot(self, op, arguments), verdict)
        raise Unsupported(verdict.skipped or verdict.detail)

    def _record(self, op: str, arguments: Arguments, verdict: Verdict) -> None:
        outcome = self.outcomes.setdefault(op, Outcome(op))
        if verdict.skipped:
            outcome.skipped[verdict.skipped] += 1
            return
        outcome.oracles[self._members[1].name] += 1
        if not verdict.problem:
            outcome.passed += 1
            outcome.share = max(outcome.share, verdict.share)
            return
        outcome.failed += 1
        advice = LOOKS_LIKE_ROUNDING if verdict.rounding else verdict.advice
        for i, known in enumerate(outcome.failures):
            if (known.problem, known.advice) == (verdict.problem, advice):
                outcome.failures[i] = replace(known, count=known.count + 1)
                return
        found = op, verdict.problem, verdict.detail, None, KERNELS[op].describe(arguments)
        outcome.failures.append(Failure(*found, (), 1, verdict.pattern, (), "", advice))


def check_model(
    open_model: Callable[[Any], Any],
    example: Example,
    backend: Any,
    against: Any,
    *,
    ops: list[str] | None,
    seed: int,
    bound: str,
    precision: str | None,
    strict: bool,
) -> Report:
    """Run ``open_model(backend)`` in both modes. ``numpy`` does what the backend cannot.

    It also stands in for ``reference`` as the oracle, which is too slow for a model.
    """
    names, backend = select_operations(ops), get_backend(backend)
    oracle = fast_oracle(backend) if against == "reference" else against
    tally = Tally(backend, oracle, bound, precision, strict)
    chain = Chain(tally, "numpy")
    model, report = (
        open_model(chain),
        Report(backend.name, seed, [], {}, bound=bound, precision=precision),
    )
    for mode, training in ("prediction", False), ("training", True):
        x = example(model, training)
        try:
            run_pass(model, x, training)
        except (NotImplementedError, ValueError) as error:
            if not training:
                raise
            report.unavailable[mode] = str(error)
        else:
            report.variants.append(
                f"{mode} on {mapped(lambda a: str(a.shape), x)}".replace("'", "")
            )
    report.outcomes = {name: tally.outcomes[name] for name in names if name in tally.outcomes}
    others = sorted({op for op, _ in chain.calls if op in names and op not in tally.outcomes})
    if others:
        report.unavailable[", ".join(others)] = "left to other operations, or to numpy"
    return report
