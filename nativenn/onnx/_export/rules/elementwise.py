"""Arithmetic, element-wise functions and reductions."""

import math
from functools import partial
from typing import Any

import numpy as np

from nativenn._arguments import INT64
from nativenn._lengths import Length
from nativenn.onnx._export.builder import Builder, Symbol
from nativenn.onnx._export.rules.table import BROADCASTS, RULES, axes_of, rule
from nativenn.ops._base import BOOL
from nativenn.traits._functions import FUNCTIONS


def _work_type(b: Builder) -> np.dtype[Any]:
    """Return the type to compute the result in. Runtimes have few kernels for small integers."""
    return b.result.dtype if b.result.dtype.kind == "f" else INT64


def _plain(op: str, b: Builder, *operands: Any, **attributes: Any) -> str:
    work = _work_type(b)
    return b.cast(b(op, *(b.typed(x, work) for x in operands), **attributes), work, b.result.dtype)


def _rounding(op: str, b: Builder, x: Any) -> str:
    return b(op, b.typed(x)) if b.result.dtype.kind == "f" else b.typed(x)


def _comparison(op: str, b: Builder, *operands: Any) -> str:
    work = b.widest(*operands)
    return b.cast(b(op, *(b.typed(x, work) for x in operands)), BOOL, b.result.dtype)


def _logical(op: str, b: Builder, *operands: Any) -> str:
    return b(op if b.result.dtype == BOOL else f"Bitwise{op}", *map(b.typed, operands))


# A function of the traits' table is ONNX's operator of that name, unless another rule follows.
_FORMULAS = ("softplus", "tan", "asin", "acos", "sinh", "cosh", "asinh", "acosh", "atanh")
_OPERATORS = {name: name.capitalize() for name in (*FUNCTIONS, *_FORMULAS)}
_OPERATORS |= {"subtract": "Sub", "multiply": "Mul", "divide": "Div", "power": "Pow"}
_OPERATORS |= {"negative": "Neg", "maximum": "Max", "minimum": "Min", "remainder": "Mod"}
RULES |= {name: partial(_plain, op) for name, op in _OPERATORS.items()}
RULES |= {op.lower(): partial(_rounding, op) for op in ("Floor", "Ceil", "Round")}

RULES |= {
    "less": partial(_comparison, "Less"),
    "less_equal": partial(_comparison, "LessOrEqual"),
    "greater": partial(_comparison, "Greater"),
    "greater_equal": partial(_comparison, "GreaterOrEqual"),
    "equal": partial(_comparison, "Equal"),
    "not_equal": lambda b, *operands: b("Not", _comparison("Equal", b, *operands)),
    "bitwise_and": partial(_logical, "And"),
    "bitwise_or": partial(_logical, "Or"),
    "invert": partial(_logical, "Not"),
    "hard_swish": partial(_plain, "HardSwish"),
    "elu": lambda b, x, alpha: _plain("Elu", b, x, alpha=alpha),
    "leaky_relu": lambda b, x, slope: _plain("LeakyRelu", b, x, alpha=slope),
    "hard_sigmoid": lambda b, x: _plain("HardSigmoid", b, x, alpha=1 / 6, beta=0.5),
    "gelu": lambda b, x, approximate="none": _plain("Gelu", b, x, approximate=approximate),
    "astype": lambda b, x, dtype, of_mask=False: b.typed(x),
    "constant": lambda b, array: b.typed(array),
    "passing": lambda b, x: x,
    "copy": lambda b, x, shape: b("Expand", x, list(shape)),
    "in_range": lambda b, what, values, *limits: b.typed(values),
}

