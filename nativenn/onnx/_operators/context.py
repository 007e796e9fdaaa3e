"""What the operators share while a graph is traced: its float type, known values, and limits."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn._graph.node import CONSTANT, INPUT, READ, Node
from nativenn._graph.passes.constant_folding import known_value
from nativenn._graph.reading import Measured, can_read, read
from nativenn._graph.tensor import PYTHON, Tensor
from nativenn._graph.trace import current
from nativenn._lengths import Length, comes_from_values, larger, present
from nativenn.onnx._description import MAX_NODES, widened
from nativenn.onnx._errors import UnsupportedModel
from nativenn.onnx._operators.length_arrays import LengthArray, array_of
from nativenn.ops._base import as_constant

# A value may have this many elements, or `GROWTH` times as many as the inputs and weights have.
ELEMENTS, GROWTH = 2**26, 1024
# All values together may have this many times more.
TOGETHER = 8
# A value that decides a shape, or an input that decides an `If`, may have this many elements.
MAX_DECIDING = 4096
# A trace guesses such a value's entries until a run has read them. Most are lengths or scales.
_GUESSES = {"i": 64, "u": 64, "f": 1.0, "b": 0}
# A loop may take this many steps, with those of the loops in it, or as many as an input is long.
MAX_STEPS = 100_000


class Container:
    """A value that is no tensor: a sequence, or an optional that is empty."""

    shape: tuple[int, ...] = ()
    dtype, size = PYTHON, math.inf  # So nothing takes it for a small array.


class Run:
    """One trace of a graph. ``dtype`` is its float type, and ``elements`` the size of its data.

    ``longest`` is the length of its inputs' longest axis.
    """

    def __init__(self, dtype: np.dtype[Any], elements: int, longest: int) -> None:
        self.most_steps = larger(MAX_STEPS, longest)
        self._inner_nodes = 0
        self._trace, self._dtype = current(), dtype
        self._most, self._spent = larger(ELEMENTS, GROWTH * elements), 0
        self._largest_fixed = 0
        self._free_sizes: dict[int, int] = {}
        self._free_counts = Counter[int]()
        self._counted = len(self._trace.graph)
        self._known: dict[Tensor, NDArray[Any]] = {}
        self._from_inputs: set[Tensor] = set()
        """Values that a search has traced back to an input, so that later ones stop there."""
        self.recipes: dict[Tensor, Callable[[], Any]] = {}
        """For a tensor of a few integers, what computes it again from `known` operands."""
        self._made: dict[object, dict[Tensor, Any]] = {}

    def type_for(self, declared: str) -> np.dtype[Any]:
        """Return the type of a value that the graph declares so."""
        dtype = widened(declared)
        return self._trace.dtype if dtype == self._dtype else dtype

    def tensor(self, value: Any) -> Tensor:
        """Return a tensor as it is, and an array as a constant."""
        if type(value) is Tensor:
            return value
        if isinstance(value, Container):
            raise TypeError("it needs a tensor, and not a sequence or an empty optional")
        dtype = self._trace.dtype if value.dtype == self._dtype else value.dtype
        if type(value) is LengthArray:
            return as_constant("a shape", value.entries, dtype).reshape(value.shape)
        return self._trace.constant(value.astype(dtype, copy=False))

    def once(self, f: Callable[[Tensor], Any], t: Tensor) -> Any:
        """Return ``f(t)``, which is traced only once however many layers ask for it."""
        made = self._made.setdefault(f, {})
        if t not in made:
            made[t] = f(t)
        return made[t]

    def constant(self, value: Any) -> NDArray[Any] | None:
        """Return a value as an array, if it depends on no input, weight or free length."""
        if type(value) is LengthArray or self._follows_from(value, Node.depends_on_lengths):
            return None
        return self._computed(value)  # type: ignore[no-any-return]

    def decided(self, value: Any) -> Any:
        """Return a value as a `Known` one, or ``None`` if it depends on the inputs or the weights.

        The lengths that a tensor follows from are fixed.
        """
        return (
            None if self._follows_from(value, _has_lengths_from_values) else self._computed(value)
        )

    def _follows_from(self, value: Any, test: Callable[[Node], bool]) -> bool:
        """Say whether a value depends on an input, a `read`, or a node that passes the test."""
        if type(value) is not Tensor:
            return False
        waiting = [value]
        reached_from: dict[Tensor, Tensor] = {}
        while waiting:
            t = waiting.pop()
            node = self._trace.producers[t]
            if t in self._from_inputs or node.op in (INPUT, READ):
                while t in reached_from:
                    t = reached_from[t]
                    self._from_inputs.add(t)
                return True
            if test(node):
                return True
            for operand in node.reads():
                if operand not in self._known and operand not in reached_from:
                    reached_from[operand] = t
                    waiting.append(operand)
        return False

    def _computed(self, value: Any) -> Any:
        if type(value) is not Tensor:
            return value
        self.settle()
        return known_value(value, self._trace.producers, self._known, self._trace.backend)

    def known(self, value: Any) -> Any:
        """Return a value that decides a shape as a `Known` one.

        If it comes from values, the plan reads it when it runs, and its entries are lengths. So it
        does if a tensor computes it from free lengths, which would otherwise be fixed.
        """
        array = (
            self.constant(value) if type(value) is Tensor and can_read() else self.decided(value)
        )
        return self.once(_as_lengths, value) if array is None else array

    @contextmanager
    def within_body(self) -> Iterator[None]:
        """Count the values of a loop's body or a branch, and keep them from the nodes after it."""
        self.settle()
        counted, made = self._counted, self._made
        self._made = {f: dict(results) for f, results in made.items()}
        try:
            yield
            self.settle()
        finally:
            self._counted, self._made = counted, made

    def expect_nodes(self, count: int) -> None:
        """Refuse to trace this many more nodes of inner graphs, if that is past the limit."""
        if self._inner_nodes + count > MAX_NODES:
            raise ValueError(
                f"its branches, its sequences and the loops whose shapes change come to more than "
                f"{MAX_NODES:,} nodes, which is the limit"
            )

    def count_nodes(self, count: int) -> None:
        """Count this many nodes of an inner graph, which are about to be traced."""
        self.expect_nodes(count)
        self._inner_nodes += count

    def afford(self, elements: int, what: str = "it") -> None:
        """Refuse a value past the limits, before any memory is taken for it."""
        if isinstance(elements, Length):
            self._free_sizes[id(elements)] = elements
            self._free_counts[id(elements)] += 1
        else:
            self._largest_fixed = max(self._largest_fixed, elements)
        self._spent += present(elements)
        _check_limits(what, present(elements), self._spent, present(self._most))

    def settle(self) -> None:
        """Count the values that have been traced since the last call."""
        nodes, self._counted = self._trace.graph[self._counted :], len(self._trace.graph)
        for node in nodes:
            if not node.op.view:
                for t in node.outputs:
                    self.afford(t.size, node.origin.layer)

    def finish(self) -> None:
        """Make the limits conditions on the free lengths. Sizes of one formula share theirs."""
        self.settle()
        spent, largest = self._spent, self._largest_fixed
        for key, size in self._free_sizes.items():
            spent += self._free_counts[key] * (size - present(size))
            largest = larger(largest, size)
        _check_limits("it", largest, spent, self._most)


