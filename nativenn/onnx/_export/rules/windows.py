"""Convolution, pooling and interpolation."""

from typing import Any

import numpy as np

from nativenn._arguments import INT64, is_sequence
from nativenn._dispatch.registry import get_backend
from nativenn._lengths import Length, fixed, present, symbols_in
from nativenn._lengths.sameness import same, same_shape
from nativenn.onnx._export.builder import Builder, Symbol
from nativenn.onnx._export.rules.table import rule
from nativenn.traits.window import Pairs, Window, resolve_window


def _each(setting: Any, axes: int) -> tuple[Any, ...]:
    return tuple(setting) if is_sequence(setting) else (setting,) * axes


def _window(x: Symbol, *settings: Any, **pooling: bool) -> Window:
    """Return the window at the present lengths. Only ``"same"`` pads others differently."""
    spatial = tuple(map(present, x.shape[2:]))
    return resolve_window("export", spatial, *fixed(settings), **pooling)[0]


def _reaches(window: Window) -> list[int]:
    """Return how far the last tap lies from the first, along each axis."""
    return [d * (k - 1) for k, d in zip(window.kernel, window.dilation, strict=True)]


def _flat(pairs: Pairs) -> list[int]:
    """Return padding in ONNX's order: all that comes before, and then all that comes after."""
    return [pair[side] for side in (0, 1) for pair in pairs]


def _attributes(window: Window) -> dict[str, Any]:
    return {"kernel_shape": window.kernel, "strides": window.stride, "dilations": window.dilation}


def _is_free(x: Symbol) -> bool:
    return bool(symbols_in(x.shape[2:]))


def _padding_varies(x: Symbol, window: Window, padding: Any) -> bool:
    axes = zip(x.shape[2:], window.kernel, window.stride, strict=True)
    return padding == "same" and any(isinstance(n, Length) and min(k, s) > 1 for n, k, s in axes)


def _suits_auto_pad(window: Window) -> bool:
    """ONNX Runtime refuses it with a dilation, and crops where the stride passes the kernel."""
    axes = zip(window.kernel, window.stride, window.dilation, strict=True)
    return all(stride <= kernel and dilation == 1 for kernel, stride, dilation in axes)


def _same_widths(b: Builder, x: Symbol, window: Window) -> str:
    """Compute the padding of ``"same"`` by nodes."""
    spare = b("Mod", b("Sub", b("Shape", x, start=2), [1]), list(window.stride))
    total = b("Max", b("Sub", _reaches(window), spare), [0])
    before = b("Div", total, [2])
    return b("Concat", before, b("Sub", total, before), axis=0)


def _padded(b: Builder, x: Symbol, widths: str | list[int], fill: float) -> str:
    return b("Pad", x, widths, b.typed(fill), list(range(2, x.ndim)))


def _floor_padding(window: Window, ceil_mode: bool) -> Pairs:
    """Return padding that gives a pooling layer's windows at any length, without ``ceil_mode``.

    Before opset 22, ONNX's shape rule for that mode counts a window that starts in the padding.
    """
    axes = zip(window.padding, window.stride, _reaches(window), strict=True)
    return tuple(
        (before, min(after + stride - 1 if ceil_mode else after, reach))
        for (before, after), stride, reach in axes
    )


@rule
def conv(
    b: Builder,
    x: Any,
    weight: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
) -> str:
    x, weight = b.symbol(x), b.symbol(weight)
    bias = None if bias is None else b.typed(bias)
    window = _window(x, weight.shape[2:], stride, padding, dilation)
    attributes = _attributes(window)
    if not _padding_varies(x, window, padding):
        attributes["pads"] = _flat(window.padding)
    elif _suits_auto_pad(window):
        attributes["auto_pad"] = "SAME_UPPER"
    else:
        x = _padded(b, x, _same_widths(b, x, window), 0)
    return b("Conv", x, weight, bias, group=groups, **attributes)


@rule
def conv_transpose(
    b: Builder,
    x: Any,
    weight: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    output_padding: Any,
    dilation: Any,
    groups: int,
) -> str:
    x, weight = b.symbol(x), b.symbol(weight)
    bias = None if bias is None else b.typed(bias)
    # The result's lengths are multiples of the stride apart, so even "same" pads them alike.
    window = _window(b.result, weight.shape[2:], stride, padding, dilation)
    if padding != "same":
        extras = list(_each(fixed(output_padding), x.ndim - 2))
    else:
        # Where the kernel falls short of the stride, the result ends with the bias alone.
        axes = zip(window.stride, _reaches(window), strict=True)
        extras = [max(step - 1 - reach, 0) for step, reach in axes]
    attributes = _attributes(window) | {"pads": _flat(window.padding), "output_padding": extras}
    return b("ConvTranspose", x, weight, bias, group=groups, **attributes)


def _is_global(x: Symbol, kernel: Any, padding: Any) -> bool:
    return same_shape(_each(kernel, x.ndim - 2), x.shape[2:]) and fixed(padding) in (0, "valid")


