"""Channels-last operations: the channels-first ones on views, then the residual and the clip.

Winograd's operations have the values of the direct sum.
"""

import numpy as np

from nativenn.backends.reference._ieee import maximum, minimum
from nativenn.backends.reference._storage import Array, apply, rounded, store, values
from nativenn.backends.reference.conv import Conv
from nativenn.backends.reference.norm import Norm
from nativenn.traits import ChannelsLastBatchNorm, Window, Winograd
from nativenn.traits._epilogue import NO_CLIP, Clip
from nativenn.traits.channels_last import LANES

__all__: list[str] = []


# The hooks call `super()`, since a subclass's own hooks may expect contiguous tensors.
class ChannelsLast(Norm, Conv, Winograd[Array], ChannelsLastBatchNorm[Array]):
    def _pack_filters(self, out: Array, w: Array) -> None:
        store(out, [0.0] * out.size)
        for k in range(len(w) if w.size else 0):
            store(out[k // LANES, ..., k % LANES], values(w[k]))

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
            w = first(w).reshape(len(w) * LANES, *w.shape[1:4])[: out.shape[3]]
        y = np.empty(out.shape)
        super()._conv3d_fused(first(y), first(x), w, bias, None, window, groups)
        finish(out, y, residual, clip)

    def _conv2d_nhwc_backward_input(
        self, out: Array, dy: Array, w: Array, residual: Array | None, window: Window, groups: int
    ) -> None:
        dx = np.empty(out.shape)
        super()._conv2d_backward_input(first(dx), first(dy), w, window, groups)
        finish(out, dx, residual, NO_CLIP)

    def _conv2d_nhwc_backward_filter(
        self, out: Array, x: Array, dy: Array, window: Window, groups: int
    ) -> None:
        super()._conv2d_backward_filter(out, first(x), first(dy), window, groups)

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
        self._conv2d_nhwc(out, x, w, bias, residual, clip, window, 1)

    def _winograd_conv2d_backward_input(
        self, out: Array, dy: Array, w: Array, residual: Array | None, window: Window
    ) -> None:
        self._conv2d_nhwc_backward_input(out, dy, w, residual, window, 1)

    def _winograd_conv2d_backward_filter(
        self, out: Array, x: Array, dy: Array, window: Window
    ) -> None:
        self._conv2d_nhwc_backward_filter(out, x, dy, window, 1)

    def _batch_norm_nhwc(
        self,
        out: Array,
        x: Array,
        mean: Array,
        var: Array,
        weight: Array,
        bias: Array,
        residual: Array | None,
        clip: Clip,
        eps: float,
    ) -> None:
        y = np.empty(out.shape)
        super()._batch_norm(first(y), first(x), mean, var, weight, bias, eps)
        finish(out, y, residual, clip)

    def _batch_norm_nhwc_backward(
        self,
        dx: Array,
        dweight: Array,
        dbias: Array,
        dy: Array,
        x: Array,
        mean: Array,
        var: Array,
        weight: Array,
        y: Array | None,
        clip: Clip,
        eps: float,
        training: bool,
    ) -> None:
        if y is not None:
            low, high = rounded(clip, y.dtype)
            apply(dx, lambda d, v: 0.0 if v <= low or v >= high else d, dy, y)
            dy = dx
        super()._batch_norm_backward(
            first(dx), dweight, dbias, first(dy), first(x), mean, var, weight, eps, training
        )


def first(t: Array) -> Array:
    """Return a view that has the last axis as axis 1."""
    return np.moveaxis(t, -1, 1)


def finish(out: Array, y: Array, residual: Array | None, clip: Clip) -> None:
    """Store ``y + residual``, held within ``clip``. ``y`` is float64, and is overwritten."""
    if residual is not None:
        apply(y, lambda v, r: v + r, y, residual)
    apply(out, lambda v: minimum(maximum(v, clip[0]), clip[1]), y)
