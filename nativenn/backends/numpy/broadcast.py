"""Element-wise functions that broadcast. A chain takes the trait's default body."""

import math
from collections.abc import Callable

import numpy as np

from nativenn.backends.numpy._arrays import Array, wide
from nativenn.traits import Elementwise


class Broadcast(Elementwise[Array]):
    def _elementwise(self, out: Array, function: str, inputs: tuple[Array, ...]) -> None:
        if out.size:
            apply(function, out, *inputs)


def apply(function: str, out: Array, *inputs: Array) -> None:
    """Write a function of the inputs to ``out``, which may be one of them."""
    if function == "relu":  # This makes it a ufunc, which needs no temporary array.
        function, inputs = "maximum", (*inputs, out.dtype.type(0))
    formula = _FUNCTIONS[function]
    with np.errstate(all="ignore"):
        if isinstance(formula, np.ufunc):
            formula(*inputs, out=out)
        else:
            out[...] = formula(*inputs)


def sigmoid(x: Array) -> Array:
    # exp(-|x|) cannot overflow, and keeps its relative accuracy far into the lower tail.
    small: Array = np.exp(-np.abs(x))
    return np.asarray(np.where(x >= 0, 1, small) / (1 + small))


def _power(x: Array, y: Array) -> Array:
    # For a single exponent of 0.5 NumPy takes the root, which differs at -inf.
    return np.where((x == -np.inf) & (y == 0.5), np.inf, np.power(x, y))


# NumPy has no error function.
_erf: Callable[[Array], Array] = np.frompyfunc(math.erf, 1, 1)
_erfc: Callable[[Array], Array] = np.frompyfunc(math.erfc, 1, 1)
_FLAT = 40.0  # beyond this, the normal density is 0 in float64


def _normal_cdf(x: Array) -> Array:
    return wide(_erfc(wide(x) / -math.sqrt(2))) / 2


def _gelu_slope(x: Array) -> Array:
    return wide(_normal_cdf(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi))


_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "copy": lambda x: x,
    "negative": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    "floor": np.floor,
    "round": np.rint,
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "power": _power,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "less": np.less,
    "less_equal": np.less_equal,
    "equal": np.equal,
    "where": np.where,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "sin": np.sin,
    "cos": np.cos,
    "atan": np.arctan,
    "erf": lambda x: wide(_erf(x)),
    "gelu": lambda x: np.where(x == -np.inf, 0, x * _normal_cdf(x)),
    "gelu_grad": lambda x, d: d * _gelu_slope(np.clip(wide(x), -_FLAT, _FLAT)),
    "relu_grad": lambda z, d: np.where(z <= 0, 0, d),
    "sigmoid": sigmoid,
    "sigmoid_grad": lambda z, d: d * z * (1 - z),
    "tanh": np.tanh,
    "tanh_grad": lambda z, d: d * (1 - z * z),
}
