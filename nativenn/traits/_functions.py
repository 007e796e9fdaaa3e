"""The table of element-wise functions. The trait, the graph and the checker all read it."""

from typing import NamedTuple


class FunctionSpec(NamedTuple):
    """A row of the table. `reference` has its definition."""

    operands: int
    rounds: str
    """``"never"``; ``"once"``, as IEEE 754 arithmetic does; or ``"freely"``, as ``exp`` does."""


FUNCTIONS = {
    "copy": FunctionSpec(1, "never"),
    "negative": FunctionSpec(1, "never"),
    "abs": FunctionSpec(1, "never"),
    "sign": FunctionSpec(1, "never"),
    "floor": FunctionSpec(1, "never"),
    "round": FunctionSpec(1, "never"),
    "add": FunctionSpec(2, "once"),
    "subtract": FunctionSpec(2, "once"),
    "multiply": FunctionSpec(2, "once"),
    "divide": FunctionSpec(2, "once"),
    "power": FunctionSpec(2, "freely"),
    "maximum": FunctionSpec(2, "never"),
    "minimum": FunctionSpec(2, "never"),
    "less": FunctionSpec(2, "never"),
    "less_equal": FunctionSpec(2, "never"),
    "equal": FunctionSpec(2, "never"),
    "where": FunctionSpec(3, "never"),
    "sqrt": FunctionSpec(1, "once"),
    "exp": FunctionSpec(1, "freely"),
    "expm1": FunctionSpec(1, "freely"),
    "log": FunctionSpec(1, "freely"),
    "log1p": FunctionSpec(1, "freely"),
    "sin": FunctionSpec(1, "freely"),
    "cos": FunctionSpec(1, "freely"),
    "atan": FunctionSpec(1, "freely"),
    "erf": FunctionSpec(1, "freely"),
    "gelu": FunctionSpec(1, "freely"),
    "gelu_grad": FunctionSpec(2, "freely"),
    "relu": FunctionSpec(1, "never"),
    "relu_grad": FunctionSpec(2, "never"),
    "sigmoid": FunctionSpec(1, "freely"),
    "sigmoid_grad": FunctionSpec(2, "freely"),
    "tanh": FunctionSpec(1, "freely"),
    "tanh_grad": FunctionSpec(2, "freely"),
}
