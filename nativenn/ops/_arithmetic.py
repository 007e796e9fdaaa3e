"""The operators of `Tensor`, and choices between elements. Integers and booleans go to NumPy."""

import numbers
from collections.abc import Callable

import numpy as np

from nativenn._arguments import broadcast_shape
from nativenn._graph.tensor import FUNCTIONS, Spec, Tensor
from nativenn.ops._base import (
    BOOL,
    Operand,
    alike,
    astype,
    floats,
    from_mask,
    is_number,
    mask_behind,
    numpy,
    public,
    tensor,
    ufunc,
)
from nativenn.ops._table import TableFunction

# The largest whole power that is a product. Its few roundings lose no more than `power` does.
_MULTIPLIED_OUT = 8


def _part_of_maximum(dy: Tensor, mine: Tensor, other: Tensor) -> Tensor:
    """Return the gradient of a maximum for one side. Equal sides get half each."""
    return where(mine < other, 0, where(mine == other, dy / 2, dy))


add_op = TableFunction("add", lambda dy, *_: dy, lambda dy, *_: dy)
_subtract = TableFunction("subtract", lambda dy, *_: dy, lambda dy, *_: -dy)
multiply_op = TableFunction("multiply", lambda dy, y, a, b: dy * b, lambda dy, y, a, b: dy * a)
_divide = TableFunction("divide", lambda dy, y, a, b: dy / b, lambda dy, y, a, b: -(dy / b) * y)
_negative = TableFunction("negative", lambda dy, y, x: -dy)
_sign = TableFunction("sign", None)
_abs = TableFunction("abs", lambda dy, y, x: dy * _sign(x))
maximum_op = TableFunction(
    "maximum",
    lambda dy, y, a, b: _part_of_maximum(dy, a, b),
    lambda dy, y, a, b: _part_of_maximum(dy, b, a),
)
minimum_op = TableFunction(
    "minimum",
    lambda dy, y, a, b: _part_of_maximum(dy, b, a),
    lambda dy, y, a, b: _part_of_maximum(dy, a, b),
)
where_op: TableFunction = TableFunction(
    "where", None, lambda dy, y, c, *_: where_op(c, dy, 0), lambda dy, y, c, *_: where_op(c, 0, dy)
)
# A comparison gives a mask of floats, and is flat.
less_op = TableFunction("less", None, None)
less_equal_op = TableFunction("less_equal", None, None)
_equal_op = TableFunction("equal", None, None)


# Both slopes are 0 where the power is flat, and the plain formulas would give 0 times infinity.


def _along_base(dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return dy * b * _power(where((a == 0) & (b == 0), 1, a), b - 1)


def _along_exponent(dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return dy * y * FUNCTIONS["log"](where((a == 0) & (b >= 0), 1, a))


_power = TableFunction("power", _along_base, _along_exponent)


def _operator(name: str, on_floats: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def apply(*operands: Operand) -> Tensor:
        inputs = alike(name, *operands)
        return on_floats(*inputs) if inputs[0].dtype.kind == "f" else ufunc(name, *inputs)

    apply.__name__ = name
    return public(apply)


def _comparison(mask: TableFunction) -> Callable[..., Tensor]:
    return _operator(mask.op.name, lambda a, b: from_mask(mask(a, b)))


def _only_integers(name: str) -> None:
    def refuse(*inputs: Tensor) -> Tensor:
        raise TypeError(f"{name}: it takes integer tensors, not {inputs[0].dtype} ones")

    _operator(name, refuse)


def _logical(name: str, on_masks: Callable[..., Tensor]) -> None:
    def apply(*operands: Operand) -> Tensor:
        masks = [mask for mask in map(mask_behind, operands) if mask is not None]
        if len(masks) == len(operands):
            return from_mask(on_masks(*masks))
        return ufunc(name, *alike(name, *operands))

    apply.__name__ = name
    public(apply)


_operator("add", add_op)
_operator("subtract", _subtract)
_operator("multiply", multiply_op)
_operator("negative", _negative)
_only_integers("floor_divide")
_only_integers("remainder")
_less, _less_equal, _equal = map(_comparison, (less_op, less_equal_op, _equal_op))
_operator("greater", lambda a, b: _less(b, a))
_operator("greater_equal", lambda a, b: _less_equal(b, a))
_operator("not_equal", lambda a, b: ~_equal(a, b))
_logical("bitwise_and", multiply_op)
_logical("bitwise_or", maximum_op)
_logical("invert", lambda mask: 1 - mask)


@public
def divide(a: Operand, b: Operand) -> Tensor:
    """Return ``a / b``, as floats."""
    return _divide(a, b)


@public
def power(x: Operand, exponent: Operand) -> Tensor:
    """Return ``x ** exponent``. For a small whole exponent, it is a product."""
    if not is_number(exponent):
        a, b = alike("power", x, exponent)
        if a.dtype.kind != "f" and isinstance(exponent, numbers.Integral) and exponent < 0:
            a, b = floats("power", x, exponent)
        return _power(a, b) if a.dtype.kind == "f" else ufunc("power", a, b)
    if isinstance(exponent, int) and exponent >= 0 and tensor("power", x).dtype.kind != "f":
        return ufunc("power", *alike("power", x, exponent))
    (x,) = floats("power", x)
    if exponent == 0.5:
        return FUNCTIONS["sqrt"](x)
    if exponent not in range(-_MULTIPLIED_OUT, _MULTIPLIED_OUT + 1) or not exponent:
        return _power(x, exponent)
    if exponent < 0:
        return power(1 / x, -exponent)
    if exponent == 1:
        return x
    half = power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


@public
def abs(x: Operand) -> Tensor:
    """Return ``|x|``. Its gradient at 0 is 0."""
    x = tensor("abs", x)
    return _abs(x) if x.dtype.kind == "f" else ufunc("abs", x)


@public
def sign(x: Operand) -> Tensor:
    """Return -1, 0 or 1, in the type of ``x``. NaN stays NaN."""
    x = tensor("sign", x)
    return _sign(x) if x.dtype.kind == "f" else ufunc("sign", x)


@public
def square(x: Operand) -> Tensor:
    """Return ``x * x``."""
    x = tensor("square", x)
    return x * x


@public
def maximum(a: Operand, b: Operand) -> Tensor:
    """Return the larger of each two elements, or NaN if either is. Equal ones share a gradient."""
    a, b = alike("maximum", a, b)
    return maximum_op(a, b) if a.dtype.kind == "f" else ufunc("maximum", a, b)


@public
def minimum(a: Operand, b: Operand) -> Tensor:
    """Return the smaller of each two elements, or NaN if either is. Equal ones share a gradient."""
    a, b = alike("minimum", a, b)
    return minimum_op(a, b) if a.dtype.kind == "f" else ufunc("minimum", a, b)


@public
def where(condition: Operand, a: Operand, b: Operand) -> Tensor:
    """Return ``a`` where ``condition`` holds, and ``b`` elsewhere."""
    condition, (a, b) = tensor("where", condition), alike("where", a, b)
    if a.dtype.kind == "f":
        return where_op(astype(astype(condition, BOOL), a.dtype), a, b)
    shape = broadcast_shape("where", condition.shape, a.shape, b.shape)
    return numpy(condition, a, b, function=np.where, spec=Spec(shape, a.dtype))


@public
def clip(x: Operand, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """Return ``x`` limited to ``[min, max]``. At a limit, the gradient goes to ``x``."""
    x = tensor("clip", x)
    if min is not None:
        x = where(x < min, min, x)
    return x if max is None else where(x > max, max, x)
