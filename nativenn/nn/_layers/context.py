"""What a custom layer's methods work with."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nativenn._arguments import INT64, Shape, real_array, shape_of, storage_type

GeneratorSource = Callable[[], "np.random.Generator"]
"""Gives a generator on first need, since ``numpy.random`` is slow to import."""


def seeded(seed: int) -> GeneratorSource:
    """Return the source of one generator."""
    return cache(lambda: np.random.default_rng(seed))


@dataclass(frozen=True)
class Declared:
    """A tensor that a layer asks for."""

    shape: Shape
    dtype: np.dtype[Any]
    fill: Any = None

    def values(self) -> NDArray[Any]:
        """Make the initial values."""
        fill = self.fill(self.shape) if callable(self.fill) else self.fill
        if self.dtype == INT64 and np.array_equal(fill, np.round(fill)):
            fill = np.asarray(fill, INT64)
        return np.broadcast_to(fill, self.shape)


class InitContext:
    """What `Layer.init` gets: ``backend``, ``dtype``, and these members.

    Assigning an array to ``params[name]`` or ``state[name]`` declares it too.
    """

    def __init__(self, backend: Any, dtype: np.dtype[Any], rng: GeneratorSource) -> None:
        self.backend = backend
        self.dtype = dtype
        self._rng = rng
        self.params: dict[str, Any] = {}
        self.state: dict[str, Any] = {}

    @property
    def rng(self) -> "np.random.Generator":
        """The NumPy generator of initial values."""
        return self._rng()

    def add_param(self, name: str, shape: int | Shape, fill: Any = 0.0) -> None:
        """Declare a trained tensor. ``fill`` is a number, an array or a function of the shape."""
        self.params[name] = Declared(shape_of("add_param", "shape", shape), self.dtype, fill)

    def add_state(
        self, name: str, shape: int | Shape, fill: Any = 0, dtype: DTypeLike | None = None
    ) -> None:
        """Declare a tensor that is saved but not trained: int64 if ``dtype`` is an integer type."""
        is_integer = dtype is not None and storage_type("add_state", dtype).kind != "f"
        shape = shape_of("add_state", "shape", shape)
        self.state[name] = Declared(shape, INT64 if is_integer else self.dtype, fill)

    def _declarations(self) -> tuple[dict[str, Declared], dict[str, Declared]]:
        """Return the parameters and the state, whether they were added or assigned."""
        params = {name: self._declared(name, v, False) for name, v in self.params.items()}
        state = {name: self._declared(name, v, True) for name, v in self.state.items()}
        return params, state

    def _declared(self, name: str, value: Any, may_be_integer: bool) -> Declared:
        if isinstance(value, Declared):
            return value
        array = real_array(name, self.backend.to_numpy(self.backend.asarray(value)))
        is_integer = may_be_integer and array.dtype.kind != "f"
        return Declared(array.shape, INT64 if is_integer else self.dtype, array)


class _LiveTensors(dict[str, Any]):
    """A layer's tensors by name. Assigning to one overwrites its values, so the model sees them."""

    def __init__(self, backend: Any, tensors: Mapping[str, Any]) -> None:
        super().__init__(tensors)
        self._backend = backend

    def __setitem__(self, name: str, value: Any) -> None:
        if value is not self[name]:
            self._backend.load(self[name], self._backend.to_numpy(self._backend.asarray(value)))

    def update(self, *args: Any, **named: Any) -> None:
        for name, value in dict(*args, **named).items():
            self[name] = value

    def __ior__(self, other: Any) -> "_LiveTensors":  # type: ignore[override, misc]
        self.update(other)
        return self


class Context:
    """What a layer's `forward` and backward methods get. Models create these.

    ``backend`` and ``dtype`` are the model's. ``params``, ``grads`` and ``state`` hold this layer's
    tensors by name. ``training`` is false in `predict`, and for a frozen layer. ``saved`` is an
    empty dict as `forward` starts, and keeps whatever it puts or assigns there.
    """

    def __init__(
        self,
        backend: Any,
        dtype: np.dtype[Any],
        training: bool,
        params: Mapping[str, Any],
        grads: Mapping[str, Any],
        state: Mapping[str, Any],
        rng: GeneratorSource,
    ) -> None:
        self.backend = backend
        self.dtype = dtype
        self.training = training
        self.saved: Any = {}
        self.params: dict[str, Any] = _LiveTensors(backend, params)
        self.grads: dict[str, Any] = _LiveTensors(backend, grads)
        self.state: dict[str, Any] = _LiveTensors(backend, state)
        self._live = {"grads": self.grads, "state": self.state}
        self._rng = rng

    @property
    def rng(self) -> "np.random.Generator":
        """A generator for this layer and this training pass. A resumed run draws the same."""
        return self._rng()

    def empty(self, shape: Shape) -> Any:
        """Return a new tensor of the model's type, whose elements are not set."""
        return self.backend.empty(shape, self.dtype)

    def _call(self, method: Callable[..., Any], t: Any) -> Any:
        """Call a layer's method. If it replaces ``grads`` or ``state``, copy the new values in."""
        result = method(self, t)
        for name, live in self._live.items():
            assigned = getattr(self, name)
            if assigned is not live:
                setattr(self, name, live)
                live.update({key: assigned[key] for key in live if key in assigned})
        return result
