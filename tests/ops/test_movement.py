import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from tests.bounds import LONG_SUM, assert_exact, assert_rounded
from tests.ops.examples import REFERENCE
from tests.ops.helpers import NAN, assert_adjoint, counting, generators, integers


def test_known_answers(backend, dtype):
    x, picks = counting(1, (2, 3), dtype), np.array([2, 0, 2])
    assert_exact(backend.transpose(x, (-1, 0)), [[1, 4], [2, 5], [3, 6]])
    assert_exact(backend.strided_slice(x, (1, 2), (1, 2), (1, -2)), [[6, 4]])
    padded = backend.strided_slice_backward(x, (3, 5), (1, 4), (1, -2))
    assert_exact(padded, [[0, 0, 0, 0, 0], [3, 0, 2, 0, 1], [6, 0, 5, 0, 4]])
    assert_exact(backend.take(x, picks, axis=1), [[3, 1, 3], [6, 4, 6]])
    assert_exact(backend.take_backward(x, picks, (2, 4), axis=1), [[2, 0, 4, 0], [5, 0, 10, 0]])


@pytest.mark.parametrize("shape", [(), (5,), (17, 35), (3, 1, 9), (2, 3, 4, 5)])
def test_every_order_of_axes(backend, dtype, shape):
    x = counting(0, shape, dtype)
    for axes in itertools.permutations(range(len(shape))):
        assert_exact(backend.transpose(x, axes), x.transpose(axes))


@given(array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=6), st.data())
def test_slices_are_pythons(backend, dtype, shape, data):
    ends, steps = st.none() | st.integers(-7, 7), st.integers(-3, 3).filter(bool)
    slices = data.draw(st.tuples(*[st.builds(slice, ends, ends, steps)] * len(shape)))
    picked = [range(n)[cut] for n, cut in zip(shape, slices, strict=True)]
    spacing = [max(p.start, 0) for p in picked], [p.step for p in picked]
    x, scattered = counting(1, shape, dtype), np.zeros(shape)
    part = backend.strided_slice(x, tuple(map(len, picked)), *spacing)
    assert_exact(part, x[slices])
    scattered[slices] = part
    assert_exact(backend.strided_slice_backward(part, shape, *spacing), scattered)


def test_step_of_a_single_element_may_be_huge(backend):
    assert_exact(
        backend.strided_slice(counting(0, (2, 2), "f8"), (1, 1), (1, 0), (2**59, -9)), [[2]]
    )


@given(array_shapes(max_side=5), array_shapes(min_dims=0, max_dims=2, min_side=0), generators)
def test_take_is_numpys_and_its_backward_is_the_adjoint(backend, dtype, shape, picks, rng):
    x, axis = integers(rng, shape, dtype), int(rng.integers(-len(shape), len(shape)))
    indices = np.asarray(rng.integers(shape[axis], size=picks))
    y = backend.take(x, indices, axis=axis)
    assert_exact(y, x.take(indices, axis))
    g = np.asarray(integers(rng, y.shape, dtype))
    assert_adjoint(y, g, x, backend.take_backward(g, indices, shape, axis=axis))


@pytest.mark.parametrize("kind", ["int8", "uint8", "int16", "uint16", "int32", "uint64"])
def test_indices_may_have_any_integer_type(backend, kind):
    x = counting(0, (70_000,), "float32")
    indices = np.array([min(np.iinfo(kind).max, x.size - 1), 0], kind)
    assert_exact(backend.take(x, indices), indices)


def test_nan_reaches_only_the_element_that_it_was_taken_from(backend, dtype):
    dy = np.array([1, NAN, 2], dtype)
    assert_exact(backend.take_backward(dy, np.array([0, 2, 0]), (4,)), [3, 0, NAN, 0])


def test_sum_for_a_repeated_index_does_not_drift(backend):
    dy = np.full((2**15, 2), 0.1, "float32")
    dx = backend.take_backward(dy, np.ones(len(dy), "int64"), (2, 2))
    assert_rounded(dx, [[0, 0], len(dy) * dy[0].astype("float64")], units=LONG_SUM)


@pytest.mark.parametrize(
    ("op", "args", "words"),
    [
        ("transpose", [(0, 0)], "each axis"),
        ("transpose", [(0, 2)], "axis 2 does not exist"),
        ("transpose", [(0,)], "axes"),
        ("strided_slice", [(2,), (0, 0), (1, 1)], "as many axes"),
        ("strided_slice", [(2, 2), (0, 0), (1, 0)], "no step may be 0"),
        ("strided_slice", [(2, 2), (0, 1), (1, 2)], "along axis 1"),
        ("strided_slice", [(2, 2), (0, 0), (-1, 1)], "along axis 0"),
        ("strided_slice", [(1, 1), (-1, 0), (1, 1)], "a start is -1"),
        ("strided_slice_backward", [(2, 4), (0, 0), (1, 2)], "along axis 1"),
        ("take", [np.array([2])], "indices holds 2"),
        ("take", [np.array([-1])], "indices holds -1"),
        ("take_backward", [np.array([0, 5]), (5, 3)], "indices holds 5"),
        ("take_backward", [np.array([0]), (5, 3)], "dy has shape"),
    ],
)
def test_refusals(op, args, words):
    with pytest.raises(ValueError, match=f"^{op}: .*{words}"):
        getattr(REFERENCE, op)(np.ones((2, 3)), *args)
