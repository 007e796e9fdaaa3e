"""Finding where an exporter has spelled out layer norm, GELU, attention or a length.

Each becomes one step, which is quicker to plan and to run. Shapes are not known yet, so its
function may still decline, and then the small operators run.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nativenn import ops
from nativenn._graph.tensor import Tensor
from nativenn.onnx._description import Description, Node, walk
from nativenn.onnx._operators.context import RUN

Pattern = Any
"""A name for any value, a number, ``(operator, *operands)``, a list of choices, or a `Named`."""
Found = tuple[dict[str, str], tuple[Node, ...]]
"""The value behind each name of a pattern, and the nodes that it covers."""

_DIGITS = 1e-6  # to which exporters write a constant such as the root of 2


class Named(NamedTuple):
    """A part of a pattern that is read again under this name."""

    name: str
    pattern: Pattern


class Match(NamedTuple):
    """``function(nodes, **values)`` gives the last node's result, or ``None``."""

    function: Callable[..., Any]
    operands: dict[str, str]
    nodes: tuple[Node, ...]


def _number(value: Any, like: Any) -> float | None:
    """Return a known value that is one number, and adds no axes to another."""
    array = RUN.get().decided(value) if value.size == 1 and value.ndim <= like.ndim else None
    return None if array is None else float(array.item())


def _layer_norm(nodes: Sequence[Node], x: Any, eps: Any, **others: Any) -> Any:
    axes = [RUN.get().known(others.pop(key)).tolist() for key in ("axes", "same_axes")]
    last = all(each in ([-1], [x.ndim - 1]) for each in axes)
    kept = all(node.attributes.get("keepdims", 1) for node in nodes)
    fits = all(vector.shape == x.shape[-1:] for vector in others.values())
    if not (last and kept and fits and x.size and x.dtype.kind == "f"):
        return None
    number = _number(eps, x)
    vectors = {key: RUN.get().tensor(vector) for key, vector in others.items()}
    return (
        ops.layer_norm(RUN.get().tensor(x), **vectors, eps=number)
        if number and number > 0
        else None
    )


def _gelu(nodes: Sequence[Node], x: Any) -> Any:
    return ops.gelu(RUN.get().tensor(x)) if x.ndim and x.dtype.kind == "f" else None


def _attention(
    nodes: Sequence[Node], q: Any, keys: Any, v: Any, mask: Any = None, **scaling: Any
) -> Any:
    given = {node.op: node.attributes for node in nodes}
    axes = {given["Softmax"].get("axis", -1), given.get("Flatten", {"axis": -1}).get("axis", 1)}
    if not (axes <= {-1, 3} and q.ndim == keys.ndim == v.ndim == 4 and q.dtype.kind == "f"):
        return None
    scores = (*q.shape[:3], keys.shape[3])
    if not (q.shape[:2] == keys.shape[:2] == v.shape[:2] and q.size and v.size):
        return None
    if mask is not None and np.broadcast_shapes(mask.shape, scores) != scores:
        return None
    factor, divisor = (_number(scaling[k], q) if k in scaling else 1 for k in ("factor", "divisor"))
    if not (factor and divisor and math.isfinite(factor / divisor)):
        return None
    q, keys, v, mask = (t if t is None else RUN.get().tensor(t) for t in (q, keys, v, mask))
    return ops.attention(q, keys.mT, v, mask=mask, scale=factor / divisor)


def _length(nodes: Sequence[Node], x: Any, axis: Any, added: Any) -> Any:
    if type(axis) is Tensor or type(added) is Tensor or axis.ndim or added.tolist() != [0]:
        return None
    plain = nodes[1].attributes.get("axis", 0) == 0 and -x.ndim <= axis.item() < x.ndim
    return np.array([x.shape[axis.item()]], np.int64) if plain else None


_CENTRED = ("Sub", "x", ("ReduceMean", "x", "axes"))
_VARIANCE = ("ReduceMean", [("Pow", _CENTRED, 2), ("Mul", _CENTRED, _CENTRED)], "same_axes")
_STANDARD = ("Div", _CENTRED, ("Sqrt", ("Add", _VARIANCE, "eps")))

_TWICE_CHANCE = ("Add", ("Erf", [("Div", "x", 2**0.5), ("Mul", "x", 0.5**0.5)]), 1)

