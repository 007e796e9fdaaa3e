"""Making a failing case smaller, and finding what the failing cases have in common."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from nativenn.check._cases._case import Case

# Each try costs one unit, and a large one more.
_BUDGET = 250
_EFFORT_PER_UNIT = 30_000
# A condition is reported only if at least this many passing cases lack it.
_EVIDENCE = 4


def shrink(case: Case, fails: Callable[[Case], bool]) -> Case:
    """Return the smallest and plainest case that ``fails`` within a limited number of tries."""
    budget, tried = float(_BUDGET), {repr(case)}
    while True:
        for candidate in _simpler(case):
            if repr(candidate) in tried:
                continue
            tried.add(repr(candidate))
            try:
                budget -= 1 + candidate.effort / _EFFORT_PER_UNIT
            except (ValueError, IndexError):
                continue  # The window no longer fits, or a size is missing.
            if budget < 0:
                return case
            if fails(candidate):
                case = candidate
                break
        else:
            return case


def _simpler(case: Case) -> Iterator[Case]:
    if case.layout != "gradient":
        yield replace(case, layout="plain")
        if case.values != "integers":
            yield replace(case, values="normal")
    for name in case.params:
        yield replace(case, params={k: v for k, v in case.params.items() if k != name})
    for share in (1, 2, 4, 16, 128, 2**62):
        for name, value in case.params.items():
            least = 0 if "padding" in name or "offset" in name else 1
            for smaller in _smaller(value, least, share) if name != "axis" else ():
                yield replace(case, params=case.params | {name: smaller})


def _smaller(value: Any, least: int, share: int) -> Iterator[Any]:
    """Yield ``value`` with one of its integers moved ``1 / share`` of the way to ``least``."""
    if type(value) is int and value > least:
        yield value - max((value - least) // share, 1)
    elif isinstance(value, tuple):
        for i, entry in enumerate(value):
            for smaller in _smaller(entry, least, share):
                yield (*value[:i], smaller, *value[i + 1 :])


def common_conditions(failed: Sequence[Case], passed: Sequence[Case]) -> list[str]:
    """Return what holds for every failing case, and not for many passing ones."""
    shared = set.intersection(*map(_conditions, failed))
    others = list(map(_conditions, passed))
    found = []
    for condition in sorted(shared):
        lacking = sum(condition not in conditions for conditions in others)
        chance = (1 - lacking / (len(failed) + len(passed))) ** len({str(c.params) for c in failed})
        if lacking >= _EVIDENCE and chance < 0.02:
            found.append(condition)
    smallest = min(case.effort for case in failed)
    if sum(case.effort < smallest for case in passed) > 0.75 * (len(failed) + len(passed)):
        found.append("at large sizes")
    return found


def _conditions(case: Case) -> set[str]:
    found = {f"in {case.dtype}", f"with {case.values} values"}
    found.add("in place" if case.layout.startswith("in place") else f"in the {case.layout} layout")
    for name, value in case.params.items():
        if isinstance(value, (bool, str)):
            found.add(f"with {name}={value!r}")
        elif value:
            found.add(f"with {name} set")
    return found
