"""Running a graph that was exported for one batch size on others."""

from dataclasses import replace
from typing import Any

import numpy as np

from nativenn import ops
from nativenn._graph.gradients import downstream
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import current, recorded, tracing
from nativenn.onnx._description import Description, Node, rewritten, walk
from nativenn.onnx._interpreter import Program
from nativenn.onnx._operators import OPERATORS

_RECURRENT = ("LSTM", "GRU", "RNN")


def is_batched(description: Description) -> bool:
    """Say whether the first axis of each input counts samples, as far as the graph tells."""
    shapes = [port.shape for port in description.inputs if port.shape is not None]
    time_first = {
        n.inputs[0]
        for n in description.nodes
        if n.op in _RECURRENT and not n.attributes.get("layout")
    }
    return bool(
        description.inputs
        and all(shapes)
        and len({shape[0] if type(shape[0]) is int else None for shape in shapes}) <= 1
        and not any("batch" in str(length) for shape in shapes for length in shape[1:])
        and time_first.isdisjoint(port.name for port in description.inputs)
    )


def fixed_batch(description: Description) -> int:
    """Return the number of samples that a graph takes, or 0 if that is free or has no meaning."""
    shape = description.inputs[0].shape if is_batched(description) else None
    return shape[0] if shape and type(shape[0]) is int else 0


def with_free_batch(description: Description) -> Description:
    """Let each reshape to the fixed batch keep its first length. That may not be enough."""
    batch, names = fixed_batch(description), description.names()
    constants = dict(description.constants)

    def freed(node: Node) -> list[Node]:
        shape = constants.get(node.inputs[1]) if node.op == "Reshape" else None
        if shape is None or shape.ndim != 1 or list(shape[:1]) != [batch] or not shape.all():
            return [node]
        if node.inputs[0] not in from_inputs:
            return [node]
        constants[name := names.fresh(node.inputs[1])] = np.array([0, *shape[1:]], shape.dtype)
        return [node._replace(inputs=(node.inputs[0], name), attributes={})]

    from_inputs = {port.name for port in description.inputs}
    for node in walk(description.nodes):
        if not from_inputs.isdisjoint(node.operands()):
            from_inputs.update(node.outputs)
    inputs, outputs = (
        tuple(p._replace(shape=("batch", *p.shape[1:])) if p.shape else p for p in ports)
        for ports in (description.inputs, description.outputs)
    )
    nodes = rewritten(description.nodes, freed)
    return replace(description, inputs=inputs, outputs=outputs, nodes=nodes, constants=constants)


def takes_any_batch(program: Program, freed: Program, given: dict[str, Any], count: int) -> bool:
    """Say whether ``freed`` treats ``count`` samples like those ``given`` as ``program`` would.

    It does if each value that follows from them has them on its first axis, and no node mixes them.
    """
    description, outer = program.description, current()
    batch, inputs = fixed_batch(description), [port.name for port in description.inputs]

    def shapes(traced: Program, samples: int) -> dict[str, Any]:
        with tracing(outer.dtype, outer.backend) as trace:
            trace.scope = outer.scope
            fed = {n: Tensor((samples, *given[n].shape[1:]), given[n].dtype) for n in inputs}
            stand_ins = {n: trace.input(("x", n), t) for n, t in (given | fed).items()}
            values = traced.trace(stand_ins)
        data = downstream(trace.graph, map(stand_ins.__getitem__, inputs), through_integers=True)
        return {n: t.shape for n, t in values.items() if type(t) is Tensor and t in data}

    try:
        few, many = shapes(program, batch), shapes(freed, count)
    except ValueError:
        return False
    on_data = (node for node in walk(description.nodes) if node.inputs[0] in few)
    if any(_may_mix(node, len(few[node.inputs[0]]), description.constants) for node in on_data):
        return False
    return all(s[:1] == (batch,) and many.get(n) == (count, *s[1:]) for n, s in few.items())


def _may_mix(node: Node, rank: int, constants: dict[str, Any]) -> bool:
    """Say whether a node can read other samples, and still keep their number."""
    settings = (OPERATORS[node.op].function.__kwdefaults__ or {}) | node.attributes
    if node.op == "Pad":
        pads = constants.get(node.inputs[1])
        return pads is None or len(node.inputs) > 3 or bool(pads[0])
    if node.op in ("Slice", "CumSum"):
        axes = node.inputs[3:4] if node.op == "Slice" else node.inputs[1:]
        return not (axes and np.all(constants.get(axes[0], 0) > 0))
    always = node.op in ("GatherND", "ScatterND", "Trilu", "Einsum", *_RECURRENT)
    return bool(always or settings.get("training_mode") or settings.get("axis") in (0, -rank))


@recorded
def onnx_graph(program: Program, given: dict[str, Any]) -> list[Tensor]:
    """Return the outputs of a graph. An export takes its nodes over as they are."""
    values = program.trace(given)
    current().scope.tracer.outputs.update(
        (current().scope.site.qualify(name), t) for name, t in values.items() if type(t) is Tensor
    )
    return [values[port.name] for port in program.description.outputs]


def in_batches(program: Program, given: dict[str, Any]) -> list[Tensor]:
    """Run the graph once for each of its batches. The last sample fills up the last."""
    description = program.description
    batch, inputs = fixed_batch(description), [port.name for port in description.inputs]
    count, results = len(given[inputs[0]]), []
    for start in range(0, count, batch):
        rows = np.minimum(np.arange(start, start + batch), count - 1)
        values = program.trace(given | {name: ops.take(given[name], rows, 0) for name in inputs})
        results.append([values[port.name] for port in description.outputs])
    for port, t in zip(description.outputs, results[0], strict=True):
        if t.shape[:1] != (batch,):
            raise ValueError(
                f"the ONNX graph takes {batch} samples at a time, and those of its output "
                f"{port.name!r}, of shape {t.shape}, cannot be joined"
            )
    return [ops.concat(parts)[:count] for parts in zip(*results, strict=True)]
