"""Transposes, slices and gathers."""

from typing import Any

import numpy as np

from nativenn._arguments import Shape, subscript
from nativenn.backends.numpy._arrays import Array, at, quiet
from nativenn.traits import Gather, Slice, Transpose


class Movement(Transpose[Array], Slice[Array], Gather[Array]):
    def _transpose(self, out: Array, x: Array, axes: Shape) -> None:
        out[...] = x.transpose(axes)

    def _strided_slice(self, out: Array, x: Array, starts: Shape, steps: Shape) -> None:
        out[...] = x[subscript(out.shape, starts, steps)]

    def _strided_slice_backward(self, out: Array, dy: Array, starts: Shape, steps: Shape) -> None:
        out.fill(0)
        out[subscript(dy.shape, starts, steps)] = dy

    def _update_slice(self, out: Array, x: Array, values: Array, start: Array, axis: int) -> None:
        if out is not x:
            out[...] = x
        out[at(axis, slice(int(start), int(start) + values.shape[axis]))] = values

    def _take(self, out: Array, x: Array, indices: Array, axis: int) -> None:
        if out.size:
            out[...] = x.take(indices, axis)

    @quiet
    def _take_backward(self, out: Array, dy: Array, indices: Array, axis: int) -> None:
        sums = np.zeros(out.shape)
        if dy.size:
            where: Any = at(axis, indices)
            np.add.at(sums, where, dy)
        out[...] = sums
