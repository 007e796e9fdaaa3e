from functools import partial

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.bounds import LONG_SUM, assert_exact, assert_rounded
from tests.ops.examples import REFERENCE
from tests.ops.helpers import (
    INF,
    LENGTHS,
    NAN,
    assert_adjoint,
    assert_all_exact,
    assert_all_rounded,
    assert_gradient,
    differentiate,
    generators,
    geometries,
    integers,
    padded,
    row,
)


def poolings(dilated):
    """Draw a geometry whose keywords include ``ceil_mode``, and whose windows all hold input."""

    def with_mode(ceil_mode):
        drawn = geometries(dilated=dilated, overhang=ceil_mode)
        return drawn.map(lambda g: (g[0], g[1], {**g[2], "ceil_mode": ceil_mode}, g[3]))

    return st.booleans().flatmap(with_mode).filter(lambda g: all(map(all, window_contents(*g))))


def window_contents(size, kernel, keywords, pairs):
    """Say, for each axis and each window along it, whether the window holds any input."""
    dilation = keywords.get("dilation", [1] * len(size))
    axes = zip(size, kernel, keywords["stride"], dilation, pairs, strict=True)
    for n, k, s, d, (before, after) in axes:
        stop = n + after - d * (k - 1)
        starts = range(-before, stop + s - 1 if keywords["ceil_mode"] else stop, s)
        if keywords["ceil_mode"] and starts[-1] >= n:
            starts = starts[:-1]
        yield [any(0 <= start + t * d < n for t in range(k)) for start in starts]


def methods(backend, family, x, *suffixes, **keywords):
    names = (f"{family}_pool{x.ndim - 2}d{suffix}" for suffix in suffixes)
    return [partial(getattr(backend, name), **keywords) for name in names]


def max_passes(backend, x, kernel, keywords):
    """Return an upstream gradient, then the maxima, their indices and the input's gradient."""
    plain, indexed, backprop = methods(
        backend, "max", x, "", "_with_indices", "_backprop", kernel_size=kernel, **keywords
    )
    y, indices = indexed(x)
    g = integers(np.random.default_rng(0), y.shape, y.dtype)
    dx = backprop(g, x)
    assert_all_exact([plain(x), backprop(g, np.zeros_like(x), indices=indices)], [y, dx])
    return g, [y, indices, dx]


def avg_passes(backend, x, kernel, keywords):
    forward, backprop = methods(backend, "avg", x, "", "_backprop", kernel_size=kernel, **keywords)
    y = forward(x)
    g = integers(np.random.default_rng(0), y.shape, y.dtype)
    return g, [y, backprop(g, x.shape)]


def pytorch_pool(torch, family, x, geometry, value=0.0, **options):
    """Pool a padded copy, and drop the windows that start in the padding after the input."""
    _, kernel, keywords, pairs = geometry
    pool = getattr(torch.nn.functional, f"{family}_pool{x.ndim - 2}d")
    y = pool(padded(torch, x, pairs, value), kernel, **{**keywords, "padding": 0}, **options)
    return y[(..., *(slice(len(windows)) for windows in window_contents(*geometry)))]


def test_ceil_mode_adds_no_window_beyond_the_input(backend, dtype):
    x, options = row([1, 2, 3, 4, 5], dtype), {"padding": (0, 1), "ceil_mode": True}
    assert_exact(backend.max_pool2d(x, (1, 2), **options), row([1, 3, 5]))
    mean = backend.avg_pool2d(x, (1, 2), count_include_pad=False, **options)
    assert_exact(mean, row([1, 2.5, 4.5]))


@pytest.mark.parametrize(("counted", "expected"), [(True, [3, 9, 6]), (False, [4.5, 9, 12])])
def test_overhang_is_not_counted_in_an_average(backend, dtype, counted, expected):
    options = {"stride": 2, "padding": (0, 1), "ceil_mode": True, "count_include_pad": counted}
    assert_rounded(backend.avg_pool2d(row([3, 6, 9, 12], dtype), (1, 3), **options), row(expected))


@pytest.mark.parametrize(
    ("x", "maxima", "indices"),
    [
        ([1, 2, -INF, -INF], [2, -INF], [1, 2]),
        ([NAN, 1, 1, NAN, NAN, NAN], [NAN] * 3, [0, 3, 5]),
        ([7, 7, INF, INF, INF, NAN], [7, INF, NAN], [0, 2, 5]),
    ],
)
def test_known_winners(backend, dtype, x, maxima, indices):
    _, (y, found, _) = max_passes(backend, row(x, dtype), (1, 2), {})
    assert_all_exact([y, found], [row(maxima), row(indices)])


@pytest.mark.parametrize("value", [-5, -INF])
def test_padding_never_wins(backend, dtype, value):
    _, (y, found, _) = max_passes(backend, np.full((1, 1, 2, 2), value, dtype), 2, {"padding": 1})
    assert_all_exact([y[0, 0], found[0, 0]], [np.full((2, 2), value), [[0, 1], [2, 3]]])


def test_window_of_nothing_but_padding_is_refused(backend):
    with pytest.raises(ValueError, match=r"^max_pool2d: .* holds only padding"):
        backend.max_pool2d(row([5, 7]), (1, 2), stride=1, padding=(0, 1), dilation=3)
    with pytest.raises(ValueError, match=r"^avg_pool2d: .* holds only padding"):
        backend.avg_pool2d(row([5, 7]), 1, padding=1)


