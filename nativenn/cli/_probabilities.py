"""From a classifier's outputs to probabilities, with a softmax only if the model has none."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn import nn
from nativenn._arguments import Shape
from nativenn._graph.gradients import downstream
from nativenn._graph.trace import current
from nativenn._graph.trees import flatten

# A softmax or a sigmoid that an exporter has spelled out goes through "exp".
_SQUASHING = ("sigmoid", "softmax", "exp")
_WEIGHTED = ("linear", "matmul", "conv", "batch_norm", "layer_norm", "input")
# Probabilities in half precision are this far off at most.
_ROUNDING = 2**-7
_ROUNDING_OF_A_SUM = 1e-4


def ends_in_probabilities(model: nn.Model, sample_shape: Shape) -> bool:
    """Say whether the first output comes from a sigmoid or a softmax, with no layer after it.

    Steps without weights may follow, such as a reshape, a cast or an average.
    """
    with model._network.tracing(((model._inputs.batch, *sample_shape),)) as traced:
        graph = current().graph
    producers = graph.producers()
    from_input = set(downstream(graph, traced.inputs, through_integers=True))
    waiting = [flatten(traced.output)[0][0]]
    seen, found = set(waiting), False
    while waiting:
        node = producers[waiting.pop()]
        if node.op.name in _WEIGHTED:
            return False
        if node.op.name in _SQUASHING:
            found = True
        else:
            operands = from_input.intersection(node.reads()) - seen
            seen |= operands
            waiting += operands
    return found


def probabilities(scores: NDArray[Any], squashed: bool) -> NDArray[np.float64]:
    """Return one sample's probabilities. ``squashed`` is what `ends_in_probabilities` said."""
    values = scores.astype(np.float64)
    if values.min() >= 0:
        if squashed and values.max() <= 1 + _ROUNDING:
            return values
        if abs(values.sum() - 1) <= _ROUNDING_OF_A_SUM:
            return values
    # This also turns the result of a LogSoftmax back into its probabilities.
    softmax: NDArray[np.float64] = np.exp(values - np.logaddexp.reduce(values))
    return softmax
