"""Comparing a call's results with an oracle's, element by element."""

import copy
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from nativenn.check._cases._operation import OperationCases, Outputs, kernel_of
from nativenn.check._judging.patterns import find_pattern
from nativenn.check._judging.rounding import Array, Rounding
from nativenn.traits import Backend
from nativenn.traits._kernel import Arguments, returned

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


def overwrites(op: str, label: str, arguments: Arguments) -> bool:
    """Say whether a call writes a tensor without reading it."""
    kernel = kernel_of(op)
    updates = "dst" in kernel.required or arguments.get("beta")
    return kernel.is_written(label) and not updates


def collect(backend: Backend[Any], op: str, arguments: Arguments, result: Any) -> Outputs:
    """Return all that a finished call wrote or returned, as arrays that may share its memory."""
    backend.synchronize()
    kernel = kernel_of(op)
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
    moved = kernel_of(op).map_tensors(
        arguments, lambda _, array: backend.asarray(np.array(array, order="C"))
    )
    if "rng" in moved:
        moved["rng"] = copy.deepcopy(moved["rng"])
    return collect(backend, op, moved, kernel_of(op).invoke(backend, moved))


def widened(op: str, arguments: Arguments) -> Arguments:
    """Return a call with its float tensors in float64."""
    with np.errstate(invalid="ignore"):  # an unwritten output may hold any bits
        return kernel_of(op).map_tensors(
            arguments,
            lambda _, a: a.astype(np.float64, copy=False) if a.dtype.kind == "f" else a,
        )


class Expectation:
    """An oracle's results for a call, with a bound for each of their elements.

    ``precise`` says that the oracle worked in float64. Unless that is wider than the call's own
    type, it has rounded as much as the backend, and the bounds are doubled.
    """

    def __init__(
        self,
        operation: OperationCases,
        arguments: Arguments,
        want: Outputs,
        precise: bool,
        normwise: bool = False,
    ) -> None:
        op = operation.name
        self._operation = operation
        self._given = (arguments, want, precise)
        self._normwise = normwise and operation.normwise is not None
        self.want, self._bounds = want, dict.fromkeys(want, np.zeros(()))
        self.types = {label: array.dtype for label, array in want.items()}
        if kernel_of(op).storage:
            return
        given = kernel_of(op).tensors(arguments)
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
        call = SimpleNamespace(**kernel_of(op).with_defaults(widened(op, arguments)))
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
            return Verdict(problem="wrong kind of result", detail=detail)
        share = 0.0
        for label, want in self.want.items():
            got, dtype = results[label], self.types[label]
            if got.shape != want.shape or got.dtype != dtype:
                detail = f"{label} is {got.dtype}{got.shape}, but must be {dtype}{want.shape}"
                return Verdict(problem="wrong kind of result", detail=detail)
            if self._operation.name == "empty":
                continue
            with np.errstate(all="ignore"):
                shares = self._shares(got, want, self._bounds[label])
                share = max(share, float(shares.max(initial=0.0)))
                if share > 1:
                    verdict = self._explain(label, got, shares)
                    return replace(verdict, rounding=self._passes_normwise(results))
        return Verdict(share)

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

    def _explain(self, label: str, got: Array, shares: Array) -> Verdict:
        want, wrong = self.want[label], shares > 1
        ranks = np.where(np.isinf(shares), np.abs(got - want.astype(np.float64)), 0.0)
        worst = np.unravel_index(np.argmax(ranks if ranks.any() else shares), want.shape)
        bound = float(np.broadcast_to(self._bounds[label], want.shape)[worst])
        name = f"{label}[{', '.join(map(str, worst))}]" if worst else label
        detail = f"{name} is {got[worst]!s}, but should be {want[worst].astype(got.dtype)!s}"
        if not bound:
            detail += " exactly"
        elif np.isfinite(shares[worst]):
            detail += f" +- {bound:.2g}: {shares[worst]:.3g} times the bound"
        if wrong.size > 1:
            detail += f"; {int(wrong.sum())} of {wrong.size} elements are wrong"
        return Verdict(float(shares[worst]), "wrong values", detail, find_pattern(got, want, wrong))


def _is_whole(array: Array) -> bool:
    start = array.flat[:8]
    return bool((start % 1 == 0).all() and (np.rint(array) == array).all())
