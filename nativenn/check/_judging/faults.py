"""What can go wrong in a call besides its values, for a backend and for a lone kernel alike."""

import traceback

import numpy as np

from nativenn.check._cases._operation import Outputs
from nativenn.check._judging.compare import Verdict
from nativenn.check._judging.memory import bits, same_bits
from nativenn.check._judging.patterns import find_pattern
from nativenn.check._judging.rounding import Array

CHANGED_INPUT = "changed an input"
NOT_REPEATABLE = "results differ between runs"
RAISED = "raised an exception"
SHARES_MEMORY = "result shares memory"
STALE_READ = "read stale memory"
STRAY_WRITE = "wrote outside a tensor"
UNWRITTEN = "left output unwritten"


class Fault(Exception):
    """Ends a trial early, with its verdict."""

    def __init__(self, problem: str, detail: str, pattern: str | None = None) -> None:
        self.verdict = Verdict(problem=problem, detail=detail, pattern=pattern)


def raised(error: BaseException) -> Verdict:
    """Return the verdict on a call that raised ``error``, with the line that did."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    detail = f"{type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})"
    return Verdict(problem=RAISED, detail=detail)


def require_written(label: str, unwritten: Array) -> None:
    """Raise a `Fault` if the mask ``unwritten`` marks any element of the result ``label``."""
    if unwritten.any():
        index = tuple(map(int, np.argwhere(unwritten)[0]))
        count = f"{int(unwritten.sum())} of {unwritten.size} elements of {label}"
        blank = np.zeros(unwritten.shape)
        raise Fault(UNWRITTEN, f"{count}, first at {index}", find_pattern(blank, blank, unwritten))


def difference(before: Outputs, after: Outputs) -> str | None:
    """Describe the first element whose bits differ, unless both are NaN."""
    if before.keys() != after.keys():
        return f"the results were {sorted(before)}, then {sorted(after)}"
    for label, a in before.items():
        b = after[label]
        if same_bits(a, b):
            continue
        if a.shape != b.shape or a.dtype != b.dtype:
            return f"{label} was {a.dtype}{a.shape}, then {b.dtype}{b.shape}"
        changed = (bits(a) != bits(b)) & ((a == a) | (b == b))
        if changed.any():
            index = tuple(np.argwhere(changed)[0])
            name = f"{label}[{', '.join(map(str, index))}]" if index else label
            return f"{name} changed from {a[index]!s} to {b[index]!s}"
    return None
