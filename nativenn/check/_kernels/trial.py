"""Putting one case to a kernel, and watching for all that can go wrong short of a crash."""

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from nativenn.check._cases._operation import Outputs
from nativenn.check._judging.compare import WRONG, WRONG_KIND, Verdict, explain_tolerances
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
from nativenn.check._judging.rounding import Array
from nativenn.check._judging.tolerance import PRECISIONS, Tolerance
from nativenn.check._kernels.case import FIRST_LONG, KernelCase
from nativenn.check._kernels.example import Example, Unsuitable
from nativenn.check._kernels.guards import Allocations, Guarded, poison_value, strides_for
from nativenn.check._kernels.library import LibraryTensor
from nativenn.check._kernels.reference import (
    GRADIENT,
    BadResult,
    Expected,
    Reference,
    gradients_of,
    results_of,
    type_names,
    upstream_values,
)
from nativenn.check._kernels.tensors import read
from nativenn.check._running.runner import Setup

# A case with a longer axis than this is called only once, unless it fails.
_LONG = 1000


@dataclass(frozen=True)
class KernelVerdict(Verdict):
    """What came of one case."""

    seconds: float = 0.0
    """The processor time of one call of the kernel and one of the reference."""
    probing_seconds: float = 0.0
    """The processor time that it took to measure the bounds."""
    inner_elements: int = 0
    """At the first long length, the size of a step that is larger than inputs and results."""
    trivial: tuple[str, ...] = ()
    """The answers that need no work and would pass, such as ``"zeros"``."""
    constants: tuple[float, float] = (np.inf, -np.inf)
    """The least and the largest constant that would pass."""


@dataclass
class KernelRunner:
    """Runs cases in the current process."""

    kernel: Callable[..., Any]
    reference: Callable[..., Any]
    examples: Sequence[Example]
    precision: str | None
    gradients: bool
    ulps: float | None = None
    """If it is given, the kernel is `check_function`'s, and takes its result first."""
    survives_fork = True

    def __post_init__(self) -> None:
        self._references: dict[int, Reference] = {}

    def precision_of(self, case: KernelCase) -> str:
        """Return the precision that was asked for, or else the coarsest type of the inputs."""
        types = [tensor.type for tensor in self.examples[case.example].inputs if tensor.is_float]
        return self.precision or max(types, key=lambda t: PRECISIONS[t].unit, default="float32")

    def run(self, case: KernelCase, labels: Sequence[str]) -> Iterator[Setup | Verdict]:
        """Yield its setup and then, if the reference takes it, a verdict for each precision."""
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            example = self.examples[case.example]
            try:
                if case.example not in self._references:
                    learned = Reference(self.reference, example, self.gradients)
                    self._references[case.example] = learned
                reference, values = self._references[case.example], example.values(case)
                start = time.thread_time()
                expected = Expected(reference, case, values, reference.run(case, values), self.ulps)
                seconds = time.thread_time() - start
            except Unsuitable as error:
                yield Setup(skipped=str(error))
                return
            except Exception as error:
                yield Setup(error=f"{type(error).__name__}: {error}")
                return
            yield Setup("reference")
            for precision in labels:
                yield _KernelTrial(self.kernel, expected, seconds).run(precision)


class _Call(NamedTuple):
    """The results of one call."""

    live: dict[str, LibraryTensor]
    results: Outputs
    """Their values right after the call."""


