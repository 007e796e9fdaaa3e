"""Doing work on a pooled gradient, which is smaller, before it is spread over the windows.

Every kernel still runs, only on other values, so it does not matter which backend has it.
"""

from dataclasses import replace

from nativenn._graph.node import Graph, Node
from nativenn._graph.passes.target import Target
from nativenn._graph.tensor import Tensor
from nativenn.ops._elementwise import relu_grad
from nativenn.ops._pool import max_pool_grad, max_pool_op
from nativenn.ops._products import bias_grad


def mask_before_unpooling(graph: Graph, target: Target) -> Graph:
    """Take ReLU's gradient before that of the max pooling which follows the ReLU.

    A maximum is positive exactly where the element that it came from is, so it gives the mask.
    """
    if not graph.has(max_pool_grad):
        return graph
    producers, readers = graph.producers(), graph.readers()

    def pooled_activation(node: Node) -> Tensor | None:
        activation, spread = node.inputs
        unpooling = producers[spread]
        if unpooling.op is not max_pool_grad or unpooling.inputs[1] is not activation:
            return None
        if len(readers[spread]) > 1:
            return None
        for reader in readers[activation]:
            if (
                reader.op is max_pool_op
                and not reader.stage
                and reader.options == unpooling.options
            ):
                return reader.outputs[0]
        return None

    rewritten = Graph()
    for node in graph:
        pooled = pooled_activation(node) if node.op is relu_grad.op else None
        if pooled is None:
            rewritten.append(node)
            continue
        unpooling = producers[node.inputs[1]]
        dy, activation = unpooling.inputs
        masked = Tensor(pooled.shape, pooled.dtype)
        rewritten.append(replace(node, inputs=(pooled, dy), outputs=(masked,)))
        rewritten.append(replace(unpooling, inputs=(masked, activation), outputs=node.outputs))
    return rewritten


def sum_before_unpooling(graph: Graph, target: Target) -> Graph:
    """Take a bias's gradient before that of the max pooling which follows the bias.

    Each pooled gradient goes to one element of its own channel, so the channels' sums stay.
    """
    if not graph.has(max_pool_grad):
        return graph
    producers = graph.producers()

    def moved(node: Node) -> Node:
        if node.op is bias_grad and node.options["axis"] == 1:
            unpooling = producers[node.inputs[0]]
            if unpooling.op is max_pool_grad:
                return replace(node, inputs=unpooling.inputs[:1])
        return node

    return Graph(map(moved, graph))
