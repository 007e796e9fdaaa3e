"""Running operators on shapes with free lengths, so that their results are formulas too.

What has no rule here is traced as a tensor. That is right at every length, but if the tensor
then decides a shape, each run has to read it.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from nativenn._arguments import FLOAT32
from nativenn._lengths import larger, present, smaller
from nativenn.onnx._description import HALVES, TYPES, OnnxNode
from nativenn.onnx._operators import OPERATORS
from nativenn.onnx._operators.context import Run
from nativenn.onnx._operators.length_arrays import (
    LengthArray,
    array_of,
    entries_of,
    held_by,
    whole_if_exact,
)

# Each entry may cost a condition, and with that a trace. A larger value is no shape, but a mask.
_MOST_COMPUTED = 16
_HIGHEST_POWER = 8

# The operators that only give entries other places, with the inputs that those come from.
_FIRST, _ALL = slice(1), slice(None)
_MOVING = {
    **dict.fromkeys(("Expand", "Flatten", "Gather", "GatherElements", "GatherND"), _FIRST),
    **dict.fromkeys(("Reshape", "Slice", "Split", "Squeeze", "Tile"), _FIRST),
    **dict.fromkeys(("Transpose", "Unsqueeze"), _FIRST),
    **dict.fromkeys(("ScatterElements", "ScatterND"), slice(0, 3, 2)),
    "Concat": _ALL,
}


def _is_whole(*numbers: Any) -> bool:
    return all(type(present(number)) is int for number in numbers)


# Comparisons of whole numbers are formulas that give 0 or 1. They become a condition only if they
# choose between values, which in an exporter's rounding of a quotient they never do.


def _less(a: Any, b: Any) -> Any:
    return smaller(larger(b - a, 0), 1) if _is_whole(a, b) else int(a < b)


def _differ(a: Any, b: Any) -> Any:
    return smaller(abs(a - b), 1) if _is_whole(a, b) else int(a != b)


def _truncated_quotient(a: Any, b: Any) -> Any:
    if b < 0:
        a, b = -a, -b
    return a // b if a >= 0 else -(-a // b)


def _remainder(a: Any, b: Any, fmod: int = 0) -> Any:
    return a - b * _truncated_quotient(a, b) if fmod else a % b


def _clipped(x: Any, low: Any = None, high: Any = None) -> Any:
    x = x if low is None else larger(x, low)
    return x if high is None else smaller(x, high)


_Rule = Callable[..., Any]
_COMPARING: dict[str, _Rule] = {
    "And": operator.mul,
    "Equal": lambda a, b: 1 - _differ(a, b),
    "Greater": lambda a, b: _less(b, a),
    "GreaterOrEqual": lambda a, b: 1 - _less(a, b),
    "Less": _less,
    "LessOrEqual": lambda a, b: 1 - _less(b, a),
    "Not": lambda x: 1 - x,
    "Or": larger,
    "Xor": _differ,
}
_ON_ANY_NUMBERS: dict[str, _Rule] = {
    "Abs": abs,
    "Add": operator.add,
    "Clip": _clipped,
    "Max": lambda *xs: reduce(larger, xs),
    "Min": lambda *xs: reduce(smaller, xs),
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sub": operator.sub,
    "Where": lambda condition, a, b: a if condition else b,
}
_ON_INTEGERS: dict[str, _Rule] = {
    **_ON_ANY_NUMBERS,
    "Div": _truncated_quotient,
    "Mod": _remainder,
}
# Each is one operation in float64, whose result rounds to that of the same one in float32.
_ON_FLOATS: dict[str, _Rule] = {
    **_ON_ANY_NUMBERS,
    "Ceil": math.ceil,
    "Div": operator.truediv,
    "Floor": math.floor,
    "Reciprocal": lambda x: 1 / x,
}
_EXTREMES: dict[str, _Rule] = {"ReduceMax": larger, "ReduceMin": smaller}
_REDUCING: dict[str, _Rule] = {**_EXTREMES, "ReduceProd": operator.mul, "ReduceSum": operator.add}


def on_lengths(node: OnnxNode, operands: Sequence[Any], run: Run) -> list[Any] | None:
    """Return a node's results for small operands of which some hold lengths, if it has a rule."""
    if node.op in _MOVING:
        return _moved(node, operands, run)
    if node.op in ("Cast", "CastLike"):
        result = _cast(node, operands, run)
    elif node.op in _REDUCING:
        result = _reduced(node, operands)
    else:
        result = _element_by_element(node, operands)
    return None if result is None else [result]


