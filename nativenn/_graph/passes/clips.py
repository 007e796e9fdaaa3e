"""Recognising ReLU, ReLU6 and other clips to constant limits, and their gradients."""

import math
from typing import NamedTuple

from nativenn._graph.node import CONSTANT, Graph, Node
from nativenn._graph.tensor import Tensor

Limits = tuple[float, float]


class Clip(NamedTuple):
    """``x`` within ``limits``, in nodes of which ``reads`` read ``x``."""

    x: Tensor
    limits: Limits
    reads: int = 1


class Clips:
    """Finds them among a graph's element-wise nodes."""

    def __init__(self, graph: Graph) -> None:
        self._producers, self._readers = graph.producers(), graph.readers()

    def clip(self, node: Node) -> Clip | None:
        """Return what a node clips."""
        name = node.op.name
        if name == "relu":
            return Clip(node.inputs[0], (0.0, math.inf))
        if name in ("maximum", "minimum"):
            for x, other in (node.inputs, node.inputs[::-1]):
                if (limit := self._number(other)) is not None:
                    return Clip(x, (limit, math.inf) if name == "maximum" else (-math.inf, limit))
        if name == "where":
            mask, other, x = node.inputs
            a, b = self._operands(mask, "less")
            if (limit := self._number(other)) is not None and len(self._readers[mask]) == 1:
                if a is x and self._number(b) == limit:
                    return Clip(node.inputs[2], (limit, math.inf), reads=2)
                if b is x and self._number(a) == limit:
                    return Clip(node.inputs[2], (-math.inf, limit), reads=2)
        return None

    def gradient(self, node: Node) -> tuple[Tensor, Tensor, Limits] | None:
        """Return ``(dy, y, limits)`` if a node is ``dy``, but 0 where ``y`` reaches a limit."""
        if node.op.name == "relu_grad":
            return node.inputs[1], node.inputs[0], (0.0, math.inf)
        if node.op.name == "where" and self._number(node.inputs[1]) == 0:
            sides = self._operands(node.inputs[0], "maximum")
            (y, start), (end, same) = (self._operands(side, "less_equal") for side in sides)
            low, high = self._number(start), self._number(end)
            if y is not None and y is same and low is not None and high is not None and low < high:
                return node.inputs[2], y, (low, high)
        return None

    def _operands(self, t: Tensor | None, name: str) -> tuple[Tensor | None, ...]:
        node = None if t is None else self._producers[t]
        return node.inputs if node is not None and node.op.name == name else (None, None)

    def _number(self, t: Tensor | None) -> float | None:
        if t is None or t.shape or (node := self._producers[t]).op is not CONSTANT:
            return None
        return None if math.isnan(number := float(node.options["array"])) else number
