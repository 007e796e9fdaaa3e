"""A model's tensors, and the counters that its randomness comes from."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import describe, real_array
from nativenn.nn._layers.site import Site
from nativenn.nn._model.loans import Loans
from nativenn.nn._names import listed, mismatch


class Store:
    """Everything about a model that changes. Tensors are updated in place, never replaced."""

    def __init__(self, backend: Any, dtype: np.dtype[Any], seed: int, winograd: bool) -> None:
        self.backend = backend
        self.dtype = dtype
        self.winograd = winograd
        self.tensors: dict[str, Any] = {}
        self.params: dict[str, Any] = {}
        self.state: dict[str, Any] = {}
        self.frozen: frozenset[str] = frozenset()
        self._grads: dict[str, Any] = {}
        # Random draws are a function of these, so a resumed run needs nothing more.
        self.seed = seed
        self.passes = 0
        self.rank = 0
        self.attempts = 0
        """Like ``passes``, but it also counts those that were undone."""
        self.changes = 0
        """Counts what makes the activations of an earlier pass stale, such as an update."""
        self.version = object()
        """Is another object whenever a tensor may have other values."""
        self.loans = Loans()

    def touch(self) -> None:
        """Note that tensors may have changed. Every writer calls this last, even if it fails."""
        self.version = object()

    def lend(self) -> dict[str, Any]:
        """Return the parameters for users' code, which may write to them while it holds them."""
        lent = {name: self.loans.lend(name, param) for name, param in self.params.items()}
        self.touch()
        return lent

    def begin_pass(self) -> None:
        """Move on to the next training pass's random draws."""
        self.passes += 1
        self.attempts += 1
        self.touch()

    def allocate(self, root: Site, read: Callable[[str], NDArray[Any]] | None) -> None:
        """Create the tensors of ``root``, with the values of ``read`` or else initial ones."""
        trained = root.parameters()
        for name, declared in root.tensors().items():
            tensor = self.backend.empty(declared.shape, declared.dtype)
            self.backend.load(tensor, declared.values() if read is None else read(name))
            self.tensors[name] = (self.params if name in trained else self.state)[name] = tensor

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
        frozen = set(names)
        if unknown := frozen - self.tensors.keys():
            raise ValueError(f"there are no tensors named {listed(unknown)} to freeze")
        owners = {_owner(name) for name in self.params}
        learning = {_owner(name) for name in self.params.keys() - frozen}
        frozen |= {name for name in self.state if _owner(name) in owners}
        self.frozen = frozenset(frozen - {n for n in self.state if _owner(n) in learning})
        for name in self.frozen & self._grads.keys():
            self.backend.fill_scalar(self._grads[name], 0.0)

    def matching(self, op: str, prefixes: tuple[str, ...]) -> set[str]:
        """Return the names that start with one of ``prefixes``, or all if there is none."""
        found = set() if prefixes else set(self.tensors)
        for prefix in prefixes:
            if not isinstance(prefix, str):
                raise TypeError(f"{op}: a prefix must be a string, not {describe(prefix)}")
            start = prefix.removesuffix(".") + "." if prefix else ""
            names = {name for name in self.tensors if f"{name}.".startswith(start)}
            if not names:
                tops = dict.fromkeys(name.partition(".")[0] for name in self.tensors)
                raise ValueError(
                    f"{op}: no parameter is named {prefix!r} or lies under it; "
                    f"the layers with parameters are {listed(tops)}"
                )
            found |= names
        return found

    def arrays(self) -> dict[str, NDArray[Any]]:
        """Return every tensor's values, which may share its memory."""
        return {name: self.backend.to_numpy(t) for name, t in self.tensors.items()}

    def assign(self, values: Mapping[str, Any], strict: bool) -> tuple[list[str], list[str]]:
        """Load a state dict whole or not at all. Return its missing and its unexpected names."""
        op = "load_state_dict"
        if not isinstance(values, Mapping):
            raise TypeError(f"{op}: expected a dict of arrays by name, not {describe(values)}")
        # PyTorch excuses a missing counter too: older weights, torchvision's among them, have none.
        missing = [
            name
            for name in self.tensors
            if name not in values and not name.endswith(".num_batches_tracked")
        ]
        unexpected = [name for name in values if name not in self.tensors]
        if strict and (missing or unexpected):
            raise ValueError(f"{op}: {mismatch(missing, unexpected)}; strict=False skips those")
        arrays = {}
        for name, tensor in self.tensors.items():
            if name not in values:
                continue
            array = real_array(f"{op}: {name!r}", values[name])
            if array.shape != tensor.shape:
                raise ValueError(
                    f"{op}: {name!r} has shape {array.shape}, but the model needs {tensor.shape}"
                )
            if tensor.dtype.kind != "f" and not np.all(
                np.isfinite(array) & (array == array.round())
            ):
                raise ValueError(f"{op}: {name!r} must hold whole numbers")
            with np.errstate(over="ignore"):
                arrays[name] = array.astype(tensor.dtype)
        self.changes += 1
        try:
            for name, array in arrays.items():
                self.backend.load(self.tensors[name], array)
        finally:
            self.touch()
        return missing, unexpected


def _owner(name: str) -> str:
    return name.rpartition(".")[0]
