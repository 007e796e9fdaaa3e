import math

import numpy as np
import pytest

from tests.bounds import LONG_SUM, assert_exact, assert_rounded
from tests.ops.helpers import (
    INF,
    LENGTHS,
    NAN,
    assert_all_rounded,
    assert_gradient,
    differentiate,
    integers,
)


def loss_and_gradient(backend, logits, labels):
    grad = np.full_like(logits, NAN)
    return backend.cross_entropy(logits, labels, grad=grad), grad


def test_squared_error_at_every_length(backend, dtype, rng):
    for shape in [(), *LENGTHS]:
        a, b = integers(rng, shape, dtype), integers(rng, shape, dtype)
        assert_exact(backend.scaled_diff(a, b, 0.5), (a - b) / 2)
        assert_exact(backend.scaled_square_diff(a, b, 0.5), (a - b) ** 2 / 2)
        assert_rounded(backend.mse(a, b), np.mean((a - b) ** 2, dtype="f8"), dtype=dtype)


def test_scaled_diff_is_the_gradient_of_mse(backend, rng):
    a, b = rng.normal(size=(2, 3, 5))
    assert_gradient(
        lambda a: backend.mse(a, b), lambda g: backend.scaled_diff(a, b, 2 * g / a.size), a, rng
    )


def test_mean_over_nothing_is_nan(backend, dtype):
    nothing = np.ones((0, 3), dtype)
    assert math.isnan(backend.mse(nothing, nothing))
    assert math.isnan(backend.cross_entropy(nothing, np.ones(0, int), grad=nothing.copy()))


def test_long_means_do_not_drift(backend):
    a = np.full(2**17, 0.1, "float32")
    assert_rounded(backend.mse(a, 0 * a), a.item(0) ** 2, units=LONG_SUM, dtype="float32")
    loss = backend.cross_entropy(a.reshape(-1, 2), np.zeros(2**16, int))
    assert_rounded(loss, math.log(2), units=LONG_SUM, dtype="float32")


@pytest.mark.parametrize("spatial", [(), (5,), (2, 3), (2, 1, 9)])
def test_cross_entropy_matches_pytorch(backend, torch, spatial, dtype, rng):
    for classes in LENGTHS:
        logits = rng.normal(size=(3, classes, *spatial)).astype(dtype)
        labels = rng.integers(classes, size=(3, *spatial))
        loss = torch.nn.CrossEntropyLoss()
        expected = differentiate(
            torch, lambda t, y=labels, f=loss: f(t, torch.tensor(y)), 1, logits
        )
        assert_all_rounded(loss_and_gradient(backend, logits, labels), expected, dtype)
        assert_rounded(backend.cross_entropy(logits, labels), expected[0], dtype=dtype)


def test_cross_entropy_gradient_along_random_directions(backend, rng):
    logits, labels = rng.normal(size=(3, 4, 5)), rng.integers(4, size=(3, 5))
    _, grad = loss_and_gradient(backend, logits, labels)
    assert_gradient(lambda t: backend.cross_entropy(t, labels), lambda g: g * grad, logits, rng)


def test_cross_entropy_at_the_extremes(backend, dtype):
    logits = np.array([[1000, -1000, -INF]], dtype)
    for label, expected in enumerate([0, 2000, INF]):
        loss, grad = loss_and_gradient(backend, logits, np.array([label]))
        assert loss == expected
        assert_exact(grad, [np.eye(3)[0] - np.eye(3)[label]])


@pytest.mark.parametrize("kind", ["int8", "uint8", "int16", "uint32", "int32", "uint64", ">i8"])
def test_labels_may_have_any_integer_type(backend, kind, rng):
    logits, labels = rng.normal(size=(4, 300)), np.array([0, 127, 3, 1])
    expected = backend.cross_entropy(logits, labels)
    assert backend.cross_entropy(logits, labels.astype(kind)) == expected


@pytest.mark.parametrize(
    ("label", "kind"), [(3, "i8"), (-1, "i1"), (2**32, "i8"), (-(2**63), "i8"), (2**64 - 1, "u8")]
)
def test_label_out_of_range_is_refused(backend, label, kind):
    grad = np.ones((2, 3))
    with pytest.raises(ValueError, match=f"labels holds {label}, but .* only allow 0 to 2"):
        backend.cross_entropy(np.zeros((2, 3)), np.array([0, label], kind), grad=grad)
    assert (grad == 1).all()


def test_absurdly_many_labels_fail_at_once(backend):
    with pytest.raises(MemoryError):
        backend.cross_entropy(np.broadcast_to(0.0, (2**55, 2)), np.broadcast_to(0, 2**55))
