"""What the passes share that trace operations' rules in place of their nodes."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from nativenn import traits
from nativenn._arguments import FLOAT64
from nativenn._dispatch.bind import replaces
from nativenn._graph.node import Graph, Node
from nativenn._graph.passes.prune import prune
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import Trace, current, tracing

_PASSED_OVER = (
    *("conv2d_forward", "conv2d_backward_input", "conv2d_backward_filter"),
    *("batch_norm", "batch_norm_backward", "bias_add", "add", "relu", "relu_grad", "elementwise"),
    *("max_pool2d", "max_pool2d_backprop", "avg_pool2d", "avg_pool2d_backprop"),
)
_PRODUCTS = "linear", "gemm", "matmul", "matmul_nt"

_answers = WeakKeyDictionary[Trace, bool]()


def retrace(graph: Graph, backend: Any, rewrite: Callable[[Node], Any]) -> Graph:
    """Let ``rewrite`` trace other results for each node, or return ``None`` to keep it."""
    names: dict[Tensor, Tensor] = {}
    with tracing(FLOAT64, backend) as trace:
        for node in graph:
            node = node.renamed(names)
            trace.stage, trace.origin = node.stage, node.origin
            if (results := rewrite(node)) is None:
                trace.append(node)
            else:
                names.update(
                    zip(node.outputs, results if node.op.several else [results], strict=True)
                )
    return prune(trace.graph, backend)


def may_reshape_networks(backend: Any, *others: str) -> bool:
    """Say whether the backend has channels-last kernels, and no others that it expects to run."""
    needed = traits.ChannelsLastConv, traits.Elementwise, traits.Transpose
    return all(isinstance(backend, trait) for trait in needed) and all(
        replaces(backend, "conv2d_nhwc", old) for old in (*_PASSED_OVER, *others)
    )


def may_replace_products() -> bool:
    """Say the same of the current trace's backend, where products become convolutions too."""
    if (trace := current()) not in _answers:
        _answers[trace] = may_reshape_networks(trace.backend, *_PRODUCTS)
    return _answers[trace]
