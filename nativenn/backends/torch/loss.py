"""Losses. Their means are taken in float64."""

import math

import torch

from nativenn.backends.torch._tensors import Tensor
from nativenn.traits import CrossEntropy, Mse


class Loss(Mse[Tensor], CrossEntropy[Tensor]):
    def _scaled_square_diff(self, out: Tensor, a: Tensor, b: Tensor, scale: float) -> None:
        torch.sub(a, b, out=out).square_().mul_(scale)

    def _scaled_diff(self, out: Tensor, a: Tensor, b: Tensor, scale: float) -> None:
        torch.sub(a, b, out=out).mul_(scale)

    def _mse(self, a: Tensor, b: Tensor) -> float:
        return float((a.double() - b).square_().mean())

    def _cross_entropy(self, grad: Tensor | None, logits: Tensor, labels: Tensor) -> float:
        if not labels.numel():
            return math.nan
        logs, labels = logits.log_softmax(1), labels.unsqueeze(1)
        picked = logs.gather(1, labels)
        if grad is not None:
            grad.copy_(logs.exp_().scatter_(1, labels, picked.expm1()).div_(labels.numel()))
        return 0.0 - float(picked.mean(dtype=torch.float64))
