"""Interpolation as separable passes over tables of taps, in float64; padding and cropping."""

import numpy as np

from nativenn.backends.numpy._arrays import Array, along, at, quiet
from nativenn.traits import Interpolate, PaddingCopy2d

__all__: list[str] = []

Shape = tuple[int, ...]

_KEYS_A = -0.75


class Resample(Interpolate[Array], PaddingCopy2d[Array]):
    @quiet
    def _interpolate(self, out: Array, x: Array, mode: str, align_corners: bool) -> None:
        if not out.size:
            return
        for axis in _shrinking_first(x.shape, out.shape):
            indices, weights = _table(x.shape[axis], out.shape[axis], mode, align_corners)
            result = x.take(indices[0], axis) * along(weights[0], axis, x.ndim)
            for index, weight in zip(indices[1:], weights[1:], strict=True):
                result += x.take(index, axis) * along(weight, axis, x.ndim)
            x = result
        out[...] = x

    @quiet
    def _interpolate_backward(self, out: Array, dy: Array, mode: str, align_corners: bool) -> None:
        if not out.size:
            return
        for axis in _shrinking_first(dy.shape, out.shape):
            indices, weights = _table(out.shape[axis], dy.shape[axis], mode, align_corners)
            result = np.zeros((*dy.shape[:axis], out.shape[axis], *dy.shape[axis + 1 :]))
            for index, weight in zip(indices, weights, strict=True):
                # A tap's indices never fall, so the outputs that share an input form one run.
                inputs, starts = np.unique(index, return_index=True)
                terms = dy * along(weight, axis, dy.ndim)
                result[at(axis, inputs)] += np.add.reduceat(terms, starts, axis)
            dy = result
        out[...] = dy

    def _copy_with_padding2d(
        self, dst: Array, src: Array, dst_offset: Shape, src_offset: Shape, size: Shape
    ) -> None:
        _block(dst, dst_offset, size)[...] = _block(src, src_offset, size)


def _block(images: Array, corner: Shape, size: Shape) -> Array:
    return images[..., corner[0] : corner[0] + size[0], corner[1] : corner[1] + size[1]]


def _shrinking_first(source: Shape, target: Shape) -> list[int]:
    """Order the spatial axes so that no pass makes a tensor larger than both of the two ends."""
    return sorted(range(2, len(source)), key=lambda axis: target[axis] / source[axis])


def _table(n: int, m: int, mode: str, align_corners: bool) -> tuple[Array, Array]:
    """Return the indices and the weights, each ``(taps, m)``, that take length ``n`` to ``m``."""
    o = np.arange(m, dtype=np.int64)
    if mode == "nearest":
        return (o * n // m)[None], np.ones((1, m))
    # Integer division splits each coordinate exactly, however long the axis.
    scaled, unit = (o * (n - 1), max(m - 1, 1)) if align_corners else ((2 * o + 1) * n - m, 2 * m)
    if mode == "linear":
        scaled = scaled.clip(0, (n - 1) * unit)
    floor, rest = np.divmod(scaled, unit)
    reach = {"linear": 1, "cubic": 2, "lanczos3": 3}[mode]
    steps = np.arange(1 - reach, 1 + reach)[:, None]
    indices, t = floor + steps, np.abs(steps * unit - rest) / unit
    if mode == "linear":
        weights = 1 - t
    elif mode == "cubic":
        near = (t - 1) * (((_KEYS_A + 2) * t - 1) * t - 1)
        weights = np.where(t <= 1, near, _KEYS_A * (t - 1) * (t - 2) ** 2)
    else:
        # The zeros of sinc are exact, so that an output on top of an input is that input.
        weights = np.where(rest == 0, steps == 0, np.sinc(t) * np.sinc(t / 3))
        weights *= (indices >= 0) & (indices < n)
        weights /= weights.sum(0)
    return indices.clip(0, n - 1), weights
