"""Losses. A loss is any callable ``(backend, output, target) -> (float, gradient)``."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import update_wrapper
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from nativenn import traits
from nativenn._arguments import INT64, Shape, describe, first_outside
from nativenn._dispatch.bind import bind, unchecked
from nativenn._graph.gradients import downstream
from nativenn._graph.node import Calls
from nativenn._graph.tensor import PYTHON, Spec, Tensor
from nativenn._graph.trace import current, operation
from nativenn._graph.trees import flatten, mapped
from nativenn.ops._base import filled
from nativenn.ops._softmax import mean_cross_entropy
from nativenn.ops._transforms import own_name, scalar, value_and_grad

Loss = Callable[[Any, Any, Any], tuple[float, Any]]
Seeds = list[tuple[Tensor, Tensor]]
"""Where the backward pass starts: values, each with its gradient."""


@dataclass(frozen=True)
class BuiltInLoss:
    """A loss that can check targets ahead of time, and is one node with its gradient."""

    _trait: ClassVar[type]
    _labels: ClassVar[bool] = False

    def __call__(self, backend: Any, output: Any, target: Any) -> tuple[float, Any]:
        """Return the mean loss, and its gradient with respect to ``output``."""
        output = backend.asarray(output)
        values = self._targets(backend.to_numpy(backend.asarray(target)), output.shape)
        target = backend.asarray(values, INT64 if self._labels else output.dtype)
        grad = backend.empty(output.shape, output.dtype)
        return self._compute(backend, output, target, grad), grad

    def _targets(self, y: NDArray[Any], output_shape: Shape) -> NDArray[Any]:
        """Check a batch of targets, and return them in the shape that `_compute` takes."""
        raise NotImplementedError

    def _compute(self, backend: Any, output: Any, target: Any, grad: Any) -> float:
        raise NotImplementedError

    def _trace(self, output: Tensor, target: Tensor, grad: bool) -> tuple[Tensor, ...]:
        """Return the loss as a Python float and, if asked for, the output's gradient."""
        raise NotImplementedError


@operation(several=True)
def _mse(a: Tensor, b: Tensor, grad: bool) -> list[Any]:
    return [Spec((), PYTHON), *[a] * grad]


@_mse.lowering
def _(backend: Any, out: Any, a: Any, b: Any, grad: bool) -> Calls:
    if grad:
        scale = 2 / max(math.prod(a.shape), 1)
        yield bind(backend, "scaled_diff", out=out[1], a=a, b=b, scale=scale)
    call = bind(backend, "mse", a=a, b=b)
    yield lambda: setattr(out[0], "value", float(call()))


class MseLoss(BuiltInLoss):
    """The mean of ``(output - target)**2`` over all elements. A single column may be a vector."""

    _trait = traits.Mse

    def _targets(self, y: NDArray[Any], output_shape: Shape) -> NDArray[Any]:
        if y.shape == output_shape:
            return y
        if not is_column_of(y.shape, output_shape):
            raise ValueError(
                f"MseLoss: the targets have shape {y.shape}, but the output has {output_shape}; "
                "they must be equal"
            )
        return y.reshape(output_shape)

    def _compute(self, backend: Any, output: Any, target: Any, grad: Any) -> float:
        backend.scaled_diff(output, target, 2 / max(math.prod(output.shape), 1), out=grad)
        return float(backend.mse(output, target))

    def _trace(self, output: Tensor, target: Tensor, grad: bool) -> Any:
        return _mse(output, target, grad=grad)


class CrossEntropyLoss(BuiltInLoss):
    """The mean of ``-log_softmax(logits)`` at the labels, for logits ``(N, C, *spatial)``.

    Labels are ``(N, *spatial)`` or ``(N, 1, *spatial)``: integers of any type, or whole floats.
    """

    _trait = traits.CrossEntropy
    _labels = True

    def _targets(self, y: NDArray[Any], output_shape: Shape) -> NDArray[Any]:
        op = "CrossEntropyLoss"
        if len(output_shape) < 2:
            raise ValueError(f"{op}: the output has shape {output_shape}, not (N, C, *spatial)")
        batch, classes, *spatial = output_shape
        if y.shape != (shape := (batch, *spatial)):
            if y.shape != (batch, 1, *spatial):
                hint = "; pass y.argmax(1) for one-hot rows" if y.shape == output_shape else ""
                raise ValueError(
                    f"{op}: the labels have shape {y.shape}, but logits of shape {output_shape} "
                    f"need {shape}{hint}"
                )
            y = y.reshape(shape)
        if y.dtype.kind == "f":
            whole = np.isfinite(y) & (y == np.floor(y))
            if not whole.all():
                raise ValueError(f"{op}: a label is {y[~whole][0]}, but must be a whole number")
            labels = y.astype(np.float64).clip(-1, classes).astype(INT64)
        else:
            labels = y.astype(INT64, copy=False)
        if (at := first_outside(labels, classes)) is not None:
            raise ValueError(
                f"{op}: label {y.flat[at]} is out of range: the model has "
                f"{classes} classes, numbered 0 to {classes - 1}"
            )
        return labels

    def _compute(self, backend: Any, output: Any, target: Any, grad: Any) -> float:
        return float(backend.cross_entropy(output, target, grad=grad))

    def _trace(self, output: Tensor, target: Tensor, grad: bool) -> Any:
        return mean_cross_entropy(output, target, grad=grad)


LOSSES: dict[str, type[BuiltInLoss]] = {cls.__name__: cls for cls in (CrossEntropyLoss, MseLoss)}


def is_column_of(a: Shape, b: Shape) -> bool:
    """Say whether two shapes differ only in a last axis of length 1."""
    return (*a, 1) == b or a == (*b, 1)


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

    def _trace(self, output: Any, target: Any) -> tuple[Tensor, Seeds]:
        value = self._value(output, target)
        return _as_float(value), [(value, filled((), 1, value.dtype))]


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


@operation(name="float")
def _as_float(value: Tensor) -> Spec:
    return Spec((), PYTHON)


@_as_float.lowering
def _(backend: Any, out: Any, value: Any) -> Calls:
    to_numpy = unchecked(backend, "to_numpy")
    yield lambda: setattr(out, "value", float(to_numpy(value)))


def loss(f: Callable[[Any, Any], Any]) -> Loss:
    """Turn ``f(output, target) -> scalar``, written with `nativenn.ops`, into a loss.

    It becomes part of the model's graph, and its gradient follows. Make it a mean over the batch.
    """
    return TracedLoss(f)
