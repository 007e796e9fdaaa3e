"""The losses that have kernels of their own, and what lets any loss start a backward pass cheaply.

Those kernels return a Python float, which `as_tensor` turns into a scalar where one is needed.
"""

from typing import Any

import numpy as np

from nativenn._arguments import FLOAT64, integer
from nativenn._dispatch.kernel_call import Cell, KernelCall
from nativenn._graph.lower import Backend, BackendTensor
from nativenn._graph.node import CONSTANT, Calls, Gradients
from nativenn._graph.tensor import PYTHON, Spec, Tensor
from nativenn._graph.trace import current, operation
from nativenn._lengths import larger
from nativenn.ops._arithmetic import where
from nativenn.ops._base import Operand, floats, passing, public, tensor
from nativenn.ops._indexing import positions, take_along_axis
from nativenn.ops._softmax import log_softmax, softmax, softmax_backward


def _chain_rule(dy: Tensor, slopes: Tensor) -> Tensor:
    """Return ``dy * slopes``. Where the backward pass starts ``dy`` is 1, and nothing need run."""
    producer = current().producers[dy]
    if producer.op is CONSTANT and producer.options["array"] == 1:
        return slopes
    return dy * slopes


def with_gradient(value: Tensor, x: Tensor, slopes: Tensor) -> Tensor:
    """Return the scalar ``value``, whose gradient with respect to ``x`` is ``slopes``."""

    def backward(dy: Tensor, x: Tensor, slopes: Tensor) -> list[Tensor | None]:
        return [None, _chain_rule(dy, slopes)]

    return passing(value, x, slopes, backward=backward)


@operation()
def as_tensor(number: Tensor, dtype: np.dtype[Any]) -> Spec:
    """A Python float as a scalar."""
    return Spec((), dtype)


as_tensor.gradient(lambda dy, y, number, dtype: [dy])


@as_tensor.lowering
def _lower_as_tensor(
    backend: Backend, out: BackendTensor, number: Cell, dtype: np.dtype[Any]
) -> Calls:
    yield lambda: backend._load(out, np.array(number.value))


@operation(name="float")
def _as_number(value: Tensor) -> Spec:
    return Spec((), PYTHON)


@_as_number.lowering
def _lower_as_number(backend: Backend, out: Cell, value: BackendTensor) -> Calls:
    to_numpy = backend._to_numpy

    def run() -> None:
        out.value = float(to_numpy(value))

    yield run


def as_number(value: Tensor) -> Tensor:
    """Return a scalar as a Python float. One that a kernel returned keeps all of its digits."""
    producer = current().producers[value]
    number: Tensor = producer.inputs[0] if producer.op is as_tensor else _as_number(value)
    return number


def with_all_digits(value: Tensor) -> Tensor:
    """Return a scalar in float64 if a kernel returned it so, and else as it is."""
    producer = current().producers[value]
    return as_tensor(producer.inputs[0], dtype=FLOAT64) if producer.op is as_tensor else value


@operation(several=True)
def cross_entropy_op(logits: Tensor, labels: Tensor) -> list[Spec | Tensor]:
    """The loss, and its gradient, which the same call of the kernel finds if anything reads it."""
    return [Spec((), PYTHON), logits]


@cross_entropy_op.gradient
def _cross_entropy_gradient(
    dy: Gradients, y: tuple[Tensor, Tensor], logits: Tensor, labels: Tensor
) -> Gradients:
    dloss, dslopes = dy
    first = None if dloss is None else _chain_rule(dloss, y[1])
    if dslopes is None:
        return [first]
    second = softmax_backward(softmax(logits, 1), dslopes, 1) / larger(labels.size, 1)
    return [second if first is None else first + second]


@cross_entropy_op.lowering
def _lower_cross_entropy(
    backend: Backend, out: tuple[Any, ...], logits: BackendTensor, labels: BackendTensor
) -> Calls:
    loss, grad = out[0], out[1] if len(out) > 1 else None
    yield KernelCall("_cross_entropy", grad, logits, labels, result=loss)


def unchecked_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Return `cross_entropy` for labels whose shape and range the caller has checked."""
    return as_tensor(cross_entropy_op(logits, labels)[0], dtype=logits.dtype)


@public
def cross_entropy(logits: Operand, labels: Operand, *, ignore_index: int | None = None) -> Tensor:
    """Return the mean of ``-log_softmax(logits, axis=1)`` at the labels.

    ``logits`` is ``(N, C, *spatial)``, and ``labels`` holds integers of shape ``(N, *spatial)``.
    Labels equal to ``ignore_index`` do not count. If none counts, the mean is NaN.
    """
    op = "cross_entropy"
    (logits,) = floats(op, logits)
    counted = None
    if ignore_index is not None:
        labels = tensor(op, labels)
        counted = labels != integer(op, "ignore_index", ignore_index, -(2**63), 2**63 - 1)
        labels = where(counted, labels, 0)
    labels = positions(op, labels, logits.shape[1] if logits.ndim > 1 else 0, lowest=0)
    if logits.ndim < 2 or labels.shape != logits.shape[:1] + logits.shape[2:]:
        raise ValueError(
            f"{op}: logits has shape {logits.shape} and labels has {labels.shape}, but they must "
            "be (N, C, *spatial) and (N, *spatial)"
        )
    if counted is None:
        return unchecked_cross_entropy(logits, labels)
    terms = take_along_axis(log_softmax(logits, 1), labels[:, None], 1)[:, 0]
    return -where(counted, terms, 0).sum() / counted.astype(logits.dtype).sum()


@operation()
def _mse(a: Tensor, b: Tensor) -> Spec:
    return Spec((), PYTHON)


@_mse.gradient
def _mse_gradient(dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> list[Tensor]:
    scale = 2 / larger(a.size, 1)
    return [_chain_rule(dy, _scaled_diff(a, b, scale=sign * scale)) for sign in (1, -1)]


@_mse.lowering
def _lower_mse(backend: Backend, out: Cell, a: BackendTensor, b: BackendTensor) -> Calls:
    yield KernelCall("_mse", a, b, result=out)


@operation(in_place=1, hook="_scaled_diff")
def _scaled_diff(a: Tensor, b: Tensor, scale: float) -> Tensor:
    return a


def mean_squared_error(a: Tensor, b: Tensor) -> Tensor:
    """Return the mean of ``(a - b)**2``, for tensors of one shape and type."""
    return as_tensor(_mse(a, b), dtype=a.dtype)
