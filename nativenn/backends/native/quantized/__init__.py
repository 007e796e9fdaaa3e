"""Weights of fewer bits, and exact integer products. The kernels take float32 alone.

Every instruction set gives the same integer sums. With VNNI or NEON's dot product, four pairs of
bytes go into an int32, which cannot saturate. ``baseline`` widens both factors to int16.

``avx2`` and ``avx512`` add two pairs of bytes into an int16, which can. So `Quantized` scales its
inputs until two neighbours sum to at most 127. `IntegerProduct` centres a file's inputs, and splits
the few large ones in two (``simd/quantized/split.h``). If many are large, a task widens them all,
which is slower.
"""

from collections.abc import Callable

import numpy as np

from nativenn import traits
from nativenn._arguments import FLOAT32, FLOAT64
from nativenn.backends.native._base import Array, Native
from nativenn.backends.native.quantized import _conversions, _products
from nativenn.traits import Window
from nativenn.traits._epilogue import Clip
from nativenn.traits.integer import Quantizer


class NativeQuantized(Native, traits.Quantized[Array], traits.IntegerProduct[Array]):
    def _quantized_linear(
        self,
        out: Array,
        x: Array,
        w: Array,
        scales: Array | None,
        bias: Array | None,
        residual: Array | None,
        format: str,
        by_row: bool,
        clip: Clip,
    ) -> None:
        if x.dtype is FLOAT32:  # One row's product is so short that a further call would show.
            _products.quantized(
                self._engine, out, x, w, scales, bias, residual, format, by_row, clip, None
            )
            return
        arguments = x, w, scales, bias, residual, format, by_row, clip, None
        self._in_float32(_products.quantized, out, x, arguments)

    def _quantized_conv2d(
        self,
        out: Array,
        x: Array,
        w: Array,
        scales: Array | None,
        bias: Array | None,
        residual: Array | None,
        format: str,
        by_row: bool,
        clip: Clip,
        window: Window,
    ) -> None:
        arguments = x, w, scales, bias, residual, format, by_row, clip, window
        self._in_float32(_products.quantized, out, x, arguments)

    def _quantized_take(
        self, out: Array, w: Array, scales: Array | None, indices: Array, format: str
    ) -> None:
        self._in_float32(_conversions.take, out, out, (w, scales, indices, format))

    def _integer_linear(
        self,
        out: Array,
        x: Array,
        quantizer: Array,
        w: Array,
        offsets: Array,
        scales: Array | None,
        bias: Array | None,
        residual: Array | None,
        signed: bool,
        clip: Clip,
        out_zero: int,
    ) -> None:
        arguments = x, quantizer, w, offsets, scales, bias, residual, signed, clip, out_zero, None
        self._in_float32(_products.integer, out, quantizer, arguments)

    def _integer_conv2d(
        self,
        out: Array,
        x: Array,
        quantizer: Array,
        w: Array,
        offsets: Array,
        scales: Array | None,
        bias: Array | None,
        residual: Array | None,
        signed: bool,
        clip: Clip,
        out_zero: int,
        window: Window,
        groups: int,
    ) -> None:
        arguments = x, quantizer, w, offsets, scales, bias, residual, signed, clip, out_zero, window
        self._in_float32(_products.integer, out, quantizer, arguments)

    def _dynamic_quantizer(self, out: Array, x: Array) -> None:
        self._in_float32(_conversions.dynamic_quantizer, out, x, (x,))

    def _requantize(
        self,
        out: Array,
        x: Array,
        other: Array | None,
        x_quantizer: Quantizer,
        other_quantizer: Quantizer,
        out_quantizer: Quantizer,
        clip: Clip,
    ) -> None:
        arguments = x, other, x_quantizer, other_quantizer, out_quantizer, clip
        like = next((t for t in (x, other) if t is not None and _is_double(t)), out)
        self._in_float32(_conversions.requantize, out, like, arguments)

    def _in_float32(
        self, kernel: Callable[..., None], out: Array, like: Array, arguments: tuple[object, ...]
    ) -> None:
        """Run a kernel, on copies in float32 if ``like`` shows that the call is in float64."""
        if like.dtype != FLOAT64:
            kernel(self._engine, out, *arguments)
            return
        with np.errstate(all="ignore"):
            narrow = [t.astype(FLOAT32) if _is_double(t) else t for t in arguments]  # type: ignore[attr-defined]
            result = np.empty(out.shape, FLOAT32) if _is_double(out) else out
            kernel(self._engine, result, *narrow)
            out[...] = result


def _is_double(t: object) -> bool:
    return isinstance(t, np.ndarray) and t.dtype == FLOAT64
