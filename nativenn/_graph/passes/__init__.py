"""Rewrites of a graph. Each is a function of the graph and the backend, and any may be left out."""

from typing import Any

from nativenn._graph.node import Graph
from nativenn._graph.passes.channels_last import channels_last
from nativenn._graph.passes.fold import fold
from nativenn._graph.passes.fold_affine import fold_affine
from nativenn._graph.passes.fold_batch_norm import fold_batch_norm
from nativenn._graph.passes.fuse_activation import fuse_activation
from nativenn._graph.passes.fuse_elementwise import fuse_elementwise
from nativenn._graph.passes.fuse_epilogue import fuse_epilogue
from nativenn._graph.passes.mask_after_pooling import mask_after_pooling
from nativenn._graph.passes.pack_weights import pack_weights
from nativenn._graph.passes.prune import prune
from nativenn._graph.passes.share import share
from nativenn._graph.passes.sum_before_unpooling import sum_before_unpooling
from nativenn._graph.passes.sum_in_products import sum_in_products

PASSES = [
    *(share, prune, fold, mask_after_pooling, sum_before_unpooling, prune),
    *(fold_batch_norm, channels_last, fold_affine, pack_weights),
    *(fuse_epilogue, fuse_activation, sum_in_products, fuse_elementwise),
]


def optimise(graph: Graph, backend: Any) -> Graph:
    """Apply every pass."""
    for rewrite in PASSES:
        graph = rewrite(graph, backend)
    return graph
