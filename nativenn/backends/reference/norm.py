"""Batch normalisation."""

import numpy as np

from nativenn.backends.reference._channels_last import channels_first, finish
from nativenn.backends.reference._ieee import average, divide, dot, sqrt, total
from nativenn.backends.reference._storage import (
    Array,
    apply,
    channels,
    rounded,
    store,
    store_channels,
    values,
)
from nativenn.traits import BatchNorm, ChannelsLastBatchNorm
from nativenn.traits._epilogue import Clip


class Norm(BatchNorm[Array], ChannelsLastBatchNorm[Array]):
    def _batch_moments(self, mean: Array, var: Array, x: Array) -> None:
        for c, xs in enumerate(channels(x)):
            centre = average(xs)
            store(mean[c, ...], [centre])
            store(var[c, ...], [average([(v - centre) * (v - centre) for v in xs])])

    def _batch_norm(
        self, out: Array, x: Array, mean: Array, var: Array, weight: Array, bias: Array, eps: float
    ) -> None:
        rows = zip(normalised(x, mean, var, eps), values(weight), values(bias), strict=True)
        store_channels(out, ([xhat * w + b for xhat in xhats] for xhats, w, b in rows))

    def _batch_norm_backward(
        self,
        dx: Array,
        dweight: Array,
        dbias: Array,
        dy: Array,
        x: Array,
        mean: Array,
        var: Array,
        weight: Array,
        eps: float,
        training: bool,
    ) -> None:
        xhats, dys = normalised(x, mean, var, eps), channels(dy)
        dweights, dbiases = list(map(dot, dys, xhats)), list(map(total, dys))
        dxs = []
        for c, ds in enumerate(dys):
            if training:
                pairs = zip(ds, xhats[c], strict=True)
                ds = [d - (dbiases[c] + xhat * dweights[c]) / len(ds) for d, xhat in pairs]
            gain = divide(weight.item(c), sqrt(var.item(c) + eps))
            dxs.append([gain * d for d in ds])
        store_channels(dx, dxs)
        store(dweight, dweights)
        store(dbias, dbiases)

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
        Norm._batch_norm(self, channels_first(y), channels_first(x), mean, var, weight, bias, eps)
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
        dx, dy, x = map(channels_first, (dx, dy, x))
        Norm._batch_norm_backward(self, dx, dweight, dbias, dy, x, mean, var, weight, eps, training)


def normalised(x: Array, mean: Array, var: Array, eps: float) -> list[list[float]]:
    """Return ``(x - mean) / sqrt(var + eps)``, channel by channel."""
    rows = zip(channels(x), values(mean), values(var), strict=True)
    return [[divide(v - centre, sqrt(spread + eps)) for v in xs] for xs, centre, spread in rows]
