"""Finding groups of nodes that have the form of a pattern."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nativenn.onnx._description import Description, OnnxNode, walk

Pattern = Any
"""A name for any value, a number, ``(operator, *operands)``, a list of choices, or a `Named`.

The values of names that start with ``_`` are not passed to the match's function.
"""
Patterns = list[tuple[Pattern, Callable[..., Any]]]
"""Each pattern comes with the function of its `Match`."""
Found = tuple[dict[str, str], tuple[OnnxNode, ...]]
"""The value behind each name of a pattern, and the nodes that it covers."""

# Exporters write a constant such as the root of 2 with a digit less than its type holds.
_ROUNDINGS = 8
_COMMUTATIVE = ("Add", "Mul")


class Named(NamedTuple):
    """A part of a pattern that is read again under this name."""

    name: str
    pattern: Pattern


class Match(NamedTuple):
    """``function(nodes, **values)`` gives the last node's result, or ``None``."""

    function: Callable[..., Any]
    operands: dict[str, str]
    nodes: tuple[OnnxNode, ...]


class Matcher:
    """Finds ``patterns`` in a graph and its branches. The first that fits a node wins."""

    def __init__(self, description: Description, patterns: Patterns) -> None:
        self.description = description
        self._constants, self._patterns = description.constants, patterns
        self._producers: dict[str, OnnxNode] = {}
        self._readers: dict[str, set[int]] = defaultdict(set)
        for node in walk(description.nodes):
            for name in node.operands():
                self._readers[name].add(id(node))
        for port in description.outputs:
            self._readers[port.name].add(id(port))

    def grouped(self, nodes: Sequence[OnnxNode]) -> list[OnnxNode | Match]:
        """Return the nodes of one graph, with each match in the place of its last node."""
        self._producers = {node.outputs[0]: node for node in nodes if node.outputs[0]}
        places = {id(node): i for i, node in enumerate(nodes)}
        steps: list[OnnxNode | Match] = []
        for node in reversed(nodes):
            if node.outputs[0] and node.outputs[0] not in self._producers:
                continue  # A later node's match covers it.
            match = self._at(node)
            if match is None:
                steps.append(node)
                continue
            in_order = sorted(match.nodes, key=lambda covered: places[id(covered)])
            steps.append(match._replace(nodes=tuple(in_order)))
            for covered in match.nodes:
                del self._producers[covered.outputs[0]]
        return steps[::-1]

    def _at(self, last: OnnxNode) -> Match | None:
        """Return a match that ends in this node, and whose other values nothing else reads."""
        for pattern, function in self._patterns:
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
            if _is_number(self._constants.get(name), pattern):
                yield found
        elif name in self._producers:
            node, (op, *operands) = self._producers[name], pattern
            if (node.op, len(node.inputs)) != (op, len(operands)):
                return
            if op == "Shape" and node.attributes:  # It gives only a part of the shape.
                return
            orders = [node.inputs, node.inputs[::-1]] if op in _COMMUTATIVE else [node.inputs]
            for inputs in orders:
                yield from self._all(operands, inputs, (names, (*nodes, node)))

    def _all(
        self, patterns: Sequence[Pattern], names: Sequence[str], found: Found
    ) -> Iterator[Found]:
        if not patterns:
            yield found
            return
        for more in self._matches(patterns[0], names[0], found):
            yield from self._all(patterns[1:], names[1:], more)


def _is_number(array: NDArray[Any] | None, number: float) -> bool:
    """Say whether a constant is this number, as nearly as its type allows."""
    if array is None or array.shape not in ((), (1,)):
        return False
    if array.dtype.kind != "f" or float(2 * number).is_integer():
        return bool(array.item() == number)
    return math.isclose(array.item(), number, rel_tol=_ROUNDINGS * float(np.finfo(array.dtype).eps))
