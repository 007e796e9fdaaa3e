"""Making each transposed copy once, when it is first read."""

from collections.abc import Hashable
from dataclasses import replace

from nativenn._graph.node import Graph, Node
from nativenn._graph.passes.dead_code import remove_dead_code
from nativenn._graph.passes.target import Target
from nativenn._graph.tensor import Tensor
from nativenn.ops._movement import reshape_op, transpose_op


def place_transposes(graph: Graph, target: Target) -> Graph:
    """A later stage makes its own copy if it reads the original too, so that only one is kept."""
    owners, kept = _kept_for_later(graph)
    # For each value that is not placed yet: its transpose, and the reshape of that or else itself.
    waiting: dict[Tensor, tuple[Node, Node]] = {}
    made: dict[Hashable, Tensor] = {}
    placed = Graph()

    def place_once(key: Hashable, node: Node, source: Tensor, stage: int) -> Tensor:
        if (key, stage) not in made:
            made[key, stage] = result = Tensor(node.outputs[0].shape, source.dtype)
            placed.append(replace(node, inputs=(source,), outputs=(result,), stage=stage))
        return made[key, stage]

    def read(t: Tensor, stage: int) -> Tensor:
        transpose, view = waiting[t]
        (source,) = transpose.inputs
        key = id(source), transpose.options["axes"]
        shared = (key, 0) in made and owners.get(source) not in kept
        copy = place_once(key, transpose, source, 0 if shared else stage)
        return copy if view is transpose else place_once(view, view, copy, stage)

    for node in graph:
        if node.op is reshape_op and node.inputs[0] in waiting:
            waiting[node.outputs[0]] = waiting[node.inputs[0]][0], node
            continue
        node = node.renamed({t: read(t, node.stage) for t in node.reads() if t in waiting})
        if node.op is transpose_op:
            waiting[node.outputs[0]] = node, node
        else:
            placed.append(node)
    return remove_dead_code(placed, target)


def _kept_for_later(graph: Graph) -> tuple[dict[Tensor, Tensor], set[Tensor]]:
    """Return the value that owns each one's memory, and the owners that later stages compute on."""
    owners: dict[Tensor, Tensor] = {}
    kept: set[Tensor] = set()
    for node in graph:
        owners.update((t, owners[node.inputs[0]] if node.op.view else t) for t in node.outputs)
        if node.stage and not node.op.view and node.op is not transpose_op:
            kept.update(owners[t] for t in node.reads())
    return owners, kept
