"""What the operators share while a graph is traced: its float type, known values, and limits."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn._graph.node import CONSTANT
from nativenn._graph.passes.constant_folding import known_value
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import current
from nativenn.onnx._description import widened
from nativenn.onnx._errors import UnsupportedModel

# A value may have this many elements, or `GROWTH` times as many as the inputs and weights have.
ELEMENTS, GROWTH = 2**26, 1024
# All values together may have this many times more.
TOGETHER = 8
# An input whose values are part of a plan's key may have this many elements.
MAX_DECIDING = 4096


class Run:
    """One trace of a graph. ``dtype`` is its float type, and ``elements`` the size of its data."""

    def __init__(self, dtype: np.dtype[Any], elements: int) -> None:
        self._trace, self._dtype = current(), dtype
        self._most, self._spent = max(ELEMENTS, GROWTH * elements), 0
        self._counted = len(self._trace.graph)
        self._known: dict[Tensor, NDArray[Any]] = {}
        self._made: dict[object, dict[Tensor, Any]] = {}

    def type_for(self, declared: str) -> np.dtype[Any]:
        """Return the type of a value that the graph declares so."""
        dtype = widened(declared)
        return self._trace.dtype if dtype == self._dtype else dtype

    def tensor(self, value: Any) -> Tensor:
        """Return a tensor as it is, and an array as a constant."""
        if type(value) is Tensor:
            return value
        if value.dtype == self._dtype != self._trace.dtype:
            value = value.astype(self._trace.dtype)
        return self._trace.constant(value)

    def once(self, f: Callable[[Tensor], Any], t: Tensor) -> Any:
        """Return ``f(t)``, which is traced only once however many layers ask for it."""
        made = self._made.setdefault(f, {})
        if t not in made:
            made[t] = f(t)
        return made[t]

    def decided(self, value: Any) -> Any:
        """Return a value as an array, or ``None`` if it depends on the inputs or the weights."""
        if type(value) is not Tensor:
            return value
        self.settle()
        return known_value(value, self._trace.producers, self._known, self._trace.backend)

    def known(self, value: Any) -> Any:
        """Return a value that decides a shape as an array."""
        array = self.decided(value)
        if array is None:
            raise UnsupportedModel(
                "a shape depends on the values of an input, which works only for inputs of at most "
                f"{MAX_DECIDING:,} elements that are given as arrays"
            )
        return array

    def afford(self, elements: int, what: str = "it") -> None:
        """Refuse a value past the limits, before any memory is taken for it."""
        self._spent += elements
        if elements > self._most or self._spent > TOGETHER * self._most:
            raise ValueError(
                f"{what} asks for a tensor of {elements:,} elements, which is too large: for "
                f"inputs and weights of this size, the limit is {self._most:,}, and "
                f"{TOGETHER * self._most:,} for all tensors together"
            )

    def settle(self) -> None:
        """Count the values that have been traced since the last call."""
        nodes, self._counted = self._trace.graph[self._counted :], len(self._trace.graph)
        for node in nodes:
            if not node.op.view:
                for t in node.outputs:
                    self.afford(t.size, node.origin.layer)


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
