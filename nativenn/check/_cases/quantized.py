"""Cases for weights of fewer bits, and for exact integer products.

Weights span all of their codes. With ``ties``, inputs lie halfway between two levels. With
``calibrated``, most bytes lie near their zero point, as those of a network do.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from nativenn._arguments import FLOAT32, Shape
from nativenn.check._cases._channels_last import clip_rounding
from nativenn.check._cases._draw import Draw, pick
from nativenn.check._cases._operation import (
    POINTWISE_VALUES,
    OperationCases,
    Outputs,
    Params,
    around,
    crossed,
    given,
    lengths,
    vectorised,
)
from nativenn.check._cases._windows import geometry, random_window, resolve, taps
from nativenn.check._cases.fixed import quantized as fixed
from nativenn.check._judging.rounding import Array, Rounding, size
from nativenn.traits._formats import (
    BLOCK,
    FORMATS,
    Weight,
    blocks_of,
    pack_integers,
    pack_weight,
    quantize_weight,
    stored_shapes,
    unpack_weight,
    widen_weight,
)
from nativenn.traits._kernel import Arguments
from nativenn.traits.quantized import PEAK_LEVEL


def _floats(draw: Draw, shape: Shape, mixes: bool = True) -> Array:
    """Draw within float32's range, whatever the case's type."""
    return draw.cast(Draw(draw.rng, "float32", draw.values, mixes)(shape))


def _bytes(draw: Draw, shape: Shape, dtype: Any) -> Array:
    """Draw from the whole range, or in a case of one constant, take one of its ends."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    if draw.values == "constant":
        return np.full(shape, pick(draw.rng, (low or high, high)), dtype)
    return np.asarray(draw.rng.integers(low, high + 1, shape), dtype)


def _scales(draw: Draw, shape: Shape) -> Array:
    magnitudes = draw.rng.uniform(0.002, 0.02, shape) * draw.rng.choice((1, 1, 1, -1), shape)
    return draw.cast(np.asarray(magnitudes, FLOAT32))


def _weight(draw: Draw, shape: Shape, format: str, by_filter: bool) -> Weight:
    values_shape, scales_shape = stored_shapes(format, shape, by_filter and format == "int8")
    if scales_shape is None:
        # Some of these are subnormal in float16.
        plain = draw.rng.standard_normal(shape) * draw.rng.choice((1, 1, 1, 1e-5), shape)
        return pack_weight(*quantize_weight(plain, format), format)
    values = _bytes(draw, values_shape, FORMATS[format].dtype)
    w, scales = pack_weight(values, _scales(draw, scales_shape).astype(FLOAT32), format)
    return w, draw.cast(scales)


def _epilogue(draw: Draw, shape: Shape, bias: bool, residual: bool) -> Arguments:
    return given(
        bias=draw(shape[-1:], "normal") if bias else None,
        residual=_floats(draw, shape) if residual else None,
    )


def _quantized(
    draw: Draw,
    x: Shape,
    w: Shape,
    out: Shape,
    format: str,
    by_filter: bool,
    ties: bool,
    bias: bool,
    residual: bool,
    options: Params,
) -> Arguments:
    inputs = _floats(draw, x)
    if ties:
        inputs = draw.cast(draw.rng.integers(-9, 9, x) + 0.5)
        inputs[..., ::BLOCK], inputs[..., 1::BLOCK] = PEAK_LEVEL, 0
    packed, scales = _weight(draw, w, format, by_filter or options.get("by_row", False))
    weight = {"w": packed, "scales": scales, "format": format, "filters": w[0]}
    return {"x": inputs} | weight | _epilogue(draw, out, bias, residual) | options


def _quantized_linear(
    draw: Draw,
    m: int,
    k: int,
    n: int,
    format: str = "int8",
    stack: Shape = (),
    by_filter: bool = False,
    ties: bool = False,
    bias: bool = False,
    residual: bool = False,
    **options: Any,
) -> Arguments:
    shapes = (*stack, m, k), (n, k), (*stack, m, n)
    return _quantized(draw, *shapes, format, by_filter, ties, bias, residual, options)


