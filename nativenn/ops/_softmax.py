"""Softmax and its logarithm."""

from nativenn._arguments import axis_of
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import Primitive, operation
from nativenn.ops._base import Operand, floats, public


def _with_gradient(name: str) -> Primitive[Tensor]:
    """Define an operation of the trait `Softmax`, whose gradient is found from its result."""

    @operation(name=name, in_place=1, hook=f"_{name}")
    def forward(x: Tensor, axis: int) -> Tensor:
        return x

    @operation(name=f"{name}_grad", in_place=2, hook=f"_{name}_grad")
    def backward(z: Tensor, d: Tensor, axis: int) -> Tensor:
        return z

    forward.gradient(lambda dy, y, x, axis: [backward(y, dy, axis=axis)])
    return forward


_softmax, _log_softmax = map(_with_gradient, ("softmax", "log_softmax"))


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
