"""Lengths that may vary between the runs of one plan. Any package may import these.

Code that handles a traced shape follows these rules:

- It does not fix a length by ``len``, ``int``, ``range``, NumPy, formatting or hashing. The result
  would be right, but every length would be traced anew. The passes may hash a length, under
  `hashing_by_formula`.
- A result's shape is a formula that holds at every length, since export writes it. So it uses
  `smaller` and `larger` in place of ``min`` and ``max``.
- A length reaches a lowering through the node's options, and never through a closure. After the
  trace, `evaluated` gives its value.
- A shortcut that only saves work asks `same` or `same_shape`, which note no condition. Each
  condition costs a trace when its answer changes.
"""

from nativenn._lengths.length import Length, hashing_by_formula, larger, present, smaller
from nativenn._lengths.nested import (
    comes_from_values,
    evaluated,
    evaluated_shape,
    evaluator,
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
    "evaluator",
    "fixed",
    "hashing_by_formula",
    "larger",
    "lengths_in",
    "present",
    "require_scope",
    "smaller",
    "symbols_in",
]