def _conv_shapes(
    batch: int, channels: int, filters: int, size: Shape, kernel: Any, options: Params
) -> tuple[Shape, Shape, Shape]:
    window, outputs = resolve(size, kernel, options)
    groups = options.get("groups", 1)
    w = (filters * groups, *window.kernel, channels)
    return (batch, *size, channels * groups), w, (batch, *outputs, filters * groups)


def _quantized_conv(
    draw: Draw,
    batch: int,
    channels: int,
    filters: int,
    size: Shape,
    kernel: Any,
    format: str = "int8",
    by_filter: bool = False,
    ties: bool = False,
    bias: bool = False,
    residual: bool = False,
    **options: Any,
) -> Arguments:
    shapes = _conv_shapes(batch, channels, filters, size, kernel, options)
    return _quantized(draw, *shapes, format, by_filter, ties, bias, residual, options)


def _quantized_bound(r: Rounding, call: SimpleNamespace, want: Outputs) -> Array:
    r = Rounding.of(FLOAT32)
    shape = (call.filters, *call.w.shape[1:-3], call.x.shape[-1])
    scales = None if call.scales is None else call.scales.astype(FLOAT32)
    stored = unpack_weight(call.w, scales, call.format, shape)
    w = size(widen_weight(*stored, call.format, shape[-1]).astype(np.float64))
    if w.ndim == 2:
        magnitude = vectorised().linear(size(call.x), w)
    else:
        magnitude = vectorised().conv2d_nhwc(size(call.x), np.moveaxis(w, 3, 1), **geometry(call))
    terms, peak = math.prod(shape[1:]), 0.0
    if scales is not None:
        # Only blocks are added as floats, and rounding to a level at most doubles an input.
        terms, magnitude = math.prod(shape[1:-1]) * blocks_of(shape[-1]), 2 * magnitude
        peak = 128 * terms * BLOCK * size(call.x).max(initial=0)
    ends = sum(size(t) for t in (call.bias, call.residual) if t is not None)
    rounding = r.sum(terms, magnitude, magnitude) + r.steps(4, magnitude + ends, peak)
    return np.asarray(rounding + clip_rounding(r, call))


def _table(
    draw: Draw, shape: Shape, picks: Shape, format: str = "int8", by_filter: bool = False
) -> Arguments:
    w, scales = _weight(draw, shape, format, by_filter)
    indices = draw.positions(picks, shape[0], pick(draw.rng, ("int64", "int32")))
    # With no float among the inputs, it is `out` that gives the call its type.
    out = draw.cast(np.zeros((*picks, shape[1]))) if scales is None else None
    lookup = {"w": w, "scales": scales, "indices": indices, "format": format, "shape": shape}
    return lookup | given(out=out)


def _integer(
    draw: Draw,
    x: Shape,
    w: Shape,
    out: Shape,
    types: tuple[str, str, str],
    ties: bool,
    calibrated: bool,
    bias: bool,
    residual: bool,
    options: Params,
) -> Arguments:
    inputs, weights, result = types
    codes = ("int8" if options.get("signed") else "uint8") if inputs == "float" else inputs
    scale, zero = 0.25 if ties else 0.021, int(_bytes(draw, (), codes))
    if draw.values == "constant":
        zero = 0
    packed, offsets = pack_integers(
        _bytes(draw, w, weights),
        0 if draw.values == "constant" else _bytes(draw, w[:1], weights),
        bias=draw.rng.integers(-999, 999, w[0]),
        groups=options.get("groups", 1),
    )
    values = _floats(draw, x) if inputs == "float" else _bytes(draw, x, inputs)
    if ties and inputs == "float":
        values = draw.cast(draw.rng.integers(-99, 99, x) * scale / 2)
    elif calibrated and inputs != "float":
        near = zero + draw.rng.laplace(0, 16, x).round()
        values = np.asarray(near.clip(np.iinfo(inputs).min, np.iinfo(inputs).max), inputs)
    arguments = {
        "x": values,
        "quantizer": draw.cast([scale, zero]),
        "w": packed,
        "offsets": offsets,
    }
    if result == "int32":
        return arguments | {"scales": None, "dtype": result} | options | {"clip": None}
    # Results come to about 50, which leaves most of them within a byte.
    spread = 0.5 / math.sqrt(1 + math.prod(w[1:]))
    scales = draw.cast(np.full(w[0], 1 / 32) if ties else _scales(draw, w[:1]) * 40 * spread)
    if result != "float":
        options = {"dtype": result, "out_zero": int(_bytes(draw, (), result))} | options
    return arguments | {"scales": scales} | _epilogue(draw, out, bias, residual) | options


