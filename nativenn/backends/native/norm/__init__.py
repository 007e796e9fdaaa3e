"""Batch normalisation."""

from nativenn import traits
from nativenn.backends.native._base import Array, Native
from nativenn.backends.native.norm import _norm

__all__: list[str] = []


class NativeNorm(Native, traits.BatchNorm[Array]):
    def _batch_moments(self, mean: Array, var: Array, x: Array) -> None:
        _norm.moments(self._engine, mean, var, x)

    def _batch_norm(
        self, out: Array, x: Array, mean: Array, var: Array, weight: Array, bias: Array, eps: float
    ) -> None:
        _norm.normalise(self._engine, out, x, mean, var, weight, bias, eps)

    def _batch_norm_backward(
        self,
        dx: Array,
        dweight: Array,
        dbias: Array,
        dy: Array,
        x: Array,
        mean: Array,
        var: Array,
        weight: Array,
        eps: float,
        training: bool,
    ) -> None:
        _norm.backward(self._engine, dx, dweight, dbias, dy, x, mean, var, weight, eps, training)
