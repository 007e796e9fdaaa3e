"""From an ONNX file to a description of its graph."""

import difflib
from collections import ChainMap
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn.nn._names import listed
from nativenn.onnx._description import (
    OPSET,
    Branch,
    Description,
    Names,
    Node,
    Port,
    UnsupportedModel,
    check_nesting,
    trimmed,
)
from nativenn.onnx._ordering import ordered
from nativenn.onnx._parsing import parsed
from nativenn.onnx._support import NEWEST_OPSET, OLDEST_OPSET, check_support
from nativenn.onnx._tensors import array_of, type_name
from nativenn.onnx._upgrade import upgraded
from nativenn.onnx._weights import ROLES, Origins, with_weights

_DOMAINS = ("", "ai.onnx")
_FIELDS = {1: "f", 2: "i", 3: "s", 6: "floats", 7: "ints", 8: "strings"}  # by an attribute's type
_LITERALS = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}


def read(
    data: memoryview, path: str | None, outputs: Sequence[str] | None
) -> tuple[Description, dict[str, NDArray[Any]]]:
    """Return the graph in ``data``, cut at ``outputs``, with its weights and statistics."""
    model, raw = parsed(data)
    reader, graph = _Reader(_opset(model), path), model.graph
    stored = {tensor.name for tensor in graph.initializer}
    inputs = tuple(_port(value) for value in graph.input if value.name not in stored)
    whole = reader.graph(graph, ChainMap(), 0)
    declared = {value.name: _port(value) for value in (*graph.input, *graph.output)}
    sources = [*(port.name for port in inputs), *reader.stored]
    if outputs is not None:
        _check_cut(outputs, [*sources, *(name for node in whole.nodes for name in node.outputs)])
    nodes, names = ordered(whole.nodes, outputs or whole.outputs, sources)
    ports = tuple(declared.get(name, Port(name)) for name in names)
    constants: dict[str, NDArray[Any]] = {}
    nodes = upgraded(nodes, reader.opset, reader.names, constants)
    about, opset = _about(model), max(reader.opset, OPSET)
    description = Description(inputs, ports, nodes, constants, opset=opset, about=about)
    check_support(description)
    used = description.used()
    for name, tensor in reader.stored.items():
        if name in used:
            is_read = type(tensor) is np.ndarray
            constants[name] = tensor if is_read else array_of(name, tensor, path, raw.get(name))
    description, values = with_weights(description, reader.origins)
    # A constant stays, and the file may change.
    description.constants.update(
        {n: a.copy() for n, a in description.constants.items() if n in raw}
    )
    return description, values


def _opset(model: Any) -> int:
    # A file that is cut between two of its fields still parses.
    if not (model.graph.output and model.opset_import):
        raise ValueError(
            "it has no graph with outputs and an opset, so it is truncated or not ONNX"
        )
    opset = max((o.version for o in model.opset_import if o.domain in _DOMAINS), default=OPSET)
    return int(opset)


def _check_cut(outputs: Sequence[str], known: list[str]) -> None:
    if unknown := [name for name in outputs if not name or name not in known]:
        near = difflib.get_close_matches(unknown[0], known)
        hint = f"; it does have {listed(near)}" * bool(near)
        raise ValueError(f"it has no value named {listed(unknown)} to cut at{hint}")


def _port(value: Any) -> Port:
    kind, tensor = value.type.WhichOneof("value"), value.type.tensor_type
    if kind != "tensor_type":
        return Port(value.name, kind and kind.removesuffix("_type"))
    lengths = (
        # Some exporters write -1 for a free length.
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None
        for d in tensor.shape.dim
    )
    dtype = type_name(tensor.elem_type) if tensor.elem_type else None
    return Port(value.name, dtype, tuple(lengths) if tensor.HasField("shape") else None)


def _about(model: Any) -> dict[str, Any]:
    return {
        "producer_name": model.producer_name,
        "graph_name": model.graph.name,
        "graph_description": model.graph.doc_string,
        "domain": model.domain,
        "description": model.doc_string,
        "version": model.model_version,
        "custom_metadata_map": {entry.key: entry.value for entry in model.metadata_props},
    }


