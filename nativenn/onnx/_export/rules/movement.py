"""Functions that give elements other places."""

from itertools import pairwise
from typing import Any

import numpy as np

from nativenn._arguments import FLOAT64, INT64, Shape
from nativenn._graph.tensor import Spec
from nativenn._lengths import Length, fixed, larger, present, symbols_in
from nativenn._lengths.sameness import same, same_shape
from nativenn.onnx._export.builder import Builder, Symbol, shape_of_operand
from nativenn.onnx._export.rules.table import BROADCASTS, axes_of, rule
from nativenn.ops._base import numbers_in
from nativenn.ops._slices import from_front
from nativenn.ops._table import padded

_FAR = 2**63 - 1


@rule
def reshape(b: Builder, x: Any, shape: Any) -> str:
    """A free length is written as 0 if it is the input's, once as -1, or else computed.

    A length of 0 would leave -1 open, so the batch is the only free length that stands beside it.
    """
    x, wanted = b.symbol(x), b.result.shape
    if same_shape(x.shape, wanted):
        return str(x.name)
    free = [i for i, n in enumerate(wanted) if isinstance(n, Length)]
    kept = [i for i in free if i < x.ndim and x.shape[i] is wanted[i]]
    new = [i for i in free if i not in kept]
    is_inferred = len(new) == 1 and all(_is_batch(wanted[i]) for i in kept)
    if any(same(n, 0) for n in wanted) or (new and not is_inferred):
        return b("Reshape", x, list(wanted), allowzero=1)
    marks = dict.fromkeys(kept, 0) | dict.fromkeys(new, -1)
    return b("Reshape", x, [marks.get(i, n) for i, n in enumerate(wanted)])


def _is_batch(length: object) -> bool:
    return isinstance(length, Length) and length.formula[0] == "axis" and length.formula[1] == 0


@rule
def transpose(b: Builder, x: Any, axes: Any) -> str:
    x = b.symbol(x)
    order = axes_of(x, axes)
    if axes is None:
        order.reverse()
    return x.name if order == sorted(order) else b("Transpose", x, perm=order)


@rule
def broadcast_to(b: Builder, x: Any, shape: Any) -> str:
    return _expanded(b, b.symbol(x), b.result.shape)


def _expanded(b: Builder, x: Symbol, shape: Shape) -> str:
    given = (1,) * (len(shape) - x.ndim) + x.shape
    lengths = [1 if same(n, m) else m for n, m in zip(given, shape, strict=True)]
    return x.name if same_shape(x.shape, shape) else b("Expand", x, lengths)


@rule
def concat(b: Builder, tensors: Any, axis: int) -> str:
    return b("Concat", *map(b.typed, tensors), axis=axis) if len(tensors) > 1 else b.typed(*tensors)


