"""Comparing a call's results with an oracle's, element by element."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from nativenn.check._cases._operation import OperationCases, Outputs, vectorised
from nativenn.check._judging.patterns import find_pattern
from nativenn.check._judging.rounding import Array, Rounding, size
from nativenn.check._judging.tolerance import (
    PRECISIONS,
    Grid,
    Tolerance,
    apparent_precision,
    lower_precision_advice,
    settle,
    typical_size,
)
from nativenn.traits import Backend, Unsupported
from nativenn.traits._kernel import KERNELS, Arguments, returned

WRONG = "wrong values"
WRONG_KIND = "wrong kind of result"
LOOKS_LIKE_ROUNDING = (
    "the difference looks like rounding in a transform, as in Winograd's or Fourier's method; "
    "if the kernel uses one, check it with --bound normwise"
)


class Mismatch(AssertionError):
    """A backend's result differs from the oracle's by more than rounding explains."""


@dataclass(frozen=True)
class Verdict:
    """What came of one call."""

    share: float = 0.0
    """The largest share of its bound that an element's error used."""
    problem: str | None = None
    """The kind of failure in a few words, or ``None`` if there is none."""
    detail: str = ""
    pattern: str | None = None
    skipped: str | None = None
    """Why the call was not made."""
    rounding: bool = False
    """Whether wrong values would pass under the normwise bound."""
    advice: str | None = None


def overwrites(op: str, label: str, arguments: Arguments) -> bool:
    """Say whether a call writes a tensor without reading it."""
    kernel = KERNELS[op]
    updates = "dst" in kernel.required or arguments.get("beta")
    return kernel.is_written(label) and not updates


def collect(backend: Backend[Any], op: str, arguments: Arguments, result: Any) -> Outputs:
    """Return all that a finished call wrote or returned, as arrays that may share its memory."""
    backend.synchronize()
    kernel = KERNELS[op]
    found = {label: t for label, t in kernel.tensors(arguments).items() if kernel.is_written(label)}
    arrays = {
        label: np.asarray(t) if label == "loss" or op == "to_numpy" else backend.to_numpy(t)
        for label, t in (returned(result) | found).items()
    }
    if "rng" in arguments:
        arrays["the generator's next draw"] = copy.deepcopy(arguments["rng"]).random(1)
    return arrays


def evaluate(backend: Backend[Any], op: str, arguments: Arguments) -> Outputs:
    """Run a call whose tensors are NumPy arrays, and leave those as they are."""
    moved = KERNELS[op].map_tensors(
        arguments, lambda _, array: backend.asarray(np.array(array, order="C"))
    )
    if "rng" in moved:
        moved["rng"] = copy.deepcopy(moved["rng"])
    return collect(backend, op, moved, KERNELS[op].invoke(backend, moved))


def widened(op: str, arguments: Arguments) -> Arguments:
    """Return a call with its float tensors in float64."""
    with np.errstate(invalid="ignore"):  # an unwritten output may hold any bits
        return KERNELS[op].map_tensors(
            arguments,
            lambda _, a: a.astype(np.float64, copy=False) if a.dtype.kind == "f" else a,
        )


