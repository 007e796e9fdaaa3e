"""Losses that are functions of tensors, and `loss`, which makes one of a user's function."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from functools import update_wrapper
from typing import Any

from nativenn._arguments import Shape, describe
from nativenn._graph.compiled import FunctionRunner
from nativenn._graph.gradients import downstream
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import ACTIVE, current
from nativenn._graph.trees import flatten, mapped
from nativenn._graph.watching import watch
from nativenn.ops._base import floats
from nativenn.ops._losses import with_all_digits
from nativenn.ops._transforms import own_name, scalar, value_and_grad
from nativenn.traits import Backend

Loss = Callable[[Any, Any, Any], tuple[float, Any]]

_MAX_RUNNERS = 4

MISSING: Any = object()
"""The third argument of a call ``loss(output, target)``."""


class TracedLoss:
    """A loss whose value is a function of tensors, so that its gradient follows from the graph."""

    _runners: dict[int, FunctionRunner]
    """The plans of direct calls, by the ``id`` of the backend, which each runner keeps alive."""

    def _value(self, output: Any, target: Any) -> Tensor:
        """Return the loss as a scalar of the current trace."""
        raise NotImplementedError

    def _of_tensors(self, output: Any, target: Any) -> Any:
        """Return the result of ``loss(output, target)`` in the current trace."""
        raise TypeError(f"{type(self).__name__} cannot be called within another loss")

    def _called_in_trace(self, output: Any, target: Any) -> Any:
        if ACTIVE.get() is None:
            raise TypeError(
                "loss(output, target) works within an @nn.loss, a module or a compiled function; "
                "on arrays, call loss(backend, output, target)"
            )
        return self._of_tensors(output, target)

    def _run(
        self, backend: Backend[Any], output: Any, target: Any, key: Hashable = None
    ) -> tuple[float, Any]:
        """Return the value and the gradient for NumPy arrays, outside any model.

        ``key`` tells apart the losses that share their runners.
        """
        runner = self._runners.get(id(backend))
        if runner is None:
            if len(self._runners) >= _MAX_RUNNERS:
                self._runners.clear()
            runner = self._runners[id(backend)] = FunctionRunner(backend)
        value, grad = runner.run("loss", self._differentiate, (output, target), {}, key)
        return float(value), mapped(backend.asarray, grad)

    def _differentiate(self, output: Any, target: Any) -> tuple[Tensor, Any]:
        value, grad = value_and_grad(self._value, backend=current().backend)(output, target)
        return with_all_digits(value), grad


class FunctionLoss(TracedLoss):
    """A user's function of tensors, as a loss."""

    def __init__(self, f: Callable[..., Any]) -> None:
        if isinstance(f, type) or not callable(f):
            raise TypeError(f"loss: f must be a function f(output, target), not {describe(f)}")
        update_wrapper(self, f, updated=())
        self._f = f
        self._runners = {}

    def __reduce__(self) -> str | tuple[Any, ...]:
        return own_name(self) or (FunctionLoss, (self._f,))

    def __call__(self, backend: Any, output: Any, target: Any = MISSING) -> Any:
        """Return the loss, and its gradient with respect to ``output``.

        Within a trace, ``loss(output, target)`` returns what the function does.
        """
        if target is MISSING:
            return self._called_in_trace(backend, output)

        def to_numpy(data: Any) -> Any:
            return backend.to_numpy(backend.asarray(data))

        if isinstance(target, dict):
            target = {name: to_numpy(data) for name, data in target.items()}
        else:
            target = to_numpy(target)
        return self._run(backend, mapped(to_numpy, output), target)

    def _of_tensors(self, output: Any, target: Any) -> Any:
        watch(self._f)
        if _takes_only_the_output(self._f):
            if target is not None:
                raise TypeError("loss: there are targets, but f takes only the output")
            return self._f(output)
        try:
            return self._f(output, target)
        except (TypeError, AttributeError) as error:
            if target is None and "None" in str(error):
                raise TypeError(f"y is missing, so the loss's target is None: {error}") from error
            raise

    def _value(self, output: Any, target: Any) -> Tensor:
        return self._parts(output, target)["loss"]

    def _parts(self, output: Any, target: Any) -> dict[str, Tensor]:
        """Return the ``"loss"``, and any other scalars that the function reports."""
        dtype, start = flatten(output)[0][0].dtype, len(current().graph)
        if dtype.kind == "f" and target is not None:
            target = mapped(lambda t: t if t.dtype.kind in "iu" else t.astype(dtype), target)
        value = self._of_tensors(output, target)
        if _crosses_samples(output, target, start):
            value = self._f(output, target.reshape(output.shape))
        name = getattr(self._f, "__name__", "f")
        if not isinstance(value, Mapping):
            return {"loss": scalar("loss", name, value)}
        if "loss" not in value or not all(isinstance(key, str) for key in value):
            raise ValueError(
                f"loss: {name} returned a dict with the keys {list(value)}, but they must be "
                "strings, with 'loss' for the part to minimise"
            )
        return {
            key: scalar("loss", f"{name}, under {key!r},", floats("loss", part)[0])
            for key, part in value.items()
        }


def _takes_only_the_output(f: Callable[..., Any]) -> bool:
    parameters = list(inspect.signature(f, follow_wrapped=False).parameters.values())
    return len(parameters) == 1 and parameters[0].kind is not inspect.Parameter.VAR_POSITIONAL


def _crosses_samples(output: Any, target: Any, start: int) -> bool:
    """Say whether a column of outputs was broadcast against a vector of targets, or the reverse."""
    if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
        return False
    if not is_column_of(output.shape, target.shape):
        return False
    nodes = current().graph[start:]
    from_output = downstream(nodes, [output], through_integers=True)
    from_target_alone = downstream(nodes, [target], through_integers=True) - from_output
    return any(
        any(t in from_output and t.shape == output.shape for t in node.inputs)
        and any(t in from_target_alone and t.shape == target.shape for t in node.inputs)
        for node in nodes
        if node.op.elementwise
    )


def is_column_of(a: Shape, b: Shape) -> bool:
    """Say whether two shapes differ only in a last axis of length 1."""
    shorter, longer = sorted((a, b), key=len)
    return len(longer) == len(shorter) + 1 and longer[-1] == 1 and longer[:-1] == shorter


def loss(f: Callable[..., Any]) -> Loss:
    """Turn ``f(output, target) -> scalar``, written with `nativenn.ops`, into a loss.

    It becomes part of the model's graph, and its gradient follows. Make it a mean over the batch.
    ``f`` may return a dict of scalars: its ``"loss"`` is minimised, and the others are reported.
    Without targets, ``target`` is ``None``, and ``f`` may leave that parameter out.
    """
    return FunctionLoss(f)
