"""Interpolation from tables of taps, in float64; padding and cropping.

PyTorch's own lacks some modes, and finds the nearest index in floating point.
"""

from functools import lru_cache

import torch

from nativenn._arguments import Shape
from nativenn.backends.torch._tensors import Tensor, add_at, along
from nativenn.traits import Interpolate, PaddingCopy2d
from nativenn.traits._sampling import shrinking_first, table


class Resample(Interpolate[Tensor], PaddingCopy2d[Tensor]):
    def _interpolate(self, out: Tensor, x: Tensor, mode: str, align_corners: bool) -> None:
        for axis in shrinking_first(x.shape, out.shape):
            indices, weights = _table(x.shape[axis], out.shape[axis], mode, align_corners, x.device)
            terms = x.index_select(axis, indices) * along(weights, axis, x.ndim)
            x = terms.unflatten(axis, (len(indices) // out.shape[axis], out.shape[axis])).sum(axis)
        out.copy_(x)

    def _interpolate_backward(
        self, out: Tensor, dy: Tensor, mode: str, align_corners: bool
    ) -> None:
        for axis in shrinking_first(dy.shape, out.shape):
            n, m = out.shape[axis], dy.shape[axis]
            indices, weights = _table(n, m, mode, align_corners, dy.device)
            terms = torch.cat([dy] * (len(indices) // m), axis) * along(weights, axis, dy.ndim)
            dy = terms.new_empty((*dy.shape[:axis], n, *dy.shape[axis + 1 :]))
            add_at(dy, axis, indices, terms)
        out.copy_(dy)

    def _copy_with_padding2d(
        self, dst: Tensor, src: Tensor, dst_offset: Shape, src_offset: Shape, size: Shape
    ) -> None:
        for axis in (-2, -1):
            dst = dst.narrow(axis, dst_offset[axis], size[axis])
            src = src.narrow(axis, src_offset[axis], size[axis])
        dst.copy_(src)


@lru_cache(maxsize=64)
def _table(n: int, m: int, mode: str, align_corners: bool, device: torch.device) -> list[Tensor]:
    """Return the indices and the weights, tap after tap. They stay on the device."""
    return [torch.from_numpy(a).flatten().to(device) for a in table(n, m, mode, align_corners)]
