"""Convolution and batch norm with the channels last, and Winograd's operations."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.bounds import WINOGRAD, assert_exact, assert_rounded
from tests.ops.examples import example, with_out
from tests.ops.helpers import (
    INF,
    NAN,
    assert_all_exact,
    assert_all_rounded,
    counting,
    differentiate,
    generators,
    geometries,
    integers,
    padded,
)
from tests.ops.test_refusals import assert_refused

# The batch, the groups, and each group's channels and filters.
widths = st.tuples(st.integers(1, 2), st.integers(1, 3), st.integers(1, 3), st.integers(1, 7))
images = geometries().filter(lambda geometry: len(geometry[0]) == 2)


def passes(backend, name, x, w, rng, **keywords):
    """Return an upstream gradient, and the results of the three passes."""
    y = getattr(backend, name)(x, backend.pack_filters(w), filters=len(w), **keywords)
    g = integers(rng, y.shape, y.dtype)
    dx = getattr(backend, f"{name}_backward_input")(g, w, x.shape, **keywords)
    return g, [y, dx, getattr(backend, f"{name}_backward_filter")(x, g, w.shape, **keywords)]


def pytorch_passes(torch, g, x, w, pairs, **keywords):
    def oracle(x, w):
        y = torch.conv2d(padded(torch, x.permute(0, 3, 1, 2), pairs), w, **keywords)
        return y.permute(0, 2, 3, 1)

    return differentiate(torch, oracle, g, x, w)


def test_a_packed_product_has_the_whole_epilogue(backend, dtype, rng):
    x, w, bias, residual = (integers(rng, s, dtype) for s in ((3, 5), (18, 5), (18,), (3, 18)))
    expected = np.clip(x @ w.T + bias + residual, -4, 9)
    packed, epilogue = backend.pack_filters(w[..., None, None]), {"bias": bias, "clip": (-4, 9)}
    backend.packed_linear(x, packed, filters=18, residual=residual, out=residual, **epilogue)
    assert_exact(residual, expected)


def test_packed_filters_lie_side_by_side(backend, dtype):
    w = counting(1, (18, 2, 1, 3), dtype)
    packed = backend.pack_filters(w)
    assert packed.shape == (2, 2, 1, 3, 16)
    assert_exact(packed[0, 0, 0, 1], range(2, 98, 6))
    assert_exact(packed[1, 1, 0, 2], [102, 108, *[0] * 14])


@settings(max_examples=15)
@given(images, widths, generators)
def test_passes_match_pytorch(backend, torch, dtype, geometry, widths, rng):
    (size, kernel, keywords, pairs), (n, groups, c, f) = geometry, widths
    x, w = (integers(rng, s, dtype) for s in [(n, *size, groups * c), (groups * f, c, *kernel)])
    keywords = keywords | {"groups": groups}
    g, results = passes(backend, "conv2d_nhwc", x, w, rng, **keywords)
    assert_all_exact(results, pytorch_passes(torch, g, x, w, pairs, **keywords | {"padding": 0}))


@pytest.mark.parametrize(
    ("kernel", "pairs"),
    [
        ((3, 3), ((1, 0), (4, 1))),
        ((5, 5), ((2, 2), (0, 1))),
        ((1, 5), ((0, 1), (7, 4))),
        ((5, 1), ((4, 5), (0, 0))),
    ],
)
def test_winograd_matches_pytorch(backend, torch, dtype, rng, kernel, pairs):
    x, w = integers(rng, (2, 3, 5, 16), dtype), integers(rng, (17, 16, *kernel), dtype)
    g, results = passes(backend, "winograd_conv2d", x, w, rng, padding=pairs)
    for result, expected in zip(results, pytorch_passes(torch, g, x, w, pairs), strict=True):
        assert_rounded(result, expected, scale=abs(expected).max(), units=WINOGRAD)


@pytest.mark.parametrize("channels", [1, 16])
@pytest.mark.parametrize("op", ["conv2d_nhwc", "winograd_conv2d"])
def test_padding_and_bias_count_and_filters_are_read_anew(backend, dtype, op, channels):
    """With 16 channels, each filter reads its own alone. A fast backend then takes tiles."""
    x = counting(1, (1, 3, 5, 1), dtype).repeat(channels, 3)
    w = counting(1, (3, 3), dtype) * np.eye(channels, dtype=dtype)[..., None, None]
    sums = np.reshape([276, 411, 456, 501, 160, 226, 247, 268], (1, 2, 4, 1)).repeat(channels, 3)
    for factor in (1, 2):
        w *= factor
        y = getattr(backend, op)(x, w, bias=np.full(channels, 0.5, dtype), padding=((0, 1), (1, 0)))
        assert_rounded(y, factor * sums + 0.5, scale=y.max(), units=WINOGRAD)


def test_the_clip_comes_after_the_residual_and_keeps_nan(backend, dtype):
    x = np.array([1, 2, 3, NAN, -INF, 3], dtype).reshape(1, 1, 6, 1)
    w, bias = np.full((1, 1, 1, 1), 2, dtype), np.ones(1, dtype)
    out = np.array([-4, 0, 0, 0, 0, -3], dtype).reshape(x.shape)
    backend.conv2d_nhwc(x, w, bias=bias, residual=out, clip=(0, 6), out=out)
    assert_exact(out.ravel(), [0, 5, 6, NAN, 0, 4])


@pytest.mark.parametrize("op", ["conv2d_nhwc", "winograd_conv2d"])
def test_spare_lanes_reach_no_result(backend, dtype, op):
    args = example(op, dtype)
    packed = backend.pack_filters(args["w"])
    packed[..., 4:] = NAN
    plain, result = (getattr(backend, op)(**args | {"w": w}) for w in (args["w"], packed))
    assert_all_rounded([result], [plain], dtype)


def test_winograd_spreads_nan_no_further_than_a_tile(backend, dtype):
    x, w = np.ones((2, 12, 3, 16), dtype), np.ones((16, 16, 3, 3), dtype)
    x[0, -1, 1, 5] = NAN
    y = backend.winograd_conv2d(x, w, padding=1)
    assert np.isnan(y[0, -2:]).all()
    assert np.isfinite(y[0, :-5]).all()
    assert np.isfinite(y[1]).all()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("shape", [(7, 3), (2, 3, 4, 19)])
def test_batch_norm_matches_pytorch(backend, torch, dtype, rng, shape, training):
    x, residual, g = rng.normal(size=(3, *shape)).astype(dtype)
    mean, var, weight, bias = rng.uniform(0.5, 1, (4, shape[-1])).astype(dtype)
    if training:
        mean, var = backend.batch_moments(x.reshape(-1, shape[-1]))

    def oracle(x, weight, bias):
        running = (torch.tensor(t, dtype=torch.float64) for t in (mean, var))
        y = torch.nn.functional.batch_norm(x.movedim(-1, 1), *running, weight, bias, training)
        return (y.movedim(1, -1) + torch.tensor(residual)).clamp(0, 2)

    y = backend.batch_norm_nhwc(x, mean, var, weight, bias, residual=residual, clip=(0, 2))
    gradients = backend.batch_norm_nhwc_backward(
        g, x, mean, var, weight, y=y, clip=(0, 2), training=training
    )
    assert_all_rounded([y, *gradients], differentiate(torch, oracle, g, x, weight, bias), dtype)


def test_no_gradient_passes_a_limit_that_the_type_rounds(backend, dtype):
    x, one, zero = np.array([[0], [0.5], [1]], dtype), np.ones(1, dtype), np.zeros(1, dtype)
    options = {"clip": (0.1, 0.7), "eps": 0.0}
    y = backend.batch_norm_nhwc(x, zero, one, one, zero, **options)
    assert_exact(y.ravel(), np.array([0.1, 0.5, 0.7], dtype))
    dy = np.array([[NAN], [3], [INF]], dtype)
    results = backend.batch_norm_nhwc_backward(
        dy, x, zero, one, one, y=y, training=False, **options
    )
    assert_all_exact(results, [[[0], [3], [0]], [1.5], [3]])


def test_batch_norm_may_overwrite_an_input_that_is_also_its_residual(backend, dtype):
    x, one = counting(0, (3, 1), dtype), np.ones(1, dtype)
    backend.batch_norm_nhwc(x, one, one, 2 * one, one, residual=x, eps=0.0, out=x)
    assert_exact(x.ravel(), [-1, 2, 5])


@pytest.mark.parametrize(
    ("op", "changes", "words"),
    [
        ("pack_filters", {"w": np.ones((2, 3, 3))}, ["(2, 3, 3)"]),
        ("packed_linear", {"x": np.ones(3)}, ["(rows, terms)"]),
        ("packed_linear", {"filters": 1000}, ["filters=1000"]),
        ("conv2d_nhwc", {"x": np.ones((4, 5, 3))}, ["(N, H, W, C)"]),
        ("conv2d_nhwc", {"x": np.ones((2, 3, 4, 5))}, ["5 channels", "expects 3"]),
        ("conv2d_nhwc", {"w": np.ones((1, 3, 3, 3, 16)), "filters": None}, ["packed", "filters"]),
        ("conv2d_nhwc", {"w": np.ones((2, 3, 3, 3, 16))}, ["filters=4"]),
        ("conv2d_nhwc", {"w": np.ones((1, 3, 3, 3, 8))}, ["filters=4", "16"]),
        ("conv2d_nhwc", {"filters": 3}, ["filters=3", "(4, 3, 3, 3)"]),
        ("conv2d_nhwc", {"residual": np.ones(4)}, ["residual", "(2, 2, 3, 4)"]),
        ("conv2d_nhwc", {"clip": (1, 1)}, ["low < high"]),
        ("conv2d_nhwc", {"clip": (0, NAN)}, ["low < high"]),
        ("conv2d_nhwc", {"clip": (0, 1, 2)}, ["clip", "3 entries"]),
        ("conv2d_nhwc_backward_input", {"w": np.ones((1, 3, 3, 3, 16))}, ["w"]),
        ("winograd_conv2d", {"w": np.ones((4, 3, 3, 5))}, ["3x5", "3x3 or 5x5"]),
        ("winograd_conv2d_backward_input", {"w": np.ones((4, 3, 1, 1))}, ["1x1"]),
        ("winograd_conv2d_backward_filter", {"filter_shape": (4, 3, 4, 4)}, ["4x4"]),
        ("batch_norm_nhwc", {"x": np.ones(3)}, ["(N, *spatial, C)"]),
        ("batch_norm_nhwc", {"mean": np.ones(5)}, ["mean", "(3,)"]),
        ("batch_norm_nhwc_backward", {"y": None}, ["y", "clip"]),
        ("batch_norm_nhwc_backward", {"clip": None}, ["y", "clip"]),
    ],
)
def test_refusals(backend, op, changes, words):
    assert_refused(backend, op, with_out(op) | changes, ValueError, *words)
