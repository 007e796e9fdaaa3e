"""Element-wise functions that broadcast. A chain takes the trait's default body."""

import math
from collections.abc import Callable

import torch

from nativenn.backends.torch._tensors import Tensor
from nativenn.traits import Elementwise

_ATEN = torch.ops.aten
_FLAT = 40.0  # beyond this, the normal density is 0 in float64


class Broadcast(Elementwise[Tensor]):
    def _elementwise(self, out: Tensor, function: str, inputs: tuple[Tensor, ...]) -> None:
        apply(function, out, *[t.expand_as(out) for t in inputs])


def apply(function: str, out: Tensor, *inputs: Tensor) -> None:
    """Write a function of the inputs to ``out``, which has their shape and may be one of them."""
    kernel = _FUNCTIONS.get(function) or getattr(torch, function)
    kernel(*inputs, out=out)


def _sigmoid_grad(z: Tensor, d: Tensor, out: Tensor) -> None:
    """PyTorch's starts with ``d * (1 - z)``, which can overflow where the result does not."""
    torch.mul(d, (1 - z).mul_(z), out=out)


def _mass_below(x: Tensor) -> Tensor:
    """PyTorch's GELU adds 1 to ``erf``, which leaves no digits in the lower tail."""
    return torch.erfc(x * -math.sqrt(0.5)).mul_(0.5)


def _gelu_grad(x: Tensor, d: Tensor, out: Tensor) -> None:
    x = x.clamp(-_FLAT, _FLAT)
    density = x.square().mul_(-0.5).exp_().mul_(1 / math.sqrt(2 * math.pi))
    torch.mul(d, _mass_below(x).addcmul_(x, density), out=out)


# The others are PyTorch's functions of the same names.
_FUNCTIONS: dict[str, Callable[..., object]] = {
    "copy": lambda x, out: out.copy_(x),
    "sign": lambda x, out: torch.where(x.isnan(), x, x.sign(), out=out),
    "power": torch.pow,
    "equal": torch.eq,
    "where": lambda condition, a, b, out: torch.where(condition != 0, a, b, out=out),
    "sqrt": lambda x, out: out.copy_(x.double().sqrt()),  # MKL's is not correctly rounded
    "gelu": lambda x, out: torch.mul(x.clamp_min(-_FLAT), _mass_below(x), out=out),
    "gelu_grad": _gelu_grad,
    "relu": lambda x, out: torch.clamp_min(x, 0, out=out),
    "relu_grad": lambda z, d, out: _ATEN.threshold_backward(d, z, 0, grad_input=out),
    "sigmoid_grad": _sigmoid_grad,
    "tanh_grad": lambda z, d, out: _ATEN.tanh_backward(d, z, grad_input=out),
}