def _integer_linear(
    draw: Draw,
    m: int,
    k: int,
    n: int,
    types: tuple[str, str, str] = ("float", "int8", "float"),
    stack: Shape = (),
    ties: bool = False,
    calibrated: bool = False,
    bias: bool = False,
    residual: bool = False,
    **options: Any,
) -> Arguments:
    """``types`` are those of the inputs, the weights and the result."""
    shapes = (*stack, m, k), (n, k), (*stack, m, n)
    return _integer(draw, *shapes, types, ties, calibrated, bias, residual, options)


def _integer_conv(
    draw: Draw,
    batch: int,
    channels: int,
    filters: int,
    size: Shape,
    kernel: Any,
    types: tuple[str, str, str] = ("uint8", "int8", "uint8"),
    ties: bool = False,
    calibrated: bool = False,
    bias: bool = False,
    residual: bool = False,
    **options: Any,
) -> Arguments:
    """``channels`` and ``filters`` are those of one group."""
    shapes = _conv_shapes(batch, channels, filters, size, kernel, options)
    options["kernel_size"] = kernel
    return _integer(draw, *shapes, types, ties, calibrated, bias, residual, options)


def _requantize(
    draw: Draw,
    shape: Shape,
    types: tuple[str, str | None, str] = ("uint8", "uint8", "uint8"),
    ties: bool = False,
    **options: Any,
) -> Arguments:
    """``types`` are those of ``x``, ``other`` and the result."""
    arguments: Arguments = {}
    for name, kind in zip(("x", "other", "out"), types, strict=True):
        if kind == "float":
            halves = draw.cast(draw.rng.integers(-600, 600, shape) / 8)
            arguments[name] = halves if ties else _floats(draw, shape, mixes=False)
        elif kind is not None:
            scale = float(draw.rng.uniform(0.01, 0.05))
            if ties:
                scale = 0.25 if name == "out" else 0.125
            arguments[f"{name}_quantizer"] = scale, int(_bytes(draw, (), kind))
            arguments |= {"dtype": kind} if name == "out" else {name: _bytes(draw, shape, kind)}
    return arguments | options


def _products(rng: np.random.Generator) -> Iterator[Params]:
    for k in (*around(4, 32, 64), 8, 96, 130, 257):
        m, n = pick(rng, (1, 2, 3, 4, 5, 6, 7, 13)), pick(rng, (1, 3, *around(16, 32, 64), 97))
        yield {"m": m, "k": k, "n": n}
    yield {"m": 3, "k": 33, "n": 17, "stack": (2, 2)}
    yield {"m": 1, "k": 70, "n": 4200}
    for m, k, n in ((0, 5, 3), (2, 0, 3), (2, 5, 0), (1, 1100, 333), (67, 545, 131), (413, 40, 21)):
        yield {"m": m, "k": k, "n": n}


def _windows(rng: np.random.Generator) -> Iterator[Params]:
    for channels in (1, 3, 4, 6, 16, 31, 32, 33, 40, 64, 65):
        sizes = {"channels": channels, "filters": pick(rng, (1, 3, 5, 16, 17))}
        yield {"batch": pick(rng, (1, 2))} | sizes | random_window(rng, 2, False)
    for batch, channels, filters in ((0, 3, 2), (2, 0, 3), (2, 3, 0), (3, 35, 70)):
        sizes = {"batch": batch, "channels": channels, "filters": filters}
        yield sizes | {"size": (13, 11), "kernel": 3, "padding": 1}


