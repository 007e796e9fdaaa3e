"""Shapes, and operators that give elements other places."""

import math
from itertools import accumulate
from typing import Any, Literal

import numpy as np

from nativenn import ops
from nativenn._arguments import INT64, MAX_ELEMENTS, axis_of, broadcast_shape, integer, shape_of
from nativenn._lengths import larger, smaller, symbols_in
from nativenn._lengths.sameness import same
from nativenn.onnx._description import TYPES, widened
from nativenn.onnx._operators.context import RUN, afford, literal
from nativenn.onnx._operators.length_arrays import array_of
from nativenn.onnx._operators.table import (
    AnyType,
    Flag,
    Ints,
    Known,
    Outline,
    Unconverted,
    Value,
    along,
    are_arrays,
    as_matrix,
    integers,
    operator,
)
from nativenn.ops._base import filled

Blocks = Literal["DCR", "CRD"]


@operator()
def Identity(x: Unconverted) -> Any:
    return x


@operator(on_arrays=True)
def Shape(x: Outline, *, start: int = 0, end: int | None = None) -> Any:
    lengths = x.shape[start:end]
    return array_of(lengths, (len(lengths),), INT64)


@operator(on_arrays=True)
def Size(x: Outline) -> Any:
    return array_of([x.size], (), INT64)


@operator(on_arrays=True)
def ConstantOfShape(shape: Known, *, value: tuple[Any, ...] = ("float32", 0.0)) -> Any:
    dtype, number = value
    lengths = shape_of("ConstantOfShape", "shape", integers(shape))
    afford(math.prod(lengths))
    entry = np.array(number, widened(dtype))
    if symbols_in(lengths):
        return ops.broadcast_to(RUN.get().tensor(entry), lengths)
    return np.broadcast_to(entry, lengths)


@operator(on_arrays=True)
def Range(start: Known, limit: Known, delta: Known, *, stash_type: int = 1) -> Any:
    first, last, step = start.item(), limit.item(), delta.item()
    if symbols_in((first, last, step)):
        return ops.arange(first, last, step, RUN.get().type_for(start.dtype.name))
    count = max(math.ceil((last - first) / step), 0)
    afford(count)
    return (first + np.arange(count) * step).astype(start.dtype)


@operator(on_arrays=True)
def Reshape(x: Value, shape: Known, *, allowzero: Flag = 0) -> Any:
    lengths = integers(shape)
    if not allowzero:
        for axis, length in enumerate(lengths):
            # A length that is the input's own stays that if it is 0, so no condition is needed.
            if not (axis < x.ndim and same(length, x.shape[axis])) and length == 0:
                lengths[axis] = x.shape[axis]
    return x.reshape(lengths)


@operator(on_arrays=True)
def Flatten(x: Value, *, axis: int = 1) -> Any:
    return as_matrix(x, integer("Flatten", "axis", axis, -x.ndim, x.ndim))


@operator(on_arrays=True)
def Squeeze(x: Value, axes: Known = None) -> Any:
    squeeze: Any = np.squeeze if are_arrays(x) else ops.squeeze
    return squeeze(x, None if axes is None or not axes.size else tuple(integers(axes)))


@operator(on_arrays=True)
def Unsqueeze(x: Value, axes: Known) -> Any:
    expand: Any = np.expand_dims if are_arrays(x) else ops.expand_dims
    return expand(x, tuple(integers(axes)))


@operator(on_arrays=True)
def Transpose(x: Value, *, perm: Ints | None = None) -> Any:
    return x.transpose(perm)


@operator(on_arrays=True)
def Concat(*parts: Value, axis: int) -> Any:
    return np.concatenate(parts, axis) if are_arrays(*parts) else ops.concat(parts, axis)


@operator(results=math.inf)
def Split(x: Value, split: Known = None, *, axis: int = 0, num_outputs: int = 0) -> Any:
    length = x.shape[axis_of("Split", axis, x.shape)]
    if split is None:
        count = integer("Split", "num_outputs", num_outputs, 1, 2**16)
        size = (length + count - 1) // count
        return ops.split(x, [size * i for i in range(1, count)], axis)
    sizes = integers(split)
    if sum(sizes) != length or any(size < 0 for size in sizes):
        raise ValueError(f"the sizes {sizes} do not add up to the length, {length}")
    return ops.split(x, [*accumulate(sizes[:-1])], axis)


