"""Matrix products and biases."""

from nativenn.backends.numpy._arrays import Array, along, product, quiet, sum_except
from nativenn.traits import Linear


class Linalg(Linear[Array]):
    @quiet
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
        if not out.size:
            return
        kept = beta * out if beta else None
        product(a.swapaxes(-1, -2) if trans_a else a, b.swapaxes(-1, -2) if trans_b else b, out)
        if alpha != 1:
            out *= alpha
        if kept is not None:
            out += kept

    @quiet
    def _bias_add(self, dst: Array, bias: Array, axis: int) -> None:
        dst += along(bias, axis, dst.ndim)

    @quiet
    def _bias_grad(self, out: Array, d: Array, axis: int) -> None:
        out[...] = sum_except(d, axis)
