"""The ONNX form of each function, a file for each family.

A rule takes a `Builder` and the function's arguments, with symbols for tensors, and returns the
names of its results. Its nodes must be right at every length that the function takes, so it never
compares a `Length`. A function without a rule is exported as those that it calls.
"""

from nativenn.onnx._export.rules import (  # noqa: F401 (each fills in its rows)
    control,
    elementwise,
    movement,
    networks,
    sampling,
    selection,
    windows,
)
from nativenn.onnx._export.rules.table import BROADCASTS, RULES

__all__ = ["BROADCASTS", "RULES"]
