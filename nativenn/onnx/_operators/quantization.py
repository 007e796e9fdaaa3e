"""Between floats and integer levels. Gradients pass straight through a round trip."""

from typing import Any, Literal, NamedTuple

import numpy as np

from nativenn import ops
from nativenn._arguments import axis_of, integer
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import current
from nativenn.onnx._description import NARROW_INTEGERS, TYPES, widened
from nativenn.onnx._operators.context import RUN, literal
from nativenn.onnx._operators.table import Frozen, Value, on_host, operator
from nativenn.ops._base import passing
from nativenn.ops._integer import converted_from, dynamic_quantizer
from nativenn.ops._integer_products import kept
from nativenn.ops._levels import (
    Array,
    dequantized,
    quantize_op,
    quantized,
    quantized_array,
    reshaped,
)

_UINT8 = np.dtype(np.uint8)


def with_gradient_of(y: Tensor, smooth: Tensor) -> Tensor:
    """Return ``y``, whose gradient goes to ``smooth``. The values of that are never computed."""
    return passing(y, smooth, backward=_to_second)


def _to_second(dy: Tensor, smooth: Tensor) -> list[Tensor | None]:
    return [None, dy]


def _laid_out(
    x: Tensor, scale: Tensor, zero: Tensor, axis: int, block: int
) -> tuple[Tensor, Tensor, int, int]:
    """Return the scale, the zero point, the axis and the block as `ops._levels` takes them."""
    block = integer("it", "block_size", block)
    if scale.size == zero.size == 1:
        return reshaped(scale, ()), reshaped(zero, ()), 0, 0
    axis = axis_of("it", axis, x.shape)
    if block:
        wanted = shape = (*x.shape[:axis], -(-x.shape[axis] // block), *x.shape[axis + 1 :])
    else:
        wanted = (x.shape[axis],)
        shape = tuple(n if i == axis else 1 for i, n in enumerate(x.shape))
    if any(t.size != 1 and t.shape != wanted for t in (scale, zero)):
        raise ValueError(f"its scale and its zero point must have shape {wanted}, or one element")
    scale, zero = (reshaped(t, () if t.size == 1 else shape) for t in (scale, zero))
    return scale, zero, axis, block


def zero_or_default(zero: Tensor | None, dtype: np.dtype[Any]) -> Tensor:
    """Return a zero point, which must have the type of its levels and is 0 if it is absent."""
    if dtype.kind not in "iu":
        raise TypeError(f"its quantised values are {dtype}, but must be integers")
    if zero is not None and zero.dtype != dtype:
        raise TypeError(f"a zero point is {zero.dtype}, but its values are {dtype}")
    return current().constant(np.zeros((), dtype)) if zero is None else zero


def _limits(kind: str) -> tuple[int, int]:
    bits = NARROW_INTEGERS.get(kind) or 8 * np.dtype(kind).itemsize
    low = 0 if kind.startswith("u") else -(2 ** (bits - 1))
    return low, low + 2**bits - 1


@operator(limit="Integer types only")
def QuantizeLinear(
    x: Frozen,
    scale: Frozen,
    zero: Frozen = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Literal[0, 2, 3, 4, 5, 21, 22, 25, 26] = 0,
    precision: Literal[0, 1] = 0,
    saturate: int = 1,
) -> Any:
    """`with_explicit_levels` has named the type wherever the zero point has under 8 bits."""
    kind = TYPES.get(output_dtype) or (_UINT8 if zero is None else zero.dtype).name
    zero = zero_or_default(zero, widened(kind))
    if zero.dtype.itemsize > 2:
        raise TypeError(f"its zero point is {zero.dtype}, but may have at most 16 bits")
    scale, zero, axis, block = _laid_out(x, scale, zero, axis, block_size)
    arrays, settings = [literal(t) for t in (x, scale, zero)], (_limits(kind), axis, block)
    if all(array is not None for array in arrays):
        return kept(quantized_array, *arrays, *settings)
    if x.dtype.kind != "f":
        x = x.astype(RUN.get().type_for("float32"))
    return quantized(x, scale, zero, *settings)


@operator(limit="Integer types only")
def DequantizeLinear(
    x: Value,
    scale: Frozen,
    zero: Frozen = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Literal[0, 1, 10, 16] = 0,
) -> Any:
    if scale.dtype.kind != "f":
        raise TypeError(f"its scale is {scale.dtype}, but must be a float")
    layout = _laid_out(x, scale, zero_or_default(zero, x.dtype), axis, block_size)
    y, smooth = dequantized(x, *layout), _before_rounding(x)
    return y if smooth is None else with_gradient_of(y, smooth.astype(y.dtype))


def _before_rounding(levels: Tensor) -> Tensor | None:
    """Return the floats that have just been quantised, clipped where a constant range is known."""
    found, node = converted_from(levels), current().producers[levels]
    if found is None:
        return node.inputs[0] if node.op is quantize_op else None
    x, (scale, zero) = found
    low, high = _limits(levels.dtype.name)
    clipped: Tensor = ops.clip(x, (low - zero) * scale, (high - zero) * scale)
    return clipped


class Dynamic(NamedTuple):
    """The results of `DynamicQuantizeLinear`, and the last two as kernels take them."""

    levels: Tensor
    scale: Tensor
    zero: Tensor
    quantizer: Tensor


def dynamic(x: Tensor) -> Dynamic:
    """Quantise floats by their own range."""
    quantizer = dynamic_quantizer(x)
    scale, zero = quantizer[0], on_host(_zero_point, quantizer, spec=Spec((), _UINT8))
    return Dynamic(quantized(x, scale, zero, (0, 255)), scale, zero, quantizer)


def _zero_point(quantizer: Array) -> Array:
    return np.asarray(np.nan_to_num(quantizer[1]))


@operator(results=3)
def DynamicQuantizeLinear(x: Value) -> Any:
    if x.dtype.kind != "f":
        raise TypeError(f"its input is {x.dtype}, but must be a float")
    return RUN.get().once(dynamic, x)[:3]
