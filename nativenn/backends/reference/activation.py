"""Activation functions."""

import math
from functools import reduce

from nativenn.backends.reference._ieee import dot, exp, maximum, total
from nativenn.backends.reference._storage import Array, Vector, apply, lines, store_lines
from nativenn.backends.reference.broadcast import DEFINITIONS, relu
from nativenn.traits import ReLU, Sigmoid, Softmax, Tanh


class Activation(Sigmoid[Array], ReLU[Array], Tanh[Array], Softmax[Array]):
    def _sigmoid(self, out: Array, x: Array) -> None:
        apply(out, DEFINITIONS["sigmoid"], x)

    def _sigmoid_grad(self, out: Array, z: Array, d: Array) -> None:
        apply(out, DEFINITIONS["sigmoid_grad"], z, d)

    def _relu(self, out: Array, x: Array) -> None:
        apply(out, DEFINITIONS["relu"], x)

    def _relu_grad(self, out: Array, z: Array, d: Array) -> None:
        apply(out, DEFINITIONS["relu_grad"], z, d)

    def _tanh(self, out: Array, x: Array) -> None:
        apply(out, DEFINITIONS["tanh"], x)

    def _tanh_grad(self, out: Array, z: Array, d: Array) -> None:
        apply(out, DEFINITIONS["tanh_grad"], z, d)

    def _softmax(self, out: Array, x: Array, axis: int) -> None:
        store_lines(out, axis, map(softmax, lines(x, axis)))

    def _softmax_grad(self, out: Array, z: Array, d: Array, axis: int) -> None:
        store_lines(out, axis, map(softmax_grad, lines(z, axis), lines(d, axis)))

    def _log_softmax(self, out: Array, x: Array, axis: int) -> None:
        store_lines(out, axis, map(log_softmax, lines(x, axis)))

    def _log_softmax_grad(self, out: Array, z: Array, d: Array, axis: int) -> None:
        store_lines(out, axis, map(log_softmax_grad, lines(z, axis), lines(d, axis)))


def activate(x: float, activation: str | None) -> float:
    """Apply the ``activation`` of a fused operation."""
    return relu(x) if activation == "relu" else x


def softmax(x: Vector) -> Vector:
    top = reduce(maximum, x)
    powers = [exp(v - top) for v in x]
    norm = total(powers)
    return [power / norm for power in powers]


def softmax_grad(z: Vector, d: Vector) -> Vector:
    expected = dot(z, d)
    return [p * (g - expected) for p, g in zip(z, d, strict=True)]


def log_softmax(x: Vector) -> Vector:
    top = reduce(maximum, x)
    # Taking away the top element's 1 keeps the digits of a sum that is barely above it.
    log_norm = math.log1p(total([-1.0, *(exp(v - top) for v in x)]))
    return [v - top - log_norm for v in x]


def log_softmax_grad(z: Vector, d: Vector) -> Vector:
    whole = total(d)
    return [g - exp(log) * whole for log, g in zip(z, d, strict=True)]
