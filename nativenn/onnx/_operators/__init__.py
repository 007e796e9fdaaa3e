"""ONNX's operators in terms of `nativenn.ops`, a file for each family."""

from nativenn.onnx._operators import (  # noqa: F401 (each fills in its rows)
    activations,
    arithmetic,
    attention,
    control,
    indexing,
    integer_products,
    learning,
    linear_attention,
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
    transformers,
    windows,
)
from nativenn.onnx._operators.table import OPERATORS

__all__ = ["OPERATORS"]