class Expectation:
    """An oracle's results for a call, with a bound for each of their elements.

    ``precise`` says that the oracle worked in float64. Unless that is wider than the call's own
    type, it has rounded as much as the backend, and the bounds are doubled. A ``precision``
    below float32 allows for rounding the inputs and the results to it as well.
    """

    def __init__(
        self,
        operation: OperationCases,
        arguments: Arguments,
        want: Outputs,
        precise: bool,
        normwise: bool = False,
        precision: str | None = None,
    ) -> None:
        op = operation.name
        self._operation = operation
        self._given = (arguments, want, precise)
        low = precision is not None and PRECISIONS[precision].low and not KERNELS[op].storage
        self.low_precision = precision if low else None
        self._normwise = normwise and operation.normwise is not None
        self.want, self._bounds = want, dict.fromkeys(want, np.zeros(()))
        self.types = {label: array.dtype for label, array in want.items()}
        if KERNELS[op].storage:
            return
        given = KERNELS[op].tensors(arguments)
        floats = [array.dtype for array in given.values() if array.dtype.kind == "f"]
        for label in want.keys() - {"loss"}:
            if want[label].dtype.kind == "f":
                self.types[label] = given[label].dtype if label in given else floats[0]
        if operation.bound is None:
            return
        dtype = min(floats, key=lambda kind: kind.itemsize)
        inputs = [a for label, a in given.items() if not overwrites(op, label, arguments)]
        inputs += [np.asarray(value) for value in arguments.values() if isinstance(value, float)]
        self.want = {label: array.astype(np.float64, copy=False) for label, array in want.items()}
        call = SimpleNamespace(**KERNELS[op].with_defaults(widened(op, arguments)))
        with np.errstate(all="ignore"):
            rounding = Rounding.of(dtype, all(map(_is_whole, inputs)))
            bounds = operation.bound(rounding, call, self.want)
            if normwise and operation.normwise is not None:
                bounds = np.add(bounds, operation.normwise(rounding, call, self.want))  # type: ignore[arg-type]
            for label in want:
                bound = bounds[label] if isinstance(bounds, dict) else bounds
                bound = np.where(np.isnan(bound), np.inf, bound)
                self._bounds[label] = bound if precise and dtype == np.float32 else 2 * bound

    def judge(self, results: Outputs) -> Verdict:
        """Compare a backend's results with the oracle's."""
        if results.keys() != self.want.keys():
            detail = f"its results are {sorted(results)}, but must be {sorted(self.want)}"
            return Verdict(problem=WRONG_KIND, detail=detail)
        share = 0.0
        for label, want in self.want.items():
            got, dtype = results[label], self.types[label]
            if got.shape != want.shape or got.dtype != dtype:
                detail = f"{label} is {got.dtype}{got.shape}, but must be {dtype}{want.shape}"
                return Verdict(problem=WRONG_KIND, detail=detail)
            if self._operation.name == "empty":
                continue
            with np.errstate(all="ignore"):
                shares = self._shares(got, want, self._bounds[label])
                share = max(share, float(shares.max(initial=0.0)))
                if share > 1 and not self.low_precision:
                    verdict = self._advised(label, got, self._bounds[label], shares)
                    return replace(verdict, rounding=self._passes_normwise(results))
        if share > 1 and self.low_precision:
            with np.errstate(all="ignore"):
                return self._judge_rounded(results, self.low_precision)
        return Verdict(share)

    def _advised(self, label: str, got: Array, bounds: Array, shares: Array) -> Verdict:
        verdict, want = explain(label, got, self.want[label], bounds, shares), self.want[label]
        if want.dtype.kind != "f":
            return verdict
        lower = apparent_precision(got, want.astype(np.float64), self.low_precision or "float32")
        return replace(verdict, advice=lower and lower_precision_advice(lower))

    def _judge_rounded(self, results: Outputs, precision: str) -> Verdict:
        """Judge by bounds that are measured on `vectorised`, with rounded inputs."""
        op, rounding = self._operation.name, PRECISIONS[precision]
        kernel, arguments = KERNELS[op], widened(op, self._given[0])
        inputs = [
            a for n, a in kernel.tensors(arguments).items() if not overwrites(op, n, arguments)
        ]
        floats = [array for array in inputs if array.dtype.kind == "f"]
        overflows = any(size(array).max(initial=0.0) > rounding.largest / 2 for array in floats)
        tolerances = {}
        for label, want in self.want.items():
            if self.types[label].kind != "f":
                tolerance = Tolerance(want, 0.0)
            else:
                want = want.astype(np.float64)
                tolerance = Tolerance(
                    want, rounding.unit, self._bounds[label] + rounding.negligible
                )
                tolerance.allow_steps_of(typical_size(want))
                agree = self._shares(results[label], want, self._bounds[label]) == 0
                tolerance.leave_open(
                    (size(want) > rounding.largest / 2) | agree & ~np.isfinite(want)
                )
            tolerance.leave_open(np.array(overflows))
            tolerances[label] = tolerance

        def probes() -> Iterator[None]:
            rng = np.random.default_rng(0)
            while True:
                grid = Grid(rounding, rounding.unit, rng)
                rounded = kernel.map_tensors(arguments, partial(_round_floats, grid))
                with suppress(Unsupported, ValueError):
                    for label, result in evaluate(vectorised(), op, rounded).items():
                        tolerances[label].add_probe(result)
                yield

        share = settle(tolerances, results, probes())
        if share <= 1:
            return Verdict(share)
        label, verdict = explain_tolerances(tolerances, results, share)
        lower = apparent_precision(results[label], tolerances[label].want, precision)
        return replace(verdict, advice=lower and lower_precision_advice(lower))

    def _passes_normwise(self, results: Outputs) -> bool:
        if self._normwise or self._operation.normwise is None:
            return False
        return not Expectation(self._operation, *self._given, normwise=True).judge(results).problem

    def _shares(self, got: Array, want: Array, bound: Array) -> Array:
        """Return each error as a share of its bound."""
        if not bound.any() and np.array_equal(got, want):
            return np.zeros(())
        if got.dtype.kind != "f":
            return np.where(got == want, 0.0, np.inf)
        shares = np.asarray(np.abs(got - want) / bound)
        if shares.max(initial=0.0) <= 1:
            return shares
        agree = (got == want) | (np.isnan(got) & np.isnan(want)) | np.isinf(bound)
        agree |= (got == 0) & (np.abs(want) < np.finfo(got.dtype).tiny)
        if self._normwise or (self._operation.rearranges and bound.any()):
            agree |= ~np.isfinite(got) & ~np.isfinite(want)
        return np.where(agree, 0.0, np.where(np.isnan(shares), np.inf, shares))


