"""Writing a model as an ONNX file."""

import os
from collections.abc import Mapping
from typing import Any

from nativenn import nn
from nativenn._arguments import describe, integer, is_sequence
from nativenn._files import Path, expanded, replace
from nativenn._graph.tensor import Spec
from nativenn._graph.trace import tracing
from nativenn.nn._names import listed
from nativenn.onnx._batches import takes_any_batch
from nativenn.onnx._description import Description, widened
from nativenn.onnx._export.axes import Axis, FreeAxes, input_names
from nativenn.onnx._export.branches import described
from nativenn.onnx._export.quantized import with_values
from nativenn.onnx._loading import is_checkpoint, needing_onnx
from nativenn.onnx._module import Imported, OnnxGraph

_TRIAL_LENGTH = 32


def export(
    model: nn.Model,
    path: Path,
    *,
    dynamic_axes: Mapping[str, Any] | None = None,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write what `predict` computes as an ONNX file, whole or not at all.

    The batch axis stays free, and so do those in ``{input name: [axes]}``, where the batch axis is
    0. A single input is named ``input``. An imported model keeps its own names and free axes,
    and a published text model takes any number of tokens.
    ``metadata`` is text by name, which a session's ``get_modelmeta`` gives back.
    """
    if not isinstance(model, nn.Model):
        raise TypeError(f"export: model must be an nn.Model, not {describe(model)}")
    path, write = expanded(path), needing_onnx("_writing").written
    metadata = _checked_metadata(metadata)
    _check_target(model, path)
    if model._inputs.declared:
        if model._root.adapters():  # The file's own nodes are written, and they read no adapters.
            model = nn.merge_lora(model)
        graph = model.layers._graph
        ranks = {port.name: len(port.shape or ()) for port in graph.description.inputs}
        description = _imported(model, graph, _free_axes(dynamic_axes, ranks))
    else:
        shapes = zip(input_names(model), model._inputs.shapes, strict=True)
        ranks = {name: len(shape) + 1 for name, shape in shapes}
        if dynamic_axes is None:
            dynamic_axes = model._inputs.dynamic_axes
        description = described(FreeAxes(model, _free_axes(dynamic_axes, ranks)))
    replace(path, write(*with_values(description, model._store), metadata))


def _checked_metadata(metadata: object) -> dict[str, str]:
    if metadata is None:
        return {}
    if not isinstance(metadata, Mapping):
        raise TypeError(f"export: metadata must be a dict of strings, not {describe(metadata)}")
    for key, value in metadata.items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise TypeError(
                f"export: metadata has {describe(value)} under {describe(key)}, but ONNX holds "
                "only strings under names; json.dumps makes one"
            )
    return dict(metadata)


def _check_target(model: nn.Model, path: str) -> None:
    """Refuse to replace a file of weights, for which an ONNX file cannot stand in."""
    if not os.path.isfile(path):
        return
    if is_checkpoint(path):
        raise ValueError(
            f"export: {path!r} is a checkpoint or a safetensors file, which would be lost; choose "
            "another name, or delete it first"
        )
    graphs = [info.layer for info in model._root.walk() if isinstance(info.layer, OnnxGraph)]
    for name in (name for graph in graphs for name in graph._graph.description.files):
        if os.path.exists(name) and os.path.samefile(name, path):
            raise ValueError(
                f"export: {path!r} holds weights of the ONNX file that this model was read from, "
                "which would be lost; choose another name"
            )


def _free_axes(given: Any, ranks: dict[str, int]) -> dict[Axis, str]:
    """Return the axes that are asked for, each with its name if it was given one."""
    if not (given is None or isinstance(given, Mapping)):
        raise TypeError(f"export: dynamic_axes must be a dict, not {describe(given)}")
    free = {}
    for name, axes in (given or {}).items():
        if name not in ranks:
            raise ValueError(
                f"export: dynamic_axes has {name!r}, but the inputs are {listed(ranks)}"
            )
        if not (is_sequence(axes) or isinstance(axes, Mapping)):
            raise TypeError(f"export: dynamic_axes must list the axes of {name!r}, as in [1, 2]")
        for axis in axes:
            index = integer("export", f"an axis of {name!r}", axis, -ranks[name], ranks[name] - 1)
            free[name, index % ranks[name]] = str(axes[axis]) if isinstance(axes, Mapping) else ""
    return free


def _imported(model: nn.Model, graph: Imported, free: dict[Axis, str]) -> Description:
    """Return the graph as it came. A fixed batch can be set free if its samples stay apart."""
    description = graph.description
    if graph.batch and any(axis == 0 for _, axis in free):
        given = {}
        for port in description.given():
            shape = tuple(n if type(n) is int else _TRIAL_LENGTH for n in port.shape)
            given[port.name] = Spec(shape, widened(port.dtype))
        with tracing(model.dtype, model.backend):
            if takes_any_batch(graph, graph.freed, given, graph.batch + 1):
                description = graph.freed.description
    for port in description.inputs:
        for axis, length in enumerate(port.shape or ()):
            if (port.name, axis) in free and type(length) is int:
                raise ValueError(
                    f"export: axis {axis} of {port.name!r} cannot stay free, since the imported "
                    f"graph fixes it at {length}"
                )
    return description
