"""Matrix products and biases."""

from nativenn.backends.torch._tensors import Tensor, all_but, along, product, sum_over
from nativenn.traits import Linear


class Linalg(Linear[Tensor]):
    def _gemm(
        self,
        out: Tensor,
        a: Tensor,
        b: Tensor,
        trans_a: bool,
        trans_b: bool,
        alpha: float,
        beta: float,
    ) -> None:
        a, b = a.mT if trans_a else a, b.mT if trans_b else b
        if beta:
            out.mul_(beta).add_(product(a, b).mul_(alpha))
        elif alpha == 1:
            product(a, b, out)
        else:
            product(a, b, out).mul_(alpha)

    def _bias_add(self, dst: Tensor, bias: Tensor, axis: int) -> None:
        dst.add_(along(bias, axis, dst.ndim))

    def _bias_grad(self, out: Tensor, d: Tensor, axis: int) -> None:
        out.copy_(sum_over(d, all_but(axis, d)).flatten())
