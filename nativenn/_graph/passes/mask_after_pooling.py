"""Taking ReLU's gradient before that of the max pooling which follows it."""

from dataclasses import replace
from typing import Any

from nativenn._graph.node import Graph
from nativenn._graph.tensor import Tensor


def mask_after_pooling(graph: Graph, backend: Any) -> Graph:
    """A maximum is positive exactly where the element that it came from is.

    So ReLU's mask can be taken from the pooled tensor, which is smaller.
    """
    if not any(node.op.name == "max_pool_grad" for node in graph):
        return graph
    producers, readers = graph.producers(), graph.readers()
    rewritten = Graph()
    for node in graph:
        if node.op.name == "relu_grad":
            z, spread = node.inputs
            pool = producers[spread]
            if (
                pool.op.name == "max_pool_grad"
                and pool.inputs[1] is z
                and len(readers[spread]) == 1
            ):
                forward = (n for n in readers[z] if n.op.name == "max_pool" and n.stage == 0)
                pooled = next((n.outputs[0] for n in forward if n.options == pool.options), None)
                if pooled is not None:
                    masked = Tensor(pooled.shape, pooled.dtype)
                    inputs = (pooled, pool.inputs[0])
                    rewritten.append(replace(node, inputs=inputs, outputs=(masked,)))
                    node = replace(pool, inputs=(masked, z), outputs=node.outputs)
        rewritten.append(node)
    return rewritten
