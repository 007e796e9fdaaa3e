"""Putting one case to a backend, and watching for all that can go wrong short of a crash."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from nativenn.check._cases import CATALOG
from nativenn.check._cases._case import Case
from nativenn.check._cases._operation import Outputs
from nativenn.check._judging.compare import (
    WRONG_KIND,
    Expectation,
    Verdict,
    collect,
    evaluate,
    overwrites,
)
from nativenn.check._judging.derivative import check_gradient
from nativenn.check._judging.faults import (
    CHANGED_INPUT,
    NOT_REPEATABLE,
    SHARES_MEMORY,
    STALE_READ,
    STRAY_WRITE,
    Fault,
    difference,
    raised,
    require_written,
)
from nativenn.check._judging.memory import STALE, Slot, bits, is_stale, same_bits
from nativenn.check._judging.rounding import Array
from nativenn.traits import Backend, Unsupported
from nativenn.traits._kernel import KERNELS, Arguments, returned

_THREADS = 3


class Trial:
    """A case laid out in guarded memory, to run on any number of backends."""

    def __init__(self, case: Case, arguments: Arguments, expectation: Expectation) -> None:
        self._case, self._op, self._expectation = case, case.operation, expectation
        self._kernel = KERNELS[case.operation]
        self._arguments = arguments = _with_out(case, arguments, expectation)
        self._given = given = self._kernel.tensors(arguments)
        # A tensor that is passed twice has one slot, so the dictionaries go by its identity.
        written = {id(a) for label, a in given.items() if self._kernel.is_written(label)}
        self._read = {id(a) for n, a in given.items() if not overwrites(self._op, n, arguments)}
        # Packed weights and their sums must agree, so only the data of such a call is varied.
        tied = [a for n, a in given.items() if n != "x" and a.dtype.kind != "f"]
        self._tied = set(map(id, tied)) if CATALOG[self._op].derived else set()
        self._slots = {
            id(a): Slot(a, case.layout, written=id(a) in written) for a in given.values()
        }
        self._views = {key: slot.view for key, slot in self._slots.items()}
        self._overlapped = 0
        if case.layout == "overlapping" and "out" in given and id(given["out"]) not in self._read:
            first, out = next(iter(given.values())), given["out"]
            slot = Slot(first, "plain", written=True, room=out.nbytes + out.itemsize)
            self._overlapped = id(first)
            self._slots[id(first)] = slot
            self._views |= {id(first): slot.view, id(out): slot.overlap(out)}
            del self._slots[id(out)]
        self._accepted: tuple[Outputs, Verdict] | None = None
        self._earlier: Outputs = {}

    def run(self, backend: Backend[Any]) -> Verdict:
        """Run the case over two kinds of leftovers in and around its tensors."""
        subnormals = _keeps_subnormals()
        try:
            verdict = self._examine(backend)
        except Fault as fault:
            return fault.verdict
        except Unsupported as error:
            return Verdict(skipped=f"Unsupported: {error}")
        except (Exception, SystemExit) as error:
            if self._overlapped and isinstance(error, ValueError):
                return Verdict()
            return raised(error)
        if _keeps_subnormals() != subnormals:
            detail = "the thread's flush-to-zero setting is not what it was before the call"
            return Verdict(problem="changed the FPU mode", detail=detail)
        return verdict

    def _examine(self, backend: Backend[Any]) -> Verdict:
        if self._case.layout == "reused":
            self._call(backend, 1, decoy=True)
        turn = self._case.seed % 2 if self._accepted else 0
        results = self._call(backend, turn)
        # Variants of one backend often agree to the bit. Then the result is known to be right, and
        # not to come from the leftovers of this call, since it also came with other ones.
        if self._accepted is None or not _identical(results, self._accepted[0]):
            runs = {turn: results, 1 - turn: self._call(backend, 1 - turn)}
            if self._op != "empty" and difference(runs[0], runs[1]):
                self._diagnose(backend, runs[0], runs[1])
            verdict = self._expectation.judge(results)
            if verdict.problem:
                return verdict
            self._accepted = results, verdict
        verdict = self._accepted[1]
        if self._case.layout == "concurrent" and self._op != "empty":
            self._race(backend)
        elif self._case.layout == "gradient" and not self._expectation.low_precision:
            slope = check_gradient(backend, self._op, self._arguments, results)
            return replace(slope, share=verdict.share)
        return verdict

    def _call(self, backend: Backend[Any], turn: int, decoy: bool = False) -> Outputs:
        """Make the call once, check the memory round it, and return copies of its results."""
        contents = {}
        for key, slot in self._slots.items():
            if key in self._read:
                contents[key] = self._decoy(slot.array) if decoy else slot.array
            slot.fill(turn, contents.get(key))
        placed = {key: backend.asarray(view) for key, view in self._views.items()}
        call = self._kernel.map_tensors(self._arguments, lambda _, array: placed[id(array)])
        call |= {name: _duplicate(call[name]) for name in ("rng", "data") if name in call}
        try:
            result = self._kernel.invoke(backend, call)
        except Unsupported:
            # A chain gives the same tensors to its next member.
            self._require_unchanged(backend, placed, contents, "wrote before raising Unsupported")
            raise
        live = collect(backend, self._op, call, result)
        for label, array in self._given.items():
            where = self._slots[id(array)].stray_write() if id(array) in self._slots else None
            if where:
                raise Fault(STRAY_WRITE, f"it wrote {where} of {label}")
        inputs = {key: values for key, values in contents.items() if not self._slots[key].written}
        self._require_unchanged(backend, placed, inputs, CHANGED_INPUT)
        if isinstance(call.get("data"), np.ndarray) and difference(
            {"data": call["data"]}, {"data": self._arguments["data"]}
        ):
            raise Fault(CHANGED_INPUT, "data has other values after the call")
        results = {label: np.array(array) for label, array in live.items()}
        self._check_returned(backend, call, result, live)
        return results

    def _require_unchanged(
        self, backend: Backend[Any], placed: dict[int, Any], before: dict[int, Array], problem: str
    ) -> None:
        for label, array in self._given.items():
            if id(array) in before:
                now = backend.to_numpy(placed[id(array)])
                detail = difference({label: before[id(array)]}, {label: now})
                if detail:
                    raise Fault(problem, detail)

    def _check_returned(
        self, backend: Backend[Any], call: Arguments, result: Any, live: Outputs
    ) -> None:
        """Require the ``out`` that was given, or else memory that is the caller's alone."""
        given = self._kernel.tensors(call)
        back = returned(result)
        for label in given:
            if label.startswith("out") and back.get(label) is not given[label]:
                raise Fault(WRONG_KIND, f"it did not return the {label} it was given")
        if self._op in ("asarray", "to_numpy"):
            return
        for label in back.keys() - given.keys() - {"loss"}:
            if not (backend._is_contiguous(back[label]) and backend._is_writable(back[label])):
                raise Fault(WRONG_KIND, f"{label} is not contiguous and writable")
            for name, array in self._given.items():
                if np.may_share_memory(live[label], self._views[id(array)]):
                    raise Fault(SHARES_MEMORY, f"{label} is a view of {name}")
            if np.may_share_memory(live[label], self._earlier.get(label, np.empty(0))):
                raise Fault(SHARES_MEMORY, f"{label} is the previous call's result too")
            # This memory is handed out again, and a kernel must not find the answer in it.
            if live[label].flags.writeable:
                bits(live[label])[...] = STALE[1]
        self._earlier = live

    def _diagnose(self, backend: Backend[Any], first: Outputs, second: Outputs) -> None:
        """Find out why two runs differ: by what was left in memory, or for no such reason."""
        for label in first.keys() & second.keys() & self._given.keys():
            unwritten = is_stale(first[label], 0) & is_stale(second[label], 1)
            require_written(label, unwritten)
        detail = difference(second, first) or ""
        for turn, earlier in ((1, second), (0, first), (0, first)):
            change = difference(earlier, self._call(backend, turn))
            if change:
                raise Fault(NOT_REPEATABLE, change)
        raise Fault(
            STALE_READ,
            f"{detail} with NaN, not numbers, left in out and round the inputs",
            self._expectation.judge(first).pattern,
        )

    def _decoy(self, array: Array) -> Array:
        """Return other values that are as valid: the same signs, or labels in a new order."""
        if id(array) in self._tied:
            return array
        other = array * 0.75 if array.dtype.kind == "f" else np.roll(array, 1)
        return np.asarray(other, array.dtype)

    def _race(self, backend: Backend[Any]) -> None:
        """Make calls from several threads, with different values so that shared scratch shows."""
        other = self._kernel.map_tensors(self._arguments, lambda _, array: self._decoy(array))
        calls = [self._arguments, other] * _THREADS
        alone = [evaluate(backend, self._op, call) for call in calls[:2]]

        def attempt(call: Arguments) -> Outputs:
            with np.errstate(all="ignore"):
                return evaluate(backend, self._op, call)

        with ThreadPoolExecutor(_THREADS) as pool:
            for i, results in enumerate(pool.map(attempt, calls)):
                change = difference(alone[i % 2], results)
                if change:
                    raise Fault(NOT_REPEATABLE, f"{change} when threads make calls at once")


def _with_out(case: Case, arguments: Arguments, expectation: Expectation) -> Arguments:
    """Add an ``out`` to a call that takes one, unless the case is about leaving it out."""
    parameters = KERNELS[case.operation].signature.parameters
    if "out" in arguments or "out" not in parameters or case.layout == "no out":
        return arguments
    outs = {
        label: np.empty(want.shape, expectation.types[label])
        for label, want in expectation.want.items()
        if label.startswith("out")
    }
    return arguments | {"out": outs["out"] if "out" in outs else tuple(outs.values())}


def _duplicate(value: Any) -> Any:
    """Return a deep copy, in which an array's axes keep their order and their directions."""
    if not isinstance(value, np.ndarray):
        return copy.deepcopy(value)
    backward = tuple(axis for axis, stride in enumerate(value.strides) if stride < 0)
    return np.flip(np.flip(value, backward).copy("K"), backward) if backward else value.copy("K")


def _identical(a: Outputs, b: Outputs) -> bool:
    return a.keys() == b.keys() and all(same_bits(a[label], b[label]) for label in a)


def _keeps_subnormals() -> bool:
    return sys.float_info.min / 4 * 4 == sys.float_info.min
