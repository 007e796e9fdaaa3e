"""Convolution, pooling and interpolation."""

from typing import Any

import numpy as np

from nativenn._arguments import FLOAT64, INT64, is_sequence
from nativenn._dispatch.registry import get_backend
from nativenn.onnx._export.builder import Builder
from nativenn.onnx._export.rules.table import rule
from nativenn.onnx._export.varying import Symbol, Varying, across, first, fixed
from nativenn.traits.window import Window, resolve_window


def _each(setting: Any, axes: int) -> tuple[Any, ...]:
    return tuple(setting) if is_sequence(setting) else (setting,) * axes


def _windows(spatial: tuple[Any, ...], *settings: Any, **pooling: bool) -> Any:
    """Return the window over an input. It varies where ``"same"`` meets a stride."""
    given = fixed(settings)
    return across(lambda *size: resolve_window("export", size, *given, **pooling)[0], *spatial)


def _attributes(window: Any, same: bool, free: bool) -> dict[str, Any]:
    one: Window = first(window)
    found = {"kernel_shape": one.kernel, "strides": one.stride, "dilations": one.dilation}
    if same and free and max(one.stride) > 1 and max(one.dilation) == 1:
        return found | {"auto_pad": "SAME_UPPER"}
    return found | {"pads": [pair[side] for side in (0, 1) for pair in fixed(window).padding]}


def _is_free(x: Symbol) -> bool:
    return any(type(length) is Varying for length in x.shape[2:])


def _with_bias(b: Builder, x: Any, weight: Any, bias: Any) -> tuple[Symbol, Symbol, str | None]:
    return b.symbol(x), b.symbol(weight), None if bias is None else b.typed(bias)


def _same_padded(b: Builder, x: Symbol, window: Any, fill: float) -> str:
    """Pad as ``"same"`` does, by nodes. Runtimes refuse ``auto_pad`` with a dilation."""
    one: Window = first(window)
    strides, extents = (
        list(one.stride),
        [d * (k - 1) for k, d in zip(one.kernel, one.dilation, strict=True)],
    )
    spare = b("Mod", b("Sub", b("Shape", x, start=2), [1]), strides)
    total = b("Max", b("Sub", extents, spare), [0])
    before = b("Div", total, [2])
    widths = b("Concat", before, b("Sub", total, before), axis=0)
    return b("Pad", x, widths, b.typed(fill), list(range(2, x.ndim)))


def _slid(b: Builder, x: Symbol, window: Any, padding: Any, fill: float) -> tuple[str, Any]:
    """Return an input, with the attributes of the window over it."""
    one: Window = first(window)
    if padding == "same" and _is_free(x) and min(max(one.stride), max(one.dilation)) > 1:
        bare = Window(one.kernel, one.stride, ((0, 0),) * len(one.kernel), one.dilation)
        return _same_padded(b, x, window, fill), _attributes(bare, False, False)
    return x.name, _attributes(window, padding == "same", _is_free(x))


@rule
def conv(b: Builder, x: Any, weight: Any, bias: Any, *settings: Any) -> str:
    (x, weight, bias), (stride, padding, dilation, groups) = (
        _with_bias(b, x, weight, bias),
        settings,
    )
    window = _windows(x.shape[2:], weight.shape[2:], stride, padding, dilation)
    name, attributes = _slid(b, x, window, padding, 0)
    return b("Conv", name, weight, bias, group=groups, **attributes)


@rule
def conv_transpose(b: Builder, x: Any, weight: Any, bias: Any, *settings: Any) -> str:
    (x, weight, bias), (stride, padding, _, dilation, groups) = (
        _with_bias(b, x, weight, bias),
        settings,
    )
    window = fixed(_windows(b.result.shape[2:], weight.shape[2:], stride, padding, dilation))
    each = zip(
        b.result.shape[2:],
        x.shape[2:],
        window.kernel,
        window.stride,
        window.dilation,
        window.padding,
        strict=True,
    )
    extras = tuple(
        across(lambda m, n, k, s, d, pair: m + sum(pair) - (n - 1) * s - d * (k - 1) - 1, *axis)
        for axis in each
    )
    attributes = _attributes(window, False, False)
    return b("ConvTranspose", x, weight, bias, group=groups, output_padding=extras, **attributes)


def _is_global(x: Symbol, kernel: Any, padding: Any) -> bool:
    return _each(kernel, x.ndim - 2) == x.shape[2:] and padding in (0, "valid")


