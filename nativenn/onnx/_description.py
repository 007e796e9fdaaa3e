"""An ONNX graph as plain data, which needs no `onnx` package. A checkpoint holds it as JSON."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import shape_of

OPSET = 21
"""Nodes have the form of this opset or a later one, in which each operator means the same."""
MAX_NODES = 100_000
MAX_NESTING = 16

# The types of tensor that are read, by ONNX's codes.
TYPES = {1: "float32", 11: "float64", 10: "float16", 16: "bfloat16", 9: "bool"}
TYPES |= {3: "int8", 5: "int16", 6: "int32", 7: "int64"}
TYPES |= {2: "uint8", 4: "uint16", 12: "uint32", 13: "uint64"}
TYPES |= {21: "uint4", 22: "int4", 25: "uint2", 26: "int2"}
CODES = {name: code for code, name in TYPES.items()}
HALVES = ("float16", "bfloat16")
NARROW_INTEGERS = {"uint4": 4, "int4": 4, "uint2": 2, "int2": 2}
"""The bits of each integer type that has fewer than 8."""
MICROSOFT = "com.microsoft."
"""What the names of ONNX Runtime's own operators start with."""
OURS = "nativenn."
"""Likewise for the operators that only the reading of a file adds."""
MACHINE_LEARNING = "ai.onnx.ml."


def widened(dtype: str) -> np.dtype[Any]:
    """Return the type in which values of an ONNX type are computed."""
    if dtype in NARROW_INTEGERS:
        return np.dtype("int8")
    return np.dtype("float32" if dtype in HALVES else dtype)


def declared_type(dtype: str) -> np.dtype[Any]:
    """Return the type of the arrays that a session takes and gives for an ONNX type."""
    if dtype in NARROW_INTEGERS:
        import ml_dtypes  # slow to import, and seldom needed

        narrow: np.dtype[Any] = np.dtype(getattr(ml_dtypes, dtype))
        return narrow
    return np.dtype(dtype)


class ValueInfo(NamedTuple):
    """An input, an output or a weight. A free length is its name or ``None``."""

    name: str
    dtype: Any = None
    shape: Any = None

    def __str__(self) -> str:
        lengths = ", ".join("?" if n is None else str(n) for n in self.shape or ())
        return f"{self.dtype} of {'any shape' if self.shape is None else f'shape ({lengths})'}"


class ContainerPort(NamedTuple):
    """An input or an output that is a sequence or an optional. `_containers.py` has its layout."""

    element: ValueInfo
    layout: str
    is_sequence: bool
    is_optional: bool


class OnnxNode(NamedTuple):
    """One use of an operator. An input or an output that is absent has the name ``""``."""

    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    name: str = ""

    @property
    def label(self) -> str:
        """The node's name in a message."""
        return f"node {self.name or ''.join(self.outputs[:1])!r} ({self.op})"

    def branches(self) -> dict[str, "Branch"]:
        """Return the graphs among its attributes."""
        if not self.attributes:  # Most nodes have none, and loading asks each several times.
            return {}
        return {key: value for key, value in self.attributes.items() if type(value) is Branch}

    def renamed(self, name_for: Callable[[str], str]) -> "OnnxNode":
        """Return the node with its operands and results renamed. Inner nodes keep their names."""
        inner = {
            key: Branch(
                branch.nodes,
                tuple(map(name_for, branch.outputs)),
                tuple(port._replace(name=name_for(port.name)) for port in branch.inputs),
            )
            for key, branch in self.branches().items()
        }
        inputs, outputs = tuple(map(name_for, self.inputs)), tuple(map(name_for, self.outputs))
        return OnnxNode(self.op, inputs, outputs, self.attributes | inner, self.name)

    def defines(self) -> list[str]:
        """Name the values that it makes: its outputs, and the inputs of its graphs."""
        inner = (port.name for branch in self.branches().values() for port in branch.inputs)
        return [name for name in (*self.outputs, *inner) if name]

    def operands(self) -> list[str]:
        """Name the values that its results are made of: its inputs, and its branches' outputs."""
        if not self.attributes:
            return [name for name in self.inputs if name]
        inner = (name for branch in self.branches().values() for name in branch.outputs)
        return [name for name in (*self.inputs, *inner) if name]


class Branch(NamedTuple):
    """A graph within a node. It sees the values around it, and no name is used twice anywhere."""

    nodes: tuple[OnnxNode, ...]
    outputs: tuple[str, ...]
    inputs: tuple[ValueInfo, ...] = ()
    """What each step of a loop is given."""


def trimmed(names: Sequence[str]) -> tuple[str, ...]:
    """Return inputs or outputs without those at the end that are absent."""
    end = len(names)
    while end and not names[end - 1]:
        end -= 1
    return tuple(names[:end])


def walk(nodes: Sequence[OnnxNode]) -> Iterator[OnnxNode]:
    """Yield each node after those within it."""
    for node in nodes:
        for branch in node.branches().values():
            yield from walk(branch.nodes)
        yield node


def rewritten(
    nodes: Sequence[OnnxNode], rewrite: Callable[[OnnxNode], Iterable[OnnxNode]]
) -> tuple[OnnxNode, ...]:
    """Replace each node, in branches too, by those that ``rewrite(node)`` lists."""
    found: list[OnnxNode] = []
    for node in nodes:
        inner = {
            k: b._replace(nodes=rewritten(b.nodes, rewrite)) for k, b in node.branches().items()
        }
        found += rewrite(node._replace(attributes=node.attributes | inner) if inner else node)
    return tuple(found)


