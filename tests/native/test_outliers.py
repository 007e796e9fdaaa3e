"""Winograd's passes keep an outlier from the results that do not sum it, on every instruction set.

The bound here is stricter than the checker's: each weight counts with its own size.
"""

from functools import partial

import numpy as np
import pytest

import nativenn
from nativenn import nn
from nativenn.backends.native import NativeBackend
from tests.bounds import assert_exact, assert_within

USABLE = NativeBackend().info()["usable instruction sets"].split(", ")
ORACLE = nativenn.get_backend("numpy")
OWN_TERMS = 1e-4
"""The error that the operations allow, relative to a result's own sum of absolute terms."""

# The images, the filters and the kernel. Between them they take each algorithm and each blocking.
LAYERS = {
    "F(4, 3)": ((2, 22, 19, 40), 72, (3, 3)),
    "F(2, 3)": ((9, 2, 6, 96), 80, (3, 3)),
    "F(4, 5)": ((2, 15, 16, 33), 48, (5, 5)),
    "few tiles": ((1, 8, 7, 80), 96, (3, 3)),
    "row of 3": ((3, 1, 129, 64), 64, (1, 3)),
    "column of 5": ((3, 90, 1, 48), 67, (5, 1)),
}
each_layer = pytest.mark.parametrize("layer", LAYERS)
VALUES = (np.nan, -np.inf, 1e37, 1e9, -9999, 1000, 100, 0)


def tensors(layer, rng):
    """Return x, w and dy."""
    shape, filters, kernel = LAYERS[layer]
    shapes = shape, (filters, shape[3], *kernel), (*shape[:3], filters)
    x, w, dy = (rng.standard_normal(each, np.float32) for each in shapes)
    return x, w / 64, dy


def assert_as_direct(which, a, b, *shape, **options):
    direct = partial(getattr(ORACLE, f"conv2d_nhwc{which}"), padding="same")
    expected = direct(np.float64(a), np.float64(b), *shape)
    terms = direct(
        *(np.abs(np.nan_to_num(t, posinf=0, neginf=0), dtype=float) for t in (a, b)), *shape
    )
    for threads, isa in enumerate(USABLE, 1):
        run = getattr(NativeBackend(isa=isa, threads=threads), f"winograd_conv2d{which}")
        assert_within(run(a, b, *shape, padding="same"), expected, OWN_TERMS * terms)


def tail(t, start=0.6):
    """Return the end of the longer spatial axis."""
    along = t if t.shape[1] > t.shape[2] else t.swapaxes(1, 2)
    return along[:, int(start * along.shape[1]) :]


