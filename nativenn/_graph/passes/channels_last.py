"""Keeping channels innermost, from a convolution that is quicker so to the layers after it."""

from collections.abc import Hashable
from typing import Any

from nativenn._arguments import Shape
from nativenn._graph.layout import has_one_layout, is_last
from nativenn._graph.node import Graph, Node
from nativenn._graph.passes.fold import fold
from nativenn._graph.passes.place_transposes import place_transposes
from nativenn._graph.passes.retrace import may_reshape_networks, retrace

_CONVOLUTIONS = ("conv", "conv_transpose", "conv_filter_grad")


def pays(channels: int, filters: int, groups: int, arrives_last: bool) -> bool:
    """Say whether a layer from ``channels`` to ``filters`` should have its channels last."""
    if channels == filters == groups:
        return channels >= 8
    return filters // groups >= (8 if arrives_last else 16)


def channels_last(graph: Graph, backend: Any) -> Graph:
    """Trace the channels-last form of such convolutions, and of the nodes that can follow them."""
    if not (any(n.op.name in _CONVOLUTIONS for n in graph) and may_reshape_networks(backend)):
        return graph
    layers: dict[Hashable, bool] = {}
    shapes: set[Shape] = set()

    def rewrite(node: Node) -> Any:
        if "channels_last" not in node.op.rules:
            return None
        if not (_leads(node, layers) if node.op.name in _CONVOLUTIONS else _follows(node, shapes)):
            return None
        results = node.op.rules["channels_last"](*node.inputs, **node.options)
        if results is not None:
            shapes.update(t.shape for t in node.outputs if t.ndim > 2)
        return results

    rewritten = retrace(graph, backend, rewrite)
    return fold(place_transposes(rewritten, backend), backend) if any(layers.values()) else graph


def _leads(node: Node, layers: dict[Hashable, bool]) -> bool:
    """Decide once for the three passes of a layer, which have the same three shapes."""
    (x, other, *_), (y,) = node.inputs, node.outputs
    if x.ndim > 4 or not (x.size and y.size):
        return False
    filters = (other if node.op.name == "conv_filter_grad" else y).shape[1]
    groups = node.options["groups"]
    layer = frozenset(t.shape for t in (x, other, y)), node.options["sliding"], groups
    return layers.setdefault(layer, pays(x.shape[1], filters, groups, is_last(x)))


def _follows(node: Node, shapes: set[Shape]) -> bool:
    """Follow any input. If none has a say, let a gradient be like the value of its shape."""
    if deciding := [t for t in node.reads() if not has_one_layout(t)]:
        return any(map(is_last, deciding))
    return node.outputs[0].shape in shapes
