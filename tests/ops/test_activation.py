from functools import partial

import numpy as np
import pytest

from tests.bounds import LONG_SUM, PRINTED, assert_exact, assert_rounded, assert_within
from tests.ops.helpers import (
    INF,
    LENGTHS,
    NAN,
    assert_all_rounded,
    assert_gradient,
    counting,
    differentiate,
)

FUNCTIONS = [(name, {}) for name in ("sigmoid", "relu", "tanh")] + [
    (name, {"axis": axis}) for name in ("softmax", "log_softmax") for axis in (0, 1, -1)
]
every_function = pytest.mark.parametrize(("name", "axis"), FUNCTIONS, ids=str)


def passes(backend, name, axis):
    return (partial(getattr(backend, op), **axis) for op in (name, f"{name}_grad"))


def test_known_softmax(backend, dtype):
    expected = [[0.09003057, 0.24472847, 0.66524096]] * 3
    assert_within(backend.softmax(counting(1, (3, 3), dtype)), expected, PRINTED)


@pytest.mark.parametrize("axis", [0, 1])
def test_softmax_at_the_extremes(backend, dtype, axis):
    cases = [
        ([-INF, 0, 0], [0, 0.5, 0.5]),
        ([1000, 1000, -1000], [0.5, 0.5, 0]),
        ([-1000, -INF, -1000], [0.5, 0, 0.5]),
        ([-INF, -INF, -INF], [NAN] * 3),
        ([0, INF, 0], [NAN] * 3),
        ([0, 0, NAN], [NAN] * 3),
    ]
    for length in LENGTHS[2:]:
        x, expected = np.full((6, length), -INF, dtype), np.zeros((6, length))
        expected[3:] = NAN
        x[:, -3:], expected[:, -3:] = zip(*cases, strict=True)
        if axis == 0:
            x, expected = x.T.copy(), expected.T
        assert_exact(backend.softmax(x, axis=axis), expected)
        assert_rounded(np.exp(backend.log_softmax(x, axis=axis)), expected)


def test_log_softmax_is_finite_where_softmax_underflows(backend, dtype):
    assert_exact(backend.log_softmax(np.array([1000, -1000, -INF], dtype)), [0, -2000, -INF])


def test_known_answers_at_the_ends_of_the_range(backend, dtype):
    z = backend.sigmoid(np.array([-INF, -18, 100, NAN, INF], dtype))
    assert_within(z, [0, 1.522998e-8, 1, NAN, 1], [0, PRINTED * 1e-8, 0, 0, 0])
    z = backend.tanh(np.array([1e-6, 50, -INF, NAN], dtype))
    assert_within(z, [1e-6, 1, -1, NAN], [PRINTED * 1e-6, 0, 0, 0])


def test_sigmoid_and_tanh_keep_their_relative_accuracy_and_range(backend, dtype):
    sizes = np.concatenate([np.geomspace(1e-30, 1e30, 301), np.linspace(0, 120, 601), [700, 750]])
    x = np.concatenate([sizes, -sizes]).astype(dtype)
    with np.errstate(over="ignore"):
        assert_rounded(backend.sigmoid(x), 1 / (1 + np.exp(-x.astype("f8"))))
    assert_rounded(backend.tanh(x), np.tanh(x.astype("f8")))
    assert 0 <= backend.sigmoid(x).min() <= backend.sigmoid(x).max() <= 1
    assert abs(backend.tanh(x)).max() <= 1


def test_relu_keeps_nan_and_its_gradient_selects(backend, dtype):
    for length in LENGTHS:
        x, y, z, d, dx = np.array(
            [
                np.resize(pattern, length)
                for pattern in (
                    [NAN, -INF, INF, -1],
                    [NAN, 0, INF, 0],
                    [NAN, 0, 0, 1, -1],
                    [2, NAN, INF, NAN, 3],
                    [2, 0, 0, NAN, 0],
                )
            ],
            dtype,
        )
        assert_exact(backend.relu(x), y)
        assert_exact(backend.relu_grad(z, d), dx)


@pytest.mark.parametrize("shape", [(1, 2**17), (1, 2**17, 2)])
def test_long_softmax_does_not_drift(backend, shape):
    x = np.full(shape, -2, "float32")
    x[:, 0] = 0
    powers = np.exp(x.astype("f8"))
    assert_rounded(backend.softmax(x, axis=1), powers / powers.sum(1), units=LONG_SUM)


@every_function
def test_gradient_along_random_directions(backend, name, axis, rng):
    forward, backward = passes(backend, name, axis)
    x = rng.normal(size=(3, 4, 9))
    assert_gradient(forward, partial(backward, forward(x)), x, rng)


@every_function
def test_both_passes_match_pytorch(backend, torch, name, axis, dtype, rng):
    forward, backward = passes(backend, name, axis)
    for length in LENGTHS:
        x, g = rng.normal(size=(2, 2, 3, length)).astype(dtype)
        expected = differentiate(torch, lambda t: getattr(torch, name)(t, *axis.values()), g, x)
        assert_all_rounded([forward(x), backward(forward(x), g)], expected, dtype)


@pytest.mark.parametrize("name", ["sigmoid", "relu", "tanh"])
def test_tensor_without_axes(backend, name, dtype):
    forward, backward = passes(backend, name, {})
    x = np.array([0.5], dtype)
    assert_exact(forward(x.reshape(())), forward(x)[0])
    assert_exact(backward(x.reshape(()), x.reshape(())), backward(x, x)[0])


@pytest.mark.parametrize(("shape", "axis"), [((), -1), ((2, 3), 2), ((2, 3), -3)])
def test_missing_axis_is_refused(backend, shape, axis):
    with pytest.raises(ValueError, match=f"^softmax: axis {axis} does not exist"):
        backend.softmax(np.ones(shape), axis=axis)
