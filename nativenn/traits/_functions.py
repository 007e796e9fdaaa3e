"""The table of element-wise functions. The trait, the graph and the checker all read it."""

from typing import NamedTuple


class Function(NamedTuple):
    """A row of the table. `reference` has its definition."""

    operands: int
    rounds: str
    """``"never"``; ``"once"``, as IEEE 754 arithmetic does; or ``"freely"``, as ``exp`` does."""


FUNCTIONS = {
    "copy": Function(1, "never"),
    "negative": Function(1, "never"),
    "abs": Function(1, "never"),
    "sign": Function(1, "never"),
    "floor": Function(1, "never"),
    "round": Function(1, "never"),
    "add": Function(2, "once"),
    "subtract": Function(2, "once"),
    "multiply": Function(2, "once"),
    "divide": Function(2, "once"),
    "power": Function(2, "freely"),
    "maximum": Function(2, "never"),
    "minimum": Function(2, "never"),
    "less": Function(2, "never"),
    "less_equal": Function(2, "never"),
    "equal": Function(2, "never"),
    "where": Function(3, "never"),
    "sqrt": Function(1, "once"),
    "exp": Function(1, "freely"),
    "expm1": Function(1, "freely"),
    "log": Function(1, "freely"),
    "log1p": Function(1, "freely"),
    "sin": Function(1, "freely"),
    "cos": Function(1, "freely"),
    "atan": Function(1, "freely"),
    "erf": Function(1, "freely"),
    "gelu": Function(1, "freely"),
    "gelu_grad": Function(2, "freely"),
    "relu": Function(1, "never"),
    "relu_grad": Function(2, "never"),
    "sigmoid": Function(1, "freely"),
    "sigmoid_grad": Function(2, "freely"),
    "tanh": Function(1, "freely"),
    "tanh_grad": Function(2, "freely"),
}
