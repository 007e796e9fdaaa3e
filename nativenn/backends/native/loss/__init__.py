"""Losses."""

from nativenn import traits
from nativenn.backends.native._base import Array, Native
from nativenn.backends.native.elementwise import _formulas
from nativenn.backends.native.loss import _loss


class NativeLoss(Native, traits.Mse[Array], traits.CrossEntropy[Array]):
    def _scaled_square_diff(self, out: Array, a: Array, b: Array, scale: float) -> None:
        _formulas.apply(self._engine, out, _formulas.SCALED_SQUARE_DIFF, a, b, scale, 0.0)

    def _scaled_diff(self, out: Array, a: Array, b: Array, scale: float) -> None:
        _formulas.apply(self._engine, out, _formulas.SCALED_DIFF, a, b, scale, 0.0)

    def _mse(self, a: Array, b: Array) -> float:
        return _loss.mse(self._engine, a, b)

    def _cross_entropy(self, grad: Array | None, logits: Array, labels: Array) -> float:
        return _loss.cross_entropy(self._engine, logits, grad, labels)
