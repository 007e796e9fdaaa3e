"""What the checker and the benchmarks know about one operation."""

import inspect
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np

from nativenn._dispatch.registry import get_backend
from nativenn.check._judging.rounding import Array, Rounding
from nativenn.traits._kernel import KERNELS, Arguments, Kernel

Params = dict[str, Any]
"""Sizes and options, from which `OperationCases.build` makes a call. The keys ``values``,
``layout`` and ``dtype`` are not passed on, but fix what a case otherwise draws."""

Grid = Callable[[np.random.Generator], Iterable[Params]]
Outputs = dict[str, Array]
"""What a call wrote or returned, by label."""
Bound = Callable[[Rounding, SimpleNamespace, Outputs], Array | Outputs]
Caller = Callable[..., Any]
"""``run(op, *arrays, **options)`` calls the backend under test on NumPy arrays."""

BOUNDS = ("elementwise", "normwise")
MIXED_VALUES = ("special", "sparse", "extreme", "special", "offset")
POINTWISE_VALUES = ("special", "spread", "extreme", "special", "spread", "offset")


@dataclass(frozen=True)
class Derivative:
    """The function whose gradient an operation computes, for a check by finite differences."""

    forward: Callable[[Caller, SimpleNamespace, Array], Any]
    """The function of one tensor, given the backward call's arguments."""
    upstream: str | None
    """The argument that holds the gradient from above, or ``None`` for a loss."""
    at: Callable[[SimpleNamespace], Array] | None = None
    """Where the gradient is taken. A linear function needs no such point."""
    result: str = "out"


@dataclass(frozen=True)
class OperationCases:
    """The cases of one public method, and the bound on its results."""

    name: str
    build: Callable[..., Arguments]
    """``build(draw, **params)`` returns a call's arguments, as NumPy arrays."""
    grid: Grid
    """The parameters to check, of which many depend on the seed."""
    bound: Bound | None
    """``bound(rounding, arguments, results)``, all in float64, or ``None`` if results are exact."""
    timed: Sequence[Params] = ()
    """The parameters to time."""
    work: Callable[[Params], int] = lambda params: math.prod(params["shape"])
    """A rough size that sorts the cases before any tensor is made: their products, or elements."""
    values: Sequence[str] = MIXED_VALUES
    """The kinds of values to try besides normal draws and small integers."""
    mixes: bool = True
    """Whether an output depends on many elements of an input."""
    in_place: Sequence[str] = ()
    """The inputs that may be the very tensor that is written."""
    rearranges: bool = False
    """Whether equal formulas disagree on if an infinite input gives infinity or NaN."""
    gathers: bool = False
    """Whether it reads only as much of ``x`` as it writes."""
    derivative: Derivative | None = None
    derived: bool = False
    """Whether some inputs must be what a forward pass made of the others."""
    out_over: Callable[[Arguments, str], Any] = operator.getitem
    """Returns the ``out`` that overwrites one of `in_place`, or ``None`` if none can here."""
    normwise: Bound | None = None
    """A wider bound, for algorithms that mix each term of a sum with its neighbours."""
    fixed: Callable[[], Iterable[Params]] = field(kw_only=True)
    """The parameters to check with every seed: the shapes of fast paths, crossed with options."""

    @property
    def kernel(self) -> Kernel:
        """The facts that its trait declares."""
        return KERNELS[self.name]

    def check_names(self, params: Params) -> None:
        """Refuse parameters that `build` lacks or does not know."""
        required, optional = self._names
        missing = ", ".join(repr(name) for name in required if name not in params)
        problems = [f"it is missing values for {missing}"] if missing else []
        problems += [f"{name!r} is unknown" for name in params if name not in self.parameters]
        if problems:
            others = f", and optionally {', '.join(optional)}" if optional else ""
            raise ValueError(
                f"check: cannot run {self.name} on this case: {'; '.join(problems)}. "
                f"Its parameters are {', '.join(required)}{others}"
            )

    @property
    def parameters(self) -> list[str]:
        """The names that a case may set."""
        required, optional = self._names
        return required + optional

    @cached_property
    def _names(self) -> tuple[list[str], list[str]]:
        _, *own = inspect.signature(self.build).parameters.values()
        required = [p.name for p in own if p.default is p.empty and p.kind != p.VAR_KEYWORD]
        optional = [p.name for p in own if p.default is not p.empty]
        if own[-1].kind == own[-1].VAR_KEYWORD:  # The rest go to the public method.
            optional += [name for name in self.kernel.settings if name not in required + optional]
        return required, optional


@cache
def vectorised() -> Any:
    """Return the backend that works out derived inputs and sums of absolute terms."""
    return get_backend("numpy")


def given(**options: Any) -> Arguments:
    """Return the options that are not ``None``, and leave the others to their defaults."""
    return {name: value for name, value in options.items() if value is not None}


def around(*lengths: int) -> list[int]:
    """Return each length with its two neighbours."""
    return sorted({n + step for n in lengths for step in (-1, 0, 1)})


def deal(rng: np.random.Generator, options: Sequence[Any]) -> Iterator[Any]:
    """Yield ``options`` for ever, in a new order each time round, so that none is missed."""
    while True:
        yield from (options[i] for i in rng.permutation(len(options)))


def crossed(grid: Grid, *choices: Params) -> Grid:
    """Return ``grid`` with one of ``choices`` added to each entry, all about equally often."""

    def extended(rng: np.random.Generator) -> Iterator[Params]:
        for params, choice in zip(grid(rng), deal(rng, choices), strict=False):
            yield choice | params

    return extended


def lengths(rng: np.random.Generator) -> Iterator[Params]:
    """Yield shapes for an operation that treats its tensors as flat."""
    for n in (*around(1, 4, 8, 16, 32, 64), 127, 129, 256, 257, 1000, 1025):
        yield {"shape": (n,)}
    for shape in ((), (0, 3), (3, 5), (6, 16), (2, 3, 5, 7), (2, 1, 3, 4, 5), (4099,), (33, 513)):
        yield {"shape": shape}
    yield {"shape": (int(rng.integers(130, 4000)),)}
    yield from ({"shape": shape} for shape in ((256, 256), (70_001,), (3, 90_007)))
    yield {"shape": (2**20 + 37,), "dtype": "float32", "values": "normal"}


TIMED_LENGTHS: tuple[Params, ...] = ({"shape": (64, 256)}, {"shape": (1024, 1024)})
