"""Softmax, and the loss of a classifier."""

from typing import Any

import numpy as np

from nativenn._arguments import axis_of
from nativenn._dispatch.bind import bind
from nativenn._graph.node import Calls
from nativenn._graph.tensor import PYTHON, Spec, Tensor
from nativenn._graph.trace import Primitive, operation
from nativenn.ops._base import Operand, floats, public
from nativenn.ops._indexing import positions


def _with_gradient(name: str) -> Primitive:
    """Define an operation of the trait `Softmax`, whose gradient is found from its result."""
    forward = operation(name=name, in_place=1)(lambda x, axis: x)
    backward = operation(name=f"{name}_grad", in_place=2)(lambda z, d, axis: z)
    forward.gradient(lambda dy, y, x, axis: [backward(y, dy, axis=axis)])

    @forward.lowering
    def _(backend: Any, out: Any, x: Any, axis: int) -> Calls:
        yield bind(backend, name, out=out, x=x, axis=axis)

    @backward.lowering
    def _(backend: Any, out: Any, z: Any, d: Any, axis: int) -> Calls:
        yield bind(backend, backward.name, out=out, z=z, d=d, axis=axis)

    return forward


_softmax, _log_softmax = map(_with_gradient, ("softmax", "log_softmax"))


@public
def softmax(x: Operand, axis: int = -1) -> Any:
    """Return ``exp(x) / sum(exp(x))`` along an axis, without overflow."""
    (x,) = floats("softmax", x)
    return _softmax(x, axis=axis_of("softmax", axis, x.shape))


@public
def log_softmax(x: Operand, axis: int = -1) -> Any:
    """Return ``x - log(sum(exp(x)))`` along an axis, without overflow."""
    (x,) = floats("log_softmax", x)
    return _log_softmax(x, axis=axis_of("log_softmax", axis, x.shape))


@operation(name="cross_entropy", several=True)
def mean_cross_entropy(logits: Tensor, labels: Tensor, grad: bool) -> list[Any]:
    """The loss as a Python float and, if asked for, its gradient. The labels are in range."""
    return [Spec((), PYTHON), *[logits] * grad]


@mean_cross_entropy.gradient
def _(dy: Any, y: Any, logits: Tensor, labels: Tensor, grad: bool) -> Any:
    if dy[-1] is not None and grad:
        raise NotImplementedError("cross_entropy has no second derivative")
    return [dy[0] * mean_cross_entropy(logits, labels, grad=True)[1]]


@mean_cross_entropy.lowering
def _(backend: Any, out: Any, logits: Any, labels: Any, grad: bool) -> Calls:
    call = bind(
        backend, "cross_entropy", logits=logits, labels=labels, grad=out[1] if grad else None
    )
    yield lambda: setattr(out[0], "value", float(call()))


@operation()
def as_tensor(number: Tensor, dtype: np.dtype[Any]) -> Spec:
    """A Python float, such as that loss, as a scalar."""
    return Spec((), dtype)


as_tensor.gradient(lambda dy, y, number, dtype: [dy])


@as_tensor.lowering
def _(backend: Any, out: Any, cell: Any, dtype: np.dtype[Any]) -> Calls:
    yield lambda: backend.load(out, np.array(cell.value))


@public
def cross_entropy(logits: Operand, labels: Operand) -> Any:
    """Return the mean of ``-log_softmax(logits, axis=1)`` at the labels.

    ``logits`` is ``(N, C, *spatial)``, and ``labels`` holds integers of shape ``(N, *spatial)``.
    """
    op, (logits,) = "cross_entropy", floats("cross_entropy", logits)
    labels = positions(op, labels, logits.shape[1] if logits.ndim > 1 else 0, lowest=0)
    if logits.ndim < 2 or labels.shape != logits.shape[:1] + logits.shape[2:]:
        raise ValueError(
            f"{op}: logits has shape {logits.shape} and labels has {labels.shape}, but they must "
            "be (N, C, *spatial) and (N, *spatial)"
        )
    return as_tensor(mean_cross_entropy(logits, labels, grad=False)[0], dtype=logits.dtype)
