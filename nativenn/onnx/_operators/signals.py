"""Fourier transforms, and the windows and filters that go with them."""

import math
from typing import Any, Literal

import numpy as np

from nativenn import ops
from nativenn._arguments import axis_of, integer
from nativenn._lengths import larger
from nativenn._lengths.sameness import same
from nativenn.onnx._description import TYPES
from nativenn.onnx._operators.context import RUN, afford
from nativenn.onnx._operators.table import Flag, Frozen, Known, Value, along, operator
from nativenn.ops._fourier import frames

NumberType = Literal[1, 2, 3, 4, 5, 6, 7, 11, 12, 13]

_BELOW_ROUNDING = 2.0**-64  # even that of float64


def _with_length(x: Value, axis: int, length: int) -> Any:
    """Cut an axis, or pad it with zeros."""
    if same(length, x.shape[axis]):
        return x
    widths = [(0, 0)] * x.ndim
    widths[axis] = 0, larger(length - x.shape[axis], 0)
    return along(axis, ops.pad(x, widths), slice(length))


@operator()
def DFT(
    x: Value, length: Known = None, axis: Known = None, *, inverse: Flag = 0, onesided: Flag = 0
) -> Any:
    axis = axis_of("DFT", -2 if axis is None else axis.item(), x.shape)
    given = x.shape[axis]
    n = 2 * (given - 1) if inverse and onesided else given
    n = integer("DFT", "dft_length", n if length is None else length.item(), 1)
    afford(n)
    if inverse and onesided:
        return _real_signal(_with_length(x, axis, n // 2 + 1), axis, n)
    y = ops.dft(_with_length(x, axis, n), axis, inverse=bool(inverse))
    return along(axis, y, slice(n // 2 + 1)) if onesided else y


def _real_signal(spectrum: Value, axis: int, n: int) -> Any:
    """Return the inverse transform, where the missing frequencies mirror the given ones."""
    mirrored = ops.flip(along(axis, spectrum, slice(1, (n + 1) // 2)), axis)
    conjugates = mirrored * np.array([1, -1])[: spectrum.shape[-1]]
    return ops.dft(ops.concat([spectrum, conjugates], axis), axis, inverse=True)[..., :1]


@operator()
def STFT(
    x: Value, step: Known, window: Frozen = None, length: Known = None, *, onesided: Flag = 1
) -> Any:
    x = x[..., None] if x.ndim == 2 else x
    if x.ndim != 3:
        raise ValueError("its signal must have the axes batch, time and part")
    n = x.shape[1] if window is None else window.size
    n = n if length is None else length.item()
    if window is not None and window.shape != (n,):
        raise ValueError(f"its window must have the length of a frame, {n}")
    framed = frames("STFT", x, 1, n, step.item())
    y = ops.dft(framed if window is None else framed * window[:, None])
    return _above_the_real_axis(y[:, :, : n // 2 + 1] if onesided else y)


def _above_the_real_axis(spectra: Value) -> Any:
    """Make imaginary parts of zero positive, by far less than the transform's rounding.

    PyTorch exports ``atan2(y, x)`` in a form that gives -pi in place of pi for y = 0, and NaN for
    0 / 0. Voices such as Kokoro work only since ONNX Runtime's rounding leaves no exact zero.
    """
    largest = ops.stop_gradient(ops.max(abs(spectra), (2, 3), keepdims=True))
    nudge = ops.where(largest < np.inf, largest, 0) * np.array([0, _BELOW_ROUNDING])
    return spectra + nudge


def _cosine_window(size: Known, dtype: int, periodic: int, *weights: float) -> Any:
    count = integer("it", "size", size.item())
    afford(count)
    angles = ops.arange(count, dtype=np.float64) * (2 * math.pi) / (count - 1 + periodic)
    window: Any = sum(weight * ops.cos(k * angles) for k, weight in enumerate(weights))
    return window.astype(RUN.get().type_for(TYPES[dtype]))


@operator()
def BlackmanWindow(size: Known, *, output_datatype: NumberType = 1, periodic: Flag = 1) -> Any:
    return _cosine_window(size, output_datatype, periodic, 0.42, -0.5, 0.08)


@operator()
def HammingWindow(
    size: Known,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    output_datatype: NumberType = 1,
    periodic: Flag = 1,
) -> Any:
    return _cosine_window(size, output_datatype, periodic, alpha, -beta)


@operator()
def HannWindow(size: Known, *, output_datatype: NumberType = 1, periodic: Flag = 1) -> Any:
    return _cosine_window(size, output_datatype, periodic, 0.5, -0.5)


@operator()
def MelWeightMatrix(
    bands: Known,
    length: Known,
    rate: Known,
    low: Known,
    high: Known,
    *,
    output_datatype: NumberType = 1,
) -> Any:
    """Triangles whose corners are evenly spaced in mels, and rounded down to a frequency's bin."""
    count = int(integer("it", "num_mel_bins", bands.item()))
    n = int(integer("it", "dft_length", length.item()))
    afford((n // 2 + 1) * (count + 2))
    first, last = (2595 * math.log10(1 + float(hertz.item()) / 700) for hertz in (low, high))
    mels = first + np.arange(count + 2) * ((last - first) / (count + 2))
    corners = (n + 1) * (700 * (10 ** (mels / 2595) - 1)) // int(rate.item())
    left, top, right = corners[:-2], corners[1:-1], corners[2:]
    bins = np.arange(n // 2 + 1)[:, None]
    slopes = np.where(bins < top, (bins - left) / (top - left), (right - bins) / (right - top))
    weights = np.where(bins == top, 1, np.maximum(slopes, 0))
    return weights.astype(RUN.get().type_for(TYPES[output_datatype]))
