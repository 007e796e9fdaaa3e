"""What the built-in losses share. Each is a weighted mean of terms."""

import math
from collections.abc import Callable, Hashable, Mapping
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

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
from nativenn._graph.tensor import Shaped, Spec, Tensor
from nativenn._lengths import larger
from nativenn.nn._training.losses.traced import MISSING, TracedLoss

Array = NDArray[Any]


class TargetCheck(NamedTuple):
    """Checks the values of targets at any lengths, and returns them as ``spec`` describes."""

    apply: Callable[[Array], Array]
    spec: Spec


class WeightedTargets(NamedTuple):
    """A batch of targets as a loss's graph takes them, and how much the batch counts."""

    arrays: list[Array]
    """The targets, and after them any factors of the terms."""
    divisor: float
    """What the mean divides by: ``weight``, unless that is 0 though some term counts."""
    weight: float
    """The batch's weight among other batches."""


class Setting:
    """A keyword of a built-in loss, as an attribute. It is fixed, since plans hold its value."""

    def __init__(self, default: object) -> None:
        self.default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, loss: "BuiltInLoss | None", owner: type) -> Any:
        if loss is None:
            return self
        value = loss._options.get(self._name, self.default)
        if isinstance(value, np.ndarray):
            value = value.view()
            value.flags.writeable = False
        return value

    def __set__(self, loss: "BuiltInLoss", value: object) -> None:
        raise AttributeError(f"{type(loss).__name__}: {self._name} is fixed; make a new loss")


class BuiltInLoss(TracedLoss):
    """A traced loss that also checks its targets, and takes sample weights.

    The ``target`` of its `_value` is a list, of `WeightedTargets.arrays` as tensors.
    """

    _runners = {}  # noqa: RUF012  (Equal losses share their plans, so a new one is quick at once.)
    _options: Mapping[str, Any] = MappingProxyType({})
    """The settings that differ from their defaults."""
    _kernel: ClassVar[type | None] = None
    """The trait that computes it in one call, if it has no options and no weights."""
    _takes_labels: ClassVar[bool] = False
    _classifies: ClassVar[bool] = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__module__.startswith(__package__):
            name_constructor(cls)
        for name in vars(cls):
            if isinstance(getattr(super(cls, cls), name, None), Setting):
                raise TypeError(
                    f"{cls.__name__}: {name} is a setting of the built-in loss; pass it to "
                    "super().__init__, or give the attribute another name"
                )

    def __init__(self) -> None:
        self._configure()

    def _configure(self, **settings: object) -> None:
        vars(self)["_options"] = {
            name: value
            for name, value in settings.items()
            if isinstance(value, np.ndarray) or value != getattr(type(self), name).default
        }

    def __repr__(self) -> str:
        options = (f"{name}={value!r}" for name, value in self._options.items())
        return f"{type(self).__qualname__}({', '.join(options)})"

    def _identity(self) -> Hashable:
        options = self._options.items()
        return type(self), *((k, np.shape(v), np.asarray(v).tobytes()) for k, v in options)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BuiltInLoss) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __call__(self, backend: Any, output: Any, target: Any = MISSING) -> Any:
        """Return the mean loss, and its gradient with respect to ``output``.

        Within another loss, ``loss(output, target)`` returns the mean loss as a tensor.
        """
        if target is MISSING:
            return self._called_in_trace(backend, output)
        output = backend.asarray(output)
        y = backend.to_numpy(backend.asarray(target))
        y = self._target_check(y, output.shape).apply(y)
        if self._is_plain() and (self._is_labels(y) or not self._takes_labels):
            # One kernel needs no plan, and the output then stays on its device.
            target = backend.asarray(y, INT64 if self._takes_labels else output.dtype)
            grad = backend.empty(output.shape, output.dtype)
            return self._call_kernel(backend, output, target, grad), grad
        dtype = numpy_type(output.dtype)
        if dtype.kind != "f":
            raise TypeError(f"{type(self).__name__}: the output is {output.dtype}, not floats")
        arrays, _, weight = self._weigh(y, None)
        if not weight:
            return math.nan, backend.zeros(output.shape, output.dtype)
        arrays = [a if self._is_labels(a) else converted("target", a, dtype) for a in arrays]
        return self._run(backend, backend.to_numpy(output), arrays, self._identity())

    def _is_plain(self) -> bool:
        """Say whether it is what its kernel computes, with no options."""
        return self._kernel is not None and not self._options

    def _is_labels(self, array: Shaped) -> bool:
        """Say whether one of `_weigh`'s arrays stays int64. The others get the output's type."""
        return self._takes_labels and array.dtype == INT64

    def _traits(self) -> tuple[type, ...]:
        """Return the traits that a backend needs for it."""
        return (self._kernel,) if self._kernel else (traits.Elementwise, traits.Reduce)

    def _terms_per_weight(self, terms_per_sample: int) -> int:
        """Return how many terms weigh 1. The two plain losses weigh a batch by its samples."""
        return larger(terms_per_sample, 1) if self._is_plain() else 1

    def _target_check(self, y: Shaped, output_shape: Shape) -> TargetCheck:
        """Check the shape of ``y``, and return the check for the values of such targets."""
        raise NotImplementedError

    def _factor_shapes(self, y: Shaped, is_weighted: bool) -> list[Shape]:
        """Return the shapes of the factors that `_weigh` gives for such checked targets."""
        raise NotImplementedError

    def _count(self, y: Shaped) -> float:
        """Return the divisor and the weight of checked targets that get no factors."""
        raise NotImplementedError

    def _weigh(self, y: Array, sample_weight: Array | None) -> WeightedTargets:
        """Weigh checked targets."""
        if self._factor_shapes(y, sample_weight is not None):
            return self._with_factors(y, sample_weight)
        count = self._count(y)
        return WeightedTargets([y], count, count)

    def _with_factors(self, y: Array, sample_weight: Array | None) -> WeightedTargets:
        """Weigh checked targets that get factors."""
        raise NotImplementedError

    def _call_kernel(self, backend: Any, output: Any, target: Any, grad: Any) -> float:
        """Run `_kernel` on a backend's tensors."""
        raise NotImplementedError

    def _hits(self, output: Array, y: Array) -> tuple[Array, Array | None]:
        """Say which of a classifier's answers are right, and which count, unless all do."""
        raise NotImplementedError


def times(factor: Tensor | Array | int, x: Tensor) -> Tensor:
    """Return ``factor * x``, where 0 times anything is 0."""
    product: Tensor = ops.where(factor == 0, 0, factor * x)
    return product


def per_sample(weights: Array, ndim: int) -> Array:
    """Return a vector of weights so that it broadcasts along the first of ``ndim`` axes."""
    return weights.reshape(-1, *[1] * (ndim - 1))


def checked_weights(name: str, given: ArrayLike) -> Array:
    """Return a float64 copy of weights, which must be finite and not negative."""
    weights = real_array(name, given).astype(FLOAT64)
    check_range(f"{name} holds", weights)
    with np.errstate(over="ignore"):
        if weights.sum() == math.inf:
            raise ValueError(f"{name} is so large that its sum overflows; scale it down")
    return weights


def check_range(what: str, values: Array, most: float = math.inf) -> Array:
    """Return ``values``, which must be finite and from 0 to ``most``."""
    fits = (values >= 0) & (values <= most) & np.isfinite(values)
    if not fits.all():
        rule = "finite and at least 0" if most == math.inf else f"from 0 to {most:g}"
        raise ValueError(f"{what} {values[~fits].flat[0]}, but each must be {rule}")
    return values
