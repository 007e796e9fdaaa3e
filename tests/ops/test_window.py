"""Geometry that is valid but huge, with a small result: nothing may scale with the padding."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nativenn.traits import Window
from nativenn.traits.window import resolve_window
from tests.bounds import assert_exact, assert_rounded
from tests.ops.examples import REFERENCE
from tests.ops.helpers import HUGE, assert_all_exact, generators, integers, row, three_passes

near_huge = st.integers(HUGE - 2, HUGE)
small = st.integers(1, 2)
# The kernel, stride, padding and dilation along one axis, of length 3.
axes = st.one_of(
    st.tuples(small, small, st.tuples(small, small), small),
    st.tuples(small, near_huge, st.tuples(*[small | near_huge] * 2), small),
    st.tuples(st.just(2), small, st.permutations([HUGE, 1]), near_huge),
    st.tuples(small, near_huge, st.tuples(near_huge, near_huge), near_huge),
    st.tuples(st.just(1), small, st.just((0, 0)), near_huge),
)


@pytest.mark.parametrize(
    ("padding", "pairs", "size"),
    [
        ("valid", ((0, 0), (0, 0)), (2, 4)),
        (1, ((1, 1), (1, 1)), (3, 6)),
        ((1, 2), ((1, 1), (2, 2)), (3, 8)),
        ([[0, 3], 1], ((0, 3), (1, 1)), (4, 6)),
        (np.array([[0, 3], [1, 0]]), ((0, 3), (1, 0)), (4, 5)),
        ("same", ((0, 1), (1, 2)), (3, 7)),
    ],
)
def test_every_form_of_padding_becomes_pairs(padding, pairs, size):
    resolved = resolve_window("op", (5, 7), 2, (2, 1), padding, (1, 3))
    assert resolved == (Window((2, 2), (2, 1), pairs, (1, 3)), size)


def test_known_convolutions(backend, dtype):
    x, w = row([1, 2, 3], dtype), row([1, 10], dtype)
    assert_exact(backend.conv2d_forward(x, w, stride=HUGE), row([21]))
    y = backend.conv2d_forward(x, w, stride=HUGE, padding=HUGE)
    assert_exact(y[0, 0], [[0, 0, 0], [0, 21, 0], [0, 0, 0]])
    y = backend.conv2d_forward(x, w, dilation=HUGE, padding=(0, (HUGE, 0)))
    assert_exact(y, row([10, 20, 30]))
    assert_exact(backend.conv2d_forward(x, w, dilation=HUGE, padding="same"), row([0, 0, 0]))


@given(geometry=st.lists(axes, min_size=2, max_size=3), rng=generators)
def test_convolutions_match_the_reference(backend, geometry, rng):
    kernel, *others = zip(*geometry, strict=True)
    keywords = dict(zip(["stride", "padding", "dilation"], others, strict=True))
    x, w = integers(rng, (2, 2, *[3] * len(kernel))), integers(rng, (3, 2, *kernel))
    results = [three_passes(candidate, x, w, keywords)[1] for candidate in (backend, REFERENCE)]
    if len(kernel) == 2:
        for found, candidate in zip(results, (backend, REFERENCE), strict=True):
            columns = candidate.im2col(x, kernel, **keywords)
            found += [columns, candidate.col2im(columns, x.shape, kernel, **keywords)]
    assert_all_exact(*results)


def test_pooling_with_a_kernel_that_is_nearly_all_padding(backend, dtype):
    x, kernel = row([1, 5, 3], dtype), HUGE + 1
    # Along the row, the first window ends on x[0] and the second starts there.
    options = {"stride": HUGE, "padding": ((HUGE, 0), (HUGE, HUGE))}
    y, indices = backend.max_pool2d_with_indices(x, kernel, **options)
    assert_all_exact([y, indices], [row([1, 5]), row([0, 1])])
    assert_exact(backend.max_pool2d(x, kernel, **options), y)
    assert_exact(backend.max_pool2d_backprop(y, x, kernel, **options), row([1, 5, 0]))
    assert_rounded(backend.avg_pool2d(x, kernel, **options), row([1, 9]) / kernel**2)
    options["count_include_pad"] = False
    assert_rounded(backend.avg_pool2d(x, kernel, **options), row([1, 3]))
    dx = backend.avg_pool2d_backprop(row([1, 6], dtype), x.shape, kernel, **options)
    assert_rounded(dx, row([3, 2, 2]))


def test_pooling_whose_windows_count_more_than_64_bits_can(backend, dtype):
    x = np.full((1, 1, 1, 1, 2), 3, dtype)
    assert_rounded(
        backend.avg_pool3d(x, HUGE, stride=1, padding="same"), 2.0 * x / float(HUGE) ** 3
    )
    assert_exact(backend.max_pool3d(x, HUGE, stride=1, padding="same"), x)


def test_pooling_with_a_huge_dilation(backend, dtype):
    x, options = row([1, 5, 3], dtype), {"stride": 1, "dilation": HUGE, "padding": "same"}
    assert_all_exact(backend.max_pool2d_with_indices(x, 3, **options), [x, row([0, 1, 2])])


@pytest.mark.parametrize("shape", [(0, 1, 2**40, 4), (2**40, 0, 2, 4), (0, 2**40, 2, 4)])
def test_empty_tensor_with_a_huge_axis_takes_no_time_or_memory(backend, shape):
    x = np.empty(shape)
    for y in (
        backend.max_pool2d(x, 1),
        backend.max_pool2d_backprop(x, x, 1),
        backend.avg_pool2d(x, 1),
        backend.avg_pool2d_backprop(x, shape, 1),
        backend.col2im(backend.im2col(x, 1), shape, 1),
        backend.conv2d_backward_input(x[:, :0], np.empty((0, shape[1], 1, 1)), shape),
        backend.interpolate(x, shape[2:], mode="cubic"),
        backend.interpolate_backward(x, shape, mode="cubic"),
        backend.concat(backend.split(x, [1, 3], axis=3), axis=3),
        *(backend.softmax(x, axis=axis) for axis in range(4)),
        *(backend.log_softmax_grad(x, x, axis=axis) for axis in range(4)),
    ):
        assert y.shape == shape
    assert backend.conv2d_forward(x, np.empty((0, shape[1], 1, 1))).size == 0
    assert backend.matmul(np.empty((2**40, 0, 2)), np.empty((2**40, 2, 0))).size == 0
    assert_exact(backend.bias_grad(x), np.zeros(4))
    assert backend.copy_with_padding2d(x, x) is None


@pytest.mark.parametrize("twin", [True, 1.0, (1, True), (1.0, 1)])
def test_a_setting_that_only_equals_a_remembered_one_is_still_refused(twin):
    x = np.ones((1, 1, 3, 3))
    for valid in (1, (1, 1)):
        REFERENCE.max_pool2d(x, 2, stride=valid)
    with pytest.raises(TypeError, match="stride must be an integer"):
        REFERENCE.max_pool2d(x, 2, stride=twin)


def test_a_window_with_padding_in_pairs_is_remembered_but_not_mistaken():
    def resolve(padding):
        return resolve_window("op", (5, 5), (3, 3), 1, padding, 1)

    assert resolve(((1, 0), (2, 1))) is resolve(((1, 0), (2, 1)))
    with pytest.raises(TypeError, match="padding must be an integer"):
        resolve(((True, 0), (2, 1)))
