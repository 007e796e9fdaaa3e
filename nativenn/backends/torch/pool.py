"""Pooling of images and of volumes."""

import math

import torch
from torch.nn import functional

from nativenn._arguments import Shape
from nativenn.backends.torch._tensors import Pairs, Tensor, add_at, along, cropped, for_sum, padded
from nativenn.traits import AvgPool2d, AvgPool3d, MaxPool2d, MaxPool3d, Window


class Pool(MaxPool2d[Tensor], MaxPool3d[Tensor], AvgPool2d[Tensor], AvgPool3d[Tensor]):
    def _max_pool3d(self, out: Tensor, x: Tensor, window: Window) -> None:
        if out.numel():
            out.copy_(_winners(x, out.shape[2:], window)[0])

    def _max_pool3d_with_indices(
        self, out: Tensor, indices: Tensor, x: Tensor, window: Window
    ) -> None:
        if out.numel():
            for dst, result in zip((out, indices), _winners(x, out.shape[2:], window), strict=True):
                dst.copy_(result)

    def _max_pool3d_backprop(
        self, out: Tensor, dy: Tensor, x: Tensor, indices: Tensor | None, window: Window
    ) -> None:
        if out.numel():
            indices = _winners(x, dy.shape[2:], window)[1] if indices is None else indices
            planes = torch.arange(0, x.numel(), math.prod(x.shape[2:]), device=x.device)
            positions = indices.reshape(len(planes), -1) + planes[:, None]
            add_at(out.flatten(), 0, positions.flatten(), dy.flatten())

    def _avg_pool3d(self, out: Tensor, x: Tensor, window: Window, count_include_pad: bool) -> None:
        if out.numel():
            whole = padded(for_sum(x, math.prod(window.kernel)), _margins(x, out, window))
            pool = getattr(functional, f"avg_pool{x.ndim - 2}d")
            sums = pool(whole, window.kernel, window.stride, divisor_override=1)
            out.copy_(sums.div_(_divisors(x, out, window, count_include_pad)))

    def _avg_pool3d_backprop(
        self, out: Tensor, dy: Tensor, window: Window, count_include_pad: bool
    ) -> None:
        if out.numel():
            divisors = _divisors(out, dy, window, count_include_pad)
            shares = for_sum(dy, math.prod(window.kernel)) / divisors
            margins = _margins(out, dy, window)
            like = padded(out.to(shares.dtype), margins)
            spread = getattr(torch.ops.aten, f"avg_pool{out.ndim - 2}d_backward")
            sums = spread(shares, like, window.kernel, window.stride, 0, False, True, 1)
            out.copy_(cropped(sums, margins))

    _max_pool2d = _max_pool3d
    _max_pool2d_with_indices = _max_pool3d_with_indices
    _max_pool2d_backprop = _max_pool3d_backprop
    _avg_pool2d = _avg_pool3d
    _avg_pool2d_backprop = _avg_pool3d_backprop


def _winners(x: Tensor, counts: Shape, window: Window) -> tuple[Tensor, Tensor]:
    """Return the maximum of each of ``counts`` windows, and its position in its plane or volume."""
    pool = getattr(functional, f"max_pool{len(counts)}d_with_indices")
    axes = zip(x.shape[2:], window.kernel, window.padding, window.dilation, strict=True)
    if all(d == 1 and before == after <= k // 2 and k <= n for n, k, (before, after), d in axes):
        # ceil_mode never makes fewer windows than are asked for.
        padding = [before for before, _ in window.padding]
        y, where = pool(x, window.kernel, window.stride, padding, ceil_mode=True)
        asked = (..., *map(slice, counts))
        return y[asked], where[asked]
    # PyTorch lacks this geometry, so the windows are laid side by side.
    positions = torch.arange(math.prod(x.shape[2:]), device=x.device).view(x.shape[2:])
    kernel = []
    for axis, count in enumerate(counts):
        taps = _taps(window, axis, positions.shape[axis], count, x.device)
        positions = positions.index_select(axis, taps.flatten())
        kernel.append(taps.shape[1])
    y, where = pool(x.flatten(2)[..., positions], kernel, kernel)
    return y, positions.take(where)


def _taps(window: Window, axis: int, length: int, count: int, device: torch.device) -> Tensor:
    """Return the inputs of each window along an axis. One that has few repeats its last."""
    step = window.dilation[axis]
    starts = _starts(window, axis, count, device)[:, None]
    first = torch.where(starts < 0, starts % step, starts)
    last = starts + ((length - 1 - starts) // step).clamp_max(window.kernel[axis] - 1) * step
    most = min(window.kernel[axis], (length - 1) // step + 1)
    return torch.minimum(first + torch.arange(most, device=device) * step, last)


def _starts(window: Window, axis: int, count: int, device: torch.device) -> Tensor:
    return torch.arange(count, device=device) * window.stride[axis] - window.padding[axis][0]


def _margins(x: Tensor, y: Tensor, window: Window) -> Pairs:
    """Return the padding with which the windows of ``y`` just cover ``x``."""
    axes = zip(x.shape[2:], y.shape[2:], window.kernel, window.stride, window.padding, strict=True)
    return [(before, (m - 1) * s + k - before - n) for n, m, k, s, (before, _) in axes]


def _divisors(x: Tensor, y: Tensor, window: Window, count_include_pad: bool) -> Tensor:
    """Return how many elements each window's average counts."""
    counts = []
    for axis, (n, (before, after)) in enumerate(zip(x.shape[2:], window.padding, strict=True)):
        starts = _starts(window, axis, y.shape[axis + 2], x.device)
        span = (-before, n + after) if count_include_pad else (0, n)
        inside = (starts + window.kernel[axis]).clamp(*span) - starts.clamp(*span)
        counts.append(along(inside, axis, x.ndim - 2))
    return math.prod(counts)
