"""Moving a batch norm with fixed statistics into the weights of the layer before it.

With ``scale = weight / sqrt(var + eps)``, the filters become ``w * scale`` and their bias
``(b - mean) * scale + bias``. That rounds each once more, by as much as the layer's own sum does:
where the mean is large, that sum has lost those digits before any norm sees it.
"""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn._graph.node import Node
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import current
from nativenn.ops._conv import conv_op, conv_transpose_op
from nativenn.ops._elementwise import sqrt
from nativenn.ops._norm import batch_norm
from nativenn.ops._passes.folding_limits import is_moderate_scale
from nativenn.ops._passes.rewriter import Patterns, Replacement, Rewriter, retrace
from nativenn.ops._products import bias_add, linear_op
from nativenn.ops._quantized import scaled_filters

fold_batch_norm = Patterns(batch_norm)


@fold_batch_norm.on(batch_norm)
def _fold_into_layer(rewriter: Rewriter, node: Node) -> Replacement:
    """The norm must be the only reader of its input. Its own gradient would be a second."""
    y, mean, var, weight, bias = node.inputs
    eps = node.options["eps"]
    # Without eps a scale can be infinite, and the sum of infinite terms is NaN.
    if node.options["training"] or eps < np.finfo(y.dtype).tiny:
        return None
    found = _layer_before(rewriter, y)
    if found is None:
        return None
    layer, layer_bias = found
    x, w = layer.inputs[:2]
    if rewriter.has_backward_pass:
        # Weights that are folded anew for each step must be fewer than the elements that it spares.
        pays = w.size <= y.size
    else:
        pays = rewriter.weight_only.assume(partial(_has_moderate_scale, eps), weight, var)
    if not (pays and w.size):
        return None

    current().origin = layer.origin
    scale = weight / sqrt(var + eps)
    shift = (-mean if layer_bias is None else layer_bias - mean) * scale + bias
    if layer.op is not conv_transpose_op:
        filters = scaled_filters(w, scale)
        return None if filters is None else retrace(layer, x, filters, shift)
    groups = layer.options["groups"]
    by_group = w.reshape(groups, w.shape[0] // groups, w.shape[1], -1)
    scaled = (by_group * scale.reshape(groups, 1, w.shape[1], 1)).reshape(w.shape)
    return bias_add(retrace(layer, x, scaled), shift, axis=1)


def _has_moderate_scale(eps: float, weight: NDArray[Any], var: NDArray[Any]) -> bool:
    with np.errstate(all="ignore"):
        return is_moderate_scale(weight / np.sqrt(var + eps))


def _layer_before(rewriter: Rewriter, y: Tensor) -> tuple[Node, Tensor | None] | None:
    """Return the node whose weights make the channels of ``y``, and its bias."""
    node, bias = rewriter.exclusive_producer(y), None
    if node is not None and node.op is bias_add and node.options["axis"] == 1:
        unbiased, bias = node.inputs
        node = rewriter.exclusive_producer(unbiased)
    if node is None:
        return None
    if node.op is conv_transpose_op:
        return node, bias
    has_channels = node.op is conv_op or (node.op is linear_op and y.ndim == 2)
    return (node, node.inputs[2]) if has_channels and bias is None else None
