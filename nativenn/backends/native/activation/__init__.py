"""Activation functions."""

from nativenn import traits
from nativenn.backends.native._base import Array, Native
from nativenn.backends.native.activation import _softmax
from nativenn.backends.native.elementwise import _formulas

__all__: list[str] = []


class NativeActivation(
    Native, traits.ReLU[Array], traits.Sigmoid[Array], traits.Tanh[Array], traits.Softmax[Array]
):
    def _relu(self, out: Array, x: Array) -> None:
        _formulas.apply(self._engine, out.ravel(), _formulas.RELU, x.ravel(), None, 0.0, 0.0)

    def _relu_grad(self, out: Array, z: Array, d: Array) -> None:
        _formulas.apply(
            self._engine, out.ravel(), _formulas.RELU_GRAD, z.ravel(), d.ravel(), 0.0, 0.0
        )

    def _sigmoid(self, out: Array, x: Array) -> None:
        _formulas.apply(self._engine, out.ravel(), _formulas.SIGMOID, x.ravel(), None, 0.0, 0.0)

    def _sigmoid_grad(self, out: Array, z: Array, d: Array) -> None:
        _formulas.apply(
            self._engine, out.ravel(), _formulas.SIGMOID_GRAD, z.ravel(), d.ravel(), 0.0, 0.0
        )

    def _tanh(self, out: Array, x: Array) -> None:
        _formulas.apply(self._engine, out.ravel(), _formulas.TANH, x.ravel(), None, 0.0, 0.0)

    def _tanh_grad(self, out: Array, z: Array, d: Array) -> None:
        _formulas.apply(
            self._engine, out.ravel(), _formulas.TANH_GRAD, z.ravel(), d.ravel(), 0.0, 0.0
        )

    def _softmax(self, out: Array, x: Array, axis: int) -> None:
        _softmax.softmax(self._engine, out.ravel(), x.ravel(), None, x.shape, axis, False)

    def _softmax_grad(self, out: Array, z: Array, d: Array, axis: int) -> None:
        _softmax.softmax(self._engine, out.ravel(), z.ravel(), d.ravel(), z.shape, axis, False)

    def _log_softmax(self, out: Array, x: Array, axis: int) -> None:
        _softmax.softmax(self._engine, out.ravel(), x.ravel(), None, x.shape, axis, True)

    def _log_softmax_grad(self, out: Array, z: Array, d: Array, axis: int) -> None:
        _softmax.softmax(self._engine, out.ravel(), z.ravel(), d.ravel(), z.shape, axis, True)
