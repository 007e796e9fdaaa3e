"""Interpolation as separable passes over tables of taps, in float64; padding and cropping."""

import numpy as np

from nativenn.backends.numpy._arrays import Array, along, at, quiet
from nativenn.traits import Interpolate, PaddingCopy2d
from nativenn.traits._sampling import shrinking_first, table

Shape = tuple[int, ...]


class Resample(Interpolate[Array], PaddingCopy2d[Array]):
    @quiet
    def _interpolate(self, out: Array, x: Array, mode: str, align_corners: bool) -> None:
        if not out.size:
            return
        for axis in shrinking_first(x.shape, out.shape):
            indices, weights = table(x.shape[axis], out.shape[axis], mode, align_corners)
            result = x.take(indices[0], axis) * along(weights[0], axis, x.ndim)
            for index, weight in zip(indices[1:], weights[1:], strict=True):
                result += x.take(index, axis) * along(weight, axis, x.ndim)
            x = result
        out[...] = x

    @quiet
    def _interpolate_backward(self, out: Array, dy: Array, mode: str, align_corners: bool) -> None:
        if not out.size:
            return
        for axis in shrinking_first(dy.shape, out.shape):
            indices, weights = table(out.shape[axis], dy.shape[axis], mode, align_corners)
            result = np.zeros((*dy.shape[:axis], out.shape[axis], *dy.shape[axis + 1 :]))
            for index, weight in zip(indices, weights, strict=True):
                # A tap's indices never fall, so the outputs that share an input form one run.
                inputs, starts = np.unique(index, return_index=True)
                terms = dy * along(weight, axis, dy.ndim)
                result[at(axis, inputs)] += np.add.reduceat(terms, starts, axis)
            dy = result
        out[...] = dy

    def _copy_with_padding2d(
        self, dst: Array, src: Array, dst_offset: Shape, src_offset: Shape, size: Shape
    ) -> None:
        _block(dst, dst_offset, size)[...] = _block(src, src_offset, size)


def _block(images: Array, corner: Shape, size: Shape) -> Array:
    return images[..., corner[0] : corner[0] + size[0], corner[1] : corner[1] + size[1]]
