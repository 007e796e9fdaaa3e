"""From an ONNX file to a description of its graph."""

import difflib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn.nn._names import listed
from nativenn.onnx._containers import with_containers_as_tensors
from nativenn.onnx._description import HALVES, NARROW_INTEGERS, OPSET, TYPES, Description, ValueInfo
from nativenn.onnx._errors import InvalidProtobuf
from nativenn.onnx._external import files_named_in
from nativenn.onnx._levels import with_explicit_levels
from nativenn.onnx._nodes import NodeReader, standard_opset
from nativenn.onnx._operators.learning import zipped_labels
from nativenn.onnx._ordering import ordered
from nativenn.onnx._packed import packed_halves, with_packed_weights
from nativenn.onnx._parsing import parsed
from nativenn.onnx._support import check_support
from nativenn.onnx._tensors import array_of, port_of
from nativenn.onnx._unfusing import unfused
from nativenn.onnx._upgrade import upgraded
from nativenn.onnx._weights import with_weights
from nativenn.traits._formats import _aligned

# Before this version of the format, every initializer had to be listed as an input too.
_OVERRIDABLE_SINCE = 4
# ONNX's inference makes up names that start like this, for the lengths that it cannot tell.
_UNKNOWN_LENGTH = "unk__"


def read(
    data: memoryview, path: str | None, outputs: Sequence[str] | None
) -> tuple[Description, dict[str, Any]]:
    """Return the graph in ``data``, cut at ``outputs``, with its weights and statistics.

    Each of those is an array, or a `StoredWeight`.
    """
    model, raw = parsed(data)
    # A file that is cut between two of its fields still parses.
    if not (model.graph.output and model.opset_import):
        raise InvalidProtobuf(
            "it has no graph with outputs and an opset, so it is truncated or not ONNX"
        )
    reader = NodeReader(model, path, len(data))
    description = _graph(model, reader, outputs)
    description = with_containers_as_tensors(description, model.graph, reader.names, port_of)
    used = description.used()
    for name in reader.stored.keys() & used:
        kind = TYPES.get(getattr(reader.stored[name], "data_type", 0))
        if kind in NARROW_INTEGERS:
            description.narrow_integers[name] = kind
    description = with_explicit_levels(description)
    check_support(description)
    halves = {}
    for name, tensor in reader.stored.items():
        if name not in used:
            continue
        if isinstance(tensor, np.ndarray):
            description.constants[name] = tensor
            continue
        array, weight = array_of(name, tensor, path, raw.get(name)), None
        if TYPES[tensor.data_type] in HALVES:
            description.halves[name] = half = TYPES[tensor.data_type]
            weight = packed_halves(array, half, reader.origins.marked.get(name))
        if weight is None:
            description.constants[name] = array
        else:
            halves[name] = weight
    if path and any(getattr(t, "external_data", ()) for t in reader.stored.values()):
        description = replace(description, files=tuple(files_named_in(model, path)))
    description = _with_outputs_inferred(description, model, is_cut=outputs is not None)
    description, values = with_weights(description, reader.origins)
    description, packed = with_packed_weights(description, reader.origins, halves)
    # A constant that is a part of the file's contents would keep all of them in memory.
    for name in description.constants.keys() & raw.keys():
        description.constants[name] = _aligned_copy(description.constants[name])
    return description, {**values, **packed}


def _aligned_copy(array: NDArray[Any]) -> NDArray[Any]:
    """A plan needs no copy of its own of a constant that starts on a cache line."""
    copy = _aligned((array.nbytes,)).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _graph(model: Any, reader: NodeReader, outputs: Sequence[str] | None) -> Description:
    """Return the nodes that the outputs need, in today's form, and without the file's tensors."""
    graph, opset = model.graph, standard_opset(model.opset_import, OPSET)
    whole = reader.read(graph, opset)
    whole = whole._replace(nodes=unfused(whole.nodes, reader))
    declared = {value.name: port_of(value) for value in (*graph.input, *graph.output)}
    for name, labels in zipped_labels(whole.nodes).items():
        declared[name] = ValueInfo(name, "float32", (None, len(labels)))
    initialized = {tensor.name for tensor in graph.initializer}
    inputs = tuple(port_of(value) for value in graph.input if value.name not in initialized)
    overridable = tuple(port_of(value) for value in graph.input if value.name in initialized)
    sources = [*(port.name for port in inputs), *reader.stored]
    if outputs is not None:
        _check_cut(outputs, [*sources, *(name for node in whole.nodes for name in node.outputs)])
    nodes, names, _ = ordered(whole.nodes, outputs or whole.outputs, sources)
    constants: dict[str, NDArray[Any]] = {}
    return Description(
        inputs,
        tuple(declared.get(name, ValueInfo(name)) for name in names),
        upgraded(nodes, reader.opsets, reader.names, constants),
        constants,
        opset=max(OPSET, opset, *reader.opsets.values()),
        about=_about(model),
        overridable=overridable if model.ir_version >= _OVERRIDABLE_SINCE else (),
    )


def _check_cut(outputs: Sequence[str], known: list[str]) -> None:
    unknown = [name for name in outputs if not name or name not in known]
    if unknown:
        message = f"it has no value named {listed(unknown)} to cut at"
        similar = difflib.get_close_matches(unknown[0], known)
        if similar:
            message += f"; it does have {listed(similar)}"
        raise ValueError(message)


def _about(model: Any) -> dict[str, Any]:
    about = {
        "producer_name": model.producer_name,
        "graph_name": model.graph.name,
        "graph_description": model.graph.doc_string,
        "domain": model.domain,
        "description": model.doc_string,
        "custom_metadata_map": {entry.key: entry.value for entry in model.metadata_props},
    }
    if model.HasField("model_version"):
        about["version"] = model.model_version
    return about


def _with_outputs_inferred(description: Description, model: Any, is_cut: bool) -> Description:
    """Fill in what the file does not declare about its outputs, as ONNX Runtime does.

    At a cut, a trace tells the shapes better. Only half precision does not show in a trace.
    """
    if is_cut:
        is_needed = description.halves or any(p.dtype in HALVES for p in description.inputs)
    else:
        is_needed = any(p.dtype is None or p.shape is None for p in description.outputs)
    if not is_needed:
        return description
    inferred = _inferred_ports(model)

    def completed(port: ValueInfo) -> ValueInfo:
        found = inferred.get(port.name, port)
        shape = found.shape if port.shape is None and not is_cut else port.shape
        # NumPy has no bfloat16, so such a result stays float32.
        dtype = None if found.dtype == "bfloat16" else found.dtype
        return ValueInfo(port.name, port.dtype or dtype, shape)

    description = replace(description, outputs=tuple(map(completed, description.outputs)))
    check_support(description)
    return description


def _inferred_ports(model: Any) -> dict[str, ValueInfo]:
    from onnx import checker, shape_inference  # slow to import, and seldom needed

    try:
        graph = shape_inference.infer_shapes(model.SerializeToString()).graph
    except (shape_inference.InferenceError, checker.ValidationError):
        return {}  # If the graph is at fault, a run says where.
    ports = {}
    for port in map(port_of, (*graph.value_info, *graph.output)):
        if port.shape is not None:
            lengths = (None if str(n).startswith(_UNKNOWN_LENGTH) else n for n in port.shape)
            port = port._replace(shape=tuple(lengths))
        ports[port.name] = port
    return ports
