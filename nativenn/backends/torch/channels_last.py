"""Channels-last convolution, on views in PyTorch's own such layout. Winograd is the direct sum."""

import torch

from nativenn.backends.torch._tensors import Tensor, finish, padded
from nativenn.backends.torch.conv import Conv
from nativenn.traits import Window, Winograd
from nativenn.traits._epilogue import NO_CLIP, Clip
from nativenn.traits.channels_last import LANES

__all__: list[str] = []


# The hooks call `super()`, since a subclass's own hooks may expect contiguous tensors.
class ChannelsLast(Conv, Winograd[Tensor]):
    def _pack_filters(self, out: Tensor, w: Tensor) -> None:
        whole = padded(w.movedim(0, -1), [(0, -len(w) % LANES)])
        out.copy_(whole.unflatten(-1, (len(out), LANES)).movedim(-2, 0))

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
        super()._conv2d_forward(_first(y), _first(x), plain, window, groups)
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
        super()._conv2d_backward_input(_first(dx), _first(dy), w, window, groups)
        finish(out, dx, residual, NO_CLIP)

    def _conv2d_nhwc_backward_filter(
        self, out: Tensor, x: Tensor, dy: Tensor, window: Window, groups: int
    ) -> None:
        super()._conv2d_backward_filter(out, _first(x), _first(dy), window, groups)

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
        self._conv2d_nhwc(out, x, w, bias, residual, clip, window, groups=1)

    def _winograd_conv2d_backward_input(
        self, out: Tensor, dy: Tensor, w: Tensor, residual: Tensor | None, window: Window
    ) -> None:
        self._conv2d_nhwc_backward_input(out, dy, w, residual, window, groups=1)

    def _winograd_conv2d_backward_filter(
        self, out: Tensor, x: Tensor, dy: Tensor, window: Window
    ) -> None:
        self._conv2d_nhwc_backward_filter(out, x, dy, window, groups=1)


def _first(t: Tensor) -> Tensor:
    return t.movedim(-1, 1)
