"""The axes along which each operation works index by index, which can hold a batch's rows.

They are labelled as in ``einsum``. If an input's axis and a result's have the same label, index
``i`` of the result reads only index ``i`` of the input. An axis that is labelled ``None``, or not
at all, may be read across.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nativenn._graph.node import Node
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import operation
from nativenn.ops._indexing import checked_indices, flat_positions

Labels = Sequence[Hashable]
Labelling = tuple[Sequence[Labels], Sequence[Labels]]
"""The labels of each input, and of each result."""

# Shapes and arrays are compared elsewhere, and the other options are new objects in each trace.
_NOT_SETTINGS = ("shape", "spec", "array", "backward", "owner", "specs")
_ELEMENTWISE = ("astype", "copy", "map_on_host", "requantize")


class RowStep(NamedTuple):
    """A node, with the values that its results are made of."""

    node: Node
    inputs: Sequence[Tensor | None]
    settings: Mapping[str, Any]
    """The options, which must not depend on the number of rows."""
    input_labels: Sequence[Labels]
    output_labels: Sequence[Labels]
    broadcasts: bool = False
    indices: NDArray[Any] | None = None
    """Those of a ``take``, if they follow from constants. They are then not among its inputs."""


@operation(several=True)
def by_row(*inputs: Tensor, specs: Sequence[Spec], condition: Hashable) -> Sequence[Spec]:
    """Stands for work that keeps the rows apart, in any traces whose ``condition`` is equal."""
    return specs


def step_of(node: Node, producers: Mapping[Tensor, Node]) -> RowStep:
    """Describe a node of a trace."""
    name = node.op.name
    settings = {key: value for key, value in node.options.items() if key not in _NOT_SETTINGS}
    if name == "passing":  # Its other inputs serve its gradient.
        return RowStep(node, node.inputs[:1], {}, *_broadcasting(node))
    if _is_elementwise(node):
        if settings.get("function") is np.broadcast_to:
            settings = {}
        return RowStep(node, node.inputs, settings, *_broadcasting(node), broadcasts=True)
    if name == "take":
        positions = producers[node.inputs[1]]
        if positions.options.get("function") is flat_positions:
            return _take_along_axis(node, positions, producers)
    if name in ("attention", "ragged_attention"):
        heads = settings["heads"]
        settings = {"heads": (heads.scale, heads.causal, heads.dropout, heads.interleaved)}
    return RowStep(node, node.inputs, settings, *_LABELLINGS.get(name, _unknown)(node))


def _is_elementwise(node: Node) -> bool:
    if node.op.name != "numpy":
        return node.op.elementwise or node.op.name in _ELEMENTWISE
    function = node.options["function"]
    if isinstance(function, np.ufunc):
        return function.signature is None
    return function in (np.where, np.broadcast_to, checked_indices)


def _take_along_axis(node: Node, positions: Node, producers: Mapping[Tensor, Node]) -> RowStep:
    """`ops.take_along_axis` flattens its data and its indices. This step sees through both."""
    shape, axis = positions.options["options"]
    x, indices = node.inputs[0], positions.inputs[0]
    if x.shape != shape:
        x = producers[x].inputs[0]
    every = range(len(shape))
    return RowStep(node, (x, indices), {"axis": axis}, [_but(every, axis), every], [every])


def _but(labels: Labels, axis: int) -> Labels:
    return [None if i == axis else label for i, label in enumerate(labels)]


def _unknown(node: Node) -> Labelling:
    return [], []


def _broadcasting(node: Node) -> Labelling:
    def from_the_end(t: Tensor) -> Labels:
        return range(-t.ndim, 0)

    return [from_the_end(t) for t in node.inputs], [from_the_end(t) for t in node.outputs]


def _along_axis(node: Node) -> Labelling:
    """All axes but one stay as they are. A reduction drops that one."""
    axis, rank = node.options["axis"], node.inputs[0].ndim
    labels = _but(range(rank), axis)
    reduced = [label for label in labels if label is not None]
    return [labels] * len(node.inputs), [
        labels if t.ndim == rank else reduced for t in node.outputs
    ]


def _along_last_axis(node: Node) -> Labelling:
    labels = range(node.inputs[0].ndim - 1)
    return [labels], [labels]


def _after_residual(node: Node) -> Labelling:
    """The first input is a residual, which only a pass fills in."""
    labels = range(node.inputs[1].ndim - 1 if node.op.name == "integer_linear" else 1)
    return [[], labels], [labels]


def _by_sample(node: Node) -> Labelling:
    return [[0]], [[0]]


def _all_by_sample(node: Node) -> Labelling:
    return [[0]] * len(node.inputs), [[0]] * len(node.outputs)


def _row_of_stack(node: Node) -> Labelling:
    labels = range(node.outputs[0].ndim)
    return [[None, *labels]], [labels]


def _stack_of_rows(node: Node) -> Labelling:
    labels = range(node.inputs[0].ndim)
    return [labels], [[None, *labels]]


def _transpose(node: Node) -> Labelling:
    return [range(node.inputs[0].ndim)], [node.options["axes"]]


def _slice(node: Node) -> Labelling:
    (x,), (y,) = node.inputs, node.outputs
    axes = zip(x.shape, y.shape, node.options["steps"], strict=True)
    labels = [i if (old, step) == (new, 1) else None for i, (old, new, step) in enumerate(axes)]
    return [labels], [labels]


def _update_slice(node: Node) -> Labelling:
    labels = _but(range(node.inputs[0].ndim), node.options["axis"])
    return [labels, labels, []], [labels]


def _take(node: Node) -> Labelling:
    (x, indices), axis = node.inputs, node.options["axis"]
    data, picked = _but(range(x.ndim), axis), range(-indices.ndim, 0)
    return [data, picked], [[*data[:axis], *picked, *data[axis + 1 :]]]


def _matmul(node: Node) -> Labelling:
    a, b = node.inputs
    left = [None, "row"] if node.options["trans_a"] else ["row", None]
    right = ["column", None] if node.options["trans_b"] else [None, "column"]
    stack = range(a.ndim - 2)
    return [[*stack, *left], [*range(b.ndim - 2), *right]], [[*stack, "row", "column"]]


def _attention(node: Node) -> Labelling:
    q, k = node.inputs[:2]
    axis = 2 if node.options["heads"].interleaved else 1
    # Attention over three axes is traced as one sample, with the rows for its heads.
    labels: list[Hashable] = ["sample", None, None]
    if q.shape[axis] == k.shape[axis]:
        labels[axis] = "head"
    both = ["sample", "head"]
    if node.op.name == "ragged_attention":
        return [labels, labels, labels, both, ["sample"]], [labels, both]
    return [labels, labels, labels, both], [labels, both]


def _recurrent(node: Node) -> Labelling:
    """Time comes first. The inputs are x, the weights, the first states and the lengths."""
    steps, state = [None, "sample"], ["sample"]
    states = len(node.outputs) - 2
    weights: list[Labels] = [[]] * (len(node.inputs) - states - 2)
    return [steps, *weights, *[state] * (states + 1)], [steps, *[state] * states, [None, *steps]]


_LABELLINGS: dict[str, Callable[[Node], Labelling]] = {
    **dict.fromkeys(("reduce_sum", "reduce_max", "reduce_min", "argmax", "cumsum"), _along_axis),
    **dict.fromkeys(("softmax", "log_softmax", "softmax_grad", "log_softmax_grad"), _along_axis),
    **dict.fromkeys(
        ("concat", "split", "sorted_positions", "reduce_prod", "cumprod", "dft"), _along_axis
    ),
    **dict.fromkeys(("linear", "layer_norm", "rms_norm"), _along_last_axis),
    **dict.fromkeys(("conv", "conv_transpose", "max_pool", "avg_pool"), _by_sample),
    **dict.fromkeys(("batch_norm", "group_norm", "interpolate", "reframe"), _by_sample),
    **dict.fromkeys(("slice", "place"), _slice),
    **dict.fromkeys(("lstm", "gru"), _recurrent),
    **dict.fromkeys(("integer_linear", "integer_conv"), _after_residual),
    "bias_add": _by_sample,
    "by_row": _all_by_sample,
    "row_of_stack": _row_of_stack,
    "stack_of_rows": _stack_of_rows,
    "transpose": _transpose,
    "take": _take,
    "matmul": _matmul,
    "attention": _attention,
    "ragged_attention": _attention,
    "update_slice": _update_slice,
    "forward": _by_sample,  # A custom layer's Python cannot be read, and its contract is by sample.
}
