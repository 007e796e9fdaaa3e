"""Interpolation, padding and cropping."""

import numpy as np

from nativenn import traits
from nativenn._arguments import Shape
from nativenn.backends.native._base import Array, Native
from nativenn.backends.native.movement import _strided
from nativenn.backends.native.resample import _resample
from nativenn.backends.native.resample._taps import sparse_matrix
from nativenn.backends.native.runtime._engine import Engine


class NativeResample(Native, traits.Interpolate[Array], traits.PaddingCopy2d[Array]):
    def _interpolate(self, out: Array, x: Array, mode: str, align_corners: bool) -> None:
        _apply(self._engine, out, x, mode, align_corners, adjoint=False)

    def _interpolate_backward(self, out: Array, dy: Array, mode: str, align_corners: bool) -> None:
        if out.dtype == dy.dtype:
            _apply(self._engine, out, dy, mode, align_corners, adjoint=True)
            return
        wide = np.empty((1, *out.shape[1:]))
        for i in range(len(out)):
            above = dy[i : i + 1].astype(wide.dtype, copy=False)
            _apply(self._engine, wide, above, mode, align_corners, adjoint=True)
            with np.errstate(over="ignore"):
                out[i : i + 1] = wide

    def _copy_with_padding2d(
        self, dst: Array, src: Array, dst_offset: Shape, src_offset: Shape, size: Shape
    ) -> None:
        _strided.copy(self._engine, _block(dst, dst_offset, size), _block(src, src_offset, size))


def _apply(
    engine: Engine, out: Array, x: Array, mode: str, align_corners: bool, *, adjoint: bool
) -> None:
    if out.size == 0:
        return
    sizes, out_sizes = x.shape[2:], out.shape[2:]
    forward = (out_sizes, sizes) if adjoint else (sizes, out_sizes)
    matrices = [
        sparse_matrix(n, m, mode, align_corners, adjoint, x.dtype)
        for n, m in zip(*forward, strict=True)
    ]
    doubling = mode == "nearest" and not adjoint and out_sizes[-1] == 2 * sizes[-1]
    _resample.resample(engine, out, x, matrices, doubling)


def _block(t: Array, corner: Shape, size: Shape) -> Array:
    (top, left), (height, width) = corner, size
    return t[..., top : top + height, left : left + width]
