"""Reading the nodes of an ONNX file, with the functions that it defines inlined."""

from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nativenn.onnx._description import (
    CODES,
    MAX_NODES,
    TYPES,
    Branch,
    Names,
    OnnxNode,
    ValueInfo,
    check_nesting,
    trimmed,
)
from nativenn.onnx._errors import UnsupportedModel
from nativenn.onnx._operators import OPERATORS
from nativenn.onnx._support import NEWEST_OPSET, OLDEST_OPSET
from nativenn.onnx._tensors import array_of, port_of
from nativenn.onnx._weights import ROLES, Origins

MAX_CALL_DEPTH = 64
MAX_INLINED_BYTES = 2**28  # more than the file itself has

_STANDARD_DOMAINS = ("", "ai.onnx")
# The field that holds an attribute's value, by the code of its type.
_FIELDS = {1: "f", 2: "i", 3: "s", 6: "floats", 7: "ints", 8: "strings"}
_LITERALS = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}

_Attributes = Mapping[str, tuple[Any, "_NameScope"]]
"""By name, each ``AttributeProto`` with the scope that a graph within it refers to."""


@dataclass(frozen=True)
class _NameScope:
    """What the names mean within a graph, or within one call of a function."""

    opset: int
    values: ChainMap[str, str] = field(default_factory=ChainMap)
    """From a value's name in the file to its name in the description."""
    attributes: _Attributes = field(default_factory=dict)
    """Those of the call, which the nodes of a function may refer to."""
    prefix: str = ""
    """What the names within a call start with."""


def standard_opset(imports: Iterable[Any], default: int) -> int:
    """Return the version of ONNX's own operators that a model or a function imports."""
    versions = [int(entry.version) for entry in imports if entry.domain in _STANDARD_DOMAINS]
    return max(versions, default=default)


