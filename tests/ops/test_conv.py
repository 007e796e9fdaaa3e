import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nativenn
from tests.bounds import LONG_SUM, assert_exact, assert_rounded
from tests.ops.examples import REFERENCE
from tests.ops.helpers import (
    NAN,
    assert_adjoint,
    assert_all_exact,
    assert_gradient,
    counting,
    differentiate,
    generators,
    geometries,
    integers,
    padded,
    row,
    three_passes,
)

# The batch, the groups, and each group's channels and filters.
widths = st.tuples(st.integers(1, 2), st.integers(1, 3), st.integers(1, 3), st.integers(1, 3))
images = geometries().filter(lambda geometry: len(geometry[0]) == 2)


def problem(geometry, widths, dtype, rng):
    """Return an input, filters and the keywords of their convolution."""
    (size, kernel, keywords, _), (n, groups, c, f) = geometry, widths
    x, w = (n, groups * c, *size), (groups * f, c, *kernel)
    return integers(rng, x, dtype), integers(rng, w, dtype), {**keywords, "groups": groups}


def assert_matches_pytorch(backend, torch, x, w, keywords, pairs):
    def oracle(x, w):
        conv = getattr(torch, f"conv{x.ndim - 2}d")
        return conv(padded(torch, x, pairs), w, **{**keywords, "padding": 0})

    g, results = three_passes(backend, x, w, keywords)
    assert_all_exact(results, differentiate(torch, oracle, g, x, w))


def test_known_columns(backend, dtype):
    first = np.array([[0, 1, 3, 4], [1, 2, 4, 5], [3, 4, 6, 7], [4, 5, 7, 8]])
    assert_exact(backend.im2col(counting(0, (1, 2, 3, 3), dtype), 2), [[*first, *(first + 9)]])


def test_each_axis_has_its_own_padding(backend, dtype):
    columns = backend.im2col(counting(1, (1, 1, 3, 3), dtype), 2, padding=(0, 1))
    assert columns.shape == (1, 4, 8)
    assert_exact(columns[0, :, 0], [0, 1, 0, 4])


def test_each_input_channel_has_its_own_filter(backend, dtype):
    x, w = counting(1, (1, 2, 1, 3), dtype), np.array([[[[1, 10]], [[100, 1000]]]], dtype)
    assert_exact(backend.conv2d_forward(x, w), row([5421, 6532]))


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({}, [21, 32, 43, 54, 5]),
        ({"dilation": 3}, [30, 41, 52, 3, 4]),
        ({"stride": 2}, [21, 43, 5]),
    ],
)
def test_same_padding_with_an_even_kernel(backend, dtype, keywords, expected):
    x, w = row([1, 2, 3, 4, 5], dtype), row([1, 10], dtype)
    assert_exact(backend.conv2d_forward(x, w, padding="same", **keywords), row(expected))


@pytest.mark.parametrize(("p", "expected"), [(0, [1, 10, 102, 20, 200]), (1, [10, 102, 20, 200])])
def test_transposed_convolution_is_cropped_rightly(backend, dtype, p, expected):
    dy, w, expected = row([1, 2], dtype), row([1, 10, 100], dtype), row(expected)
    result = backend.conv2d_backward_input(dy, w, expected.shape, stride=2, padding=(0, p))
    assert_exact(result, expected)


def test_empty_batch_has_a_zero_filter_gradient(backend, dtype):
    x, w = np.ones((0, 2, 1, 5), dtype), np.full((3, 2, 1, 2), NAN, dtype)
    y = backend.conv2d_forward(x, w)
    assert y.shape == (0, 3, 1, 4)
    assert_exact(backend.conv2d_backward_filter(x, y, w.shape, out=w), np.zeros(w.shape))


