"""Matrix products and biases."""

from nativenn import traits
from nativenn.backends.native._base import Array, Native
from nativenn.backends.native.linalg import _bias, _matmul


class NativeLinalg(Native, traits.Linear[Array]):
    def _gemm(
        self,
        out: Array,
        a: Array,
        b: Array,
        trans_a: bool,
        trans_b: bool,
        alpha: float,
        beta: float,
    ) -> None:
        _matmul.gemm(self._engine, out, a, b, trans_a, trans_b, alpha, beta)

    def _linear(
        self, out: Array, x: Array, w: Array, bias: Array | None, activation: str | None
    ) -> None:
        _matmul.gemm(self._engine, out, x, w, False, True, 1.0, 0.0, bias, activation == "relu")

    def _bias_add(self, dst: Array, bias: Array, axis: int) -> None:
        _bias.bias_add(self._engine, dst, bias, axis)

    def _bias_grad(self, out: Array, d: Array, axis: int) -> None:
        _bias.bias_grad(self._engine, out, d, axis)
