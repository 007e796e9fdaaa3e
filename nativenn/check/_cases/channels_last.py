"""Cases for convolution with the channels last, by the direct sum and by Winograd's algorithm."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from nativenn._arguments import Shape
from nativenn.check._cases import _channels_last as last
from nativenn.check._cases import conv
from nativenn.check._cases._covering import Option
from nativenn.check._cases._draw import Draw, pick
from nativenn.check._cases._normwise import normwise_bound_last
from nativenn.check._cases._operation import (
    MIXED_VALUES,
    POINTWISE_VALUES,
    Caller,
    Derivative,
    Grid,
    OperationCases,
    Outputs,
    Params,
    around,
    crossed,
    vectorised,
)
from nativenn.check._cases._windows import geometry, random_window, resolve
from nativenn.check._cases._winograd_bound import winograd_bound
from nativenn.check._cases.conv import DRIFT, layer
from nativenn.check._cases.fixed import channels_last as fixed
from nativenn.check._judging.rounding import Array, Rounding
from nativenn.traits._kernel import Arguments
from nativenn.traits.channels_last import LANES, WINOGRAD_KERNELS

_WINOGRAD_LAYERS = (
    layer(0, 16, (3, 5), 16, 3),
    layer(2, 0, (3, 5), 16, 3),
    layer(2, 16, (5, 5), 0, 5),
    layer(1, 16, (1, 1), 16, 3, padding=1),
    layer(1, 17, (2, 3), 18, 3, padding=9),  # tiles of nothing but padding
    layer(67, 16, (6, 6), 16, 3),  # many small images
    layer(1, 16, (67, 70), 18, 3, padding=1),  # one large image
    layer(1, 17, (2, 1001), 16, 5, padding=2),  # very long rows
    layer(2, 70, (1, 301), 67, (1, 5), padding=(0, 2)),  # lines
    layer(2, 67, (301, 1), 70, (3, 1)),
    layer(2, 270, (5, 6), 19, 3, padding=1),  # many channels
    layer(2, 21, (7, 7), 261, 3, padding=1),
    layer(1, 530, (6, 7), 17, 3, padding=1, **DRIFT),
    layer(1, 17, (6, 7), 530, 5, padding=2, **DRIFT),
    layer(1, 16, (200, 200), 16, 3, **DRIFT),
    layer(2**12, 16, (2, 2), 16, 3, padding=1, **DRIFT),
)
_WINOGRAD_TIMED = (
    layer(1, 16, (8, 8), 16, 3),
    layer(1, 256, (14, 14), 256, 3, padding=1),
    layer(64, 32, (14, 14), 64, 5, padding=2),
    layer(8, 64, (56, 56), 64, 3, padding=1),
)


def _winograd_layers(rng: np.random.Generator) -> Iterator[Params]:
    yield from _WINOGRAD_LAYERS
    for widths in [(1, 2, 3)] * 8 + [(16, 16, 17, 24, 31, 32, 33, 48, 65)] * 16:
        sizes = {"batch": pick(rng, (1, 2, 3))}
        sizes |= {name: pick(rng, widths) for name in ("channels", "filters")}
        plain = {"kernel": pick(rng, (3, 3, *WINOGRAD_KERNELS)), "stride": None, "dilation": None}
        yield sizes | random_window(rng, 2, False, **plain)


def _convolution(
    which: str,
    draw: Draw,
    batch: int,
    channels: int,
    size: Shape,
    filters: int,
    kernel: Any,
    bias: bool = False,
    residual: bool = False,
    packed: bool = False,
    outlier: str | None = None,
    extent: str = "element",
    **options: Any,
) -> Arguments:
    first = conv.convolution(which, draw, batch, channels, size, filters, kernel, bias, **options)
    arguments, count = last.moved(first), filters * options.get("groups", 1)
    if residual:
        shape = arguments.get("input_shape") or (batch, *resolve(size, kernel, options)[1], count)
        arguments["residual"] = draw(shape)
    if outlier is not None:
        _plant(arguments, float(outlier), extent)
    if packed:
        w = vectorised().pack_filters(arguments["w"])
        # A case of integers must stay one, so that its results are exact.
        w[count // LANES :, ..., count % LANES :] = 1000 if draw.values == "integers" else np.nan
        arguments |= {"w": w, "filters": count}
    return arguments


def _plant(arguments: Arguments, value: float, extent: str) -> None:
    """Put ``value`` into the last element or pixel of the first tensor, or into its later half."""
    first, *others = (arguments[name] for name in ("x", "dy") if name in arguments)
    if extent == "element":
        first[-1, -1, -1, -1] = value
    elif extent == "pixel":
        first[-1, -1, -1] = value
    else:
        first[:, first.shape[1] // 2 :, first.shape[2] // 2 :] = value
        for dy in others:  # A loss leaves out a no-data region, with a margin.
            dy[:, max(dy.shape[1] // 2 - 2, 0) :, max(dy.shape[2] // 2 - 2, 0) :] = 0


def _direct_bound(which: str, r: Rounding, call: SimpleNamespace, want: Outputs) -> Array:
    if which == "backward_filter":
        return conv.pass_bound(which, 2, r, last.as_first(call), want)
    bound = conv.pass_bound(
        which, 2, r, last.as_first(call), {"out": np.moveaxis(want["out"], 3, 1)}
    )
    return np.moveaxis(bound, 1, 3) + last.clip_rounding(r, call)


def _winograd_bound(which: str, r: Rounding, call: SimpleNamespace, want: Outputs) -> Array:
    """A backend may use the direct sum, and what that leaves open stays open."""
    plain = SimpleNamespace(**vars(call), groups=1, stride=1, dilation=1)
    direct = _direct_bound(which, r, plain, want)
    return np.maximum(direct, winograd_bound(which, r, call, want["out"].shape))


def _with_options(
    grid: Grid, options: Sequence[Option], rng: np.random.Generator
) -> Iterator[Params]:
    for option in options:
        grid = crossed(grid, *option)
    for params in grid(rng):
        if params.get("values") == "constant":
            params.pop("clip", None)  # It would hide a sum that drifts.
        yield params


def _of_input(name: str, run: Caller, call: SimpleNamespace, x: Array) -> Array:
    """Return the terms of the loss whose gradient is that of the input, plus the residual."""
    terms = call.dy * run(name, x, call.w, **geometry(call))
    return np.append(terms, 0.0 if call.residual is None else call.residual * x)


def _passes(
    name: str,
    grid: Grid,
    bound: Callable[..., Array],
    timed: Sequence[Params],
    fixed_layers: Callable[..., Iterable[Params]],
    **rest: Any,
) -> Iterator[OperationCases]:
    derivatives = {
        "forward": None,
        "backward_input": Derivative(partial(_of_input, name), None),
        "backward_filter": Derivative(lambda run, c, w: run(name, c.x, w, **geometry(c)), "dy"),
    }
    for which, derivative in derivatives.items():
        options = fixed.OPTIONS[which]
        yield OperationCases(
            name if which == "forward" else f"{name}_{which}",
            partial(_convolution, which),
            partial(_with_options, grid, options),
            partial(bound, which),
            timed,
            conv.work,
            in_place=("residual",) if options else (),
            out_over=dict.get,
            derivative=derivative,
            normwise=partial(normwise_bound_last, which),
            fixed=partial(fixed_layers, *options),
            **rest,
        )


def _packed_linear(
    draw: Draw,
    m: int,
    k: int,
    n: int,
    bias: bool = False,
    residual: bool = False,
    **options: Any,
) -> Arguments:
    """The rows are the images of a convolution's case, each of one pixel."""
    arguments = _convolution("forward", draw, m, k, (1, 1), n, 1, bias, residual, True, **options)
    for key in arguments.keys() & {"x", "residual"}:
        arguments[key] = arguments[key][:, 0, 0]
    return arguments


