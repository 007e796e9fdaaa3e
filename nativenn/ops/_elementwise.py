"""Element-wise functions and activations. Integers are taken as floats, but for rounding."""

import math
from collections.abc import Callable

from nativenn._arguments import choice, real
from nativenn._graph.tensor import Tensor
from nativenn.ops._arithmetic import clip, where
from nativenn.ops._base import Operand, filled, floats, passing, public, tensor
from nativenn.ops._table import TableFunction

_sqrt = TableFunction("sqrt", lambda dy, y, x: dy / (2 * y))
_exp = TableFunction("exp", lambda dy, y, x: dy * y)
_expm1 = TableFunction("expm1", lambda dy, y, x: dy * _exp(x))
_log = TableFunction("log", lambda dy, y, x: dy / x)
_log1p = TableFunction("log1p", lambda dy, y, x: dy / (1 + x))
_floor = TableFunction("floor", None)
_round = TableFunction("round", None)
_erf = TableFunction("erf", lambda dy, y, x: dy * (2 / math.sqrt(math.pi) * _exp(-x * x)))
_gelu = TableFunction("gelu", lambda dy, y, x: _gelu_grad(x, dy))
_gelu_grad: TableFunction = TableFunction(
    "gelu_grad",
    lambda dy, y, x, d: dy * d * _gelu_curvature(x),
    lambda dy, y, x, d: _gelu_grad(x, dy),
)
relu_op = TableFunction("relu", lambda dy, y, x: relu_grad(y, dy))
relu_grad: TableFunction = TableFunction("relu_grad", None, lambda dy, y, z, d: relu_grad(z, dy))
_sigmoid = TableFunction("sigmoid", lambda dy, y, x: _sigmoid_grad(y, dy))
_sigmoid_grad: TableFunction = TableFunction(
    "sigmoid_grad",
    lambda dy, y, z, d: dy * d * (1 - 2 * z),
    lambda dy, y, z, d: _sigmoid_grad(z, dy),
)
_tanh = TableFunction("tanh", lambda dy, y, x: _tanh_grad(y, dy))
_tanh_grad: TableFunction = TableFunction(
    "tanh_grad", lambda dy, y, z, d: dy * d * (-2 * z), lambda dy, y, z, d: _tanh_grad(z, dy)
)

# Past this, either GELU has a slope of exactly 0 or 1, and powers of x must not overflow.
_GELU_SATURATED = 40.0


def _gelu_curvature(x: Tensor) -> Tensor:
    x = clip(x, -_GELU_SATURATED, _GELU_SATURATED)
    return _exp(-0.5 * x * x) * (2 - x * x) * (1 / math.sqrt(2 * math.pi))


def formula(
    op: str, x: Operand, value: Callable[[Tensor], Tensor], slope: Callable[[Tensor], Tensor]
) -> Tensor:
    """Return ``value(x)``, whose backward pass keeps ``x`` alone and none of the steps between."""
    (x,) = floats(op, x)
    return passing(value(x), x, backward=lambda dy, x: [None, dy * slope(x)])


def _whole(op: str, x: Operand, rounding: Callable[[Tensor], Tensor]) -> Tensor:
    x = tensor(op, x)
    return rounding(x) if x.dtype.kind == "f" else x


@public
def floor(x: Operand) -> Tensor:
    """Return the largest whole number that is not above ``x``, in the type of ``x``."""
    return _whole("floor", x, _floor)


@public
def ceil(x: Operand) -> Tensor:
    """Return the smallest whole number that is not below ``x``, in the type of ``x``."""
    return _whole("ceil", x, lambda x: -_floor(-x))


@public
def round(x: Operand) -> Tensor:
    """Return the nearest whole number, in the type of ``x``. A half goes to the even one."""
    return _whole("round", x, _round)


@public
def sqrt(x: Operand) -> Tensor:
    """Return the square root."""
    return _sqrt(x)


@public
def exp(x: Operand) -> Tensor:
    """Return ``e ** x``."""
    return _exp(x)


