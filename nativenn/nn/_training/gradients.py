"""What happens to gradients between the backward pass and the update: accumulation and clipping."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nativenn import traits
from nativenn._dispatch.bind import bind, hook
from nativenn._graph.lower import can_cut, copier
from nativenn.nn._model.store import Store

_CLIPPING_EPS = 1e-6  # PyTorch's
_LEAST_FACTOR = 1e-30


def scale(store: Store, factor: float) -> None:
    """Multiply the gradients of the parameters that learn."""
    apply = hook(store.backend, traits.Scale.scale) or store.backend.scale
    # Float32 holds the square root of a factor that is too small for it.
    for part in (math.sqrt(factor),) * 2 if factor < _LEAST_FACTOR else (factor,):
        for _, _, grad in store.trainable():
            apply(grad, part)


class Gathered:
    """The batches since the last update, with the weighted mean of their gradients."""

    def __init__(self) -> None:
        self.means: dict[str, Any] = {}
        self.clear()

    def clear(self) -> None:
        """Forget the batches. The tensors stay, to be used again."""
        self.count = 0
        self.divisor = self.weight = 0.0
        """The sums of the batches', over all ranks."""
        self.own: float | None = None
        """If the means are of this rank's parts alone, the sum of their divisors."""

    def blend(self, store: Store, divisor: float, ranks: int) -> float:
        """Make the model's gradients the mean of these and a batch's. Return its divisor."""
        earlier = self.divisor / ranks if self.own is None else self.own
        if not earlier:
            return divisor
        backend, both = store.backend, earlier + divisor
        if divisor:
            scale(store, divisor / both)
        add = hook(backend, traits.Axpy.axpy) or backend.axpy
        for name, _, grad in store.trainable():
            if not divisor:
                backend.fill_scalar(grad, 0.0)
            if name in self.means:
                add(grad, earlier / both, self.means[name])
        return both

    def keep(self, store: Store, divisor: float, weight: float, own: float | None) -> None:
        """Count a batch, after `blend`."""
        backend, grads = store.backend, {name: grad for name, _, grad in store.trainable()}
        if grads.keys() != self.means.keys():
            self.means = {name: backend.empty(t.shape, t.dtype) for name, t in grads.items()}
        for name, grad in grads.items():
            copier(backend, self.means[name], grad)()
        self.count += 1
        self.divisor, self.weight, self.own = self.divisor + divisor, self.weight + weight, own


class Norm:
    """The 2-norm of all the gradients of the parameters that learn, as one vector."""

    def __init__(self, store: Store) -> None:
        backend, self.frozen = store.backend, store.frozen
        self._backend = backend
        self._grads = [grad for _, _, grad in store.trainable() if math.prod(grad.shape)]
        sizes = [math.prod(grad.shape) for grad in self._grads]
        most = backend.zeros(max(sizes, default=0), store.dtype)
        self._mean_squares: list[tuple[int, Callable[[], float]]] = []
        for grad, size in zip(self._grads, sizes, strict=True):
            zeros = most[:size] if can_cut(backend, most) else backend.zeros(size, store.dtype)
            self._mean_squares.append(
                (size, bind(backend, "mse", a=grad.reshape((size,)), b=zeros))
            )

    def __call__(self) -> float:
        """Return it. It is finite if the gradients are, though their squares may overflow."""
        norm = math.sqrt(sum([size * float(call()) for size, call in self._mean_squares]))
        if math.isfinite(norm):
            return norm
        arrays = [self._backend.to_numpy(grad) for grad in self._grads]
        peak = float(np.max([np.abs(array).max() for array in arrays]))
        if not math.isfinite(peak):
            return peak
        return peak * math.sqrt(sum(np.square(a.astype(np.float64) / peak).sum() for a in arrays))


def clipping_factor(norm: float, limit: float) -> float:
    """Return what PyTorch's ``clip_grad_norm_`` multiplies gradients of this norm by."""
    return min(limit / (norm + _CLIPPING_EPS), 1.0)
