"""Activation functions."""

from nativenn import traits
from nativenn.backends.native._base import Array, Native
from nativenn.backends.native.activation import _activation, _softmax

__all__: list[str] = []


class NativeActivation(
    Native, traits.ReLU[Array], traits.Sigmoid[Array], traits.Tanh[Array], traits.Softmax[Array]
):
    def _relu(self, out: Array, x: Array) -> None:
        _activation.relu(self._engine, out.ravel(), x.ravel())

    def _relu_grad(self, out: Array, z: Array, d: Array) -> None:
        _activation.relu_grad(self._engine, out.ravel(), z.ravel(), d.ravel())

    def _sigmoid(self, out: Array, x: Array) -> None:
        _activation.sigmoid(self._engine, out.ravel(), x.ravel())

    def _sigmoid_grad(self, out: Array, z: Array, d: Array) -> None:
        _activation.sigmoid_grad(self._engine, out.ravel(), z.ravel(), d.ravel())

    def _tanh(self, out: Array, x: Array) -> None:
        _activation.tanh(self._engine, out.ravel(), x.ravel())

    def _tanh_grad(self, out: Array, z: Array, d: Array) -> None:
        _activation.tanh_grad(self._engine, out.ravel(), z.ravel(), d.ravel())

    def _softmax(self, out: Array, x: Array, axis: int) -> None:
        _softmax.forward(self._engine, out.ravel(), x.ravel(), x.shape, axis, False)

    def _softmax_grad(self, out: Array, z: Array, d: Array, axis: int) -> None:
        _softmax.backward(self._engine, out.ravel(), z.ravel(), d.ravel(), z.shape, axis, False)

    def _log_softmax(self, out: Array, x: Array, axis: int) -> None:
        _softmax.forward(self._engine, out.ravel(), x.ravel(), x.shape, axis, True)

    def _log_softmax_grad(self, out: Array, z: Array, d: Array, axis: int) -> None:
        _softmax.backward(self._engine, out.ravel(), z.ravel(), d.ravel(), z.shape, axis, True)
