"""`update_slice` and attention's `key_lengths`, of which a cache is made."""

import numpy as np
import pytest

import nativenn
from nativenn import ops
from nativenn.backends.native import NativeBackend
from nativenn.backends.numpy import NumpyBackend
from nativenn.traits import Attention, Slice
from tests.bounds import assert_exact, assert_within
from tests.graph.backends import Decomposing
from tests.nn.support import SAME_FORMULA


def without(names):
    """Return a backend like ``numpy`` that lacks some optional hooks."""
    bases = [
        type(base.__name__, base.__bases__, {k: v for k, v in vars(base).items() if k not in names})
        if issubclass(base, (Attention, Slice))
        else base
        for base in NumpyBackend.__bases__
    ]
    return type("Released", tuple(bases), {"name": "released"})()


@pytest.fixture(params=["reference", "numpy", "native", "released", "decomposing"])
def any_backend(request):
    if request.param == "released":
        return without({"_update_slice", "_ragged_attention", "_abc_impl"})
    return Decomposing() if request.param == "decomposing" else request.param


@pytest.mark.parametrize(("start", "count"), [(0, 2), (3, 2), (0, 5), (5, 0)])
def test_an_update_and_its_gradients(any_backend, start, count, rng):
    x, dy = rng.normal(size=(2, 2, 5, 3))
    values, part = rng.normal(size=(2, count, 3)), np.s_[:, start : start + count]

    def f(x, values, start):
        def score(x, values):
            return ops.sum(ops.update_slice(x, values, start, -2) * dy)

        return ops.update_slice(x, values, start, 1), *nativenn.grad(score, (0, 1))(x, values)

    before = x.copy()
    y, dx, dvalues = nativenn.compile(f, backend=any_backend)(x, values, np.array(start))
    assert_exact(x, before)
    assert_exact(dvalues, dy[part])
    x[part], dy[part] = values, 0
    assert_exact(y, x)
    assert_exact(dx, dy)


def test_an_update_leaves_a_value_that_is_read_later():
    def f(x):
        doubled = x * 2
        return ops.update_slice(ops.update_slice(doubled, [7.0], 1), [8.0], 2) + doubled

    assert_exact(nativenn.compile(f)(np.arange(4.0)), [0, 9, 12, 12])


def test_integers_and_booleans_are_updated():
    assert_exact(ops.update_slice(np.arange(4), np.array([9, 8]), 1), [0, 9, 8, 3])
    assert_exact(ops.update_slice(np.zeros(3, bool), np.ones(1, bool), 2), [False, False, True])


@pytest.mark.parametrize(
    ("values", "start", "error", "message"),
    [
        ((2, 2), 4, IndexError, "start 4 is out of range .* 0 to 3"),
        ((2, 2), -1, IndexError, "start -1 is out of range"),
        ((2, 2), 1.0, TypeError, "start is float.*must be an integer"),
        ((2, 2), [1, 2], ValueError, r"start has shape \(2,\)"),
        ((2, 6), 0, ValueError, r"values has shape \(2, 6\)"),
        ((1, 2), 0, ValueError, r"values has shape \(1, 2\)"),
        ((2,), 0, ValueError, r"values has shape \(2,\)"),
    ],
)
def test_an_update_that_does_not_fit_is_refused(values, start, error, message):
    with pytest.raises(error, match=message):
        ops.update_slice(np.ones((2, 5)), np.ones(values), start, 1)


def with_gradients(q, k, v, mask, **options):
    def score(q, k, v, mask):
        return ops.sum(ops.sin(ops.attention(q, k, v, mask=mask, **options)))

    grads = nativenn.grad(score, (0, 1, 2, 3))(q, k, v, mask)
    return ops.attention(q, k, v, mask=mask, **options), *grads


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("queries", [1, 3])
def test_key_lengths_equal_cutting_each_sample(any_backend, causal, queries, rng):
    lengths = np.array([5, 2, 0])
    q, mask = rng.normal(size=(3, 4, queries, 2)), rng.normal(size=(3, 1, queries, 6))
    k, v = rng.normal(size=(2, 3, 2, 6, 2))
    for n, length in enumerate(lengths):
        k[n, :, length:] = v[n, :, length:] = np.nan

    def f(*tensors):
        return with_gradients(*tensors[:4], causal=causal, key_lengths=tensors[4])

    results = nativenn.compile(f, backend=any_backend)(q, k, v, mask, lengths)
    plain = nativenn.compile(lambda *tensors: with_gradients(*tensors, causal=causal))
    for n, length in enumerate(lengths):
        sample = slice(n, n + 1)
        cut = k[sample, :, :length], v[sample, :, :length], mask[sample, ..., :length]
        for actual, part in zip(results, plain(q[sample], *cut), strict=True):
            expected = np.zeros(actual[sample].shape)
            expected[tuple(map(slice, part.shape))] = part
            assert_within(actual[sample], expected, SAME_FORMULA)


def test_a_users_attention_runs_where_there_are_key_lengths():
    class Mine(NativeBackend):
        def _attention(self, y, *rest):
            super()._attention(y, *rest)
            y += 100

    v = np.array([2.0, 4, np.nan]).reshape(1, 1, 3, 1)
    attend = nativenn.compile(
        lambda v: ops.attention(v[:, :, :1] * 0, v, v, key_lengths=[2]), backend=Mine()
    )
    assert_exact(attend(v).ravel(), [103])


@pytest.mark.parametrize(
    ("lengths", "error", "message"),
    [
        ([4, 1], IndexError, "key length 4 is out of range for a k of 3 keys"),
        ([-1, 1], IndexError, "key length -1"),
        ([1], ValueError, r"key_lengths has shape \(1,\), but must have \(2,\)"),
        ([1.0, 1.0], TypeError, "must be integers"),
    ],
)
def test_wrong_key_lengths_are_refused(lengths, error, message):
    x = np.ones((2, 1, 3, 4))
    with pytest.raises(error, match=message):
        ops.attention(x, x, x, key_lengths=lengths)
