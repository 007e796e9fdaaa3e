import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from tests.bounds import LONG_SUM, assert_exact, assert_rounded
from tests.ops.helpers import INF, LENGTHS, NAN, generators, integers

NUMPYS = {
    "reduce_sum": np.sum,
    "reduce_max": np.max,
    "reduce_min": np.min,
    "argmax": np.argmax,
    "cumsum": np.cumsum,
}
EXTREMES = ("reduce_max", "reduce_min", "argmax")


@pytest.mark.parametrize(
    ("op", "along_rows", "along_columns"),
    [
        ("reduce_sum", [11, -6], [-2, 4, 3]),
        ("reduce_max", [5, -1], [1, 5, 5]),
        ("reduce_min", [1, -3], [-3, -1, -2]),
        ("argmax", [1, 1], [0, 0, 0]),
        ("cumsum", [[1, 6, 11], [-3, -4, -6]], [[1, 5, 5], [-2, 4, 3]]),
    ],
)
def test_known_answers(backend, dtype, op, along_rows, along_columns):
    x = np.array([[1, 5, 5], [-3, -1, -2]], dtype)
    assert_exact(getattr(backend, op)(x), along_rows)
    assert_exact(getattr(backend, op)(x, axis=0), along_columns)


@given(array_shapes(max_dims=4, max_side=5), st.integers(-4, 3), generators)
def test_any_axis_of_any_shape(backend, dtype, shape, axis, rng):
    x, axis = integers(rng, shape, dtype), int(np.fmod(axis, len(shape)))
    for op, expected in NUMPYS.items():
        assert_exact(getattr(backend, op)(x, axis=axis), expected(x, axis))


@pytest.mark.parametrize("axis", [0, 1])
def test_first_maximum_or_first_nan_wins_at_every_place(backend, dtype, axis):
    for n in LENGTHS:
        # Line i changes at element i. Either triangle has such lines along one of the axes.
        changed = np.tri(n, dtype=bool) if axis == 0 else np.tri(n, dtype=bool).T
        for before, after in ((-2, -1), (-INF, -1), (INF, NAN)):
            x = np.where(changed, after, before).astype(dtype)
            assert_exact(backend.argmax(x, axis=axis), np.arange(n))
        lone = np.where(np.eye(n), NAN, 1).astype(dtype)
        for op in ("reduce_sum", "reduce_max", "reduce_min"):
            assert np.isnan(getattr(backend, op)(lone, axis=axis)).all()


def test_infinities(backend, dtype):
    x = np.array([[-INF, -INF, -INF], [INF, INF, INF], [INF, 1, -INF]], dtype)
    assert_exact(backend.reduce_max(x), [-INF, INF, INF])
    assert_exact(backend.reduce_min(x), [-INF, INF, -INF])
    assert_exact(backend.argmax(x), [0, 0, 0])
    assert_exact(backend.reduce_sum(x), [-INF, INF, NAN])
    assert_exact(backend.cumsum(x), [[-INF] * 3, [INF] * 3, [INF, INF, NAN]])


@pytest.mark.parametrize("columns", [1, 3])
def test_long_sums_do_not_drift(backend, columns):
    x = np.full((2**15, columns), 0.1, "float32")
    running = np.arange(1, len(x) + 1)[:, None] * x.astype("float64")
    assert_rounded(backend.cumsum(x, axis=0), running, units=LONG_SUM)
    assert_rounded(backend.reduce_sum(x, axis=0), running[-1], units=LONG_SUM)


def test_empty_axis_has_a_sum_but_no_extreme(backend):
    x = np.ones((2, 0))
    assert_exact(backend.reduce_sum(x), [0, 0])
    for op in EXTREMES:
        with pytest.raises(ValueError, match=rf"^{op}: axis 1 of shape \(2, 0\) is empty"):
            getattr(backend, op)(x)


@pytest.mark.parametrize("op", NUMPYS)
def test_axis_must_exist(backend, op):
    for shape, axis in (((), -1), ((2, 3), 2), ((2, 3), -3)):
        with pytest.raises(ValueError, match=f"^{op}: axis {axis} does not exist"):
            getattr(backend, op)(np.ones(shape), axis=axis)