_BROADCASTING = (
    *("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "power", "maximum"),
    *("minimum", "less", "less_equal", "greater", "greater_equal", "equal", "not_equal"),
    *("bitwise_and", "bitwise_or", "where", "clip"),
)
BROADCASTS |= dict.fromkeys(_BROADCASTING, lambda *given: [x for x in given if x is not None])


@rule
def floor_divide(b: Builder, x: Any, y: Any) -> str:
    x, y = b.typed(x, INT64), b.typed(y, INT64)
    return b.cast(b("Div", b("Sub", x, b("Mod", x, y)), y), INT64, b.result.dtype)


@rule
def where(b: Builder, condition: Any, x: Any, y: Any) -> str:
    work = _work_type(b)
    chosen = b("Where", b.typed(condition, BOOL), b.typed(x, work), b.typed(y, work))
    return b.cast(chosen, work, b.result.dtype)


@rule
def clip(b: Builder, x: Any, low: Any, high: Any) -> str:
    work = _work_type(b)
    limits = [None if limit is None else b.symbol(limit, work) for limit in (low, high)]
    y = b.typed(x, work)
    if not any(limit and limit.ndim for limit in limits):
        return b.cast(b("Clip", y, *limits), work, b.result.dtype)
    for op, limit in zip(("Max", "Min"), limits, strict=True):
        y = b(op, y, limit) if limit else y
    return b.cast(y, work, b.result.dtype)


@rule
def log1p(b: Builder, x: Any) -> str:
    """``log(1 + x)``, corrected by what the sum has kept of ``x``."""
    x, one = b.typed(x), b.typed(1)
    whole = b("Add", one, x)
    log, kept = b("Log", whole), b("Sub", whole, one)
    corrected = b("Where", b("Equal", whole, one), x, b("Mul", log, b("Div", x, kept)))
    return b("Where", b("Equal", kept, x), log, corrected)


@rule
def expm1(b: Builder, x: Any) -> str:
    """``tanh(x / 2) * (exp(x) + 1)``, in which nothing cancels."""
    x = b.typed(x)
    return b("Mul", b("Tanh", b("Mul", x, b.typed(0.5))), b("Add", b("Exp", x), b.typed(1)))


# These operations occur in a model that takes a gradient within its `forward`.


@rule
def relu_grad(b: Builder, y: Symbol, d: Symbol, **_: Any) -> str:
    return b("Where", b("Greater", y, b.typed(0)), d, b.typed(0))


@rule
def sigmoid_grad(b: Builder, y: Symbol, d: Symbol, **_: Any) -> str:
    return b("Mul", d, b("Mul", y, b("Sub", b.typed(1), y)))


@rule
def tanh_grad(b: Builder, y: Symbol, d: Symbol, **_: Any) -> str:
    return b("Mul", d, b("Sub", b.typed(1), b("Mul", y, y)))


@rule
def gelu_grad(b: Builder, x: Symbol, d: Symbol) -> str:
    chance = b("Mul", b("Add", b("Erf", b("Mul", x, b.typed(0.5**0.5))), b.typed(1)), b.typed(0.5))
    bell = b("Exp", b("Mul", b("Mul", x, x), b.typed(-0.5)))
    slope = b("Add", chance, b("Mul", b("Mul", x, bell), b.typed((2 * math.pi) ** -0.5)))
    return b("Mul", d, slope)


def _reduction(op: str, b: Builder, x: Any, axis: Any, keepdims: bool = False) -> str:
    work = _work_type(b)
    x = b.symbol(x, work)
    axes = axes_of(x, axis)
    return b.cast(b(op, x, axes, keepdims=int(keepdims)) if axes else x.name, work, b.result.dtype)


for _name in ("Sum", "Max", "Min", "Prod", "LogSumExp"):
    RULES[_name.lower()] = partial(_reduction, f"Reduce{_name}")


@rule
def mean(b: Builder, x: Any, axis: Any, keepdims: bool) -> str:
    """The mean of an empty slice is NaN, which ``ReduceMean`` does not promise."""
    x = b.symbol(x)
    lengths = [x.shape[i] for i in axes_of(x, axis)]
    if not any(map(_is_clamped, lengths)):
        return _reduction("ReduceMean", b, x, axis, keepdims)
    return b("Div", _reduction("ReduceSum", b, x, axis, keepdims), b.typed(math.prod(lengths)))


def _is_clamped(length: Any) -> bool:
    if not isinstance(length, Length):
        return False
    op, *operands = length.formula
    return op in ("min", "max") or any(map(_is_clamped, operands))


@rule
def bias_grad(b: Builder, d: Symbol, axis: int) -> str:
    return _reduction("ReduceSum", b, d, [i for i in range(d.ndim) if i != axis])


@rule
def argmax(b: Builder, x: Any, axis: Any, keepdims: bool) -> str:
    x = b.symbol(x, b.widest(x))
    if axis is not None:
        return b("ArgMax", x, axis=axis, keepdims=int(keepdims))
    return b("Reshape", b("ArgMax", b("Reshape", x, [-1])), [1] * b.result.ndim)


@rule
def cumsum(b: Builder, x: Any, axis: Any) -> str:
    work = _work_type(b)
    x = b.typed(x, work)
    if axis is None:
        x, axis = b("Reshape", x, [-1]), 0
    sums = b("CumSum", x, b.typed(axis, INT64))
    return b.cast(sums, work, b.result.dtype)


@rule
def dft(b: Builder, x: Any, axis: int, inverse: bool) -> str:
    x = b.symbol(x)
    return b("DFT", x, None, b.typed(axis % x.ndim, INT64), inverse=int(inverse))


@rule
def einsum(b: Builder, equation: str, *operands: Any) -> str:
    return _plain("Einsum", b, *operands, equation=equation.replace(" ", ""))
