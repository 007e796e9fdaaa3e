"""Checking a kernel that is no trait's."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nativenn._arguments import (
    FLOATS,
    Shape,
    describe,
    is_sequence,
    non_negative,
    seed_of,
    shape_of,
    storage_type,
)
from nativenn.check._cases._case import OWN_KERNEL, Case
from nativenn.check._cases._operation import FUNCTION, Outputs, deal
from nativenn.check._judging.compare import Expectation
from nativenn.check._judging.rounding import Array, Rounding, size
from nativenn.check._judging.trial import Trial
from nativenn.check._report import Report
from nativenn.check._running.outcome import Policy, run_cases
from nativenn.check._running.runner import CaseRunner, Setup
from nativenn.check._running.worker import TIMEOUT, Workers
from nativenn.traits import Backend

_OP = "check_function"
_LAYOUTS = ("plain", "shifted", "fenced", "reused")
_UNUSUAL = ("integers", "sparse", "spread", "offset", "negative", "masked", "last NaN", "special")
# The oracle's sensitivity is measured with this relative change of the inputs. It is large enough
# that a jump, as of a comparison, is not taken for a steep slope.
_NUDGE, _PROBES = 2.0**-14, 6
# The errors of a longer sum grow with the root of its length.
_FEW_TERMS = 16


def check_function(
    f: Callable[..., object],
    oracle: Callable[..., Any],
    shapes: Iterable[Sequence[Shape] | Case],
    *,
    dtypes: Iterable[DTypeLike] = ("float32",),
    ulps: float = 8,
    seed: int = 0,
    timeout: float = TIMEOUT,
    isolation: str = "fork",
) -> Report:
    """Check a kernel as `check_backend` checks a trait's.

    ``f(out, *inputs)`` writes ``out``, and gets contiguous arrays of one of ``dtypes``.
    ``oracle(*inputs)`` gets them in float64, and returns the answer. ``shapes`` has a tuple of the
    inputs' shapes for each size to try, or a failure's case. An element may be off by ``ulps``
    times its ULP, or if that is more, times the change that rounding the inputs would make. One
    that depends on ``n`` inputs, more than 16, gets about ``sqrt(n) / 4`` times that.
    """
    for name, given in (("f", f), ("oracle", oracle)):
        if not callable(given):
            raise TypeError(f"{_OP}: {name} must be a function, not {describe(given)}")
    rng = np.random.default_rng(seed_of(_OP, seed))
    types = _type_names(dtypes)
    cases = [case for entry in shapes for case in _cases(entry, types, rng)]
    if not cases:
        raise ValueError(f"{_OP}: shapes is empty, but needs an entry such as ((8, 3), (3,))")
    runner = _Runner(_FunctionBackend(f), oracle, non_negative(_OP, "ulps", ulps))
    policy = Policy(lambda case, _: _reproducer(runner.backend.name, ulps, case))
    with Workers(runner, isolation, timeout, None) as workers:
        outcome = run_cases(workers, FUNCTION, sorted(cases, key=lambda c: c.effort), policy)
    name = outcome.operation = runner.backend.name
    outcome.failures = [replace(failure, operation=name) for failure in outcome.failures]
    return Report(name, seed, [f"{name} in {' and '.join(types)}"], {}, {name: outcome})


def _type_names(dtypes: Any) -> list[str]:
    given = [dtypes] if isinstance(dtypes, (str, type, np.dtype)) else list(dtypes)
    types = [storage_type(_OP, dtype) for dtype in given]
    if not types or not all(dtype in FLOATS for dtype in types):
        raise TypeError(f"{_OP}: dtypes is {dtypes!r}, but must list float32, float64 or both")
    return list(dict.fromkeys(dtype.name for dtype in types))


def _cases(entry: Any, types: list[str], rng: np.random.Generator) -> list[Case]:
    if isinstance(entry, Case) and entry.operation == FUNCTION:
        return [entry]
    if not (is_sequence(entry) and len(entry) and all(map(is_sequence, entry))):
        raise TypeError(
            f"{_OP}: shapes has the entry {entry!r}, but each must be a tuple with a shape for "
            "every input, such as ((8, 3),) for one input"
        )
    params = {"shapes": tuple(shape_of(_OP, "a shape", shape) for shape in entry)}
    kinds = [*product(["normal"], _LAYOUTS), *zip(_UNUSUAL * 2, deal(rng, _LAYOUTS), strict=False)]
    return [
        Case(FUNCTION, params, dtype, values, layout, int(rng.integers(10**6)))
        for dtype, (values, layout) in product(types, kinds)
    ]


def _reproducer(name: str, ulps: float, case: Case) -> str:
    return (
        "from nativenn.check import Case, check_function\n"
        f"case = {case!r}\n"
        f"check_function({name}, oracle, [case], ulps={ulps})  # case.arguments() has the inputs"
    )


class _FunctionBackend(Backend[Array]):
    """The kernel, as a backend whose one method is `FUNCTION`."""

    def __init__(self, f: Callable[..., object]) -> None:
        name = getattr(f, "__name__", "")
        self._f, self.name = f, name if name.isidentifier() else "f"

    def function(self, inputs: tuple[Array, ...], *, out: Array) -> Array:
        self._f(out, *inputs)
        return out


class _Runner(CaseRunner):
    def __init__(self, kernel: _FunctionBackend, oracle: Callable[..., Any], ulps: float) -> None:
        super().__init__(kernel, kernel)
        self._oracle, self._ulps = oracle, ulps

    def _prepare(self, case: Case) -> tuple[Setup, Trial]:
        arguments = case.arguments()
        want = self._answer(arguments["inputs"])
        operation = replace(OWN_KERNEL, bound=partial(self._bound, case.seed))
        expectation = Expectation(operation, arguments, {"out": want}, precise=True)
        tensors = (f"{case.dtype}{t.shape}" for t in (want, *arguments["inputs"]))
        call = f"{self.backend.name}(out={', '.join(tensors)})"
        return Setup("given", call), Trial(case, arguments, expectation)

    def _answer(self, inputs: Sequence[Array]) -> Array:
        result = self._oracle(*(np.array(t, np.float64) for t in inputs))
        if isinstance(result, tuple) or np.asarray(result).dtype.kind not in "biuf":
            raise TypeError(f"it returned {describe(result)}, but must return one array")
        return np.array(result, np.float64, order="C")

    def _bound(self, seed: int, r: Rounding, call: SimpleNamespace, results: Outputs) -> Array:
        rng, want = np.random.default_rng(seed), results["out"]

        def change(share: float) -> Array:
            """Return how far the answer moves when this share of the inputs is nudged."""
            odds = (share / 2, share / 2, 1 - share)
            signs = (rng.choice((-1, 1, 0), t.shape, p=odds) for t in call.inputs)
            nudged = [t * (1 + _NUDGE * s) for t, s in zip(call.inputs, signs, strict=True)]
            return size(self._answer(nudged) - want)

        sensitivity = np.max([change(1) for _ in range(_PROBES)], 0) * (r.unit / _NUDGE)
        # An element depends on about as many inputs as one may pass over, and still move it.
        terms, moving = _FEW_TERMS, np.count_nonzero(sensitivity)
        while 2 * np.count_nonzero(change(0.5 / terms)) > moving > 0 and terms < 2**30:
            terms *= 2
        ulp = np.spacing(size(want).astype(np.float32 if r.single else np.float64))
        allowed = self._ulps * np.maximum(ulp, sensitivity) * math.sqrt(terms / _FEW_TERMS)
        # So close to the ends of the type's range, a step on the way may leave it.
        return np.where(size(want) < r.huge, allowed + r.tiny / r.unit, np.inf)
