"""Reductions. ``axis`` is one axis, a tuple of them, or ``None`` for all."""

import math
from collections.abc import Callable
from itertools import groupby

import numpy as np

from nativenn._arguments import INT64, Shape, axis_of, flag, non_negative, real
from nativenn._graph.node import Gradients, Rule
from nativenn._graph.tensor import Axes, Spec, Tensor
from nativenn._graph.trace import Primitive, operation
from nativenn._lengths import larger
from nativenn._lengths.sameness import same
from nativenn.ops._arithmetic import where
from nativenn.ops._base import Operand, floats, passing, public, stop_gradient, tensor
from nativenn.ops._elementwise import exp, log, sqrt
from nativenn.ops._indexing import flip
from nativenn.ops._movement import axes_of, broadcast_to, expand_dims
from nativenn.ops._running_products import reduce_prod
from nativenn.traits.reduction import reduced_shape


def _along_axis(name: str, in_numpy: Rule) -> Primitive[Tensor]:
    """Define the operation of the trait `Reduce` that has this name."""

    @operation(name=name, hook=f"_{name}", host_rule=in_numpy)
    def reduction(x: Tensor, axis: int) -> Spec:
        shape = x.shape if name == "cumsum" else reduced_shape(name, x.shape, axis)[1]
        return Spec(shape, INT64 if name == "argmax" else x.dtype)

    return reduction


_sum = _along_axis("reduce_sum", np.sum)
_max = _along_axis("reduce_max", np.max)
_min = _along_axis("reduce_min", np.min)
_argmax = _along_axis("argmax", np.argmax)
_cumsum = _along_axis("cumsum", np.cumsum)
REDUCTIONS = _sum, _max, _min, _argmax, _cumsum

_sum.gradient(lambda dy, y, x, axis: [broadcast_to(expand_dims(dy, axis), x.shape)])
_cumsum.gradient(lambda dy, y, x, axis: [flip(_cumsum(flip(dy, axis), axis=axis), axis)])


def _reduce(op: Primitive[Tensor], x: Tensor, axes: Shape) -> Tensor:
    """Reduce each run of neighbouring axes at once, the last first. They stay, with length 1."""
    shape = list(x.shape)
    for reduced, run in groupby(reversed(range(x.ndim)), axes.__contains__):
        neighbours = list(run)
        first, end = neighbours[-1], neighbours[0] + 1
        length = math.prod(shape[first:end])
        if reduced and not same(length, 1):
            x = op(x.reshape(*shape[:first], length, *shape[end:]), axis=first)
            shape[first:end] = [1] * len(neighbours)
    return x.reshape(shape)


def _finish(op: str, y: Tensor, axes: Shape, keepdims: bool) -> Tensor:
    kept = flag(op, "keepdims", keepdims)
    return y.reshape([n for axis, n in enumerate(y.shape) if kept or axis not in axes])


def _summable(x: Tensor) -> Tensor:
    return x if x.dtype.kind == "f" or x.dtype == np.uint64 else x.astype(INT64)


def _require_elements(op: str, x: Tensor, axes: Shape) -> None:
    if any(not x.shape[axis] for axis in axes):
        raise ValueError(f"{op}: shape {x.shape} has no elements along axes {axes}")


