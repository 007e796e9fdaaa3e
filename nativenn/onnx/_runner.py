"""Running an imported model on a session's feed."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn import nn
from nativenn._arguments import converted, real_array
from nativenn._graph.node import INPUT, READ
from nativenn._graph.plan import Plan
from nativenn._graph.replay import Replay
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import Trace, current
from nativenn._lengths import Length
from nativenn.nn._model.network import Shapes
from nativenn.onnx._description import Description, ValueInfo, declared_type, widened
from nativenn.onnx._errors import Fail, InvalidArgument, UnsupportedModel
from nativenn.onnx._inputs import GraphInputs, check_names, check_shape, unwrap_scalar
from nativenn.onnx._values import OrtValue

_LARGE = 2**18  # elements, whose copy costs more than binding a kernel to another array


class SessionRunner:
    """Plans and runs any of a model's outputs. ``lengths`` fixes free lengths by their names."""

    def __init__(self, model: nn.Model, lengths: Mapping[str, int]) -> None:
        self.model, self.lengths = model, dict(lengths)
        self.description: Description = model.layers._graph.description
        self.inputs = [self.with_lengths(port) for port in self.description.inputs]
        self.outputs = {port.name: self.with_lengths(port) for port in self.description.outputs}
        self.input_types = {port.name: declared_type(port.dtype) for port in self.inputs}
        self._shape_of = GraphInputs(model.layers._graph).shape_of
        weights = sum(math.prod(port.shape or ()) for port in self.description.weights)
        self._is_heavy = weights >= _LARGE * (len(self.inputs) + len(self.outputs))
        self._runs = count()  # Random draws differ from one run to the next.

    def with_lengths(self, port: ValueInfo) -> ValueInfo:
        """Return a port with the lengths that have been fixed."""
        if port.shape is None:
            return port
        return port._replace(shape=tuple(self.lengths.get(n, n) for n in port.shape))

    def run(self, names: tuple[str, ...], feed: Mapping[str, object]) -> list[NDArray[Any]]:
        """Return these outputs, which the model has."""
        if feed.keys() != self.input_types.keys():
            check_names("run", feed, self.inputs)
        model, arrays = self.model, []
        for port, dtype in zip(self.inputs, self.input_types.values(), strict=True):
            x = feed[port.name]
            if type(x) is not np.ndarray or x.dtype != dtype:
                x = fed_array(port, x)
            arrays.append(unwrap_scalar(port, x))
        shapes = tuple(map(self._shape_of, self.inputs, arrays))
        space = model._idle.take()
        try:
            replay = space.get(names, shapes)
            if replay is None:
                replay = space.bind(names, shapes, partial(self._plan, names))
            space.runtime.batch = next(self._runs)
            return _answer(replay, arrays)
        finally:
            model._idle.append(space)

    def _plan(self, names: tuple[str, ...], shapes: Shapes) -> Plan:
        for port, shape in zip(self.inputs, shapes, strict=True):
            check_shape("run", port, tuple(shape))
        network, types = self.model._network, []
        try:
            with network.tracing(shapes) as traced:
                outputs, knows_shapes = traced.output, not current().graph.has(READ)
                for i, name in enumerate(names):
                    t = outputs[name] if isinstance(outputs, dict) else outputs
                    types.append(declared_type(self.outputs[name].dtype or t.dtype.name))
                    current().output(("y", i), t, external=knows_shapes and self._is_borrowed(t))
                self._borrow_inputs(current())
                return network.preparation.plan(current().graph, types)
        except UnsupportedModel:
            raise
        except ValueError as error:
            raise Fail(str(error)) from error

    def _is_borrowed(self, t: Tensor) -> bool:
        """Say whether kernels use the caller's array for a value, in place of a copy.

        Asking a free size would cost a trace when it passes the limit. A heavy model spares that,
        since binding is a trifle beside its run.
        """
        return (self._is_heavy and isinstance(t.size, Length)) or t.size >= _LARGE

    def _borrow_inputs(self, trace: Trace) -> None:
        """Make the large inputs external, if they need no conversion."""
        for place, node in enumerate(trace.graph):
            if node.op is not INPUT or node.options["port"][0] != "x":
                continue
            (t,), i = node.outputs, node.options["port"][1]
            if t.dtype.kind == "f" and t.dtype == self.inputs[i].dtype and self._is_borrowed(t):
                trace.graph[place] = replace(node, options={**node.options, "external": True})


def _answer(replay: Replay, arrays: list[NDArray[Any]]) -> list[NDArray[Any]]:
    """Run a plan. A large result is computed in the array that the caller gets."""
    try:
        replay.allocate("y")
        replay.feed("x", arrays)
        replay.run()
        small, borrowed = replay.ports["y"], replay.borrowed
        return [
            replay.to_numpy(small[i] if i in small else borrowed["y", i]).astype(
                dtype, copy=i in small
            )
            for i, dtype in enumerate(replay.interface)
        ]
    finally:
        if replay.borrowed:
            replay.release()


def fed_array(port: ValueInfo, given: object) -> NDArray[Any]:
    """Return an input as an array of its port's type."""
    if isinstance(given, OrtValue):
        given = given.numpy()
    what = f"run: {port.name!r}"
    array = real_array(what, given)
    if array.dtype == port.dtype:
        return array
    # Python's numbers have no type of their own, so only they are converted.
    if hasattr(given, "dtype") and array.dtype.name != port.dtype:
        raise InvalidArgument(f"{what} is {array.dtype}, but the model takes {port}")
    if port.dtype == "float16":
        return array.astype(port.dtype)
    return converted(what, array, widened(port.dtype))
