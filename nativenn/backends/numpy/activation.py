"""Activation functions. Each writes ``out`` last, since it may be an input."""

import numpy as np

from nativenn.backends.numpy._arrays import Array, quiet, sum_along
from nativenn.backends.numpy.broadcast import apply
from nativenn.traits import ReLU, Sigmoid, Softmax, Tanh


class Activation(Sigmoid[Array], ReLU[Array], Tanh[Array], Softmax[Array]):
    def _sigmoid(self, out: Array, x: Array) -> None:
        apply("sigmoid", out, x)

    def _sigmoid_grad(self, out: Array, z: Array, d: Array) -> None:
        apply("sigmoid_grad", out, z, d)

    def _relu(self, out: Array, x: Array) -> None:
        apply("relu", out, x)

    def _relu_grad(self, out: Array, z: Array, d: Array) -> None:
        apply("relu_grad", out, z, d)

    def _tanh(self, out: Array, x: Array) -> None:
        apply("tanh", out, x)

    def _tanh_grad(self, out: Array, z: Array, d: Array) -> None:
        apply("tanh_grad", out, z, d)

    @quiet
    def _softmax(self, out: Array, x: Array, axis: int) -> None:
        if out.size:
            powers = np.exp(x - x.max(axis, keepdims=True))
            np.divide(powers, sum_along(powers, axis).astype(x.dtype), out=out)

    @quiet
    def _softmax_grad(self, out: Array, z: Array, d: Array, axis: int) -> None:
        if out.size:
            np.multiply(z, d - sum_along(z * d, axis), out=out)

    @quiet
    def _log_softmax(self, out: Array, x: Array, axis: int) -> None:
        if out.size:
            out[...] = log_softmax(x, axis)

    @quiet
    def _log_softmax_grad(self, out: Array, z: Array, d: Array, axis: int) -> None:
        if out.size:
            np.subtract(d, np.exp(z) * sum_along(d, axis), out=out)


def log_softmax(x: Array, axis: int) -> Array:
    """Return the logarithm of the softmax of a tensor that is not empty, in float64."""
    shifted: Array = np.subtract(x, x.max(axis, keepdims=True), dtype=np.float64)
    shifted -= np.log(sum_along(np.exp(shifted), axis))
    return shifted
