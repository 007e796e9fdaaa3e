"""Sequences and optionals. A trace knows what they hold, so they add no nodes of their own."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from nativenn import ops
from nativenn._arguments import INT64, axis_of
from nativenn._graph.tensor import Tensor
from nativenn._lengths import present, smaller
from nativenn.onnx._operators.context import RUN, Container
from nativenn.onnx._operators.length_arrays import array_of, entries_of
from nativenn.onnx._operators.table import (
    Flag,
    Known,
    Outline,
    Unconverted,
    along,
    integers,
    operator,
)


class TensorSequence(Container):
    """Tensors of one type, and of any shapes."""

    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        self.tensors = tuple(tensors)
        self.shape = (len(self.tensors),)


NOTHING = Container()
"""An optional that is empty. Any other is the tensor or the sequence that it holds."""


def tensors_in(sequence: Any) -> tuple[Tensor, ...]:
    """Return the tensors of a value that must be a sequence."""
    if type(sequence) is not TensorSequence:
        raise TypeError("it needs a sequence")
    return sequence.tensors


def _place(position: Any, count: int, last: int) -> int:
    """Return a position among ``count`` tensors, from 0 to ``last``."""
    (at,) = integers(position)
    if not -count <= at <= last:
        raise ValueError(f"position {present(at)} is out of range for {count} tensors")
    return int(at + count if at < 0 else at)


@operator()
def SequenceEmpty(*, dtype: int = 1) -> Any:
    return TensorSequence()


@operator()
def SequenceConstruct(*tensors: Unconverted) -> Any:
    return TensorSequence(map(RUN.get().tensor, tensors))


@operator()
def SequenceLength(sequence: Outline) -> Any:
    return np.array(len(tensors_in(sequence)), INT64)


@operator()
def SequenceAt(sequence: Unconverted, position: Known) -> Any:
    tensors = tensors_in(sequence)
    return tensors[_place(position, len(tensors), len(tensors) - 1)]


@operator()
def SequenceInsert(sequence: Unconverted, x: Unconverted, position: Known = None) -> Any:
    tensors = tensors_in(sequence)
    at = len(tensors) if position is None else _place(position, len(tensors), len(tensors))
    return TensorSequence((*tensors[:at], RUN.get().tensor(x), *tensors[at:]))


@operator()
def SequenceErase(sequence: Unconverted, position: Known = None) -> Any:
    tensors = tensors_in(sequence)
    at = _place(np.array(-1) if position is None else position, len(tensors), len(tensors) - 1)
    return TensorSequence((*tensors[:at], *tensors[at + 1 :]))


@operator()
def SplitToSequence(
    x: Unconverted, split: Known = None, *, axis: int = 0, keepdims: Flag = 1
) -> Any:
    run = RUN.get()
    x = run.tensor(x)
    axis = axis_of("SplitToSequence", axis, x.shape)
    length = x.shape[axis]
    if split is not None and split.ndim:
        sizes = integers(split)
        if any(size < 0 for size in sizes) or sum(sizes) != length:
            raise ValueError(f"its parts must add up to the length {length}")
    else:
        (size,) = [1] if split is None else integers(split)
        if size < 1:
            raise ValueError("its parts need at least one element")
        count = int((length + size - 1) // size)
        run.count_nodes(count)
        sizes = [smaller(size, length - i * size) for i in range(count)]
    parts, start = [], 0
    for size in sizes:
        is_dropped = split is None and not keepdims
        subscript = start if is_dropped else slice(start, start + size)
        own = () if is_dropped else (size,)  # A slice's own formula is a longer one.
        parts.append(along(axis, x, subscript).reshape(x.shape[:axis] + own + x.shape[axis + 1 :]))
        if x.ndim == 1 and x.dtype.kind == "i" and parts[-1] is not x:
            # Such parts are often lengths. The plan then reads them all at once.
            run.recipes[parts[-1]] = partial(_known_part, x, subscript)
        start += size
    return TensorSequence(parts)


def _known_part(x: Tensor, subscript: Any) -> Any:
    part = entries_of(RUN.get().known(x))[subscript]
    if isinstance(subscript, slice):
        return array_of(part, (len(part),), x.dtype)
    return array_of([part], (), x.dtype)


@operator()
def ConcatFromSequence(sequence: Unconverted, *, axis: int, new_axis: Flag = 0) -> Any:
    return (ops.stack if new_axis else ops.concat)(tensors_in(sequence), axis)


@operator()
def Optional(x: Unconverted = None, *, type: Any = None) -> Any:
    return NOTHING if x is None else x


@operator()
def OptionalHasElement(x: Outline = None) -> Any:
    return np.array(x is not None and x is not NOTHING)


@operator()
def OptionalGetElement(x: Unconverted) -> Any:
    if x is NOTHING:
        raise ValueError("its optional is empty")
    return x
