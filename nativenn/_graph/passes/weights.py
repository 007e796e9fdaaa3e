"""The values that depend on constants and a model's weights alone, and not on its inputs."""

from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from nativenn._graph.node import INPUT, Graph, Node
from nativenn._graph.passes.constant_folding import known_value
from nativenn._graph.passes.target import Target
from nativenn._graph.tensor import Tensor


class WeightOnly:
    """The set of those values in a graph, whose nodes are added in order."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._nodes: list[Node] = []
        self._places: dict[Tensor, int] = {}

    def __contains__(self, t: Tensor) -> bool:
        return t in self._places

    def add(self, node: Node) -> bool:
        """Take in the graph's next node, and say whether it depends on the weights alone."""
        places = self._places
        for t in node.inputs:
            if t not in places and t is not None:
                return False
        if node.op is INPUT:
            if node.options["port"] not in self._target.weights:
                return False
        elif node.op.effect or node.depends_on_lengths():
            return False
        for t in node.outputs:
            places[t] = len(self._nodes)
        self._nodes.append(node)
        return True

    def ancestry(self, *tensors: Tensor) -> list[Node]:
        """Return the nodes that compute these values, in order."""
        places: set[int] = set()
        waiting = list(tensors)
        while waiting:
            place = self._places[waiting.pop()]
            if place not in places:
                places.add(place)
                waiting += self._nodes[place].reads()
        return [self._nodes[place] for place in sorted(places)]

    def reader(self, *tensors: Tensor) -> Callable[[], list[NDArray[Any] | None]] | None:
        """Return a function that computes these values from the weights, if those can be read."""
        if not all(map(self.__contains__, tensors)):
            return None
        target, nodes = self._target, Graph(self.ancestry(*tensors))
        producers = nodes.producers()
        ports = {node.outputs[0]: node.options["port"] for node in nodes if node.op is INPUT}
        found = {t: target.weights[port] for t, port in ports.items()}
        readers = {t: read for t, read in found.items() if read is not None}

        def compute() -> list[NDArray[Any] | None]:
            known = {t: read() for t, read in readers.items()}
            return [known_value(t, producers, known, target.backend) for t in tensors]

        return compute if len(readers) == len(ports) else None

    def assume(self, test: Callable[..., bool], *tensors: Tensor) -> bool:
        """Say whether ``test`` holds for the values of these tensors.

        If it does, the caller may rely on that: the test becomes one of the target's assumptions.
        """
        read = self.reader(*tensors)
        if read is None or not test(*read()):
            return False
        if any(node.op is INPUT for node in self.ancestry(*tensors)):
            self._target.assumptions.append(lambda: test(*read()))
        return True
