"""Adding a residual and clipping in the packed or channels-last kernel that comes before them."""

from dataclasses import replace
from typing import Any

from nativenn._graph.node import Graph, Node
from nativenn._graph.passes.clips import Clips
from nativenn._graph.passes.prune import prune
from nativenn._graph.tensor import Tensor
from nativenn.traits._epilogue import NO_CLIP


def fuse_epilogue(graph: Graph, backend: Any) -> Graph:
    """Let such a kernel take the place of its result's only reader, where the residual is ready."""
    if not any(node.op.takes_residual or node.op.takes_mask for node in graph):
        return graph
    fusion = _Fusion(graph)
    for node in graph:
        fusion.add(node)
    return prune(fusion.graph, backend)


class _Fusion:
    def __init__(self, graph: Graph) -> None:
        self.graph, self._readers, self._clips = Graph(), graph.readers(), Clips(graph)
        self._places: dict[Tensor, int] = {}

    def add(self, node: Node) -> None:
        for fuse in (self._with_view, self._with_residual, self._with_clip, self._with_mask):
            node = fuse(node) or node
        self._places.update(dict.fromkeys(node.outputs, len(self.graph)))
        self.graph.append(node)

    def _source(self, t: Tensor, reader: Node, reads: int = 1) -> Node | None:
        """Return the node that makes ``t``, if it does so for ``reader`` alone."""
        node = self.graph[self._places[t]]
        return node if len(self._readers[t]) == reads and node.stage == reader.stage else None

    def _with_view(self, node: Node) -> Node | None:
        kernel = node.op.name == "reshape" and self._source(node.inputs[0], node)
        if not (kernel and kernel.op.takes_view and kernel.inputs[0] is None):
            return None
        return replace(kernel, outputs=node.outputs)

    def _with_residual(self, node: Node) -> Node | None:
        if node.op.name != "add" or node.inputs[0].shape != node.inputs[1].shape:
            return None
        early, late = sorted(node.inputs, key=self._places.__getitem__)
        for t, residual in ((late, early), (early, late)):
            kernel = self._source(t, node)
            if kernel and kernel.op.takes_residual:
                taken, *inputs = kernel.inputs
                if taken is None and "clip" not in kernel.options:
                    return replace(kernel, inputs=(residual, *inputs), outputs=node.outputs)
        return None

    def _with_clip(self, node: Node) -> Node | None:
        clip = self._clips.clip(node)
        kernel = clip and self._source(clip.x, node, clip.reads)
        if not (clip and kernel and kernel.op.takes_clip):
            return None
        lows, highs = zip(clip.limits, kernel.options.get("clip", NO_CLIP), strict=True)
        if max(lows) >= min(highs):
            return None
        options = {**kernel.options, "clip": (max(lows), min(highs))}
        return replace(kernel, outputs=node.outputs, options=options)

    def _with_mask(self, node: Node) -> Node | None:
        masking = self._source(node.inputs[0], node) if node.op.takes_mask else None
        if not (found := masking and self._clips.gradient(masking)):
            return None
        dy, y, limits = found
        if not dy.shape == y.shape == node.inputs[0].shape:
            return None
        options = {**node.options, "clip": limits}
        return replace(node, inputs=(dy, y, *node.inputs[2:]), options=options)
