"""The inputs that a graph declares, as a model's."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import Shape, converted, real_array
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import current
from nativenn._lengths import Length, present
from nativenn.nn._model.inputs import Inputs
from nativenn.onnx._batches import fixed_batch, is_batched
from nativenn.onnx._description import ValueInfo, widened
from nativenn.onnx._errors import InvalidArgument
from nativenn.onnx._interpreter import Program
from nativenn.onnx._operators.context import MAX_DECIDING

_Value = TypeVar("_Value", Tensor, NDArray[Any])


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


def check_names(op: str, given: Collection[str], ports: Sequence[ValueInfo]) -> None:
    """Require the names of all inputs, and no others."""
    names = [port.name for port in ports]
    problems = [f"there is no input {name!r}" for name in given if name not in names]
    problems += [f"{name!r} is missing" for name in names if name not in given]
    if problems:
        raise InvalidArgument(f"{op}: {problems[0]}; the model takes {expected(ports)}")


def expected(ports: Sequence[ValueInfo]) -> str:
    """List inputs with their types and shapes."""
    return "; ".join(f"{port.name!r}, {port}" for port in ports) or "nothing"


def check_shape(op: str, port: ValueInfo, shape: Shape, first: int = 0) -> None:
    """Require the lengths that the graph fixes, from axis ``first`` on."""
    if port.shape is None:
        return
    pairs = zip(shape[first:], port.shape[first:], strict=False)
    if len(shape) != len(port.shape) or any(type(m) is int and n != m for n, m in pairs):
        raise InvalidArgument(f"{op}: {port.name!r} has shape {shape}, but the model takes {port}")


def unwrap_scalar(port: ValueInfo, value: _Value) -> _Value:
    """Take one element of any shape as the scalar that a port declares. Clients often wrap it."""
    if port.shape == () and value.shape != () and value.size == 1:
        return value.reshape(())
    return value


def sample_shape(port: ValueInfo, batched: bool) -> tuple[int | None, ...] | None:
    """Return a port's shape after any batch axis, with ``None`` for what is not fixed."""
    if port.shape is None:
        return None
    lengths = port.shape[1:] if batched else port.shape
    return tuple(length if type(length) is int else None for length in lengths)


def _shared(port: ValueInfo, shape: Shape, named: dict[str, int]) -> Shape:
    """Give free axes of one name one `Length` for as long as they are equal.

    Their formulas then match, as those of a decoder's keys and values do in all its layers.
    """
    lengths = list(shape)
    for axis, (n, name) in enumerate(zip(shape, port.shape or (), strict=False)):
        if isinstance(name, str) and isinstance(n, Length):
            first = named.setdefault(name, n)
            if present(first) == present(n) and first == n:
                lengths[axis] = first
    return tuple(lengths)


def trial_shape(port: ValueInfo, length: int) -> Shape:
    """Return a shape that a port may take. Free axes get ``length``, unless their names hint."""

    def guess(name: str) -> int:
        # Some exporters leave even the three channels of an image free.
        if "channel" in name:
            return 3
        return 0 if name == "past_sequence_length" else length

    return tuple(n if type(n) is int else guess(str(n)) for n in port.shape or ())


class GraphInputs(Inputs):
    """One input is given as an array or in a dict, and several in a dict."""

    declared = True

    def __init__(self, program: Program) -> None:
        self._ports, self._deciders = program.description.inputs, program.deciders
        self._float_type = program.dtype
        self.batched = is_batched(program.description)
        self.batch = fixed_batch(program.description) or 1
        self.names = [port.name for port in self._ports if len(self._ports) != 1]
        self.shapes: list[Any] = [sample_shape(port, self.batched) for port in self._ports]
        types = [widened(port.dtype) for port in self._ports]
        self.dtypes = [None if dtype.kind == "f" else dtype.name for dtype in types]
        self.plain = self.dtypes == [None] and not self._deciders

    def named(self, values: list[Any]) -> Any:
        return super().named(values) if values else {}

    def given(self) -> None:
        """Return no ``input_shape``, since the graph declares its inputs."""

    def encode(self) -> None:
        """Return nothing to save, since a checkpoint has the inputs in its graph."""

    def trial_shapes(self, length: int) -> tuple[Shape, ...]:
        shapes = []
        for port in self._ports:
            shape = trial_shape(port, length)
            if self.batched:
                shape = (self.batch, *shape[1:])
            shapes.append(self.shape_of(port, np.broadcast_to(1, shape)))
        return tuple(shapes)

    def trace(self, shapes: Sequence[Shape]) -> list[Tensor]:
        trace, given = current(), []
        named: dict[str, int] = {}
        for i, (port, shape) in enumerate(zip(self._ports, shapes, strict=True)):
            if isinstance(shape, Decided):
                given.append(trace.constant(shape.values))
            else:
                dtype = widened(port.dtype)
                spec = Spec(
                    _shared(port, shape, named), trace.dtype if dtype == self._float_type else dtype
                )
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
            what = f"{op}: {port.name!r}"
            array = unwrap_scalar(port, real_array(what, x[port.name]))
            check_shape(op, port, array.shape, first=int(self.batched))
            arrays.append(array if dtype is None else converted(what, array, np.dtype(dtype)))
            shapes.append(self.shape_of(port, arrays[-1]))
        return arrays, tuple(shapes)

    def shape_of(self, port: ValueInfo, array: NDArray[Any]) -> Shape:
        """Return an input's part of a plan's key."""
        if port.name not in self._deciders or array.size > MAX_DECIDING:
            return array.shape
        shape = Decided(array.shape)
        shape.values = array.astype(widened(port.dtype))
        shape.key = array.shape, shape.values.tobytes()
        return shape
