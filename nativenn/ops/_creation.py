"""Tensors that are made from lengths. With fixed lengths, they are constants."""

import math
import numbers
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ParamSpec, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nativenn._arguments import FLOAT64, INT64, Shape, describe, integer, shape_of
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import ACTIVE, current, operation
from nativenn._lengths import Length, larger, present, symbols_in
from nativenn.ops._arithmetic import where
from nativenn.ops._base import (
    Operand,
    as_constant,
    filled,
    is_number,
    made_by,
    public,
    tensor,
    tensor_type,
)
from nativenn.ops._movement import broadcast_to

_P = ParamSpec("_P")


def _of_numbers(f: Callable[_P, Any]) -> Callable[_P, Any]:
    """As `public`, for a function that takes no tensor. Outside a trace it needs no plan."""
    traced = public(cast(Callable[..., Any], f))

    @wraps(f)
    def function(*args: _P.args, **kwargs: _P.kwargs) -> Any:
        return f(*args, **kwargs) if ACTIVE.get() is None else traced(*args, **kwargs)

    return function


def _type_or_float(op: str, dtype: DTypeLike | None) -> np.dtype[Any]:
    if dtype is not None:
        return tensor_type(op, dtype)
    trace = ACTIVE.get()
    return FLOAT64 if trace is None else trace.dtype


def _known(array: NDArray[Any]) -> Tensor | NDArray[Any]:
    return array if ACTIVE.get() is None else current().constant(array)


@operation()
def arange_op(start: float, step: float, count: int, dtype: np.dtype[Any]) -> Spec:
    """``start + i * step`` for each ``i`` below ``count``, in 64 bits and then converted."""
    return Spec((count,), dtype)


def _arange_in_numpy(start: float, step: float, count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    is_whole = type(start) is int and type(step) is int
    values: NDArray[Any] = np.arange(count, dtype=INT64 if is_whole else FLOAT64)
    with np.errstate(all="ignore"):
        if (start, step) != (0, 1):
            values = start + step * values
        return values.astype(dtype, copy=False)


arange_op.lowering(made_by(_arange_in_numpy))


def _finite(name: str, value: object) -> float:
    if isinstance(value, numbers.Integral):
        return integer("arange", name, value, -(2**63), 2**63 - 1)
    if not isinstance(value, numbers.Real):
        raise TypeError(
            f"arange: {name} decides a shape, so it must be a number, not {describe(value)}"
        )
    if not math.isfinite(present(value)):  # type: ignore[type-var]
        raise ValueError(f"arange: {name} is {value}, but must be finite")
    return value if isinstance(value, Length) else float(value)


@_of_numbers
def arange(
    start: float, stop: float | None = None, step: float = 1, dtype: DTypeLike | None = None
) -> Any:
    """Return ``start, start + step, ...`` up to but without ``stop``. One number is ``stop``.

    Integers give int64, and floats the type that the function or the model computes in.
    """
    if stop is None:
        start, stop = 0, start
    start, stop, step = _finite("start", start), _finite("stop", stop), _finite("step", step)
    if step == 0:
        raise ValueError("arange: step is 0, so it would never reach stop")
    count: float
    if not all(isinstance(n, numbers.Integral) for n in (start, stop, step)):
        count = math.ceil((stop - start) / step)
    else:
        count = (stop - start + step + (-1 if step > 0 else 1)) // step
        dtype = INT64 if dtype is None else dtype
    (count,) = shape_of("arange", "the result", larger(count, 0))
    wanted = _type_or_float("arange", dtype)
    if symbols_in((start, step, count)):
        return arange_op(start=start, step=step, count=count, dtype=wanted)
    return _known(_arange_in_numpy(start, step, count, wanted))


def _full(
    op: str, shape: int | Sequence[int], value: Operand, dtype: np.dtype[Any]
) -> Tensor | NDArray[Any]:
    shape = shape_of(op, "shape", shape)
    if ACTIVE.get() is None:
        return np.full(shape, value, dtype)
    if is_number(value):
        return filled(shape, value, dtype)
    return broadcast_to(_converted(op, value, dtype), shape)


def _converted(op: str, value: Operand, dtype: np.dtype[Any]) -> Tensor:
    return value.astype(dtype) if isinstance(value, Tensor) else as_constant(op, value, dtype)


@_of_numbers
def zeros(shape: int | Sequence[int], dtype: DTypeLike | None = None) -> Any:
    """Return zeros, by default in the type that the function or the model computes in."""
    return _full("zeros", shape, 0, _type_or_float("zeros", dtype))


@_of_numbers
def ones(shape: int | Sequence[int], dtype: DTypeLike | None = None) -> Any:
    """Return ones, by default in the type that the function or the model computes in."""
    return _full("ones", shape, 1, _type_or_float("ones", dtype))


@_of_numbers
def full(shape: int | Sequence[int], fill_value: Operand, dtype: DTypeLike | None = None) -> Any:
    """Return ``fill_value`` at every place. The type is its own, and for a float that of `ones`."""
    if dtype is None and not isinstance(fill_value, float):
        is_traced = ACTIVE.get() is not None
        dtype = (tensor("full", fill_value) if is_traced else np.asarray(fill_value)).dtype
    return _full("full", shape, fill_value, _type_or_float("full", dtype))


def _diagonals(op: str, shape: Shape, k: int) -> tuple[Any, Any]:
    """Return each element's column, and the column where diagonal ``k`` crosses its row."""
    rows, columns = shape
    k = integer(op, "k", k, -(2**62), 2**62)
    if symbols_in((shape, k)):
        return arange(columns), arange(k, k + rows).reshape(rows, 1)
    return np.arange(columns), np.arange(k, k + rows).reshape(rows, 1)


@_of_numbers
def eye(N: int, M: int | None = None, k: int = 0, dtype: DTypeLike | None = None) -> Any:
    """Return ``N`` rows of ``M`` zeros, with ones on the diagonal ``k`` above the main one."""
    shape = shape_of("eye", "the shape", (N, N if M is None else M))
    column, crossing = _diagonals("eye", shape, k)
    matrix = (column == crossing).astype(_type_or_float("eye", dtype))
    return matrix if isinstance(matrix, Tensor) else _known(matrix)


def _triangle(op: str, x: Operand, k: int) -> Tensor:
    x = tensor(op, x)
    if not x.ndim:
        raise ValueError(f"{op}: x is a scalar, but must have at least one axis")
    # As in NumPy, a vector is each row of a square.
    column, crossing = _diagonals(op, x.shape[-2:] if x.ndim > 1 else x.shape * 2, k)
    kept = column <= crossing if op == "tril" else column >= crossing
    triangle: Tensor = where(kept, x, filled((), 0, x.dtype))
    return triangle


@public
def tril(x: Operand, k: int = 0) -> Tensor:
    """Return ``x`` with zeros above the diagonal ``k`` of its last two axes."""
    return _triangle("tril", x, k)


@public
def triu(x: Operand, k: int = 0) -> Tensor:
    """Return ``x`` with zeros below the diagonal ``k`` of its last two axes."""
    return _triangle("triu", x, k)
