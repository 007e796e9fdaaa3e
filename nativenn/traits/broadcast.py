"""Element-wise functions of tensors that broadcast against each other, as NumPy's do."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from nativenn._arguments import (
    Shape,
    broadcast_shape,
    choice,
    describe,
    integer,
    is_sequence,
    numpy_type,
    shape_of,
)
from nativenn.traits._call import CheckedCall, Tensor
from nativenn.traits._functions import FUNCTIONS
from nativenn.traits._kernel import kernel
from nativenn.traits.backend import Backend, T

Steps = tuple[tuple[Any, ...], ...]


class Elementwise(Backend[T]):
    """Arithmetic, comparisons and functions by name, alone or in chains.

    ``less``, ``less_equal`` and ``equal`` give 1 or 0, and ``where(c, a, b)`` gives ``b`` where
    ``c`` is 0. ``maximum``, ``minimum`` and ``sign`` keep NaN. ``gelu(x)`` is ``x * P(x)``
    for the standard normal distribution ``P``, and ``gelu_grad(x, d)`` is ``d`` times its slope.
    Both have their limits at infinity. Those with another trait's names have its formulas.

    Later releases may add functions, so a hook raises `Unsupported` for a name that it lacks.
    """

    @kernel()
    def elementwise(
        self,
        function: str,
        inputs: Sequence[T],
        *,
        shape: Shape | None = None,
        out: T | None = None,
    ) -> T:
        """Return ``function(*inputs)``, broadcast further to ``shape`` if that is given."""
        call, shape = _checked(self, "elementwise", inputs, shape)
        _check_function(call, function, len(inputs))
        out = call.output(out, shape)
        inputs = [call.input(t, in_place=True) for t in inputs]
        self._elementwise(out, function, tuple(inputs))
        return out

    @kernel(from_hook=lambda out, **_: {"shape": out[0].shape})
    def elementwise_chain(
        self,
        steps: Sequence[Sequence[Any]],
        inputs: Sequence[T],
        *,
        keep: Sequence[int] = (),
        shape: Shape | None = None,
        out: Sequence[T] | None = None,
    ) -> tuple[T, ...]:
        """Return the result of the last of ``steps``, and then the values numbered in ``keep``.

        Values are numbered from 0: first ``inputs``, and then the steps' results. A step is
        ``(function, *numbers)``, so ``[("multiply", 0, 1), ("tanh", 2)]`` is ``tanh(a * b)``.
        ``keep`` lists earlier steps' results, once each. All results have one shape.
        """
        call, shape = _checked(self, "elementwise_chain", inputs, shape)
        steps = _steps(call, steps, len(inputs))
        if not is_sequence(keep):
            raise TypeError(f"{call.op}: keep must be a sequence of integers, not {describe(keep)}")
        last = len(inputs) + len(steps) - 1
        keep = tuple(integer(call.op, "a number in keep", n, len(inputs), last - 1) for n in keep)
        if len(set(keep)) < len(keep):
            raise call.error(f"keep is {keep}, but may list each value only once")
        results = tuple(call.outputs(out, *[shape] * (1 + len(keep))))
        ready = tuple(call.input(t, in_place=True) for t in inputs)
        self._elementwise_chain(results, steps, ready, keep)
        return results

    @abstractmethod
    def _elementwise(self, out: T, function: str, inputs: tuple[T, ...]) -> None:
        """The inputs broadcast to the shape of ``out``, which may be any of them."""

    def _elementwise_chain(
        self, out: tuple[T, ...], steps: Steps, inputs: tuple[T, ...], keep: tuple[int, ...]
    ) -> None:
        """``out[0]`` may be any of the inputs. The default body takes a step at a time."""
        values, shape, dtype = list(inputs), out[0].shape, numpy_type(out[0].dtype)
        outputs = dict(zip((len(inputs) + len(steps) - 1, *keep), out, strict=True))
        for number, (function, *operands) in enumerate(steps, len(inputs)):
            result = outputs[number] if number in outputs else self._empty(shape, dtype)
            self._elementwise(result, function, tuple(values[i] for i in operands))
            values.append(result)


def _checked(
    backend: Backend[Any], op: str, inputs: Sequence[Tensor], shape: Shape | None
) -> tuple[CheckedCall, Shape]:
    """Check the inputs, and return the shape of the results."""
    if not isinstance(inputs, (tuple, list)):
        raise TypeError(f"{op}: inputs must be a list or a tuple, not {describe(inputs)}")
    call = CheckedCall(backend, op, **{f"inputs[{i}]": t for i, t in enumerate(inputs)})
    if not inputs:
        raise call.error("inputs is empty, but needs at least one")
    least = broadcast_shape(op, *(t.shape for t in inputs))
    if shape is None:
        return call, least
    shape = shape_of(op, "shape", shape)
    if broadcast_shape(op, least, shape) != shape:
        raise call.error(f"the inputs broadcast to {least}, which does not fit shape {shape}")
    return call, shape


def _check_function(call: CheckedCall, function: str, operands: int) -> None:
    choice(call.op, "function", function, FUNCTIONS)
    wanted = FUNCTIONS[function].operands
    if operands != wanted:
        raise call.error(f"{function} takes {wanted} operands, but got {operands}")


def _steps(call: CheckedCall, steps: Sequence[Sequence[Any]], inputs: int) -> Steps:
    if not isinstance(steps, (tuple, list)):
        raise TypeError(f"{call.op}: steps must be a list or a tuple, not {describe(steps)}")
    if not steps:
        raise call.error("steps is empty, but needs at least one")
    checked = []
    for i, step in enumerate(steps):
        if not (isinstance(step, (tuple, list)) and step):
            raise TypeError(
                f"{call.op}: steps[{i}] must be (function, *numbers), not {describe(step)}"
            )
        _check_function(call, step[0], len(step) - 1)
        name = f"a number in steps[{i}]"
        checked.append((step[0], *(integer(call.op, name, n, 0, inputs + i - 1) for n in step[1:])))
    return tuple(checked)
