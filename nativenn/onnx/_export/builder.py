"""Adding nodes and constants to an ONNX graph, also for numbers and arrays that vary."""

from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import FLOAT64, INT64
from nativenn.onnx._description import CODES, OPSET, Names, Node, trimmed
from nativenn.onnx._export.arrays import varying_array
from nativenn.onnx._export.varying import (
    DIGITS,
    Formula,
    Lengths,
    Symbol,
    Varying,
    across,
    first,
    fixed,
    shape_across,
)

_SMALL = 16  # A constant of up to this many elements is stored once, however often it is used.

# How a number that varies may follow from an integer: operators on that, and their inverse.
_FORMS: list[tuple[tuple[str, ...], Any]] = [
    ((), lambda v: v),
    (("Reciprocal",), lambda v: 1 / v),
    (("Sqrt",), lambda v: v * v),
    (("Sqrt", "Reciprocal"), lambda v: 1 / (v * v)),
]


class Builder:
    """The graph that rules add nodes to.

    ``dtype`` is the model's float type. ``result`` has the type and the shape of the first result
    of the step that is being written.
    """

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.dtype, self.opset = dtype, OPSET
        self.nodes: list[Node] = []
        self.constants: dict[str, NDArray[Any]] = {}
        self.names, self.lengths = Names(), Lengths()
        self._shared: dict[Any, str] = {}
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
        settings = {k: fixed(tuple(v) if isinstance(v, list) else v) for k, v in attributes.items()}
        self.nodes.append(Node(op, trimmed(names), tuple(outputs), settings, outputs[0]))
        return outputs

    def constant(self, array: NDArray[Any]) -> str:
        """Store an array."""
        key = (array.dtype, array.shape, array.tobytes()) if array.size <= _SMALL else object()
        if key not in self._shared:
            self._shared[key] = name = self.names.fresh(f"{self.prefix}/constant")
            self.constants[name] = array
        return self._shared[key]

    def cast(self, name: str, given: Any, wanted: Any) -> str:
        """Convert a value, if those types differ."""
        return name if given == wanted else self("Cast", name, to=CODES[np.dtype(wanted).name])

    def typed(self, x: Any, dtype: Any = None) -> str:
        """Return any operand as a value of this type, by default the result's."""
        dtype = self.result.dtype if dtype is None else dtype
        if type(x) is Symbol:
            return self.cast(x.name, x.dtype, dtype)
        if isinstance(x, tuple) and any(type(entry) is Varying for entry in x):
            x = across(lambda *entries: np.array(entries), *x)
        if type(x) is Varying:
            make = varying_array if isinstance(x.values[0], np.ndarray) else Builder._number
            return make(self, x, np.dtype(dtype))
        with np.errstate(over="ignore"):
            return self.constant(np.asarray(fixed(x)).astype(dtype))

    def symbol(self, x: Any, dtype: Any = None) -> Symbol:
        """As `typed`, with the operand's shape."""
        dtype = np.dtype(self.result.dtype if dtype is None else dtype)
        shapes = x.values if type(x) is Varying else [x]
        shape = x.shape if type(x) is Symbol else shape_across(list(map(np.shape, shapes)))
        return Symbol(self.typed(x, dtype), dtype, shape)

    def widest(self, *operands: Any) -> np.dtype[Any]:
        """Return a type to compute in. Runtimes have few kernels for small integers."""
        floats = [x.dtype for x in operands if type(x) is Symbol and x.dtype.kind == "f"]
        if floats:
            return max(floats)
        given = (first(x) for x in operands if type(x) is not Symbol)
        return self.dtype if any(np.asarray(x).dtype.kind == "f" for x in given) else INT64

    def ints(self, entries: Any) -> str:
        """Return a vector of integers, of which some may vary."""
        if not any(type(entry) is Varying for entry in entries):
            return self.constant(np.array(entries, INT64))
        parts = [self._length(n) if type(n) is Varying else [n] for n in entries]
        return self("Concat", *parts, axis=0) if len(parts) > 1 else str(parts[0])

    def range(self, start: Any, stop: Any) -> str:
        """Return such int64 values."""
        return self("Range", *(self.typed(n, INT64) for n in (start, stop, 1)))

    def _length(self, length: Varying) -> str:
        formula = self.lengths.formula(length)
        if formula is None:
            raise length.unexplained("takes a number that follows from it in an unknown way")
        return self._computed(formula)

    def _computed(self, formula: Formula) -> str:
        if formula not in self._shared:
            if isinstance(formula, int):
                name = self.ints([formula])
            elif type(formula[0]) is Symbol:
                name = self("Shape", formula[0], start=formula[1], end=formula[1] + 1)
            else:
                op, *operands = formula
                name = reduce(lambda a, b: self(op, a, b), map(self._computed, operands))
            self._shared[formula] = name
        return self._shared[formula]

    def _number(self, number: Varying, dtype: np.dtype[Any]) -> str:
        """Return a scalar that is a formula's integer, its root or the inverse of either."""
        values = np.array(number.values, FLOAT64)
        for operators, inverse in _FORMS:
            with np.errstate(all="ignore"):
                whole = inverse(values)
                counts = np.rint(whole)
            if not np.allclose(whole, counts, DIGITS, 0) or (operators and values.min() <= 0):
                continue
            formula = self.lengths.formula(Varying(tuple(map(int, counts))))
            if formula:
                name = self.cast(self("Squeeze", self._computed(formula), [0]), INT64, dtype)
                return reduce(lambda x, op: self(op, x), operators, name)
        raise number.unexplained("takes a number that follows from it in an unknown way")