@operator(on_arrays=True)
def Expand(x: Value, shape: Known) -> Any:
    lengths = broadcast_shape("Expand", x.shape, shape_of("Expand", "shape", integers(shape)))
    return np.broadcast_to(x, lengths) if are_arrays(x) else ops.broadcast_to(x, lengths)


@operator()
def Tile(x: Value, repeats: Known) -> Any:
    if repeats.shape != (x.ndim,):
        raise ValueError("it needs one count for each axis")
    return ops.tile(x, integers(repeats))


@operator(on_arrays=True)
def Slice(x: Value, starts: Known, ends: Known, axes: Known = None, steps: Known = None) -> Any:
    places = range(starts.size) if axes is None else integers(axes)
    strides = [1] * starts.size if steps is None else integers(steps)
    key = [slice(None)] * x.ndim
    for axis, start, end, step in zip(
        places, integers(starts), integers(ends), strides, strict=True
    ):
        axis = axis_of("Slice", axis, x.shape)
        # Going backwards from before the start, ONNX keeps the first element, and Python none.
        key[axis] = slice(larger(start, -x.shape[axis]) if step < 0 else start, end, step)
    return x[tuple(key)]


@operator()
def Pad(
    x: Value,
    pads: Known,
    value: Value = None,
    axes: Known = None,
    *,
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant",
) -> Any:
    places = range(x.ndim) if axes is None else integers(axes)
    given, widths = integers(pads), [(0, 0)] * x.ndim
    for axis, before, after in zip(places, given[: len(places)], given[len(places) :], strict=True):
        axis = axis_of("Pad", axis, x.shape)
        length = x.shape[axis]
        new = integer("Pad", "a padded length", before + length + after)
        afford(new)
        if before < 0 or after < 0:  # A negative width crops.
            x = along(axis, x, slice(larger(-before, 0), larger(length + after, 0)))
            before = smaller(larger(before, 0), new)
        widths[axis] = before, new - before - x.shape[axis]
    if all(same(before + after, 0) for before, after in widths):
        return x
    padded = ops.pad(x, widths, mode)
    if mode != "constant" or value is None or not value.size:
        return padded
    number = literal(value)
    if number is not None and not number.any():
        return padded
    inside = ops.pad(filled(x.shape, 1, np.dtype(bool)), widths)
    return ops.where(inside, padded, value.reshape(()))


@operator()
def CenterCropPad(x: Value, shape: Known, *, axes: Ints = ()) -> Any:
    widths = [(0, 0)] * x.ndim
    for axis, wanted in zip(axes or range(x.ndim), integers(shape), strict=True):
        axis, wanted = axis_of("it", axis, x.shape), integer("it", "a length", wanted)
        start = larger(x.shape[axis] - wanted, 0) // 2
        x = along(axis, x, slice(start, start + wanted))
        missing = wanted - x.shape[axis]
        widths[axis] = missing // 2, missing - missing // 2
    return ops.pad(x, widths)


@operator()
def EyeLike(x: Outline, *, dtype: AnyType = 0, k: int = 0) -> Any:
    rows, columns = x.shape
    afford(rows * columns + rows + columns)
    return ops.eye(rows, columns, k, RUN.get().type_for(TYPES[dtype]) if dtype else x.dtype)


@operator()
def Trilu(x: Value, k: Known = None, *, upper: Flag = 1) -> Any:
    rows, columns = x.shape[-2:]
    afford(rows * columns + rows + columns)
    offset = 0 if k is None else smaller(larger(k.item(), -MAX_ELEMENTS), MAX_ELEMENTS)
    return ops.triu(x, offset) if upper else ops.tril(x, offset)


@operator()
def DepthToSpace(x: Value, *, blocksize: int, mode: Blocks = "DCR") -> Any:
    batch, channels, height, width = x.shape
    n = blocksize
    left = channels // (n * n)
    if mode == "DCR":
        x = x.reshape(batch, n, n, left, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(batch, left, n, n, height, width).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(batch, left, height * n, width * n)


@operator()
def SpaceToDepth(x: Value, *, blocksize: int, mode: Blocks = "DCR") -> Any:
    batch, channels, height, width = x.shape
    n = blocksize
    blocks = x.reshape(batch, channels, height // n, n, width // n, n)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.transpose(order).reshape(batch, channels * n * n, height // n, width // n)
