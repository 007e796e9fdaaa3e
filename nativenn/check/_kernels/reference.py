"""Running a reference: for the answer in float64, and for the bounds around it."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from nativenn._arguments import describe
from nativenn._graph.trees import flatten
from nativenn.check._cases._operation import Outputs
from nativenn.check._judging.rounding import Array, size
from nativenn.check._judging.tolerance import (
    PRECISIONS,
    Grid,
    Noise,
    Tolerance,
    settle,
    typical_size,
)
from nativenn.check._kernels.case import KernelCase
from nativenn.check._kernels.example import Example
from nativenn.check._kernels.library import LibraryTensor, Steps
from nativenn.check._kernels.tensors import is_tensor, library_of, read
from nativenn.check._running.child import report_progress

GRADIENT = "gradient of input "
# What the float32 or float64 arithmetic of a kernel may lose in a step, unless `ulps` is given.
_ULPS = 32
# A probe's bound is about this many of its units for each ULP that is allowed.
_UNITS_PER_ULP = 0.3
# A norm over one element, or over equal ones, magnifies rounding by 1 / sqrt(eps) in a way that no
# change of its inputs shows. Cases where that can happen get at least this many units of a sum.
_DEGENERATE_UNITS = 256
_ORDINARY = ("example", "in range", "normal")
# With these values a function often has a kink, where any gradient is right.
_KINKED = ("zeros", "sparse", "integers")
_FEW_TERMS = 16


class BadResult(TypeError):
    """A function has returned something other than tensors."""


def results_of(returned: object) -> dict[str, LibraryTensor]:
    """Return a function's results by label."""
    leaves = [leaf for leaf in flatten(returned)[0] if leaf is not None]
    tensors = [np.asarray(x) if isinstance(x, (Real, np.generic)) else x for x in leaves]
    for tensor in tensors:
        if not is_tensor(tensor) or read(tensor.reshape(-1)[:0]).dtype.kind not in "biuf":
            raise BadResult(f"it returned {describe(tensor)}, but must return real tensors")
    if len(tensors) == 1:
        return {"result": tensors[0]}
    return {f"result {i}": tensor for i, tensor in enumerate(tensors)}


def upstream_values(case: KernelCase, label: str, shape: Sequence[int]) -> Array:
    """Return the gradient from above for one result, in values that every type holds exactly."""
    normal = np.random.default_rng([case.seed, *label.encode()]).standard_normal(shape)
    values = 0.75 + normal / 16 if case.values == "narrow" else np.clip(normal, -3.9, 3.9)
    return np.asarray(np.rint(values * 64) / 64)


def gradients_of(
    example: Example,
    results: Sequence[LibraryTensor],
    above: Sequence[LibraryTensor],
    inputs: dict[int, LibraryTensor],
) -> dict[str, LibraryTensor]:
    """Return the gradients of numbered inputs by label, with zeros for one that has none."""
    found = example.library.gradients(results, above, list(inputs.values()))
    pairs = zip(inputs.items(), found, strict=True)
    return {f"{GRADIENT}{i}": x.new_zeros(x.shape) if dx is None else dx for (i, x), dx in pairs}


class Reference:
    """A reference function, with what one example shows about it."""

    def __init__(self, function: Callable[..., Any], example: Example, gradients: bool) -> None:
        self._function, self.example = function, example
        self.written: set[int] = set()
        """The inputs that it changes. Unless it also returns them, they count as results."""
        self._returned: set[int] = set()
        self.differentiable: list[int] = []
        given = KernelCase(example.shapes, "example")
        first, second = (self.run(given, example.values(given), learning=True) for _ in range(2))
        with suppress(Exception):
            drawn = KernelCase(example.shapes)
            self.run(drawn, example.values(drawn), learning=True)
        if not first:
            raise BadResult("it returned no tensor, and changed none")
        for label, values in first.items():
            margin = 1e-9 * typical_size(values.astype(np.float64))
            if not np.allclose(values, second[label], 1e-9, margin, equal_nan=True):
                raise ValueError("it gives other results each time, so it is random or keeps state")
        if gradients:
            self._find_differentiable(given)

    def _find_differentiable(self, given: KernelCase) -> None:
        floats = [i for i, tensor in enumerate(self.example.inputs) if tensor.is_drawn]
        marked = [i for i in floats if getattr(self.example.inputs[i].like, "requires_grad", False)]
        found = []
        for i in marked or floats:
            self.differentiable = [i]
            # PyTorch refuses some, such as the running statistics of a norm.
            with suppress(RuntimeError, AttributeError):
                if f"{GRADIENT}{i}" in self.run(given, self.example.values(given)):
                    found.append(i)
        if not found:
            raise ValueError("gradients=True, but it has no gradient for any input")
        self.differentiable = found

    def learners(self, case: KernelCase) -> list[int]:
        """Return the inputs whose gradients a case compares."""
        return [] if case.values in _KINKED else self.differentiable

    def run(
        self,
        case: KernelCase,
        values: Sequence[Array],
        constant: Sequence[str] = (),
        *,
        steps: Steps | None = None,
        wide: bool = True,
        learning: bool = False,
    ) -> Outputs:
        """Return all that it computes. No gradient comes from above to the ``constant`` results."""
        report_progress()  # The probes of one case may take longer than a kernel is given.
        library, tensors = self.example.library, []
        for given, array in zip(self.example.inputs, values, strict=True):
            type_name = "float64" if wide and given.is_float else given.type
            if not (wide or library.own_kernels_are_honest) and type_name.endswith("float16"):
                type_name = "float32"
            tensors.append(given.library.new(array, given.like, type_name))
        learners = {i: tensors[i].requires_grad_() for i in self.learners(case)}
        stepwise = nullcontext(tensors) if steps is None else library.stepwise(steps, tensors)
        with library.recording(bool(learners)), stepwise as passed:
            with library.in_float64() if wide else nullcontext():
                returned = self._function(*self.example.arguments(passed))
            results = results_of(returned)
            flowing = {
                label: y
                for label, y in results.items()
                if learners and label not in constant and getattr(y, "requires_grad", False)
            }
            if flowing:
                above = [
                    library.new(upstream_values(case, label, y.shape), y)
                    for label, y in flowing.items()
                ]
                results |= gradients_of(self.example, list(flowing.values()), above, learners)
        for i, tensor in enumerate(tensors):
            if learning and not np.array_equal(read(tensor), values[i], equal_nan=True):
                self.written.add(i)
                if any(tensor is result for result in results.values()):
                    self._returned.add(i)
        results |= {f"input {i}": tensors[i] for i in sorted(self.written - self._returned)}
        return {label: read(tensor) for label, tensor in results.items()}