@public
def sum(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the sum. That of integers or booleans is int64."""
    x = _summable(tensor("sum", x))
    axes = axes_of("sum", axis, x.shape)
    return _finish("sum", _reduce(_sum, x, axes), axes, keepdims)


@public
def mean(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the mean, which is NaN for no elements."""
    (x,) = floats("mean", x)
    axes = axes_of("mean", axis, x.shape)
    return sum(x, axes, keepdims=keepdims) / math.prod(x.shape[i] for i in axes)


@public
def var(x: Operand, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
    """Return ``sum((x - mean)**2) / (count - ddof)``. The mean is found first, so digits stay."""
    (x,) = floats("var", x)
    axes = axes_of("var", axis, x.shape)
    freedom = math.prod(x.shape[i] for i in axes) - non_negative("var", "ddof", ddof)
    squares = (x - mean(x, axes, keepdims=True)) ** 2
    return sum(squares, axes, keepdims=keepdims) / larger(freedom, 0.0)


def _flat_at_zero(f: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Return ``f(x)``, or 0 for 0, where the gradient is 0 too and not that of a root."""
    return where(x == 0, 0, f(where(x == 0, 1, x)))


@public
def std(x: Operand, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
    """Return the square root of `var`. Where that is 0, so is the gradient."""
    return _flat_at_zero(sqrt, var(x, axis, ddof=ddof, keepdims=keepdims))


@public
def norm(x: Operand, ord: float | None = 2, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return ``sum(abs(x) ** ord) ** (1 / ord)``, with a gradient of 0 where that is 0.

    Several axes count as one vector. ``inf`` and ``-inf`` give the largest and the smallest
    magnitude, and 0 counts the elements that are not 0.
    """
    (x,) = floats("norm", x)
    axes, p = axes_of("norm", axis, x.shape), 2.0 if ord is None else real("norm", "ord", ord)
    if abs(p) == math.inf:
        return (max if p > 0 else min)(abs(x), axes, keepdims=keepdims)
    if p in (0, 1):
        return sum(abs(x) if p else (x != 0).astype(x.dtype), axes, keepdims=keepdims)
    if p == 2:
        terms = x * x
    else:
        terms = _flat_at_zero(lambda size: size**p, abs(x)) if 0 < p < 1 else abs(x) ** p
    return _flat_at_zero(lambda total: total ** (1 / p), sum(terms, axes, keepdims=keepdims))


@public
def prod(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the product. That of integers or booleans is int64."""
    x = _summable(tensor("prod", x))
    axes = axes_of("prod", axis, x.shape)
    return _finish("prod", _reduce(reduce_prod, x, axes), axes, keepdims)


def _extreme(name: str, op: Primitive[Tensor], x: Operand, axis: Axes, keepdims: bool) -> Tensor:
    x = tensor(name, x)
    axes = axes_of(name, axis, x.shape)
    _require_elements(name, x, axes)
    y = _reduce(op, x, axes)

    def backward(dy: Tensor, x: Tensor) -> Gradients:
        winners = (x == y).astype(x.dtype)
        return [None, winners * (dy / sum(winners, axes, keepdims=True))]

    return _finish(name, passing(y, x, backward=backward), axes, keepdims)


@public
def max(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the largest element, or NaN if there is one. Equal ones share the gradient."""
    return _extreme("max", _max, x, axis, keepdims)


@public
def min(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the smallest element, or NaN if there is one. Equal ones share the gradient."""
    return _extreme("min", _min, x, axis, keepdims)


@public
def logsumexp(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return ``log(sum(exp(x)))``, without overflow."""
    (x,) = floats("logsumexp", x)
    axes = axes_of("logsumexp", axis, x.shape)
    top: Tensor | float = 0
    if all(x.shape[i] for i in axes):
        largest = max(stop_gradient(x), axes, keepdims=True)
        top = where(abs(largest) == math.inf, 0, largest)
    return _finish("logsumexp", log(sum(exp(x - top), axes, keepdims=True)) + top, axes, keepdims)


@public
def argmax(x: Operand, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """Return the index of the first maximum along one axis, or else in C order, as int64."""
    x = tensor("argmax", x)
    axes = axes_of("argmax", None if axis is None else axis_of("argmax", axis, x.shape), x.shape)
    _require_elements("argmax", x, axes)
    found = _argmax(x.reshape(x.size), axis=0) if axis is None else _argmax(x, axis=axes[0])
    return _finish("argmax", expand_dims(found, axes), axes, keepdims)


@public
def cumsum(x: Operand, axis: int | None = None) -> Tensor:
    """Return the running sums along one axis, or else in C order."""
    x = _summable(tensor("cumsum", x))
    if axis is None:
        return _cumsum(x.reshape(x.size), axis=0)
    return _cumsum(x, axis=axis_of("cumsum", axis, x.shape))
