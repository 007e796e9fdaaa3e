"""Products and convolutions of bytes. Their sums are exact, and wrap at 32 bits.

A constant weight goes to an integer kernel. Any other is multiplied in floats that hold the sums.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nativenn import ops
from nativenn._arguments import FLOAT32, FLOAT64, INT64
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import current
from nativenn.onnx._description import CODES, OnnxNode
from nativenn.onnx._matching import Patterns
from nativenn.onnx._operators.arithmetic import Round
from nativenn.onnx._operators.context import RUN, literal
from nativenn.onnx._operators.quantization import (
    QuantizeLinear,
    dynamic,
    with_gradient_of,
    zero_or_default,
)
from nativenn.onnx._operators.table import Frozen, Ints, Value, operator
from nativenn.onnx._operators.windows import AutoPad, Conv
from nativenn.ops._integer import BYTES
from nativenn.ops._integer_products import (
    ByteWeight,
    byte_convolution,
    byte_product,
    suits_byte_convolution,
)
from nativenn.ops._levels import Array, dequantized, quantize_op, reshaped

_INT32 = np.dtype(np.int32)
# Float32 holds all whole numbers up to twice this: half for the products, and half for a bias.
_HALF_OF_EXACT = 2**23
_TERMS_IN_FLOAT32 = _HALF_OF_EXACT // 255**2


def _checked_zero(levels: Tensor, zero: Tensor | None) -> Tensor:
    if levels.dtype not in BYTES:
        raise TypeError(f"a factor is {levels.dtype}, but must be uint8 or int8")
    return zero_or_default(zero, levels.dtype)


def _for_each_filter(t: Tensor | None, filters: int) -> Array | None:
    """Return a constant that has one entry, or one for each filter, as a vector."""
    array = None if t is None else literal(t)
    fits = array is not None and (array.size == 1 or array.shape == (filters,))
    return array.ravel() if array is not None and fits else None


def _byte_weight(
    w: Tensor,
    zero: Tensor,
    bias: Tensor | None,
    is_matrix: bool = False,
    filters_last: bool = False,
) -> ByteWeight | None:
    """Return a weight for the integer kernels, if it is a constant that they take."""
    levels = literal(w)
    if levels is None or not levels.size or (levels.ndim != 2 if is_matrix else levels.ndim < 3):
        return None
    filters = levels.shape[1 if filters_last else 0]
    zeros, shifts = _for_each_filter(zero, filters), _for_each_filter(bias, filters)
    if zeros is None or (shifts is None and bias is not None):
        return None
    weight = ByteWeight(levels, zeros, filters_last)
    return weight if shifts is None else weight._replace(bias=shifts)


def _quantizer(zero: Tensor) -> Tensor:
    """Return the scale 1 and a zero point, as kernels take them."""
    dtype, known = RUN.get().type_for("float32"), literal(zero)
    if known is not None:
        return current().constant(np.array([1, known.item()], dtype))
    pair: Tensor = ops.stack([1.0, zero.reshape(()).astype(dtype)])
    return pair


def _centred(levels: Tensor, zero: Tensor, dtype: np.dtype[Any]) -> Tensor:
    """In float64, the conversion also keeps the passes from a kernel that would round the sums."""
    return dequantized(levels, current().constant(np.ones((), FLOAT32)), zero).astype(dtype)


def _scaled(sums: Tensor, bias: Tensor | None, scales: Tensor | None) -> Tensor:
    """Finish whole numbers that are held in floats, as the integer kernels do."""
    shifts = np.zeros(()) if bias is None else literal(bias)
    is_small = shifts is not None and np.all(abs(shifts.astype(INT64)) <= _HALF_OF_EXACT)
    if scales is not None and sums.dtype == FLOAT32 and is_small:
        if bias is not None:
            sums = sums + current().constant(shifts.astype(FLOAT32))
        # This changes no sum, but keeps the passes from moving the scales into the filters.
        sums = ops.clip(sums, -2 * _HALF_OF_EXACT, 2 * _HALF_OF_EXACT)
        return sums.astype(scales.dtype) * scales
    sums = sums.astype(INT64).astype(_INT32)
    if bias is not None:
        sums = sums + bias
    return sums if scales is None else sums.astype(scales.dtype) * scales


def _by_row(t: Tensor) -> Tensor:
    """A vector with an entry for each row of a matrix broadcasts as a column."""
    if t.size == 1:
        return reshaped(t, ())
    return reshaped(t, (t.size, 1)) if t.ndim == 1 else t


def _by_filter(t: Tensor, like: Tensor, ndim: int) -> Tensor:
    """Return one entry, or one for each filter of ``like``, with so many axes."""
    if t.size != 1 and t.shape != like.shape[:1]:
        raise ValueError(f"it has {like.shape[0]} filters, but {t.shape} entries for them")
    return reshaped(t, () if t.size == 1 else (t.size, *[1] * (ndim - 1)))


def matrix_product(
    a: Tensor,
    b: Tensor,
    a_zero: Tensor | None,
    b_zero: Tensor | None,
    bias: Tensor | None = None,
    scales: Tensor | None = None,
    transposed: bool = False,
) -> Tensor:
    """Return the int32 sums plus the bias, or with ``scales`` those as floats times the scales."""
    a_zero, b_zero = _by_row(_checked_zero(a, a_zero)), _checked_zero(b, b_zero)
    weight = _byte_weight(b, b_zero, bias, is_matrix=True, filters_last=not transposed)
    if weight is not None and a_zero.size == 1:
        if a.shape[-1:] != (b.shape[int(transposed)],):
            raise ValueError("its matrices do not fit each other")
        known = _for_each_filter(scales, weight.filters)
        if scales is None or known is not None:
            return byte_product(a, _quantizer(a_zero), weight, known)
    b = b.T if transposed else b
    b_zero = reshaped(b_zero, ()) if b_zero.size == 1 else b_zero
    dtype = FLOAT32 if math.prod(a.shape[-1:]) <= _TERMS_IN_FLOAT32 else FLOAT64
    sums = ops.matmul(_centred(a, a_zero, dtype), _centred(b, b_zero, dtype))
    return _scaled(sums, bias, scales)


def _convolution(
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None,
    w_zero: Tensor | None,
    bias: Tensor | None,
    scales: Tensor | None,
    settings: dict[str, Any],
) -> Tensor:
    """As `matrix_product`. ``settings`` are the attributes of `Conv`."""
    x_zero, w_zero = _checked_zero(x, x_zero), _checked_zero(w, w_zero)
    if x_zero.size != 1:
        raise ValueError("its input must have one zero point")
    sums = _float_sums(_centred(x, reshaped(x_zero, ()), FLOAT32), w, w_zero, settings)
    weight, known = _byte_weight(w, w_zero, bias), _for_each_filter(scales, w.shape[0])
    is_constant = scales is None or known is not None
    if weight is not None and is_constant and suits_byte_convolution(w.shape, settings["group"]):
        return byte_convolution(x, _quantizer(x_zero), weight, known, **_geometry(sums))
    bias, scales = (None if t is None else _by_filter(t, w, w.ndim - 1) for t in (bias, scales))
    return _scaled(sums, bias, scales)


def _float_sums(centred: Tensor, w: Tensor, w_zero: Tensor, settings: dict[str, Any]) -> Tensor:
    """Convolve whole numbers in a float type that holds their sums."""
    # Only a convolution in one group may take Winograd's method, which rounds.
    is_short = settings.get("group", 1) > 1 and math.prod(w.shape[1:]) <= _TERMS_IN_FLOAT32
    dtype = centred.dtype if is_short else FLOAT64
    filters = _centred(w, _by_filter(w_zero, w, w.ndim), dtype)
    sums: Tensor = Conv(centred.astype(dtype), filters, **settings)
    return sums


def _geometry(y: Tensor) -> dict[str, Any]:
    """Return the checked settings of the convolution that made ``y``."""
    options = current().producers[y].options
    return {key: options[key] for key in ("window", "groups", "shape")}


def product_of_scales(first: Tensor, second: Tensor, divisor: Tensor | None = None) -> Tensor:
    """Return ``first * second / divisor``, as a constant if they all are."""
    scales = [t for t in (_by_row(first), second, divisor) if t is not None]
    if any(t.dtype.kind != "f" for t in scales):
        raise TypeError("its scales must be floats")
    known = [literal(t) for t in scales]
    if any(array is None for array in known):
        factors: list[Any] = scales
    else:
        factors = [array.astype(FLOAT32) for array in known]
    product = factors[0] * factors[1]
    product = product if divisor is None else product / factors[2]
    return RUN.get().tensor(product if type(product) is Tensor else np.asarray(product))


def rounded(y: Tensor, zero: Tensor | None) -> Any:
    """Return floats that are already in steps of the result's scale as its levels."""
    return QuantizeLinear(y, current().constant(np.ones((), y.dtype)), zero)


