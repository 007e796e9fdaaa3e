"""Cases for the storage methods that every backend has. All of them are exact."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from nativenn._arguments import Shape
from nativenn.check._cases._covering import Option, each, together
from nativenn.check._cases._draw import Draw, pick
from nativenn.check._cases._operation import (
    POINTWISE_VALUES,
    TIMED_LENGTHS,
    OperationCases,
    Params,
    crossed,
    lengths,
)
from nativenn.check._cases.fixed import storage as fixed
from nativenn.check._judging.rounding import Array
from nativenn.traits._kernel import Arguments


def _typed(draw: Draw, shape: Shape, source: str | None) -> Array:
    """Return data of the type ``source``, over that type's whole range, with its ends last."""
    if source is None:
        return draw(shape)
    if source == "bool":
        return np.asarray(draw.rng.random(shape) < 0.5)
    if source.startswith("float"):
        return np.asarray(draw(shape) * (1 + draw.rng.random(shape) / 8)).astype(source)
    info = np.iinfo(source)
    data = np.asarray(draw.rng.integers(info.min, info.max, shape, source, endpoint=True))
    if data.size > 2:
        data.flat[-2:] = info.min, info.max
    return data


def _allocate(draw: Draw, shape: Shape, kind: str | None = None) -> Arguments:
    default = kind is None and draw.dtype == "float32" and len(shape) != 1
    return {"shape": shape} if default else {"shape": shape, "dtype": kind or draw.dtype.name}


def _source(draw: Draw, shape: Shape, source: str | None, form: str) -> Array:
    """Return data of ``shape`` that lies in memory as ``form`` says."""
    if form == "transposed":
        return _typed(draw, shape[::-1], source).T
    if form in ("channels last", "channels last and reversed") and len(shape) > 2:
        # Image decoders give this layout, in RGB or in BGR order.
        pixels = _typed(draw, (shape[0], *shape[2:], shape[1]), source)
        return np.moveaxis(pixels if form == "channels last" else pixels[..., ::-1], -1, 1)
    return _typed(draw, shape, source)


def _asarray(draw: Draw, shape: Shape, source: str | None = None, form: str = "array") -> Arguments:
    data = _source(draw, shape[::-1] if form == "transposed" else shape, source, form)
    if form == "as it is":
        return {"data": data}
    listed = form == "list" and data.size < 99
    return {"data": data.tolist() if listed else data, "dtype": draw.dtype.name}


def _load(draw: Draw, shape: Shape, source: str | None = None, form: str = "array") -> Arguments:
    data = _source(draw, shape, source, form)
    return {"dst": np.zeros(shape, data.dtype) if form == "labels" else draw(shape), "data": data}


def _fill_random(draw: Draw, shape: Shape, mean: float = 0.0, std: float = 1.0) -> Arguments:
    rng = np.random.default_rng(draw.rng.integers(2**32))
    return {"dst": draw(shape), "mean": mean, "std": std, "rng": rng}


def _resizes(rng: np.random.Generator) -> Iterator[Params]:
    for params in lengths(rng):
        n = int(np.prod(params["shape"]))
        to = pick(rng, ((n,), (n + 1,), (n // 2,), (2, n // 2 + 3), (n // 3, 2), (n + 40,)))
        yield params | {"to": to, "source": pick(rng, (None, None, None, "int64"))}


def _operation(name: str, build: Callable[..., Arguments], *options: Option) -> OperationCases:
    """Deal the settings of ``options`` out over the lengths, and cross them in the fixed cases."""
    grid = crossed(lengths, {}, *(setting for option in options for setting in option))
    return _storage(name, build, grid, fixed=partial(fixed.sizes, *options))


_storage = partial(
    OperationCases, bound=None, timed=TIMED_LENGTHS, values=POINTWISE_VALUES, mixes=False
)
_KINDS = each("kind", None, "int64", "uint8")
_INTEGERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
_SOURCES = each("source", "float32", "float64", "float16", "bool", *_INTEGERS)
_FORMS = each("form", None, "transposed", "channels last", "channels last and reversed")
_AS_IT_IS = together(each("form", "as it is"), each("source", None, "int64"))

OPERATIONS = (
    _operation("empty", _allocate, _KINDS),
    _operation("zeros", _allocate, _KINDS),
    _operation("asarray", _asarray, [*_SOURCES, *_AS_IT_IS], [*_FORMS, {"form": "list"}]),
    _operation(
        "to_numpy",
        lambda draw, shape, source=None: {"t": _typed(draw, shape, source)},
        each("source", None, None, "int64"),
    ),
    _operation("load", _load, [*_SOURCES, {"form": "labels", "source": "int64"}], _FORMS),
    _operation(
        "fill_scalar",
        lambda draw, shape, value=0.1: {"dst": draw(shape), "value": float(value)},
        each("value", 0.0, 1.0, 0.1, -2.5, 1e-30, 1e300, "nan", "inf", "-inf"),
    ),
    _operation(
        "fill_random",
        _fill_random,
        [{}, {"mean": -3.1, "std": 0.02}, {"std": 7.0}, {"mean": 2.0, "std": 0.0}, {"mean": 1.0}],
    ),
    _storage(
        "resize_buffer",
        lambda draw, shape, to=(2**14,), source=None: {
            "t": _typed(draw, shape, source),
            "shape": to,
        },
        _resizes,
        fixed=fixed.resizes,
    ),
)
