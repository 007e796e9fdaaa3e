"""What exporters spell out in small operators: norms, activations, attention and the like.

Each becomes one step, which is quicker to plan and to run. Shapes are not known when a pattern is
found, so its function may still return ``None``, and then the small operators run.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import permutations

import numpy as np

from nativenn import ops
from nativenn._arguments import INT64, broadcast_shape
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import current
from nativenn.onnx._description import HALVES, TYPES, OnnxNode
from nativenn.onnx._matching import Named, Pattern, Patterns
from nativenn.onnx._operators.activations import LogSoftmax
from nativenn.onnx._operators.attention import plain_mask
from nativenn.onnx._operators.context import RUN, literal
from nativenn.onnx._operators.integer_products import SCALED_PRODUCTS
from nativenn.onnx._operators.length_arrays import array_of
from nativenn.onnx._operators.table import Value, are_arrays, integers, is_float
from nativenn.ops._movement import transposed_from

# A factor up to this, or down to its inverse, may move across a product. Moving a more extreme one
# could let the product overflow or vanish.
_MOVABLE = 2.0**16


def _known_number(value: Value, like: Value) -> float | None:
    """Return a known value that is one number, unless it would add axes to ``like``."""
    if value.size != 1 or value.ndim > like.ndim:
        return None
    array = RUN.get().constant(value)
    return None if array is None else float(array.item())


def _is_movable(factor: float) -> bool:
    return 1 / _MOVABLE <= abs(factor) <= _MOVABLE


def _layer_norm(
    nodes: Sequence[OnnxNode], x: Value, eps: Value, axes: Value, same_axes: Value, **vectors: Value
) -> Tensor | None:
    run = RUN.get()
    over_last_axis = all(integers(run.known(a)) in ([-1], [x.ndim - 1]) for a in (axes, same_axes))
    keeps_axes = all(node.attributes.get("keepdims", 1) for node in nodes)
    vectors_fit = all(vector.shape == x.shape[-1:] for vector in vectors.values())
    if not (over_last_axis and keeps_axes and vectors_fit and x.size and is_float(x)):
        return None
    number = _known_number(eps, x)
    if number is None or not number > 0:
        return None
    tensors = {key: run.tensor(vector) for key, vector in vectors.items()}
    y: Tensor = ops.layer_norm(run.tensor(x), **tensors, eps=number)
    return y


def _rms_norm(
    nodes: Sequence[OnnxNode], x: Value, eps: Value, axes: Value, weight: Value = None
) -> Tensor | None:
    run = RUN.get()
    over_last_axis = integers(run.known(axes)) in ([-1], [x.ndim - 1])
    keeps_axes = all(node.attributes.get("keepdims", 1) for node in nodes)
    casts = [TYPES[node.attributes["to"]] for node in nodes if node.op == "Cast"]
    keeps_type = all(kind not in HALVES and run.type_for(kind) == x.dtype for kind in casts)
    if not (over_last_axis and keeps_axes and keeps_type and x.size and is_float(x)):
        return None
    number = _known_number(eps, x)
    if number is None or not number > 0:
        return None
    x, weight = run.tensor(x), None if weight is None else run.tensor(weight)
    is_vector = weight is None or (weight.ndim == 1 and weight.size == x.shape[-1])
    y: Tensor = ops.rms_norm(x, weight if is_vector else None, eps=number)
    return y if is_vector else y * weight


def _gelu(nodes: Sequence[OnnxNode], x: Value, approximate: str = "none") -> Tensor | None:
    # A constant of shape (1,) would give a scalar an axis.
    if not (x.ndim and is_float(x)):
        return None
    y: Tensor = ops.gelu(RUN.get().tensor(x), approximate)
    return y


def _hard_swish(nodes: Sequence[OnnxNode], x: Value) -> Tensor | None:
    """A division would take as long as all the other steps together."""
    if not (x.ndim and is_float(x)):
        return None
    x = RUN.get().tensor(x)
    y: Tensor = x * ops.clip(x + 3, 0, 6) * (1 / 6)
    return y


def _log_softmax(
    nodes: Sequence[OnnxNode], x: Value, axes: Value, same_axes: Value
) -> Tensor | None:
    """The logarithm of a rounded sum would lose the largest class's distance from 0."""
    run = RUN.get()
    over, summed = integers(run.known(axes)), integers(run.known(same_axes))
    keeps_axes = all(node.attributes.get("keepdims", 1) for node in nodes)
    if not (over == summed and len(over) == 1 and keeps_axes and x.size and is_float(x)):
        return None
    y: Tensor = LogSoftmax(run.tensor(x), axis=over[0])
    return y


