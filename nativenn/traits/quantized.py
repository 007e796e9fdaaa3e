"""Products, convolution and lookup with weights of fewer bits, packed by `pack_weight`."""

import math
from abc import abstractmethod
from typing import Any

from nativenn._arguments import Shape, flag, integer, numpy_type, shape_of
from nativenn.traits._call import CheckedCall, Tensor, require_shape
from nativenn.traits._convolution import convolution_geometry
from nativenn.traits._epilogue import Clip, check_clip, check_epilogue, check_residual, given_clip
from nativenn.traits._formats import format_named, packed_shapes
from nativenn.traits._kernel import Arguments, kernel
from nativenn.traits.backend import Backend, T
from nativenn.traits.window import Padding, PerAxis, Window

PEAK_LEVEL = 126
"""The level of the inputs' peak. Two levels then sum to at most 127, so that their products with
any two bytes sum within int16, as AVX2's product of bytes needs. Constants stay exact."""
SMALLEST_PEAK = 2.0**-100
"""Inputs are quantised as if their peak were at least this."""
LONGEST_ROW = 2**17
"""The most terms that can share one scale, with no overflow of their sum in 32 bits."""


def _count(x: Tensor, w: Tensor, filters: int, out: Tensor, **_: object) -> int:
    return math.prod((*out.shape[:-1], filters, *w.shape[1:-3], x.shape[-1]))


def _filters_and_clip(out: Tensor, clip: Clip, **_: object) -> Arguments:
    return {"filters": out.shape[-1], "clip": given_clip(clip)}


def _table_shape(out: Tensor, w: Tensor, **_: object) -> Arguments:
    return {"shape": (w.shape[0] * w.shape[-2], out.shape[-1])}


class Quantized(Backend[T]):
    """Products with weights of 16, 8 or 4 bits. These come as packed bytes ``w`` and ``scales``.

    The arithmetic is float32's in either float type. A 16-bit weight is widened. For int8 and int4,
    each 32 terms of a row of ``x`` are quantised, or with ``by_row`` all of them. Their ``peak`` is
    the largest magnitude of a term, or of the sum of terms ``2 i`` and ``2 i + 1``. A term becomes
    ``rint(x * (126 / peak))``, under the scale ``peak / 126``. The integer sums are exact. A peak
    that is NaN or infinite makes the scale NaN.
    """

    @kernel(multiply_adds=_count, from_hook=_filters_and_clip)
    def quantized_linear(
        self,
        x: T,
        w: T,
        scales: T | None,
        *,
        format: str,
        filters: int,
        by_row: bool = False,
        bias: T | None = None,
        residual: T | None = None,
        clip: Clip | None = None,
        out: T | None = None,
    ) -> T:
        """Return ``x @ w.T + bias + residual`` within ``clip``, for ``w`` of ``filters`` rows.

        ``by_row`` needs int8 weights that have one scale for each filter.
        """
        call = _checked_call(self, "quantized_linear", w, scales, x=x)
        shape = quantized_linear_shape(call.op, x.shape, w.shape, _shape(scales), format, filters)
        arguments = _hook_arguments(
            call, out, shape, x, w, scales, bias, residual, format, by_row, clip
        )
        self._quantized_linear(*arguments)
        result: T = arguments[0]
        return result

    @kernel(multiply_adds=_count, from_hook=_filters_and_clip)
    def quantized_conv2d(
        self,
        x: T,
        w: T,
        scales: T | None,
        *,
        format: str,
        filters: int,
        by_row: bool = False,
        bias: T | None = None,
        residual: T | None = None,
        clip: Clip | None = None,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        out: T | None = None,
    ) -> T:
        """As `conv2d_nhwc`, for ``w`` of ``(filters, kh, kw, C)``. Each pixel is one row of ``x``.

        The padding is pixels of zeros.
        """
        call = _checked_call(self, "quantized_conv2d", w, scales, x=x)
        window, shape = quantized_conv_geometry(
            call.op, x.shape, w.shape, _shape(scales), format, filters, stride, padding, dilation
        )
        arguments = _hook_arguments(
            call, out, shape, x, w, scales, bias, residual, format, by_row, clip
        )
        self._quantized_conv2d(*arguments, window)
        result: T = arguments[0]
        return result

    @kernel(from_hook=_table_shape)
    def quantized_take(
        self, w: T, scales: T | None, indices: T, *, format: str, shape: Shape, out: T | None = None
    ) -> T:
        """Return the rows at ``indices`` of a weight of ``shape``, widened."""
        call = _checked_call(self, "quantized_take", w, scales)
        shape = shape_of(call.op, "shape", shape)
        if len(shape) != 2:
            raise call.error(f"shape is {shape}, but must be (rows, terms)")
        check_packed(call.op, w.shape, _shape(scales), format, shape)
        call.tensor("indices", indices)
        out = call.output(out, shape_of(call.op, "the result", (*indices.shape, shape[1])))
        indices = call.positions("indices", indices, indices.shape, shape[0], "the rows")
        self._quantized_take(out, call.input(w), call.optional_input(scales), indices, format)
        return out

    @abstractmethod
    def _quantized_linear(
        self,
        out: T,
        x: T,
        w: T,
        scales: T | None,
        bias: T | None,
        residual: T | None,
        format: str,
        by_row: bool,
        clip: Clip,
    ) -> None:
        """``out`` may be ``residual``. No clip comes as ``(-inf, inf)``."""

    @abstractmethod
    def _quantized_conv2d(
        self,
        out: T,
        x: T,
        w: T,
        scales: T | None,
        bias: T | None,
        residual: T | None,
        format: str,
        by_row: bool,
        clip: Clip,
        window: Window,
    ) -> None:
        """The arguments come as they do to `_quantized_linear`."""

    @abstractmethod
    def _quantized_take(self, out: T, w: T, scales: T | None, indices: T, format: str) -> None:
        """The indices are int64, and in range."""


