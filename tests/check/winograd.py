"""Winograd's algorithm in the call's own type, which the bound of its operations must allow."""

from functools import cache, partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.polynomial.polynomial import polyfromroots

from nativenn.backends.numpy import NumpyBackend

# By the length of an input tile. The last point is at infinity.
POINTS = {4: (0, 1, -1), 6: (0, 0.625, -0.625, 1.5, -1.5), 8: (0, 1, -1, 0.5, -0.5, 2, -2)}


@cache
def matrices(tile, kernel):
    """Return ``A``, ``G`` and ``B``, with which ``A.T @ ((G @ w) * (B.T @ x))`` correlates."""
    points = np.array(POINTS[tile + kernel - 1], float)
    others = [np.delete(points, i) for i in range(len(points))]
    a, g = (np.vstack([np.vander(points, n, True), np.eye(n)[-1]]) for n in (tile, kernel))
    g[:-1] /= [[np.prod(p - rest)] for p, rest in zip(points, others, strict=True)]
    b = [*(np.append(polyfromroots(rest), 0) for rest in others), polyfromroots(points)]
    return a, g, np.transpose(b)


def flipped(w):
    return w[:, :, ::-1, ::-1].swapaxes(0, 1)


class Tiled(NumpyBackend):
    """It takes the direct sum for the results that it distrusts.

    Its steps are methods, so that a fault can replace one.
    """

    def __init__(self, tile=4):
        self.tile = tile

    def matrices(self, kernel):
        return matrices(self.tile, kernel)

    def per_axis(self, kernel):
        """Return a pair each of ``A.T``, ``G`` and ``B.T``. One tap needs no transform."""
        each = (self.matrices(taps) if taps > 1 else [np.eye(1)] * 3 for taps in kernel)
        return zip(*((a.T, g, b.T) for a, g, b in each), strict=True)

    def transform(self, pair, t):
        """Return ``pair[0] @ t @ pair[1].T``, for the first two axes of ``t``."""
        for matrix in reversed(pair):
            t = np.tensordot(matrix.astype(t.dtype), t, (1, 1))
        return t

    def tiles(self, x, starts, lengths, span):
        """Return ``(*span, N, rows, columns, C)`` for results of ``lengths``."""
        steps = np.minimum(span, self.tile)
        ends = lengths + np.negative(lengths) % steps + span - steps
        for axis, start, end in zip((1, 2), starts, ends, strict=True):
            widths = [(max(-start, 0), end) if i == axis else (0, 0) for i in range(4)]
            x = np.pad(x, widths).take(max(start, 0) + np.arange(end), axis, mode="clip")
        windows = sliding_window_view(x, span, (1, 2))[:, :: steps[0], :: steps[1]]
        return np.moveaxis(windows, (4, 5), (0, 1))

    def product(self, a, b):
        """Sum in blocks, as a kernel must."""
        starts = range(0, a.shape[-1] + 1, 256)
        return sum(a[..., i : i + 256] @ b[..., i : i + 256, :] for i in starts)

    def correlate(self, x, w, starts, shape):
        """Return the result of ``shape`` whose first window is at ``starts``."""
        if not (x.size and w.size):
            return np.zeros(shape, x.dtype)
        a, g, b = self.per_axis(w.shape[2:])
        v = self.transform(b, self.tiles(x, starts, shape[1:3], [*map(len, b)]))
        u = self.transform(g, w.transpose(2, 3, 1, 0))
        m = self.product(v.reshape(*u.shape[:2], -1, x.shape[3]), u)
        y = self.transform(a, m.reshape(*v.shape[:5], -1)).transpose(2, 3, 0, 4, 1, 5)
        return y.reshape(len(x), -1, y.shape[3] * y.shape[4], len(w))[:, : shape[1], : shape[2]]

    def distrusts(self, result, peak, own):
        """``peak`` is what the transforms mix into a result, and ``own`` what belongs to it."""
        return ~np.isfinite(result) | ~(peak <= 4 * own)

    def peaks(self, x, starts, lengths, kernel):
        """Return the largest absolute value of each tile and channel."""
        span = [taps + self.tile - 1 if taps > 1 else 1 for taps in kernel]
        return Tiled.tiles(self, np.abs(x, dtype=float), starts, lengths, span).max((0, 1))

    def guarded(self, x, w, starts, shape, direct):
        """``direct(x, w)`` makes the direct sum."""
        y = self.correlate(x, w, starts, shape)
        if not (x.size and w.size):
            return y
        peak = self.peaks(x, starts, shape[1:3], w.shape[2:]).sum(3, keepdims=True)
        for axis, taps in enumerate(w.shape[2:], 1):
            peak = peak.take(np.arange(shape[axis]) // (self.tile if taps > 1 else 1), axis)
        pixels = np.abs(x, dtype=float).sum(3, keepdims=True)
        own = direct(pixels, np.ones((1, 1, *w.shape[2:])))
        return np.where(self.distrusts(y, peak, own), direct(x, w), y)

    def _winograd_conv2d(self, out, x, w, bias, residual, clip, window):
        if w.ndim == 5:
            w = np.moveaxis(w, 4, 1).reshape(16 * len(w), *w.shape[1:4])[: out.shape[3]]
        direct = partial(self.conv2d_nhwc, padding=window.padding)
        y = self.guarded(x, w, [-before for before, _ in window.padding], out.shape, direct)
        np.clip(sum((t for t in (bias, residual) if t is not None), y), *clip, out=out)

    def _winograd_conv2d_backward_input(self, out, dy, w, residual, window):
        starts = [
            pair[0] + 1 - taps for pair, taps in zip(window.padding, w.shape[2:], strict=True)
        ]

        def direct(dy, w):
            shape = (*out.shape[:3], len(w))
            return self.conv2d_nhwc_backward_input(dy, flipped(w), shape, padding=window.padding)

        dx = self.guarded(dy, flipped(w), starts, out.shape, direct)
        out[...] = dx if residual is None else dx + residual

    def _winograd_conv2d_backward_filter(self, out, x, dy, window):
        if not (x.size and dy.size):
            out.fill(0)
            return
        a, g, b = self.per_axis(out.shape[2:])
        starts, lengths = [-before for before, _ in window.padding], dy.shape[1:3]
        v = self.transform(b, self.tiles(x, starts, lengths, [*map(len, b)]))
        d = self.transform([m.T for m in a], self.tiles(dy, (0, 0), lengths, [*map(len, a)]))
        v, d = (t.reshape(*t.shape[:2], -1, t.shape[-1]) for t in (v, d))
        sums = self.product(d.swapaxes(2, 3), v)
        dw = self.transform([m.T for m in g], sums).transpose(2, 3, 0, 1)

        direct = partial(self.conv2d_nhwc_backward_filter, padding=window.padding)
        pixels = [np.abs(t, dtype=float).max(3, keepdims=True) for t in (x, dy)]
        steps = [len(m) for m in a]
        of_dy = Tiled.tiles(self, pixels[1], (0, 0), lengths, steps).max((0, 1))
        peak = (self.peaks(pixels[0], starts, lengths, window.kernel) * of_dy).sum()
        own = direct(*pixels, (1, 1, *window.kernel))
        out[...] = np.where(self.distrusts(dw, peak, own), direct(x, dy, out.shape), dw)
