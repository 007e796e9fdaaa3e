"""Activation functions. ``out`` may be an input."""

import torch

from nativenn.backends.torch._tensors import Tensor
from nativenn.backends.torch.broadcast import apply
from nativenn.traits import ReLU, Sigmoid, Softmax, Tanh


class Activation(Sigmoid[Tensor], ReLU[Tensor], Tanh[Tensor], Softmax[Tensor]):
    def _sigmoid(self, out: Tensor, x: Tensor) -> None:
        apply("sigmoid", out, x)

    def _sigmoid_grad(self, out: Tensor, z: Tensor, d: Tensor) -> None:
        apply("sigmoid_grad", out, z, d)

    def _relu(self, out: Tensor, x: Tensor) -> None:
        apply("relu", out, x)

    def _relu_grad(self, out: Tensor, z: Tensor, d: Tensor) -> None:
        apply("relu_grad", out, z, d)

    def _tanh(self, out: Tensor, x: Tensor) -> None:
        apply("tanh", out, x)

    def _tanh_grad(self, out: Tensor, z: Tensor, d: Tensor) -> None:
        apply("tanh_grad", out, z, d)

    def _softmax(self, out: Tensor, x: Tensor, axis: int) -> None:
        out.copy_(x.softmax(axis))

    def _softmax_grad(self, out: Tensor, z: Tensor, d: Tensor, axis: int) -> None:
        torch.mul(z, d - (z * d).sum(axis, keepdim=True), out=out)

    def _log_softmax(self, out: Tensor, x: Tensor, axis: int) -> None:
        out.copy_(x.log_softmax(axis))

    def _log_softmax_grad(self, out: Tensor, z: Tensor, d: Tensor, axis: int) -> None:
        torch.sub(d, z.exp().mul_(d.sum(axis, keepdim=True)), out=out)
