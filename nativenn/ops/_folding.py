"""Batch norm with fixed statistics, as other weights for the layer before it.

With ``scale = weight / sqrt(var + eps)``, the filters become ``w * scale`` and their bias
``(b - mean) * scale + bias``. That rounds each once more, by as much as the layer's own sum does:
where the mean is large, that sum has lost those digits before any norm sees it.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nativenn._arguments import Shape
from nativenn._dispatch.bind import bind
from nativenn._graph.node import Calls, Node
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import current, operation
from nativenn.ops._elementwise import sqrt
from nativenn.ops._products import bias_add

Source = Callable[[Tensor], Node | None]


@operation(prepares=True)
def _fold_weight(w: Tensor, scale: Tensor, blocks: Shape) -> Tensor:
    """``w``, seen as ``(*blocks, rest)``, times a scale for each place on axes 0 and 2."""
    return w


@_fold_weight.lowering
def _(backend: Any, out: Any, w: Any, scale: Any, blocks: Shape) -> Calls:
    shape = (*blocks, math.prod(w.shape) // math.prod(blocks))
    inputs = w.reshape(shape), scale.reshape((blocks[0], 1, blocks[2], 1))
    arguments = {"function": "multiply", "inputs": inputs, "shape": shape}
    yield bind(backend, "elementwise", out=out.reshape(shape), **arguments)


@operation(prepares=True)
def _fold_bias(shift: Tensor, bias: Tensor) -> Tensor:
    return shift


@_fold_bias.lowering
def _(backend: Any, out: Any, *inputs: Any) -> Calls:
    yield bind(backend, "elementwise", out=out, function="add", inputs=inputs, shape=out.shape)


def folded(
    source: Source, learning: bool, y: Tensor, *vectors: Tensor, eps: float, training: bool
) -> Any:
    """Return the batch norm of ``y`` as its layer's result, or ``None`` if that cannot be."""
    # Without eps a scale can be infinite, and the sum of infinite terms is NaN.
    if training or eps < np.finfo(y.dtype).tiny or (found := _layer(source, y)) is None:
        return None
    layer, b = found
    (x, w, *_), (mean, var, weight, bias) = layer.inputs, vectors
    # Weights that are folded anew for each step must be fewer than the elements that it spares.
    if not w.size or (learning and w.size > y.size):
        return None
    current().origin = layer.origin
    scale = weight / sqrt(var + eps)
    b = _fold_bias((-mean if b is None else b - mean) * scale, bias)
    apply: Any = layer.op
    if layer.op.name != "conv_transpose":
        return apply(x, _fold_weight(w, scale, blocks=(1, 1, len(w))), b, **layer.options)
    groups = layer.options["groups"]
    w = _fold_weight(w, scale, blocks=(groups, len(w) // groups, w.shape[1]))
    return bias_add(apply(x, w, **layer.options), b, axis=1)


def _layer(source: Source, y: Tensor) -> tuple[Node, Tensor | None] | None:
    """Return the node whose weights make the channels of ``y``, and its bias."""
    node, bias = source(y), None
    if node and (node.op.name == "conv" or (node.op.name == "linear" and y.ndim == 2)):
        return node, node.inputs[2]
    if node and node.op is bias_add and node.options["axis"] == 1:
        bias = node.inputs[1]
        node = source(node.inputs[0])
    return (node, bias) if node and node.op.name == "conv_transpose" else None
