"""Array arithmetic that several families share."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from nativenn.traits._epilogue import Clip

Array = NDArray[Any]
_Hook = TypeVar("_Hook", bound=Callable[..., Any])

# The most terms that BLAS adds up in one go. Its kernels for vectors and for small matrices keep
# plain running sums, which drift beyond this length.
_BLAS_TERMS = 512


def quiet(hook: _Hook) -> _Hook:
    """Let a hook make NaN and infinity without warning: they are results like any other."""

    @wraps(hook)
    def run(*args: Any, **kwargs: Any) -> Any:
        # One errstate per call, because a shared one is not thread-safe in NumPy 1.
        with np.errstate(all="ignore"):
            return hook(*args, **kwargs)

    return cast(_Hook, run)


def wide(x: Array) -> Array:
    """Return ``x`` in float64, which may be ``x`` itself."""
    return np.asarray(x, np.float64)


def along(vector: Array, axis: int, ndim: int) -> Array:
    """Return ``vector`` shaped to broadcast along ``axis`` of a tensor with ``ndim`` axes."""
    return vector.reshape(vector.shape + (1,) * (ndim - axis - 1))


def at(axis: int, index: slice | Array) -> tuple[slice | Array, ...]:
    """Return the subscript that applies ``index`` to ``axis``."""
    return (*[slice(None)] * axis, index)


def sum_along(x: Array, axis: int) -> Array:
    """Sum over ``axis`` in float64, and keep that axis."""
    return wide(x.sum(axis, np.float64, keepdims=True))


def sum_except(x: Array, axis: int) -> Array:
    """Sum over every axis but ``axis``, in float64."""
    return wide(x.sum(tuple(i for i in range(x.ndim) if i != axis), np.float64))


def product(a: Array, b: Array, out: Array | None = None) -> Array:
    """Return ``a @ b``. A long inner axis is halved until BLAS may sum it in any order."""
    if a.shape[-1] <= _BLAS_TERMS:
        total: Array = np.matmul(a, b, out=out)
        return total
    half = a.shape[-1] // 2
    total = product(a[..., :half], b[..., :half, :], out)
    total += product(a[..., half:], b[..., half:, :])
    return total


def channels_first(t: Array) -> Array:
    """Return a view that has the last axis as axis 1."""
    return np.moveaxis(t, -1, 1)


def finish(out: Array, y: Array, residual: Array | None, clip: Clip) -> None:
    """Write ``y`` plus a residual, within the limits of a clip."""
    np.clip(y if residual is None else y + residual, *np.array(clip, out.dtype), out=out)