def _packed_linear_bound(r: Rounding, call: SimpleNamespace, want: Outputs) -> Array:
    pixels = {key: getattr(call, key) for key in ("x", "residual")}
    pixels = {key: t if t is None else t[:, None, None] for key, t in pixels.items()}
    images = SimpleNamespace(**vars(call) | pixels, groups=1, stride=1, padding=0, dilation=1)
    return _direct_bound("forward", r, images, {"out": want["out"][:, None, None]})[:, 0, 0]


def _matrices(rng: np.random.Generator) -> Iterator[Params]:
    for n in (*around(1, 16, 32, 64), 100):
        yield {"m": pick(rng, (1, 2, 5, 6, 7, 19)), "k": pick(rng, (1, 3, 17, 64, 270)), "n": n}
    sizes = (0, 3, 5), (3, 0, 5), (3, 5, 0), (261, 67, 70)
    yield from ({"m": m, "k": k, "n": n} for m, k, n in sizes)
    yield {"m": 3, "k": 2**14, "n": 17, **DRIFT}


def _filter_shapes(rng: np.random.Generator) -> Iterator[Params]:
    for filters in (*around(1, 16, 32, 64), 100):
        kernel = (pick(rng, (1, 2, 3, 5)), pick(rng, (1, 3, 7)))
        yield {"shape": (filters, pick(rng, (1, 3, 8, 17, 33)), *kernel)}
    yield from ({"shape": shape} for shape in ((3, 0, 3, 3), (19, 270, 3, 3), (261, 67, 3, 3)))


OPERATIONS = (
    OperationCases(
        "pack_filters",
        lambda draw, shape: {"w": draw(shape)},
        _filter_shapes,
        None,
        ({"shape": (32, 16, 3, 3)}, {"shape": (256, 256, 3, 3)}),
        values=POINTWISE_VALUES,
        mixes=False,
        fixed=fixed.filter_shapes,
    ),
    OperationCases(
        "packed_linear",
        _packed_linear,
        partial(_with_options, _matrices, fixed.EPILOGUE),
        _packed_linear_bound,
        ({"m": 8, "k": 64, "n": 64}, {"m": 128, "k": 384, "n": 1536}),
        lambda params: params["m"] * params["k"] * params["n"],
        in_place=("residual",),
        out_over=dict.get,
        fixed=fixed.matrices,
    ),
    *_passes("conv2d_nhwc", partial(conv.layers, 2), _direct_bound, conv.TIMED[2], fixed.layers),
    *_passes(
        "winograd_conv2d",
        _winograd_layers,
        _winograd_bound,
        _WINOGRAD_TIMED,
        fixed.winograd_layers,
        values=(*MIXED_VALUES, "spread"),
    ),
)
