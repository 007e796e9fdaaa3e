"""What the built-in losses share. Each is a weighted mean of terms."""

import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from nativenn import ops, traits
from nativenn._arguments import (
    FLOAT64,
    INT64,
    Shape,
    converted,
    name_constructor,
    numpy_type,
    real_array,
)
from nativenn._graph.compiled import Runner
from nativenn._graph.tensor import PYTHON, Tensor
from nativenn.ops._softmax import as_tensor

Loss = Callable[[Any, Any, Any], tuple[float, Any]]
Array = NDArray[Any]

Weighed = tuple[list[Array], float, float]
"""A batch's arrays for the graph, the divisor of its mean, and its weight among other batches.

The divisor is the weight, unless that is 0 though some term counts. It is 0 if none does.
"""

_runner = lru_cache(maxsize=4)(Runner)


class BuiltInLoss:
    """A loss that checks targets ahead of time, and joins the model's graph with its gradient.

    The settings lie apart, where a subclass's own ``weight`` or ``axis`` is not taken for one.
    """

    _defaults: ClassVar[Mapping[str, Any]] = {}
    _options: Mapping[str, Any] = MappingProxyType({})
    """The settings that differ from their defaults."""
    _kernel: ClassVar[type | None] = None
    """The trait that computes it in one call, if it has no options and no weights."""
    _labels: ClassVar[bool] = False
    _classifies: ClassVar[bool] = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__module__.startswith(__package__):
            name_constructor(cls)

    def __init__(self) -> None:
        self._configure()

    def _configure(self, **settings: Any) -> None:
        vars(self)["_options"] = {
            name: value
            for name, value in settings.items()
            if isinstance(value, np.ndarray) or value != self._defaults[name]
        }

    def _setting(self, name: str) -> Any:
        return self._options.get(name, self._defaults[name])

    def __getattr__(self, name: str) -> Any:
        if name not in self._defaults:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        value = self._setting(name)
        return value.copy() if isinstance(value, np.ndarray) else value

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(type(self)).get("_defaults", ()):
            raise AttributeError(f"{type(self).__name__}: {name} is fixed; make a new loss")
        object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        options = (f"{name}={value!r}" for name, value in self._options.items())
        return f"{type(self).__qualname__}({', '.join(options)})"

    def _identity(self) -> tuple[Any, ...]:
        options = self._options.items()
        return type(self), *((k, np.shape(v), np.asarray(v).tobytes()) for k, v in options)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BuiltInLoss) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __call__(self, backend: Any, output: Any, target: Any) -> tuple[float, Any]:
        """Return the mean loss, and its gradient with respect to ``output``."""
        output = backend.asarray(output)
        y = self._targets(backend.to_numpy(backend.asarray(target)), output.shape)
        if self._kernel and not self._options and not (self._labels and y.dtype != INT64):
            target = backend.asarray(y, INT64 if self._labels else output.dtype)
            grad = backend.empty(output.shape, output.dtype)
            return self._compute(backend, output, target, grad), grad
        if (dtype := numpy_type(output.dtype)).kind != "f":
            raise TypeError(f"{type(self).__name__}: the output is {output.dtype}, not floats")
        arrays, _, weight = self._weigh(y, output.shape, None)
        if not weight:
            return math.nan, backend.zeros(output.shape, output.dtype)
        given = [a if self._is_labels(a) else converted("target", a, dtype) for a in arrays]
        op, args = type(self).__name__, (backend.to_numpy(output), given)
        value, grad = _runner(backend).run(op, self._alone, args, {}, self._identity())
        return float(value), backend.asarray(grad)

    def _alone(self, output: Tensor, given: list[Tensor]) -> tuple[Tensor, Tensor]:
        value, grad = self._trace(output, given)
        return as_tensor(value, dtype=FLOAT64) if value.dtype == PYTHON else value, grad

    def _is_labels(self, array: Array) -> bool:
        """Say whether one of `_weigh`'s arrays stays int64. The others get the output's type."""
        return self._labels and array.dtype == INT64

    def _traits(self) -> tuple[type, ...]:
        """Return what a backend needs for it."""
        return (self._kernel,) if self._kernel else (traits.Elementwise, traits.Reduce)

    def _unit(self, terms_per_sample: int) -> int:
        """Return how many terms weigh 1. The two plain losses weigh a batch by its samples."""
        return max(terms_per_sample, 1) if self._kernel and not self._options else 1

    def _targets(self, y: Array, output_shape: Shape) -> Array:
        """Check a batch of targets, and return them in the shape and type that the rest take."""
        raise NotImplementedError

    def _weigh(self, y: Array, output_shape: Shape, sample_weight: Array | None) -> Weighed:
        """Return the targets for `_trace`, and after them any factors of the terms."""
        raise NotImplementedError

    def _trace(self, output: Tensor, given: list[Tensor], grad: bool = True) -> tuple[Tensor, ...]:
        """Return the loss and, at least if asked for, the output's gradient."""
        raise NotImplementedError

    def _compute(self, backend: Any, output: Any, target: Any, grad: Any) -> float:
        """Run `_kernel` on a backend's tensors."""
        raise NotImplementedError

    def _hits(self, output: Array, y: Array) -> tuple[Array, Array | None]:
        """Say which of a classifier's answers are right, and which count, unless all do."""
        raise NotImplementedError


def times(factor: Any, x: Tensor) -> Any:
    """Return ``factor * x``, where 0 times anything is 0."""
    return ops.where(factor == 0, 0, factor * x)


def per_sample(weights: Array, ndim: int) -> Array:
    """Return a vector of weights so that it broadcasts along the first of ``ndim`` axes."""
    return weights.reshape(-1, *[1] * (ndim - 1))


def checked_weights(name: str, given: Any) -> Array:
    """Return a float64 copy of weights, which must be finite and not negative."""
    weights = real_array(name, given).astype(FLOAT64)
    check_range(f"{name} holds", weights)
    with np.errstate(over="ignore"):
        if weights.sum() == math.inf:
            raise ValueError(f"{name} is so large that its sum overflows; scale it down")
    return weights


def check_range(what: str, values: Array, most: float = math.inf) -> None:
    """Require finite values from 0 to ``most``."""
    if not (fits := (values >= 0) & (values <= most) & np.isfinite(values)).all():
        rule = "finite and at least 0" if most == math.inf else f"from 0 to {most:g}"
        raise ValueError(f"{what} {values[~fits].flat[0]}, but each must be {rule}")


def is_column_of(a: Shape, b: Shape) -> bool:
    """Say whether two shapes differ only in a last axis of length 1."""
    return (*a, 1) == b or a == (*b, 1)
