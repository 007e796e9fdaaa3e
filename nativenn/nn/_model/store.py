"""A model's tensors, and the counters that its randomness comes from."""

import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from threading import RLock
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import Shape, describe, numpy_type, real_array
from nativenn._graph.lower import upload
from nativenn._interrupts import uninterrupted
from nativenn.nn._checkpoint.quantized import NarrowWeight, StoredWeight
from nativenn.nn._layers.tree import LayerInfo
from nativenn.nn._model.aliases import Aliases
from nativenn.nn._model.packed import PackedWeights
from nativenn.nn._names import covered, listed, mismatch, prefix_remedy


class Store:
    """Everything about a model that changes. Tensors are updated in place, never replaced.

    A model that only predicts may free a parameter of which it has a packed copy. The parameter is
    unpacked again when someone asks for it. Quantized weights are in ``packed`` alone.
    """

    def __init__(self, backend: Any, dtype: np.dtype[Any], seed: int, winograd: bool) -> None:
        self.backend = backend
        self.dtype = dtype
        self.winograd = winograd
        self.names: list[str] = []
        """Those of the state dict, in its order."""
        self.packed = PackedWeights(backend)
        self._tensors: dict[str, Any] = {}
        self._params: dict[str, Any] = {}
        self._released: dict[str, Callable[[], NDArray[Any]]] = {}
        self._pinned: set[str] = set()
        self.exposed = False
        """Whether the dicts of tensors have been given out, after which none may be freed."""
        # One for each process, since a fork may come while another thread has the lock.
        self._locks: dict[int, RLock] = defaultdict(RLock)
        self.state: dict[str, Any] = {}
        self.frozen: frozenset[str] = frozenset()
        self._grads: dict[str, Any] = {}
        # Random draws are a function of these, so a resumed run needs nothing more.
        self.seed = seed
        self.passes = 0
        self.rank = 0
        self.attempts = 0
        """The number of training passes, including those that were undone."""
        self.changes = 0
        """The number of events, such as updates, that have made earlier activations stale."""
        self.version = object()
        """A token that is replaced whenever a tensor may have changed."""
        self.aliases = Aliases()

    @property
    def lock(self) -> RLock:
        """The lock for freeing tensors, unpacking them, and making packed copies."""
        return self._locks[os.getpid()]

    @property
    def tensors(self) -> dict[str, Any]:
        """The parameters and the state."""
        self._expose()
        return self._tensors

    @property
    def params(self) -> dict[str, Any]:
        """The parameters."""
        self._expose()
        return self._params

    def _expose(self) -> None:
        if not self.exposed:
            with self.lock:
                self._unpack(list(self._released))
                self.exposed = True

    def pin(self, name: str) -> Any:
        """Return one tensor, and never free it."""
        if name in self.packed.tensors:
            return self.packed.tensors[name]
        with self.lock:
            self._pinned.add(name)
            self._unpack(self._released.keys() & {name})
            return self._tensors[name]

    def peek(self, name: str) -> Any:
        """Return a tensor that the caller only reads. A freed parameter comes as a copy."""
        if name in self.packed.tensors:
            return self.packed.tensors[name]
        with self.lock:
            recover = self._released.get(name)
            return self._tensors[name] if recover is None else upload(self.backend, recover())

    def release(self, name: str, recover: Callable[[], NDArray[Any]]) -> None:
        """Free a parameter that nobody holds. The caller has the lock."""
        if not self.exposed and name not in self._pinned and name in self._params:
            self._released[name] = recover
            self._tensors[name] = self._params[name] = None

    def _unpack(self, names: Iterable[str]) -> None:
        for name in names:
            self._tensors[name] = self._params[name] = self.peek(name)
            del self._released[name]

    def touch(self) -> None:
        """Record that tensors may have changed. Each writer calls this last, even if it fails."""
        self.version = object()

    def aliased(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """Return aliases of tensors for a user, who may write to them for as long as they live."""
        aliases = {name: self.aliases.of(name, tensor) for name, tensor in tensors.items()}
        self.touch()
        return aliases

    def begin_pass(self) -> None:
        """Move on to the next training pass's random draws."""
        self.passes += 1
        self.attempts += 1
        self.touch()

    def allocate(
        self,
        root: LayerInfo,
        fill: Callable[[Any, str, Any], None] | None,
        quantized: Collection[str] = (),
    ) -> None:
        """Create the tensors of ``root``, with initial values or by ``fill(backend, name, t)``.

        The caller writes the ``quantized`` ones to ``packed``.
        """
        trained, declared = root.parameters(), root.tensors()
        self.names = list(declared)
        declared = {name: t for name, t in declared.items() if name not in quantized}
        for name, t in declared.items():
            tensor = self.backend.empty(t.shape, t.dtype)
            self._tensors[name] = tensor
            if name in trained:
                self._params[name] = tensor
            else:
                self.state[name] = tensor
            if fill is None:
                self.backend.load(tensor, t.values())
        if fill is not None:
            for name in sorted(declared):
                fill(self.backend, name, self._tensors[name])

    def grad(self, name: str) -> Any:
        """Return a parameter's gradient. A model that only predicts never allocates one."""
        if name not in self._grads:
            self._grads[name] = self.backend.zeros(self.params[name].shape, self.dtype)
        return self._grads[name]

    def trainable(self) -> list[tuple[str, Any, Any]]:
        """List the name, the tensor and the gradient of each parameter that is not frozen."""
        return [
            (name, param, self.grad(name))
            for name, param in self.params.items()
            if name not in self.frozen
        ]

    def set_frozen(self, names: Iterable[str]) -> None:
        """Freeze these tensors, and clear their gradients. State follows its layer's parameters."""
        frozen = {*names, *self.packed}
        unknown = frozen.difference(self.names)
        if unknown:
            raise ValueError(f"there are no tensors named {listed(unknown)} to freeze")
        with_parameters = {_owner(name) for name in (*self._params, *self.packed)}
        learning = {_owner(name) for name in self._params.keys() - frozen}
        for name in self.state:
            if _owner(name) in learning:
                frozen.discard(name)
            elif _owner(name) in with_parameters:
                frozen.add(name)
        self.frozen = frozenset(frozen)
        for name in self.frozen & self._grads.keys():
            self.backend.fill_scalar(self._grads[name], 0.0)

    def matching(self, op: str, prefixes: tuple[str, ...]) -> set[str]:
        """Return the names that start with one of ``prefixes``, or all if there is none."""
        found = set() if prefixes else set(self.names)
        for prefix in prefixes:
            if not isinstance(prefix, str):
                raise TypeError(f"{op}: a prefix must be a string, not {describe(prefix)}")
            names = covered(prefix, self.names)
            if not names:
                tops = dict.fromkeys(name.partition(".")[0] for name in self.names)
                raise ValueError(
                    f"{op}: no parameter is named {prefix!r} or lies under it; "
                    f"the layers with parameters are {listed(tops)}"
                )
            found |= names
        return found

    def array(self, name: str) -> NDArray[Any]:
        """Return a tensor's values, which may share its memory. A quantized weight is widened."""
        if name in self.packed:
            return self.packed.read(name).widened()
        array: NDArray[Any] = self.backend.to_numpy(self.peek(name))
        return array

    def arrays(self) -> dict[str, NDArray[Any]]:
        """Return the `array` of each name."""
        return {name: self.array(name) for name in self.names}

    def plain_arrays(self) -> dict[str, NDArray[Any]]:
        """As `arrays`, without the quantized weights."""
        return {name: self.array(name) for name in self._tensors}

    def assign(self, values: Mapping[str, Any], strict: bool) -> tuple[list[str], list[str]]:
        """Load a state dict whole or not at all. Return its missing and its unexpected names."""
        missing, unexpected = self._compare_names(values, strict)
        with self.lock:
            self._unpack(list(self._released))
            new = {name: self._checked(name, values[name]) for name in self.names if name in values}
            uninterrupted(self._overwrite, new)
        return missing, unexpected

    def _checked(self, name: str, value: object) -> Any:
        """Return what to write to a tensor. A weight of fewer bits stays narrow until then."""
        encoding = self.packed.get(name)
        if encoding is None:
            shape, dtype = self._tensors[name].shape, numpy_type(self._tensors[name].dtype)
            if isinstance(value, NarrowWeight) and value.shape == shape and dtype.kind == "f":
                return value
            return _converted(name, value, shape, dtype)
        if isinstance(value, StoredWeight) and value.encoding == encoding:
            return value
        array = _converted(name, value, encoding.shape, self.dtype)
        # Rounding again could move the last bit of a scale.
        present = self.packed.read(name)
        if np.array_equal(array, present.widened()):
            return present
        return StoredWeight.of("load_state_dict", name, array, encoding)

    def _compare_names(
        self, values: Mapping[str, Any], strict: bool
    ) -> tuple[list[str], list[str]]:
        op = "load_state_dict"
        if not isinstance(values, Mapping):
            raise TypeError(
                f"{op}: expected a dict of arrays by name, or a path, not {describe(values)}"
            )
        # PyTorch excuses a missing counter too: older weights, torchvision's among them, have none.
        missing = [
            name
            for name in self.names
            if name not in values and not name.endswith(".num_batches_tracked")
        ]
        known = set(self.names)
        unexpected = [name for name in values if name not in known]
        no_name_fits = len(unexpected) == len(values) and bool(known)
        if strict and (missing or unexpected):
            remedy = prefix_remedy(missing, unexpected)
            remedy = remedy or ("no name fits" if no_name_fits else "strict=False skips those")
            raise ValueError(f"{op}: {mismatch(missing, unexpected)}; {remedy}")
        if no_name_fits:
            remedy = prefix_remedy(missing, unexpected) or f"the model's are {listed(missing, 3)}"
            warnings.warn(f"{op}: nothing was loaded, since no name fits; {remedy}", stacklevel=4)
        return missing, unexpected

    def _overwrite(self, values: Mapping[str, Any]) -> None:
        self.changes += 1
        try:
            for name, value in values.items():
                if name in self.packed:
                    self.packed.write(name, value)
                else:
                    self.backend.load(self._tensors[name], np.asarray(value))
        finally:
            self.touch()


def _converted(name: str, value: object, shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return ``value`` in a tensor's type, as a copy: it may be another live parameter."""
    what = f"load_state_dict: {name!r}"
    array = real_array(what, value)
    if array.shape != shape:
        raise ValueError(f"{what} has shape {array.shape}, but the model needs {shape}")
    if dtype.kind != "f" and not np.all(np.isfinite(array) & (array == array.round())):
        raise ValueError(f"{what} must hold whole numbers")
    with np.errstate(over="ignore"):
        return array.astype(dtype)


def _owner(name: str) -> str:
    return name.rpartition(".")[0]
