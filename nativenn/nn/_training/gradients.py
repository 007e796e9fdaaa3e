"""What happens to gradients between the backward pass and the update: accumulation and clipping."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from nativenn._dispatch.binding import bind
from nativenn._dispatch.kernel_call import BoundCall, Cell, KernelCall
from nativenn._graph.lower import can_cut, copier
from nativenn.nn._model.store import Store
from nativenn.nn._training.finite import FiniteCheck

_CLIPPING_EPS = 1e-6  # PyTorch's clip_grad_norm_ adds this to the norm.
_LEAST_FACTOR = 1e-30


class LiveGradients:
    """The live gradients of the parameters that learn while ``frozen`` are the frozen ones."""

    def __init__(self, store: Store) -> None:
        self.backend, self.frozen, self._dtype = store.backend, store.frozen, store.dtype
        self.tensors = {name: grad for name, _, grad in store.trainable()}
        self.finite = FiniteCheck(self.backend, self.tensors)
        self._factor = Cell(1.0)
        self._partners: dict[str, Any] | None = None
        self._add_calls: list[BoundCall] = []
        self._copy_calls: list[BoundCall] = []

    def scale(self, factor: float) -> None:
        """Multiply them all."""
        # Float32 holds the square root of a factor that is too small for it.
        parts = [math.sqrt(factor)] * 2 if factor < _LEAST_FACTOR else [factor]
        for part in parts:
            self._factor.value = part
            for call in self._scale_calls:
                call()

    @cached_property
    def _scale_calls(self) -> list[BoundCall]:
        grads = self.tensors.values()
        return [bind(self.backend, KernelCall("_scale", grad, self._factor)) for grad in grads]

    def add(self, factor: float, partners: dict[str, Any]) -> None:
        """Add ``factor`` times the tensor of the same name to each, where there is one."""
        self._bind_to(partners)
        self._factor.value = factor
        for call in self._add_calls:
            call()

    def copy_to(self, partners: dict[str, Any]) -> None:
        """Copy each to the tensor of the same name."""
        self._bind_to(partners)
        for call in self._copy_calls:
            call()

    def _bind_to(self, partners: dict[str, Any]) -> None:
        if partners is self._partners:
            return
        backend = self.backend
        pairs = [(grad, partners[name]) for name, grad in self.tensors.items() if name in partners]
        self._add_calls = [
            bind(backend, KernelCall("_axpy", grad, self._factor, other)) for grad, other in pairs
        ]
        self._copy_calls = [copier(backend, other, grad) for grad, other in pairs]
        self._partners = partners

    @cached_property
    def _mean_squares(self) -> list[tuple[int, Callable[[], Any]]]:
        """The size of each, with a call that returns its mean squared difference from zeros."""
        backend, calls = self.backend, []
        sizes = [math.prod(grad.shape) for grad in self.tensors.values()]
        shared = backend.zeros(max(sizes, default=0), self._dtype)
        for grad, size in zip(self.tensors.values(), sizes, strict=True):
            if not size:
                continue
            zeros = shared[:size] if can_cut(backend, shared) else backend.zeros(size, self._dtype)
            mean_square = bind(backend, KernelCall("_mse", grad.reshape((size,)), zeros))
            calls.append((size, mean_square))
        return calls

    def norm(self) -> float:
        """Return their 2-norm as one vector. It is finite if they are, though squares overflow."""
        norm = math.sqrt(sum([size * float(call()) for size, call in self._mean_squares]))
        if math.isfinite(norm):
            return norm
        arrays = [self.backend.to_numpy(grad) for grad in self.tensors.values()]
        peak = float(np.max([np.abs(array).max(initial=0) for array in arrays]))
        if not math.isfinite(peak):
            return peak
        return peak * math.sqrt(sum(np.square(a.astype(np.float64) / peak).sum() for a in arrays))


def clipping_factor(norm: float, limit: float) -> float:
    """Return what PyTorch's ``clip_grad_norm_`` multiplies gradients of this norm by."""
    return min(limit / (norm + _CLIPPING_EPS), 1.0)


class Accumulator:
    """The batches since the last update, with the weighted mean of their gradients."""

    def __init__(self) -> None:
        self.means: dict[str, Any] = {}
        self.clear()

    def clear(self) -> None:
        """Forget the batches. The tensors stay, to be used again."""
        self.count = 0
        # These two are sums over the batches and over all ranks.
        self.divisor = 0.0
        self.weight = 0.0
        self.local_divisor: float | None = None
        """If the means are of this rank's parts alone, the sum of those parts' divisors."""

    def blend_into(self, gradients: LiveGradients, divisor: float, ranks: int) -> float:
        """Turn a batch's gradients into the mean with the earlier ones. Return its divisor."""
        earlier = self.divisor / ranks if self.local_divisor is None else self.local_divisor
        if not earlier:
            return divisor
        total = earlier + divisor
        if divisor:
            gradients.scale(divisor / total)
        else:
            # No backward pass has run, so the gradients are stale, and may even be NaN.
            for grad in gradients.tensors.values():
                gradients.backend.fill_scalar(grad, 0.0)
        gradients.add(earlier / total, self.means)
        return total

    def add(
        self, gradients: LiveGradients, divisor: float, weight: float, local_divisor: float | None
    ) -> None:
        """Count a batch, and keep the gradients that `blend_into` has left."""
        backend, grads = gradients.backend, gradients.tensors
        if grads.keys() != self.means.keys():
            self.means = {name: backend.empty(t.shape, t.dtype) for name, t in grads.items()}
        gradients.copy_to(self.means)
        self.count += 1
        self.divisor += divisor
        self.weight += weight
        self.local_divisor = local_divisor
