"""What exporters spell out in small operators: norms, GELU, attention, embeddings and lengths.

Each becomes one step, which is quicker to plan and to run. Shapes are not known when it is found,
so its function may still decline, and then the small operators run.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import permutations
from typing import Any

import numpy as np

from nativenn import ops
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import current
from nativenn.onnx._description import Node
from nativenn.onnx._matching import Named, Pattern, Patterns
from nativenn.onnx._operators.context import RUN, literal
from nativenn.ops._movement import transposed_from

_HIDDEN = 1e30  # A key whose mask is this far below another's has no weight at all.


def _number(value: Any, like: Any) -> float | None:
    """Return a known value that is one number, and adds no axes to another."""
    array = RUN.get().decided(value) if value.size == 1 and value.ndim <= like.ndim else None
    return None if array is None else float(array.item())


def _layer_norm(nodes: Sequence[Node], x: Any, eps: Any, **others: Any) -> Any:
    axes = [RUN.get().known(others.pop(key)).tolist() for key in ("axes", "same_axes")]
    last = all(each in ([-1], [x.ndim - 1]) for each in axes)
    kept = all(node.attributes.get("keepdims", 1) for node in nodes)
    fits = all(vector.shape == x.shape[-1:] for vector in others.values())
    if not (last and kept and fits and x.size and x.dtype.kind == "f"):
        return None
    number = _number(eps, x)
    vectors = {key: RUN.get().tensor(vector) for key, vector in others.items()}
    return (
        ops.layer_norm(RUN.get().tensor(x), **vectors, eps=number)
        if number and number > 0
        else None
    )


def _gelu(nodes: Sequence[Node], x: Any, approximate: str = "none") -> Any:
    return ops.gelu(RUN.get().tensor(x), approximate) if x.ndim and x.dtype.kind == "f" else None


def _attention(
    nodes: Sequence[Node], q: Any, keys: Any, v: Any, mask: Any = None, **scaling: Any
) -> Any:
    given = {node.op: node.attributes for node in nodes}
    axes = {given["Softmax"].get("axis", -1), given.get("Flatten", {"axis": -1}).get("axis", 1)}
    if not (axes <= {-1, q.ndim - 1} and q.ndim == keys.ndim == v.ndim and q.ndim in (3, 4)):
        return None
    scores = (*q.shape[:-1], keys.shape[-1])
    if not (q.shape[:-2] == keys.shape[:-2] == v.shape[:-2] and q.size and v.size):
        return None
    if q.dtype.kind != "f" or (
        mask is not None and np.broadcast_shapes(mask.shape, scores) != scores
    ):
        return None
    factor, divisor = (_number(scaling[k], q) if k in scaling else 1 for k in ("factor", "divisor"))
    (q, q_factor), (keys, k_factor) = _unscaled(q), _unscaled(keys)
    if not (factor and divisor and math.isfinite(scale := q_factor * k_factor * factor / divisor)):
        return None
    heads = (t[None] if t.ndim == 3 else t for t in (q, _swapped(keys), RUN.get().tensor(v)))
    mask = None if mask is None else RUN.get().once(_plain_mask, RUN.get().tensor(mask))
    y = ops.attention(*heads, mask=mask, scale=scale)
    return y.reshape(*scores[:-1], v.shape[-1])


def _behind(t: Tensor, name: str) -> tuple[Any, ...]:
    """Return the inputs of the node that made ``t``, if that is of this operation."""
    node = current().producers[t]
    return node.inputs if node.op.name == name else ()


def _unscaled(value: Any) -> tuple[Tensor, float]:
    """Return a tensor and the constant that it was multiplied by, or else itself and 1."""
    t = RUN.get().tensor(value)
    for x, factor in permutations(_behind(t, "multiply"), 2):
        if (number := literal(factor)) is not None and number.size == 1 and x.shape == t.shape:
            return x, number.item()
    return t, 1.0


def _swapped(keys: Tensor) -> Any:
    """Return ``keys.mT``. An exporter may have joined the batch and the heads to transpose them."""
    for joined in _behind(keys, "reshape"):
        before, axes = transposed_from(joined)
        if axes == (0, 2, 1) and joined.shape[1:] == keys.shape[-2:]:
            (whole,) = _behind(before, "reshape") or (before,)
            return whole.reshape(*keys.shape[:-2], *before.shape[1:])
    return keys.mT


def _plain_mask(mask: Tensor) -> Any:
    """Return no mask for one of zeros, and else ``-inf`` for the lowest float, which is skipped."""
    if (known := RUN.get().decided(mask)) is not None and not known.any():
        return None
    if not mask.ndim or mask.shape[-3:-2] not in ((), (1,)):
        return mask
    return ops.where(mask < mask.max(-1, keepdims=True) - _HIDDEN, -math.inf, mask)


def _embedding(nodes: Sequence[Node], ids: Any, classes: Any, table: Any) -> Any:
    """The product of one-hot rows and a table, where an id outside the table gives zeros."""
    classes, count = literal(classes), len(table)
    if classes is None or not classes.shape[-1:] == (classes.size,) == (count,):
        return None
    fits = ids.dtype.kind == "i" and ids.shape[-1:] == (1,) and classes.ndim <= ids.ndim
    if not (fits and table.ndim == 2 and table.dtype.kind == "f" and count):
        return None
    if not np.array_equal(classes.ravel(), np.arange(count)) or count > np.iinfo(ids.dtype).max:
        return None
    ids, table = RUN.get().tensor(ids), RUN.get().tensor(table)
    nearest = ops.minimum(ops.maximum(ids, 0), count - 1)
    return ops.where(nearest == ids, ops.take(table, nearest[..., 0], axis=0), 0)


def _length(nodes: Sequence[Node], x: Any, axis: Any, added: Any) -> Any:
    if type(axis) is Tensor or type(added) is Tensor or axis.ndim or added.tolist() != [0]:
        return None
    plain = nodes[1].attributes.get("axis", 0) == 0 and -x.ndim <= axis.item() < x.ndim
    return np.array([x.shape[axis.item()]], np.int64) if plain else None


_CENTRED = ("Sub", "x", ("ReduceMean", "x", "axes"))
_VARIANCE = ("ReduceMean", [("Pow", _CENTRED, 2), ("Mul", _CENTRED, _CENTRED)], "same_axes")
_STANDARD = ("Div", _CENTRED, ("Sqrt", ("Add", _VARIANCE, "eps")))

_TWICE_CHANCE = ("Add", ("Erf", [("Div", "x", 2**0.5), ("Mul", "x", 0.5**0.5)]), 1)
_CUBIC = [
    ("Mul", [("Pow", "x", 3), ("Mul", "x", ("Mul", "x", "x"))], 0.044715),
    ("Mul", "x", ("Mul", "x", ("Mul", "x", 0.044715))),
]
_TWICE_BY_TANH = ("Add", ("Tanh", ("Mul", ("Add", "x", _CUBIC), (2 / math.pi) ** 0.5)), 1)

_PRODUCT = ("MatMul", "q", "keys")
_SCALED = [("Div", _PRODUCT, "divisor"), ("Mul", _PRODUCT, "factor"), _PRODUCT]
_SCORES = [("Add", _SCALED, "mask"), *_SCALED]
_SOFTMAX = [
    ("Softmax", _SCORES),
    ("Reshape", ("Softmax", ("Flatten", Named("_scores", _SCORES))), ("Shape", "_scores")),
]
_GUARDED = ("Where", ("IsNaN", Named("_weights", _SOFTMAX)), 0, "_weights")


def _half_x_times(other: Pattern, function: Any) -> Patterns:
    orders = ("x", other, 0.5), ("x", 0.5, other), (other, 0.5, "x")
    return [(("Mul", ("Mul", a, b), c), function) for a, b, c in orders]


PATTERNS: Patterns = [
    (("Add", ("Mul", _STANDARD, "weight"), "bias"), _layer_norm),
    (_STANDARD, _layer_norm),
    *_half_x_times(_TWICE_CHANCE, _gelu),
    *_half_x_times(_TWICE_BY_TANH, partial(_gelu, approximate="tanh")),
    (("MatMul", ("Cast", ("Equal", "ids", "classes")), "table"), _embedding),
    (("MatMul", [_GUARDED, *_SOFTMAX], "v"), _attention),
    (("Unsqueeze", ("Gather", ("Shape", "x"), "axis"), "added"), _length),
]