def damaged(t, value):
    """Yield copies with ``value`` in one element, in a corner, in one pixel and in a region."""
    middle = (0, t.shape[1] // 2, t.shape[2] // 2)
    for where in ((*middle, 5), (-1, -1, -1, -1), middle):
        copy = t.copy()
        copy[where] = value
        yield copy
    for channels in (slice(None), 3):
        copy = t.copy()
        tail(copy)[..., channels] = value
        yield copy


@each_layer
@pytest.mark.parametrize("value", VALUES)
def test_forward_and_input_gradient(layer, value, rng):
    x, w, dy = tensors(layer, rng)
    for spoiled in damaged(np.maximum(x, 0), value):
        assert_as_direct("", spoiled, w)
    for spoiled in damaged(dy, value):
        assert_as_direct("_backward_input", spoiled, w, x.shape)


@each_layer
@pytest.mark.parametrize("value", [np.nan, 1e33, 1e9, -9999, 0])
def test_filter_gradient(layer, value, rng):
    """The zeros of ReLU, and a loss that leaves out the no-data region, hide it from some taps."""
    x, w, dy = tensors(layer, rng)
    masked = np.maximum(dy, 0)
    tail(masked, 0.3)[...] = 0
    for spoiled in damaged(x, value):
        assert_as_direct("_backward_filter", spoiled, np.maximum(dy, 0), w.shape)
        assert_as_direct("_backward_filter", spoiled, masked, w.shape)
    # NaN times the padding is left open.
    for spoiled in damaged(dy, value) if np.isfinite(value) else ():
        assert_as_direct("_backward_filter", np.maximum(x, 0), spoiled, w.shape)


@each_layer
def test_a_tap_that_meets_only_zeros_has_no_gradient(layer, rng):
    x, w, dy = tensors(layer, rng)
    inside = np.ones_like(x[..., :1])
    tail(inside)[...] = 0
    assert_as_direct("_backward_filter", x * inside, dy * (1 - inside), w.shape)


def with_few_channels(t, live, rng):
    """Return ``t`` with zeros in all but some channels, and in most of their pixels."""
    kept = np.zeros(t.shape[3], bool)
    kept[live] = True
    return t * (kept & (rng.random(t.shape) < 0.3))


@each_layer
@pytest.mark.parametrize("live", [[], [0], [7, 17], [2, 3, -1]])
@pytest.mark.parametrize("value", [1.0, np.inf, np.nan])
def test_dead_channels_and_pixels_are_left_out_unless_they_make_nan(layer, live, value, rng):
    x, w, dy = tensors(layer, rng)
    sparse_x, sparse_dy = (with_few_channels(t, live, rng) for t in (x, dy))
    w[5, 5, w.shape[2] // 2, w.shape[3] // 2] = value
    assert_as_direct("", sparse_x, w)
    assert_as_direct("_backward_input", sparse_dy, w, x.shape)
    x[0, x.shape[1] // 2, x.shape[2] // 2, 5] = value
    assert_as_direct("_backward_filter", x, sparse_dy, w.shape)


@each_layer
@pytest.mark.parametrize("isa", USABLE)
def test_packed_filters_leave_out_dead_channels_too(layer, isa, rng):
    x, w, _ = tensors(layer, rng)
    x, backend = with_few_channels(x, [1, 18, -1], rng), NativeBackend(isa=isa)
    packed = backend.pack_filters(w)
    found = backend.winograd_conv2d(x, packed, filters=len(w), padding="same")
    assert_exact(found, backend.winograd_conv2d(x, w, padding="same"))
    assert_exact(packed, backend.pack_filters(w))


@each_layer
@pytest.mark.parametrize("large", [slice(1), slice(6, None)])
def test_channels_of_a_larger_scale_hide_no_outlier(layer, large, rng):
    x, w, dy = tensors(layer, rng)
    x[..., large] *= 1e7
    w[:, large] /= 1e7
    x[-1, -1, -1, 5] = 1e6
    x[0, x.shape[1] // 2, x.shape[2] // 2, 5] = 1e6
    assert_as_direct("", x, w)
    assert_as_direct("_backward_filter", x, np.maximum(dy, 0), w.shape)


@each_layer
@pytest.mark.parametrize("start", [0.4, 0.5, 0.6, 0.7, 0.8])
def test_masked_taps_let_no_outlier_through(layer, start, rng):
    x, w, dy = tensors(layer, rng)
    later = w if x.shape[1] > x.shape[2] else w.swapaxes(2, 3)
    later[:, :, later.shape[2] // 2 + 1 :] = 0
    tail(x, start)[...] = 1e9
    assert_as_direct("", x, w)
    tail(dy[:, ::-1, ::-1], start)[...] = 1e9
    assert_as_direct("_backward_input", dy, w, x.shape)


@each_layer
@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38])
def test_one_wild_tap(layer, value, rng):
    x, w, _ = tensors(layer, rng)
    w[-1, 3, w.shape[2] // 2, w.shape[3] // 2] = value
    assert_as_direct("", x / 8, w)


@each_layer
@pytest.mark.parametrize("isa", USABLE)
def test_direct_tiles_get_the_whole_epilogue_in_place(layer, isa, rng):
    x, w, residual = tensors(layer, rng)
    x[0, 0, 0, 1], x[-1, -1, -1] = np.nan, 1e9
    options = {"bias": w[:, 0, 0, 0] * 64, "clip": (-1, 2), "padding": "same"}
    expected = ORACLE.conv2d_nhwc(x, w, residual=residual, **options)
    terms = ORACLE.conv2d_nhwc(abs(x), abs(w), residual=abs(residual), padding="same")
    backend = NativeBackend(isa=isa)
    packed = backend.pack_filters(w)
    backend.winograd_conv2d(x, packed, filters=len(w), residual=residual, out=residual, **options)
    assert_within(residual, expected, OWN_TERMS * terms)


@each_layer
def test_ordinary_tiles_keep_winograds_method(layer, rng):
    """Its rounding tells it from the direct sum, which is exact for whole numbers."""
    x, w, _ = tensors(layer, rng)
    x, backend = np.maximum(np.rint(8 * x), 0), NativeBackend()
    w = rng.integers(-9, 10, w.shape).astype(np.float32)
    x[0, 0, 0] = 2**12 * x[0, 0, 0]
    y = backend.winograd_conv2d(x, w, padding="same")
    beside = y[0, 3, 0] if y.shape[1] > y.shape[2] else y[0, 0, 3]
    assert_exact(beside % 1, np.zeros(len(w)))
    if layer != "F(2, 3)":  # whose coefficients are halves
        assert (y % 1).any(3).mean() > 0.6


@pytest.mark.parametrize("value", [np.nan, 1e9, -9999])
def test_a_causal_convolution_does_not_look_ahead(value, rng):
    x = rng.standard_normal((4, 64, 128), np.float32)
    model = nn.Model([nn.Conv1d(64, 3, padding=((2, 0),))], x.shape[1:])
    expected = model.predict(x)[..., :102]
    x[..., 102:] = value
    # The terms of each output add up to about 5.
    assert_within(model.predict(x)[..., :102], expected, OWN_TERMS)