def explain(label: str, got: Array, want: Array, bounds: Array, shares: Array) -> Verdict:
    """Describe the worst element of a result, and what the wrong ones have in common."""
    wrong = shares > 1
    ranks = np.where(np.isinf(shares), np.abs(got - want.astype(np.float64)), 0.0)
    worst = np.unravel_index(np.argmax(ranks if ranks.any() else shares), want.shape)
    bound = float(np.broadcast_to(bounds, want.shape)[worst])
    name = f"{label}[{', '.join(map(str, worst))}]" if worst else label
    detail = f"{name} is {got[worst]!s}, but should be {want[worst].astype(got.dtype)!s}"
    if not bound:
        detail += " exactly"
    elif np.isfinite(shares[worst]):
        detail += f" +- {bound:.2g}: {shares[worst]:.3g} times the bound"
    if wrong.size > 1:
        detail += f"; {int(wrong.sum())} of {wrong.size} elements are wrong"
    return Verdict(float(shares[worst]), WRONG, detail, find_pattern(got, want, wrong))


def explain_tolerances(
    tolerances: dict[str, Tolerance], results: Outputs, share: float
) -> tuple[str, Verdict]:
    """Name and describe the first result that is wrong."""
    for label, tolerance in tolerances.items():
        got, shares = results[label], tolerance.shares(results[label])
        if (shares > 1).any():
            if got.dtype.kind != "f" and tolerance.want.dtype.kind == "f":
                got = got.astype(np.float64)
            return label, explain(label, got, tolerance.want, tolerance.bound, shares)
    label = max(tolerances, key=lambda name: tolerances[name].overall_share(results[name]))
    detail = f"the errors of {label} as a whole are {share:.3g} times their bound"
    return label, Verdict(share, WRONG, detail)


def _round_floats(grid: Grid, label: str, array: Array) -> Array:
    return grid(array) if array.dtype.kind == "f" else array


def _is_whole(array: Array) -> bool:
    start = array.flat[:8]
    return bool((start % 1 == 0).all() and (np.rint(array) == array).all())