class NodeReader:
    """Reads a model's graph and those within it, gathers their tensors, and keeps names apart."""

    def __init__(self, model: Any, path: str | None, file_size: int) -> None:
        self._path = path
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._graph_depth = self._call_depth = 0
        self._nodes_left, self._bytes_left = MAX_NODES, file_size + MAX_INLINED_BYTES
        self.names, self.origins = Names(), Origins()
        self.stored: dict[str, Any] = {}
        """The initializers and the values of `Constant` nodes, as messages or as arrays."""
        self.opsets: dict[tuple[str, ...], int] = {}
        """The opset of each node, by its outputs. A function may have another than the model."""

    def read(self, graph: Any, opset: int) -> Branch:
        """Return the model's graph. Its own values keep their names."""
        return self._graph(graph, _NameScope(opset))

    def _graph(self, graph: Any, outer: _NameScope) -> Branch:
        check_nesting(self._graph_depth)
        if graph.sparse_initializer:
            raise UnsupportedModel("it has sparse tensors")
        scope = replace(outer, values=outer.values.new_child())
        self._define(scope, [value.name for value in (*graph.input, *graph.initializer)])
        self._define(scope, [name for node in graph.node for name in node.output])
        for tensor in graph.initializer:
            name = self._value(scope, tensor.name)
            self._store(name, tensor)
            self.origins.initializers.add(name)
            if tensor.doc_string in ROLES:
                self.origins.marked[name] = ROLES[tensor.doc_string]
        nodes = []
        self._graph_depth += 1
        for node in graph.node:
            nodes += self._node(node, scope)
        self._graph_depth -= 1
        outputs = tuple(self._value(scope, value.name) for value in graph.output)
        inputs = [self._input(scope, value) for value in graph.input]
        return Branch(tuple(nodes), outputs, tuple(p for p in inputs if p.name not in self.stored))

    def _input(self, scope: _NameScope, value: Any) -> ValueInfo:
        """Return an input of a graph. Only an export needs its type, and only a tensor's."""
        name, port = self._value(scope, value.name), port_of(value)
        return port._replace(name=name) if port.dtype in CODES else ValueInfo(name)

    def _define(self, scope: _NameScope, names: Iterable[str]) -> None:
        """Give each value that a scope makes a name that no other value has."""
        own = scope.values.maps[0]
        for name in names:
            if not isinstance(name, str):
                raise ValueError("it is damaged: a name in it is not UTF-8")
            if name and name not in own:
                own[name] = self.names.fresh(scope.prefix + name)

    def _value(self, scope: _NameScope, name: str) -> str:
        """Look up a name. An unknown one gets a name that nothing makes, and is refused later."""
        if name not in scope.values:
            self._define(scope, [name])
        return scope.values.get(name, "")

    def _store(self, name: str, tensor: Any) -> None:
        if name in self.stored:
            raise ValueError(f"more than one of its values is named {name!r}")
        self.stored[name] = tensor

    def _node(self, node: Any, scope: _NameScope) -> list[OnnxNode]:
        """Return what a node becomes: itself, a function's nodes, or nothing if it is constant."""
        inputs = trimmed([self._value(scope, name) for name in node.input])
        outputs = trimmed([self._value(scope, name) for name in node.output])
        op, attributes = _operator(node, scope.opset), self._attributes(node, scope)
        function = self._functions.get((node.domain, node.op_type, node.overload))
        if function is not None and op not in OPERATORS:
            prefix = f"{node.name or ''.join(outputs[:1])}/"
            call = _NameScope(scope.opset, attributes=attributes, prefix=prefix)
            return self._inline(function, call, inputs, outputs)
        if op == "Constant" and len(attributes) == len(outputs) == 1:
            ((key, (value, _)),) = attributes.items()
            if key == "value" or key in _LITERALS:
                tensor = value.t if key == "value" else np.array(_plain(value), _LITERALS[key])
                self._store(outputs[0], tensor)
                return []
        self.opsets[outputs] = scope.opset
        values = {key: self._attribute(*entry) for key, entry in attributes.items()}
        name = f"{scope.prefix}{node.name}" if node.name else ""
        return [OnnxNode(op, inputs, outputs, values, name)]

    def _attributes(self, node: Any, scope: _NameScope) -> _Attributes:
        """Return a node's attributes. One that refers to an attribute that is absent is absent."""
        found = {}
        for attribute in node.attribute:
            if not attribute.ref_attr_name:
                found[attribute.name] = attribute, scope
            elif attribute.ref_attr_name in scope.attributes:
                value, home = scope.attributes[attribute.ref_attr_name]
                self._count_inlined(len(value.g.node), value.ByteSize())
                found[attribute.name] = value, home
        return found

    def _attribute(self, attribute: Any, scope: _NameScope) -> Any:
        if attribute.type == attribute.GRAPH:
            return self._graph(attribute.g, scope)
        if attribute.type == attribute.TENSOR:  # Only `ConstantOfShape` has one, of one element.
            array = array_of(attribute.name, attribute.t, self._path)
            return TYPES[attribute.t.data_type], *array.reshape(-1)[:2].tolist()
        return _plain(attribute)

    def _inline(
        self, function: Any, call: _NameScope, inputs: tuple[str, ...], outputs: tuple[str, ...]
    ) -> list[OnnxNode]:
        """Return the nodes of one call of a function."""
        if self._call_depth == MAX_CALL_DEPTH:
            raise ValueError(
                f"its function {function.name!r} calls itself, or lies more than "
                f"{MAX_CALL_DEPTH} calls deep"
            )
        if len(inputs) > len(function.input) or len(outputs) > len(function.output):
            raise ValueError(f"its function {function.name!r} is given too many inputs or outputs")
        made = [name for node in function.node for name in node.output]
        self._count_inlined(len(function.node), function.ByteSize() + len(made) * len(call.prefix))
        defaults = {attribute.name: (attribute, call) for attribute in function.attribute_proto}
        scope = replace(
            call,
            opset=standard_opset(function.opset_import, call.opset),
            attributes={**defaults, **call.attributes},
        )
        # An input that the call leaves out is absent for each node that reads it.
        scope.values.update(dict.fromkeys(function.input, ""))
        scope.values.update(zip(function.input, inputs, strict=False))
        results = [pair for pair in zip(function.output, outputs, strict=False) if pair[1]]
        for inner, outer in results:
            if inner in made:
                scope.values.setdefault(inner, outer)
        self._define(scope, made)
        self._call_depth += 1
        nodes = [inlined for node in function.node for inlined in self._node(node, scope)]
        self._call_depth -= 1
        # A function may return one of its inputs, or one value twice.
        for inner, outer in results:
            source = self._value(scope, inner)
            if source != outer:
                nodes.append(OnnxNode("Identity", (source,), (outer,), {}))
        return nodes

    def _count_inlined(self, nodes: int, size: int) -> None:
        """Refuse a small file whose functions multiply each other, before it fills the memory."""
        self._nodes_left -= nodes
        self._bytes_left -= size
        if self._nodes_left < 0 or self._bytes_left < 0:
            raise ValueError(
                f"its functions expand to more than {MAX_NODES:,} nodes, or add more than "
                f"{MAX_INLINED_BYTES:,} bytes"
            )


def _operator(node: Any, opset: int) -> str:
    """Name a node's operator. The name is in no table if its meaning at this opset is unknown."""
    op = str(node.op_type)
    if node.domain not in _STANDARD_DOMAINS:
        return f"{node.domain}.{op}"
    nearest = min(max(opset, OLDEST_OPSET), NEWEST_OPSET)
    if opset == nearest or _is_unchanged(op, opset, nearest):
        return op
    return f"{op} of opset {opset}"


def _is_unchanged(op: str, opset: int, other: int) -> bool:
    """Say whether an operator has the same schema in two opsets."""
    from onnx import defs

    if not 1 <= opset <= defs.onnx_opset_version() or not defs.has(op, min(opset, other)):
        return False
    return defs.get_schema(op, opset).since_version == defs.get_schema(op, other).since_version


def _plain(attribute: Any) -> Any:
    """Return an attribute that is a number, a string or a list of those, and else ``None``."""
    if attribute.type not in _FIELDS:
        return None
    value = getattr(attribute, _FIELDS[attribute.type])
    if attribute.type == attribute.STRING:
        return value.decode(errors="replace")
    if attribute.type == attribute.STRINGS:
        return tuple(entry.decode(errors="replace") for entry in value)
    return value if isinstance(value, (int, float)) else tuple(value)
