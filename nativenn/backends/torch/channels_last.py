"""Channels-last convolution, on views with PyTorch's strides for it. Winograd is the direct sum."""

import torch

from nativenn.backends.torch._tensors import Tensor, finish, padded
from nativenn.backends.torch.conv import convolve, filter_gradient, input_gradient
from nativenn.traits import Window, Winograd
from nativenn.traits._epilogue import NO_CLIP, Clip
from nativenn.traits.channels_last import LANES


class ChannelsLast(Winograd[Tensor]):
    def _pack_filters(self, out: Tensor, w: Tensor) -> None:
        whole = padded(w.movedim(0, -1), [(0, -len(w) % LANES)])
        out.copy_(whole.unflatten(-1, (len(out), LANES)).movedim(-2, 0))

    def _packed_linear(
        self,
        out: Tensor,
        x: Tensor,
        w: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        clip: Clip,
    ) -> None:
        y = x @ _first(w).flatten(0, 1)[: out.shape[1], :, 0, 0].T
        finish(out, y if bias is None else y.add_(bias), residual, clip)

    def _conv2d_nhwc(
        self,
        out: Tensor,
        x: Tensor,
        w: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        clip: Clip,
        window: Window,
        groups: int,
    ) -> None:
        plain = w if w.ndim == 4 else _first(w).flatten(0, 1)[: out.shape[3]]
        y = torch.empty_like(out) if out is residual else out
        convolve(_first(y), _first(x), plain, window, groups)
        finish(out, y if bias is None else y.add_(bias), residual, clip)

    def _conv2d_nhwc_backward_input(
        self,
        out: Tensor,
        dy: Tensor,
        w: Tensor,
        residual: Tensor | None,
        window: Window,
        groups: int,
    ) -> None:
        dx = torch.empty_like(out) if out is residual else out
        input_gradient(_first(dx), _first(dy), w, window, groups)
        finish(out, dx, residual, NO_CLIP)

    def _conv2d_nhwc_backward_filter(
        self, out: Tensor, x: Tensor, dy: Tensor, window: Window, groups: int
    ) -> None:
        filter_gradient(out, _first(x), _first(dy), window, groups)

    # These call this class's own hooks, so that a subclass's override changes one operation.

    def _winograd_conv2d(
        self,
        out: Tensor,
        x: Tensor,
        w: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        clip: Clip,
        window: Window,
    ) -> None:
        ChannelsLast._conv2d_nhwc(self, out, x, w, bias, residual, clip, window, 1)

    def _winograd_conv2d_backward_input(
        self, out: Tensor, dy: Tensor, w: Tensor, residual: Tensor | None, window: Window
    ) -> None:
        ChannelsLast._conv2d_nhwc_backward_input(self, out, dy, w, residual, window, 1)

    def _winograd_conv2d_backward_filter(
        self, out: Tensor, x: Tensor, dy: Tensor, window: Window
    ) -> None:
        ChannelsLast._conv2d_nhwc_backward_filter(self, out, x, dy, window, 1)


def _first(t: Tensor) -> Tensor:
    return t.movedim(-1, 1)
