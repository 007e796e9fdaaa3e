"""Keeping channels innermost, from a convolution that is quicker so to the layers after it."""

from collections.abc import Hashable

from nativenn._arguments import Shape
from nativenn._graph.node import Graph, Node
from nativenn._graph.passes.target import Target
from nativenn.ops._conv import conv_filter_grad, conv_op, conv_transpose_op
from nativenn.ops._integer import integer_conv
from nativenn.ops._passes.channels_last_forms import all_forms
from nativenn.ops._passes.layout import has_one_layout, is_last
from nativenn.ops._passes.place_transposes import place_transposes
from nativenn.ops._passes.rewriter import Replacement, Rewriter, rewrite

_CONVOLUTIONS = conv_op, conv_transpose_op, conv_filter_grad


def channels_last(graph: Graph, target: Target) -> Graph:
    """Trace the channels-last form of such convolutions, and of the nodes that can follow them."""
    if not graph.has(*_CONVOLUTIONS, integer_conv):
        return graph
    layouts = _Layouts()
    rewritten = rewrite(graph, target, {op: [layouts.choose] for op in layouts.forms})
    if not (layouts.has_convolution or graph.has(integer_conv)):
        return graph
    return place_transposes(rewritten, target)


class _Layouts:
    """Chooses the layout of each node in turn."""

    def __init__(self) -> None:
        self.forms = all_forms()
        self._layers: dict[Hashable, bool] = {}
        self._shapes: set[Shape] = set()

    @property
    def has_convolution(self) -> bool:
        """Whether any convolution gains from channels last."""
        return any(self._layers.values())

    def choose(self, rewriter: Rewriter, node: Node) -> Replacement:
        """Return the results of a node's channels-last form, if it is to have that."""
        wanted = self._leads(node) if node.op in _CONVOLUTIONS else self._follows(node)
        results = self.forms[node.op](node) if wanted else None
        if results is not None:
            self._shapes.update(t.shape for t in node.outputs if t.ndim > 2)
        return results

    def _leads(self, node: Node) -> bool:
        """Decide once for the three passes of a layer, which have the same three shapes."""
        x, other = node.inputs[:2]
        (y,) = node.outputs
        if x.ndim > 4 or not (x.size and y.size):
            return False
        filters = other.shape[1] if node.op is conv_filter_grad else y.shape[1]
        groups = node.options["groups"]
        layer = frozenset(t.shape for t in (x, other, y)), node.options["window"], groups
        return self._layers.setdefault(layer, _pays(x.shape[1], filters, groups, is_last(x)))

    def _follows(self, node: Node) -> bool:
        """A node takes the layout of its inputs.

        A gradient with no input that has a layout takes that of the forward value of its shape.
        """
        with_layout = [t for t in node.reads() if not has_one_layout(t)]
        if with_layout:
            return any(map(is_last, with_layout))
        return node.outputs[0].shape in self._shapes


def _pays(channels: int, filters: int, groups: int, arrives_last: bool) -> bool:
    """Say whether a layer from ``channels`` to ``filters`` should have its channels last."""
    if channels == filters == groups:
        return channels >= 8
    return filters // groups >= (8 if arrives_last else 16)