class Names(set[str]):
    """The names that are taken."""

    def fresh(self, name: str) -> str:
        """Reserve and return ``name``, or a similar name if that one is taken."""
        while name in self:
            name = f"{name}_{len(self)}"
        self.add(name)
        return name


@dataclass(frozen=True, eq=False)
class Description:
    """A graph with its constants. The values of its weights and statistics lie elsewhere."""

    inputs: tuple[ValueInfo, ...]
    outputs: tuple[ValueInfo, ...]
    nodes: tuple[OnnxNode, ...]
    constants: dict[str, NDArray[Any]]
    weights: tuple[ValueInfo, ...] = ()
    statistics: tuple[ValueInfo, ...] = ()
    """The means and variances of batch norms. They are saved like weights, but not trained."""
    opset: int = OPSET
    about: dict[str, Any] = field(default_factory=dict)
    """What `InferenceSession.get_modelmeta` gives."""
    overridable: tuple[ValueInfo, ...] = ()
    """The inputs that have an initializer. Each is a weight or a constant unless it is fed."""
    halves: dict[str, str] = field(default_factory=dict)
    """The type of each tensor that the file stored in half precision, and that is widened here."""
    narrow_integers: dict[str, str] = field(default_factory=dict)
    """Likewise for integers of under 8 bits."""
    files: tuple[str, ...] = ()
    """The real paths of the other files that the model's file keeps tensors in."""
    containers: dict[str, ContainerPort] = field(default_factory=dict)
    """The inputs and outputs that are no tensors in the file, by name. Only a session has any."""

    def given(self) -> tuple[ValueInfo, ...]:
        """Return the values that a trace is given."""
        return *self.inputs, *self.weights, *self.statistics

    def typed_constants(self) -> dict[str, NDArray[Any]]:
        """Return the constants, with integers of under 8 bits in their own types again."""
        narrow = self.narrow_integers.items()
        own = {name: dtype for name, dtype in narrow if name in self.constants}
        return self.constants | {n: self.constants[n].astype(declared_type(own[n])) for n in own}

    def sources(self) -> list[str]:
        """Name the values that no node makes."""
        return [*(port.name for port in self.given()), *self.constants]

    def used(self) -> set[str]:
        """Name the values that a node reads, or that are outputs."""
        read = {name for node in walk(self.nodes) for name in node.operands()}
        return read | {port.name for port in self.outputs}

    def names(self) -> Names:
        """Return the names of all values."""
        return Names([*self.sources(), *(n for node in walk(self.nodes) for n in node.defines())])

    def to_json(self) -> str:
        """Return as text all but the constants, and the paths that mean nothing elsewhere."""
        parts = dict(vars(self))
        del parts["constants"], parts["files"], parts["containers"]
        return json.dumps(parts | {"nodes": _encoded(self.nodes)}, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str, constants: dict[str, NDArray[Any]]) -> "Description":
        """Undo `to_json`, for text that may be damaged."""
        parts = dict(json.loads(text))
        for key in ("inputs", "outputs", "weights", "statistics"):
            parts[key] = tuple(_port(*entry) for entry in parts[key])
        parts["overridable"] = tuple(_port(*entry) for entry in parts.get("overridable", ()))
        parts["halves"] = dict(parts.get("halves", {}))
        if not all(dtype in HALVES for dtype in parts["halves"].values()):
            raise ValueError("its graph has an unknown type of half precision")
        parts["narrow_integers"] = dict(parts.get("narrow_integers", {}))
        if not all(dtype in NARROW_INTEGERS for dtype in parts["narrow_integers"].values()):
            raise ValueError("its graph has an unknown type of integers")
        for port in (*parts["weights"], *parts["statistics"]):
            shape_of("OnnxGraph", f"the shape of {port.name!r}", port.shape)
        arrays = {name: np.asarray(array) for name, array in dict(constants).items()}
        parts["nodes"], parts["constants"] = _decoded(parts["nodes"], 0), arrays
        return cls(**parts)


def check_nesting(depth: int) -> None:
    """Refuse graphs within graphs past the limit."""
    if depth > MAX_NESTING:
        raise ValueError(f"its graphs are nested more than {MAX_NESTING} deep")


def _encoded(nodes: Sequence[OnnxNode]) -> list[Any]:
    def branches(node: OnnxNode) -> dict[str, Any]:
        found = node.branches().items()
        return {key: b._asdict() | {"nodes": _encoded(b.nodes)} for key, b in found}

    return [node._replace(attributes=node.attributes | branches(node)) for node in nodes]


def _decoded(entries: Any, depth: int) -> tuple[OnnxNode, ...]:
    def attribute(value: Any) -> Any:
        if isinstance(value, dict):
            inputs = tuple(_port(*entry) for entry in value.get("inputs", ()))
            return Branch(_decoded(value["nodes"], depth + 1), tuple(value["outputs"]), inputs)
        return tuple(value) if isinstance(value, list) else value

    check_nesting(depth)
    return tuple(
        OnnxNode(
            op,
            tuple(inputs),
            tuple(outputs),
            {k: attribute(v) for k, v in dict(given).items()},
            name,
        )
        for op, inputs, outputs, given, name in entries
    )


def _port(name: str, dtype: Any, shape: Any) -> ValueInfo:
    if not isinstance(name, str) or not (dtype is None or dtype in CODES):
        raise ValueError(f"its graph has a value {name!r} of type {dtype!r}")
    return ValueInfo(name, dtype, None if shape is None else tuple(shape))
