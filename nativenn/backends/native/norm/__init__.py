"""Normalisation over a batch, and within samples."""

from nativenn import traits
from nativenn.backends.native._base import Array, Native
from nativenn.backends.native.norm import _norm, _sample_norm


class NativeNorm(
    Native,
    traits.BatchNorm[Array],
    traits.ChannelsLastBatchNorm[Array],
    traits.LayerNorm[Array],
    traits.RmsNorm[Array],
    traits.GroupNorm[Array],
):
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

    def _batch_norm_nhwc(
        self,
        out: Array,
        x: Array,
        mean: Array,
        var: Array,
        weight: Array,
        bias: Array,
        residual: Array | None,
        clip: tuple[float, float],
        eps: float,
    ) -> None:
        axis = x.ndim - 1
        _norm.normalise(self._engine, out, x, mean, var, weight, bias, eps, axis, residual, clip)

    def _batch_norm_nhwc_backward(
        self,
        dx: Array,
        dweight: Array,
        dbias: Array,
        dy: Array,
        x: Array,
        mean: Array,
        var: Array,
        weight: Array,
        y: Array | None,
        clip: tuple[float, float],
        eps: float,
        training: bool,
    ) -> None:
        tensors = dx, dweight, dbias, dy, x, mean, var, weight
        _norm.backward(self._engine, *tensors, eps, training, x.ndim - 1, y, clip)

    def _layer_norm(self, out: Array, x: Array, weight: Array, bias: Array, eps: float) -> None:
        _sample_norm.forward(self._engine, out, x, weight, bias, 0, eps)

    def _layer_norm_backward(
        self,
        dx: Array,
        dweight: Array,
        dbias: Array,
        dy: Array,
        x: Array,
        weight: Array,
        eps: float,
    ) -> None:
        _sample_norm.backward(self._engine, dx, dweight, dbias, dy, x, weight, 0, eps)

    def _rms_norm(self, out: Array, x: Array, weight: Array, eps: float) -> None:
        _sample_norm.forward(self._engine, out, x, weight, None, 0, eps)

    def _rms_norm_backward(
        self, dx: Array, dweight: Array, dy: Array, x: Array, weight: Array, eps: float
    ) -> None:
        _sample_norm.backward(self._engine, dx, dweight, None, dy, x, weight, 0, eps)

    def _group_norm(
        self, out: Array, x: Array, weight: Array, bias: Array, groups: int, eps: float
    ) -> None:
        _sample_norm.forward(self._engine, out, x, weight, bias, groups, eps)

    def _group_norm_backward(
        self,
        dx: Array,
        dweight: Array,
        dbias: Array,
        dy: Array,
        x: Array,
        weight: Array,
        groups: int,
        eps: float,
    ) -> None:
        _sample_norm.backward(self._engine, dx, dweight, dbias, dy, x, weight, groups, eps)
