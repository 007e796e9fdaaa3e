"""From a description of a graph to the bytes of an ONNX file."""

from collections.abc import Mapping, Sequence
from typing import Any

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
    Node,
    Port,
    widened,
)
from nativenn.onnx._loading import MAX_FILE
from nativenn.onnx._weights import ROLES

_MARKS = {role: mark for mark, role in ROLES.items()}


def written(description: Description, values: Mapping[str, NDArray[Any]]) -> bytes:
    """Return the file of a graph, given the values of its weights and statistics."""
    about, writer = description.about, _Writer(description)
    opsets = [helper.make_opsetid("", description.opset)]
    model = onnx.ModelProto(
        ir_version=helper.find_min_ir_version_for(opsets),
        opset_import=opsets,
        producer_name=about.get("producer_name") or "nativenn",
        domain=about.get("domain"),
        doc_string=about.get("description"),
        model_version=about.get("version"),
    )
    helper.set_model_props(model, about.get("custom_metadata_map", {}))
    graph = model.graph
    graph.name, graph.doc_string = (
        about.get("graph_name") or "model",
        about.get("graph_description", ""),
    )
    graph.node.extend(writer.nodes(description.nodes))
    graph.input.extend(map(_value_info, description.inputs))
    graph.output.extend(map(_value_info, description.outputs))
    used = description.used()
    tensors = {name: (array, "constant") for name, array in description.constants.items()}
    for role, ports in ("weight", description.weights), ("statistic", description.statistics):
        tensors |= {p.name: (values[p.name].astype(p.dtype, copy=False), role) for p in ports}
    tensors = {name: entry for name, entry in tensors.items() if name in used}
    if (size := model.ByteSize() + sum(a.nbytes + 256 for a, _ in tensors.values())) > MAX_FILE:
        raise ValueError(f"export: the model takes {size:,} bytes, and a file holds {MAX_FILE:,}")
    for name, (array, role) in tensors.items():
        graph.initializer.append(numpy_helper.from_array(array, name))
        graph.initializer[-1].doc_string = _MARKS[role]
    return bytes(model.SerializeToString())


def _value_info(port: Port) -> onnx.ValueInfoProto:
    if port.dtype is None or port.shape is None:
        raise ValueError(
            f"export: the number of axes of {port.name!r} is not known; put load_module's graph in "
            "an nn.Model with an input_shape, and export that"
        )
    return helper.make_tensor_value_info(port.name, CODES[widened(port.dtype).name], port.shape)


class _Writer:
    def __init__(self, description: Description) -> None:
        self._opset, self._names = description.opset, description.names()
        self._labels = {""}

    def nodes(self, nodes: Sequence[Node]) -> list[onnx.NodeProto]:
        found = []
        for node in nodes:
            if node.op == "Cast" and TYPES[node.attributes["to"]] in HALVES:
                # Everything is float32 here, so such a cast only rounds.
                half = self._names.fresh(f"{node.outputs[0]}/half")
                found.append(self._node(node._replace(outputs=(half,))))
                node = Node("Cast", (half,), node.outputs, {"to": CODES["float32"]})
            found.append(self._node(node))
        return found

    def _node(self, node: Node) -> onnx.NodeProto:
        # ONNX Runtime refuses two nodes of one name.
        name = None if node.name in self._labels else node.name
        self._labels.add(node.name)
        proto = helper.make_node(node.op, node.inputs, node.outputs, name)
        declared: Any = onnx.defs.get_schema(node.op, self._opset).attributes
        for key, value in node.attributes.items():
            kind = int(declared[key].type)
            if kind == onnx.AttributeProto.TENSOR:
                value = numpy_helper.from_array(np.array(value[1:], value[0]))
            elif kind == onnx.AttributeProto.GRAPH:
                value = self._branch(key, value)
            elif kind == onnx.AttributeProto.FLOAT:
                value = float(value)
            proto.attribute.append(helper.make_attribute(key, value, attr_type=kind))
        return proto

    def _branch(self, name: str, branch: Branch) -> onnx.GraphProto:
        """Each output must be made within the branch, and be no other output."""
        nodes, outputs = list(branch.nodes), []
        own = {output for node in nodes for output in node.outputs}
        for output in branch.outputs:
            if output not in own:
                nodes.append(
                    Node("Identity", (output,), (output := self._names.fresh(output),), {})
                )
            own.discard(output)
            outputs.append(helper.make_empty_tensor_value_info(output))
        return helper.make_graph(self.nodes(nodes), name, [], outputs)
