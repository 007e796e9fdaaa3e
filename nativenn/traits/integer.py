"""Exact integer products under given scales and zero points, as quantised ONNX files have them."""

import math
from abc import abstractmethod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nativenn._arguments import (
    Shape,
    flag,
    integer,
    numpy_type,
    per_axis,
    real,
    sequence,
    storage_type,
)
from nativenn.traits._call import CheckedCall, Tensor, require_shape
from nativenn.traits._convolution import convolution_geometry
from nativenn.traits._epilogue import Clip, check_clip, check_epilogue, check_residual, given_clip
from nativenn.traits._kernel import Arguments, kernel
from nativenn.traits.backend import Backend, T
from nativenn.traits.channels_last import LANES
from nativenn.traits.quantized import require_type
from nativenn.traits.window import Padding, PerAxis, Window

Quantizer = tuple[float, int]
"""A scale and a zero point."""

_BYTES = (np.dtype(np.uint8), np.dtype(np.int8))
_INT32 = np.dtype(np.int32)


def _count(x: Tensor, out: Tensor, kernel_size: PerAxis = 1, groups: int = 1, **_: object) -> int:
    taps = math.prod(per_axis("count", "kernel_size", kernel_size, 2, 1))
    return math.prod(out.shape) * taps * (x.shape[-1] // groups)


def _type_and_clip(out: Tensor, clip: Clip, **_: object) -> Arguments:
    dtype = numpy_type(out.dtype)
    return {"dtype": None if dtype.kind == "f" else dtype.name, "clip": given_clip(clip)}


class IntegerProduct(Backend[T]):
    """Products of bytes, and the steps between bytes and floats. All backends agree to the bit.

    Floats are rounded to float32 when they are read, and after each step. A float becomes a byte
    as ``rint(x / scale) + zero``, with ties to even, clipped to the byte's range. NaN becomes the
    zero point. A ``dtype`` of ``None`` is the call's float type.
    """

    @kernel(multiply_adds=_count, from_hook=_type_and_clip)
    def integer_linear(
        self,
        x: T,
        quantizer: T,
        w: T,
        offsets: T,
        scales: T | None,
        *,
        signed: bool = False,
        bias: T | None = None,
        residual: T | None = None,
        clip: Clip | None = None,
        out_zero: int = 0,
        dtype: DTypeLike | None = None,
        out: T | None = None,
    ) -> T:
        """Multiply the rows of ``x`` by the filters that `pack_integers` put in ``w, offsets``.

        ``quantizer`` holds the scale and the zero point of ``x``, which has bytes, or floats that
        become int8 if ``signed`` and else uint8. The sums of ``(x - zero) * (w - its zero)`` and
        the packed bias wrap at 32 bits. They are the result in int32, which takes no ``scales``.

        A float result is ``sums * (scale * scales) + bias + residual`` within ``clip``, and NaN
        where ``x`` has one. A result in bytes is that, quantised with 1 and ``out_zero``.
        """
        call = _checked_call(self, "integer_linear", x, quantizer, w, offsets)
        shape = integer_linear_shape(call.op, x.shape, w.shape, offsets.shape)
        out, clip, out_zero = _result(
            call, out, shape, scales, bias, residual, clip, out_zero, dtype
        )
        self._integer_linear(
            out,
            *_inputs(call, x, quantizer, w, offsets, scales, bias, residual),
            flag(call.op, "signed", signed),
            clip,
            out_zero,
        )
        return out

    @kernel(multiply_adds=_count, from_hook=_type_and_clip)
    def integer_conv2d(
        self,
        x: T,
        quantizer: T,
        w: T,
        offsets: T,
        scales: T | None,
        *,
        kernel_size: PerAxis,
        signed: bool = False,
        bias: T | None = None,
        residual: T | None = None,
        clip: Clip | None = None,
        out_zero: int = 0,
        dtype: DTypeLike | None = None,
        groups: int = 1,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        out: T | None = None,
    ) -> T:
        """As `integer_linear`, for each window of images ``(N, H, W, C)``.

        The filters were ``(filters, kh, kw, C / groups)``. The padding holds the zero point. A NaN
        spoils the float results of each window that holds its pixel.
        """
        call = _checked_call(self, "integer_conv2d", x, quantizer, w, offsets)
        window, shape = integer_conv_geometry(
            call.op, x.shape, w.shape, offsets.shape, kernel_size, groups, stride, padding, dilation
        )
        out, clip, out_zero = _result(
            call, out, shape, scales, bias, residual, clip, out_zero, dtype
        )
        self._integer_conv2d(
            out,
            *_inputs(call, x, quantizer, w, offsets, scales, bias, residual),
            flag(call.op, "signed", signed),
            clip,
            out_zero,
            window,
            w.shape[0],
        )
        return out

    @kernel()
    def dynamic_quantizer(self, x: T, *, out: T | None = None) -> T:
        """Return the scale and the zero point with which uint8 spans 0 and the numbers in ``x``.

        The scale is ``(high - low) / 255``, or 1 if that is 0. The zero point is ``-low``,
        quantised with that scale. NaN is passed over.
        """
        call = CheckedCall(self, "dynamic_quantizer", x=x)
        out = call.output(out, (2,))
        self._dynamic_quantizer(out, call.input(x))
        return out

    @kernel(from_hook=_type_and_clip)
    def requantize(
        self,
        x: T,
        other: T | None = None,
        *,
        x_quantizer: Quantizer = (1.0, 0),
        other_quantizer: Quantizer = (1.0, 0),
        out_quantizer: Quantizer = (1.0, 0),
        clip: Clip | None = None,
        dtype: DTypeLike | None = None,
        out: T | None = None,
    ) -> T:
        """Return ``x + other`` within ``clip``. Each of the three has floats, or else bytes.

        Bytes stand for ``(byte - zero) * scale`` of their quantizer, and floats for themselves.
        """
        call = CheckedCall(self, "requantize")
        x_quantizer = _quantizer(call, "x_quantizer", x_quantizer, _bytes_or_floats(call, "x", x))
        other_type = call.dtype if other is None else _bytes_or_floats(call, "other", other)
        other_quantizer = _quantizer(call, "other_quantizer", other_quantizer, other_type)
        if other is not None:
            call.alike(x=x, other=other)
        wanted = _result_type(call, dtype, _BYTES)
        out_type = call.dtype if wanted is None else wanted
        out_quantizer = _quantizer(call, "out_quantizer", out_quantizer, out_type)
        clip = check_clip(call, clip)
        out = call.output(out, x.shape, dtype=wanted)
        x, other = call.input(x, in_place=True), call.optional_input(other, in_place=True)
        self._requantize(out, x, other, x_quantizer, other_quantizer, out_quantizer, clip)
        return out

    @abstractmethod
    def _integer_linear(
        self,
        out: T,
        x: T,
        quantizer: T,
        w: T,
        offsets: T,
        scales: T | None,
        bias: T | None,
        residual: T | None,
        signed: bool,
        clip: Clip,
        out_zero: int,
    ) -> None:
        """``out`` may be ``residual``. No clip comes as ``(-inf, inf)``.

        The zero point in ``quantizer`` is unchecked: quantise it with the scale 1.
        """

    @abstractmethod
    def _integer_conv2d(
        self,
        out: T,
        x: T,
        quantizer: T,
        w: T,
        offsets: T,
        scales: T | None,
        bias: T | None,
        residual: T | None,
        signed: bool,
        clip: Clip,
        out_zero: int,
        window: Window,
        groups: int,
    ) -> None:
        """The arguments come as they do to `_integer_linear`."""

    @abstractmethod
    def _dynamic_quantizer(self, out: T, x: T) -> None: ...

    @abstractmethod
    def _requantize(
        self,
        out: T,
        x: T,
        other: T | None,
        x_quantizer: Quantizer,
        other_quantizer: Quantizer,
        out_quantizer: Quantizer,
        clip: Clip,
    ) -> None:
        """``out`` may be ``x`` or ``other``."""


def integer_linear_shape(op: str, x: Shape, w: Shape, offsets: Shape) -> Shape:
    """Return the shape of `IntegerProduct.integer_linear`'s result."""
    if not x:
        raise ValueError(f"{op}: x has shape (), but must be (..., terms)")
    filters = _filters(op, offsets)
    _check_packed(op, w, 1, filters, x[-1])
    return *x[:-1], filters


def integer_conv_geometry(
    op: str,
    x: Shape,
    w: Shape,
    offsets: Shape,
    kernel_size: PerAxis,
    groups: int,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
) -> tuple[Window, Shape]:
    """Return the window of `IntegerProduct.integer_conv2d`, and the shape of its result."""
    if len(x) != 4:
        raise ValueError(f"{op}: x has shape {x}, but must be (N, H, W, C)")
    filters, groups = _filters(op, offsets), integer(op, "groups", groups, 1)
    plain = (filters, x[3] // groups, *per_axis(op, "kernel_size", kernel_size, 2, 1))
    window, _, (n, _, *size) = convolution_geometry(
        op, (x[0], x[3], *x[1:3]), plain, groups, stride, padding, dilation
    )
    _check_packed(op, w, groups, filters, math.prod(plain[1:]))
    return window, (n, *size, filters)


def _filters(op: str, offsets: Shape) -> int:
    if len(offsets) != 2 or offsets[0] != 3:
        raise ValueError(f"{op}: offsets has shape {offsets}, but must be (3, filters)")
    return offsets[1]


def _check_packed(op: str, w: Shape, groups: int, filters: int, terms: int) -> None:
    wanted = (groups, -(-filters // groups // LANES), -(-terms // 4), LANES, 4)
    if w != wanted:
        require_shape(op, "w", w, wanted, f"to hold {filters} filters of {terms} terms")


def _bytes_or_floats(call: CheckedCall, name: str, t: Any) -> np.dtype[Any]:
    call.tensor(name, t)
    dtype = numpy_type(t.dtype)
    if dtype.kind == "f":
        call.floating(name, t)
    elif dtype not in _BYTES:
        raise TypeError(f"{call.op}: {name} is {dtype}, but must be uint8, int8 or a float type")
    return dtype


def _checked_call(backend: Any, op: str, x: T, quantizer: T, w: T, offsets: T) -> CheckedCall:
    call = CheckedCall(backend, op)
    _bytes_or_floats(call, "x", x)
    call.floating("quantizer", quantizer)
    call.shaped("quantizer", quantizer, (2,), "for a scale and a zero point")
    require_type(call, "w", w, "uint8")
    require_type(call, "offsets", offsets, "int32")
    return call


def _result_type(
    call: CheckedCall, dtype: DTypeLike | None, integers: tuple[np.dtype[Any], ...]
) -> np.dtype[Any] | None:
    """Return one of ``integers``, or ``None`` for the call's float type."""
    wanted = call.dtype if dtype is None else storage_type(call.op, dtype)
    if wanted != call.dtype and wanted not in integers:
        options = ", ".join(map(str, (call.dtype, *integers)))
        raise TypeError(f"{call.op}: dtype is {wanted}, but must be one of {options}")
    return None if wanted.kind == "f" else wanted


def _zero_point(call: CheckedCall, name: str, zero: int, dtype: np.dtype[Any]) -> int:
    """Only bytes have one besides 0."""
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype in _BYTES else (0, 0)
    return integer(call.op, f"{name}, for {dtype},", zero, low, high)


def _quantizer(call: CheckedCall, name: str, given: Quantizer, dtype: np.dtype[Any]) -> Quantizer:
    scale, zero = sequence(call.op, name, given, 2)
    scale = real(call.op, f"the scale in {name}", scale)
    return scale, _zero_point(call, f"the zero point in {name}", zero, dtype)


def _result(
    call: CheckedCall,
    out: T | None,
    shape: Shape,
    scales: T | None,
    bias: T | None,
    residual: T | None,
    clip: Clip | None,
    out_zero: int,
    dtype: DTypeLike | None,
) -> tuple[T, Clip, int]:
    """Check all that follows the integer sums, and declare the output."""
    wanted = _result_type(call, dtype, (_INT32, *_BYTES))
    if wanted is not None and wanted == _INT32:
        if not (scales is None and bias is None and residual is None and clip is None):
            raise call.error("an int32 result takes no scales, bias, residual or clip")
    else:
        call.floating("scales", scales)
        assert scales is not None
        call.shaped("scales", scales, shape[-1:], "for the filters")
    check_epilogue(call, bias, None, shape[-1])
    check_residual(call, residual, shape)
    out_zero = _zero_point(call, "out_zero", out_zero, call.dtype if wanted is None else wanted)
    return call.output(out, shape, dtype=wanted), check_clip(call, clip), out_zero


def _inputs(
    call: CheckedCall,
    x: T,
    quantizer: T,
    w: T,
    offsets: T,
    scales: T | None,
    bias: T | None,
    residual: T | None,
) -> tuple[T, T, T, T, T | None, T | None, T | None]:
    return (
        call.input(x),
        call.input(quantizer),
        call.input(w),
        call.input(offsets),
        call.optional_input(scales),
        call.optional_input(bias),
        call.optional_input(residual, in_place=True),
    )
