"""Lengths that may vary between the runs of one plan. Any package may import these."""

from nativenn._lengths.length import Length, hashing_by_formula, larger, present, smaller
from nativenn._lengths.nested import (
    comes_from_values,
    evaluated,
    evaluated_shape,
    fixed,
    lengths_in,
    require_scope,
    symbols_in,
)
from nativenn._lengths.scope import Condition, LengthScope

__all__ = [
    "Condition",
    "Length",
    "LengthScope",
    "comes_from_values",
    "evaluated",
    "evaluated_shape",
    "fixed",
    "hashing_by_formula",
    "larger",
    "lengths_in",
    "present",
    "require_scope",
    "smaller",
    "symbols_in",
]
