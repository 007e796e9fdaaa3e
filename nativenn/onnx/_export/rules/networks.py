"""Products, norms, attention, recurrent layers, and imported graphs."""

import math
from typing import Any

import numpy as np

from nativenn._arguments import INT64
from nativenn._graph.tensor import Spec
from nativenn._lengths import fixed
from nativenn._lengths.sameness import same
from nativenn.onnx._description import widened
from nativenn.onnx._export.builder import Builder, Symbol, shape_of_operand, type_of_operand
from nativenn.onnx._export.rules.table import BROADCASTS, RULES, rule
from nativenn.onnx._interpreter import Program
from nativenn.onnx._operators.recurrent import GRU_ORDER, LSTM_ORDER, gate_rows
from nativenn.ops._base import BOOL

RULES["softmax"] = lambda b, x, axis: b("Softmax", b.typed(x), axis=axis)
RULES["log_softmax"] = lambda b, x, axis: b("LogSoftmax", b.typed(x), axis=axis)


def _swapped(b: Builder, x: Symbol) -> str:
    return b("Transpose", x, perm=[*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


@rule
def matmul(b: Builder, x: Any, y: Any, trans_a: bool = False, trans_b: bool = False) -> str:
    left = _swapped(b, x) if trans_a else b.typed(x)
    right = _swapped(b, y) if trans_b else b.typed(y)
    return b("MatMul", left, right)


BROADCASTS["matmul"] = lambda *pair: [Spec(shape_of_operand(x)[:-2], INT64) for x in pair]


@rule
def linear(b: Builder, x: Any, weight: Any, bias: Any) -> str:
    x, weight, bias = b.symbol(x), b.symbol(weight), None if bias is None else b.typed(bias)
    if x.ndim == 2:
        return b("Gemm", x, weight, bias, transB=1)
    y = b("MatMul", x, _swapped(b, weight))
    return b("Add", y, bias) if bias else y


@rule
def cross_entropy(b: Builder, logits: Any, labels: Any, ignore_index: int | None) -> str:
    logs = b("LogSoftmax", b.typed(logits), axis=1)
    if ignore_index is not None:
        targets = b.typed(labels, INT64)
        return b("NegativeLogLikelihoodLoss", logs, targets, ignore_index=int(ignore_index))
    places = b("Unsqueeze", b.typed(labels, INT64), [1])
    return b("Neg", b("ReduceMean", b("GatherElements", logs, places, axis=1), keepdims=0))


@rule
def batch_norm(b: Builder, x: Symbol, *vectors: Symbol, eps: float, training: bool) -> str:
    return b("BatchNormalization", x, *vectors[2:], *vectors[:2], epsilon=eps)


@rule
def layer_norm(b: Builder, x: Any, weight: Any, bias: Any, eps: float) -> str:
    scale = b("Expand", b.typed(1), [b.result.shape[-1]]) if weight is None else b.typed(weight)
    bias = None if bias is None else b.typed(bias)
    return b("LayerNormalization", b.typed(x), scale, bias, epsilon=eps)


@rule
def rms_norm(b: Builder, x: Any, weight: Any, eps: float) -> str:
    x = b.typed(x)
    y = b("Div", x, b("Sqrt", b("Add", b("ReduceMean", b("Mul", x, x), [-1]), b.typed(eps))))
    return y if weight is None else b("Mul", y, b.typed(weight))


@rule
def group_norm(b: Builder, x: Any, groups: int, weight: Any, bias: Any, eps: float) -> str:
    """ONNX's own operator finds the variance in one pass, which loses digits."""
    x, column = b.typed(x), [-1] + [1] * (b.result.ndim - 2)
    sets = b("Reshape", x, [0, groups, -1])
    groups = fixed(groups)
    vectors = b.typed(np.ones(groups)), b.typed(np.zeros(groups))
    y = b("Reshape", b("InstanceNormalization", sets, *vectors, epsilon=eps), b("Shape", x))
    for op, vector in ("Mul", weight), ("Add", bias):
        y = y if vector is None else b(op, y, b("Reshape", b.typed(vector), column))
    return y


@rule
def attention(
    b: Builder,
    q: Any,
    k: Any,
    v: Any,
    mask: Any,
    causal: bool,
    scale: Any,
    dropout: float,
    key_lengths: Any,
) -> str:
    q, k, v = map(b.symbol, (q, k, v))
    never, ends = b.typed(-math.inf), None
    if key_lengths is not None:
        ends = b("Unsqueeze", b.typed(key_lengths, INT64), [1, 2, 3])
        # What lies past a length may be NaN, which a weight of zero would let through.
        used = b("Less", b("Unsqueeze", b.range(0, k.shape[2]), [1]), ends)
        k, v = (Symbol(b("Where", used, t, b.typed(0)), t.dtype, t.shape) for t in (k, v))
    keys, values = _swapped(b, k), v.name
    if not same(q.shape[1], k.shape[1]):
        heads = b("Div", b.range(0, q.shape[1]), [q.shape[1] // k.shape[1]])
        keys, values = (b("Gather", t, heads, axis=1) for t in (keys, values))
    scale = q.shape[3] ** -0.5 if scale is None else scale
    scores = b("Mul", b("MatMul", q, keys), b.typed(scale))
    if mask is not None:
        if type_of_operand(mask) == BOOL:
            scores = b("Add", scores, b("Where", b.typed(mask, BOOL), b.typed(0), never))
        else:
            scores = b("Add", scores, b.typed(mask))
    if causal or key_lengths is not None:
        seen = _seen_keys(b, q.shape[2], k.shape[2], causal, ends)
        scores = b("Add", scores, b("Where", seen, b.typed(0), never))
    if mask is None and key_lengths is None and (not causal or same(q.shape[2], k.shape[2])):
        return b("MatMul", b("Softmax", scores), values)
    # A query that sees no key gives zeros, where a softmax would give NaN.
    blind, zero = b("Equal", b("ReduceMax", scores, [-1]), never), b.typed(0)
    weights = b("Softmax", b("Where", blind, zero, scores))
    return b("Where", blind, zero, b("MatMul", weights, values))


def _seen_keys(b: Builder, queries: int, keys: int, causal: bool, ends: str | None) -> str:
    """Return which keys each query sees, given where those of each sample end, if not all do."""
    if not causal:
        return b("Less", b.range(0, keys), ends)
    if ends is None:
        last = b("Unsqueeze", b.range(keys - queries, keys), [1])
    else:
        last = b("Add", ends, b("Unsqueeze", b.range(-queries, 0), [1]))
    return b("LessOrEqual", b.range(0, keys), last)


def _recurrent(
    b: Builder, op: str, order: Any, x: Symbol, tensors: Any, states: Any, lengths: Any, **rest: Any
) -> list[str]:
    hidden = tensors[1].shape[1]
    rows = b.ints(gate_rows(np.argsort(order), hidden))
    w, r, *biases = (b("Unsqueeze", b("Gather", t, rows), [0]) for t in tensors)
    steps = None if lengths is None else b.typed(lengths, "int32")
    inputs = x, w, r, b("Concat", *biases, axis=1), steps
    starts = (b("Unsqueeze", state, [0]) for state in states)
    y, *last = b.several(1 + len(states), op, *inputs, *starts, hidden_size=hidden, **rest)
    last = [b("Squeeze", state, [0]) for state in last]
    if lengths is not None:  # ONNX gives zeros for a sample without steps.
        started = b("Unsqueeze", b("Greater", lengths, b.typed(0, INT64)), [1])
        last = [b("Where", started, *pair) for pair in zip(last, states, strict=True)]
    return [b("Squeeze", y, [1]), *last]


@rule
def lstm_layer(b: Builder, *given: Any) -> list[str]:
    return _recurrent(b, "LSTM", LSTM_ORDER, *given[:-1], direction=_direction(given[-1]))


@rule
def gru_layer(b: Builder, *given: Any) -> list[str]:
    settings: dict[str, Any] = {"direction": _direction(given[-1]), "linear_before_reset": 1}
    return _recurrent(b, "GRU", GRU_ORDER, *given[:-1], **settings)


def _direction(reverse: bool) -> str:
    return "reverse" if reverse else "forward"


@rule
def onnx_graph(b: Builder, program: Program, given: dict[str, Any]) -> list[str]:
    """An imported graph's nodes are copied as they are, with new names for their values."""
    description, own = program.description, program.dtype
    ports = description.given()
    sources = {port.name: b.typed(given[port.name], widened(port.dtype)) for port in ports}
    nodes, names = b.copied(description, sources)
    b.nodes += nodes
    return [
        b.cast(names[port.name], own, b.dtype) if port.dtype == own else names[port.name]
        for port in description.outputs
    ]
