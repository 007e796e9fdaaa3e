"""Activation functions."""

from nativenn import traits
from nativenn.backends.native._base import Array, Native
from nativenn.backends.native.activation import _softmax
from nativenn.backends.native.broadcast import _chains
from nativenn.backends.native.broadcast._programs import one_step


class NativeActivation(
    Native, traits.ReLU[Array], traits.Sigmoid[Array], traits.Tanh[Array], traits.Softmax[Array]
):
    def _relu(self, out: Array, x: Array) -> None:
        _chains.run(self._engine, one_step("relu"), (out,), (x,))

    def _relu_grad(self, out: Array, z: Array, d: Array) -> None:
        _chains.run(self._engine, one_step("relu_grad"), (out,), (z, d))

    def _sigmoid(self, out: Array, x: Array) -> None:
        _chains.run(self._engine, one_step("sigmoid"), (out,), (x,))

    def _sigmoid_grad(self, out: Array, z: Array, d: Array) -> None:
        _chains.run(self._engine, one_step("sigmoid_grad"), (out,), (z, d))

    def _tanh(self, out: Array, x: Array) -> None:
        _chains.run(self._engine, one_step("tanh"), (out,), (x,))

    def _tanh_grad(self, out: Array, z: Array, d: Array) -> None:
        _chains.run(self._engine, one_step("tanh_grad"), (out,), (z, d))

    def _softmax(self, out: Array, x: Array, axis: int) -> None:
        _softmax.softmax(self._engine, out, x, None, axis, False)

    def _softmax_grad(self, out: Array, z: Array, d: Array, axis: int) -> None:
        _softmax.softmax(self._engine, out, z, d, axis, False)

    def _log_softmax(self, out: Array, x: Array, axis: int) -> None:
        _softmax.softmax(self._engine, out, x, None, axis, True)

    def _log_softmax_grad(self, out: Array, z: Array, d: Array, axis: int) -> None:
        _softmax.softmax(self._engine, out, z, d, axis, True)