def check_packed(op: str, w: Shape, scales: Shape | None, format: str, shape: Shape) -> None:
    """Require the shapes that a weight of ``shape`` has once it is packed."""
    format_named(op, format)
    by_filter = format == "int8" and scales is not None and scales[1:2] == (1,)
    wanted, wanted_scales = packed_shapes(format, shape, by_filter)
    if w != wanted:
        require_shape(op, "w", w, wanted, f"to hold a weight of shape {shape} in {format}")
    if scales is None or wanted_scales is None:
        if scales != wanted_scales:
            raise ValueError(f"{op}: {format} {'needs' if scales is None else 'has no'} scales")
    elif scales != wanted_scales:
        require_shape(op, "scales", scales, wanted_scales, f"for a weight of shape {shape}")


def quantized_linear_shape(
    op: str, x: Shape, w: Shape, scales: Shape | None, format: str, filters: int
) -> Shape:
    """Return the shape of `Quantized.quantized_linear`'s result."""
    filters = integer(op, "filters", filters)
    if not x:
        raise ValueError(f"{op}: x has shape (), but must be (..., terms)")
    check_packed(op, w, scales, format, (filters, x[-1]))
    return *x[:-1], filters


def quantized_conv_geometry(
    op: str,
    x: Shape,
    w: Shape,
    scales: Shape | None,
    format: str,
    filters: int,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
) -> tuple[Window, Shape]:
    """Return the window of `Quantized.quantized_conv2d`, and the shape of its result."""
    filters = integer(op, "filters", filters)
    if len(x) != 4:
        raise ValueError(f"{op}: x has shape {x}, but must be (N, H, W, C)")
    if len(w) != 6:
        raise ValueError(f"{op}: w has shape {w}, but must be (panels, kh, kw, steps, 16, bytes)")
    check_packed(op, w, scales, format, (filters, *w[1:3], x[3]))
    window, _, (n, _, *size) = convolution_geometry(
        op, (x[0], x[3], *x[1:3]), (filters, x[3], *w[1:3]), 1, stride, padding, dilation
    )
    return window, (n, *size, filters)


def require_type(call: CheckedCall, name: str, t: Any, dtype: str) -> None:
    """Require a tensor of one integer type."""
    call.tensor(name, t)
    if numpy_type(t.dtype) != dtype:
        raise TypeError(f"{call.op}: {name} is {numpy_type(t.dtype)}, but must be {dtype}")


def _shape(t: Tensor | None) -> Shape | None:
    return None if t is None else t.shape


def _checked_call(backend: Any, op: str, w: T, scales: T | None, **floats: T) -> CheckedCall:
    call = CheckedCall(backend, op, **floats)
    require_type(call, "w", w, "uint8")
    if scales is not None:
        call.floating("scales", scales)
    return call


def _hook_arguments(
    call: CheckedCall,
    out: T | None,
    shape: Shape,
    x: T,
    w: T,
    scales: T | None,
    bias: T | None,
    residual: T | None,
    format: str,
    by_row: bool,
    clip: Clip | None,
) -> tuple[T, T, T, T | None, T | None, T | None, str, bool, Clip]:
    by_row = flag(call.op, "by_row", by_row)
    if by_row and not (format == "int8" and scales is not None and scales.shape[1] == 1):
        raise call.error("by_row needs int8 weights that have one scale for each filter")
    if by_row and x.shape[-1] > LONGEST_ROW:
        raise call.error(f"x has {x.shape[-1]} terms in a row, but by_row allows {LONGEST_ROW}")
    check_epilogue(call, bias, None, shape[-1])
    check_residual(call, residual, shape)
    clip = check_clip(call, clip)
    out = call.output(out, shape)
    scales, bias = call.optional_input(scales), call.optional_input(bias)
    residual = call.optional_input(residual, in_place=True)
    return out, call.input(x), call.input(w), scales, bias, residual, format, by_row, clip
