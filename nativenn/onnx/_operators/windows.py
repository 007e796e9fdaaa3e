"""Convolution and pooling."""

import math
from collections.abc import Iterator
from functools import reduce
from typing import Any, Literal

import numpy as np

from nativenn import ops
from nativenn._arguments import FLOAT32
from nativenn._lengths import larger
from nativenn.onnx._errors import UnsupportedModel
from nativenn.onnx._operators.context import afford
from nativenn.onnx._operators.table import Flag, Ints, Known, Value, Weight, integers, operator
from nativenn.ops._base import filled
from nativenn.ops._integer import BYTES, UNSCALED, from_bytes, to_bytes
from nativenn.ops._products import bias_add
from nativenn.traits.pool import pooling_geometry
from nativenn.traits.window import Pairs

AutoPad = Literal["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"]
_SOME_INPUT = "1 to 3 spatial axes, and no window of padding alone"


def _per_axis(x: Value, *settings: Ints) -> list[Ints]:
    return [setting or (1,) * (x.ndim - 2) for setting in settings]


def _halves(totals: Any, auto_pad: str) -> Pairs:
    """Share out each axis's padding. ``SAME_UPPER`` puts an odd element last."""
    pairs = ((total // 2, total - total // 2) for total in totals)
    return tuple(pair if auto_pad == "SAME_UPPER" else pair[::-1] for pair in pairs)


def _pairs(pads: Ints, auto_pad: str, axes: int) -> Pairs:
    pads = pads if pads and auto_pad != "VALID" else (0,) * (2 * axes)
    return tuple(zip(pads[:axes], pads[axes:], strict=True))


def _padding(
    x: Value, kernel: Ints, strides: Ints, dilations: Ints, pads: Ints, auto: str
) -> Pairs:
    if not auto.startswith("SAME"):
        return _pairs(pads, auto, x.ndim - 2)
    totals = []
    for length, size, stride, dilation in zip(x.shape[2:], kernel, strides, dilations, strict=True):
        last_start = (length - 1) // stride * stride
        totals.append(larger(last_start + dilation * (size - 1) + 1 - length, 0))
    return _halves(totals, auto)


def _check_kernel(w: Value, kernel_shape: Ints) -> None:
    if kernel_shape and kernel_shape != w.shape[2:]:
        raise ValueError(f"kernel_shape is {kernel_shape}, but the filters have another")


@operator(limit="1 to 3 spatial axes")
def Conv(
    x: Value,
    w: Weight,
    bias: Weight = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Any:
    _check_kernel(w, kernel_shape)
    strides, dilations = _per_axis(x, strides, dilations)
    padding = _padding(x, w.shape[2:], strides, dilations, pads, auto_pad)
    return ops.conv(x, w, bias, stride=strides, padding=padding, dilation=dilations, groups=group)


@operator(limit="1 to 3 spatial axes")
def ConvTranspose(
    x: Value,
    w: Weight,
    bias: Weight = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Any:
    _check_kernel(w, kernel_shape)
    axes = x.ndim - 2
    strides, dilations = _per_axis(x, strides, dilations)
    extras, pairs = np.array(output_padding or (0,) * axes), _pairs(pads, auto_pad, axes)
    if output_shape or auto_pad.startswith("SAME"):
        reach = np.multiply(dilations, np.array(w.shape[2:]) - 1)
        # "Same" padding asks for each length times its stride, and so does not depend on it.
        excess = reach + 1 + extras - strides
        if output_shape:
            excess += np.array(x.shape[2:]) * strides - output_shape[-axes:]
        pairs = _halves(np.maximum(excess, 0), auto_pad)
        if output_shape:
            extras = extras + np.maximum(-excess, 0)
    # What is added at the end first undoes the padding there, and beyond that holds the bias alone.
    before, after = np.transpose(pairs)
    padding = np.stack([before, np.maximum(after - extras, 0)], 1)
    beyond = np.maximum(extras - after, 0)
    within = np.minimum(beyond, np.array(strides) - 1)
    window = {"stride": strides, "padding": padding.tolist(), "output_padding": within.tolist()}
    y = ops.conv_transpose(x, w, dilation=dilations, groups=group, **window)
    if (beyond > within).any():
        y = ops.pad(y, [(0, n) for n in (0, 0, *(beyond - within))])
    if bias is not None and bias.shape != y.shape[1:2]:
        raise ValueError("it needs one bias for each channel")
    return y if bias is None else bias_add(y, bias.astype(y.dtype), axis=1)


@operator(results=2, limit=_SOME_INPUT)
def MaxPool(
    x: Value,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    dilations: Ints = (),
    kernel_shape: Ints,
    pads: Ints = (),
    storage_order: Flag = 0,
    strides: Ints = (),
) -> Iterator[Any]:
    strides, dilations = _per_axis(x, strides, dilations)
    padding = _padding(x, kernel_shape, strides, dilations, pads, auto_pad)
    # A kernel converts bytes, and keeps their layout. NumPy converts other integers.
    floats = from_bytes(x, UNSCALED, FLOAT32) if x.dtype in BYTES else x
    window = kernel_shape, strides, padding
    y = ops.max_pool(floats, *window, dilation=dilations, ceil_mode=bool(ceil_mode))
    yield to_bytes(y, UNSCALED, x.dtype) if x.dtype in BYTES else y.astype(x.dtype)
    afford(math.prod(kernel_shape) * math.prod(y.shape[2:]))
    places = ops.max_pool_indices(floats, *window, dilation=dilations, ceil_mode=bool(ceil_mode))
    spatial, pixels = x.shape[2:], math.prod(x.shape[2:])
    if storage_order:
        places = ops.take(ops.arange(pixels).reshape(spatial[::-1]).T, places)
    planes = ops.arange(x.shape[0] * x.shape[1]).reshape(*x.shape[:2], *[1] * len(spatial))
    yield planes * pixels + places


@operator(limit=_SOME_INPUT)
def AveragePool(
    x: Value,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    count_include_pad: Flag = 0,
    dilations: Ints = (),
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Any:
    strides, dilations = _per_axis(x, strides, dilations)
    padding = _padding(x, kernel_shape, strides, dilations, pads, auto_pad)
    if max(dilations) == 1:
        counting = {"ceil_mode": bool(ceil_mode), "count_include_pad": bool(count_include_pad)}
        return ops.avg_pool(x, kernel_shape, strides, padding, **counting)
    window = kernel_shape, strides, padding, dilations
    sums = _window_sums(x, *window, ceil_mode)
    size, counts = sums.shape[2:], []
    for n, m, k, s, (before, after), d in zip(x.shape[2:], size, *window, strict=True):
        afford(m * k + math.prod(size))
        taps = np.arange(m)[:, None] * s + np.arange(k) * d - before
        if count_include_pad and taps.max() >= n + after:
            raise UnsupportedModel(
                "ceil_mode with count_include_pad and dilations has a window past the padding, and "
                "runtimes disagree on what that counts"
            )
        counted = taps < n + after if count_include_pad else (taps >= 0) & (taps < n)
        counts.append(counted.sum(1))
    return sums / reduce(np.multiply.outer, counts)


def _window_sums(
    x: Value, kernel: Ints, strides: Ints, padding: Pairs, dilations: Ints, ceil_mode: int
) -> Any:
    """`ops.avg_pool` has no dilation, so a convolution sums each window."""
    window = kernel, strides, padding, dilations
    _, shape = pooling_geometry("it", x.shape, *window, bool(ceil_mode))
    wider = [
        (before, larger((m - 1) * s + (k - 1) * d + 1 - before - n, 0))
        for n, m, k, s, (before, _), d in zip(x.shape[2:], shape[2:], *window, strict=True)
    ]
    channels = x.shape[1]
    ones = filled((channels, 1, *kernel), 1, x.dtype)
    return ops.conv(x, ones, stride=strides, padding=wider, dilation=dilations, groups=channels)


@operator(limit=_SOME_INPUT)
def LpPool(
    x: Value,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    dilations: Ints = (),
    kernel_shape: Ints,
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Any:
    strides, dilations = _per_axis(x, strides, dilations)
    padding = _padding(x, kernel_shape, strides, dilations, pads, auto_pad)
    sums = _window_sums(abs(x) ** p, kernel_shape, strides, padding, dilations, ceil_mode)
    return ops.relu(sums) ** (1 / p)


@operator()
def GlobalAveragePool(x: Value) -> Any:
    window = (1, math.prod(x.shape[2:]))
    means = ops.avg_pool(x.reshape(x.shape[:2] + window), window)
    return means.reshape(x.shape[:2] + (1,) * (x.ndim - 2))


@operator()
def GlobalMaxPool(x: Value) -> Any:
    return ops.max(x, tuple(range(2, x.ndim)), keepdims=True)


@operator()
def GlobalLpPool(x: Value, *, p: int = 2) -> Any:
    return ops.norm(x, p, tuple(range(2, x.ndim)), keepdims=True)


@operator()
def Col2Im(
    x: Value,
    image: Known,
    block: Known,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Any:
    size, kernel = integers(image), integers(block)
    afford(math.prod(kernel) * x.shape[2])  # the places of the taps
    padding = _pairs(pads, "", len(size))
    return ops.fold(x, size, kernel, strides or 1, padding, dilation=dilations or 1)


@operator(results=2)
def CausalConvWithState(
    x: Value,
    w: Weight,
    bias: Weight = None,
    state: Value = None,
    *,
    activation: Literal["none", "silu", "swish"] = "none",
    dilation: int = 1,
) -> Iterator[Any]:
    (batch, channels, length), reach = x.shape, (w.shape[2] - 1) * dilation
    if state is None:
        state = ops.zeros((batch, channels, reach), x.dtype)
    if state.shape != (batch, channels, reach):
        raise ValueError(f"its state must hold the last {reach} steps")
    steps = ops.concat([state, x], 2)
    y = ops.conv(steps, w, bias, dilation=dilation, groups=channels) if length else x
    yield y if activation == "none" else ops.silu(y)
    yield steps[:, :, length:]
