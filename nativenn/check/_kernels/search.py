"""Choosing the cases for one example, as it turns out which sizes can be run."""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping

from nativenn.check._kernels.case import FIRST_LONG, KernelCase
from nativenn.check._kernels.example import Example
from nativenn.check._kernels.trial import KernelVerdict

Attempt = Callable[[KernelCase], KernelVerdict | None]
"""Runs a case, and returns its verdict if it passed."""
Lengths = Mapping[int, int]

# Most cases run at the base size, which is the example's, halved down to this many elements.
_BASE_ELEMENTS = 2**14
# Lengths on both sides of common blocks. 2 is left out: a norm over two elements is all but
# constant, so its gradient is nothing but rounding.
_LENGTHS = (1, 3, 8, 16, 17, 67, 130)
_LONG_LENGTHS = (FIRST_LONG, (1031, 1024), (4099, 4096), (16411, 16384))
# An axis stops growing before a case has more elements, or takes more processor time, than this.
_MOST_ELEMENTS, _MOST_SECONDS, _MOST_PROBING_SECONDS = 2**22, 0.8, 2.0
# A probe stores each step, also those that a fused reference never holds at once.
_MOST_INNER_ELEMENTS = 2**25
_FOR_ALL = ("normal", "in range", "narrow", "negative", "integers", "sparse", "rising", "wide")
# These go into one input at a time, so that a product of two stays within float16.
_FOR_EACH = ("normal", "large", "high", "low", "tiny", "minute", "zeros")
_MOST_SINGLED_OUT = 6


