"""Computing a value of a trace that follows from constants alone, while the trace is still open."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from nativenn._graph.node import CONSTANT, INPUT, Node
from nativenn._graph.passes.fold import evaluate
from nativenn._graph.tensor import Tensor


def known_value(
    value: Tensor, producers: Mapping[Tensor, Node], known: dict[Tensor, NDArray[Any]], backend: Any
) -> NDArray[Any] | None:
    """Return a value as an array, or ``None`` if it depends on an input.

    ``known`` keeps what has been computed on the way, for the next call.
    """
    waiting = [value]
    while waiting:
        t = waiting.pop()
        node = producers[t]
        if node.op is INPUT:
            return None
        unknown = [operand for operand in node.reads() if operand not in known]
        if node.op is CONSTANT:
            known[t] = node.options["array"]
        elif unknown:
            waiting += [t, *unknown]
        elif t not in known:
            known.update(zip(node.outputs, evaluate(node, known, backend), strict=True))
    return known[value]
