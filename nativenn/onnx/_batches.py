"""Running a graph that was exported for one batch size on others."""

from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from nativenn import ops
from nativenn._arguments import INT64, Shape
from nativenn._graph.gradients import downstream
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import current, recorded, tracing
from nativenn._lengths import Length, fixed, present
from nativenn.nn._layers.scope import Scope
from nativenn.nn._model.row_axes import by_row
from nativenn.nn._model.rows import PROVING, Traced, keeps_rows_apart, reads_no_other_row
from nativenn.onnx._description import Description, OnnxNode, ValueInfo, rewritten, walk
from nativenn.onnx._interpreter import Program
from nativenn.onnx._operators.table import map_on_host
from nativenn.ops._base import tensor

_RECURRENT = ("LSTM", "GRU", "RNN")


def is_batched(description: Description) -> bool:
    """Say whether the inputs are declared as if their first axes counted samples.

    This decides what a model calls one sample. Whether those may run apart is proven on its trace.
    """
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
    """Let each reshape to the fixed batch keep its first length instead.

    `takes_any_batch` says whether that is enough to run other batches.
    """
    batch, names = fixed_batch(description), description.names()
    constants = dict(description.constants)

    def freed(node: OnnxNode) -> list[OnnxNode]:
        shape = constants.get(node.inputs[1]) if node.op == "Reshape" else None
        if shape is None or shape.ndim != 1 or list(shape[:1]) != [batch] or not shape.all():
            return [node]
        if node.inputs[0] not in from_inputs:
            return [node]
        name = names.fresh(node.inputs[1])
        constants[name] = np.array([0, *shape[1:]], shape.dtype)
        return [node._replace(inputs=(node.inputs[0], name), attributes={})]

    from_inputs = {port.name for port in description.inputs}
    for node in walk(description.nodes):
        if not from_inputs.isdisjoint(node.operands()):
            from_inputs.update(node.outputs)
    inputs = tuple(map(_with_free_first_axis, description.inputs))
    outputs = tuple(map(_with_free_first_axis, description.outputs))
    nodes = rewritten(description.nodes, freed)
    return replace(description, inputs=inputs, outputs=outputs, nodes=nodes, constants=constants)


def _with_free_first_axis(port: ValueInfo) -> ValueInfo:
    return port._replace(shape=("batch", *port.shape[1:])) if port.shape else port


def takes_any_batch(program: Program, freed: Program, given: dict[str, Any], count: int) -> bool:
    """Say whether ``freed`` treats ``count`` samples like those ``given`` as ``program`` would.

    It does if it keeps them apart, and its values differ from those of ``program`` only in the
    length of their first axes. A free ``count`` stays free only if that holds for its formula too.
    """
    # A single sample has no axis to follow, so two stand in for it.
    rows, other = max(present(count), 2), max(fixed_batch(program.description), 2)
    if other == rows:
        other += 1
    holds = _treats_alike(program, freed, given, present(count), (rows, other))
    if isinstance(count, Length):
        stays_free = holds and count > 1
        if not (stays_free and _treats_alike(program, freed, given, count, (count, count + 1))):
            fixed(count)
    return holds


def _treats_alike(
    program: Program, freed: Program, given: dict[str, Any], count: int, compared: tuple[int, int]
) -> bool:
    """Check the shapes for ``count`` samples, and the rows on traces for those ``compared``."""
    batch = fixed_batch(program.description)
    try:
        _, few = _trial(program, given, batch)
        first, many = _trial(freed, given, count)
        if compared[0] != count:
            first, _ = _trial(freed, given, compared[0])
        second, _ = _trial(freed, given, compared[1])
    except ValueError:
        return False
    alike = all(s[:1] == (batch,) and many.get(n) == (count, *s[1:]) for n, s in few.items())
    return alike and keeps_rows_apart(first, second)


def _trial(
    program: Program, given: dict[str, Any], samples: int
) -> tuple[Traced, dict[str, Shape]]:
    """Trace so many samples like those ``given``. Also return the shapes that follow from them."""
    description, outer = program.description, current()
    names = [port.name for port in description.inputs]
    specs = given | {n: Spec((samples, *given[n].shape[1:]), given[n].dtype) for n in names}
    with tracing(outer.dtype, outer.backend) as trace:
        trace.scope = outer.scope
        stand_ins = {name: trace.input(("x", name), spec) for name, spec in specs.items()}
        values = program.trace(stand_ins)
    inputs = [stand_ins[name] for name in names]
    data = downstream(trace.graph, inputs, through_integers=True)
    shapes = {name: t.shape for name, t in values.items() if type(t) is Tensor and t in data}
    return Traced(trace.graph, inputs, [values[port.name] for port in description.outputs]), shapes


@recorded
def onnx_graph(program: Program, given: dict[str, Any]) -> list[Tensor]:
    """Return the outputs of a graph. An export takes its nodes over as they are."""
    values = program.trace(given)
    scope = current().scope
    assert isinstance(scope, Scope)
    for name, value in values.items():
        if type(value) is Tensor:
            scope.tracer.outputs[scope.info.qualify(name)] = value
    return [values[port.name] for port in program.description.outputs]


def in_batches(program: Program, given: dict[str, Any]) -> list[Tensor]:
    """Run the graph once for each of its batches. The last sample fills up the last batch."""
    description = program.description
    batch, inputs = fixed_batch(description), [port.name for port in description.inputs]
    count = len(given[inputs[0]])

    def run(rows: Any) -> list[Tensor]:
        values = program.trace(given | {name: ops.take(given[name], rows, 0) for name in inputs})
        outputs = [values[port.name] for port in description.outputs]
        for port, t in zip(description.outputs, outputs, strict=True):
            if t.shape[:1] != (batch,):
                raise ValueError(
                    f"the ONNX graph takes {batch} samples at a time, and those of its output "
                    f"{port.name!r}, of shape {t.shape}, cannot be joined"
                )
        return outputs

    is_right = count % batch == 0 or _may_be_filled_up(program, given, batch)
    if PROVING.get():
        # A proof traces all of a data set at once, for which one batch must stand.
        specs = [Spec((count, *t.shape[1:]), t.dtype) for t in run(np.zeros(batch, INT64))]
        tensors = [tensor("by_row", given[name]) for name in inputs]
        return list(by_row(*tensors, specs=specs, condition=is_right or count))
    results = []
    for start in range(0, count, batch):
        rows = np.minimum(np.arange(start, start + batch), count - 1)
        if not is_right:
            # A model is built by tracing two samples, so this is refused only once it is planned.
            rows = map_on_host(_refuse_count, current().constant(rows), options=(batch, count))
        results.append(run(rows))
    return [ops.concat(parts)[:count] for parts in zip(*results, strict=True)]


def _may_be_filled_up(program: Program, given: dict[str, Any], batch: int) -> bool:
    try:
        return reads_no_other_row(_trial(program, given, batch)[0])
    except ValueError:
        return False


def _refuse_count(rows: Any, batch: int, count: int) -> NoReturn:
    raise ValueError(
        f"the ONNX graph takes {batch} rows at a time and may mix them, so it cannot run on "
        f"{count}; give it a multiple of {batch}"
    )
