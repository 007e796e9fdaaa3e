"""The definition of each element-wise function, and broadcasting."""

import itertools
import math
import operator
from collections.abc import Callable

from nativenn.backends.reference._ieee import divide, exp, maximum, minimum, sqrt
from nativenn.backends.reference._storage import Array, Shape, store, values
from nativenn.traits import Elementwise
from nativenn.traits.broadcast import Steps


class Broadcast(Elementwise[Array]):
    def _elementwise(self, out: Array, function: str, inputs: tuple[Array, ...]) -> None:
        store(out, map(DEFINITIONS[function], *(broadcast(t, out.shape) for t in inputs)))

    def _elementwise_chain(
        self, out: tuple[Array, ...], steps: Steps, inputs: tuple[Array, ...], keep: tuple[int, ...]
    ) -> None:
        known = [broadcast(t, out[0].shape) for t in inputs]
        for function, *operands in steps:
            known.append(list(map(DEFINITIONS[function], *(known[i] for i in operands))))
        for result, number in zip(out, (-1, *keep), strict=True):
            store(result, known[number])


def broadcast(t: Array, shape: Shape) -> list[float]:
    """Return the elements of ``t``, repeated along the axes that it lacks or has once."""
    if t.shape == shape or 0 in shape:
        return values(t) if math.prod(shape) else []
    lengths = (1,) * (len(shape) - t.ndim) + t.shape
    axes = [range(n) if length > 1 else [0] * n for n, length in zip(shape, lengths, strict=True)]
    return [t.item(index[len(shape) - t.ndim :]) for index in itertools.product(*axes)]


def power(x: float, y: float) -> float:
    """As C's ``pow``, where Python would raise an error or give a complex number."""
    if -math.inf < x < 0 and math.isfinite(y) and y % 1:
        return math.nan
    try:
        return math.pow(x, y)
    except (OverflowError, ValueError):  # the second for a negative power of 0
        return math.copysign(math.inf, x) if y % 2 == 1 else math.inf


def sigmoid(x: float) -> float:
    return 1 / (1 + exp(-x)) if x >= 0 else exp(x) / (exp(x) + 1)


def relu(x: float) -> float:
    return 0.0 if x <= 0 else x


def normal_cdf(x: float) -> float:
    return math.erfc(-x / math.sqrt(2)) / 2


def gelu(x: float) -> float:
    return 0.0 if x == -math.inf else x * normal_cdf(x)


def gelu_slope(x: float) -> float:
    density = math.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    return normal_cdf(x) + (x * density if density else 0.0)


def _above(pole: float, logarithm: Callable[[float], float]) -> Callable[[float], float]:
    """Extend a logarithm to its pole and to what lies below that."""

    def extended(x: float) -> float:
        if x > pole:
            return logarithm(x)
        return -math.inf if x == pole else math.nan

    return extended


def _to_whole(rounding: Callable[[float], int]) -> Callable[[float], float]:
    """Extend a rounding to infinities and NaN, and keep the sign of a zero."""
    return lambda x: math.copysign(rounding(x), x) if math.isfinite(x) else x


DEFINITIONS: dict[str, Callable[..., float]] = {
    "copy": lambda x: x,
    "negative": operator.neg,
    "abs": abs,
    "sign": lambda x: 1.0 if x > 0 else -1.0 if x < 0 else x,
    "floor": _to_whole(math.floor),
    "round": _to_whole(round),
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": divide,
    "power": power,
    "maximum": maximum,
    "minimum": minimum,
    "less": lambda a, b: float(a < b),
    "less_equal": lambda a, b: float(a <= b),
    "equal": lambda a, b: float(a == b),
    "where": lambda c, a, b: b if c == 0 else a,
    "sqrt": sqrt,
    "exp": exp,
    "expm1": lambda x: exp(x) if x > 700 else math.expm1(x),
    "log": _above(0, math.log),
    "log1p": _above(-1, math.log1p),
    "sin": lambda x: math.nan if math.isinf(x) else math.sin(x),
    "cos": lambda x: math.nan if math.isinf(x) else math.cos(x),
    "atan": math.atan,
    "erf": math.erf,
    "gelu": gelu,
    "gelu_grad": lambda x, d: d * gelu_slope(x),
    "relu": relu,
    "relu_grad": lambda z, d: 0.0 if z <= 0 else d,
    "sigmoid": sigmoid,
    "sigmoid_grad": lambda z, d: d * z * (1 - z),
    "tanh": math.tanh,
    "tanh_grad": lambda z, d: d * (1 - z * z),
}
