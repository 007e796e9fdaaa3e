"""Adding nodes and constants to an ONNX graph, and the formulas of lengths as nodes."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import FLOAT64, INT64, Shape
from nativenn._lengths import Length, fixed, present, symbols_in
from nativenn.onnx._description import (
    CODES,
    OPSET,
    Branch,
    Description,
    Names,
    OnnxNode,
    rewritten,
    trimmed,
)
from nativenn.ops._base import numbers_in, present_array

_OPERATORS = {"+": "Add", "-": "Sub", "*": "Mul", "/": "Div", "**": "Pow"}
_OPERATORS |= {"min": "Min", "max": "Max", "<": "Less", "==": "Equal"}


@dataclass(frozen=True, eq=False)
class Symbol:
    """A value of the ONNX graph. Any of its lengths may be a `Length`."""

    name: str
    dtype: np.dtype[Any]
    shape: Shape

    @property
    def ndim(self) -> int:
        return len(self.shape)


class NoFormula(Exception):
    """A length can only be read from the shape of a value that this graph lacks."""


def shape_of_operand(x: Any) -> Shape:
    """Return the shape of a tensor, a symbol or an array-like, without fixing a length in it."""
    return x.shape if hasattr(x, "shape") else present_array("export", x).shape


def type_of_operand(x: Any) -> np.dtype[Any]:
    """Return the type of a symbol or an array-like."""
    return x.dtype if type(x) is Symbol else present_array("export", x).dtype


class Builder:
    """The graph that rules add nodes to.

    ``dtype`` is the model's float type. ``result`` has the type and the shape of the first result
    of the step that is being written.
    """

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.dtype, self.opset = dtype, OPSET
        self.nodes: list[OnnxNode] = []
        self.constants: dict[str, NDArray[Any]] = {}
        self.names = Names()
        self._stored: dict[Any, str] = {}
        # These go by a length's identity, since its hash would fix it.
        self._axes: dict[int, tuple[Symbol, int]] = {}
        self._computed: dict[int, str] = {}
        self.begin("", Symbol("", dtype, ()))

    def begin(self, layer: str, result: Symbol) -> None:
        """Go on to a step of a layer, whose label has its name in quotes if it has one."""
        name = layer.split("'")[1] if "'" in layer else ""
        self.prefix, self.result = f"/{name}", result

    def __call__(self, op: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node. An input is a name, a symbol, ``None``, or a list of integers."""
        return self.several(1, op, *inputs, **attributes)[0]

    def several(self, count: int, op: str, *inputs: Any, **attributes: Any) -> list[str]:
        """Add a node with so many outputs."""
        names = [
            self.ints(x) if isinstance(x, list) else getattr(x, "name", x) or "" for x in inputs
        ]
        outputs = [self.names.fresh(f"{self.prefix}/{op}") for _ in range(count)]
        settings = {
            key: v if type(v) is Branch else fixed(tuple(v) if isinstance(v, list) else v)
            for key, v in attributes.items()
        }
        self.nodes.append(OnnxNode(op, trimmed(names), tuple(outputs), settings, outputs[0]))
        return outputs

    @contextmanager
    def inner_graph(self) -> Iterator[list[OnnxNode]]:
        """Collect the block's nodes apart. What they tell about lengths is lost afterwards."""
        outer = self.nodes, self._axes, self._computed
        self.nodes, self._axes, self._computed = [], dict(self._axes), dict(self._computed)
        try:
            yield self.nodes
        finally:
            self.nodes, self._axes, self._computed = outer

    def constant(self, array: NDArray[Any]) -> str:
        """Store an array, once however often it is used."""
        key = array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
        if key not in self._stored:
            self._stored[key] = name = self.names.fresh(f"{self.prefix}/constant")
            self.constants[name] = array
        return self._stored[key]

    def copied(
        self, graph: Description, given: dict[str, str]
    ) -> tuple[tuple[OnnxNode, ...], dict[str, str]]:
        """Return another graph's nodes with new names, and those names. Store its constants."""
        constants = graph.typed_constants()
        names = given | {name: self.constant(array) for name, array in constants.items()}
        fresh = sorted(graph.names() - names.keys() - {""})
        names |= {"": "", **{name: self.names.fresh(f"{self.prefix}/{name}") for name in fresh}}
        self.opset = max(self.opset, graph.opset)
        return rewritten(graph.nodes, lambda node: [node.renamed(names.__getitem__)]), names

    def cast(self, name: str, given: Any, wanted: Any) -> str:
        """Convert a value, if those types differ."""
        return name if given == wanted else self("Cast", name, to=CODES[np.dtype(wanted).name])

    def typed(self, x: Any, dtype: Any = None) -> str:
        """Return any operand as a value of this type, by default the result's."""
        dtype = self.result.dtype if dtype is None else dtype
        if type(x) is Symbol:
            return self.cast(x.name, x.dtype, dtype)
        if isinstance(x, Length):
            return self("Squeeze", self._number(x, dtype), [0])
        if symbols_in(x):
            parts = [self._number(number, dtype) for number in numbers_in(x)]
            return self("Reshape", self("Concat", *parts, axis=0), list(shape_of_operand(x)))
        with np.errstate(over="ignore"):
            return self.constant(np.asarray(x).astype(dtype))

    def symbol(self, x: Any, dtype: Any = None) -> Symbol:
        """As `typed`, with the operand's shape."""
        dtype = np.dtype(self.result.dtype if dtype is None else dtype)
        return Symbol(self.typed(x, dtype), dtype, shape_of_operand(x))

    def widest(self, *operands: Any) -> np.dtype[Any]:
        """Return a type to compute in. Runtimes have few kernels for small integers."""
        floats = [x.dtype for x in operands if type(x) is Symbol and x.dtype.kind == "f"]
        if floats:
            return max(floats)
        return self.dtype if any(type_of_operand(x).kind == "f" for x in operands) else INT64

    def ints(self, entries: Any) -> str:
        """Return a vector of integers, of which some may be lengths."""
        if not symbols_in(entries):
            return self.constant(np.array(entries, INT64))
        parts = [self._number(n, INT64) for n in entries]
        return self("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]

    def range(self, start: Any, stop: Any) -> str:
        """Return such int64 values."""
        return self("Range", *(self.typed(n, INT64) for n in (start, stop, 1)))

    def record_lengths(self, symbol: Symbol) -> None:
        """Let a value's shape give its lengths, which takes fewer nodes than their formulas."""
        for axis, length in enumerate(symbol.shape):
            if isinstance(length, Length):
                self._axes.setdefault(id(length), (symbol, axis))

    def comparison(self, op: str, a: Any, b: Any) -> str:
        """Return ``a < b`` or ``a == b`` for two numbers."""
        dtype = np.result_type(_number_type(a), _number_type(b))
        return self(_OPERATORS[op], self._number(a, dtype), self._number(b, dtype))

    def _number(self, number: Any, dtype: Any) -> str:
        """Return a number as a vector of one element."""
        if not isinstance(number, Length):
            return self.typed([number], dtype)
        if id(number) not in self._computed:
            self._computed[id(number)] = self._formula(number)
        return self.cast(self._computed[id(number)], _number_type(number), dtype)

    def _formula(self, length: Length) -> str:
        """Compute a length as Python does, in int64 or float64."""
        if id(length) in self._axes:
            symbol, axis = self._axes[id(length)]
            return self("Shape", symbol, start=axis, end=axis + 1)
        op, *operands = length.formula
        if op == "measured":
            raise NoFormula
        if op == "floor":
            return self.cast(self("Floor", self._number(operands[0], FLOAT64)), FLOAT64, INT64)
        dtype = _number_type(length)
        a, b = (self._number(operand, dtype) for operand in operands)
        if op in _OPERATORS:
            return self(_OPERATORS[op], a, b)
        # Python rounds a quotient down, and ONNX towards zero.
        if dtype == INT64:
            if op == "//" and all(map(_is_never_negative, operands)):
                return self("Div", a, b)
            rest = self("Mod", a, b)
            return rest if op == "%" else self("Div", self("Sub", a, rest), b)
        rest = self("Mod", a, b, fmod=1)
        signs_differ = self("Less", self("Mul", rest, b), self._number(0, dtype))
        rest = self("Where", signs_differ, self("Add", rest, b), rest)
        return rest if op == "%" else self("Round", self("Div", self("Sub", a, rest), b))


def _number_type(number: Any) -> np.dtype[Any]:
    return INT64 if type(present(number)) is int else FLOAT64


def _is_never_negative(number: Any) -> bool:
    if isinstance(number, Length):
        return bool(number.formula[0] == "axis")
    return bool(number >= 0)
