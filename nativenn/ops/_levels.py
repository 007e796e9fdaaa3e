"""Between floats and integer levels, under any scales and zero points, as ONNX defines that.

Bytes with one constant scale go through a kernel. All else is NumPy's work, or a pass replaces it.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import Shape
from nativenn._graph.node import CONSTANT
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import current, operation
from nativenn.ops._integer import BYTES, from_bytes, is_usable_scale, to_bytes
from nativenn.ops._table import padded
from nativenn.traits.integer import Quantizer

Array = NDArray[Any]

# A scale and a zero point broadcast to the levels. With a ``block``, each of their entries along
# ``axis`` serves so many levels.


def array_behind(t: Tensor) -> Array | None:
    """Return the values of a constant, and ``None`` for any other tensor."""
    node = current().producers[t]
    return node.options["array"] if node.op is CONSTANT else None


def reshaped(t: Tensor, shape: Shape) -> Tensor:
    """Return a tensor in another shape. A constant stays one, for the passes to see."""
    array = array_behind(t)
    if array is None or t.shape == shape:
        return t.reshape(shape)
    return current().constant(array.reshape(shape))


def constant_quantizer(scale: Tensor, zero: Tensor) -> Quantizer | None:
    """Return a scale and a zero point as numbers, if each is one constant that a kernel takes."""
    scales, zeros = array_behind(scale), array_behind(zero)
    if scales is None or zeros is None or scales.size != 1 or zeros.size != 1:
        return None
    is_usable = is_usable_scale(scales.item()) and zeros.dtype in BYTES
    return (scales.item(), zeros.item()) if is_usable else None


def _spread(entries: Array, axis: int, block: int, length: int) -> Array:
    if not block or entries.size == 1 or entries.shape[axis] == 1:
        return entries
    return entries.take(np.arange(length) // block, axis)


def quantized_array(
    x: Array, scale: Array, zero: Array, limits: tuple[int, int], axis: int = 0, block: int = 0
) -> Array:
    """Return levels within ``limits``, in the zero point's type. NaN becomes the zero point."""
    length = x.shape[axis] if block else 0
    scale, zeros = (_spread(entries, axis, block, length) for entries in (scale, zero))
    with np.errstate(all="ignore"):
        steps = np.nan_to_num(np.rint(x.astype(np.float32) / scale.astype(np.float32)))
    return np.asarray(np.clip(steps + zeros, *limits), zero.dtype)


@operation()
def quantize_op(x: Tensor, scale: Tensor, zero: Tensor, **rest: object) -> Spec:
    return Spec(x.shape, zero.dtype)


quantize_op.on_host(quantized_array)


def quantized(
    x: Tensor, scale: Tensor, zero: Tensor, limits: tuple[int, int], axis: int = 0, block: int = 0
) -> Tensor:
    """As `quantized_array`."""
    quantizer = constant_quantizer(scale, zero)
    if quantizer is not None and limits[1] - limits[0] == 255:
        return to_bytes(x, quantizer, zero.dtype)
    return quantize_op(x, scale, zero, limits=limits, axis=axis, block=block)


def unpacked(packed: Array, bits: int, length: int) -> Array:
    """Return the first ``length`` fields of each row of bytes, from the lowest bits up."""
    fields = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & np.uint8(2**bits - 1)
    return fields.reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits)[..., :length]


@operation()
def dequantize_op(
    levels: Tensor, scale: Tensor, zero: Tensor, bits: int, length: int, **rest: object
) -> Spec:
    """The scale and the zero point have as many axes as the levels.

    With ``bits``, each row of ``levels`` has ``length`` of them packed in bytes. ``coarse`` allows
    a product with the result to quantise its other factor.
    """
    return Spec((*levels.shape[:-1], length) if bits else levels.shape, scale.dtype)


@dequantize_op.on_host
def _dequantize_in_numpy(
    levels: Array,
    scale: Array,
    zero: Array,
    axis: int,
    block: int,
    bits: int,
    length: int,
    coarse: bool,
) -> Array:
    levels = unpacked(levels, bits, length) if bits else levels
    count = levels.shape[axis] if block else 0
    scale, zero = (_spread(t, axis, block, count).astype(np.float32) for t in (scale, zero))
    values: Array = (levels.astype(np.float32) - zero) * scale
    return values


def dequantized(
    levels: Tensor,
    scale: Tensor,
    zero: Tensor,
    axis: int = 0,
    block: int = 0,
    bits: int = 0,
    length: int = 0,
    coarse: bool = False,
) -> Tensor:
    """Return ``(levels - zero) * scale``. A constant stays a `dequantize_op`, for the passes."""
    quantizer = constant_quantizer(scale, zero)
    is_plain = levels.dtype == zero.dtype and not bits and array_behind(levels) is None
    if quantizer is not None and is_plain:
        return from_bytes(levels, quantizer, scale.dtype)
    scale, zero = (reshaped(t, padded(t.shape, levels.ndim)) for t in (scale, zero))
    layout = {"axis": axis, "block": block, "bits": bits, "length": length}
    return dequantize_op(levels, scale, zero, coarse=coarse, **layout)