@rule
def max_pool(
    b: Builder, x: Any, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> str:
    x = b.symbol(x)
    if _is_global(x, kernel, padding) and _is_free(x):
        return b("GlobalMaxPool", x)
    window = _window(x, kernel, stride, padding, dilation, ceil_mode=ceil_mode, pooling=True)
    attributes = _attributes(window)
    if _padding_varies(x, window, padding):
        if _suits_auto_pad(window):
            return b("MaxPool", x, auto_pad="SAME_UPPER", **attributes)
        return b("MaxPool", _padded(b, x, _same_widths(b, x, window), -np.inf), **attributes)
    pairs = _floor_padding(window, ceil_mode and padding != "same")
    if any(max(pair) >= length for pair, length in zip(pairs, window.kernel, strict=True)):
        # Runtimes take no padding as wide as the kernel, which a dilation can call for.
        return b("MaxPool", _padded(b, x, _flat(pairs), -np.inf), **attributes)
    return b("MaxPool", x, pads=_flat(pairs), **attributes)


@rule
def avg_pool(
    b: Builder,
    x: Any,
    kernel: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    count_include_pad: bool,
) -> str:
    x = b.symbol(x)
    if _is_global(x, kernel, padding):
        return b("GlobalAveragePool", x)
    window = _window(x, kernel, stride, padding, 1, ceil_mode=ceil_mode, pooling=True)
    attributes, counts = _attributes(window), int(fixed(count_include_pad))
    if _padding_varies(x, window, padding):
        if _suits_auto_pad(window):
            return b(
                "AveragePool", x, auto_pad="SAME_UPPER", count_include_pad=counts, **attributes
            )
        widths = _same_widths(b, x, window)
        means = b("AveragePool", _padded(b, x, widths, 0), **attributes)
        if counts:
            return means
        lengths = b("Concat", [1, 1], b("Shape", x, start=2), axis=0)
        ones = Symbol(b("Expand", b.typed(1), lengths), x.dtype, (1, 1, *x.shape[2:]))
        return b("Div", means, b("AveragePool", _padded(b, ones, widths, 0), **attributes))
    pads = _flat(_floor_padding(window, ceil_mode and padding != "same"))
    counted = _flat(_floor_padding(window, False))
    if not counts or not any(counted):
        return b("AveragePool", x, pads=pads, **attributes)
    if pads == counted:
        return b("AveragePool", x, pads=pads, count_include_pad=1, **attributes)
    # The layer's own padding counts, and what stands in for ceil_mode does not.
    rest = [whole - own for whole, own in zip(pads, counted, strict=True)]
    return b("AveragePool", _padded(b, x, counted, 0), pads=rest, **attributes)


@rule
def adaptive_avg_pool(b: Builder, x: Symbol, lengths: Any) -> str:
    lengths = fixed(lengths)
    if lengths == (1, 1):
        return b("GlobalAveragePool", x)
    y = x.name
    for axis, count in enumerate(lengths, 2):
        if count is not None and not same(count, x.shape[axis]):
            # Input i is in window j if i + 1 > j * n / m, and i < (j + 1) * n / m.
            n, m = b.typed(x.shape[axis], INT64), b.typed(count, INT64)
            starts = b("Mul", b.range(0, x.shape[axis]), m)
            edges = b("Mul", b.typed(np.arange(count)[:, None], INT64), n)
            after = b("Greater", b("Add", starts, m), edges)
            before = b("Less", starts, b("Add", edges, n))
            inside = b.cast(b("And", after, before), bool, x.dtype)
            y = _along(b, y, b("Div", inside, b("ReduceSum", inside, [1])), axis, x.ndim)
    return y


def _along(b: Builder, x: str, matrix: str, axis: int, axes: int) -> str:
    """Multiply the lines along one axis by a matrix of ``(new length, old length)``."""
    order = list(range(axes))
    order[axis], order[-1] = order[-1], order[axis]
    lines = b("MatMul", b("Transpose", x, perm=order), b("Transpose", matrix))
    return b("Transpose", lines, perm=order)


@rule
def interpolate(b: Builder, x: Any, size: Any, factor: Any, mode: str, align_corners: bool) -> str:
    x, axes = b.symbol(x), b.result.ndim - 2
    factors = None if factor is None or symbols_in(factor) else _each(factor, axes)
    if mode == "nearest" and factors and all(f == int(f) for f in factors):
        placing = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return b("Resize", x, None, b.typed((1, 1, *factors), "float32"), **placing)
    lengths = b.ints(b.result.shape[2:])
    if mode == "linear" or (mode == "cubic" and axes == 2):
        corners = "align_corners" if align_corners else "half_pixel"
        sizes = b("Concat", b("Shape", x, end=2), lengths, axis=0)
        return b("Resize", x, None, None, sizes, mode=mode, coordinate_transformation_mode=corners)
    y: str = x.name
    for axis in range(2, x.ndim):
        if mode == "nearest":
            # The places are found in integers, since a runtime's floats may fall just short of one.
            new = b("Gather", lengths, b.typed(axis - 2, INT64))
            steps = b("Range", b.typed(0, INT64), new, b.typed(1, INT64))
            places = b("Div", b("Mul", steps, b.typed(x.shape[axis], INT64)), new)
            y = b("Gather", y, places, axis=axis)
        else:
            units, count = np.eye(fixed(x.shape[axis]))[None], fixed(b.result.shape[axis])
            resample = get_backend("numpy").interpolate
            (taps,) = resample(units, count, mode=mode, align_corners=align_corners)
            y = _along(b, y, b.typed(taps.T), axis, x.ndim)
    return y