class _Reader:
    """Gathers the tensors of a graph and of those within it, and keeps all names apart."""

    def __init__(self, opset: int, path: str | None) -> None:
        self.opset, self._path = opset, path
        self.names, self.origins = Names(), Origins()
        self.stored: dict[str, Any] = {}

    def graph(self, graph: Any, outer: ChainMap[str, str], depth: int) -> Branch:
        check_nesting(depth)
        if graph.sparse_initializer:
            raise UnsupportedModel("it has sparse tensors")
        own = [value.name for value in (*graph.input, *graph.initializer)]
        own += [name for node in graph.node for name in node.output]
        if not all(isinstance(name, str) for name in own):
            raise ValueError("it is damaged: a name in it is not UTF-8")
        scope = outer.new_child({n: self.names.fresh(n) for n in dict.fromkeys(own) if n})
        rename = scope.get
        for tensor in graph.initializer:
            self._store(name := rename(tensor.name, ""), tensor)
            self.origins.initializers.add(name)
            if tensor.doc_string in ROLES:
                self.origins.marked[name] = ROLES[tensor.doc_string]
        # A loop's body has inputs. They must have a source until the loop is refused by name.
        nodes = [
            Node("Identity", (), (scope[v.name],), {}) for v in graph.input if depth and v.name
        ]
        for node in graph.node:
            inputs, outputs = ([rename(n, n) for n in names] for names in (node.input, node.output))
            if not self._hoist(node, outputs):
                given = {a.name: self._attribute(a, scope, depth) for a in node.attribute}
                nodes.append(
                    Node(self._op(node), trimmed(inputs), trimmed(outputs), given, str(node.name))
                )
        return Branch(tuple(nodes), tuple(rename(value.name, value.name) for value in graph.output))

    def _store(self, name: str, tensor: Any) -> None:
        if self.stored.setdefault(name, tensor) is not tensor:
            raise ValueError(f"more than one of its values is named {name!r}")

    def _hoist(self, node: Any, outputs: list[str]) -> bool:
        """Store a `Constant` node's value as an initializer's, and say whether it was one."""
        if self._op(node) != "Constant" or not len(node.attribute) == len(outputs) == 1:
            return False
        (value,) = node.attribute
        if value.name in _LITERALS:
            self._store(outputs[0], np.array(_plain(value), _LITERALS[value.name]))
        elif value.name == "value":
            self._store(outputs[0], value.t)
        return outputs[0] in self.stored

    def _op(self, node: Any) -> str:
        op = str(node.op_type)
        if node.domain not in _DOMAINS:
            return f"{node.domain}.{op}"
        usual = OLDEST_OPSET <= self.opset <= NEWEST_OPSET
        return op if usual or _is_unchanged(op, self.opset) else f"{op} of opset {self.opset}"

    def _attribute(self, given: Any, scope: ChainMap[str, str], depth: int) -> Any:
        if given.type == given.GRAPH:
            return self.graph(given.g, scope, depth + 1)
        if given.type == given.TENSOR:  # only `ConstantOfShape` has one, of one element
            array = array_of(given.name, given.t, self._path)
            return array.dtype.name, *array.reshape(-1)[:2].tolist()
        return _plain(given)


def _is_unchanged(op: str, opset: int) -> bool:
    """Say whether an operator of an opset that is not read is the same as in the newest that is."""
    from onnx import defs

    known = defs.has(op) and opset <= defs.onnx_opset_version()
    return known and defs.get_schema(op).since_version <= min(opset, NEWEST_OPSET)


def _plain(attribute: Any) -> Any:
    """Return an attribute that is a number, a string or a list of those, and else ``None``."""
    if (field := _FIELDS.get(attribute.type)) is None:
        return None
    if isinstance(value := getattr(attribute, field), bytes):
        return value.decode(errors="replace")
    if field == "strings":
        return tuple(entry.decode(errors="replace") for entry in value)
    return value if isinstance(value, (int, float)) else tuple(value)
