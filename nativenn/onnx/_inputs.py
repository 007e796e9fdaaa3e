"""The inputs that a graph declares, as a model's."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import Shape, converted, real_array
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import current
from nativenn.nn._model.inputs import Inputs
from nativenn.onnx._batches import fixed_batch, is_batched
from nativenn.onnx._description import Port, widened
from nativenn.onnx._interpreter import Program
from nativenn.onnx._operators.context import MAX_DECIDING


class Decided(Shape):
    """The shape of an input whose values decide other shapes. Those are part of a plan's key."""

    values: NDArray[Any]
    key: tuple[Shape, bytes]

    def __eq__(self, other: object) -> bool:
        return type(other) is Decided and self.key == other.key

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.key)


def check_names(op: str, given: Any, ports: Sequence[Port]) -> None:
    """Require the names of all inputs, and no others."""
    names = [port.name for port in ports]
    if set(given) != set(names):
        unknown, missing = (
            [n for n in given if n not in names],
            [n for n in names if n not in given],
        )
        problem = f"there is no input {unknown[0]!r}" if unknown else f"{missing[0]!r} is missing"
        raise ValueError(f"{op}: {problem}; the model takes {expected(ports)}")


def expected(ports: Sequence[Port]) -> str:
    """List inputs with their types and shapes."""
    return "; ".join(f"{port.name!r}, {port}" for port in ports) or "nothing"


def check_shape(op: str, port: Port, shape: Shape, first: int = 0) -> None:
    """Require the lengths that the graph fixes, from axis ``first`` on."""
    if port.shape is not None and not (
        len(shape) == len(port.shape)
        and all(
            n == m or type(m) is not int
            for n, m in zip(shape[first:], port.shape[first:], strict=True)
        )
    ):
        raise ValueError(f"{op}: {port.name!r} has shape {shape}, but the model takes {port}")


def sample_shape(port: Port, batched: bool) -> Any:
    """Return a port's shape after any batch axis, with ``None`` for what is not fixed."""
    if port.shape is None:
        return None
    return tuple(length if type(length) is int else None for length in port.shape[batched:])


class GraphInputs(Inputs):
    """One input is given as an array or in a dict, and several in a dict."""

    declared = True

    def __init__(self, program: Program) -> None:
        self._ports, self._deciders = program.description.inputs, program.deciders
        self._float_type = program.dtype
        self.batched = is_batched(program.description)
        self.batch = fixed_batch(program.description) or 1
        self.names = [port.name for port in self._ports if len(self._ports) != 1]
        self.shapes = [sample_shape(port, self.batched) for port in self._ports]
        self.dtypes = [None if widened(p.dtype).kind == "f" else p.dtype for p in self._ports]
        self.plain = self.dtypes == [None] and not self._deciders

    def named(self, values: list[Any]) -> Any:
        return super().named(values) if values else {}

    def given(self) -> None:
        """The graph makes them again."""

    def encode(self) -> None:
        """A checkpoint has them in its graph."""

    def trace(self, shapes: Sequence[Shape]) -> list[Tensor]:
        trace, given = current(), []
        for i, (port, shape) in enumerate(zip(self._ports, shapes, strict=True)):
            if isinstance(shape, Decided):
                given.append(trace.constant(shape.values))
            else:
                dtype = widened(port.dtype)
                spec = Spec(shape, trace.dtype if dtype == self._float_type else dtype)
                given.append(trace.input(("x", i), spec))
        return given

    def arrange(self, op: str, x: Any) -> tuple[list[NDArray[Any]], tuple[Shape, ...]]:
        if not isinstance(x, Mapping):
            if len(self._ports) != 1:
                raise TypeError(f"{op}: x must be a dict with the inputs {expected(self._ports)}")
            x = {self._ports[0].name: x}
        check_names(op, x, self._ports)
        arrays, shapes = [], []
        for port, dtype in zip(self._ports, self.dtypes, strict=True):
            array = real_array(what := f"{op}: {port.name!r}", x[port.name])
            check_shape(op, port, array.shape, self.batched)
            arrays.append(array if dtype is None else converted(what, array, np.dtype(dtype)))
            shapes.append(self.shape_of(port, arrays[-1]))
        return arrays, tuple(shapes)

    def shape_of(self, port: Port, array: NDArray[Any]) -> Shape:
        """Return what tells the plan for an input from others."""
        if port.name not in self._deciders or array.size > MAX_DECIDING:
            return array.shape
        shape = Decided(array.shape)
        shape.values = array.astype(widened(port.dtype))
        shape.key = array.shape, shape.values.tobytes()
        return shape
