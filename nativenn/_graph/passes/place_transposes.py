"""Making each transposed copy once, when it is first read."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from nativenn._graph.node import Graph, Node
from nativenn._graph.passes.prune import prune
from nativenn._graph.tensor import Tensor


def place_transposes(graph: Graph, backend: Any) -> Graph:
    """A later stage makes its own copy if it reads the original too, so that only one is kept."""
    owners, kept = _kept_for_later(graph)
    waiting: dict[Tensor, tuple[Node, Node]] = {}
    made: dict[Hashable, Tensor] = {}
    placed = Graph()

    def once(key: Hashable, node: Node, source: Tensor, stage: int) -> Tensor:
        if (key, stage) not in made:
            made[key, stage] = result = Tensor(node.outputs[0].shape, source.dtype)
            placed.append(replace(node, inputs=(source,), outputs=(result,), stage=stage))
        return made[key, stage]

    def read(t: Tensor, stage: int) -> Tensor:
        transpose, view = waiting[t]
        (source,) = transpose.inputs
        key = id(source), transpose.options["axes"]
        shared = (key, 0) in made and owners.get(source) not in kept
        copy = once(key, transpose, source, 0 if shared else stage)
        return copy if view is transpose else once(view, view, copy, stage)

    for node in graph:
        if node.op.name == "reshape" and node.inputs[0] in waiting:
            waiting[node.outputs[0]] = waiting[node.inputs[0]][0], node
            continue
        node = node.renamed({t: read(t, node.stage) for t in node.reads() if t in waiting})
        if node.op.name == "transpose":
            waiting[node.outputs[0]] = node, node
        else:
            placed.append(node)
    return prune(placed, backend)


def _kept_for_later(graph: Graph) -> tuple[dict[Tensor, Tensor], set[Tensor]]:
    """Return the value that owns each one's memory, and the owners that later stages compute on."""
    owners: dict[Tensor, Tensor] = {}
    kept: set[Tensor] = set()
    for node in graph:
        owners.update((t, owners[node.inputs[0]] if node.op.view else t) for t in node.outputs)
        if node.stage and not node.op.view and node.op.name != "transpose":
            kept.update(owners[t] for t in node.reads())
    return owners, kept
