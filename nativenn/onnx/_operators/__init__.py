"""ONNX's operators in terms of `nativenn.ops`, a file for each family."""

from nativenn.onnx._operators import (  # noqa: F401 (each fills in its rows)
    activations,
    arithmetic,
    control,
    indexing,
    integer_products,
    losses,
    microsoft,
    movement,
    norms,
    products,
    quantization,
    random,
    recurrent,
    reductions,
    resize,
    sampling,
    selection,
    sequences,
    signals,
    windows,
)
from nativenn.onnx._operators.table import OPERATORS

__all__ = ["OPERATORS"]