@given(geometry=geometries(), ceil_mode=st.booleans())
def test_exactly_such_windows_are_refused(backend, geometry, ceil_mode):
    size, kernel, keywords, pairs = geometry
    x, keywords = np.ones((1, 1, *size)), {**keywords, "ceil_mode": ceil_mode}
    (pool,) = methods(backend, "max", x, "", kernel_size=kernel, **keywords)
    contents = list(window_contents(size, kernel, keywords, pairs))
    if all(map(all, contents)):
        assert pool(x).shape[2:] == tuple(map(len, contents))
    else:
        with pytest.raises(ValueError, match="holds only padding"):
            pool(x)


def test_backprop_follows_any_indices_in_range(backend, dtype):
    x, dy = row([0, 0, 0, 0], dtype), row([1, 10], dtype)
    dx = backend.max_pool2d_backprop(dy, x, (1, 2), indices=row([3, 3], "uint8"))
    assert_exact(dx, row([0, 0, 0, 11]))
    for index in (-1, 4):
        with pytest.raises(ValueError, match=f"indices holds {index}, but .* only allow 0 to 3"):
            backend.max_pool2d_backprop(dy, x, (1, 2), indices=row([0, index], int))


@given(geometry=poolings(dilated=True), rng=generators)
def test_max_pooling_matches_the_reference_on_ties_and_nan(backend, dtype, geometry, rng):
    size, kernel, keywords, _ = geometry
    x = rng.choice([-INF, -2, -1, NAN], (2, 2, *size), p=[0.4, 0.3, 0.2, 0.1]).astype(dtype)
    _, (y, indices, dx) = max_passes(backend, x, kernel, keywords)
    assert_all_exact([y, indices, dx], max_passes(REFERENCE, x, kernel, keywords)[1])
    assert_exact(np.take_along_axis(x.reshape(4, -1), indices.reshape(4, -1), 1), y.reshape(4, -1))


@given(geometry=poolings(dilated=True), rng=generators)
def test_max_pooling_matches_pytorch(backend, torch, geometry, rng):
    x = integers(rng, (2, 2, *geometry[0])) - 5
    g, (y, _, dx) = max_passes(backend, x, *geometry[1:3])
    expected = differentiate(torch, lambda x: pytorch_pool(torch, "max", x, geometry, -INF), g, x)
    assert_all_exact([y, dx], expected)


@given(geometry=poolings(dilated=False), counted=st.booleans(), rng=generators)
def test_averages_match_the_reference_and_are_adjoint(backend, dtype, geometry, counted, rng):
    size, kernel, keywords, _ = geometry
    x, keywords = integers(rng, (2, 2, *size), dtype), {**keywords, "count_include_pad": counted}
    g, (y, dx) = avg_passes(backend, x, kernel, keywords)
    assert_all_rounded([y, dx], avg_passes(REFERENCE, x, kernel, keywords)[1], dtype)
    assert_adjoint(y, g, x, dx)


@given(geometry=poolings(dilated=False), counted=st.booleans(), rng=generators)
def test_averages_match_pytorch(backend, torch, geometry, counted, rng):
    size, kernel, keywords, pairs = geometry
    # PyTorch's 3-D average refuses a kernel that is longer than the padded input.
    assume(len(size) == 2 or all(np.add(size, np.sum(pairs, 1)) >= kernel))

    def oracle(x):
        share = 1 if counted else pytorch_pool(torch, "avg", torch.ones_like(x), geometry)
        return pytorch_pool(torch, "avg", x, geometry) / share

    x = rng.normal(size=(2, 2, *size))
    g, results = avg_passes(backend, x, kernel, {**keywords, "count_include_pad": counted})
    assert_all_rounded(results, differentiate(torch, oracle, g, x), "float64")


@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize(("k", "s", "p"), [(2, None, 0), (3, 2, 1), (3, 1, 1), (2, 2, 1)])
def test_usual_windows_match_pytorch_at_every_width(backend, torch, k, s, p, ceil_mode, dtype, rng):
    keywords, pools = {"stride": s, "padding": p, "ceil_mode": ceil_mode}, torch.nn.functional
    for width in LENGTHS[2:]:
        x = integers(rng, (1, 2, 5, width), dtype)
        g, results = avg_passes(backend, x, k, keywords)
        expected = differentiate(torch, lambda x: pools.avg_pool2d(x, k, **keywords), g, x)
        assert_all_rounded(results, expected, dtype)
        x[rng.random(x.shape) < 0.1] = NAN
        expected = pools.max_pool2d_with_indices(torch.tensor(x), k, **keywords)
        assert_all_exact(max_passes(backend, x, k, keywords)[1][:2], [t.numpy() for t in expected])


@pytest.mark.parametrize("family", ["max", "avg"])
@pytest.mark.parametrize("shape", [(2, 2, 5, 6), (1, 2, 4, 3, 6)])
def test_gradient_along_random_directions(backend, family, shape, rng):
    x, options = rng.normal(size=shape), {"stride": 2, "padding": 1, "ceil_mode": True}
    forward, backprop = methods(backend, family, x, "", "_backprop", kernel_size=3, **options)
    assert_gradient(forward, lambda g: backprop(g, x if family == "max" else shape), x, rng)


@pytest.mark.parametrize("size", [(256, 256), (1, 2**16), (2**16, 1)])
def test_long_average_does_not_drift(backend, size):
    x = np.full((1, 1, *size), 0.1, "float32")
    assert_rounded(backend.avg_pool2d(x, size), row([x.item(0)]), units=LONG_SUM)