_PRODUCT = ("MatMul", "q", "keys")
_SCALED = [("Div", _PRODUCT, "divisor"), ("Mul", _PRODUCT, "factor"), _PRODUCT]
_SCORES = [("Add", _SCALED, "mask"), *_SCALED]
_SOFTMAX = [
    ("Softmax", _SCORES),
    ("Reshape", ("Softmax", ("Flatten", Named("_scores", _SCORES))), ("Shape", "_scores")),
]
_GUARDED = ("Where", ("IsNaN", Named("_weights", _SOFTMAX)), 0, "_weights")

PATTERNS: list[tuple[Pattern, Callable[..., Any]]] = [
    (("Add", ("Mul", _STANDARD, "weight"), "bias"), _layer_norm),
    (_STANDARD, _layer_norm),
    (("Mul", ("Mul", "x", _TWICE_CHANCE), 0.5), _gelu),
    (("Mul", ("Mul", "x", 0.5), _TWICE_CHANCE), _gelu),
    (("Mul", ("Mul", _TWICE_CHANCE, 0.5), "x"), _gelu),
    (("MatMul", [_GUARDED, *_SOFTMAX], "v"), _attention),
    (("Unsqueeze", ("Gather", ("Shape", "x"), "axis"), "added"), _length),
]


class Matcher:
    """Finds the patterns in a graph and its branches."""

    def __init__(self, description: Description) -> None:
        self._constants = description.constants
        self._makers: dict[str, Node] = {}
        self._readers: dict[str, set[int]] = defaultdict(set)
        for node in walk(description.nodes):
            for name in node.operands():
                self._readers[name].add(id(node))
        for port in description.outputs:
            self._readers[port.name].add(0)

    def grouped(self, nodes: Sequence[Node]) -> list[Node | Match]:
        """Return the nodes of one graph, with each match in the place of its last node."""
        self._makers = {node.outputs[0]: node for node in nodes if node.outputs[0]}
        places, steps = {id(node): i for i, node in enumerate(nodes)}, list[Node | Match]()
        for node in reversed(nodes):
            if node.outputs[0] in self._makers or not node.outputs[0]:
                steps.append(match := self._at(node) or node)
                if isinstance(match, Match):
                    steps[-1] = match._replace(
                        nodes=tuple(sorted(match.nodes, key=lambda n: places[id(n)]))
                    )
                    for covered in match.nodes:
                        del self._makers[covered.outputs[0]]
        return steps[::-1]

    def _at(self, last: Node) -> Match | None:
        """Return a match that ends in this node, and whose other values nothing else reads."""
        for pattern, function in PATTERNS:
            if pattern[0] != last.op:
                continue
            for names, nodes in self._matches(pattern, last.outputs[0], ({}, ())):
                covered = {id(node): node for node in nodes}
                inner = {node.outputs[0] for node in nodes if node is not last}
                operands = {key: name for key, name in names.items() if key[0] != "_"}
                private = all(self._readers[name] <= covered.keys() for name in inner)
                if private and inner.isdisjoint(operands.values()):
                    return Match(function, operands, tuple(covered.values()))
        return None

    def _matches(self, pattern: Pattern, name: str, found: Found) -> Iterator[Found]:
        names, nodes = found
        if isinstance(pattern, str):
            if name and names.get(pattern, name) == name:
                yield names | {pattern: name}, nodes
        elif isinstance(pattern, Named):
            yield from self._matches(pattern.pattern, name, (names | {pattern.name: name}, nodes))
        elif isinstance(pattern, list):
            for choice in pattern:
                yield from self._matches(choice, name, found)
        elif not isinstance(pattern, tuple):
            array = self._constants.get(name)
            single = array is not None and array.shape in ((), (1,))
            if single and math.isclose(array.item(), pattern, rel_tol=_DIGITS):  # type: ignore[union-attr]
                yield found
        elif (node := self._makers.get(name)) and (node.op, len(node.inputs)) == (
            pattern[0],
            len(pattern) - 1,
        ):
            if node.op == "Shape" and node.attributes:
                return
            for inputs in (node.inputs, node.inputs[::-1])[: 1 + (node.op in ("Add", "Mul"))]:
                yield from self._all(pattern[1:], inputs, (names, (*nodes, node)))

    def _all(
        self, patterns: Sequence[Pattern], names: Sequence[str], found: Found
    ) -> Iterator[Found]:
        if not patterns:
            yield found
            return
        for more in self._matches(patterns[0], names[0], found):
            yield from self._all(patterns[1:], names[1:], more)
