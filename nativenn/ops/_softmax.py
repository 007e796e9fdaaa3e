"""Softmax and its logarithm."""

from nativenn._arguments import axis_of
from nativenn._graph.node import Rule
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import Primitive, operation
from nativenn.ops._base import Operand, floats, public
from nativenn.ops._elementwise import exp
from nativenn.ops._second_order import differentiate_as


def _with_gradient(name: str, backward_in_steps: Rule) -> Primitive[Tensor]:
    """Define an operation of the trait `Softmax`, whose gradient is found from its result."""

    @operation(name=name, in_place=1, hook=f"_{name}")
    def forward(x: Tensor, axis: int) -> Tensor:
        return x

    @operation(name=f"{name}_grad", in_place=2, hook=f"_{name}_grad")
    def backward(z: Tensor, d: Tensor, axis: int) -> Tensor:
        return z

    forward.gradient(lambda dy, y, x, axis: [backward(y, dy, axis=axis)])
    differentiate_as(backward)(backward_in_steps)
    return forward


def softmax_backward(z: Tensor, d: Tensor, axis: int) -> Tensor:
    """Return the gradient of softmax's input, given its result ``z`` and that one's gradient."""
    return z * (d - (z * d).sum(axis, keepdims=True))


def _log_softmax_backward(z: Tensor, d: Tensor, axis: int) -> Tensor:
    return d - exp(z) * d.sum(axis, keepdims=True)


_softmax = _with_gradient("softmax", softmax_backward)
_log_softmax = _with_gradient("log_softmax", _log_softmax_backward)


@public
def softmax(x: Operand, axis: int = -1) -> Tensor:
    """Return ``exp(x) / sum(exp(x))`` along an axis, without overflow."""
    (x,) = floats("softmax", x)
    return _softmax(x, axis=axis_of("softmax", axis, x.shape))


@public
def log_softmax(x: Operand, axis: int = -1) -> Tensor:
    """Return ``x - log(sum(exp(x)))`` along an axis, without overflow."""
    (x,) = floats("log_softmax", x)
    return _log_softmax(x, axis=axis_of("log_softmax", axis, x.shape))