def _attention(
    nodes: Sequence[OnnxNode], q: Value, keys: Value, v: Value, mask: Value = None, **scaling: Value
) -> Tensor | None:
    """``keys`` is transposed, and ``scaling`` may hold a ``factor`` or a ``divisor``."""
    run, attributes = RUN.get(), {node.op: node.attributes for node in nodes}
    axes = {attributes["Softmax"].get("axis", -1)}
    if "Flatten" in attributes:
        axes.add(attributes["Flatten"].get("axis", 1))
    if not (axes <= {-1, q.ndim - 1} and q.ndim == keys.ndim == v.ndim and q.ndim in (3, 4)):
        return None
    if not (q.shape[:-2] == keys.shape[:-2] == v.shape[:-2] and q.size and v.size and is_float(q)):
        return None
    scores = (*q.shape[:-1], keys.shape[-1])
    if mask is not None and broadcast_shape("its mask", mask.shape, scores) != scores:
        return None
    numbers = {key: _known_number(value, q) for key, value in scaling.items()}
    factor, divisor = numbers.get("factor", 1.0), numbers.get("divisor", 1.0)
    if factor is None or divisor is None or not (_is_movable(factor) and _is_movable(divisor)):
        return None
    q, q_factor = _unscaled(run.tensor(q))
    keys, k_factor = _unscaled(run.tensor(keys))
    k, v = _swapped(keys), run.tensor(v)
    fewer_k, fewer_v = _unrepeated(k), _unrepeated(v)
    if fewer_k.shape[:2] == fewer_v.shape[:2]:
        k, v = fewer_k, fewer_v
    heads = [t[None] if t.ndim == 3 else t for t in (q, k, v)]
    if mask is not None:
        mask = run.once(plain_mask, run.tensor(mask))
    if mask is not None and "IsNaN" not in attributes:
        mask = run.once(_with_nan_where_blind, mask)
    y: Tensor = ops.attention(*heads, mask=mask, scale=q_factor * k_factor * factor / divisor)
    return y.reshape(*scores[:-1], v.shape[-1])


def _behind(t: Tensor, name: str) -> tuple[Tensor, ...]:
    """Return the inputs of the node that made ``t``, if that is of this operation."""
    node = current().producers[t]
    return node.inputs if node.op.name == name else ()


def _unscaled(t: Tensor) -> tuple[Tensor, float]:
    """Return a tensor and the constant that it was multiplied by, or else itself and 1."""
    for x, factor in permutations(_behind(t, "multiply"), 2):
        array = literal(factor)
        is_number = array is not None and array.size == 1 and x.shape == t.shape
        if is_number and _is_movable(array.item()):
            return x, array.item()
    return t, 1.0


def _swapped(keys: Tensor) -> Tensor:
    """Return ``keys.mT``. An exporter may have joined the batch and the heads to transpose them."""
    for joined in _behind(keys, "reshape"):
        before, axes = transposed_from(joined)
        if axes == (0, 2, 1) and joined.shape[1:] == keys.shape[-2:]:
            (whole,) = _behind(before, "reshape") or (before,)
            return whole.reshape(*keys.shape[:-2], *before.shape[1:])
    return keys.mT


def _unrepeated(t: Tensor) -> Tensor:
    """Return keys or values from before each head was repeated for its group of queries."""
    for copies in _behind(t, "reshape") if t.ndim == 4 else ():
        for source in _behind(copies, "copy"):
            if copies.ndim != 5 or source.ndim != 5:
                continue
            batch, groups, _, length, width = copies.shape
            is_one_each = source.shape == (batch, groups, 1, length, width)
            if is_one_each and (t.shape[0], *t.shape[2:]) == (batch, length, width):
                return source.reshape(batch, groups, length, width)
    return t


def _with_nan_where_blind(mask: Tensor) -> Tensor:
    """`Softmax` gives NaN for a query that sees no key, where `ops.attention` would give zeros."""
    highest = mask.max(-1, keepdims=True) if mask.ndim else mask
    marked: Tensor = ops.where(highest == -math.inf, math.nan, mask)
    return marked


