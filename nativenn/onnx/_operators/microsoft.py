"""The operators of ONNX Runtime's own domain that its quantising tools write."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np

from nativenn import ops
from nativenn._arguments import INT64, axis_of, integer
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import current
from nativenn.onnx._description import MICROSOFT
from nativenn.onnx._operators.context import RUN, literal
from nativenn.onnx._operators.integer_products import matrix_product, product_of_scales, rounded
from nativenn.onnx._operators.quantization import (
    DequantizeLinear,
    QuantizeLinear,
    zero_or_default,
)
from nativenn.onnx._operators.recurrent import LSTM, Activations, Direction
from nativenn.onnx._operators.table import (
    Flag,
    Frozen,
    Ints,
    Omissible,
    Value,
    Weight,
    as_matrix,
    define,
    on_host,
)
from nativenn.onnx._operators.windows import AutoPad, AveragePool, GlobalAveragePool
from nativenn.ops._levels import dequantized, reshaped, unpacked

Bits = Literal[2, 4, 8]
_UINT8 = np.dtype(np.uint8)
_INT8_INPUTS = 4  # the `accuracy_level` that allows them


def _operator(function: Callable[..., Any]) -> Callable[..., Any]:
    return define(MICROSOFT + function.__name__, function)


def _packed_zero(zero: Tensor | None, bits: int, shape: tuple[int, ...]) -> Tensor:
    """Return zero points of ``shape`` from rows of packed ones. The default is the middle level."""
    if zero is None:
        return current().constant(np.array(2 ** (bits - 1), _UINT8))
    rows = reshaped(zero_or_default(zero, _UINT8), (*shape[:-1], -(-shape[-1] * bits // 8)))
    source = rows if literal(rows) is None else literal(rows)
    zeros = on_host(unpacked, source, spec=Spec(shape, _UINT8), options=(bits, shape[-1]))
    return RUN.get().tensor(zeros)


@_operator
def MatMulNBits(
    a: Value,
    b: Value,
    scales: Frozen,
    zero: Frozen = None,
    groups: Value = None,
    bias: Weight = None,
    *,
    K: int,
    N: int,
    accuracy_level: Literal[0, 1, 2, 3, 4] = 0,
    bits: Bits = 4,
    block_size: int,
) -> Any:
    block = integer("it", "block_size", block_size, 16)
    blocks = -(-integer("it", "K", K, 1) // block)
    integer("it", "N", N, 1)
    if b.dtype != _UINT8 or b.size != N * blocks * block * bits // 8 or b.shape[:1] != (N,):
        raise ValueError(f"its weight must be uint8 of shape {(N, blocks, block * bits // 8)}")
    scales = reshaped(scales, (N, blocks))
    if zero is not None and zero.dtype.kind == "f":
        zero = reshaped(zero, (N, blocks))
    else:
        zero = _packed_zero(zero, bits, (N, blocks))
    if groups is not None:
        # Each term names its block.
        scales, block = ops.take(scales, groups[:K], 1), 0
        zero = ops.take(zero, groups[:K], 1) if zero.ndim else zero
    rows, coarse = reshaped(b, (N, b.size // N)), accuracy_level == _INT8_INPUTS
    w = dequantized(rows, scales, zero, 1, block, bits, K, coarse)
    return ops.linear(a, w, bias)


@_operator
def GatherBlockQuantized(
    table: Value,
    indices: Value,
    scales: Frozen,
    zero: Value = None,
    *,
    bits: Bits = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Any:
    if table.dtype != _UINT8:
        bits = 8  # ONNX's 4-bit types have been widened.
    along, axis = (axis_of("it", each, table.shape) for each in (gather_axis, quantize_axis))
    block, shape = integer("it", "block_size", block_size, 1), list(table.shape)
    shape[-1] = length = shape[-1] * 8 // bits
    shape[axis] = -(-shape[axis] // block)
    if list(scales.shape) != shape:
        raise ValueError(f"its scales must have shape {tuple(shape)}")
    if bits < 8 or (zero is None and table.dtype == _UINT8):
        zero = _packed_zero(zero, bits, scales.shape)
    zero = zero_or_default(zero, table.dtype)
    if zero.ndim and zero.shape != scales.shape:
        raise ValueError("it needs one zero point for each scale")
    whole = dequantized(table, scales, zero, axis, block, bits % 8, length)
    # An index outside the table gives zeros.
    count, indices = whole.shape[along], indices.astype(INT64)
    nearest = ops.minimum(ops.maximum(indices, -count), count - 1)
    is_within = (nearest == indices).reshape(*indices.shape, *[1] * (table.ndim - 1 - along))
    return ops.where(is_within, ops.take(whole, nearest, along), 0)


@_operator
def QGemm(
    a: Value,
    a_scale: Frozen,
    a_zero: Value,
    b: Value,
    b_scale: Frozen,
    b_zero: Value,
    bias: Value = None,
    y_scale: Frozen = None,
    y_zero: Value = None,
    *,
    alpha: float = 1.0,
    transA: Flag = 0,
    transB: Flag = 0,
) -> Any:
    if a.ndim != 2 or b.ndim != 2:
        raise ValueError("its factors must be matrices")
    factor = product_of_scales(RUN.get().tensor(np.array(alpha, np.float32)), reshaped(a_scale, ()))
    scales = product_of_scales(factor, b_scale, None if y_scale is None else reshaped(y_scale, ()))
    y = matrix_product(a.T if transA else a, b, a_zero, b_zero, bias, scales, bool(transB))
    return y if y_scale is None else rounded(y, y_zero)


def DynamicQuantizeLSTM(
    x: Value,
    w: Value,
    r: Value,
    b: Omissible,
    lengths: Omissible,
    h: Omissible,
    c: Omissible,
    peepholes: Omissible,
    w_scale: Frozen,
    w_zero: Value,
    r_scale: Frozen,
    r_zero: Value,
    *,
    activations: Activations = (),
    clip: float = 0.0,
    direction: Direction = "forward",
    hidden_size: int = 0,
    input_forget: Flag = 0,
) -> Any:
    """The operator leaves open how inputs and states are rounded, and here they are not."""
    return LSTM(
        x,
        _gate_weights(w, w_scale, w_zero),
        _gate_weights(r, r_scale, r_zero),
        b,
        lengths,
        h,
        c,
        peepholes,
        activations=activations,
        clip=clip,
        direction=direction,
        hidden_size=hidden_size,
        input_forget=input_forget,
    )


def _gate_weights(levels: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """Return ``(directions, inputs, gates)`` as `LSTM` takes it, in floats."""
    zero = zero_or_default(zero, levels.dtype)
    shapes = levels.shape[:1], levels.shape[::2]
    if levels.ndim != 3 or scale.shape not in shapes or zero.shape not in shapes:
        raise ValueError("its weights need a scale and a zero point for each direction or column")
    count = levels.shape[0]
    scale, zero = (reshaped(t, (count, 1, t.size // count)) for t in (scale, zero))
    return dequantized(levels, scale, zero).transpose(0, 2, 1)


define(f"{MICROSOFT}DynamicQuantizeLSTM", DynamicQuantizeLSTM, results=3)


# The others dequantise their inputs, apply a float operator, and quantise its result.


def _like(levels: Tensor, y: Tensor, scale: Tensor, zero: Tensor | None) -> Any:
    return QuantizeLinear(y, reshaped(scale, ()), zero_or_default(zero, levels.dtype))


def _floats(levels: Tensor, scale: Tensor, zero: Tensor | None) -> Any:
    return DequantizeLinear(levels, reshaped(scale, ()), zero)


def _of_two(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Any]:
    def quantised(
        a: Value,
        a_scale: Frozen,
        a_zero: Omissible,
        b: Value,
        b_scale: Frozen,
        b_zero: Omissible,
        y_scale: Frozen,
        y_zero: Value = None,
    ) -> Any:
        y = function(_floats(a, a_scale, a_zero), _floats(b, b_scale, b_zero))
        return _like(a, y, y_scale, y_zero)

    return quantised


define(f"{MICROSOFT}QLinearAdd", _of_two(lambda a, b: a + b))
define(f"{MICROSOFT}QLinearMul", _of_two(lambda a, b: a * b))


@_operator
def QLinearSigmoid(
    x: Value, x_scale: Frozen, x_zero: Omissible, y_scale: Frozen, y_zero: Value = None
) -> Any:
    return _like(x, ops.sigmoid(_floats(x, x_scale, x_zero)), y_scale, y_zero)


@_operator
def QLinearLeakyRelu(
    x: Value,
    x_scale: Frozen,
    x_zero: Omissible,
    y_scale: Frozen,
    y_zero: Value = None,
    *,
    alpha: float = 0.01,
) -> Any:
    return _like(x, ops.leaky_relu(_floats(x, x_scale, x_zero), alpha), y_scale, y_zero)


@_operator
def QLinearSoftmax(
    x: Value,
    x_scale: Frozen,
    x_zero: Omissible,
    y_scale: Frozen,
    y_zero: Value,
    *,
    axis: int = -1,
    opset: int,
) -> Any:
    floats = _floats(x, x_scale, x_zero)
    if opset < 13:  # Softmax then took all axes from ``axis`` on as one.
        floats, axis = as_matrix(floats, axis_of("it", axis, x.shape)), 1
    return _like(x, ops.softmax(floats, axis).reshape(x.shape), y_scale, y_zero)


@_operator
def QLinearConcat(y_scale: Frozen, y_zero: Value, *parts: Value, axis: int) -> Any:
    triples = zip(parts[0::3], parts[1::3], parts[2::3], strict=True)
    return _like(parts[0], ops.concat([_floats(*each) for each in triples], axis), y_scale, y_zero)


@_operator
def QLinearWhere(
    condition: Value,
    a: Value,
    a_scale: Frozen,
    a_zero: Value,
    b: Value,
    b_scale: Frozen,
    b_zero: Value,
    y_scale: Frozen,
    y_zero: Value,
) -> Any:
    y = ops.where(condition, _floats(a, a_scale, a_zero), _floats(b, b_scale, b_zero))
    return _like(a, y, y_scale, y_zero)


def _pooled(pool: Callable[[Tensor], Tensor], x: Tensor, channels_last: int) -> Tensor:
    if not channels_last:
        return pool(x)
    y = pool(x.transpose(0, x.ndim - 1, *range(1, x.ndim - 1)))
    return y.transpose(0, *range(2, x.ndim), 1)


@_operator
def QLinearGlobalAveragePool(
    x: Value,
    x_scale: Frozen,
    x_zero: Value,
    y_scale: Frozen,
    y_zero: Value,
    *,
    channels_last: Flag = 0,
) -> Any:
    y = _pooled(GlobalAveragePool, _floats(x, x_scale, x_zero), channels_last)
    return _like(x, y, y_scale, y_zero)


@_operator
def QLinearAveragePool(
    x: Value,
    x_scale: Frozen,
    x_zero: Omissible,
    y_scale: Frozen,
    y_zero: Value = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    channels_last: Flag = 0,
    count_include_pad: Flag = 0,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Any:
    pool = partial(
        AveragePool,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return _like(x, _pooled(pool, _floats(x, x_scale, x_zero), channels_last), y_scale, y_zero)
