"""Tracing a described graph. Values that follow from shapes and constants are no tensors."""

import math
from collections import ChainMap
from collections.abc import Sequence
from contextlib import suppress
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from nativenn._arguments import FLOAT32, FLOAT64
from nativenn._graph.node import Origin
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import current
from nativenn._lengths import larger
from nativenn.onnx import _patterns
from nativenn.onnx._description import Description, OnnxNode, ValueInfo, walk, widened
from nativenn.onnx._errors import UnsupportedModel
from nativenn.onnx._matching import Match, Matcher
from nativenn.onnx._operators import OPERATORS
from nativenn.onnx._operators.context import RUN, Container, Run
from nativenn.onnx._operators.control import Subgraph
from nativenn.onnx._operators.length_arrays import LengthArray
from nativenn.onnx._repeats import with_repeats
from nativenn.onnx._shape_arithmetic import on_lengths

# An operator runs at once on arrays up to this size, such as shapes. Larger ones are traced.
_SMALL = 64
_SHAPE_ENTRIES = 16
_NOT_DATA = ("known", "outline", "unconverted")


def deciding(description: Description) -> set[str]:
    """Name the values that decide a shape or an `If`, and are known while the graph is traced.

    A shape that follows from the values of an input is left out, since the plan reads it when it
    runs. So is a condition, unless its only inputs are switches: single integers or booleans.
    """
    nodes = list(walk(description.nodes))
    per_step = [port for node in nodes for b in node.branches().values() for port in b.inputs]
    from_inputs = _following(nodes, [*description.inputs, *per_step])
    data = [port for port in description.inputs if not _is_switch(port)]
    from_data = _following(nodes, [*data, *per_step])
    needed: set[str] = set()
    for node in reversed(nodes):
        roles = zip(node.inputs, OPERATORS[node.op].roles, strict=False)
        needed.update(name for name, role in roles if role == "known" and name not in from_inputs)
        if node.op == "If" and node.inputs[0] not in from_data:
            needed.add(node.inputs[0])
        if not needed.isdisjoint(filter(None, node.outputs)):
            needed.update(_read(node))
    return needed


def _is_switch(port: ValueInfo) -> bool:
    return widened(port.dtype).kind != "f" and all(n == 1 for n in port.shape or ())


def _following(nodes: Sequence[OnnxNode], inputs: Sequence[ValueInfo]) -> set[str]:
    """Name the values that follow from the elements of these inputs."""
    names = {port.name for port in inputs}
    for node in nodes:
        if not names.isdisjoint(_read(node)):
            names.update(filter(None, node.outputs))
    return names


def _read(node: OnnxNode) -> list[str]:
    """Name the operands whose elements matter, and not just their shapes."""
    roles = dict(enumerate(OPERATORS[node.op].roles))
    return [name for i, name in enumerate(node.operands()) if roles.get(i) != "outline"]


class Program:
    """A description that is ready to trace."""

    def __init__(self, description: Description) -> None:
        self.description = description
        needed = deciding(description)
        self.deciders = {port.name for port in description.inputs if port.name in needed}
        """The inputs whose values are part of a plan's key."""
        ports = description.weights or description.inputs
        self.dtype = FLOAT64 if any(port.dtype == "float64" for port in ports) else FLOAT32
        """The float type of the graph, which becomes that of any model that it is part of."""
        self._steps = _steps(description.nodes, Matcher(description, _patterns.PATTERNS))

    def trace(self, given: dict[str, Any]) -> dict[str, Any]:
        """Return all values by name, ``given`` the inputs, the weights and the statistics."""
        description, trace = self.description, current()
        data = *given.values(), *description.constants.values()
        lengths = (n for port in description.inputs for n in given[port.name].shape)
        # Each term after the first free size is a formula, which every new shape has to compute.
        sizes = sorted((value.size for value in data), key=lambda size: type(size) is not int)
        run = Run(self.dtype, sum(sizes), reduce(larger, lengths, 0))
        values: dict[str, Any] = {"": None, **description.constants}
        for port in description.given():
            value, dtype = given[port.name], run.type_for(port.dtype)
            values[port.name] = value if value.dtype == dtype else value.astype(dtype)
        token, outer = RUN.set(run), trace.origin
        try:
            with np.errstate(all="ignore"):
                _run(self._steps, values, run)
            for port in description.outputs:
                values[port.name] = run.tensor(values[port.name])
            run.finish()
        finally:
            trace.origin = outer
            RUN.reset(token)
        return values


class _PreparedNode(NamedTuple):
    """A node or a match, with all that does not depend on shapes."""

    what: OnnxNode | Match
    origin: Origin
    inner: dict[str, list["_PreparedNode"]]
    """The steps of each branch, or under ``""`` those of a match's own nodes."""
    known: tuple[int, ...] = ()
    """The places of the inputs whose values must be known while tracing."""
    data: tuple[int, ...] = ()
    """The places of the inputs that become tensors, unless the operator runs at once."""


