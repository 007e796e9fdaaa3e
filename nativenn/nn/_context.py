"""`Context`: what a layer works with during a pass."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from nativenn.nn._layer import JointLayer, is_built_in
from nativenn.nn._tape import Tape, copier
from nativenn.traits._values import Shape

if TYPE_CHECKING:
    from nativenn.nn._graph import Node
    from nativenn.nn._store import Store


class _Tensors(dict[str, Any]):
    """A layer's tensors by name. Assigning to one overwrites its values, so the model sees them."""

    def __init__(self, backend: Any, tensors: dict[str, Any]) -> None:
        super().__init__(tensors)
        self._backend = backend

    def __setitem__(self, name: str, value: Any) -> None:
        if value is not self[name]:
            self._backend.load(self[name], self._backend.to_numpy(self._backend.asarray(value)))


class Context:
    """What a layer's `forward` and backward methods get. Models create these.

    ``backend`` and ``dtype`` are the model's. ``params``, ``grads`` and ``state`` hold this layer's
    tensors by name. ``training`` is false in `predict`, and for a frozen layer. ``saved`` is an
    empty dict as `forward` starts, and keeps whatever it puts or assigns there.
    """

    def __init__(
        self, node: "Node", store: "Store", tape: Tape | None, training: bool, backward: bool
    ) -> None:
        self._node, self._store = node, store
        # A custom layer may branch on values or draw random numbers, so it is never recorded. It
        # runs each time, between the recorded calls of the layers round it.
        self._outer_tape = tape
        self._tape = tape if is_built_in(node.layer) else None
        self._children = [Context(n, store, self._tape, training, backward) for n in node.children]
        self._kept: Any = None
        self._rng: np.random.Generator | None = None
        self._rng_pass = -1

        params = {name: node.qualify(name) for name in node.params}
        state = {name: node.qualify(name) for name in node.state}
        frozen = bool(params or state) and store.frozen.issuperset((params or state).values())
        self._learns: bool = (bool(params) and not frozen) or any(c._learns for c in self._children)

        self.backend: Any = store.backend if self._tape is None else self._tape
        self.dtype = store.dtype
        self.training = training and not frozen
        self.saved: Any = {}
        self.params: dict[str, Any] = self._own(params, store.params.__getitem__)
        self.state: dict[str, Any] = self._own(state, store.state.__getitem__)
        self.grads: dict[str, Any] = self._own(
            params if backward and not frozen else {}, self._grad
        )

    @property
    def rng(self) -> np.random.Generator:
        """A generator for this layer and this training pass. A resumed run draws the same."""
        store = self._store
        if self._rng is None or self._rng_pass != store.attempts:
            key = (store.rank, self._node.index, store.passes)
            self._rng = np.random.default_rng(np.random.SeedSequence(store.seed, spawn_key=key))
            self._rng_pass = store.attempts
        return self._rng

    def empty(self, shape: Shape) -> Any:
        """Return a new tensor of the model's type, whose elements are not set."""
        if self._tape is None:
            return self.backend.empty(shape, self.dtype)
        return self._tape.slot(shape)

    def _own(self, names: dict[str, str], find: Callable[[str], Any]) -> _Tensors:
        return _Tensors(self._store.backend, {name: find(full) for name, full in names.items()})

    def _grad(self, name: str) -> Any:
        """Return where a gradient goes: nowhere that matters, if its parameter is frozen."""
        store = self._store
        return self.empty(store.params[name].shape) if name in store.frozen else store.grad(name)

    def _copy(self, x: Any) -> Any:
        """Return a copy that may be overwritten. A tape skips it where ``x`` is not used again."""
        out = self.empty(x.shape)
        if self._tape is None:
            copier(self.backend, out, x)()
        else:
            self._tape.copy(x, out=out)
        return out

    def _each_pass(self, function: Callable[..., object], *tensors: Any) -> None:
        """Call ``function(backend, *tensors)`` on every pass, for work that changes each time."""
        if self._tape is None:
            function(self.backend, *tensors)
        else:
            self._tape.python(function, *tensors)

    def _forward(self, x: Any) -> Any:
        """Run or record the layer. ``x`` keeps its values."""
        if is_built_in(self._node.layer):
            return self._node.layer.forward(self, x)
        self._x = self._lend(x)
        y = self._result((x.shape[0], *self._node.output_shape))
        self._call(self._custom_forward, y, self._x)
        return y

    def _backward(self, dy: Any, param_grads: bool, input_grad: bool) -> Any:
        """Run or record the backward passes that are asked for. ``dy`` keeps its values."""
        layer = self._node.layer
        param_grads = param_grads and self._learns
        if not (param_grads or input_grad):
            return None
        if not is_built_in(layer):
            dx = self._result(self._x.shape) if input_grad else None
            # Naming the input keeps its buffer from reuse, since the layer may have saved it.
            self._call(self._custom_backward, dx, self._lend(dy), param_grads, self._x)
            return dx
        if isinstance(layer, JointLayer):
            return layer._backward(self, dy, param_grads, input_grad)
        if param_grads:
            layer.backward_params(self, dy)
        return layer.backward_input(self, dy) if input_grad else None

    # A custom layer gets tensors of its own, and its results are copied into the model's.

    def _lend(self, x: Any) -> Any:
        tape = self._outer_tape
        return self._copy(x) if tape is None else tape.copy(x, out=tape.slot(x.shape))

    def _result(self, shape: Shape) -> Any:
        return self.empty(shape) if self._outer_tape is None else self._outer_tape.slot(shape)

    def _call(self, function: Callable[..., object], *args: Any) -> None:
        if self._outer_tape is None:
            function(self.backend, *args)
        else:
            self._outer_tape.python(function, *args)

    def _custom_forward(self, backend: Any, y: Any, x: Any) -> None:
        self.saved = {}
        self._deliver("forward", y, self._node.layer.forward(self, x))

    def _custom_backward(self, backend: Any, dx: Any, dy: Any, param_grads: bool, x: Any) -> None:
        layer = self._node.layer
        if param_grads:
            layer.backward_params(self, dy if dx is None else self._copy(dy))
        if dx is not None:
            self._deliver("backward_input", dx, layer.backward_input(self, dy))

    def _deliver(self, method: str, dst: Any, result: Any) -> None:
        backend, node = self.backend, self._node
        shape = getattr(result, "shape", None)
        if shape != dst.shape:
            found = f"{type(result).__name__}, not a tensor" if shape is None else f"shape {shape}"
            raise (TypeError if shape is None else ValueError)(
                f"{type(node.layer).__name__}.{method} of layer {node.name!r} returned {found}; "
                f"the model expects shape {dst.shape}"
            )
        backend.load(dst, backend.to_numpy(backend.asarray(result)))
