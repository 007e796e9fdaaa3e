"""Cases for the storage methods that every backend has. All of them are exact."""

from collections.abc import Callable, Iterator

import numpy as np

from nativenn._calls import Arguments
from nativenn.check._draw import Draw, pick
from nativenn.check._operation import (
    POINTWISE_VALUES,
    TIMED_LENGTHS,
    Grid,
    Operation,
    Params,
    crossed,
    lengths,
)
from nativenn.check._rounding import Array
from nativenn.traits._values import Shape

__all__: list[str] = []

_SOURCES = ("float32", "float64", "float16", "uint8", "int8", "int32", "int64", "uint16", "bool")


def _typed(draw: Draw, shape: Shape, source: str | None) -> Array:
    """Return data of the type ``source``, over that type's whole range."""
    if source is None:
        return draw(shape)
    if source == "bool":
        return np.asarray(draw.rng.random(shape) < 0.5)
    if source.startswith("float"):
        return np.asarray(draw(shape) * (1 + draw.rng.random(shape) / 8)).astype(source)
    info = np.iinfo(source)
    return np.asarray(draw.rng.integers(info.min, info.max, shape, source, endpoint=True))


def _allocate(draw: Draw, shape: Shape, kind: str | None = None) -> Arguments:
    default = kind is None and draw.dtype == "float32" and len(shape) != 1
    return {"shape": shape} if default else {"shape": shape, "dtype": kind or draw.dtype.name}


def _asarray(draw: Draw, shape: Shape, source: str | None = None, form: str = "array") -> Arguments:
    data = _typed(draw, shape, source)
    if form == "as it is":
        return {"data": data}
    forms = {"array": data, "transposed": data.T, "list": data.tolist() if data.size < 99 else data}
    return {"data": forms[form], "dtype": draw.dtype.name}


def _load(draw: Draw, shape: Shape, source: str | None = None, form: str = "array") -> Arguments:
    data = (
        _typed(draw, shape[::-1], source).T if form == "transposed" else _typed(draw, shape, source)
    )
    return {"dst": np.zeros(shape, data.dtype) if form == "labels" else draw(shape), "data": data}


def _fill_random(draw: Draw, shape: Shape, mean: float = 0.0, std: float = 1.0) -> Arguments:
    rng = np.random.default_rng(draw.rng.integers(2**32))
    return {"dst": draw(shape), "mean": mean, "std": std, "rng": rng}


def _resizes(rng: np.random.Generator) -> Iterator[Params]:
    for params in lengths(rng):
        n = int(np.prod(params["shape"]))
        to = pick(rng, ((n,), (n + 1,), (n // 2,), (2, n // 2 + 3), (n // 3, 2), (n + 40,)))
        yield params | {"to": to, "source": pick(rng, (None, None, None, "int64"))}


def _conversions(*others: Params) -> Grid:
    sources = ({"source": source} for source in _SOURCES)
    return crossed(lengths, {}, {"form": "transposed"}, *sources, *others)


def _operation(name: str, build: Callable[..., Arguments], grid: Grid) -> Operation:
    return Operation(name, build, grid, None, TIMED_LENGTHS, values=POINTWISE_VALUES, mixes=False)


_KINDS = crossed(lengths, {}, {}, {}, {"kind": "int64"}, {"kind": "uint8"})
_FILLS = (0.0, 1.0, 0.1, -2.5, 1e-30, 1e300, "nan", "inf", "-inf")

OPERATIONS = (
    _operation("empty", _allocate, _KINDS),
    _operation("zeros", _allocate, _KINDS),
    _operation(
        "asarray",
        _asarray,
        _conversions(
            {"form": "list"}, {"form": "as it is"}, {"form": "as it is", "source": "int64"}
        ),
    ),
    _operation(
        "to_numpy",
        lambda draw, shape, source=None: {"t": _typed(draw, shape, source)},
        crossed(lengths, {}, {}, {}, {"source": "int64"}),
    ),
    _operation("load", _load, _conversions({"form": "labels", "source": "int64"})),
    _operation(
        "fill_scalar",
        lambda draw, shape, value=0.1: {"dst": draw(shape), "value": float(value)},
        crossed(lengths, *({"value": value} for value in _FILLS)),
    ),
    _operation(
        "fill_random",
        _fill_random,
        crossed(lengths, {}, {"mean": -3.1, "std": 0.02}, {"std": 7.0}, {"mean": 2.0, "std": 0.0}),
    ),
    _operation(
        "resize_buffer",
        lambda draw, shape, to=(2**14,), source=None: {
            "t": _typed(draw, shape, source),
            "shape": to,
        },
        _resizes,
    ),
)
