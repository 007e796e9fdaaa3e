"""The kernels for fewer bits: beside the packed float32 product, and beside the memory's rate."""

import math
from functools import partial

import numpy as np

from benchmarks.race import paired_ratio
from benchmarks.report import Figure
from nativenn.backends.native import NativeBackend
from nativenn.bench import measure
from nativenn.traits._formats import FORMATS, pack_integers, pack_weight, quantize_weight

MINILM_LAYER = [(384, 384)] * 4 + [(384, 1536), (1536, 384)]
SMOLLM2_LAYER = [(576, 576), (576, 192)] * 2 + [(576, 1536)] * 2 + [(1536, 576)]
KINDS = {
    "int8 by row": ("int8", True, True),
    "int8 by filter": ("int8", True, False),
    "int8 by blocks": ("int8", False, False),
    **{name: (name, False, False) for name in FORMATS if name != "int8"},
}
TERMS = 4096
LARGE = 512 << 20  # bytes, which no cache holds
MOST_ERROR = 0.12  # of a result's norm. Rounding normal weights to int4 costs 0.08


def require_near(name, result, expected):
    if not np.linalg.norm(result - expected) <= MOST_ERROR * np.linalg.norm(expected):
        raise AssertionError(f"the product in {name} is wrong")


def products(backend, rows, terms, filters):
    """Return the same product in float32 and in each other kind."""
    rng = np.random.default_rng(0)
    x, out = backend.empty((rows, terms)), backend.empty((rows, filters))
    backend.load(x, rng.standard_normal(x.shape))
    w = rng.standard_normal((filters, terms), np.float32)
    images = x.reshape(1, 1, rows, terms), backend.pack_filters(w.reshape(filters, terms, 1, 1))
    result = out.reshape(1, 1, rows, filters)
    calls = {"float32": partial(backend.conv2d_nhwc, *images, filters=filters, out=result)}
    for name, (format, by_filter, by_row) in KINDS.items():
        weight = pack_weight(*quantize_weight(w, format, by_filter=by_filter), format)
        options = {"format": format, "filters": filters, "by_row": by_row, "out": out}
        calls[name] = partial(backend.quantized_linear, x, *weight, **options)
    values, scales = quantize_weight(w, "int8", by_filter=True)
    exact = backend.dynamic_quantizer(x), *pack_integers(values), scales.ravel()
    calls["exact int8"] = partial(backend.integer_linear, x, *exact, out=out)
    for name, call in calls.items():
        out[...] = np.nan
        require_near(name, call().reshape(out.shape), x @ w.T)
    return calls


def gains(backend, rows, shapes, rounds):
    """Return each kind's speed over float32's, on the products of one layer."""
    layer = [products(backend, rows, *shape) for shape in shapes]
    sides = {name: lambda name=name: [calls[name]() for calls in layer] for name in layer[0]}
    timings = measure(sides, rounds=rounds)
    return {name: paired_ratio(timings["float32"], timings[name]) for name in list(sides)[1:]}


def one_row(backend, format):
    """Return a product of one row by a large matrix, and a plain sum of as many bytes."""
    rng = np.random.default_rng(0)
    plain = rng.standard_normal((64, TERMS))
    strip = pack_weight(*quantize_weight(plain, format), format)
    copies = LARGE // sum(t.nbytes for t in strip if t is not None)

    def repeated(t):
        whole = backend.empty((copies, *t.shape), t.dtype)
        whole[...] = t
        return whole.reshape(-1, *t.shape[1:])

    weight = [None if t is None else repeated(t) for t in strip]
    x = rng.standard_normal(TERMS, np.float32)
    floats = backend.empty((copies, math.ceil(LARGE / copies / 4)))
    floats[...] = 1  # or all its pages could be the system's one page of zeros
    product = partial(backend.quantized_linear, x, *weight, format=format, filters=64 * copies)
    require_near(format, product(), np.tile(plain @ x, copies))
    return {
        "product": product,
        "sum": partial(backend.reduce_sum, floats, axis=1),
        "float32": partial(backend.linear, floats[0], floats),
    }


def figures(rounds):
    backend = NativeBackend()
    isa = backend.info()["instruction set"]
    least = 3 if "vnni" in isa else 1.6 if isa == "avx2" else None
    for rows in (32, 1024):
        for name, gain in gains(backend, rows, MINILM_LAYER, rounds).items():
            target = least if name in ("int8 by row", "exact int8") else None
            yield Figure(f"MiniLM's products of {rows} rows, {name} over float32", gain, target)
    for name, gain in gains(backend, 512, SMOLLM2_LAYER, rounds).items():
        yield Figure(f"SmolLM2's products of 512 rows, {name} over float32", gain)
    for format in FORMATS:
        timings = measure(one_row(backend, format), rounds=rounds)
        # The memory's rate is that of the quicker of two ways to read it.
        share = min(paired_ratio(timings[name], timings["product"]) for name in ("sum", "float32"))
        yield Figure(f"One row times 512 MiB of {format}: share of the memory's rate", share, 0.85)
