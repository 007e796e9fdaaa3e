"""Second derivatives of fused operations, which follow from the same work in simple steps."""

from collections.abc import Callable, Sequence
from typing import Any

from nativenn._graph.gradients import gradients
from nativenn._graph.node import Gradients, Operation
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import current
from nativenn.ops._base import passing


def pullback(
    f: Callable[..., Any], inputs: Sequence[Tensor | None], dy: Any, **options: object
) -> Gradients:
    """Trace ``f(*inputs)``, and return the inputs' gradients for those of its results."""
    start = len(current().graph)
    # One tensor may be several of the inputs, so each gets a value of its own.
    variables = {
        i: passing(x, backward=lambda d: [d])
        for i, x in enumerate(inputs)
        if isinstance(x, Tensor) and x.dtype.kind == "f"
    }
    y = f(*(variables.get(i, x) for i, x in enumerate(inputs)), **options)
    pairs = [(y, dy)] if isinstance(y, Tensor) else zip(y, dy, strict=False)
    seeds = [(t, d) for t, d in pairs if t is not None and d is not None]
    found = dict(zip(variables, gradients(seeds, list(variables.values()), start), strict=True))
    return [found.get(i) for i in range(len(inputs))]


def differentiate_as(op: Operation) -> Callable[[Callable[..., Any]], None]:
    """Decorate a function that computes what ``op`` does, and give ``op`` its gradient."""

    def register(steps: Callable[..., Any]) -> None:
        op.gradient(lambda dy, y, *inputs, **options: pullback(steps, inputs, dy, **options))

    return register
