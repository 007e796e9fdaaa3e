"""Activation functions. ``out`` may be an input."""

import torch

from nativenn.backends.torch._tensors import Tensor
from nativenn.traits import ReLU, Sigmoid, Softmax, Tanh

__all__: list[str] = []

_ATEN = torch.ops.aten


class Activation(Sigmoid[Tensor], ReLU[Tensor], Tanh[Tensor], Softmax[Tensor]):
    def _sigmoid(self, out: Tensor, x: Tensor) -> None:
        torch.sigmoid(x, out=out)

    def _sigmoid_grad(self, out: Tensor, z: Tensor, d: Tensor) -> None:
        sigmoid_grad(z, d, out)

    def _relu(self, out: Tensor, x: Tensor) -> None:
        torch.clamp_min(x, 0, out=out)

    def _relu_grad(self, out: Tensor, z: Tensor, d: Tensor) -> None:
        _ATEN.threshold_backward(d, z, 0, grad_input=out)

    def _tanh(self, out: Tensor, x: Tensor) -> None:
        torch.tanh(x, out=out)

    def _tanh_grad(self, out: Tensor, z: Tensor, d: Tensor) -> None:
        _ATEN.tanh_backward(d, z, grad_input=out)

    def _softmax(self, out: Tensor, x: Tensor, axis: int) -> None:
        out.copy_(x.softmax(axis))

    def _softmax_grad(self, out: Tensor, z: Tensor, d: Tensor, axis: int) -> None:
        torch.mul(z, d - (z * d).sum(axis, keepdim=True), out=out)

    def _log_softmax(self, out: Tensor, x: Tensor, axis: int) -> None:
        out.copy_(x.log_softmax(axis))

    def _log_softmax_grad(self, out: Tensor, z: Tensor, d: Tensor, axis: int) -> None:
        torch.sub(d, z.exp().mul_(d.sum(axis, keepdim=True)), out=out)


def sigmoid_grad(z: Tensor, d: Tensor, out: Tensor) -> None:
    """PyTorch's starts with ``d * (1 - z)``, which can overflow where the result does not."""
    torch.mul(d, (1 - z).mul_(z), out=out)
