"""From a description of a graph to the bytes of an ONNX file."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from nativenn.onnx._description import (
    CODES,
    HALVES,
    TYPES,
    Branch,
    Description,
    Names,
    OnnxNode,
    ValueInfo,
    rewritten,
    walk,
    widened,
)
from nativenn.onnx._loading import MAX_FILE
from nativenn.onnx._operators.learning import zipped_labels
from nativenn.onnx._weights import ROLES

_MARKS = {role: mark for mark, role in ROLES.items()}
_OVERHEAD = 256  # bytes allowed for the name, shape and mark of a tensor
_ZIPPED_TYPE = helper.make_sequence_type_proto(
    helper.make_map_type_proto(
        CODES["int64"], helper.make_tensor_type_proto(CODES["float32"], None)
    )
)


def written(
    description: Description,
    values: Mapping[str, NDArray[Any]],
    roles: Mapping[str, str],
    metadata: Mapping[str, str],
) -> bytes:
    """Return the file of a graph, given the values of its weights and statistics.

    ``roles`` has those of its packed weights. ``metadata`` is added to the graph's own.
    """
    model = _without_graph(description, metadata)
    graph, writer = model.graph, _MessageWriter(description)
    stored = _stored_tensors(description, values)
    types = {name: tensor.dtype for name, tensor in stored.items()}
    overridable = [port for port in description.overridable if types.get(port.name) == port.dtype]
    types |= {port.name: port.dtype for port in description.inputs}
    graph.node.extend(writer.nodes(_in_float32(description, types, writer.names)))
    graph.input.extend(_value_info(port) for port in (*description.inputs, *overridable))
    graph.output.extend(_value_info(port) for port in description.outputs)
    zipped = zipped_labels(description.nodes)
    for output in graph.output:
        if output.name in zipped:
            output.type.CopyFrom(_ZIPPED_TYPE)
    size = model.ByteSize() + sum(tensor.array.nbytes + _OVERHEAD for tensor in stored.values())
    if size > MAX_FILE:
        raise ValueError(f"export: the model takes {size:,} bytes, and a file holds {MAX_FILE:,}")
    for name, tensor in stored.items():
        graph.initializer.append(numpy_helper.from_array(tensor.array, name))
        if tensor.dtype in HALVES:
            graph.initializer[-1].data_type = CODES[tensor.dtype]
        graph.initializer[-1].doc_string = _MARKS[roles.get(name, tensor.role)]
    return bytes(model.SerializeToString())


def _without_graph(description: Description, metadata: Mapping[str, str]) -> onnx.ModelProto:
    """Return a model that has only its names, versions and metadata."""
    about = description.about
    opsets = [helper.make_opsetid("", description.opset)]
    ir_version = helper.find_min_ir_version_for(opsets)
    domains = {node.op.rpartition(".")[0] for node in walk(description.nodes)}
    opsets += [helper.make_opsetid(domain, 1) for domain in sorted(domains - {""})]
    model = onnx.ModelProto(
        ir_version=ir_version,
        opset_import=opsets,
        producer_name=about.get("producer_name") or "nativenn",
        domain=about.get("domain"),
        doc_string=about.get("description"),
        model_version=about.get("version"),
    )
    helper.set_model_props(model, {**about.get("custom_metadata_map", {}), **metadata})
    model.graph.name = about.get("graph_name") or "model"
    model.graph.doc_string = about.get("graph_description", "")
    return model


class _Stored(NamedTuple):
    """A tensor as the file holds it. For bfloat16, which NumPy lacks, the array has the bits."""

    array: NDArray[Any]
    dtype: str
    role: str


def _stored_tensors(
    description: Description, values: Mapping[str, NDArray[Any]]
) -> dict[str, _Stored]:
    arrays = {name: (array, "constant") for name, array in description.typed_constants().items()}
    for role, ports in ("weight", description.weights), ("statistic", description.statistics):
        for port in ports:
            arrays[port.name] = values[port.name].astype(port.dtype, copy=False), role
    used, stored = description.used(), {}
    for name, (array, role) in arrays.items():
        if name in used:
            stored[name] = _Stored(*_narrowed(array, description.halves.get(name)), role)
    return stored


def _narrowed(array: NDArray[Any], half: str | None) -> tuple[NDArray[Any], str]:
    """Return an array in the half precision that it came in, unless training has added digits."""
    if half == "float16":
        with np.errstate(over="ignore"):
            narrow = array.astype(np.float16)
        if np.array_equal(narrow, array, equal_nan=True):
            return narrow, half
    elif half == "bfloat16":
        bits = array.view(np.uint32)
        if not (bits & np.uint32(0xFFFF)).any():
            return np.asarray(bits >> np.uint32(16), np.uint16), half
    return array, array.dtype.name


def _in_float32(description: Description, types: Mapping[str, str], names: Names) -> list[OnnxNode]:
    """Return the nodes as they are computed here: in float32, wherever the file has half precision.

    ``types`` has those of the inputs and of the stored tensors. They and the outputs keep their
    types, with a cast at each.
    """
    sources = [name for name, dtype in types.items() if dtype in HALVES]
    results = {port.name: port.dtype for port in description.outputs if port.dtype in HALVES}
    wide = {name: names.fresh(f"{name}/float32") for name in dict.fromkeys([*sources, *results])}

    def cast(source: str, result: str, dtype: str) -> OnnxNode:
        return OnnxNode("Cast", (source,), (result,), {"to": CODES[dtype]})

    def in_float32(node: OnnxNode) -> list[OnnxNode]:
        node = node.renamed(lambda name: wide.get(name, name))
        if node.op != "Cast" or TYPES[node.attributes["to"]] not in HALVES:
            return [node]
        half = names.fresh(f"{node.outputs[0]}/half")
        return [node._replace(outputs=(half,)), cast(half, node.outputs[0], "float32")]

    return [
        *(cast(name, wide[name], "float32") for name in sources),
        *rewritten(description.nodes, in_float32),
        *(cast(wide[name], name, dtype) for name, dtype in results.items() if name not in types),
    ]


def _value_info(port: ValueInfo) -> onnx.ValueInfoProto:
    if port.dtype is None or port.shape is None:
        raise ValueError(
            f"export: the number of axes of {port.name!r} is not known; put load_module's graph in "
            "an nn.Model with an input_shape, and export that"
        )
    return helper.make_tensor_value_info(port.name, CODES[port.dtype], port.shape)


class _MessageWriter:
    def __init__(self, description: Description) -> None:
        self._opset, self.names = description.opset, description.names()
        self._labels = {""}

    def nodes(self, nodes: Sequence[OnnxNode]) -> list[onnx.NodeProto]:
        return [self._node(node) for node in nodes]

    def _node(self, node: OnnxNode) -> onnx.NodeProto:
        # ONNX Runtime refuses two nodes of one name.
        name = None if node.name in self._labels else node.name
        self._labels.add(node.name)
        domain, _, op = node.op.rpartition(".")
        if domain:  # `onnx` has no schema for it, but its attributes are plain numbers and text.
            return helper.make_node(
                op, node.inputs, node.outputs, name, None, domain, **node.attributes
            )
        proto = helper.make_node(op, node.inputs, node.outputs, name)
        declared: Any = onnx.defs.get_schema(node.op, self._opset).attributes
        for key, value in node.attributes.items():
            kind = int(declared[key].type)
            if kind == onnx.AttributeProto.TENSOR:
                value = numpy_helper.from_array(np.array(value[1:], widened(value[0])))
            elif kind == onnx.AttributeProto.GRAPH:
                value = self._branch(key, value)
            elif kind == onnx.AttributeProto.FLOAT:
                value = float(value)
            proto.attribute.append(helper.make_attribute(key, value, attr_type=kind))
        return proto

    def _branch(self, key: str, branch: Branch) -> onnx.GraphProto:
        """Each output must be made within the branch, and be no other output."""
        nodes, outputs = list(branch.nodes), []
        own = {output for node in nodes for output in node.outputs}
        for output in branch.outputs:
            if output not in own:
                name = self.names.fresh(output)
                nodes.append(OnnxNode("Identity", (output,), (name,), {}))
            else:
                name = output
                own.discard(output)
            outputs.append(helper.make_empty_tensor_value_info(name))
        inputs = [_inner_value_info(port) for port in branch.inputs]
        return helper.make_graph(self.nodes(nodes), key, inputs, outputs)


def _inner_value_info(port: ValueInfo) -> onnx.ValueInfoProto:
    """A runtime infers what is left out. Half precision is float32 within a graph."""
    if port.dtype is None:
        return helper.make_empty_tensor_value_info(port.name)
    dtype = "float32" if port.dtype in HALVES else port.dtype
    return helper.make_tensor_value_info(port.name, CODES[dtype], port.shape)
