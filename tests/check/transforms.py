"""Convolution by Winograd's and by Fourier's transform, as a kernel author would write them."""

import itertools

import numpy as np

from nativenn import Unsupported, traits
from tests.check.winograd import Tiled


class Transformed(traits.Conv2d, traits.Bias, traits.ReLU):
    """All three passes, from one `correlate` of padded images."""

    def correlate(self, x, w):
        raise NotImplementedError

    def filters(self, w):
        return w

    def pad(self, x, pairs):
        grown = np.pad(x, [(0, 0), (0, 0), *np.maximum(pairs, 0)])
        rows, columns = (slice(max(-a, 0), min(b, 0) or None) for a, b in pairs)
        return grown[:, :, rows, columns]

    def _grouped(self, out, x, w, pairs, window, groups):
        if window.stride != (1, 1) or window.dilation != (1, 1):
            raise Unsupported("plain windows only")
        if not (out.size and x.size and w.size):
            out.fill(0)
            return
        parts = np.split(self.pad(x, pairs), groups, 1), np.split(self.filters(w), groups)
        out[...] = np.concatenate(
            list(itertools.starmap(self.correlate, zip(*parts, strict=True))), 1
        )

    def _conv2d_forward(self, out, x, w, window, groups):
        self._grouped(out, x, w, window.padding, window, groups)

    def _conv2d_backward_input(self, out, dy, w, window, groups):
        flipped = np.concatenate([part.swapaxes(0, 1) for part in np.split(w, groups)])
        pairs = np.subtract(window.kernel, 1)[:, None] - window.padding
        self._grouped(out, dy, flipped[:, :, ::-1, ::-1], pairs, window, groups)

    def _bias_add(self, dst, bias, axis):
        np.moveaxis(dst, axis, -1)[...] += bias

    def _relu(self, out, x):
        np.maximum(x, 0, out=out)


class Winograd(Transformed):
    tiles = Tiled()

    def correlate(self, x, w):
        if w.shape[2:] not in ((3, 3), (5, 5)):
            raise Unsupported("3x3 and 5x5 only")
        shape = len(x), x.shape[2] - w.shape[2] + 1, x.shape[3] - w.shape[3] + 1
        return np.moveaxis(self.tiles.correlate(np.moveaxis(x, 1, 3), w, (0, 0), shape), 3, 1)


class Fourier(Transformed):
    def spectrum(self, t, size):
        return np.fft.rfft2(t, size).astype(np.result_type(t, np.complex64))

    def correlate(self, x, w):
        size = x.shape[2:]
        a, b = (self.spectrum(t, size).transpose(2, 3, 0, 1) for t in (x, w))
        y = np.fft.irfft2(Tiled().product(a, b.conj().swapaxes(2, 3)).transpose(2, 3, 0, 1), size)
        return y[:, :, : size[0] - w.shape[2] + 1, : size[1] - w.shape[3] + 1]

    def _conv2d_backward_filter(self, out, x, dy, window, groups):
        if groups > 1:
            raise Unsupported("one group only")
        swapped = (t.swapaxes(0, 1) for t in (out, x, dy))
        self._grouped(*swapped, window.padding, window, 1)