@operator()
def MatMulInteger(a: Value, b: Value, a_zero: Value = None, b_zero: Value = None) -> Any:
    return matrix_product(a, b, a_zero, b_zero)


@operator()
def QLinearMatMul(
    a: Value,
    a_scale: Frozen,
    a_zero: Value,
    b: Value,
    b_scale: Frozen,
    b_zero: Value,
    y_scale: Frozen,
    y_zero: Value,
) -> Any:
    scales = product_of_scales(a_scale, b_scale, reshaped(y_scale, ()))
    return rounded(matrix_product(a, b, a_zero, b_zero, None, scales), y_zero)


@operator(limit="1 to 3 spatial axes")
def ConvInteger(
    x: Value,
    w: Value,
    x_zero: Value = None,
    w_zero: Value = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Any:
    settings = {"auto_pad": auto_pad, "dilations": dilations, "group": group, "pads": pads}
    settings |= {"kernel_shape": kernel_shape, "strides": strides}
    return _convolution(x, w, x_zero, w_zero, None, None, settings)


@operator(limit="1 to 3 spatial axes")
def QLinearConv(
    x: Value,
    x_scale: Frozen,
    x_zero: Value,
    w: Value,
    w_scale: Frozen,
    w_zero: Value,
    y_scale: Frozen,
    y_zero: Value,
    bias: Value = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Any:
    settings = {"auto_pad": auto_pad, "dilations": dilations, "group": group, "pads": pads}
    settings |= {"kernel_shape": kernel_shape, "strides": strides}
    scales = product_of_scales(reshaped(x_scale, ()), w_scale, reshaped(y_scale, ()))
    return rounded(_convolution(x, w, x_zero, w_zero, bias, scales, settings), y_zero)


def _scaled_product(nodes: Sequence[OnnxNode], **values: Value) -> Tensor | None:
    """An integer product and its scales as one kernel, which also does dynamic quantising."""
    run = RUN.get()
    names = "levels", "scale", "zero", "w", "w_scale", "w_zero"
    levels, scale, zero, w, w_scale, w_zero = (run.tensor(values[name]) for name in names)
    by_op, source = {node.op: node for node in nodes}, current().producers[levels]
    is_matrix = "MatMulInteger" in by_op
    if by_op["Cast"].attributes["to"] != CODES["float32"] or scale.ndim or w_scale.ndim > 1:
        return None
    if is_matrix and literal(scale) is not None:
        return matrix_product(levels, w, zero, w_zero, None, product_of_scales(scale, w_scale))
    if source.op is not quantize_op or not levels.ndim:
        return None
    x = source.inputs[0]
    own = run.once(dynamic, x)
    if own.scale is not scale or own.zero is not zero or x.dtype != w_scale.dtype:
        return None
    weight = _byte_weight(w, _checked_zero(w, w_zero), None, is_matrix, filters_last=is_matrix)
    scales = None if weight is None else _for_each_filter(w_scale, weight.filters)
    if weight is None or scales is None:
        return None
    if is_matrix:
        smooth = ops.matmul(x, dequantized(w, w_scale, w_zero))
        return with_gradient_of(byte_product(x, own.quantizer, weight, scales), smooth)
    settings = by_op["ConvInteger"].attributes
    if scales.size > 1:
        return None
    filters = dequantized(w, reshaped(w_scale, ()), _by_filter(w_zero, w, w.ndim))
    smooth = Conv(x, filters, **settings)
    if suits_byte_convolution(w.shape, settings.get("group", 1)):
        y = byte_convolution(x, own.quantizer, weight, scales, **_geometry(smooth))
    else:
        lowest = -own.quantizer[1]
        centred = ops.clip(Round(x / scale), lowest, lowest + 255)
        y = _scaled(_float_sums(centred, w, w_zero, settings), None, scale * w_scale)
    return with_gradient_of(y, smooth)


_SUMS = [(op, "levels", "w", "zero", "w_zero") for op in ("MatMulInteger", "ConvInteger")]
SCALED_PRODUCTS: Patterns = [
    (("Mul", ("Cast", _SUMS), ("Mul", "scale", "w_scale")), _scaled_product)
]
