"""Turning a chain's steps into the instructions that `_chains` runs."""

from functools import cache, lru_cache
from typing import Any

import numpy as np

from nativenn.backends.native._base import Array
from nativenn.backends.native.broadcast import _chains
from nativenn.backends.native.runtime._engine import Engine
from nativenn.traits import Unsupported
from nativenn.traits._functions import FUNCTIONS
from nativenn.traits.broadcast import Steps

_NAMES = _chains.function_names(Engine("baseline", 1))
_MOST_OPERANDS = 3


@lru_cache(maxsize=4096)
def program(steps: Steps, inputs: int, keep: tuple[int, ...]) -> Array:
    """Return a row for each step: its function, the slot of its result, and those of its operands.

    The slots are the inputs, then the outputs, and then registers, each of which is used again
    once its value has been read for the last time.
    """
    results = (inputs + len(steps) - 1, *keep)
    slots = {value: slot for slot, value in enumerate((*range(inputs), *results))}
    first_register = end = len(slots)
    numbered = _with_choices_joined(dict(enumerate(steps, inputs)), results)
    last_reader = {value: i for i, step in numbered.items() for value in step[1:]}
    free: list[int] = []
    rows = []
    for value, (function, *operands) in numbered.items():
        dying = {slots[operand] for operand in operands if last_reader[operand] == value}
        free += [slot for slot in dying if slot >= first_register]
        if value not in slots:
            slots[value] = free.pop() if free else end
            end = max(end, slots[value] + 1)
        unread = [0] * (_MOST_OPERANDS - len(operands))
        rows.append([_row_of(function), slots[value], *(slots[i] for i in operands), *unread])
    return np.array(rows, np.intp)


def _with_choices_joined(steps: dict[int, Any], results: tuple[int, ...]) -> dict[int, Any]:
    """Make one step of a comparison and the choice between its operands, as in half of a clip."""
    masks = set()
    for value, (function, *operands) in steps.items():
        if function != "where":
            continue
        mask, a, b = operands
        if steps.get(mask) == ("less", a, b):
            steps[value] = "the_less", a, b
            masks.add(mask)
        elif steps.get(mask) == ("less", b, a):
            steps[value] = "the_more", b, a
            masks.add(mask)
    unread = masks.difference(results, *(step[1:] for step in steps.values()))
    return {value: step for value, step in steps.items() if value not in unread}


@cache
def one_step(function: str) -> Array:
    _row_of(function)
    inputs = FUNCTIONS[function].operands
    return program(((function, *range(inputs)),), inputs, ())


def _row_of(function: str) -> int:
    if function not in _NAMES:
        raise Unsupported(f"native has no element-wise function {function!r}")
    return _NAMES.index(function)
