"""Reductions and running sums."""

import torch

from nativenn.backends.torch._tensors import Tensor
from nativenn.traits import Reduce


class Reduction(Reduce[Tensor]):
    def _reduce_sum(self, out: Tensor, x: Tensor, axis: int) -> None:
        torch.sum(x, axis, out=out)

    def _reduce_max(self, out: Tensor, x: Tensor, axis: int) -> None:
        torch.amax(x, axis, out=out)

    def _reduce_min(self, out: Tensor, x: Tensor, axis: int) -> None:
        torch.amin(x, axis, out=out)

    def _argmax(self, out: Tensor, x: Tensor, axis: int) -> None:
        torch.argmax(x, axis, out=out)

    def _cumsum(self, out: Tensor, x: Tensor, axis: int) -> None:
        torch.cumsum(x, axis, out=out)
