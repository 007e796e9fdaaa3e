"""Letting a matrix product add to a sum, as where the gradients of several branches meet."""

from typing import Any

from nativenn._dispatch.bind import replaces
from nativenn._graph.node import Graph, Node
from nativenn._graph.passes.retrace import retrace
from nativenn._graph.passes.steady import steady_values
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import current

_PASSED_OVER = "add", "matmul", "matmul_nt", "matmul_tn", "matmul_tt"


def sum_in_products(graph: Graph, backend: Any) -> Graph:
    """Fuse each sum whose later term is a product that nothing else reads, and is not steady."""
    if not any("adding" in node.op.rules for node in graph):
        return graph
    producers, readers, steady = graph.producers(), graph.readers(), steady_values(graph)
    places = {t: place for place, t in enumerate(producers)}

    def product_behind(t: Tensor, stage: int) -> Node | None:
        while len(readers[t]) == 1 and (node := producers[t]).stage == stage:
            if node.op.name != "reshape":
                return node if "adding" in node.op.rules else None
            t = node.inputs[0]
        return None

    sides: dict[Tensor, int] = {}
    for node in graph:
        if node.op.name == "add" and node.inputs[0].shape == node.inputs[1].shape:
            side = int(places[node.inputs[1]] > places[node.inputs[0]])
            if node.inputs[side] not in steady and product_behind(node.inputs[side], node.stage):
                sides[node.outputs[0]] = side
    if not (sides and all(replaces(backend, "gemm", old) for old in _PASSED_OVER)):
        return graph

    def rewrite(node: Node) -> Any:
        if not node.outputs or (side := sides.get(node.outputs[0])) is None:
            return None
        product = current().producers[node.inputs[side]]
        while product.op.name == "reshape":
            product = current().producers[product.inputs[0]]
        current().origin = product.origin
        return product.op.rules["adding"](node.inputs[1 - side], *product.inputs, **product.options)

    return retrace(graph, backend, rewrite)
