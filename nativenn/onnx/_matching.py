"""Finding groups of nodes that have the form of a pattern."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from nativenn.onnx._description import Description, Node, walk

Pattern = Any
"""A name for any value, a number, ``(operator, *operands)``, a list of choices, or a `Named`."""
Patterns = list[tuple[Pattern, Callable[..., Any]]]
"""Each with the function of its `Match`."""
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


class Matcher:
    """Finds ``patterns`` in a graph and its branches. The first that fits a node wins."""

    def __init__(self, description: Description, patterns: Patterns) -> None:
        self._constants, self._patterns = description.constants, patterns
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
