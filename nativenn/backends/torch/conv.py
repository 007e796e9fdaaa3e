"""Convolution of images and of volumes."""

import math
from typing import Any

import torch
from torch.nn import functional

from nativenn.backends.torch._precision import full_precision
from nativenn.backends.torch._tensors import Pairs, Tensor, aligned, cropped, for_sum, padded
from nativenn.traits import Conv2d, Conv3d, Im2col, Window


class Conv(Conv2d[Tensor], Conv3d[Tensor], Im2col[Tensor]):
    def _conv3d_forward(
        self, out: Tensor, x: Tensor, w: Tensor, window: Window, groups: int
    ) -> None:
        convolve(out, x, w, window, groups)

    def _conv3d_backward_input(
        self, out: Tensor, dy: Tensor, w: Tensor, window: Window, groups: int
    ) -> None:
        input_gradient(out, dy, w, window, groups)

    def _conv3d_backward_filter(
        self, out: Tensor, x: Tensor, dy: Tensor, window: Window, groups: int
    ) -> None:
        filter_gradient(out, x, dy, window, groups)

    _conv2d_forward = _conv3d_forward
    _conv2d_backward_input = _conv3d_backward_input
    _conv2d_backward_filter = _conv3d_backward_filter

    def _im2col(self, out: Tensor, x: Tensor, window: Window) -> None:
        if out.numel():
            columns = functional.unfold(padded(x, window.padding), **_unpadded(window))
            out.copy_(columns.view(out.shape))

    def _col2im(self, out: Tensor, cols: Tensor, window: Window) -> None:
        if out.numel():
            size = [n + sum(pair) for n, pair in zip(out.shape[2:], window.padding, strict=True)]
            columns = for_sum(cols.flatten(1, 3).flatten(2), math.prod(window.kernel))
            out.copy_(cropped(functional.fold(columns, size, **_unpadded(window)), window.padding))


def convolve(out: Tensor, x: Tensor, w: Tensor, window: Window, groups: int) -> None:
    if not (out.numel() and w.numel()):
        out.zero_()
        return
    extra, geometry = _geometry(window, groups)
    with full_precision(x):
        out.copy_(torch.convolution(aligned(padded(x, extra)), aligned(w), None, *geometry))


def input_gradient(out: Tensor, dy: Tensor, w: Tensor, window: Window, groups: int) -> None:
    if not (out.numel() and dy.numel()):
        out.zero_()
        return
    extra, geometry = _geometry(window, groups)
    out.copy_(cropped(_gradient(0, dy, padded(out, extra), w, geometry), extra))


def filter_gradient(out: Tensor, x: Tensor, dy: Tensor, window: Window, groups: int) -> None:
    if not (out.numel() and dy.numel()):
        out.zero_()
        return
    if math.prod(window.kernel) == 1:
        # With a stride, few channels and those last, oneDNN's kernel corrupts the heap.
        x = padded(x, window.padding)[(..., *(slice(None, None, s) for s in window.stride))]
        window = Window(window.kernel, window.kernel, ((0, 0),) * (x.ndim - 2), window.kernel)
    extra, geometry = _geometry(window, groups)
    dy, x, like = (for_sum(t, dy[:, 0].numel()) for t in (dy, padded(x, extra), out))
    out.copy_(_gradient(1, dy, x, like, geometry))


def _geometry(window: Window, groups: int) -> tuple[Pairs, tuple[Any, ...]]:
    """Return the padding that PyTorch cannot add, as it treats both ends alike, and its options."""
    even = [min(pair) for pair in window.padding]
    extra = [(max(before - after, 0), max(after - before, 0)) for before, after in window.padding]
    return extra, (window.stride, even, window.dilation, False, [0] * len(even), groups)


def _gradient(which: int, dy: Tensor, x: Tensor, w: Tensor, geometry: tuple[Any, ...]) -> Tensor:
    """Return the gradient of ``x`` for 0 and of ``w`` for 1. That tensor's values are not read."""
    tensors, wanted = map(aligned, (dy, x, w)), [which == 0, which == 1, False]
    with full_precision(dy):
        return torch.ops.aten.convolution_backward(*tensors, None, *geometry, wanted)[which]


def _unpadded(window: Window) -> dict[str, Any]:
    return {"kernel_size": window.kernel, "dilation": window.dilation, "stride": window.stride}