def _tables(rng: np.random.Generator) -> Iterator[Params]:
    for terms in (0, *around(2, 8, 16, 32), 100):
        picks = pick(rng, ((), (1,), (5,), (2, 3)))
        yield {"shape": (pick(rng, (1, *around(16), 50)), terms), "picks": picks}
    yield from ({"shape": (0, 4), "picks": (0,)}, {"shape": (301, 130), "picks": (700,)})


def _product_work(params: Params) -> int:
    return math.prod((*params.get("stack", ()), params["m"] + 3, params["k"], params["n"] + 8))


def _conv_work(params: Params) -> int:
    return math.prod(
        (taps(params), params["channels"], params["filters"] + 8, params.get("groups", 1))
    )


def _over(arguments: Arguments, name: str) -> Any:
    """Only a tensor of the result's type can take the result."""
    t = arguments.get(name)
    dtype = arguments.get("dtype")
    return t if t is not None and (t.dtype == dtype if dtype else t.dtype.kind == "f") else None


# The first of each list is small enough for the reference.
_MINILM = (
    {"m": 8, "k": 64, "n": 64},
    {"m": 32, "k": 384, "n": 384},
    {"m": 1024, "k": 384, "n": 1536},
)
_RESNET = (
    {"batch": 1, "channels": 32, "filters": 16, "size": (6, 6), "kernel": 3},
    {"batch": 1, "channels": 128, "filters": 128, "size": (28, 28), "kernel": 3, "padding": 1},
)
_fused = partial(OperationCases, in_place=("residual",), out_over=_over)

_QUANTIZED_LINEAR = _fused(
    "quantized_linear",
    _quantized_linear,
    crossed(crossed(_products, *fixed.WEIGHTS), *fixed.ENDINGS),
    _quantized_bound,
    [*_MINILM, *({"m": 1, "k": 4096, "n": 4096, "format": name} for name in FORMATS)],
    _product_work,
    rearranges=True,
    fixed=partial(fixed.products, fixed.WEIGHTS),
)

OPERATIONS = (
    _QUANTIZED_LINEAR,
    replace(
        _QUANTIZED_LINEAR,
        name="quantized_conv2d",
        build=_quantized_conv,
        grid=crossed(crossed(_windows, *fixed.WEIGHTS), *fixed.ENDINGS),
        timed=_RESNET,
        work=_conv_work,
        fixed=partial(fixed.convolutions, fixed.WEIGHTS),
    ),
    OperationCases(
        "quantized_take",
        _table,
        crossed(_tables, *fixed.TABLES),
        None,
        [{"shape": (128, 64), "picks": (32,)}, {"shape": (4096, 384), "picks": (8, 128)}],
        lambda params: max(params["shape"][0], math.prod(params["picks"])) * params["shape"][1],
        mixes=False,
        fixed=fixed.tables,
    ),
    _fused(
        "integer_linear",
        _integer_linear,
        crossed(crossed(_products, *fixed.TYPES), *fixed.ENDINGS),
        None,
        _MINILM,
        _product_work,
        derived=True,  # the offsets hold sums of the weights
        fixed=partial(fixed.products, fixed.TYPES),
    ),
    _fused(
        "integer_conv2d",
        _integer_conv,
        crossed(crossed(crossed(_windows, *fixed.TYPES), *fixed.ENDINGS), {}, {}, {"groups": 3}),
        None,
        [case | {"calibrated": True} for case in _RESNET],
        _conv_work,
        derived=True,
        fixed=partial(fixed.convolutions, fixed.TYPES, {"groups": 2}),
    ),
    OperationCases(
        "dynamic_quantizer",
        lambda draw, shape: {"x": _floats(draw, shape)},
        lengths,
        None,
        [{"shape": (32, 384)}, {"shape": (1024, 384)}],
        fixed=fixed.ranges,
    ),
    OperationCases(
        "requantize",
        _requantize,
        crossed(crossed(lengths, *fixed.CONVERSIONS), {}, {}, {"ties": True}, {"clip": (0.0, 1.5)}),
        None,
        [{"shape": (7, 7, 256)}, {"shape": (56, 56, 256)}],
        values=POINTWISE_VALUES,
        mixes=False,
        in_place=("x", "other"),
        out_over=_over,
        fixed=fixed.conversions,
    ),
)
