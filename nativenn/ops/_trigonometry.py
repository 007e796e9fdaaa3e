"""The circular and hyperbolic functions, and their inverses. Most are formulas of a few others.

Each formula keeps its digits near 0 and at the ends of its domain, and overflows only where the
function does.
"""

import math

from nativenn._graph.tensor import Tensor
from nativenn.ops._arithmetic import where
from nativenn.ops._base import Operand, public
from nativenn.ops._elementwise import exp, expm1, formula, log, log1p, sqrt
from nativenn.ops._table import TableFunction

_sin = TableFunction("sin", lambda dy, y, x: dy * _cos(x))
_cos: TableFunction = TableFunction("cos", lambda dy, y, x: -dy * _sin(x))
_atan = TableFunction("atan", lambda dy, y, x: dy / (1 + x * x))

# From here on, `x * x + 1` and `x * x - 1` round to `x * x`, also in float64.
_LARGE = 2.0**28


@public
def sin(x: Operand) -> Tensor:
    """Return the sine."""
    return _sin(x)


@public
def cos(x: Operand) -> Tensor:
    """Return the cosine."""
    return _cos(x)


@public
def tan(x: Operand) -> Tensor:
    """Return the tangent."""
    return formula("tan", x, lambda x: _sin(x) / _cos(x), lambda x: _cos(x) ** -2)


def _other_leg(x: Tensor) -> Tensor:
    return sqrt((1 - x) * (1 + x))


@public
def asin(x: Operand) -> Tensor:
    """Return the inverse sine."""
    return formula("asin", x, lambda x: _atan(x / _other_leg(x)), lambda x: 1 / _other_leg(x))


@public
def acos(x: Operand) -> Tensor:
    """Return the inverse cosine."""
    return formula(
        "acos", x, lambda x: 2 * _atan(sqrt((1 - x) / (1 + x))), lambda x: -1 / _other_leg(x)
    )


@public
def atan(x: Operand) -> Tensor:
    """Return the inverse tangent."""
    return _atan(x)


def _with_sign_of(x: Tensor, size: Tensor) -> Tensor:
    return where(x < 0, -size, size)


@public
def sinh(x: Operand) -> Tensor:
    """Return the hyperbolic sine."""

    def value(x: Tensor) -> Tensor:
        excess = expm1(abs(x) * 0.5)
        root = excess + 1
        inverse = 1 / root
        return _with_sign_of(x, excess * (1 + inverse) * ((root + inverse) * 0.5))

    return formula("sinh", x, value, cosh)


@public
def cosh(x: Operand) -> Tensor:
    """Return the hyperbolic cosine."""

    def value(x: Tensor) -> Tensor:
        root = exp(abs(x) * 0.5)
        return root * (root * 0.5) + 0.5 / (root * root)

    return formula("cosh", x, value, sinh)


@public
def asinh(x: Operand) -> Tensor:
    """Return the inverse hyperbolic sine."""

    def value(x: Tensor) -> Tensor:
        size, square = abs(x), x * x
        near = log1p(size + square / (1 + sqrt(1 + square)))
        return _with_sign_of(x, where(size < _LARGE, near, log(size) + math.log(2)))

    return formula("asinh", x, value, lambda x: 1 / sqrt(x * x + 1))


@public
def acosh(x: Operand) -> Tensor:
    """Return the inverse hyperbolic cosine."""

    def root(x: Tensor) -> Tensor:
        return sqrt(x - 1) * sqrt(x + 1)

    def value(x: Tensor) -> Tensor:
        return where(x < _LARGE, log1p(x - 1 + root(x)), log(x) + math.log(2))

    return formula("acosh", x, value, lambda x: 1 / root(x))


@public
def atanh(x: Operand) -> Tensor:
    """Return the inverse hyperbolic tangent."""

    def value(x: Tensor) -> Tensor:
        size = abs(x)
        return _with_sign_of(x, 0.5 * log1p(2 * size / (1 - size)))

    return formula("atanh", x, value, lambda x: 1 / ((1 - x) * (1 + x)))
