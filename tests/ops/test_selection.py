"""`nonzero`, masks as indices, and `repeat`, beside NumPy."""

import numpy as np
import pytest

import nativenn
from nativenn import ops
from tests.bounds import assert_exact

X = np.arange(24.0).reshape(2, 3, 4)


@pytest.mark.parametrize(
    "x",
    [[0, 1, 2], [0.0, -0.0], [np.nan, 0, -np.inf], np.zeros((0, 3)), X % 5, X % 3 == 1, [[True]]],
)
def test_nonzero_is_numpys(x):
    found, expected = ops.nonzero(np.array(x)), np.nonzero(x)
    assert type(found) is tuple
    assert {t.dtype for t in found} == {np.dtype("int64")}
    assert_exact(found, expected)


MASKED = [
    lambda x: x[x > 7],
    lambda x: x[x > 99],
    lambda x: x[x[:, 0, 0] > 1],
    lambda x: x[x[..., 0] != 8],
    lambda x: x[:, x[0, :, 0] != 4],
    lambda x: x[..., abs(x[0] - 6) > 2],
    lambda x: x[..., x[0, :, 0] > 0, None, 1:],
    lambda x: x[1, None, :, x[0, 0] > 1],
    lambda x: x[0, x[0] > 5],
    lambda x: x[x.sum() > 0],
    lambda x: x[:, x.sum() < 0],
    lambda x: x[:, [True, False, True]],
    lambda x: x[X % 2 == 0],
    lambda x: x[True],
]


@pytest.mark.parametrize("f", MASKED)
def test_a_mask_picks_as_numpys_does_and_passes_gradients(f):
    assert_exact(nativenn.compile(f)(X), f(X))
    assert_exact(nativenn.compile(f)(X.astype("int32")), f(X))
    picked = np.isin(X, f(X))
    assert_exact(nativenn.grad(lambda x: ops.square(f(x)).sum())(X), 2 * X * picked)


@pytest.mark.parametrize("f", [lambda x: x[x[0] > 0], lambda x: x[:, x[..., 0] > 0]])
def test_a_mask_must_match_its_axes(f):
    with pytest.raises(IndexError, match="does not match"):
        nativenn.compile(f)(X)


@pytest.mark.parametrize(
    ("repeats", "axis"),
    [
        (2, None),
        (0, 1),
        (np.int32(3), -1),
        ([2], 0),
        (np.array(2), 2),
        ([0, 3, 1], 1),
        (np.array([0, 0, 0], "uint8"), -2),
        (np.array([True, False]), 0),
        (np.arange(24) % 3, None),
    ],
)
def test_repeat_is_numpys_and_adds_gradients(repeats, axis):
    expected = np.repeat(X, repeats, axis)
    assert_exact(ops.repeat(X, repeats, axis), expected)
    counts = np.bincount(expected.astype(int).ravel(), minlength=X.size).reshape(X.shape)
    assert_exact(nativenn.grad(lambda x: ops.repeat(x, repeats, axis).sum())(X), counts)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: ops.nonzero(np.array(1.0)), ValueError, "is a scalar"),
        (lambda: ops.repeat(X, -1), ValueError, "repeats"),
        (lambda: ops.repeat(X, np.array([2, -1]), 0), ValueError, "a count is -1"),
        (lambda: ops.repeat(X, np.array([1, 2]), 1), ValueError, "each of the 3 elements"),
        (lambda: ops.repeat(X, np.array([1.0, 2.0]), 0), TypeError, "must hold integers"),
    ],
)
def test_bad_arguments_are_named(call, kind, message):
    with pytest.raises(kind, match=message):
        call()