def _embedding(
    nodes: Sequence[OnnxNode], ids: Value, classes: Value, table: Value
) -> Tensor | None:
    """The product of one-hot rows and a table, where an id outside the table gives zeros."""
    classes, count = literal(classes), table.shape[0]
    if classes is None or not classes.shape[-1:] == (classes.size,) == (count,):
        return None
    ids_fit = ids.dtype.kind == "i" and ids.shape[-1:] == (1,) and classes.ndim <= ids.ndim
    if not (ids_fit and table.ndim == 2 and is_float(table) and count):
        return None
    if not np.array_equal(classes.ravel(), np.arange(count)) or count > np.iinfo(ids.dtype).max:
        return None
    ids, table = RUN.get().tensor(ids), RUN.get().tensor(table)
    nearest = ops.minimum(ops.maximum(ids, 0), count - 1)
    rows: Tensor = ops.where(nearest == ids, ops.take(table, nearest[..., 0], axis=0), 0)
    return rows


def _length(nodes: Sequence[OnnxNode], x: Value, axis: Value, added: Value) -> Value:
    """One entry of a shape, as a vector."""
    if not are_arrays(axis, added) or axis.ndim or added.tolist() != [0]:
        return None
    gather = nodes[1]
    if gather.attributes.get("axis", 0) != 0 or not -x.ndim <= axis.item() < x.ndim:
        return None
    return array_of([x.shape[axis.item()]], (1,), INT64)


_CENTRED = ("Sub", "x", ("ReduceMean", "x", "axes"))
_VARIANCE = ("ReduceMean", [("Pow", _CENTRED, 2), ("Mul", _CENTRED, _CENTRED)], "same_axes")
_STANDARD = ("Div", _CENTRED, ("Sqrt", ("Add", _VARIANCE, "eps")))

_MEAN_SQUARE = ("ReduceMean", [("Pow", "x", 2), ("Mul", "x", "x")], "axes")
_ROOT = ("Sqrt", ("Add", _MEAN_SQUARE, "eps"))
_OVER_ROOT = [("Mul", "x", [("Div", 1, _ROOT), ("Reciprocal", _ROOT)]), ("Div", "x", _ROOT)]

_TWICE_CHANCE = ("Add", ("Erf", [("Div", "x", 2**0.5), ("Mul", "x", 0.5**0.5)]), 1)
_CUBIC = [
    ("Mul", [("Pow", "x", 3), ("Mul", "x", ("Mul", "x", "x"))], 0.044715),
    ("Mul", "x", ("Mul", "x", ("Mul", "x", 0.044715))),
]
_TWICE_BY_TANH = ("Add", ("Tanh", ("Mul", ("Add", "x", _CUBIC), (2 / math.pi) ** 0.5)), 1)

_SHIFTED = Named("_shifted", ("Sub", "x", ("ReduceMax", "x", "axes")))
_LOG_SUM = ("Log", ("ReduceSum", ("Exp", "_shifted"), "same_axes"))

_PRODUCT = ("MatMul", "q", "keys")
_SCALED = [("Div", _PRODUCT, "divisor"), ("Mul", _PRODUCT, "factor"), _PRODUCT]
_SCORES = [("Add", _SCALED, "mask"), *_SCALED]
_SOFTMAX = [
    ("Softmax", _SCORES),
    ("Reshape", ("Softmax", ("Flatten", Named("_scores", _SCORES))), ("Shape", "_scores")),
]
_GUARDED = ("Where", ("IsNaN", Named("_weights", _SOFTMAX)), 0, "_weights")


def _half_x_times(other: Pattern, function: Callable[..., Tensor | None]) -> Patterns:
    orders = ("x", other, 0.5), ("x", 0.5, other), (other, 0.5, "x")
    return [(("Mul", ("Mul", a, b), c), function) for a, b, c in orders]


PATTERNS: Patterns = [
    (("Add", ("Mul", _STANDARD, "weight"), "bias"), _layer_norm),
    (_STANDARD, _layer_norm),
    (("Mul", [("Cast", _OVER_ROOT), *_OVER_ROOT], "weight"), _rms_norm),
    *((pattern, _rms_norm) for pattern in _OVER_ROOT),
    *_half_x_times(_TWICE_CHANCE, _gelu),
    *_half_x_times(_TWICE_BY_TANH, partial(_gelu, approximate="tanh")),
    (("Div", ("Mul", "x", ("Clip", ("Add", "x", 3), 0, 6)), 6), _hard_swish),
    (("Sub", _SHIFTED, _LOG_SUM), _log_softmax),
    (("MatMul", ("Cast", ("Equal", "ids", "classes")), "table"), _embedding),
    (("MatMul", [_GUARDED, *_SOFTMAX], "v"), _attention),
    (("Unsqueeze", ("Gather", ("Shape", "x"), "axis"), "added"), _length),
    *SCALED_PRODUCTS,
]