def _moved(node: OnnxNode, operands: Sequence[Any], run: Run) -> list[Any] | None:
    """Run the operator on the numbers of the entries, to see where each goes."""
    given = list(operands)
    entries: list[Any] = []
    for i in range(len(given))[_MOVING[node.op]]:
        given[i] = len(entries) + np.arange(operands[i].size).reshape(operands[i].shape)
        entries += entries_of(operands[i])
    if LengthArray in map(type, given) or node.attributes.get("reduction", "none") != "none":
        return None
    row = OPERATORS[node.op]
    if not row.on_arrays:
        roles = dict(enumerate(row.roles))
        given = [x if roles[i] == "known" else run.tensor(x) for i, x in enumerate(given)]
    results = row.function(*given, **node.attributes)
    found = [np.asarray(run.known(y)) for y in ([results] if row.results == 1 else results)]
    if any(places.size > len(entries) * _MOST_COMPUTED for places in found):
        return None
    dtype = operands[0].dtype
    return [array_of([entries[i] for i in places.flat], places.shape, dtype) for places in found]


def _cast(node: OnnxNode, operands: Sequence[Any], run: Run) -> Any:
    x = operands[0]
    if node.op == "CastLike":
        dtype = operands[1].dtype
    elif TYPES[node.attributes["to"]] in HALVES:
        return None
    else:
        dtype = run.type_for(TYPES[node.attributes["to"]])
    if dtype == x.dtype:
        return x
    return array_of([held_by(dtype, entry) for entry in entries_of(x)], x.shape, dtype)


def _reduced(node: OnnxNode, operands: Sequence[Any]) -> Any:
    """Only all of a value is reduced. Floats are not summed, since the order of that is open."""
    x, *axes = operands
    is_exact = x.dtype.kind in "iu" or (x.dtype.kind == "f" and node.op in _EXTREMES)
    if not is_exact or LengthArray in map(type, axes):
        return None
    if not all(math.isfinite(present(entry)) for entry in x.entries):
        return None
    like = OPERATORS[node.op].function(np.zeros(x.shape, x.dtype), *axes, **node.attributes)
    if like.size != 1:
        return None
    return array_of([held_by(x.dtype, reduce(_REDUCING[node.op], x.entries))], like.shape, x.dtype)


def _element_by_element(node: OnnxNode, operands: Sequence[Any]) -> Any:
    present_operands = [x for x in operands if x is not None]
    shape = np.broadcast_shapes(*(x.shape for x in present_operands))
    dtype = np.result_type(*(x.dtype for x in present_operands))
    rule = _rule_for(node, operands, dtype)
    if rule is None or math.prod(shape) > _MOST_COMPUTED:
        return None
    if node.op in _COMPARING:
        dtype = np.dtype(bool)
    columns = [_broadcast_entries(x, shape) for x in operands]
    if not all(entry is None or math.isfinite(present(entry)) for c in columns for entry in c):
        return None
    try:
        results = [rule(*numbers) for numbers in zip(*columns, strict=True)]
    except ArithmeticError:
        return None
    if node.op not in _COMPARING:
        results = [held_by(dtype, number) for number in results]
    return array_of(results, shape, dtype)


def _rule_for(node: OnnxNode, operands: Sequence[Any], dtype: np.dtype[Any]) -> _Rule | None:
    if node.op == "Pow":
        return _power_rule(*operands) if operands[0].dtype == dtype else None
    if node.op == "Sqrt":
        return _root if dtype == FLOAT32 else None
    rules = _ON_FLOATS if dtype.kind == "f" else _ON_INTEGERS
    rule = _COMPARING.get(node.op) or rules.get(node.op)
    return rule and partial(rule, **node.attributes)


def _power_rule(base: Any, exponent: Any) -> _Rule | None:
    if type(exponent) is LengthArray or exponent.size != 1:
        return None
    if exponent.item() == 2:
        return lambda x, _: x * x
    if base.dtype == FLOAT32:
        return (lambda x, _: _root(x)) if exponent.item() == 0.5 else None
    if not (0 <= exponent.item() <= _HIGHEST_POWER and all(x >= 0 for x in base.entries)):
        return None
    return operator.pow


def _root(x: Any) -> Any:
    """A power may be off in float64's last bit, which never changes how a root rounds."""
    return x**0.5 if x >= 0 else math.nan


def _broadcast_entries(x: Any, shape: tuple[int, ...]) -> list[Any]:
    if x is None:
        return [None] * math.prod(shape)
    entries = [int(e) if type(e) is bool else whole_if_exact(e) for e in entries_of(x)]
    return [entries[i] for i in np.broadcast_to(np.arange(x.size).reshape(x.shape), shape).flat]
