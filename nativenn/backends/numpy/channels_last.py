"""Channels-last convolution, as the channels-first one on views. Winograd is the direct sum."""

import numpy as np

from nativenn.backends.numpy._arrays import Array, channels_first, finish, quiet
from nativenn.backends.numpy.conv import convolve, filter_gradient, input_gradient
from nativenn.traits import Window, Winograd
from nativenn.traits._epilogue import NO_CLIP, Clip
from nativenn.traits.channels_last import LANES


class ChannelsLast(Winograd[Array]):
    def _pack_filters(self, out: Array, w: Array) -> None:
        out.fill(0)
        for lane in range(LANES):
            filters = w[lane::LANES]
            out[: len(filters), ..., lane] = filters

    @quiet
    def _packed_linear(
        self, out: Array, x: Array, w: Array, bias: Array | None, residual: Array | None, clip: Clip
    ) -> None:
        columns = w[:, :, 0, 0].swapaxes(0, 1).reshape(x.shape[1], len(w) * LANES)
        y = x @ columns[:, : out.shape[1]]
        finish(out, y if bias is None else y + bias, residual, clip)

    @quiet
    def _conv2d_nhwc(
        self,
        out: Array,
        x: Array,
        w: Array,
        bias: Array | None,
        residual: Array | None,
        clip: Clip,
        window: Window,
        groups: int,
    ) -> None:
        if w.ndim == 5:
            w = channels_first(w).reshape(len(w) * LANES, *w.shape[1:4])[: out.shape[3]]
        y = np.empty_like(out)
        convolve(channels_first(y), channels_first(x), w, window, groups)
        finish(out, y if bias is None else y + bias, residual, clip)

    @quiet
    def _conv2d_nhwc_backward_input(
        self,
        out: Array,
        dy: Array,
        w: Array,
        residual: Array | None,
        window: Window,
        groups: int,
    ) -> None:
        dx = np.empty_like(out)
        input_gradient(channels_first(dx), channels_first(dy), w, window, groups)
        finish(out, dx, residual, NO_CLIP)

    def _conv2d_nhwc_backward_filter(
        self, out: Array, x: Array, dy: Array, window: Window, groups: int
    ) -> None:
        filter_gradient(out, channels_first(x), channels_first(dy), window, groups)

    # These call this class's own hooks, so that a subclass's override changes one operation.

    def _winograd_conv2d(
        self,
        out: Array,
        x: Array,
        w: Array,
        bias: Array | None,
        residual: Array | None,
        clip: Clip,
        window: Window,
    ) -> None:
        ChannelsLast._conv2d_nhwc(self, out, x, w, bias, residual, clip, window, 1)

    def _winograd_conv2d_backward_input(
        self, out: Array, dy: Array, w: Array, residual: Array | None, window: Window
    ) -> None:
        ChannelsLast._conv2d_nhwc_backward_input(self, out, dy, w, residual, window, 1)

    def _winograd_conv2d_backward_filter(
        self, out: Array, x: Array, dy: Array, window: Window
    ) -> None:
        ChannelsLast._conv2d_nhwc_backward_filter(self, out, x, dy, window, 1)
