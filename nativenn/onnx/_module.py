"""An imported graph as a module, which checkpoints can hold."""

from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import Shape, converted, real_array
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import current
from nativenn._lengths import present
from nativenn.nn._layers.base import built_in
from nativenn.nn._layers.context import InitContext
from nativenn.nn._layers.module import Module
from nativenn.nn._layers.scope import Scope
from nativenn.nn._model.rows import PROVING
from nativenn.onnx._batches import (
    fixed_batch,
    in_batches,
    is_batched,
    onnx_graph,
    takes_any_batch,
    with_free_batch,
)
from nativenn.onnx._description import Description, ValueInfo, widened
from nativenn.onnx._halves import with_explicit_casts
from nativenn.onnx._inputs import (
    GraphInputs,
    check_names,
    check_shape,
    expected,
    sample_shape,
    unwrap_scalar,
)
from nativenn.onnx._interpreter import Program
from nativenn.onnx._operators.context import literal
from nativenn.onnx._ordering import ordered
from nativenn.onnx._support import check_support

_OP = "OnnxGraph"


class Imported(Program):
    """A graph, with the values that its weights start at if those have been kept."""

    def __init__(self, description: Description, initial: dict[str, NDArray[Any]] | None) -> None:
        description = with_explicit_casts(description)
        super().__init__(description)
        self.initial = initial
        self.batched, self.batch = is_batched(description), fixed_batch(description)

    @cached_property
    def freed(self) -> Program:
        """The graph for other batches than its fixed one, where `takes_any_batch` allows."""
        return Program(with_free_batch(self.description))

    def first_values(self, name: str, shape: Shape) -> NDArray[Any]:
        """Return what a weight starts at."""
        if self.initial is None:
            raise ValueError(
                f"{_OP}: this module's weights belong to the model that it came from; for one that "
                "starts at a file's weights, use nativenn.onnx.load_module"
            )
        return self.initial[name]


@built_in
class OnnxGraph(Module):
    """Takes the graph's inputs in order or by name, and gives one tensor or a dict of them."""

    def __init__(self, *, graph: str, constants: dict[str, NDArray[Any]]) -> None:
        """Rebuild the module from a checkpoint's settings, which may be damaged."""
        description = Description.from_json(graph, constants)
        outputs = [port.name for port in description.outputs]
        if ordered(description.nodes, outputs, description.sources()).nodes != description.nodes:
            raise ValueError("the nodes of its graph are out of order")
        check_support(description)
        self._graph = Imported(description, None)

    @classmethod
    def of(cls, description: Description, initial: dict[str, NDArray[Any]] | None) -> "OnnxGraph":
        """Return the module of a graph that is known to be right."""
        module = cls.__new__(cls)
        module._graph = Imported(description, initial)
        return module

    def __repr__(self) -> str:
        description = self._graph.description
        inputs = [port.name for port in description.inputs]
        outputs = [port.name for port in description.outputs]
        return f"{_OP}(inputs={inputs}, outputs={outputs})"

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Return the graph's outputs."""
        return self(*args, **kwargs)

    def output_shape(self, input_shape: Shape) -> Any:
        """Return the shape of one sample's output. The graph declares it for its own inputs."""
        graph, inputs = self._graph, self._own_inputs()
        if input_shape != inputs.named(inputs.shapes):
            return super().output_shape(input_shape)
        return self._named(
            [sample_shape(port, graph.batched) for port in graph.description.outputs]
        )

    def _named(self, values: list[Any]) -> Any:
        names = [port.name for port in self._graph.description.outputs]
        return values[0] if len(names) == 1 else dict(zip(names, values, strict=True))

    def _own_inputs(self) -> GraphInputs:
        return GraphInputs(self._graph)

    def _saved_settings(self) -> dict[str, Any]:
        description = self._graph.description
        return {"graph": description.to_json(), "constants": description.constants}

    def _declare(self, ctx: InitContext, input_shape: Shape | None) -> None:
        graph = self._graph
        for port in graph.description.weights:
            ctx.add_param(port.name, port.shape, partial(graph.first_values, port.name))
        for port in graph.description.statistics:
            ctx.add_state(port.name, port.shape, partial(graph.first_values, port.name))

    def _trace(self, scope: Scope, /, *args: Any, **kwargs: Any) -> Any:
        graph, ports = self._graph, self._graph.description.inputs
        if len(args) == 1 and isinstance(args[0], dict) and not kwargs:
            return self._trace(scope, **args[0])
        named = {port.name: value for port, value in zip(ports, args, strict=False)}
        if len(args) > len(ports) or named.keys() & kwargs.keys():
            raise TypeError(f"{_OP}: it takes each of these once: {expected(ports)}")
        named |= kwargs
        check_names(_OP, named, ports)
        given = {port.name: self._input(port, named[port.name]) for port in ports}
        given |= weights_in(scope)
        if not graph.batch:
            return self._named(onnx_graph(graph, given))
        if current().recorder is not None:  # An export has one graph for every batch.
            specs = {name: Spec(tuple(map(present, t.shape)), t.dtype) for name, t in given.items()}
            if not takes_any_batch(graph, graph.freed, specs, graph.batch + 1):
                raise ValueError(f"the ONNX graph takes {graph.batch} samples, and may mix them")
            return self._named(onnx_graph(graph.freed, given))
        count = given[ports[0].name].shape[0]
        # A proof that rows stay apart compares several counts, which must all take the same way.
        if count == graph.batch and not PROVING.get():
            return self._named(onnx_graph(graph, given))
        if takes_any_batch(graph, graph.freed, given, count):
            return self._named(onnx_graph(graph.freed, given))
        return self._named(in_batches(graph, given))

    def _input(self, port: ValueInfo, value: Any) -> Any:
        """Return an input as a tensor, or as an array if it is constant and decides a shape."""
        dtype = widened(port.dtype)
        if not isinstance(value, Tensor):
            what = f"{_OP}: {port.name!r}"
            array = unwrap_scalar(port, np.array(real_array(what, value)))
            value = current().constant(converted(what, array, dtype))
        elif value.dtype.kind == "f" and dtype.kind != "f":
            raise TypeError(
                f"{_OP}: {port.name!r} holds floats, but the graph takes {port}; declare that "
                f'input as nn.Input(shape, "{dtype}")'
            )
        value = unwrap_scalar(port, value)
        check_shape(_OP, port, value.shape, first=int(self._graph.batched))
        known = literal(value) if port.name in self._graph.deciders else None
        return value if known is None else known


def weights_in(scope: Scope) -> dict[str, Tensor]:
    """Return the weights and the statistics of the graph at a scope."""
    scope.declare()
    return {name: scope.tensor(name) for name in (*scope.info.params, *scope.info.state)}