class Search:
    """The stages of a check of one example."""

    def __init__(self, example: Example, number: int, seed: int, attempt: Attempt) -> None:
        self._example, self._number, self._seed, self._attempt = example, number, seed, attempt
        self._base: dict[int, int] = {length: length for length in example.lengths}
        self._passed: set[tuple[int, int]] = set()
        """The pairs of an example's length and another that the kernel has passed with."""
        inputs = range(min(len(example.inputs), _MOST_SINGLED_OUT))
        self._drawn = [i for i in inputs if example.inputs[i].is_drawn]
        self._half = any(tensor.type.endswith("float16") for tensor in example.inputs)

    def _run(
        self,
        lengths: Lengths,
        values: str = "normal",
        layout: str = "plain",
        only: tuple[int, ...] | None = None,
    ) -> KernelVerdict | None:
        shapes = self._example.shapes_for(lengths)
        if len(self._example.inputs) == 1:
            only = None
        seed = zlib.crc32(repr((self._seed, shapes, values, layout, only)).encode()) % 10**6
        return self._attempt(KernelCase(shapes, values, layout, only, self._number, seed))

    def _try_size(self, lengths: Lengths) -> KernelVerdict | None:
        """Run a size on normal draws, or within the example's range if those are of no use."""
        return self._run(lengths) or self._run(lengths, "in range")

    def _elements(self, lengths: Lengths) -> int:
        return sum(map(math.prod, self._example.shapes_for(lengths)))

    def given_size(self) -> None:
        """Run the example's own size, and find the base size."""
        for values in ("example", "in range", "normal", "narrow"):
            self._run({}, values)
        halvable = set(self._base)
        while halvable and self._elements(self._base) > _BASE_ELEMENTS:
            length = max(sorted(halvable), key=self._base.__getitem__)
            smaller = self._base | {length: self._base[length] // 2}
            if smaller[length] >= 8 and self._try_size(smaller):
                self._base = smaller
            else:
                halvable.remove(length)

    def values(self) -> None:
        """Try every kind of values."""
        for values in _FOR_ALL:
            self._run(self._base, values)
        shapes = self._example.shapes
        for i in self._drawn:
            for values in _FOR_EACH:
                self._run(self._base, values, only=(i,))
            # Tensors of one shape may be added before a norm, whose eps then needs both small.
            alike = tuple(j for j in self._drawn if shapes[j] == shapes[i])
            for values in ("tiny", "zeros") if len(alike) > 1 and i == alike[0] else ():
                self._run(self._base, values, only=alike)

    def layouts(self) -> None:
        """Try every layout, on all inputs and on each alone."""
        # On a GPU, a misaligned access would end every later call too.
        for layout in ("edited", "shifted", "fenced") if self._example.on_host else ("edited",):
            self._run(self._base, "in range", layout)
        inputs = self._example.inputs[:_MOST_SINGLED_OUT]
        for layout in ("padded", "strided", "transposed", "broadcast"):
            self._run(self._base, "in range", layout)
            for i, tensor in enumerate(inputs):
                if len(tensor.shape) > (0 if layout == "strided" else 1):
                    self._run(self._base, "in range", layout, (i,))

    def sizes(self) -> None:
        """Vary each length, and then all of them together."""
        for length, n in self._base.items():
            near = (n - 1, n + 1, n + 2, n + 8, 2 * n)
            for other in dict.fromkeys(m for m in (*_LENGTHS, *near) if m not in (2, n)):
                lengths = self._base | {length: other}
                if self._elements(lengths) > 16 * max(self._elements(self._base), _BASE_ELEMENTS):
                    continue
                if self._try_size(lengths):
                    self._passed.add((length, other))
                    # The spare lanes of a ragged block show only if zeros there would matter.
                    for values in ("negative", "narrow") if other in (3, n + 1) else ():
                        self._run(lengths, values)
                    # Large values in several blocks, or beside masked ones, test a running maximum.
                    if other == _LENGTHS[-1] and self._drawn:
                        self._run(lengths, "large", only=(self._drawn[0],))
                    if other == n + 1 and self._example.on_host:
                        self._run(lengths, "in range", "fenced")
        for together in self._together():
            if 2 not in together.values():
                self._try_size(together)

    def _together(self) -> Iterator[Lengths]:
        yield {length: n + 1 for length, n in self._base.items()}
        yield {length: n // 2 for length, n in self._base.items()}
        yield {length: n * 3 // 2 for length, n in self._base.items()}
        yield {length: 3 + 2 * i for i, length in enumerate(self._base)}

    def long_axes(self) -> None:
        """Make each axis thousands long, where a sum in few bits shows, with the others short."""
        for length in self._base:
            remaining = list(_LONG_LENGTHS)
            for lean in (False, True):
                others = {n: self._short(n, lean) for n in self._base}
                if not self._try_size(others | {length: self._base[length]}):
                    others = self._base
                self._grow(length, others, remaining, lean)

    def _short(self, length: int, lean: bool) -> int:
        """Return a short length that the kernel takes. A lean one drops batches and heads."""
        options = (1, 8, 16) if lean and length <= 8 else (8, 16)
        taken = (n for n in options if n < self._base[length] and (length, n) in self._passed)
        return next(taken, self._base[length])

    def _grow(
        self, length: int, others: Lengths, remaining: list[tuple[int, int]], lean: bool
    ) -> None:
        """Run the ``remaining`` lengths, each ragged if possible, until the next costs too much."""
        if self._elements({**others, length: FIRST_LONG[0]}) > _MOST_ELEMENTS:
            return
        previous, probes_are_slow = math.inf, False
        firsts = (self._try_size({**others, length: n}) for n in FIRST_LONG)
        inner = next((verdict.inner_elements for verdict in firsts if verdict), 0)
        while remaining:
            sizes = [{**others, length: n} for n in remaining[0]]
            if self._elements(sizes[0]) > _MOST_ELEMENTS:
                return
            if inner * (remaining[0][0] / FIRST_LONG[0]) ** 2 > _MOST_INNER_ELEMENTS:
                return
            if probes_are_slow:
                # These values show a sum in few bits best, and seldom need a probe to pass.
                any(self._run(lengths, "narrow") for lengths in sizes)
                return
            for lengths in sizes:
                verdict = self._try_size(lengths)
                if verdict:
                    break
            else:
                return
            narrow = self._run(lengths, "narrow")
            raised = self._run(lengths, "raised", only=tuple(self._drawn[:1]))
            runs = [run for run in (verdict, narrow, raised) if run]
            # The first call at a size may have compiled the kernel.
            seconds = min(run.seconds for run in runs)
            growth = min(max(seconds / previous, 4), 64)
            probing = max(run.probing_seconds for run in runs)
            probes_are_slow = probing * growth > _MOST_PROBING_SECONDS
            if seconds * growth > _MOST_SECONDS or (probes_are_slow and not (lean and self._half)):
                return
            remaining.pop(0)
            previous = max(seconds, 1e-6)
