"""Checking any kernel: the public entry points."""

import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nativenn._arguments import (
    FLOATS,
    Shape,
    choice,
    describe,
    flag,
    is_sequence,
    non_negative,
    require_functions,
    seed_of,
    shape_of,
    storage_type,
)
from nativenn.check._cases._operation import deal
from nativenn.check._judging.tolerance import CHOICES
from nativenn.check._kernels.case import KernelCase
from nativenn.check._kernels.example import Example
from nativenn.check._kernels.ledger import Ledger
from nativenn.check._kernels.library import NUMPY
from nativenn.check._kernels.report import KernelReport
from nativenn.check._kernels.search import Search
from nativenn.check._kernels.trial import KernelRunner, KernelVerdict
from nativenn.check._running.worker import ISOLATIONS, TIMEOUT, Workers

KERNEL_TIMEOUT = 60.0
"""Longer than a backend's, since a kernel's first call may compile it."""

_FUNCTION_LAYOUTS = ("plain", "shifted", "fenced", "edited")
_UNUSUAL = ("integers", "sparse", "spread", "offset", "negative", "masked", "last NaN", "special")


def check_kernel(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    *examples: Sequence[Any],
    precision: str | None = None,
    gradients: bool = False,
    seed: int = 0,
    case: KernelCase | None = None,
    timeout: float = KERNEL_TIMEOUT,
    isolation: str = "fork",
    progress: bool = True,
) -> KernelReport:
    """Compare ``kernel`` with ``reference``, which runs in float64, on cases like the examples.

    Both take the same arguments, and return a tensor or several: NumPy's, or PyTorch's on any
    device. Each example is a tuple of arguments. Its sizes, values and layouts are varied.

    Inputs, results and the kernel's stored steps may round to ``precision``, while sums are
    float32's. It is ``"float32"``, ``"tf32"``, ``"float16"`` or ``"bfloat16"``, and by default the
    coarsest type of the inputs. ``gradients`` also compares PyTorch's backward passes. ``case``
    runs only the case of a failure. ``timeout`` and ``isolation`` are as in `check_backend`, but
    where PyTorch has a GPU, ``"fork"`` runs the cases in this process. ``progress`` shows a line
    on standard error if that is a terminal.
    """
    op = "check_kernel"
    require_functions(op, kernel=kernel, reference=reference)
    choice(op, "precision", precision, CHOICES)
    choice(op, "isolation", isolation, ISOLATIONS)
    if not examples:
        raise TypeError(f"{op}: it needs an example, which is a tuple of arguments such as (x,)")
    with np.errstate(all="ignore"):
        parsed = [Example(example) for example in examples]
    if flag(op, "gradients", gradients) and any(e.library is NUMPY for e in parsed):
        raise TypeError(f"{op}: gradients=True needs PyTorch's tensors")
    if isolation == "fork" and not all(e.library.survives_fork() for e in parsed):
        isolation = "none"
    runner, seed = KernelRunner(kernel, reference, parsed, precision, gradients), seed_of(op, seed)
    name = _name_of(kernel, "kernel")
    shown = flag(op, "progress", progress) and sys.stderr is not None and sys.stderr.isatty()
    with Workers(runner, isolation, timeout, 1) as workers:
        ledger = Ledger(name, runner, workers)
        if case is None:
            _search(ledger, parsed, seed, shown)
        else:
            ledger.attempt(_fitting(case, parsed), given=True)
        options = f", precision={precision!r}" if precision else ""
        if gradients:
            options += ", gradients=True"

        def reproducer(case: KernelCase) -> str:
            return (
                "from nativenn.check import KernelCase, check_kernel\n"
                f"check_kernel(kernel, reference, *examples{options}, case={case!r})"
            )

        return ledger.report(seed, reproducer, shrinks=case is None)


def _search(ledger: Ledger, examples: Sequence[Example], seed: int, shown: bool) -> None:
    def attempt(case: KernelCase) -> KernelVerdict | None:
        if stage is Search.long_axes and ledger.outcome.failed:
            return None  # Long cases are slow, and a fault has been found.
        if shown:
            outcome = ledger.outcome
            counts = f"{outcome.passed} passed, {outcome.failed} failed"
            _show(f"checking {stage.__name__.replace('_', ' ')}: {counts}")
        return ledger.attempt(case)

    searches = [Search(example, i, seed, attempt) for i, example in enumerate(examples)]
    # Examples that differ only in their lengths would give the same long cases.
    unlike: dict[str, Search] = {}
    for example, search in zip(examples, searches, strict=True):
        unlike.setdefault(example.describe("", example.shapes_for(_ranks(example))), search)
    try:
        for stage in Search.given_size, Search.values, Search.sizes, Search.layouts:
            for search in searches:
                stage(search)
        stage = Search.long_axes
        for search in unlike.values():
            stage(search)
    finally:
        if shown:
            _show("")


def _show(status: str) -> None:
    """Replace the terminal's last line."""
    print(f"\r\x1b[K{status}", end="", file=sys.stderr, flush=True)


