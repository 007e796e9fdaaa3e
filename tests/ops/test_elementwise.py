import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.bounds import assert_exact, assert_within
from tests.ops.examples import REFERENCE
from tests.ops.helpers import (
    INF,
    LENGTHS,
    NAN,
    assert_adjoint,
    assert_all_exact,
    counting,
    generators,
    integers,
)

UPDATES = {
    "axpy": ((-2,), lambda dst, a: dst - 2 * a),
    "axpys": ((0.5,), lambda dst, a: dst + 0.5 * a * a),
    "add": ((), np.add),
    "mul": ((), np.multiply),
    "maximum": ((), np.maximum),
    "copy": ((), lambda dst, a: a),
}


def test_known_answers(backend, dtype):
    a = counting(1, (4,), dtype)
    tripled, doubled = a.copy(), a.copy()
    backend.axpy(tripled, 2, a)
    backend.add(doubled, a)
    assert_all_exact([tripled, doubled], [[3, 6, 9, 12], [2, 4, 6, 8]])


@pytest.mark.parametrize("op", UPDATES)
def test_updates_at_every_length(backend, op, dtype, rng):
    scalars, formula = UPDATES[op]
    for shape in [(), *LENGTHS]:
        dst, a = integers(rng, shape, dtype), integers(rng, shape, dtype)
        expected = formula(dst, a)
        getattr(backend, op)(dst, *scalars, a)
        assert_exact(dst, expected)


def test_scale_and_sub_at_every_length(backend, dtype, rng):
    for shape in [(), *LENGTHS]:
        a, b = integers(rng, shape, dtype), integers(rng, shape, dtype)
        difference = backend.sub(a, b)
        backend.scale(difference, np.float64(-0.5))
        assert_exact(difference, (b - a) / 2)


def test_zero_factor_does_not_hide_nan_or_infinity(backend, dtype):
    wild, dst = np.array([NAN, INF, 1], dtype), np.ones(3, dtype)
    backend.axpy(dst, 0, wild)
    backend.scale(wild, 0)
    assert_all_exact([dst, wild], [[NAN, NAN, 1], [NAN, NAN, 0]])


def test_overflow_gives_infinity(backend, dtype):
    dst = np.array([1, -1], dtype) * np.finfo(dtype).max
    backend.add(dst, dst)
    assert_exact(dst, [INF, -INF])


def test_maximum_is_nan_if_either_is(backend, dtype):
    dst = np.array([NAN, 1, NAN, -INF] * 9, dtype)
    backend.maximum(dst, np.array([1, NAN, INF, -INF] * 9, dtype))
    assert_exact(dst, [NAN, NAN, NAN, -INF] * 9)


def test_copy_needs_equal_sizes_only(backend, dtype):
    dst = np.empty(6, dtype)
    backend.copy(dst, counting(0, (2, 3), dtype).T)
    assert_exact(dst, [0, 3, 1, 4, 2, 5])
    with pytest.raises(ValueError, match=r"^copy: .* sizes must be equal"):
        backend.copy(dst, np.ones(5, dtype))


@given(
    sizes=st.lists(st.integers(0, 5), min_size=1, max_size=4),
    others=st.lists(st.integers(0, 3), max_size=3),
    axis=st.integers(-4, 3),
    rng=generators,
)
def test_split_undoes_concat_and_is_its_adjoint(backend, dtype, sizes, others, axis, rng):
    index = axis % (len(others) + 1)
    axis = index - (len(others) + 1) * (axis < 0)
    parts = [integers(rng, (*others[:index], n, *others[index:]), dtype) for n in sizes]
    whole = backend.concat(parts, axis=axis)
    assert_exact(whole, np.concatenate(parts, axis))
    assert_all_exact(backend.split(whole, sizes, axis=axis), parts)
    g = integers(rng, whole.shape, dtype)
    shares = backend.split(g, sizes, axis=axis)
    assert_adjoint(whole, g, np.concatenate(parts, None), np.concatenate(shares, None))


def test_concat_and_split_refusals(backend):
    x = np.ones((2, 3))
    with pytest.raises(ValueError, match=r"^concat: tensors is empty"):
        backend.concat([])
    with pytest.raises(ValueError, match="may differ only along axis 1"):
        backend.concat([x, x.T])
    with pytest.raises(ValueError, match="add up to 3"):
        backend.split(x, [1, 1])
    with pytest.raises(ValueError, match="a size is -1, but must be at least 0"):
        backend.split(x, [4, -1])
    for endless in (range(2**64), np.broadcast_to(1, 2**40)):
        with pytest.raises(TypeError, match=r"^split: sizes must be a sequence"):
            backend.split(x, endless)


