import numpy as np
import pytest

from tests.bounds import LONG_SUM, PRINTED, assert_exact, assert_rounded, assert_within
from tests.ops.helpers import assert_all_rounded, differentiate


def test_variance_does_not_cancel(backend, dtype):
    x, ones = np.array([[30000, 30002, 30007]], dtype), np.ones(3, dtype)
    expected = [[-1.019049, -0.339683, 1.358732]]
    assert_within(backend.layer_norm(x, ones, 0 * ones), expected, PRINTED)
    assert_within(backend.group_norm(x, ones, 0 * ones, 1), expected, PRINTED)


def test_eps_is_inside_the_root(backend, dtype):
    x = np.array([0.003, 0.004], dtype)
    assert_within(backend.rms_norm(x, np.ones(2, dtype)), [0.632456, 0.843274], PRINTED)


def test_groups_are_neighbouring_channels_with_a_weight_each(backend, dtype):
    x, weight = np.array([[1, 3, 10, 30]], dtype), np.array([1, 2, 3, 4], dtype)
    assert_rounded(backend.group_norm(x, weight, 0 * weight, 2, eps=0), [[-1, 2, -3, 4]])


def test_constant_set_gives_the_bias(backend, dtype):
    x, (weight, bias) = np.full((2, 3), 4096, dtype), np.array([[1, 2, 3], [4, 5, 6]], dtype)
    assert_exact(backend.layer_norm(x, weight, bias), [bias, bias])


def test_sums_over_many_rows_do_not_drift(backend):
    x = np.resize(np.array([-1, 1], "float32"), (2**15, 2))
    dy, total = np.full_like(x, 0.1), 2**15 * float(np.float32(0.1))
    _, dweight, dbias = backend.layer_norm_backward(dy, x, np.ones(2, "float32"), eps=0)
    assert_rounded([dweight, dbias], [[-total, total], [total, total]], units=LONG_SUM)


@pytest.mark.parametrize("shape", [(5, 6), (2, 6, 33), (2, 4, 3, 17)])
@pytest.mark.parametrize("op", ["layer_norm", "rms_norm", "group_norm"])
def test_both_passes_match_pytorch(backend, torch, op, shape, dtype, rng):
    x, g = rng.normal(size=(2, *shape)).astype(dtype)
    groups = [2] * (op == "group_norm")
    vectors = rng.normal(size=(2 - (op == "rms_norm"), shape[1 if groups else -1])).astype(dtype)

    def oracle(x, *vectors):
        return getattr(torch.nn.functional, op)(x, *groups or [shape[-1:]], *vectors, eps=0.01)

    y = getattr(backend, op)(x, *vectors, *groups, eps=0.01)
    gradients = getattr(backend, f"{op}_backward")(g, x, vectors[0], *groups, eps=0.01)
    assert_all_rounded([y, *gradients], differentiate(torch, oracle, g, x, *vectors), dtype)


def test_refusals(backend):
    x, three = np.ones((2, 3)), np.ones(3)
    with pytest.raises(ValueError, match="needs an axis to normalise"):
        backend.rms_norm(np.ones(()), three)
    with pytest.raises(ValueError, match=r"bias has shape \(2,\), .* the last axis of x"):
        backend.layer_norm(x, three, np.ones(2))
    with pytest.raises(ValueError, match=r"eps is -1\.0"):
        backend.layer_norm_backward(x, x, three, eps=-1)
    with pytest.raises(ValueError, match=r"must be \(N, C, \*spatial\)"):
        backend.group_norm(three, three, three, 1)
    with pytest.raises(ValueError, match="groups is 2, but must divide the 3 channels"):
        backend.group_norm_backward(x, x, three, 2)
