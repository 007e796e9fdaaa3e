import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.bounds import LONG_SUM, assert_exact, assert_rounded
from tests.ops.helpers import INF, NAN, assert_adjoint, counting, generators, integers

lengths = st.integers(0, 19)


def test_known_product_in_all_four_transpose_forms(backend, dtype):
    a, b = counting(1, (2, 3), dtype), counting(1, (3, 4), dtype)
    expected = [[38, 44, 50, 56], [83, 98, 113, 128]]
    assert_exact(backend.matmul(a, b), expected)
    assert_exact(backend.matmul_nt(a, b.T.copy()), expected)
    assert_exact(backend.matmul_tn(a.T.copy(), b), expected)
    assert_exact(backend.matmul_tt(a.T.copy(), b.T.copy()), expected)


def test_known_product_of_a_tall_transposed_matrix(backend, dtype):
    result = backend.matmul_tn(counting(0, (8, 5), dtype), counting(0, (8, 3), dtype))
    assert_exact(result[[0, -1]], [[2100, 2240, 2380], [2436, 2608, 2780]])


def test_stale_out_is_not_read(backend, dtype):
    a, stale = counting(1, (2, 2), dtype), np.full((2, 2), NAN, dtype)
    assert_exact(backend.matmul(a, a, out=stale.copy()), [[7, 10], [15, 22]])
    assert_exact(backend.matmul(a[:, :0], a[:0], out=stale.copy()), np.zeros((2, 2)))
    assert_exact(backend.gemm(a, a, alpha=2, beta=0, out=stale), [[14, 20], [30, 44]])


def test_out_may_be_both_factors(backend, dtype):
    a = counting(1, (2, 2), dtype)
    assert_exact(backend.matmul(a, a, out=a), [[7, 10], [15, 22]])


@pytest.mark.parametrize(("m", "n"), [(1, 1), (1, 5), (5, 1), (5, 5)])
@pytest.mark.parametrize("special", [NAN, INF])
def test_zero_does_not_hide_nan_or_infinity(backend, dtype, m, n, special):
    zeros, wild = np.zeros((m, 3), dtype), np.full((3, n), special, dtype)
    assert np.isnan(backend.matmul(zeros, wild)).all()
    assert np.isnan(backend.matmul_tt(wild, zeros)).all()
    assert np.isnan(backend.gemm(zeros + 1, wild, alpha=0)).all()


@given(
    sizes=st.tuples(lengths, lengths, lengths),
    stack=st.sampled_from([(), (), (0,), (1,), (3,)]),
    flips=st.tuples(st.booleans(), st.booleans()),
    factors=st.tuples(*[st.sampled_from([1, 0, -2, 0.5])] * 2),
    rng=generators,
)
def test_gemm_is_exact_on_integers(backend, dtype, sizes, stack, flips, factors, rng):
    (m, k, n), (alpha, beta) = sizes, factors
    a, b, out = (integers(rng, stack + shape, dtype) for shape in [(m, k), (k, n), (m, n)])
    expected = alpha * (a.astype(int) @ b.astype(int)) + beta * out
    a, b = (t.swapaxes(-1, -2).copy() if flip else t for t, flip in zip((a, b), flips, strict=True))
    backend.gemm(a, b, trans_a=flips[0], trans_b=flips[1], alpha=alpha, beta=beta, out=out)
    assert_exact(out, expected)


def test_transposed_products_are_the_adjoints(backend, dtype, rng):
    a, b, g = (rng.normal(size=shape).astype(dtype) for shape in [(5, 7), (7, 3), (5, 3)])
    assert_adjoint(backend.matmul(a, b), g, a, backend.matmul_nt(g, b))
    assert_adjoint(backend.matmul(a, b), g, b, backend.matmul_tn(a, g))