@rule
def max_pool(b: Builder, x: Any, kernel: Any, stride: Any, padding: Any, *settings: Any) -> str:
    x, (dilation, ceil_mode) = b.symbol(x), settings
    if _is_global(x, kernel, padding) and _is_free(x) and set(b.result.shape[2:]) == {1}:
        return b("GlobalMaxPool", x)
    window = _windows(
        x.shape[2:], kernel, stride, padding, dilation, ceil_mode=ceil_mode, pooling=True
    )
    name, attributes = _slid(b, x, window, padding, -np.inf)
    pads = attributes.get("pads", [])
    if any(width >= k for width, k in zip(pads, attributes["kernel_shape"] * 2, strict=False)):
        # Runtimes take no padding as wide as the kernel, which a dilation can call for.
        name = b("Pad", name, attributes.pop("pads"), b.typed(-np.inf), list(range(2, x.ndim)))
    return b("MaxPool", name, ceil_mode=int(ceil_mode and padding != "same"), **attributes)


@rule
def avg_pool(b: Builder, x: Any, kernel: Any, stride: Any, padding: Any, *settings: Any) -> str:
    x, (ceil_mode, count_include_pad) = b.symbol(x), settings
    if _is_global(x, kernel, padding) and set(b.result.shape[2:]) == {1}:
        return b("GlobalAveragePool", x)
    window = _windows(x.shape[2:], kernel, stride, padding, 1, ceil_mode=ceil_mode, pooling=True)
    counting = {
        "ceil_mode": int(ceil_mode and padding != "same"),
        "count_include_pad": int(count_include_pad),
    }
    return b("AveragePool", x, **counting, **_attributes(window, padding == "same", _is_free(x)))


@rule
def adaptive_avg_pool(b: Builder, x: Symbol, lengths: Any) -> str:
    if lengths == (1, 1):
        return b("GlobalAveragePool", x)
    y = x.name
    for axis, count in enumerate(lengths, 2):
        if count is not None and count != x.shape[axis]:
            # Input i is in window j if i + 1 > j * n / m, and i < (j + 1) * n / m.
            n, m = b.typed(x.shape[axis], INT64), b.typed(count, INT64)
            starts = b("Mul", b.range(0, x.shape[axis]), m)
            edges = b("Mul", b.typed(np.arange(count)[:, None], INT64), n)
            after, before = (
                b("Greater", b("Add", starts, m), edges),
                b("Less", starts, b("Add", edges, n)),
            )
            inside = b.cast(b("And", after, before), bool, x.dtype)
            y = _along(b, y, b("Div", inside, b("ReduceSum", inside, [1])), axis, x.ndim)
    return y


def _along(b: Builder, x: str, matrix: str, axis: int, axes: int) -> str:
    """Multiply the lines along one axis by a matrix of ``(new length, old length)``."""
    order = [{axis: axes - 1, axes - 1: axis}.get(i, i) for i in range(axes)]
    lines = b("MatMul", b("Transpose", x, perm=order), b("Transpose", matrix))
    return b("Transpose", lines, perm=order)


@rule
def interpolate(b: Builder, x: Any, size: Any, factor: Any, mode: str, align_corners: bool) -> str:
    x, axes = b.symbol(x), b.result.ndim - 2
    factors = None if factor is None else fixed(_each(factor, axes))
    if mode == "nearest" and factors and all(f == int(f) for f in factors):
        placing = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return b("Resize", x, None, b.typed((1, 1, *factors), "float32"), **placing)
    if factors and _is_free(x):
        old = b.cast(b("Shape", x, start=2), INT64, FLOAT64)
        lengths = b.cast(b("Mul", old, b.typed(factors, FLOAT64)), FLOAT64, INT64)
    else:
        lengths = b.ints(b.result.shape[2:])
    if mode == "linear" or (mode == "cubic" and axes == 2):
        corners = "align_corners" if align_corners else "half_pixel"
        sizes = b("Concat", b("Shape", x, end=2), lengths, axis=0)
        return b("Resize", x, None, None, sizes, mode=mode, coordinate_transformation_mode=corners)
    y: str = x.name
    for axis in range(2, x.ndim):
        if mode == "nearest":  # in integers, since a runtime's floats may fall just short of one
            new = b("Gather", lengths, b.typed(axis - 2, INT64))
            steps = b("Range", b.typed(0, INT64), new, b.typed(1, INT64))
            places = b("Div", b("Mul", steps, b.typed(x.shape[axis], INT64)), new)
            y = b("Gather", y, places, axis=axis)
        else:
            units, new = np.eye(fixed(x.shape[axis]))[None], fixed(b.result.shape[axis])
            resample = get_backend("numpy").interpolate
            (taps,) = resample(units, new, mode=mode, align_corners=align_corners)
            y = _along(b, y, b.typed(taps.T), axis, x.ndim)
    return y