@rule
def split(b: Builder, x: Any, cuts: Any, axis: int) -> list[str]:
    x = b.symbol(x)
    if shape_of_operand(cuts):
        marks = [0, *numbers_in(cuts), _FAR]
        return [b("Slice", x, [start], [stop], [axis]) for start, stop in pairwise(marks)]
    count = int(cuts)
    if count == 1:
        return [x.name]
    if isinstance(x.shape[axis], Length):  # ONNX Runtime makes no equal parts of an empty axis.
        return b.several(count, "Split", x, [x.shape[axis] // count] * count, axis=axis)
    return b.several(count, "Split", x, axis=axis, num_outputs=count)


@rule
def subscripted(b: Builder, x: Symbol, entries: Any) -> str:
    cuts, dropped, y = [], [], x.name
    for axis, entry in enumerate(entry for entry in entries if entry is not None):
        if not isinstance(entry, slice):
            at = from_front(entry, x.shape[axis]) if symbols_in(entry) else int(entry)
            dropped.append(axis)
            cuts.append((at, _FAR if same(at, -1) else at + 1, axis, 1))
            continue
        start, stop, step = map(_within_int64, (entry.start, entry.stop, fixed(entry.step) or 1))
        if step < 0 and (isinstance(start, Length) or (start or 0) < -1):
            # Backwards from before the first element, Python takes nothing and ONNX takes that one.
            y = b("Slice", y, [-1], [-_FAR], [axis], [-1])
            start, stop, step = -1 - start, None if stop is None else -1 - stop, -step
        if not (start is None and stop is None and step == 1):
            first, last = (0, _FAR) if step > 0 else (-1, -_FAR)
            cuts.append(
                (first if start is None else start, last if stop is None else stop, axis, step)
            )
    y = b("Slice", y, *map(list, zip(*cuts, strict=True))) if cuts else y
    y = b("Squeeze", y, dropped) if dropped else y
    left = [entry for entry in entries if entry is None or isinstance(entry, slice)]
    added = [axis for axis, entry in enumerate(left) if entry is None]
    return b("Unsqueeze", y, added) if added else y


def _within_int64(limit: Any) -> Any:
    if limit is None or isinstance(limit, Length):
        return limit
    return max(-(2**62), min(int(limit), 2**62))


@rule
def flip(b: Builder, x: Any, axis: Any) -> str:
    x = b.symbol(x)
    axes = axes_of(x, axis)
    return subscripted(b, x, [slice(None, None, -1 if i in axes else None) for i in range(x.ndim)])


@rule
def take(b: Builder, x: Any, indices: Any, axis: Any) -> str:
    data = b("Reshape", b.typed(x), [-1]) if axis is None else b.typed(x)
    return b("Gather", data, b.typed(indices, INT64), axis=axis or 0)


@rule
def take_along_axis(b: Builder, x: Any, indices: Any, axis: int) -> str:
    x, shape = b.symbol(x), b.result.shape
    (axis,) = axes_of(x, axis)
    data = _expanded(b, x, (*shape[:axis], x.shape[axis], *shape[axis + 1 :]))
    return b("GatherElements", data, _expanded(b, b.symbol(indices, INT64), shape), axis=axis)


@rule
def update_slice(b: Builder, x: Any, values: Any, start: Any, axis: int) -> str:
    """It gathers from both tensors. Scattering the places refuses values that do not fit."""
    x, values = b.symbol(x), b.symbol(values)
    (axis,) = axes_of(x, axis)
    length, count = x.shape[axis], values.shape[axis]
    places = b("Add", b("Reshape", b.typed(start, INT64), [1]), b.range(0, count))
    # ONNX would count a negative place from the end.
    places = b("Where", b("Less", places, b.typed(0, INT64)), b.typed(length, INT64), places)
    sources = b("ScatterElements", b.range(0, length), places, b.range(length, length + count))
    return b("Gather", b("Concat", x, values, axis=axis), sources, axis=axis)


def _lines_and_indices(x: Any, indices: Any, axis: int) -> list[Any]:
    lines = list(shape_of_operand(x))
    lines[axis] = 1
    return [Spec(tuple(lines), INT64), indices]


BROADCASTS["take_along_axis"] = _lines_and_indices


@rule
def scatter_add(b: Builder, x: Any, indices: Any, updates: Any, axis: int) -> str:
    work = b.result.dtype if b.result.dtype.kind == "f" else INT64
    x, indices, updates = b.symbol(x, work), b.symbol(indices, INT64), b.symbol(updates, work)
    lines = list(x.shape)
    lines[axis] = 1
    shape = b("Shape", b("Expand", b("Expand", indices, b("Shape", updates)), lines))
    spread = (b("Expand", t, shape) for t in (indices, updates))
    sums = b("ScatterElements", x, *spread, axis=axis, reduction="add")
    return b.cast(sums, work, b.result.dtype)


@rule
def sorted_positions(b: Builder, keys: Symbol, axis: int, count: Any, descending: bool) -> str:
    work = b.typed(keys, b.widest(keys))
    return b.several(2, "TopK", work, [count], axis=axis, largest=int(descending))[1]


@rule
def tile(b: Builder, x: Any, reps: Any) -> str:
    x, ndim = b.symbol(x), b.result.ndim
    data = b("Unsqueeze", x, list(range(ndim - x.ndim))) if ndim > x.ndim else x
    return b("Tile", data, list(padded(tuple(numbers_in(reps)), ndim)))


@rule
def pad(b: Builder, x: Any, pad_width: Any, mode: str, constant_values: Any) -> str:
    x = b.symbol(x)
    given = numbers_in(pad_width)
    places = np.arange(len(given)).reshape(shape_of_operand(pad_width))
    pairs = [(given[i], given[j]) for i, j in np.broadcast_to(places, (x.ndim, 2))]
    if mode == "constant":
        work = b.widest(x)
        widths = [pair[side] for side in (0, 1) for pair in pairs]
        padded = b("Pad", b.typed(x, work), widths, b.typed(constant_values, work))
        return b.cast(padded, work, x.dtype)
    y: str = x.name
    for axis, (before, after) in enumerate(pairs):
        if not same(before + after, 0):
            y = b("Gather", y, _padded_places(b, x.shape[axis], before, after, mode), axis=axis)
    return y


def _padded_places(b: Builder, length: Any, before: Any, after: Any, mode: str) -> str:
    """ONNX lacks one of these modes, and its others may not pad by more than the length."""
    n, zero, one = (b.typed(number, INT64) for number in (length, 0, 1))
    places = b("Range", b("Neg", b.typed(before, INT64)), b("Add", n, b.typed(after, INT64)), one)
    last = b("Sub", n, one)
    if mode == "edge":
        return b("Clip", places, zero, last)
    if mode == "wrap":
        return b("Mod", places, n)
    if mode == "symmetric":
        period = b("Add", n, n)
        mirror = b("Sub", period, one)
    else:
        period = mirror = b("Max", b("Add", last, last), one)
    phase = b("Mod", places, period)
    return b("Min", phase, b("Sub", mirror, phase))


@rule
def reframe(b: Builder, x: Symbol, size: Any, to: Any, start: Any) -> str:
    before = [at - first for at, first in zip(to, start, strict=True)]
    after = [new - old - first for new, old, first in zip(size, x.shape[2:], before, strict=True)]
    return b("Pad", x, [0, 0, *before, 0, 0, *after])


@rule
def arange(b: Builder, start: Any, stop: Any, step: Any, dtype: Any) -> str:
    """ONNX Runtime adds up the steps of floats, which drifts, so the places are counted first."""
    start, (count,) = 0 if stop is None else start, b.result.shape
    if type(present(step)) is int and larger(step, 0) is not step:
        fixed(step)  # The formula of the count depends on the sign of the step.
    work = INT64 if type(present(start)) is type(present(step)) is int else FLOAT64
    if not symbols_in((start, step, count)):
        return b.typed(start + step * np.arange(count, dtype=work))
    if work == INT64:
        limits = (b.typed(n, INT64) for n in (start, start + count * step, step))
        return b.cast(b("Range", *limits), INT64, b.result.dtype)
    steps = b("Mul", b.cast(b.range(0, count), INT64, work), b.typed(step, work))
    return b.cast(b("Add", b.typed(start, work), steps), work, b.result.dtype)


@rule
def lengths(b: Builder, values: Any, shape: Shape, dtype: Any) -> str:
    return b("Reshape", b.typed(values), list(shape)) if shape else b.typed(values[0])


def _drawn(op: str, b: Builder) -> str:
    return b(op, b("Expand", b.typed(0), list(b.result.shape)))


@rule
def random_normal(b: Builder, shape: Any) -> str:
    return _drawn("RandomNormalLike", b)


@rule
def random_uniform(b: Builder, shape: Any) -> str:
    return _drawn("RandomUniformLike", b)