@pytest.mark.parametrize("op", ["matmul", "matmul_nt", "matmul_tn"])
@pytest.mark.parametrize(("m", "n"), [(1, 1), (1, 2), (2, 2)])
@pytest.mark.parametrize("k", [4096, 2**17])
def test_long_product_does_not_drift(backend, op, m, n, k):
    tenth = np.float32(0.1)
    a = np.full((k, m) if op == "matmul_tn" else (m, k), tenth)
    b = np.ones((n, k) if op == "matmul_nt" else (k, n), "float32")
    assert_rounded(getattr(backend, op)(a, b), np.full((m, n), k * float(tenth)), units=LONG_SUM)


def test_bias_gradient_sums_over_the_batch(backend, dtype):
    assert_exact(backend.bias_grad(np.array([[1, 2], [10, 20]], dtype)), [11, 22])
    assert_exact(backend.bias_grad(np.ones((0, 2), dtype)), [0, 0])


@pytest.mark.parametrize("axis", [0, 1, 2, -1, -3])
def test_bias_along_any_axis_and_its_adjoint(backend, dtype, rng, axis):
    x, g = integers(rng, (2, 3, 4, 17), dtype)
    bias, y = integers(rng, x.shape[axis], dtype), x.copy()
    backend.bias_add(y, bias, axis=axis)
    assert_exact(np.moveaxis(y, axis, -1), np.moveaxis(x, axis, -1) + bias)
    assert_adjoint(y - x, g, bias, backend.bias_grad(g, axis=axis))


@pytest.mark.parametrize("shape", [(2**17, 2), (1, 2, 2**17), (2**16, 2, 2)])
def test_bias_gradient_does_not_drift(backend, shape):
    d = np.full(shape, 0.1, "float32")
    assert_rounded(backend.bias_grad(d, axis=1), [2**17 * d.item(0)] * 2, units=LONG_SUM)


@given(
    batch=st.lists(st.integers(0, 4), max_size=3),
    sizes=st.tuples(lengths, lengths),
    biased=st.booleans(),
    activation=st.sampled_from([None, "relu"]),
    rng=generators,
)
def test_linear_is_exact_on_integers(backend, dtype, batch, sizes, biased, activation, rng):
    x, w, bias = (integers(rng, shape, dtype) for shape in [(*batch, sizes[1]), sizes, sizes[0]])
    expected = x.astype(int) @ w.T.astype(int) + biased * bias
    result = backend.linear(x, w, bias=bias if biased else None, activation=activation)
    assert_exact(result, expected.clip(0) if activation else expected)


@pytest.mark.parametrize(
    ("op", "shapes", "keywords", "message"),
    [
        ("matmul", [(2, 3), (4, 2)], {}, r"\(2, 3\) has 3 columns, but b .* has 4 rows"),
        ("matmul_tn", [(2, 3), (3, 2)], {}, "transposed, has 2 columns"),
        ("matmul", [(3,), (3,)], {}, "two matrices"),
        ("matmul", [(2, 1, 1), (3, 1, 1)], {}, "equally long stacks"),
        ("gemm", [(1, 1), (1, 1)], {"beta": 1}, "needs an out"),
        ("linear", [(2, 3), (3, 2)], {}, r"\(\*, in\) and \(out, in\)"),
        ("linear", [(2, 3), (2, 3)], {"activation": "gelu"}, "'gelu', but must be one of"),
        ("bias_add", [(2, 3), (2,)], {}, r"bias has shape \(2,\), but must have \(3,\)"),
        ("bias_grad", [(2, 3)], {"axis": 2}, "axis 2 does not exist"),
    ],
)
def test_refusals(backend, op, shapes, keywords, message):
    with pytest.raises(ValueError, match=f"^{op}: .*{message}"):
        getattr(backend, op)(*map(np.ones, shapes), **keywords)


@pytest.mark.parametrize(("shape", "expected"), [((2**40, 0, 5), []), ((2**40, 2, 0), [0, 0])])
def test_bias_grad_does_not_walk_an_empty_tensor(backend, dtype, shape, expected):
    assert_exact(backend.bias_grad(np.empty(shape, dtype), axis=1), np.array(expected, dtype))
