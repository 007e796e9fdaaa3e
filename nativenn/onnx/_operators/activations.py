"""Activations."""

from typing import Any, Literal

from nativenn import ops
from nativenn._arguments import FLOAT64
from nativenn.onnx._operators.table import Value, Weight, define, is_float, operator

define("Elu", lambda x, *, alpha=1.0: ops.elu(x, alpha))
define("HardSigmoid", lambda x, *, alpha=0.2, beta=0.5: ops.clip(alpha * x + beta, 0, 1))
define("HardSwish", ops.hard_swish)
define("LeakyRelu", lambda x, *, alpha=0.01: ops.leaky_relu(x, alpha))
define("Mish", lambda x: x * ops.tanh(ops.softplus(x)))
define("Relu", lambda x: ops.relu(x) if is_float(x) else ops.maximum(x, 0))
define("Selu", lambda x, *, alpha=1.67326319, gamma=1.05070102: gamma * ops.elu(x, alpha))
define("Sigmoid", ops.sigmoid)
define("Softmax", lambda x, *, axis=-1: ops.softmax(x, axis))
define("Softplus", ops.softplus)
define("Softsign", lambda x: x / (1 + abs(x)))
define("Swish", lambda x, *, alpha=1.0: x * ops.sigmoid(alpha * x))
define("Tanh", ops.tanh)
define("ThresholdedRelu", lambda x, *, alpha=1.0: ops.where(x > alpha, x, 0))


@operator()
def Celu(x: Value, *, alpha: float = 1.0) -> Any:
    # A positive input must not reach the exponential, whose overflow would spoil the gradient.
    below_zero = ops.where(x > 0, 0, x)
    return ops.where(x > 0, x, alpha * ops.expm1(below_zero / alpha))


@operator()
def Gelu(x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Any:
    return ops.gelu(x, approximate)


@operator()
def LogSoftmax(x: Value, *, axis: int = -1) -> Any:
    if x.dtype != FLOAT64 or not x.size:
        return ops.log_softmax(x, axis)
    # The kernel sums in float64, where the largest term, 1, would swallow the smallest.
    shifted = x - ops.stop_gradient(x.max(axis, keepdims=True))
    tops = (shifted == 0).astype(x.dtype)
    others = (ops.exp(shifted) - tops).sum(axis, keepdims=True)
    return shifted - ops.log1p(others + (tops.sum(axis, keepdims=True) - 1))


@operator()
def PRelu(x: Value, slope: Weight) -> Any:
    return ops.where(x > 0, x, slope * x)


@operator()
def Shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Any:
    return ops.where(x < -lambd, x + bias, ops.where(x > lambd, x - bias, 0)).astype(x.dtype)


@operator()
def GeGLU(gate: Value, x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Any:
    return ops.gelu(gate, approximate) * x


@operator()
def SwiGLU(gate: Value, x: Value, *, alpha: float = 1.0) -> Any:
    return gate * ops.sigmoid(alpha * gate) * x
