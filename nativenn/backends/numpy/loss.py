"""Losses. Their means are taken in float64."""

import math

import numpy as np

from nativenn.backends.numpy._arrays import Array, quiet
from nativenn.backends.numpy.activation import log_softmax
from nativenn.traits import CrossEntropy, Mse


class Loss(Mse[Array], CrossEntropy[Array]):
    @quiet
    def _scaled_square_diff(self, out: Array, a: Array, b: Array, scale: float) -> None:
        np.multiply(np.square(a - b), scale, out=out)

    @quiet
    def _scaled_diff(self, out: Array, a: Array, b: Array, scale: float) -> None:
        np.multiply(a - b, scale, out=out)

    @quiet
    def _mse(self, a: Array, b: Array) -> float:
        return float(np.square(np.subtract(a, b, dtype=np.float64)).mean()) if a.size else math.nan

    @quiet
    def _cross_entropy(self, grad: Array | None, logits: Array, labels: Array) -> float:
        if not labels.size:
            return math.nan
        logs, labelled = log_softmax(logits, 1), labels[:, None]
        picked = np.take_along_axis(logs, labelled, 1)
        if grad is not None:
            slopes = np.exp(logs)
            np.put_along_axis(slopes, labelled, np.expm1(picked), 1)
            np.divide(slopes, labels.size, out=grad)
        return float(0.0 - picked.mean())