def _steps(nodes: Sequence[OnnxNode], matcher: Matcher | None) -> list[_PreparedNode]:
    steps = []
    grouped = with_repeats(matcher.grouped(nodes), matcher.description) if matcher else nodes
    for what in grouped:
        last = what.nodes[-1] if isinstance(what, Match) else what
        origin = Origin(last.label, "the ONNX graph")
        if isinstance(what, Match):
            steps.append(_PreparedNode(what, origin, {"": _steps(what.nodes, None)}))
            continue
        inner = {key: _steps(branch.nodes, matcher) for key, branch in what.branches().items()}
        given = [(i, OPERATORS[what.op].role_of(i)) for i, name in enumerate(what.inputs) if name]
        known = tuple(i for i, role in given if role == "known")
        data = tuple(i for i, role in given if role not in _NOT_DATA)
        steps.append(_PreparedNode(what, origin, inner, known, data))
    return steps


def _run(steps: list[_PreparedNode], values: dict[str, Any], run: Run) -> None:
    trace = current()
    for step in steps:
        what, trace.origin = step.what, step.origin
        if isinstance(what, Match):
            operands, result = {key: values[name] for key, name in what.operands.items()}, None
            # If a fused step fails, its own nodes run, and give the better message.
            with suppress(ValueError, TypeError):
                result = what.function(what.nodes, **operands)
            if result is None:
                _run(step.inner[""], values, run)
            else:
                values[what.nodes[-1].outputs[0]] = result
            continue
        try:
            _apply(what, step, values, run)
        except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
            shapes = ", ".join(str(values[name].shape) for name in what.inputs if name)
            kind = UnsupportedModel if isinstance(error, UnsupportedModel) else ValueError
            raise kind(f"{what.label}, with inputs of shapes {shapes}: {error}") from error


def _apply(node: OnnxNode, step: _PreparedNode, values: dict[str, Any], run: Run) -> None:
    """Give an operator tensors, unless it can run at once on arrays."""
    operator, operands = OPERATORS[node.op], [values[name] for name in node.inputs]
    for i in step.known:
        operands[i] = run.known(operands[i])
    data = [operands[i] for i in step.data]
    given = list(operands)
    is_small = not any(type(x) is Tensor or x.size > _SMALL for x in data)
    results = None
    if is_small and LengthArray in map(type, data):
        results = on_lengths(node, operands, run)
    if results is None:
        # An array cannot have a free shape.
        is_free = any(type(operands[i]) is LengthArray for i in (*step.data, *step.known))
        if is_free or not (is_small and operator.on_arrays):
            for i in step.data:
                operands[i] = run.tensor(operands[i])
        results = _call(node, step, operands, values, run)
    if operator.results == math.inf and len(results) < len(node.outputs):
        raise ValueError(f"it gives {len(results)} results for {len(node.outputs)} outputs")
    for name, y in zip(node.outputs, results, strict=False):
        if name:
            values[name] = y if isinstance(y, (Tensor, LengthArray, Container)) else np.asarray(y)
    if data and not step.inner and all(map(_is_like_a_shape, data)):
        for name in filter(None, node.outputs):
            y = values.get(name)
            if type(y) is Tensor and not any(y is x for x in data):
                run.recipes.setdefault(y, partial(_from_known, node, step, given, name))


def _is_like_a_shape(x: Any) -> bool:
    return x.dtype.kind != "f" and type(x.size) is int and x.size <= _SHAPE_ENTRIES


def _from_known(node: OnnxNode, step: _PreparedNode, operands: list[Any], name: str) -> Any:
    """Return the result of this name again, from operands that are all known."""
    run = RUN.get()
    known = [run.known(x) if i in step.data else x for i, x in enumerate(operands)]
    values = dict(zip(node.inputs, known, strict=True))
    _apply(node, step, values, run)
    return values[name]


def _call(
    node: OnnxNode, step: _PreparedNode, operands: list[Any], values: dict[str, Any], run: Run
) -> Any:
    """Return the results of the operator's own function."""

    def trace_inner(key: str, inputs: dict[str, Any]) -> list[Any]:
        # A body's values exist only inside it.
        own: Any = ChainMap({}, values) if current().depth else values
        own.update(inputs)
        _run(step.inner[key], own, run)
        return [own[name] for name in node.attributes[key].outputs]

    attributes = dict(node.attributes)
    for key in step.inner:
        attributes[key] = Subgraph(attributes[key], partial(trace_inner, key))
    operator = OPERATORS[node.op]
    results = operator.function(*operands, **attributes)
    return [results] if operator.results == 1 else results