@dataclass
class Expected:
    """The reference's answer to a case, which judges a kernel's."""

    reference: Reference
    case: KernelCase
    values: Sequence[Array]
    want: Outputs
    ulps: float | None
    """If it is given, each element is judged by its own size, however small that is."""
    constant: Sequence[str] = ()

    def judge(
        self, results: Outputs, types: dict[str, str], precision: str
    ) -> tuple[float, dict[str, Tolerance]]:
        """Return the largest share of a bound that results of these types use, and the bounds."""
        unit = self._unit(precision, 1)
        tolerances = {
            label: self._tolerance(want, types[label], precision, unit)
            for label, want in self.want.items()
        }
        return settle(tolerances, results, self._measure(tolerances, precision)), tolerances

    def inner_elements(self) -> int:
        """Return the size of a step that outgrows inputs and results, as scores do, or else 0."""
        rounding = PRECISIONS["float32"]
        steps = Steps(Grid(rounding, rounding.unit, np.random.default_rng(0)))
        self._attempt(self.values, steps=steps)
        outer = self.case.effort + sum(want.size for want in self.want.values())
        return steps.elements if steps.elements > outer else 0

    def _unit(self, precision: str, terms: int) -> float:
        """Return the relative error of a step, given the most terms that a result sums."""
        rounding = PRECISIONS[precision]
        units = _UNITS_PER_ULP * (_ULPS if self.ulps is None else self.ulps)
        units *= math.sqrt(max(terms / _FEW_TERMS, 1))
        lengths = self.reference.example.lengths_in(self.case.shapes)
        if self.case.values == "integers" or any(new == 1 < old for old, new in lengths.items()):
            units = units if self.ulps is not None else max(units, _DEGENERATE_UNITS)
        return rounding.unit if rounding.low else rounding.unit * max(units, 1)

    def _tolerance(self, want: Array, type_name: str, precision: str, unit: float) -> Tolerance:
        if want.dtype.kind != "f":
            return Tolerance(want, 0.0)
        rounding, types = PRECISIONS[precision], {t.type for t in self.reference.example.inputs}
        # A result may be stored in an input's type, even if that is coarser than the precision.
        own = type_name in types or not types & PRECISIONS.keys()
        stored = PRECISIONS[type_name] if own and type_name in PRECISIONS else rounding
        least: Any = max(stored.negligible, rounding.negligible)
        if self.ulps is not None:
            least = least + self.ulps * np.ldexp(stored.unit, np.frexp(want)[1]) * (want != 0)
        elif stored.unit > rounding.unit:
            least = least + 2 * stored.unit * size(want)
        tolerance = Tolerance(want, unit, least)
        if self.ulps is None:
            tolerance.allow_steps_of(typical_size(want))
        beyond = size(want) > min(stored.largest, rounding.largest) / 2
        # NaN from inputs without any means that they lie outside the operation's domain. So does
        # an infinity from unusual ones, where a textbook reference may itself overflow.
        # `check_function` also tries infinite inputs, and requires the NaNs that they make.
        finite = all(np.isfinite(values).all() for values in self.values)
        if finite or (self.ulps is None and not any(np.isnan(v).any() for v in self.values)):
            beyond = beyond | np.isnan(want)
        if finite and self.case.values not in _ORDINARY:
            beyond = beyond | np.isinf(want)
        tolerance.leave_open(beyond)
        return tolerance

    def _measure(self, tolerances: dict[str, Tolerance], precision: str) -> Iterator[None]:
        """Widen the tolerances, by one probe at each step."""
        rng, rounding = np.random.default_rng(self.case.seed), PRECISIONS[precision]
        unit = self._unit(precision, 1 if rounding.low else self._terms(rng))
        floats = {k: t for k, t in tolerances.items() if t.want.dtype.kind == "f"}
        typical = self._typical_sizes() if self.ulps is None else {}
        for label, tolerance in floats.items():
            tolerance.allow(unit / 2 * np.maximum(size(tolerance.want), typical.get(label, 0.0)))
        steps = self._probe(tolerances, Grid(rounding, unit, rng))
        self._allow_own_run(floats, steps.peak < rounding.largest)
        while True:
            yield
            self._probe(tolerances, Grid(rounding, unit, rng))
            if rounding.low:
                noisy = Steps(Noise(rounding, unit, rng))
                _add_probe(floats, self._attempt(self.values, steps=noisy))
            # A grid keeps ties, but a sort and a gradient may break them in any way.
            untied = {k: t for k, t in tolerances.items() if steps.sorts or k.startswith(GRADIENT)}
            if untied:
                _add_probe(untied, self._attempt(self._changed(partial(_without_ties, rng))))

    def _probe(self, tolerances: dict[str, Tolerance], grid: Grid) -> Steps:
        steps = Steps(grid)
        _add_probe(tolerances, self._attempt(self._changed(grid), steps=steps))
        return steps

    def _allow_own_run(self, tolerances: dict[str, Tolerance], steps_fit: bool) -> None:
        """Allow the errors that the reference makes itself, when it is not run in float64."""
        honest = self.reference.example.library.own_kernels_are_honest
        for label, result in self._attempt(self.values, wide=False).items():
            if label in tolerances:
                errors = tolerances[label].errors(result)
                if not steps_fit:  # A step that overflows is a fault, in the reference's code too.
                    errors = np.where(errors > size(tolerances[label].want) / 2, 0.0, errors)
                tolerances[label].allow(np.maximum(size(errors), typical_size(errors) / 2) / 2)
                if honest and steps_fit:  # Then the overflow lies within a kernel of PyTorch.
                    tolerances[label].leave_open(np.isinf(errors))

    def _typical_sizes(self) -> dict[str, float]:
        """Return how large each result usually is, which is how large its steps may be.

        This case alone may not show that: it may be tiny, or have values for which terms cancel.
        """
        example = self.reference.example
        lengths = example.lengths_in(self.case.shapes)
        roomy = example.shapes_for({old: max(new, min(old, 8)) for old, new in lengths.items()})
        sizes = {label: typical_size(want.astype(np.float64)) for label, want in self.want.items()}
        draws = 4 if min(want.size for want in self.want.values()) < 64 else 1
        for turn in range(draws):
            alike = replace(self.case, shapes=roomy, seed=self.case.seed + turn + 1)
            for case in alike, replace(alike, values="normal", only=None):
                with suppress(Exception):
                    results = self.reference.run(case, example.values(case), self.constant)
                    for label in sizes:
                        usual = typical_size(results[label].astype(np.float64))
                        sizes[label] = max(sizes[label], usual / 2)
        return sizes

    def _terms(self, rng: np.random.Generator) -> int:
        """Estimate how many inputs an element depends on, from how few may change and move it."""
        terms = _FEW_TERMS
        while terms < self.case.effort:
            odds = 0.25 / terms
            nudged = self._changed(lambda x, odds=odds: x + x / 1024 * (rng.random(x.shape) < odds))  # type: ignore[misc]
            moved = [
                np.mean(size(result - self.want[label]) > 1e-13 * size(result))
                for label, result in self._attempt(nudged).items()
                if result.size and result.dtype.kind == "f"
            ]
            if max(moved, default=0.0) < 0.15:
                break
            terms *= 4
        return terms

    def _changed(self, change: Callable[[Array], Array]) -> list[Array]:
        pairs = zip(self.reference.example.inputs, self.values, strict=True)
        return [change(values) if tensor.is_drawn else values for tensor, values in pairs]

    def _attempt(
        self, values: Sequence[Array], steps: Steps | None = None, wide: bool = True
    ) -> Outputs:
        """Return the results that are comparable. A probe may leave the reference's domain."""
        try:
            results = self.reference.run(self.case, values, self.constant, steps=steps, wide=wide)
        except Exception:
            return {}
        return {
            k: v for k, v in results.items() if k in self.want and v.shape == self.want[k].shape
        }


def _without_ties(rng: np.random.Generator, values: Array) -> Array:
    noise = rng.standard_normal(values.shape)
    return np.asarray(values * (1 + 1e-13 * noise) + 1e-300 * noise)


def _add_probe(tolerances: dict[str, Tolerance], results: Outputs) -> None:
    for label in results.keys() & tolerances.keys():
        tolerances[label].add_probe(results[label])


def type_names(tensors: dict[str, LibraryTensor]) -> dict[str, str]:
    """Return the name of each tensor's type."""
    return {label: library_of(tensor).type_name(tensor) for label, tensor in tensors.items()}
