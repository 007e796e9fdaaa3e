import numpy as np
import pytest

from tests.bounds import assert_exact
from tests.ops.helpers import INF, NAN, counting
from tests.ops.layouts import LAYOUTS, backwards, read_only, unaligned


class OnlyDLPack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@pytest.mark.parametrize("shape", [(), (0,), (2, 3), (2, 0, 3)])
def test_empty_and_zeros(backend, shape, dtype):
    for t in (backend.empty(shape, dtype), backend.zeros(list(shape), dtype.name)):
        assert (t.shape, t.dtype) == (shape, dtype)
        backend.scale(t, 1)
    assert_exact(t, np.zeros(shape))


def test_default_type_and_integer_storage(backend):
    assert backend.empty(3).dtype == backend.zeros(3).dtype == np.float32
    assert backend.zeros(3, "int64").dtype == np.int64


def test_asarray_copies_only_to_convert(backend, dtype):
    a = counting(0, (2, 3), dtype)
    for same in (backend.asarray(a), backend.asarray(a, dtype), backend.asarray(OnlyDLPack(a))):
        assert np.shares_memory(backend.to_numpy(same), a)
    converted = backend.asarray([[0, 1, 2], [3, 4, 5]], dtype)
    assert converted.dtype == dtype
    assert_exact(converted, a)


def test_asarray_shares_a_pytorch_tensor(backend, torch):
    theirs = torch.tensor([-1.0, 2.0])
    ours = backend.asarray(theirs)
    backend.relu(ours, out=ours)
    assert theirs.tolist() == [0, 2]


@pytest.mark.parametrize("kind", ["bool", "uint8", "int64", "float16", "float32", "float64", ">f4"])
def test_load_converts_any_real_type(backend, dtype, kind):
    data, dst = np.array([[0, 1], [255, 7]]).astype(kind), backend.empty((2, 2), dtype)
    backend.load(dst, data)
    assert_exact(dst, data.astype(dtype))


def test_load_takes_any_layout_and_a_view_of_dst(backend, dtype):
    dst = backend.empty((3, 3), dtype)
    for layout in LAYOUTS.values():
        data = layout(counting(0, (3, 3), "float64"))
        backend.load(dst, data)
        assert_exact(dst, data)
    backend.load(dst, dst.T)
    assert_exact(dst, data.T)


def test_values_beyond_float32_become_infinite(backend):
    dst = backend.empty(2)
    backend.load(dst, [1e300, -1e300])
    assert_exact(dst, [INF, -INF])
    assert_exact(backend.asarray([1e300, -1e300], "float32"), dst)
    backend.fill_scalar(dst, 1e300)
    assert_exact(dst, [INF, INF])


@pytest.mark.parametrize("value", [0, -1.5, NAN, np.float64(2)])
def test_fill_scalar(backend, dtype, value):
    dst = np.ones((3, 7), dtype)
    backend.fill_scalar(dst, value)
    assert_exact(dst, np.full((3, 7), value))


def test_fill_random_casts_float64_draws_and_moves_on(backend, dtype):
    rng, (first, second) = np.random.default_rng(5), np.empty((2, 3, 4), dtype)
    backend.fill_random(first, 1, 2, rng)
    backend.fill_random(second, 1, 2, rng)
    assert_exact([first, second], np.random.default_rng(5).normal(1, 2, (2, 3, 4)).astype(dtype))
    assert not (first == second).any()


def test_resize_buffer_keeps_the_leading_elements(backend, dtype):
    t = counting(1, (2, 2), dtype).T
    grown = backend.resize_buffer(t, (2, 3))
    assert grown.dtype == dtype
    assert_exact(grown, [[1, 3, 2], [4, 0, 0]])
    assert_exact(backend.resize_buffer(t, 3), [1, 3, 2])
    assert_exact(backend.resize_buffer(t[:0], 2), [0, 0])


@pytest.mark.parametrize("layout", [read_only, backwards, unaligned])
def test_dst_must_be_writable_contiguous_and_aligned(backend, layout, rng):
    dst = layout(np.zeros(3))
    for op, args in {"load": [[1, 1, 1]], "fill_scalar": [1], "fill_random": [0, 1, rng]}.items():
        with pytest.raises(ValueError, match=f"^{op}: dst "):
            getattr(backend, op)(dst, *args)
    assert not dst.any()


@pytest.mark.parametrize(
    ("op", "args", "error", "message"),
    [
        ("empty", [-1], ValueError, "must be at least 0"),
        ("empty", [(2**40, 2**40)], ValueError, "too large"),
        ("zeros", [(0, 2**40, 2**40)], ValueError, "too large"),
        ("zeros", [(1,) * 33], ValueError, "at most 32"),
        ("zeros", [2.0], TypeError, "must be an integer"),
        ("zeros", [range(2**64)], TypeError, "must be an integer"),
        ("zeros", [2, "float16"], TypeError, "dtype is float16, but must be float32, float64"),
        ("zeros", [2, "f4,("], TypeError, "must be float32, float64"),
        ("zeros", [2, None], TypeError, "must be float32, float64"),
        ("asarray", [[[1], [1, 2]]], ValueError, "not a regular array"),
        ("asarray", [["1"]], TypeError, "must hold real numbers"),
        ("asarray", [np.ones(1, complex)], TypeError, "must hold real numbers"),
        ("asarray", [[1.5], "int64"], ValueError, "int64 cannot hold"),
        ("asarray", [[NAN], "int64"], ValueError, "int64 cannot hold"),
        ("asarray", [[256], "uint8"], ValueError, "uint8 cannot hold"),
        ("asarray", [[-1], "uint64"], ValueError, "uint64 cannot hold"),
        ("to_numpy", [[1.0]], TypeError, "must be a tensor"),
        ("load", [np.ones(2), [1]], ValueError, r"data has shape \(1,\), but dst has \(2,\)"),
        ("load", [np.ones(1, int), [0.5]], TypeError, "does not fit"),
        ("fill_random", [np.ones(1), 0, -1, None], ValueError, "std is -1"),
        ("fill_random", [np.ones(1), 0, 1, 0], TypeError, "numpy.random.Generator"),
    ],
)
def test_refusals(backend, op, args, error, message):
    with pytest.raises(error, match=f"^{op}: .*{message}"):
        getattr(backend, op)(*args)