class _KernelTrial:
    """A case laid out in guarded memory."""

    def __init__(self, kernel: Callable[..., Any], expected: Expected, seconds: float) -> None:
        self._kernel, self._expected, self._case = kernel, expected, expected.case
        self._reference, self._example = expected.reference, expected.reference.example
        self._reference_seconds, self._kernel_seconds = seconds, 0.0
        self._inputs = []
        for i, (given, shape) in enumerate(
            zip(self._example.inputs, self._case.shapes, strict=True)
        ):
            layout = self._case.layout_of(i)
            if layout == "broadcast" and i in self._reference.written:
                layout = "plain"
            strides = strides_for(shape, given.order, layout)
            self._inputs.append(Guarded(given.like, shape, strides, layout))
        self._earlier: dict[str, LibraryTensor] = {}

    def run(self, precision: str) -> Verdict:
        """Call the kernel on other values, and then twice on the case's, over different poison."""
        try:
            return self._examine(precision)
        except Fault as fault:
            return fault.verdict
        except BadResult as error:
            return Verdict(problem=WRONG_KIND, detail=str(error))
        except (Exception, SystemExit) as error:
            return raised(error)

    def _examine(self, precision: str) -> Verdict:
        values, decoy = self._expected.values, None
        lengths = self._example.lengths_in(self._case.shapes)
        thorough = all(new <= max(old, _LONG) for old, new in lengths.items())
        if thorough:
            with suppress(Exception):  # The reference has not been asked about these values.
                decoy = self._call(self._decoy(), 1)
        first = self._call(values, 0)
        verdict = self._judge(first, precision)
        if not (thorough or verdict.problem):
            return verdict
        second = self._call(values, 1)
        change = difference(first.results, second.results)
        # Sums in atomic additions differ from call to call, so each call is judged by itself.
        if change and not verdict.problem:
            verdict = self._judge(second, precision)
        if verdict.problem != WRONG:
            return verdict
        if change:
            self._find_unwritten(first, second)
            if not difference(first.results, self._call(values, 0).results):
                detail = f"{change} with other leftovers in new tensors and round the inputs"
                return replace(verdict, problem=STALE_READ, detail=detail)
            if not self._judge(second, precision).problem:
                return replace(verdict, problem=NOT_REPEATABLE)
        elif decoy and not difference(decoy.results, first.results) and self._varies(first):
            advice = "other values gave the same result, as if it were cached or an input ignored"
            return replace(verdict, advice=advice)
        return verdict

    def _varies(self, call: _Call) -> bool:
        return any(
            np.unique(result).size > 1 or result.size == 1 for result in call.results.values()
        )

    def _decoy(self) -> list[Array]:
        """Return values for an earlier call. Integers stay if they can, since they are valid."""
        other = replace(self._case, values="in range", seed=self._case.seed + 1)
        any_drawn = any(given.is_drawn for given in self._example.inputs)
        decoys = []
        triples = self._example.inputs, self._expected.values, self._example.values(other)
        for given, real, drawn in zip(*triples, strict=True):
            if any_drawn and not given.is_drawn:
                drawn = real
            elif self._case.layout == "edited" and real.size:
                middle = np.arange(real.size).reshape(real.shape) == real.size * 3 // 7
                drawn = np.where(middle, 16 if given.is_drawn else drawn, real)
            decoys.append(drawn)
        return decoys

    def _call(self, values: Sequence[Array], turn: int) -> _Call:
        """Make the call once, and check the memory round it."""
        for guarded, array in zip(self._inputs, values, strict=True):
            guarded.fill(array, turn)
        earlier = {label: read(tensor) for label, tensor in self._earlier.items()}
        tensors, allocations = [guarded.tensor for guarded in self._inputs], Allocations(turn)
        learners = {i: tensors[i].requires_grad_() for i in self._reference.learners(self._case)}
        arguments, library = self._example.arguments(tensors), self._example.library
        start = time.thread_time()
        with library.recording(bool(learners)):
            if self._expected.ulps is None:
                with library.allocating(allocations):
                    returned = self._kernel(*arguments)
            else:
                (want,) = self._expected.want.values()
                returned = allocations(np.empty(want.shape, tensors[0].dtype), True)
                self._kernel(returned, *arguments)
            live = results_of(returned)
            if learners and any(label.startswith(GRADIENT) for label in self._expected.want):
                live |= self._backward(live, learners, allocations, turn)
        live |= {
            f"input {i}": t for i, t in enumerate(tensors) if f"input {i}" in self._expected.want
        }
        results = {label: read(tensor) for label, tensor in live.items()}
        self._kernel_seconds = time.thread_time() - start
        self._check_memory(values, allocations)
        # A result that is a view of an input changes with it.
        if not self._reference.written:
            change = difference(earlier, {label: read(t) for label, t in self._earlier.items()})
            if change:
                raise Fault(SHARES_MEMORY, f"in the previous call's results, {change}")
        self._earlier = live
        return _Call(live, results)

    def _backward(
        self,
        live: dict[str, LibraryTensor],
        learners: dict[int, LibraryTensor],
        made: Allocations,
        turn: int,
    ) -> dict[str, LibraryTensor]:
        flowing = {label: y for label, y in live.items() if getattr(y, "requires_grad", False)}
        if not flowing:
            raise Fault("has no gradient", "none of its results can be differentiated")
        constant, expected = sorted(live.keys() - flowing.keys()), self._expected
        if constant != list(expected.constant):
            expected.constant = constant
            expected.want = self._reference.run(self._case, expected.values, constant)
        gaps = self._case.only is None and self._case.layout in ("padded", "strided", "transposed")
        above = []
        for label, y in flowing.items():
            shape, layout = tuple(y.shape), self._case.layout if gaps else "plain"
            above.append(Guarded(y, shape, strides_for(shape, tuple(range(y.ndim)), layout)))
            above[-1].fill(upstream_values(self._case, label, shape), turn)
        with self._example.library.allocating(made):
            tensors = [guarded.tensor for guarded in above]
            return gradients_of(self._example, list(flowing.values()), tensors, learners)

    def _check_memory(self, values: Sequence[Array], allocations: Allocations) -> None:
        where = allocations.stray_write()
        if where:
            raise Fault(STRAY_WRITE, f"it wrote {where}")
        for i, guarded in enumerate(self._inputs):
            label, now = f"input {i}", read(guarded.tensor)
            if i not in self._reference.written and not np.array_equal(now, values[i], True):
                change = difference({label: np.array(values[i], order="C")}, {label: now})
                raise Fault(CHANGED_INPUT, change or label)
            # Looking for a stray write restores an input's values, which may be a result.
            where = guarded.stray_write()
            if where:
                raise Fault(STRAY_WRITE, f"it wrote {where} of {label}")

    def _judge(self, call: _Call, precision: str) -> Verdict:
        want, results = self._expected.want, call.results
        if results.keys() != want.keys():
            detail = f"it gives {', '.join(results) or 'nothing'}, but must give {', '.join(want)}"
            return Verdict(problem=WRONG_KIND, detail=detail)
        for label, got in results.items():
            if got.shape != want[label].shape:
                detail = f"{label} has the shape {got.shape}, but must have {want[label].shape}"
                return Verdict(problem=WRONG_KIND, detail=detail)
        start = time.thread_time()
        share, tolerances = self._expected.judge(results, type_names(call.live), precision)
        if share > 1:
            return explain_tolerances(tolerances, results, share)[1]
        if any(t.want.size for t in tolerances.values()) and all(
            np.isinf(t.bound).all() for t in tolerances.values()
        ):
            return Verdict(skipped="outside the reference's domain, or the type's range")
        seconds = self._reference_seconds + self._kernel_seconds
        probing = time.thread_time() - start
        verdict = KernelVerdict(share, seconds=seconds, probing_seconds=probing)
        if any(length in FIRST_LONG for shape in self._case.shapes for length in shape):
            verdict = replace(verdict, inner_elements=self._expected.inner_elements())
        return replace(verdict, **self._trivial(tolerances))

    def _trivial(self, tolerances: dict[str, Tolerance]) -> dict[str, Any]:
        """Find the answers that would pass for the first result, and take no work."""
        first = next(iter(tolerances.values()))
        answers = {"zeros": np.zeros(first.want.shape)}
        answers |= {f"input {i}": values for i, values in enumerate(self._expected.values)}
        trivial = [
            name
            for name, answer in answers.items()
            if answer.shape == first.want.shape and (first.shares(answer) <= 1).all()
        ]
        least = np.nanmax(np.append(first.want - first.bound, -np.inf))
        largest = np.nanmin(np.append(first.want + first.bound, np.inf))
        return {"trivial": tuple(trivial), "constants": (float(least), float(largest))}

    def _find_unwritten(self, first: _Call, second: _Call) -> None:
        for label, tensor in first.live.items():
            unwritten = np.ones(first.results[label].shape, bool)
            for turn, call in enumerate((first, second)):
                got, poison = call.results[label], poison_value(tensor, turn)
                unwritten &= (got == poison) | (np.isnan(got) & np.isnan(poison))
            require_written(label, unwritten)
