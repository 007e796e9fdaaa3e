"""Functions whose results have a length that comes from values."""

from nativenn._arguments import INT64
from nativenn.onnx._export.builder import Builder, Symbol
from nativenn.onnx._export.rules.table import rule


@rule
def nonzero_places(b: Builder, x: Symbol) -> str:
    return b("NonZero", b.typed(x, bool))


@rule
def repeated_places(b: Builder, counts: Symbol) -> str:
    """A result's place in ``counts`` is the number of runs that end at it or before."""
    given, zero, one = (b.typed(x, INT64) for x in (counts, 0, 1))
    total = b("ReduceSum", given)
    ends = b("CumSum", given, zero)
    zeros = b("Expand", zero, b("Add", total, one))
    marks = b("ScatterElements", zeros, ends, b("Expand", one, b("Shape", ends)), reduction="add")
    return b("Slice", b("CumSum", marks, zero), [0], total)
