"""Fourier transforms, by NumPy. Complex numbers are a last axis of real and imaginary parts."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import axis_of, flag, integer
from nativenn._graph.node import Gradients
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import operation
from nativenn.ops._base import Operand, floats, public
from nativenn.ops._creation import arange
from nativenn.ops._indexing import take_op


@operation()
def _dft(x: Tensor, axis: int, inverse: bool) -> Spec:
    return Spec((*x.shape[:-1], 2), x.dtype)


@_dft.on_host
def _dft_in_numpy(x: NDArray[Any], axis: int, inverse: bool) -> NDArray[Any]:
    signal = x[..., 0]
    if x.shape[-1] == 2:
        signal = np.ascontiguousarray(x).view(np.result_type(x, np.complex64))[..., 0]
    spectrum = (np.fft.ifft if inverse else np.fft.fft)(signal, axis=axis)
    return np.stack([spectrum.real, spectrum.imag], -1)


@_dft.gradient
def _dft_gradients(dy: Tensor, y: Tensor, x: Tensor, axis: int, inverse: bool) -> Gradients:
    """The adjoint is the transform in the other direction, but for the factor of the inverse."""
    back = _dft(dy, axis=axis, inverse=not inverse)[..., : x.shape[-1]]
    return [back / x.shape[axis] if inverse else back * x.shape[axis]]


@public
def dft(x: Operand, axis: int = -2, *, inverse: bool = False) -> Tensor:
    """Return the discrete Fourier transform along ``axis``, as NumPy's ``fft`` or ``ifft``.

    The last axis holds real and imaginary parts. In ``x`` it may hold the real part alone.
    """
    (x,) = floats("dft", x)
    axis = axis_of("dft", axis, x.shape)
    if axis == x.ndim - 1 or x.shape[-1] not in (1, 2):
        raise ValueError(
            f"dft: the last axis of shape {x.shape} must hold 1 or 2 parts of each number, and "
            "cannot be transformed; for real numbers, write x[..., None]"
        )
    integer("dft", f"the length of axis {axis}", x.shape[axis], 1)
    return _dft(x, axis=axis, inverse=flag("dft", "inverse", inverse))


def frames(op: str, x: Tensor, axis: int, length: int, step: int) -> Tensor:
    """Replace an axis with two: the whole frames that start every ``step``, and their samples."""
    length = integer(op, "the length of a frame", length, 1, x.shape[axis])
    step = integer(op, "the step between frames", step, 1)
    starts = arange((x.shape[axis] - length) // step + 1) * step
    return take_op(x, starts[:, None] + arange(length), axis=axis)


@public
def stft(x: Operand, window: Operand, step: int) -> Tensor:
    """Return the spectra of real signals ``(..., time)`` as ``(..., frames, frequencies, 2)``.

    A frame of ``n`` samples is multiplied by ``window``, and gives ``n // 2 + 1`` frequencies. One
    starts every ``step`` samples, and the signal is not padded.
    """
    x, window = floats("stft", x, window)
    if not x.ndim or window.ndim != 1:
        raise ValueError(f"stft: shapes {x.shape} and {window.shape} are no signal and window")
    windowed = frames("stft", x, x.ndim - 1, window.size, step) * window
    return dft(windowed[..., None])[..., : window.size // 2 + 1, :]