def test_dropout_draws_the_splitmix64_sequence(backend, dtype):
    # Seed 0 mixes to 0, so the hashes are the generator's well-known first outputs.
    for i, h in enumerate([0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]):
        threshold, ones = (h >> 11) / 2**53, np.ones(3, dtype)
        assert backend.dropout(ones, threshold, 0)[i] > 1
        assert backend.dropout(ones, threshold + 2.0**-53, 0)[i] == 0


def test_dropout_decides_by_the_last_bit_in_every_lane(backend, dtype):
    ones = np.ones(37, dtype)
    for i in range(len(ones)):
        z = (i + 1) * 0x9E3779B97F4A7C15 % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        for above in (0, 1):
            rate = (((z ^ z >> 31) >> 11) + above) / 2**53
            dropped = backend.dropout(ones, rate, 0) == 0
            assert dropped[i] == above
            assert_exact(dropped, REFERENCE.dropout(ones, rate, 0) == 0)
            assert backend.dropout_with_mask(ones, rate, 0)[1][i // 8] >> i % 8 & 1 != above


@given(seed=st.integers(0, 2**64 - 1), rate=st.sampled_from([0.5, 0.75]), rng=generators)
def test_dropout_is_the_same_everywhere_and_its_own_adjoint(backend, dtype, seed, rate, rng):
    x, g = rng.normal(size=(2, 3, 23)).astype(dtype)
    y = backend.dropout(x, rate, seed)
    assert_exact(y.ravel(), REFERENCE.dropout(x.ravel(), rate, seed))
    assert_adjoint(y, g, x, backend.dropout(g, rate, seed))


def test_a_mask_has_the_first_element_in_its_least_bit(backend, dtype):
    # The leading bits of the first three hashes for seed 0 are 1, 0 and 0.
    y, mask = backend.dropout_with_mask(np.ones(3, dtype), 0.5, 0)
    assert (y.tolist(), mask.tolist(), mask.dtype) == ([2, 0, 0], [0b001], np.uint8)
    x, mask = np.array([1, NAN, 3, 4, 5, 6, 7, 8, 9, 10], dtype), np.uint8([0b10000101, 0b11110010])
    assert_exact(backend.dropout_by_mask(x, mask, 0.5), [2, NAN, 6, 0, 0, 0, 0, 16, 0, 20])
    assert_exact(backend.dropout_by_mask(x, mask, 1), x * 0)


@pytest.mark.parametrize("rate", [0, 0.5, 1])
def test_a_mask_repeats_its_dropout(backend, dtype, rate, rng):
    for n in LENGTHS:
        x, dy = rng.uniform(1, 2, (2, n)).astype(dtype)
        y, mask = backend.dropout_with_mask(x, rate, n)
        assert_exact(y, REFERENCE.dropout(x, rate, n))
        assert_exact(mask, np.packbits(y != 0, bitorder="little"))
        assert_exact(backend.dropout_by_mask(dy, mask, rate), REFERENCE.dropout(dy, rate, n))


def test_a_mask_of_another_size_or_type_is_refused(backend):
    with pytest.raises(ValueError, match=r"mask has shape \(9,\), but must have \(2,\) for a bit"):
        backend.dropout_by_mask(np.ones(9), np.ones(9, np.uint8), 0.5)
    with pytest.raises(TypeError, match=r"^dropout_by_mask: mask is int64, but must be uint8"):
        backend.dropout_by_mask(np.ones(9), np.ones(2, np.int64), 0.5)


def test_dropout_drops_its_rate_independently_for_each_seed(backend):
    ones = np.ones(10_000)
    first, second = (backend.dropout(ones, 0.25, seed) == 0 for seed in (1, 2))
    # A share of n draws has a standard deviation of at most 0.5 / sqrt(n); this allows four.
    assert_within([first.mean(), (first & second).mean()], [0.25, 0.25**2], 2 / ones.size**0.5)


def test_dropout_at_the_ends_of_its_range(backend, dtype):
    x = np.array([1, -2, NAN, INF], dtype)
    assert_exact(backend.dropout(x, 0, 5), x)
    assert_exact(backend.dropout(x, 1, 5), [0, 0, NAN, NAN])
    assert_exact(backend.dropout(x[1, ...], 0, 5), -2)


@pytest.mark.parametrize(("rate", "seed"), [(-0.1, 0), (1.1, 0), (NAN, 0), (0, -1), (0, 2**64)])
def test_dropout_refusals(backend, rate, seed):
    with pytest.raises(ValueError, match=f"^dropout: {'seed' if seed else 'rate'} is"):
        backend.dropout(np.ones(2), rate, seed)