@public
def expm1(x: Operand) -> Tensor:
    """Return ``exp(x) - 1``, which keeps its digits near 0."""
    return _expm1(x)


@public
def log(x: Operand) -> Tensor:
    """Return the natural logarithm."""
    return _log(x)


@public
def log1p(x: Operand) -> Tensor:
    """Return ``log(1 + x)``, which keeps its digits near 0."""
    return _log1p(x)


@public
def erf(x: Operand) -> Tensor:
    """Return the error function."""
    return _erf(x)


@public
def tanh(x: Operand) -> Tensor:
    """Return the hyperbolic tangent."""
    return _tanh(x)


@public
def sigmoid(x: Operand) -> Tensor:
    """Return ``1 / (1 + exp(-x))``."""
    return _sigmoid(x)


@public
def relu(x: Operand) -> Tensor:
    """Return ``max(x, 0)``. Its gradient at 0 is 0."""
    return relu_op(x)


@public
def leaky_relu(x: Operand, negative_slope: float = 0.01) -> Tensor:
    """Return ``x`` where it is positive, and ``negative_slope * x`` elsewhere."""
    slope = real("leaky_relu", "negative_slope", negative_slope)
    return formula(
        "leaky_relu",
        x,
        lambda x: where(x > 0, x, slope * x),
        lambda x: where(x > 0, 1, filled((), slope, x.dtype)),
    )


@public
def elu(x: Operand, alpha: float = 1.0) -> Tensor:
    """Return ``x`` where it is positive, and ``alpha * (exp(x) - 1)`` elsewhere."""
    alpha = real("elu", "alpha", alpha)
    return formula(
        "elu",
        x,
        lambda x: where(x > 0, x, alpha * _expm1(x)),
        lambda x: where(x > 0, 1, alpha * _exp(clip(x, None, 0))),
    )


@public
def gelu(x: Operand, approximate: str = "none") -> Tensor:
    """Return ``x * P(X <= x)`` for a standard normal ``X``.

    With ``"tanh"``, that chance is ``(1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2``.
    """
    choice("gelu", "approximate", approximate, ("none", "tanh"))
    if approximate == "none":
        return _gelu(x)
    linear, cubic = (math.sqrt(8 / math.pi) * factor for factor in (1, 0.044715))

    def chance(x: Tensor) -> Tensor:
        return _sigmoid(x * (linear + cubic * (x * x)))

    def slope(x: Tensor) -> Tensor:
        x = clip(x, -_GELU_SATURATED, _GELU_SATURATED)
        p = chance(x)
        return p + _sigmoid_grad(p, x * (linear + 3 * cubic * (x * x)))

    return formula("gelu", x, lambda x: x * chance(x), slope)


@public
def silu(x: Operand) -> Tensor:
    """Return ``x * sigmoid(x)``."""

    def slope(x: Tensor) -> Tensor:
        p = _sigmoid(x)
        return p + _sigmoid_grad(p, x)

    return formula("silu", x, lambda x: x * _sigmoid(x), slope)


@public
def softplus(x: Operand) -> Tensor:
    """Return ``log(1 + exp(x))``, without overflow."""
    return formula("softplus", x, lambda x: relu_op(x) + _log1p(_exp(-abs(x))), _sigmoid)


@public
def hard_sigmoid(x: Operand) -> Tensor:
    """Return ``clip(x / 6 + 0.5, 0, 1)``. Its gradient at -3 and 3 is 0."""
    return formula(
        "hard_sigmoid",
        x,
        lambda x: clip(x + 3, 0, 6) / 6,
        lambda x: (abs(x) < 3).astype(x.dtype) / 6,
    )


@public
def hard_swish(x: Operand) -> Tensor:
    """Return ``x * hard_sigmoid(x)``."""
    return formula(
        "hard_swish",
        x,
        lambda x: x * hard_sigmoid(x),
        lambda x: where(x <= -3, 0, where(x >= 3, 1, x / 3 + 0.5)),
    )
