"""What a running graph takes from its model besides tensors: random seeds, and layers' contexts."""

import struct
from typing import Any

import numpy as np

from nativenn.nn._layers.context import Context
from nativenn.nn._layers.scope import DrawKey
from nativenn.nn._layers.tree import LayerInfo
from nativenn.nn._model.store import Store


class Runtime:
    """The value of a graph's input ``runtime``.

    Each random draw follows from a hash of the model's seed and of the draw's place in the run.
    No generator carries state from pass to pass, so a resumed run needs only the count of passes.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self.batch = 0
        """Which batch of one `predict` call is running, so that each draws other numbers."""

    def _hash(self, key: DrawKey) -> bytes:
        import hashlib  # It loads OpenSSL, which a model that draws nothing is spared.

        store = self._store
        place = store.seed, store.rank, store.passes, self.batch, *key
        return hashlib.sha256(struct.pack(f"<{len(place)}Q", *place)).digest()

    def seed(self, key: DrawKey) -> int:
        """Return 64 random bits for a draw of this pass."""
        return int.from_bytes(self._hash(key)[:8], "little")

    def state(self, key: DrawKey) -> dict[str, Any]:
        """Return the state of a PCG64 for a draw of this pass."""
        state, increment = divmod(int.from_bytes(self._hash(key), "little"), 2**128)
        position = {"state": state, "inc": increment | 1}
        return {"bit_generator": "PCG64", "state": position, "has_uint32": 0, "uinteger": 0}

    def generator(self, key: DrawKey) -> "np.random.Generator":
        """Return a new generator for a draw of this pass."""
        return np.random.default_rng(self.seed(key))

    def grad(self, name: str) -> Any:
        """Return a parameter's gradient, or ``None`` if it is frozen."""
        return None if name in self._store.frozen else self._store.grad(name)

    def context(self, info: LayerInfo, key: DrawKey, training: bool, backward: bool) -> Context:
        """Return the context for one call of a custom layer in a plan."""
        store = self._store
        frozen = info.is_frozen(store.frozen)
        params = {name: store.params[info.qualify(name)] for name in info.params}
        state = {name: store.state[info.qualify(name)] for name in info.state}
        grads = {}
        if backward and not frozen:
            for name, param in params.items():
                grads[name] = self.grad(info.qualify(name))
                if grads[name] is None:  # The layer writes the gradient of a frozen one too.
                    grads[name] = store.backend.empty(param.shape, param.dtype)
        generators: dict[int, np.random.Generator] = {}

        def rng() -> "np.random.Generator":
            if store.attempts not in generators:
                generators.clear()
                generators[store.attempts] = self.generator(key)
            return generators[store.attempts]

        learning = training and not frozen
        return Context(store.backend, store.dtype, learning, params, grads, state, rng)