def test_no_channels_leave_the_bias_and_no_filters_a_zero_gradient(backend, dtype):
    x, bias = np.ones((1, 0, 1, 3), dtype), np.array([-1, 2], dtype)
    y = backend.conv2d_forward(x, np.ones((2, 0, 1, 2), dtype), bias=bias, activation="relu")
    assert_exact(y, [[[[0, 0]], [[2, 2]]]])
    dx = np.full((1, 2, 1, 4), NAN, dtype)
    backend.conv2d_backward_input(x, np.ones((0, 2, 1, 2), dtype), dx.shape, out=dx)
    assert_exact(dx, np.zeros(dx.shape))


@given(geometry=geometries(), widths=widths, rng=generators)
def test_passes_match_the_reference_and_are_adjoint(backend, dtype, geometry, widths, rng):
    x, w, keywords = problem(geometry, widths, dtype, rng)
    g, (y, dx, dw) = three_passes(backend, x, w, keywords)
    assert_all_exact([y, dx, dw], three_passes(REFERENCE, x, w, keywords)[1])
    assert_adjoint(y, g, x, dx)
    assert_adjoint(y, g, w, dw)


@given(geometry=geometries(), widths=widths, rng=generators)
def test_passes_match_pytorch(backend, torch, geometry, widths, rng):
    assert_matches_pytorch(backend, torch, *problem(geometry, widths, "f8", rng), geometry[3])