def _ranks(example: Example) -> dict[int, int]:
    """Number the lengths that vary, in the order in which they occur."""
    occurring = dict.fromkeys(n for shape in example.shapes for n in shape if n in example.lengths)
    return {length: 2 + i for i, length in enumerate(occurring)}


def _fitting(case: KernelCase, examples: Sequence[Example]) -> KernelCase:
    if not isinstance(case, KernelCase):
        raise TypeError(f"check_kernel: case must be a KernelCase, not {describe(case)}")
    shapes = examples[case.example].shapes if case.example < len(examples) else ()
    if list(map(len, shapes)) != list(map(len, case.shapes)):
        raise ValueError(f"check_kernel: {case} does not belong to these examples")
    return case


def check_function(
    f: Callable[..., object],
    oracle: Callable[..., Any],
    shapes: Iterable[Sequence[Shape] | KernelCase],
    *,
    dtypes: Iterable[DTypeLike] = ("float32",),
    ulps: float = 8,
    seed: int = 0,
    timeout: float = TIMEOUT,
    isolation: str = "fork",
) -> KernelReport:
    """Check a kernel that writes its result, as `check_kernel` does, but only at given sizes.

    ``f(out, *inputs)`` writes ``out``, and gets contiguous arrays of one of ``dtypes``, also with
    NaN and infinities. ``oracle(*inputs)`` gets them in float64, and returns the answer. ``shapes``
    has a tuple of the inputs' shapes for each size to try, or a failure's case. An element may be
    off by ``ulps`` times its own ULP, or if that is more, about as many times the change that
    rounding would make. One that depends on ``n`` inputs gets about ``sqrt(n) / 4`` times that.
    """
    op = "check_function"
    require_functions(op, f=f, oracle=oracle)
    rng, types = np.random.default_rng(seed_of(op, seed)), _type_names(dtypes)
    examples: list[Example] = []
    cases = []
    for entry, dtype in product(shapes, types):
        own = _shapes_in(entry)
        kinds = [*product(["normal"], _FUNCTION_LAYOUTS)]
        kinds += zip(_UNUSUAL * 2, deal(rng, _FUNCTION_LAYOUTS), strict=False)
        seeds = rng.integers(10**6, size=len(kinds)).tolist()
        if isinstance(entry, KernelCase):
            kinds, seeds = [(entry.values, entry.layout)], [entry.seed]
        for (values, layout), own_seed in zip(kinds, seeds, strict=True):
            cases.append(KernelCase(own, values, layout, None, len(examples), own_seed))
        examples.append(Example([_lattice(shape, dtype) for shape in own]))
    if not cases:
        raise ValueError(f"{op}: shapes is empty, but needs an entry such as ((8, 3), (3,))")
    ulps, name = non_negative(op, "ulps", ulps), _name_of(f, "f")
    runner = KernelRunner(f, partial(_one_array, oracle), examples, None, False, ulps)

    def reproducer(case: KernelCase) -> str:
        dtype = examples[case.example].inputs[0].type
        return (
            "from nativenn.check import KernelCase, check_function\n"
            f"check_function({name}, oracle, [{case!r}], dtypes={dtype!r}, ulps={ulps})"
        )

    with Workers(runner, isolation, timeout, 1) as workers:
        ledger = Ledger(name, runner, workers)
        for case in sorted(cases, key=lambda case: case.effort):
            ledger.attempt(case, given=True)
        return ledger.report(seed, reproducer, shrinks=True)


def _lattice(shape: Shape, dtype: str) -> Any:
    """Return an example whose values are all different, and have no structure to keep."""
    return np.arange(2, 2 + np.prod(shape, dtype=int), dtype=dtype).reshape(shape)


def _one_array(oracle: Callable[..., Any], *inputs: Any) -> Any:
    result = oracle(*(array.copy() for array in inputs))
    if isinstance(result, tuple) or np.asarray(result).dtype.kind not in "biuf":
        raise TypeError(f"it returned {describe(result)}, but must return one array")
    return np.asarray(result, np.float64)


def _shapes_in(entry: Any) -> tuple[Shape, ...]:
    if isinstance(entry, KernelCase):
        return entry.shapes
    if not (is_sequence(entry) and len(entry) and all(map(is_sequence, entry))):
        raise TypeError(
            f"check_function: shapes has the entry {entry!r}, but each must be a tuple with a "
            "shape for every input, such as ((8, 3),) for one input"
        )
    return tuple(shape_of("check_function", "a shape", shape) for shape in entry)


def _type_names(dtypes: Any) -> list[str]:
    given = [dtypes] if isinstance(dtypes, (str, type, np.dtype)) else list(dtypes)
    types = [storage_type("check_function", dtype) for dtype in given]
    if not types or not all(dtype in FLOATS for dtype in types):
        raise TypeError(
            f"check_function: dtypes is {dtypes!r}, but must list float32, float64 or both"
        )
    return list(dict.fromkeys(dtype.name for dtype in types))


def _name_of(function: Callable[..., Any], default: str) -> str:
    name = getattr(function, "__name__", "")
    return name if isinstance(name, str) and name.isidentifier() else default
