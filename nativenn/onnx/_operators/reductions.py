"""Reductions. Each keeps its input's type."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nativenn import ops
from nativenn._arguments import FLOAT64, Shape, axis_of
from nativenn._graph.tensor import Spec
from nativenn.onnx._operators.table import (
    Flag,
    Known,
    Value,
    along,
    are_arrays,
    define,
    integers,
    is_float,
    lowest,
    on_host,
    operator,
    reversed_order,
)
from nativenn.ops._movement import axes_of
from nativenn.ops._running_products import cumprod, products_before


def _reduction(name: str, reduce: Callable[[Any, Shape], Any], on_arrays: bool = False) -> None:
    def function(
        x: Value, axes: Known = None, *, keepdims: Flag = 1, noop_with_empty_axes: Flag = 0
    ) -> Any:
        given = () if axes is None else tuple(integers(axes))
        reduced = axes_of(name, given if given or noop_with_empty_axes else None, x.shape)
        kept = [i for i in range(x.ndim) if keepdims or i not in reduced]
        shape = [1 if i in reduced else x.shape[i] for i in kept]
        return reduce(x, reduced).astype(x.dtype).reshape(shape)

    define(name, function, on_arrays=on_arrays)


def _extreme(x: Value, axes: Shape, largest: bool) -> Any:
    if all(x.shape[axis] for axis in axes):
        return x.max(axes) if largest else x.min(axes)
    neutral = lowest(x.dtype) if largest else reversed_order(lowest(x.dtype))
    return np.broadcast_to(neutral, [n for i, n in enumerate(x.shape) if i not in axes])


def _product(x: Value, axes: Shape) -> Any:
    return x.prod(axes) if are_arrays(x) else ops.prod(x, axes)


def _as_floats(x: Value) -> Any:
    """Return integers as float64, since float32 would lose their digits."""
    return x if is_float(x) else x.astype(FLOAT64)


_reduction("ReduceL1", lambda x, axes: abs(x).sum(axes))
_reduction("ReduceL2", lambda x, axes: ops.norm(_as_floats(x), 2, axes))
_reduction("ReduceLogSum", lambda x, axes: ops.log(_as_floats(x).sum(axes)))
_reduction("ReduceLogSumExp", lambda x, axes: ops.logsumexp(_as_floats(x), axes))
_reduction("ReduceMax", lambda x, axes: _extreme(x, axes, True), on_arrays=True)
_reduction("ReduceMean", lambda x, axes: _as_floats(x).mean(axes))
_reduction("ReduceMin", lambda x, axes: _extreme(x, axes, False), on_arrays=True)
_reduction("ReduceProd", _product, on_arrays=True)
_reduction("ReduceSum", lambda x, axes: x.sum(axes), on_arrays=True)
_reduction("ReduceSumSquare", lambda x, axes: (x * x).sum(axes))


@operator()
def ArgMax(x: Value, *, axis: int = 0, keepdims: Flag = 1, select_last_index: Flag = 0) -> Any:
    if not select_last_index:
        return ops.argmax(x, axis, keepdims=bool(keepdims))
    from_the_end = ops.argmax(ops.flip(x, axis), axis, keepdims=bool(keepdims))
    return x.shape[axis] - 1 - from_the_end


@operator()
def ArgMin(x: Value, *, axis: int = 0, keepdims: Flag = 1, select_last_index: Flag = 0) -> Any:
    x = reversed_order(x)
    return ArgMax(x, axis=axis, keepdims=keepdims, select_last_index=select_last_index)


@operator()
def CumSum(x: Value, axis: Known, *, exclusive: Flag = 0, reverse: Flag = 0) -> Any:
    axis = axis_of("CumSum", axis.item(), x.shape)
    terms = ops.flip(x, axis) if reverse else x
    if exclusive:
        shifted = ops.pad(terms, [(int(i == axis), 0) for i in range(x.ndim)])
        terms = along(axis, shifted, slice(-1))
    sums = ops.cumsum(terms, axis).astype(x.dtype)
    return ops.flip(sums, axis) if reverse else sums


@operator()
def CumProd(x: Value, axis: Known, *, exclusive: Flag = 0, reverse: Flag = 0) -> Any:
    axis = axis_of("CumProd", axis.item(), x.shape)
    factors = ops.flip(x, axis) if reverse else x
    products = products_before(factors, axis) if exclusive else cumprod(factors, axis=axis)
    return ops.flip(products, axis) if reverse else products


@operator(limit="No gradient")
def LogCumSumExp(x: Value, *, axis: int = 0) -> Any:
    options = (axis_of("LogCumSumExp", axis, x.shape), FLOAT64)
    return on_host(np.logaddexp.accumulate, x, spec=Spec(x.shape, x.dtype), options=options)
