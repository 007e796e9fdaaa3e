"""One case of the checker, and the list of them for an operation."""

import zlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import compress
from operator import attrgetter

import numpy as np

from nativenn._arguments import choice, seed_of
from nativenn.check._cases import CATALOG
from nativenn.check._cases._draw import VALUES, Draw
from nativenn.check._cases._operation import OperationCases, Params, deal, given
from nativenn.traits._kernel import Arguments

IN_PLACE = "in place on "
LAYOUTS = {
    "plain": "contiguous tensors that start on a cache line",
    "no out": "the method allocates its result",
    "shifted": "tensors start one element past a cache line",
    "fenced": "tensors end where memory that cannot be read begins",
    "reused": "the same tensors have just been through a call with other values",
    "concurrent": "several threads make the call at once",
    "strided": "inputs have gaps between their elements",
    "reversed": "inputs have negative strides",
    "transposed": "inputs are in Fortran order",
    "broadcast": "inputs have a stride of 0",
    "read-only": "inputs cannot be written",
    "unaligned": "inputs start at an odd address",
    "same inputs": "one tensor is both of the first two inputs",
    "overlapping": "out overlaps the first input in part",
    "gradient": "the result is also compared with finite differences of the forward pass",
}
_TYPES = ("float32", "float64")
# These are the layouts that reach a kernel. The traits turn the others into "plain" ones.
_KERNEL_LAYOUTS = ("plain", "no out", "shifted", "fenced", "reused")
# A fast path may ask for aligned tensors, so most fixed cases have them.
_FIXED_LAYOUTS = ("plain", "plain", "no out", "reused", "fenced")
# These replace the values of some inputs.
_CHANGING_LAYOUTS = ("broadcast", "same inputs")
_CASE_KEYS = ("dtype", "values", "layout")

# These limits on `Case.effort` divide the cases into small, medium and large ones.
SMALL = 5_000
_MEDIUM = 80_000


@dataclass(frozen=True)
class Case:
    """One call of a public method. Its ``repr`` is Python that makes it again."""

    operation: str
    params: Params = field(hash=False)
    """Its sizes and options."""
    dtype: str = "float32"
    values: str = "normal"
    """The kind of values in its tensors, such as ``"integers"`` or ``"special"``."""
    layout: str = "plain"
    """How its tensors lie in memory, such as ``"strided"`` or ``"in place on x"``."""
    seed: int = 0

    def __post_init__(self) -> None:
        in_place = [IN_PLACE + name for name in self._operation.in_place]
        choice("Case", "dtype", self.dtype, _TYPES)
        choice("Case", "values", self.values, VALUES)
        choice("Case", "layout", self.layout, [*LAYOUTS, *in_place])
        seed_of("Case", self.seed)

    @property
    def _operation(self) -> OperationCases:
        return find_operation(self.operation)

    @cached_property
    def effort(self) -> int:
        """Roughly how many elements it visits, with many multiply-adds counting as one."""
        op = self._operation
        op.check_names(self.params)
        return _effort(op, self.params)

    def _in_words(self) -> tuple[str, str]:
        return VALUES[self.values], LAYOUTS.get(self.layout, self.layout)

    def arguments(self) -> Arguments:
        """Return the method's arguments by name, with contiguous NumPy arrays for tensors."""
        op = self._operation
        op.check_names(self.params)
        draw = Draw(np.random.default_rng(self.seed), self.dtype, self.values, op.mixes)
        with np.errstate(all="ignore"):
            arguments = op.build(draw, **self.params)
        inputs = {
            label: array
            for label, array in op.kernel.tensors(arguments).items()
            if not op.kernel.is_written(label)
        }
        if self.layout == "broadcast":
            for array in inputs.values():
                array[...] = array[:1] if array.ndim else array
        elif self.layout == "same inputs":
            names = [name for name in inputs if name in arguments][:2]
            if len(names) == 2 and len({(inputs[n].shape, inputs[n].dtype) for n in names}) == 1:
                arguments[names[1]] = arguments[names[0]]
        elif self.layout.startswith(IN_PLACE):
            name = self.layout.removeprefix(IN_PLACE)
            if "out" not in op.kernel.signature.parameters:
                arguments[name] = arguments["dst"]
            else:
                arguments |= given(out=op.out_over(arguments, name))
        return arguments


def find_operation(name: str) -> OperationCases:
    """Return the cases of a public method."""
    if not isinstance(name, str):
        raise TypeError(f"an operation is named by a string, such as 'matmul', not {name!r}")
    if name not in CATALOG:
        from difflib import get_close_matches

        close = [op for op in CATALOG if op.startswith(name)] or get_close_matches(name, CATALOG)
        hint = (
            f"did you mean {' or '.join(close)}?" if close else f"use one of {', '.join(CATALOG)}"
        )
        raise ValueError(f"no operation is named {name!r}; {hint}")
    return CATALOG[name]