def _check_limits(what: str, elements: int, spent: int, most: int) -> None:
    if elements > most or spent > TOGETHER * most:
        raise ValueError(
            f"{what} asks for a tensor of {elements:,} elements, which is too large: for "
            f"inputs and weights of this size, the limit is {most:,}, and "
            f"{TOGETHER * most:,} for all tensors together"
        )


def _as_lengths(t: Tensor) -> Any:
    """Read as little as will do, so that the entries of a shape that are known stay so."""
    run = RUN.get()
    if t in run.recipes:
        remade = run.recipes[t]()
        if type(remade) is not Tensor:
            return remade
    if t.size > MAX_DECIDING:
        raise UnsupportedModel(
            f"a value of {present(t.size):,} elements decides a shape, but {MAX_DECIDING:,} work"
        )
    shape = tuple(map(int, t.shape))
    guesses = [_GUESSES[t.dtype.kind]] * math.prod(shape)
    lengths = read("a shape", _entries, [t], guesses, signed=True)[0] if guesses else []
    return array_of(lengths, shape, t.dtype)


def _entries(array: NDArray[Any]) -> Measured:
    if array.dtype.kind == "f" and np.isnan(array).any():
        raise ValueError("a value that decides a shape is NaN")
    return Measured((array.astype(int) if array.dtype == bool else array).reshape(-1).tolist())


def _has_lengths_from_values(node: Node) -> bool:
    return comes_from_values(node.options)


RUN: ContextVar[Run] = ContextVar("run")


def afford(elements: int) -> None:
    """As `Run.afford`, for an array that an operator is about to build."""
    RUN.get().afford(elements)


def literal(t: Any) -> Any:
    """Return the array behind a tensor that is a constant, and else ``None``."""
    if type(t) is not Tensor:
        return t
    node = current().producers.get(t)
    return node.options["array"] if node is not None and node.op is CONSTANT else None
