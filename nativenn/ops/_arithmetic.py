"""The operators of `Tensor`, and choices between elements. Integers and booleans go to NumPy."""

from collections.abc import Callable
from typing import Any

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
from nativenn.ops._table import Function, function

# The largest whole power that is a product. Its few roundings lose no more than `power` does.
_MULTIPLIED_OUT = 8


def _share(dy: Tensor, mine: Tensor, other: Tensor) -> Any:
    """Return the gradient of a maximum for one side. Equal sides get half each."""
    return where(mine < other, 0, where(mine == other, dy / 2, dy))


_add = function("add", lambda dy, *_: dy, lambda dy, *_: dy)
_subtract = function("subtract", lambda dy, *_: dy, lambda dy, *_: -dy)
_multiply = function("multiply", lambda dy, y, a, b: dy * b, lambda dy, y, a, b: dy * a)
_divide = function("divide", lambda dy, y, a, b: dy / b, lambda dy, y, a, b: -(dy / b) * y)
_negative = function("negative", lambda dy, y, x: -dy)
_sign = function("sign", None)
_abs = function("abs", lambda dy, y, x: dy * _sign(x))
_maximum = function(
    "maximum", lambda dy, y, a, b: _share(dy, a, b), lambda dy, y, a, b: _share(dy, b, a)
)
_minimum = function(
    "minimum", lambda dy, y, a, b: _share(dy, b, a), lambda dy, y, a, b: _share(dy, a, b)
)
_where: Function = function(
    "where", None, lambda dy, y, c, *_: _where(c, dy, 0), lambda dy, y, c, *_: _where(c, 0, dy)
)


# Both slopes are 0 where the power is flat, and the plain formulas would give 0 times infinity.


def _along_base(dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Any:
    return dy * b * _power(where((a == 0) & (b == 0), 1, a), b - 1)


def _along_exponent(dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Any:
    return dy * y * FUNCTIONS["log"](where((a == 0) & (b >= 0), 1, a))


_power = function("power", _along_base, _along_exponent)


def _operator(name: str, on_floats: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*operands: Operand) -> Any:
        inputs = alike(name, *operands)
        return on_floats(*inputs) if inputs[0].dtype.kind == "f" else ufunc(name, *inputs)

    apply.__name__ = name
    return public(apply)


def _comparison(name: str) -> Callable[..., Any]:
    mask = function(name, None, None)
    return _operator(name, lambda a, b: from_mask(mask(a, b)))


def _only_integers(name: str) -> None:
    def refuse(*inputs: Tensor) -> None:
        raise TypeError(f"{name}: it takes integer tensors, not {inputs[0].dtype} ones")

    _operator(name, refuse)


def _logical(name: str, on_masks: Callable[..., Any]) -> None:
    def apply(*operands: Operand) -> Any:
        masks = [mask for mask in map(mask_behind, operands) if mask is not None]
        if len(masks) == len(operands):
            return from_mask(on_masks(*masks))
        return ufunc(name, *alike(name, *operands))

    apply.__name__ = name
    public(apply)


_operator("add", _add)
_operator("subtract", _subtract)
_operator("multiply", _multiply)
_operator("negative", _negative)
_only_integers("floor_divide")
_only_integers("remainder")
_less, _less_equal, _equal = map(_comparison, ("less", "less_equal", "equal"))
_operator("greater", lambda a, b: _less(b, a))
_operator("greater_equal", lambda a, b: _less_equal(b, a))
_operator("not_equal", lambda a, b: ~_equal(a, b))
_logical("bitwise_and", _multiply)
_logical("bitwise_or", _maximum)
_logical("invert", lambda mask: 1 - mask)


@public
def divide(a: Operand, b: Operand) -> Any:
    """Return ``a / b``, as floats."""
    return _divide(a, b)


@public
def power(x: Operand, exponent: Operand) -> Any:
    """Return ``x ** exponent``. For a small whole exponent, it is a product."""
    if not is_number(exponent):
        a, b = alike("power", x, exponent)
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
def abs(x: Operand) -> Any:
    """Return ``|x|``. Its gradient at 0 is 0."""
    x = tensor("abs", x)
    return _abs(x) if x.dtype.kind == "f" else ufunc("abs", x)


@public
def square(x: Operand) -> Any:
    """Return ``x * x``."""
    x = tensor("square", x)
    return x * x


@public
def maximum(a: Operand, b: Operand) -> Any:
    """Return the larger of each two elements, or NaN if either is. Equal ones share a gradient."""
    a, b = alike("maximum", a, b)
    return _maximum(a, b) if a.dtype.kind == "f" else ufunc("maximum", a, b)


@public
def minimum(a: Operand, b: Operand) -> Any:
    """Return the smaller of each two elements, or NaN if either is. Equal ones share a gradient."""
    a, b = alike("minimum", a, b)
    return _minimum(a, b) if a.dtype.kind == "f" else ufunc("minimum", a, b)


@public
def where(condition: Operand, a: Operand, b: Operand) -> Any:
    """Return ``a`` where ``condition`` holds, and ``b`` elsewhere."""
    condition, (a, b) = tensor("where", condition), alike("where", a, b)
    if a.dtype.kind == "f":
        return _where(astype(astype(condition, BOOL), a.dtype), a, b)
    shape = broadcast_shape("where", condition.shape, a.shape, b.shape)
    return numpy(condition, a, b, function=np.where, spec=Spec(shape, a.dtype))


@public
def clip(x: Operand, min: Operand = None, max: Operand = None) -> Any:
    """Return ``x`` limited to ``[min, max]``. At a limit, the gradient goes to ``x``."""
    x = tensor("clip", x)
    if min is not None:
        x = where(x < min, min, x)
    return x if max is None else where(x > max, max, x)
