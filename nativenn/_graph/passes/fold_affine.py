"""Moving a scale or a shift of each channel into the layer before it."""

from typing import Any

from nativenn._graph.node import Graph, Node
from nativenn._graph.passes.retrace import may_reshape_networks
from nativenn._graph.passes.steady import around_steady
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import current

_RULES = {"multiply": "scaling", "add": "shifting"}


def fold_affine(graph: Graph, backend: Any) -> Graph:
    """Fold each that is steady, lies along the last axis, and is the only reader of its input."""
    if not (any("shifting" in node.op.rules for node in graph) and may_reshape_networks(backend)):
        return graph
    shared = {t for t, nodes in graph.readers().items() if len(nodes) > 1}

    def layer_behind(y: Tensor) -> Node | None:
        """Look through views that keep the channels."""
        while y not in shared:
            node = current().producers[y]
            if node.op.name != "reshape" or node.inputs[0].shape[-1:] != y.shape[-1:]:
                return node
            y = node.inputs[0]
        return None

    def rewrite(node: Node, steady: set[Tensor]) -> Any:
        if node.op.name not in _RULES:
            return None
        (out,), (y, vector) = node.outputs, sorted(node.inputs, key=steady.__contains__)
        along = vector.size == 1 or (vector.size,) == vector.shape[-1:] == y.shape[-1:]
        if not (vector in steady and along and out.size == y.size and (layer := layer_behind(y))):
            return None
        rule, current().origin = layer.op.rules.get(_RULES[node.op.name]), layer.origin
        result = rule and rule(steady, vector.reshape(vector.size), *layer.inputs, **layer.options)
        if result is None:
            return None
        result = result.reshape(out.shape)
        if out in shared:
            shared.add(result)
        return result

    return around_steady(graph, backend, rewrite)