def list_operations() -> list[str]:
    """Return the names of the public methods that have cases, family by family."""
    return list(CATALOG)


def select_operations(ops: str | Iterable[str] | None) -> list[str]:
    """Return the names in ``ops`` once each, or else all, and refuse one that is unknown."""
    names = list_operations() if ops is None else [ops] if isinstance(ops, str) else ops
    return list(dict.fromkeys(find_operation(name).name for name in names))


def list_cases(operation: str, *, seed: int = 0, quick: bool = False) -> list[Case]:
    """Return an operation's cases, from the smallest to the largest.

    Some are drawn from ``seed``, and the others are the same for every seed. ``quick`` leaves out
    the very largest, and keeps one in four of the first kind and one in eight of the second.
    """
    op = find_operation(operation)
    seed = seed_of("check", seed)
    rng = np.random.default_rng([seed, zlib.crc32(op.name.encode())])
    drawn, fixed = sorted(_plan(op, rng), key=_by_effort), fixed_cases(op.name)
    if quick:
        drawn = list(compress(drawn, rng.permutation(len(drawn)) % 4 == 0))
        fixed = [case for case in fixed if case.seed % 8 == 0]
    # The caller may change a case's parameters, which must not reach the next call.
    cases = [*drawn, *(replace(case, params=dict(case.params)) for case in fixed)]
    return sorted((case for case in cases if not quick or case.effort < _MEDIUM), key=_by_effort)


@cache
def fixed_cases(operation: str) -> Collection[Case]:
    """Return the cases that no seed changes. They are in float32 unless they say otherwise."""
    op = CATALOG[operation]
    cases: dict[Case, None] = {}
    for entry in op.fixed():
        params = {name: value for name, value in entry.items() if name not in _CASE_KEYS}
        # Each case has a seed of its own, so it stays the same when others are added.
        seed = zlib.crc32(repr(sorted(entry.items())).encode()) % 10**6
        layouts = [entry.get("layout", _FIXED_LAYOUTS[seed % len(_FIXED_LAYOUTS)])]
        if layouts == ["in place"]:
            layouts = [IN_PLACE + name for name in op.in_place]
        dtype, values = entry.get("dtype", "float32"), entry.get("values", "normal")
        for layout in layouts:
            cases[Case(op.name, params, dtype, values, layout, seed)] = None
    return cases.keys()


_by_effort = attrgetter("effort")


def _effort(op: OperationCases, params: Params) -> int:
    return op.work(params) // (16 if op.kernel.has_products else 1)


def _plan(op: OperationCases, rng: np.random.Generator) -> Iterator[Case]:
    """Run each entry of the grid in both types, and deal the values and layouts out over them.

    Small, medium and large entries are dealt from decks of their own, so that a fault that needs
    both a large size and a layout, or a large size and NaN, meets them too.
    """
    in_place = [IN_PLACE + name for name in op.in_place]
    every = [layout for layout in LAYOUTS if layout != "gradient"]
    if op.derived:
        every = [layout for layout in every if layout not in _CHANGING_LAYOUTS]
    layouts = (
        [*every, *_KERNEL_LAYOUTS, *in_place * 4],
        [*_KERNEL_LAYOUTS, "concurrent", "strided", *in_place],
        ["plain", "no out", "reused", *in_place],
    )
    decks = {
        (tier, dtype): (
            deal(rng, layouts[tier]),
            deal(rng, ("normal", "normal", "integers")),
            deal(rng, op.values),
            deal(rng, ("normal", "normal", "integers", op.values[0], op.values[1])),
        )
        for tier in range(3)
        for dtype in _TYPES
    }
    differentiable = []
    for entry in op.grid(rng):
        params = {name: value for name, value in entry.items() if name not in _CASE_KEYS}
        effort = _effort(op, params)
        tier = (effort > SMALL) + (effort > _MEDIUM)
        for dtype in [entry["dtype"]] if "dtype" in entry else _TYPES:
            layout, ordinary, unusual, either = decks[tier, dtype]
            if "values" in entry:
                kinds = [entry["values"]]
            else:
                kinds = [next(either)] if tier == 2 else [next(ordinary), next(unusual)]
            for values in kinds:
                yield Case(op.name, params, dtype, values, next(layout), int(rng.integers(10**6)))
        if op.derivative and 0 < effort < SMALL // 5 and "values" not in entry:
            differentiable.append(params)
    for i in rng.permutation(len(differentiable))[:8]:
        yield Case(op.name, differentiable[i], "float64", "normal", "gradient", int(i))
