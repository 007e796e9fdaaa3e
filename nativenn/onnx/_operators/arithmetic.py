"""Element-wise arithmetic, comparisons and types."""

from functools import reduce
from typing import Any, Literal

import numpy as np

from nativenn import ops
from nativenn._arguments import FLOAT64
from nativenn._graph.tensor import Spec
from nativenn.onnx._description import HALVES, TYPES
from nativenn.onnx._errors import UnsupportedModel
from nativenn.onnx._operators.context import RUN, literal
from nativenn.onnx._operators.table import (
    Flag,
    Outline,
    Value,
    are_arrays,
    define,
    is_float,
    map_on_host,
    on_host,
    operator,
)
from nativenn.ops._base import passing

# These read the same for tensors and for arrays.
_PLAIN: dict[str, Any] = {
    "Abs": lambda x: abs(x),
    "Add": lambda a, b: a + b,
    "And": lambda a, b: a & b,
    "BitwiseAnd": lambda a, b: a & b,
    "BitwiseNot": lambda x: ~x,
    "BitwiseOr": lambda a, b: a | b,
    "BitwiseXor": lambda a, b: (a | b) & ~(a & b),
    "Equal": lambda a, b: a == b,
    "Greater": lambda a, b: a > b,
    "GreaterOrEqual": lambda a, b: a >= b,
    "IsNaN": lambda x: x != x,
    "Less": lambda a, b: a < b,
    "LessOrEqual": lambda a, b: a <= b,
    "Max": lambda *xs: reduce(np.maximum, xs),
    "Mean": lambda *xs: reduce(np.add, xs) / len(xs),
    "Min": lambda *xs: reduce(np.minimum, xs),
    "Mul": lambda a, b: a * b,
    "Neg": lambda x: -x,
    "Not": lambda x: ~x,
    "Or": lambda a, b: a | b,
    "Sqrt": lambda x: np.sqrt(x),
    "Sub": lambda a, b: a - b,
    "Sum": lambda *xs: reduce(np.add, xs),
    "Where": lambda c, a, b: (np.where if are_arrays(c) else ops.where)(c, a, b),
    "Xor": lambda a, b: a != b,
}
for _name, _function in _PLAIN.items():
    define(_name, _function, on_arrays=True)

_NAMESAKES = "Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp Expm1 Log Log1p Sign Sin Sinh Tan"
for _name in _NAMESAKES.split():
    define(_name, getattr(ops, _name.lower()))

define("Reciprocal", lambda x: 1 / x)


@operator(on_arrays=True)
def Div(a: Value, b: Value) -> Any:
    return a / b if is_float(a) else map_on_host(_truncated_quotient, a, b)


def _truncated_quotient(a: Any, b: Any) -> Any:
    return (a - np.fmod(a, b)) // b


@operator(on_arrays=True, limit="No gradient")
def Mod(a: Value, b: Value, *, fmod: Flag = 0) -> Any:
    return map_on_host(np.fmod if fmod else np.mod, a, b)


@operator(on_arrays=True)
def BitShift(x: Value, count: Value, *, direction: Literal["LEFT", "RIGHT"]) -> Any:
    """NumPy too gives 0 or the sign for a count that is negative, or beyond the type's bits."""
    if x.dtype.kind not in "iu" or count.dtype != x.dtype:
        raise TypeError("it needs integers of one type")
    return map_on_host(np.left_shift if direction == "LEFT" else np.right_shift, x, count)


@operator(limit="Not for types of 16 bits, or to booleans")
def BitCast(x: Value, *, to: Literal[1, 2, 3, 6, 7, 11, 12, 13]) -> Any:
    dtype = np.dtype(TYPES[to])
    if dtype.itemsize != x.dtype.itemsize:
        raise UnsupportedModel(f"its input is computed as {x.dtype}, which has other bits")
    bits = on_host(np.ndarray.view, x, spec=Spec(x.shape, dtype), options=(dtype,))
    return bits.astype(RUN.get().type_for(TYPES[to]))


@operator()
def Pow(x: Value, y: Value) -> Any:
    if not is_float(x):
        return map_on_host(_integer_power, x, y)
    exponent = literal(y)
    if exponent is not None and exponent.size == 1 and y.ndim <= x.ndim:
        return x ** exponent.item()
    return x ** y.astype(x.dtype)


def _integer_power(x: Any, y: Any) -> Any:
    rounded = x.astype(np.float64) ** y
    return rounded if is_float(y) else np.where(y < 0, rounded.astype(x.dtype), x ** abs(y))


@operator()
def IsInf(x: Value, *, detect_negative: Flag = 1, detect_positive: Flag = 1) -> Any:
    # Nothing equals NaN.
    high = np.inf if detect_positive else np.nan
    low = -np.inf if detect_negative else np.nan
    return (x == high) | (x == low)


@operator()
def Clip(x: Value, low: Value = None, high: Value = None) -> Any:
    return ops.clip(x, *(None if limit is None else limit.reshape(()) for limit in (low, high)))


@operator(on_arrays=True)
def Round(x: Value) -> Any:
    return np.rint(x) if are_arrays(x) else ops.round(x)


@operator(on_arrays=True)
def Floor(x: Value) -> Any:
    return np.floor(x) if are_arrays(x) else ops.floor(x)


@operator(on_arrays=True)
def Ceil(x: Value) -> Any:
    return np.ceil(x) if are_arrays(x) else ops.ceil(x)


# Both settings apply only to types of 8 bits, which are refused.
@operator(on_arrays=True)
def Cast(
    x: Value,
    *,
    to: Literal[1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13, 16],
    saturate: int = 1,
    round_mode: str = "up",
) -> Any:
    dtype = RUN.get().type_for(TYPES[to])
    if TYPES[to] not in HALVES:
        return x.astype(dtype)
    # A detour through float32 would round twice.
    exact = x if is_float(x) else x.astype(FLOAT64)
    rounded = map_on_host(_in_half_precision, exact, options=(TYPES[to],))
    if not are_arrays(x):
        rounded = passing(rounded, exact, backward=lambda dy, exact: [None, dy])
    return rounded.astype(dtype)


def _in_half_precision(x: Any, kind: str) -> Any:
    """Round to the nearest value of that type, and keep the type of ``x``."""
    with np.errstate(over="ignore", invalid="ignore"):
        if kind == "float16":
            return x.astype(np.float16).astype(x.dtype)
        # bfloat16 has 8 significant bits, and float32's range with its subnormal numbers.
        last_bit = np.maximum(np.frexp(x)[1], np.finfo(np.float32).minexp + 1) - 8
        rounded = np.ldexp(np.rint(np.ldexp(x, -last_bit)), last_bit)
        return rounded.astype(np.float32).astype(x.dtype)


@operator(on_arrays=True)
def CastLike(x: Value, like: Outline, *, saturate: int = 1, round_mode: str = "up") -> Any:
    """`with_explicit_casts` has turned those that round to half precision into `Cast`."""
    return x.astype(like.dtype)