@pytest.mark.parametrize("name", ["numpy", "native"])
@pytest.mark.parametrize(
    ("x", "w", "stride", "pad"),
    [
        ((5, 1, 28, 28), (8, 1, 3, 3), 1, 0),
        ((37, 17, 14, 14), (35, 17, 5, 5), 1, 2),
        ((2, 3, 45, 51), (18, 3, 7, 7), 2, 3),
        ((3, 70, 9, 9), (33, 70, 1, 1), 1, 0),
        ((2, 19, 20, 37), (19, 1, 3, 3), 1, 1),
        ((1, 2, 13, 40), (2, 2, 12, 12), 1, 1),
        ((2, 18, 7, 9, 19), (10, 9, 3, 3, 3), 2, 1),
    ],
)
def test_layer_sized_passes_match_pytorch(name, torch, x, w, stride, pad, dtype, rng):
    keywords = {"stride": stride, "padding": pad, "groups": x[1] // w[1]}
    x, w, pairs = integers(rng, x, dtype), integers(rng, w, dtype), [(pad, pad)] * (len(x) - 2)
    assert_matches_pytorch(nativenn.get_backend(name), torch, x, w, keywords, pairs)


@given(geometry=geometries(), widths=widths, rng=generators)
def test_bias_and_activation_are_fused_rightly(backend, geometry, widths, rng):
    x, w, keywords = problem(geometry, widths, "float32", rng)
    forward, bias = getattr(backend, f"conv{x.ndim - 2}d_forward"), integers(rng, len(w), "float32")
    plain = forward(x, w, **keywords)
    shifted = (plain.swapaxes(1, -1) + bias).swapaxes(1, -1)
    assert_exact(forward(x, w, bias=bias, **keywords), shifted)
    assert_exact(forward(x, w, activation="relu", **keywords), plain.clip(0))
    assert_exact(forward(x, w, bias=bias, activation="relu", **keywords), shifted.clip(0))


def test_gradients_along_random_directions(backend, rng):
    x, w = rng.normal(size=(2, 4, 5, 6)), rng.normal(size=(6, 2, 2, 3))
    options = {"groups": 2, "stride": (2, 1), "padding": "same", "dilation": (1, 2)}
    assert_gradient(
        lambda x: backend.conv2d_forward(x, w, **options),
        lambda g: backend.conv2d_backward_input(g, w, x.shape, **options),
        x,
        rng,
    )
    assert_gradient(
        lambda w: backend.conv2d_forward(x, w, **options),
        lambda g: backend.conv2d_backward_filter(x, g, w.shape, **options),
        w,
        rng,
    )


@given(geometry=images, widths=widths, rng=generators)
def test_columns_make_a_convolution_and_col2im_is_adjoint(backend, dtype, geometry, widths, rng):
    x, w, _ = problem(geometry, (widths[0], 1, *widths[2:]), dtype, rng)
    _, kernel, keywords, _ = geometry
    columns, y = backend.im2col(x, kernel, **keywords), REFERENCE.conv2d_forward(x, w, **keywords)
    assert_exact(w.reshape(len(w), -1) @ columns, y.reshape(len(x), len(w), -1))
    g = integers(rng, columns.shape, dtype)
    assert_adjoint(columns, g, x, backend.col2im(g, x.shape, kernel, **keywords))


@given(geometry=images, rng=generators)
def test_columns_match_pytorch(backend, torch, geometry, rng):
    size, kernel, keywords, pairs = geometry
    x, unfold = integers(rng, (2, 2, *size)), torch.nn.Unfold(kernel, **{**keywords, "padding": 0})
    columns = backend.im2col(x, kernel, **keywords)
    g = integers(rng, columns.shape)
    expected = differentiate(torch, lambda x: unfold(padded(torch, x, pairs)), g, x)
    assert_all_exact([columns, backend.col2im(g, x.shape, kernel, **keywords)], expected)


@pytest.mark.parametrize("shape", [(2**10, 1, 8, 16), (1, 1, 256, 512), (2**16, 1, 1, 2)])
def test_filter_gradient_does_not_drift(backend, shape):
    x = np.full(shape, 0.1, "float32")
    dw = backend.conv2d_backward_filter(x, np.ones_like(x), (1, 1, 1, 1))
    assert_rounded(dw, row([2**17 * x.item(0)]), units=LONG_SUM)


def test_sums_over_many_channels_do_not_drift(backend):
    x = np.full((1, 2**16, 1, 1), 0.1, "float32")
    ones, expected = np.ones_like(x), row([2**16 * x.item(0)])
    assert_rounded(backend.conv2d_forward(x, ones), expected, units=LONG_SUM)
    dx = backend.conv2d_backward_input(x, ones.swapaxes(0, 1), expected.shape)
    assert_rounded(dx, expected, units=LONG_SUM)


@pytest.mark.parametrize(
    ("x", "w", "keywords", "message"),
    [
        ((1, 1, 1, 5), (1, 1, 1, 2), {"stride": 0}, "stride is 0, but must be at least 1"),
        ((1, 1, 1, 5), (1, 1, 1, 2), {"groups": 0}, "groups is 0, but must be at least 1"),
        ((1, 1, 1, 5), (1, 1, 1, 2), {"dilation": 0}, "dilation is 0"),
        ((1, 1, 1, 5), (1, 1, 1, 2), {"padding": -1}, "padding is -1"),
        ((1, 1, 1, 5), (1, 1, 1, 2), {"padding": "full"}, "'full', but must be one of"),
        ((1, 1, 1, 5), (1, 1, 1, 2), {"stride": (1, 1, 1)}, "3 entries, but needs 2"),
        ((1, 1, 1, 5), (1, 1, 1, 2), {"stride": 2**31}, "must be at most 2147483647"),
        ((1, 1, 1, 5), (1, 1, 1, 2), {"padding": 2**31 - 1}, "too large"),
        ((1, 1, 1, 2), (1, 1, 1, 3), {"stride": 2}, "spans 3 along spatial axis 1"),
        ((1, 1, 1, 2), (1, 1, 1, 0), {}, "kernel size is 0"),
        ((1, 1, 0, 2), (1, 1, 1, 1), {"padding": 1}, "no length may be 0"),
        ((1, 3, 5, 5), (8, 4, 3, 3), {}, r"x has 3 channels, but w .* groups=1 expects 4"),
        ((1, 4, 5, 5), (3, 2, 3, 3), {"groups": 2}, "3 filters; groups=2 must divide"),
        ((3, 5, 5), (8, 3, 3, 3), {}, r"must be \(N, C, H, W\)"),
    ],
)
def test_refusals(backend, x, w, keywords, message):
    with pytest.raises(ValueError, match=f"^conv2d_forward: .*{message}"):
        backend.conv2d_forward(np.ones(x), np.ones(w), **keywords)
