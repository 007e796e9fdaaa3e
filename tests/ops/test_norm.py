import numpy as np
import pytest

from tests.bounds import LONG_SUM, assert_exact, assert_rounded
from tests.ops.helpers import (
    INF,
    NAN,
    assert_all_exact,
    assert_all_rounded,
    assert_gradient,
    differentiate,
)

both_modes = pytest.mark.parametrize("training", [True, False])


def test_known_answer(backend, dtype):
    x, (weight, bias) = np.array([[1, 10], [5, 10]], dtype), np.array([[3, 1], [1, 7]], dtype)
    mean, var = backend.batch_moments(x)
    assert_all_exact([mean, var], [[3, 10], [4, 0]])
    assert_rounded(backend.batch_norm(x, mean, var, weight, bias, eps=12), [[-0.5, 7], [2.5, 7]])


def test_moments_of_nothing_and_of_infinity(backend, dtype):
    assert np.isnan(backend.batch_moments(np.ones((0, 2, 3), dtype))).all()
    x = np.array([[INF, INF, 1], [1, -INF, 1]], dtype)
    assert_exact(backend.batch_moments(x), [[INF, NAN, 1], [NAN, NAN, 0]])


@pytest.mark.parametrize("shape", [(64, 2), (4, 2, 16)])
def test_large_mean_costs_no_digits(backend, dtype, shape, rng):
    # The offset leaves three bits for the signs, which sum to zero in each channel.
    offset = 0.125 / np.finfo(dtype).eps
    signs = np.moveaxis(np.resize([1, -1], (2, shape[0], *shape[2:])), 0, 1).astype(dtype)
    x, dy = signs + offset, rng.normal(size=shape).astype(dtype)
    mean, var = backend.batch_moments(x)
    assert_exact(mean, [offset] * 2)
    assert_rounded(var, [1, 1])
    weight, zeros = np.array([0.3, -0.7], dtype), np.zeros(2, dtype)
    for op, before, after in [("batch_norm", (), (zeros,)), ("batch_norm_backward", (dy,), ())]:
        far = getattr(backend, op)(*before, x, mean, var, weight, *after)
        near = getattr(backend, op)(*before, signs, zeros, var, weight, *after)
        assert_all_rounded(far, near, dtype)


@pytest.mark.parametrize("shape", [(2**17, 1), (1, 1, 2**17)])
def test_long_sums_do_not_drift(backend, shape):
    tenth, ones = np.float32(0.1), np.ones(1, "float32")
    x = np.resize(np.array([0, 2 * tenth], "float32"), shape)
    mean, var = backend.batch_moments(x)
    assert_rounded([mean[0], var[0]], [tenth, float(tenth) ** 2], units=LONG_SUM)
    _, dweight, dbias = backend.batch_norm_backward(x, x, 0 * ones, ones, ones, eps=0)
    expected = [2**18 * float(tenth) ** 2, 2**17 * float(tenth)]
    assert_rounded([dweight[0], dbias[0]], expected, units=LONG_SUM)


@both_modes
@pytest.mark.parametrize("shape", [(9, 17), (2, 3, 33), (3, 2, 4, 5), (1, 2, 3, 2, 3)])
def test_both_passes_match_pytorch(backend, torch, shape, training, dtype, rng):
    x, g = rng.normal(size=(2, *shape)).astype(dtype)
    mean, var, weight, bias = rng.uniform(0.5, 1.5, (4, shape[1])).astype(dtype)
    fixed = [None if training else torch.tensor(t, dtype=torch.float64) for t in (mean, var)]

    def oracle(x, weight, bias):
        return torch.nn.functional.batch_norm(x, *fixed, weight, bias, training, eps=0.01)

    if training:
        mean, var = backend.batch_moments(x)
    y = backend.batch_norm(x, mean, var, weight, bias, eps=0.01)
    gradients = backend.batch_norm_backward(g, x, mean, var, weight, eps=0.01, training=training)
    assert_all_rounded([y, *gradients], differentiate(torch, oracle, g, x, weight, bias), dtype)


@both_modes
@pytest.mark.parametrize("which", range(3))
def test_gradients_along_random_directions(backend, training, which, rng):
    x, weight, _ = leaves = [rng.normal(size=shape) for shape in [(3, 2, 5), 2, 2]]
    moments = backend.batch_moments(x)

    def forward(leaf):
        x, weight, bias = [*leaves[:which], leaf, *leaves[which + 1 :]]
        stats = backend.batch_moments(x) if training else moments
        return backend.batch_norm(x, *stats, weight, bias)

    def backward(g):
        return backend.batch_norm_backward(g, x, *moments, weight, training=training)[which]

    assert_gradient(forward, backward, leaves[which], rng)


def test_refusals(backend):
    x, three = np.ones((2, 3)), np.ones(3)
    with pytest.raises(ValueError, match=r"must be \(N, C, \*spatial\)"):
        backend.batch_moments(three)
    with pytest.raises(ValueError, match=r"var has shape \(2,\), .* the channels of x"):
        backend.batch_norm(x, three, np.ones(2), three, three)
    with pytest.raises(ValueError, match=r"eps is -1\.0"):
        backend.batch_norm(x, three, three, three, three, eps=-1)
    with pytest.raises(ValueError, match="out has 1 tensors, but the result has 2"):
        backend.batch_moments(x, out=(three,))
