"""Channels-last convolution: the channels-first one on views, then the residual and the clip.

Winograd's operations have the values of the direct sum.
"""

import numpy as np

from nativenn.backends.reference._channels_last import channels_first, finish
from nativenn.backends.reference._ieee import dot
from nativenn.backends.reference._storage import Array, store, values
from nativenn.backends.reference.conv import convolve, filter_gradient, input_gradient
from nativenn.traits import Window, Winograd
from nativenn.traits._epilogue import NO_CLIP, Clip
from nativenn.traits.channels_last import LANES


class ChannelsLast(Winograd[Array]):
    def _pack_filters(self, out: Array, w: Array) -> None:
        store(out, [0.0] * out.size)
        for k in range(len(w) if w.size else 0):
            store(out[k // LANES, ..., k % LANES], values(w[k]))

    def _packed_linear(
        self, out: Array, x: Array, w: Array, bias: Array | None, residual: Array | None, clip: Clip
    ) -> None:
        if not out.size:
            return
        count, y = out.shape[1], np.empty(out.shape)
        filters = [values(w[k // LANES, ..., k % LANES]) for k in range(count)]
        shifts = [0.0] * count if bias is None else values(bias)
        units = list(zip(filters, shifts, strict=True))
        store(y, (dot(row, weights) + shift for row in x.tolist() for weights, shift in units))
        finish(out, y, residual, clip)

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
        y = np.empty(out.shape)
        convolve(channels_first(y), channels_first(x), w, bias, None, window, groups)
        finish(out, y, residual, clip)

    def _conv2d_nhwc_backward_input(
        self,
        out: Array,
        dy: Array,
        w: Array,
        residual: Array | None,
        window: Window,
        groups: int,
    ) -> None:
        dx = np.empty(out.shape)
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
