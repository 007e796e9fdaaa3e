"""Channels-last operations, as the channels-first ones on views. Winograd is the direct sum."""

import numpy as np

from nativenn.backends.numpy._arrays import Array, quiet
from nativenn.backends.numpy.conv import Conv
from nativenn.backends.numpy.norm import Norm
from nativenn.traits import ChannelsLastBatchNorm, Window, Winograd
from nativenn.traits._epilogue import NO_CLIP, Clip
from nativenn.traits.channels_last import LANES

__all__: list[str] = []


# The hooks call `super()`, since a subclass's own hooks may expect contiguous tensors.
class ChannelsLast(Norm, Conv, Winograd[Array], ChannelsLastBatchNorm[Array]):
    def _pack_filters(self, out: Array, w: Array) -> None:
        out.fill(0)
        for lane in range(LANES):
            filters = w[lane::LANES]
            out[: len(filters), ..., lane] = filters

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
            w = _first(w).reshape(len(w) * LANES, *w.shape[1:4])[: out.shape[3]]
        y = np.empty_like(out)
        super()._conv2d_forward(_first(y), _first(x), w, window, groups)
        _finish(out, y if bias is None else y + bias, residual, clip)

    @quiet
    def _conv2d_nhwc_backward_input(
        self, out: Array, dy: Array, w: Array, residual: Array | None, window: Window, groups: int
    ) -> None:
        dx = np.empty_like(out)
        super()._conv2d_backward_input(_first(dx), _first(dy), w, window, groups)
        _finish(out, dx, residual, NO_CLIP)

    def _conv2d_nhwc_backward_filter(
        self, out: Array, x: Array, dy: Array, window: Window, groups: int
    ) -> None:
        super()._conv2d_backward_filter(out, _first(x), _first(dy), window, groups)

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

    @quiet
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
        super()._batch_norm(_first(y), _first(x), mean, var, weight, bias, eps)
        _finish(out, y, residual, clip)

    @quiet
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
            low, high = np.array(clip, y.dtype)
            dy = np.where((y <= low) | (y >= high), 0, dy)
        super()._batch_norm_backward(
            _first(dx), dweight, dbias, _first(dy), _first(x), mean, var, weight, eps, training
        )


def _first(t: Array) -> Array:
    """Return a view that has the last axis as axis 1."""
    return np.moveaxis(t, -1, 1)


def _finish(out: Array, y: Array, residual: Array | None, clip: Clip) -> None:
    np.clip(y if residual is None else y + residual, *np.array(clip, out.dtype), out=out)
