"""Functions that give elements other places."""

from itertools import pairwise
from typing import Any

import numpy as np

from nativenn._arguments import INT64
from nativenn.onnx._export.builder import Builder
from nativenn.onnx._export.rules.table import axes_of, rule
from nativenn.onnx._export.varying import Symbol, Varying, across, fixed

_FAR = 2**63 - 1


@rule
def reshape(b: Builder, x: Any, shape: Any) -> str:
    """A length that varies is written as 0 if it is the input's, once as -1, or else computed."""
    x, wanted = b.symbol(x), b.result.shape
    if x.shape == wanted:
        return str(x.name)
    if 0 in wanted:
        return b("Reshape", x, list(wanted), allowzero=1)
    lengths: list[Any] = [
        0 if type(n) is Varying and x.shape[i : i + 1] == (n,) else n for i, n in enumerate(wanted)
    ]
    free = [i for i, n in enumerate(lengths) if type(n) is Varying]
    if free:
        unexplained = (i for i in free if not b.lengths.formula(lengths[i]))
        lengths[next(unexplained, free[-1])] = -1
    return b("Reshape", x, lengths)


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


def _expanded(b: Builder, x: Symbol, shape: tuple[Any, ...]) -> str:
    given = (None,) * (len(shape) - x.ndim) + x.shape
    lengths = [1 if n == m else m for n, m in zip(given, shape, strict=True)]
    return x.name if x.shape == shape else b("Expand", x, lengths)


@rule
def concat(b: Builder, tensors: Any, axis: int) -> str:
    return b("Concat", *map(b.typed, tensors), axis=axis) if len(tensors) > 1 else b.typed(*tensors)


@rule
def split(b: Builder, x: Any, cuts: Any, axis: int) -> list[str]:
    x = b.typed(x)
    if isinstance(fixed(cuts) if type(cuts) is Varying else cuts, int):
        return b.several(cuts, "Split", x, axis=axis, num_outputs=cuts) if cuts > 1 else [x]
    return [b("Slice", x, [start], [stop], [axis]) for start, stop in pairwise([0, *cuts, _FAR])]


@rule
def subscripted(b: Builder, x: Symbol, entries: Any) -> str:
    cuts, dropped, y = [], [], x.name
    for axis, entry in enumerate(entry for entry in entries if entry is not None):
        if not isinstance(entry, slice):
            dropped.append(axis)
            cuts.append((entry, across(lambda i: i + 1 or _FAR, entry), axis, 1))
        elif entry != slice(None):
            step = fixed(entry.step) or 1
            first, last = (0, _FAR) if step > 0 else (-1, -_FAR)
            start = first if entry.start is None else entry.start
            stop = last if entry.stop is None else entry.stop
            cuts.append((start, stop, axis, step))
    y = b("Slice", y, *map(list, zip(*cuts, strict=True))) if cuts else y
    y = b("Squeeze", y, dropped) if dropped else y
    left = [entry for entry in entries if entry is None or isinstance(entry, slice)]
    added = [axis for axis, entry in enumerate(left) if entry is None]
    return b("Unsqueeze", y, added) if added else y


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
def pad(b: Builder, x: Any, pad_width: Any, mode: str, constant_values: Any) -> str:
    x = b.symbol(x)
    pairs = [[_width(pad_width, x.ndim, axis, side) for side in (0, 1)] for axis in range(x.ndim)]
    if mode == "constant":
        work = b.widest(x)
        widths = [pair[side] for side in (0, 1) for pair in pairs]
        padded = b("Pad", b.typed(x, work), widths, b.typed(constant_values, work))
        return b.cast(padded, work, x.dtype)
    y: str = x.name
    for axis, (before, after) in enumerate(pairs):
        if before or after:
            y = b("Gather", y, _padded_places(b, x.shape[axis], before, after, mode), axis=axis)
    return y


def _width(given: Any, axes: int, axis: int, side: int) -> Any:
    if not isinstance(given, tuple):
        return across(lambda widths: int(np.broadcast_to(widths, (axes, 2))[axis, side]), given)
    pair = given[axis % len(given)] if isinstance(given[0], (tuple, np.ndarray)) else given
    return across(int, pair[side % len(pair)])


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
    before = [across(int.__sub__, *pair) for pair in zip(to, start, strict=True)]
    each = zip(size, x.shape[2:], before, strict=True)
    after = [across(lambda new, old, first: new - old - first, *lengths) for lengths in each]
    return b("Pad", x, [0, 0, *before, 0, 0, *after])


def _drawn(op: str, b: Builder) -> str:
    return b(op, b("Expand", b.typed(0), list(b.result.shape)))


@rule
def random_normal(b: Builder, shape: Any) -> str:
    return _drawn("RandomNormalLike", b)


@rule
def random_uniform(b: Builder, shape: Any) -> str:
    return _drawn("RandomUniformLike", b)
