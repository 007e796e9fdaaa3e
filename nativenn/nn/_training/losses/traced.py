"""`loss`, which makes a loss of a function of tensors."""

from collections.abc import Callable
from functools import update_wrapper
from typing import Any

from nativenn._arguments import describe
from nativenn._graph.gradients import downstream
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import current
from nativenn._graph.trees import flatten, mapped
from nativenn.nn._training.losses.base import Loss, is_column_of
from nativenn.ops._transforms import own_name, scalar, value_and_grad


class TracedLoss:
    """A function of tensors, as a loss."""

    def __init__(self, f: Callable[[Any, Any], Any]) -> None:
        if isinstance(f, type) or not callable(f):
            raise TypeError(f"loss: f must be a function f(output, target), not {describe(f)}")
        update_wrapper(self, f, updated=())
        self._f = f
        self._compiled: dict[int, Callable[..., Any]] = {}

    def __reduce__(self) -> Any:
        return own_name(self) or (TracedLoss, (self._f,))

    def __call__(self, backend: Any, output: Any, target: Any) -> tuple[float, Any]:
        """Return the loss, and its gradient with respect to ``output``."""
        if id(backend) not in self._compiled:
            self._compiled = {id(backend): value_and_grad(self._value, backend=backend)}
        arrays = mapped(lambda t: backend.to_numpy(backend.asarray(t)), output)
        targets = target if isinstance(target, dict) else {None: target}
        targets = {key: backend.to_numpy(backend.asarray(t)) for key, t in targets.items()}
        value, grad = self._compiled[id(backend)](arrays, targets.get(None, targets))
        return float(value), mapped(backend.asarray, grad)

    def _value(self, output: Any, target: Any) -> Tensor:
        dtype, start = flatten(output)[0][0].dtype, len(current().graph)
        if dtype.kind == "f":
            target = mapped(lambda t: t if t.dtype.kind in "iu" else t.astype(dtype), target)
        value = self._f(output, target)
        if _crosses_samples(output, target, start):
            value = self._f(output, target.reshape(output.shape))
        return scalar("loss", getattr(self._f, "__name__", "f"), value)


def _crosses_samples(output: Any, target: Any, start: int) -> bool:
    """Say whether a column of outputs was broadcast against a vector of targets, or the reverse."""
    single = isinstance(output, Tensor) and isinstance(target, Tensor)
    if not (single and is_column_of(output.shape, target.shape)):
        return False
    nodes = current().graph[start:]
    ours, theirs = (downstream(nodes, [t], through_integers=True) for t in (output, target))
    return any(
        any(t in ours and t.shape == output.shape for t in node.inputs)
        and any(t in theirs and t not in ours and t.shape == target.shape for t in node.inputs)
        for node in nodes
        if node.op.elementwise
    )


def loss(f: Callable[[Any, Any], Any]) -> Loss:
    """Turn ``f(output, target) -> scalar``, written with `nativenn.ops`, into a loss.

    It becomes part of the model's graph, and its gradient follows. Make it a mean over the batch.
    """
    return TracedLoss(f)
