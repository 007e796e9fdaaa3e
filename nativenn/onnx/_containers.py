"""Sequences and optionals as a graph's inputs and outputs, which a session takes as lists and None.

A plan takes only tensors, so each travels as two: all its elements in a row, under its own name,
and a layout. That is 1 or for an empty optional 0, and then the rank and the shape of each tensor.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nativenn import ops
from nativenn._arguments import INT64, Shape, describe
from nativenn.onnx._description import (
    CODES,
    OURS,
    TYPES,
    ContainerPort,
    Description,
    Names,
    OnnxNode,
    ValueInfo,
    declared_type,
    rewritten,
)
from nativenn.onnx._errors import InvalidArgument
from nativenn.onnx._inputs import check_shape
from nativenn.onnx._operators.context import RUN
from nativenn.onnx._operators.length_arrays import array_of, entries_of
from nativenn.onnx._operators.sequences import NOTHING, TensorSequence, tensors_in
from nativenn.onnx._operators.table import Flag, Known, Unconverted, Value, define
from nativenn.onnx._runner import fed_array


def _layout_of(shapes: Sequence[Shape] | None) -> list[int]:
    return [0] if shapes is None else [1, *(n for shape in shapes for n in (len(shape), *shape))]


def _parts(elements: Any, layout: list[int]) -> Iterator[Any]:
    """Yield the tensors, or the arrays, that a layout describes."""
    place, start = 1, 0
    while place < len(layout):
        end = place + 1 + int(layout[place])
        shape = layout[place + 1 : end]
        size = math.prod(shape)
        yield elements[start : start + size].reshape(shape)
        place, start = end, start + size


def _unpack(elements: Value, layout: Known, *, is_sequence: Flag) -> Any:
    entries = entries_of(layout)
    if entries[0] != 1:
        return NOTHING
    parts = list(_parts(elements, entries))
    return TensorSequence(parts) if is_sequence else parts[0]


def _pack(value: Unconverted, *, is_sequence: Flag, dtype: int) -> Any:
    run = RUN.get()
    if value is NOTHING:
        tensors, layout = [], _layout_of(None)
    else:
        tensors = list(tensors_in(value)) if is_sequence else [run.tensor(value)]
        layout = _layout_of([t.shape for t in tensors])
    rows = [t.reshape(t.size) for t in tensors] or [ops.zeros(0, run.type_for(TYPES[dtype]))]
    return ops.concat(rows), array_of(layout, (len(layout),), INT64)


define(f"{OURS}Unpack", _unpack)
define(f"{OURS}Pack", _pack, results=2)


def with_containers_as_tensors(
    description: Description,
    graph: Any,
    names: Names,
    port_of: Callable[[Any], ValueInfo],
) -> Description:
    """Give each input and output that a ``GraphProto`` declares as a container its two tensors."""
    ports = {port.name for port in (*description.inputs, *description.outputs)}
    found = (_declared(value, names, port_of) for value in (*graph.input, *graph.output))
    containers = {each.element.name: each for each in found if each and each.element.name in ports}
    if not containers:
        return description
    inner = {name: names.fresh(f"{name}/whole") for name in containers}
    fed = {port.name for port in description.inputs}
    before, after = [], []
    for name, (element, layout, is_sequence, _) in containers.items():
        attributes = {"is_sequence": int(is_sequence)}
        if name in fed:
            before.append(OnnxNode(f"{OURS}Unpack", (name, layout), (inner[name],), attributes))
        else:
            attributes["dtype"] = CODES[element.dtype]
            after.append(OnnxNode(f"{OURS}Pack", (inner[name],), (name, layout), attributes))

    def as_tensors(ports: Sequence[ValueInfo]) -> Iterator[ValueInfo]:
        for port in ports:
            if port.name in containers:
                yield ValueInfo(port.name, containers[port.name].element.dtype, (None,))
                yield ValueInfo(containers[port.name].layout, "int64", (None,))
            else:
                yield port

    nodes = rewritten(description.nodes, lambda node: [node.renamed(lambda n: inner.get(n, n))])
    return replace(
        description,
        inputs=tuple(as_tensors(description.inputs)),
        outputs=tuple(as_tensors(description.outputs)),
        nodes=(*before, *nodes, *after),
        containers=containers,
    )


def _declared(
    value: Any, names: Names, port_of: Callable[[Any], ValueInfo]
) -> ContainerPort | None:
    """Describe a ``ValueInfoProto``, if it is a sequence of tensors, or an optional of either."""
    kind = value.type
    is_optional = kind.HasField("optional_type")
    if is_optional:
        kind = kind.optional_type.elem_type
    is_sequence = kind.HasField("sequence_type")
    if is_sequence:
        kind = kind.sequence_type.elem_type
    if not (is_optional or is_sequence) or kind.tensor_type.elem_type not in TYPES:
        return None
    element = port_of(type(value)(name=value.name, type=kind))
    return ContainerPort(element, names.fresh(f"{value.name}/layout"), is_sequence, is_optional)


def run_with_containers(
    description: Description,
    run: Callable[[tuple[str, ...], Mapping[str, object]], list[Any]],
    names: tuple[str, ...],
    feed: Mapping[str, object],
) -> list[Any]:
    """Call ``run(names, feed)``, which knows only tensors."""
    containers, feed = description.containers, dict(feed)
    for port in description.inputs:
        container = containers.get(port.name)
        if container is not None and (port.name in feed or container.is_optional):
            arrays = _arrays(container, feed.get(port.name))
            rows = [x.reshape(-1) for x in arrays or ()] or [np.zeros(0, declared_type(port.dtype))]
            shapes = None if arrays is None else [x.shape for x in arrays]
            feed[port.name] = np.concatenate(rows)
            feed[container.layout] = np.array(_layout_of(shapes), INT64)
    layouts = [containers[name].layout for name in names if name in containers]
    asked = (*names, *layouts)
    results = dict(zip(asked, run(asked, feed), strict=True))

    def whole(name: str) -> Any:
        if name not in containers:
            return results[name]
        layout = results[containers[name].layout].tolist()
        if not layout[0]:
            return None
        arrays = [part.copy() for part in _parts(results[name], layout)]
        return arrays if containers[name].is_sequence else arrays[0]

    return list(map(whole, names))


def _arrays(container: ContainerPort, given: object) -> list[Any] | None:
    port = container.element
    if given is None and container.is_optional:
        return None
    if not container.is_sequence:
        array = fed_array(port, given)
        check_shape("run", port, array.shape)
        return [array]
    if not isinstance(given, (list, tuple)):
        raise InvalidArgument(
            f"run: {port.name!r} is {describe(given)}, but the model takes a list of arrays"
        )
    return [fed_array(port, x) for x in given]
