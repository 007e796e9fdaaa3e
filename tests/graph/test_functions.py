"""`compile`, `grad` and `Tensor`: known gradients, what is traced when, and what errors say."""

import copy
import pickle
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nativenn
from nativenn import compile, grad, ops, value_and_grad
from tests.bounds import PRINTED, assert_exact, assert_rounded, assert_within


def total(f):
    return lambda *args: ops.sum(f(*args))


def test_a_broadcast_gradient_is_summed(backend, dtype):
    a, b = np.array([[1], [2]], dtype), np.array([10, 20, 30], dtype)
    da, db = grad(lambda a, b: ops.sum(a * b), (0, 1), backend=backend)(a, b)
    assert (da.dtype, db.dtype) == (dtype, dtype)
    assert_exact(da, [[60], [60]])
    assert_exact(db, [3, 3, 3])


def test_a_shared_value_is_sent_back_once(backend):
    def f(x):
        h = 2 * x
        return h * h + h

    assert value_and_grad(f, backend=backend)(3.0) == (42, 26)


def test_repeated_ids_add_up_and_a_padding_row_need_not_learn(backend):
    table, ids, dy = np.array([1.0, 2, 3]), np.array([2, 0, 2]), np.array([1.0, 10, 100])

    def padded(table, ids):
        return ops.where(ids == 0, ops.stop_gradient(table[ids]), table[ids])

    assert_exact(compile(padded, backend=backend)(table, ids), [3, 1, 3])
    assert_exact(grad(lambda t, i: t[i] @ dy, backend=backend)(table, ids), [10, 0, 101])
    assert_exact(grad(lambda t, i: padded(t, i) @ dy, backend=backend)(table, ids), [0, 0, 101])


@pytest.mark.parametrize(("approximate", "at_1"), [("tanh", 1.082964), ("none", 1.083315)])
def test_the_gradient_of_gelu_does_not_overflow(backend, dtype, approximate, at_1):
    x = np.array([-1e20, -100, -14, 1, 25, 1e20], dtype)
    slope = grad(total(lambda x: ops.gelu(x, approximate)), backend=backend)(x)
    assert_within(slope, [0, 0, 0, at_1, 1, 1], PRINTED)
    assert_exact(ops.gelu(x, approximate)[[0, -1]], [0, x[-1]])


def test_softplus_makes_a_weighted_logistic_loss_that_does_not_overflow(backend, dtype):
    def terms(z):
        y = np.array([0, 1, 0])
        return 3 * y * ops.softplus(-z) + (1 - y) * ops.softplus(z)

    z = np.array([0, -200, 200], dtype)
    assert_within(compile(terms, backend=backend)(z), [0.693147, 600, 200], PRINTED)
    assert_exact(grad(total(terms), backend=backend)(z), [0.5, -3, 1])


def test_variance_keeps_its_digits(dtype):
    x = np.array([30000, 30002, 30007], dtype)
    normed = compile(lambda x: (x - x.mean()) / ops.sqrt(ops.var(x) + 1e-5))(x)
    assert_within(normed, [-1.019049, -0.339683, 1.358732], PRINTED)


@pytest.mark.parametrize(
    ("f", "x", "slope"),
    [
        (ops.relu, [0], [0]),
        (ops.abs, [0, -2], [0, -1]),
        (ops.max, [1, 3, 3], [0, 0.5, 0.5]),
        (ops.min, [[1, 1], [1, 2]], [[1 / 3, 1 / 3], [1 / 3, 0]]),
        (lambda x: ops.maximum(x, 1), [0, 1, 2], [0, 0.5, 1]),
        (lambda x: ops.clip(x, 0, 1), [-1, 0, 1, 2], [0, 1, 1, 0]),
        (ops.leaky_relu, [0, 1], [0.01, 1]),
        (ops.elu, [0, 1e300], [1, 1]),
        (ops.softplus, [0, -np.inf, np.inf], [0.5, 0, 1]),
        (ops.hard_sigmoid, [-3, 0, 3], [0, 1 / 6, 0]),
        (ops.hard_swish, [-3, 0, 3], [0, 0.5, 1]),
        (lambda x: x**0, [0, 2], [0, 0]),
        (lambda x: x**2.5, [0, 4], [0, 20]),
        (lambda x: x**11, [-1, 0], [11, 0]),
        (lambda x: 0**x, [0, 2], [0, 0]),
        (ops.logsumexp, [-np.inf, 1000, 1000], [0, 0.5, 0.5]),
        (lambda x: x.astype("float32").astype("int64") * x, [2.5], [2]),
        (lambda x: np.ones(2), [1], [0]),
    ],
)
def test_gradients_at_kinks_and_limits(backend, f, x, slope):
    assert_rounded(grad(total(f), backend=backend)(np.array(x, float)), slope)


def test_an_inner_gradient_does_not_see_the_outer_argument():
    assert grad(lambda x: x * grad(lambda y: x + y)(x))(5.0) == 1
    assert grad(lambda x: grad(lambda y: x * y * y)(3.0))(5.0) == 6
    assert grad(grad(grad(lambda x: x**4)))(2.0) == 48
    assert compile(lambda x: compile(ops.square)(x) + 1)(np.array(3.0)) == 10


@pytest.mark.parametrize(
    ("f", "name"),
    [
        (lambda x: ops.max_pool(x, 2), "max_pool"),
    ],
)
def test_an_operation_says_that_it_has_no_second_derivative(f, name):
    first = grad(lambda x: ops.sum(f(x) ** 2))
    with pytest.raises(NotImplementedError, match=f"^{name} has no second derivative"):
        grad(total(first))(np.ones((1, 2, 4)))


def test_arguments_and_results_keep_their_structure():
    pair = namedtuple("pair", "a b")
    params = {"p": pair(np.ones(2), [np.ones(1), 2.0]), "unused": np.ones(3)}
    found = grad(lambda p, k: ops.sum(p["p"].a * p["p"].b[0] * p["p"].b[1] * k))(params, k=3)
    assert (type(found["p"]), type(found["p"].b)) == (pair, list)
    assert [found["p"].a.tolist(), found["p"].b[0], found["p"].b[1]] == [[6, 6], 12, 6]
    assert_exact(found["unused"], np.zeros(3))
    assert compile(lambda x: {"n": x.ndim, "none": None})(np.ones(2)) == {"n": 1, "none": None}


def test_a_function_is_traced_once_for_each_shape_type_and_constant():
    seen = []
    f = compile(lambda x, k: seen.append(k) or 1 / (x * k))
    calls = [(np.ones(2), 1), (np.ones(3), 1), (np.ones(2, "f4"), 1), (np.ones(2), 1.0)]
    calls += [(np.ones(2), 0.0), (np.ones(2), -0.0), (np.ones(2), np.nan)]
    results = [f(x, k) for x, k in calls * 2]
    assert len(seen) == len(calls)
    assert [results[4][0], results[5][0]] == [np.inf, -np.inf]


@pytest.mark.parametrize("size", [3, 2**15])
def test_arrays_stay_the_callers(backend, size):
    constant = np.ones(size)
    f = compile(lambda x: (x, x.reshape(1, -1), y := x + constant, y, constant), backend=backend)
    x = np.arange(2.0 * size)[::2]
    x.flags.writeable = False
    first = f(x)
    constant[:] = 5
    second = f(x + 1)
    assert_exact(first[2], x + 1)
    assert_exact(second[3], x + 2)
    arrays = [x, constant, *first, *second]
    assert not any(np.may_share_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])


@pytest.mark.parametrize(
    ("f", "dtype"),
    [
        (lambda x, i: x * 2.5 + np.float64(1) + np.ones(3), "float32"),
        (lambda x, i: np.ones(3) / x * i, "float32"),
        (lambda x, i: i / 2 + ops.exp(i), "float32"),
        (lambda x, i: x + x.astype("float64"), "float64"),
        (lambda x, i: -i * 2 // 3 % 2, "int16"),
        (lambda x, i: i + 100_000, "int64"),
        (lambda x, i: ops.sum(x > 0), "int64"),
        (lambda x, i: ops.where(x > 0, 1, 0), "int64"),
        (lambda x, i: ~(x > 0) | (i == 1), "bool"),
    ],
)
def test_types(f, dtype):
    assert compile(f)(np.ones(3, "float32"), np.ones(3, "int16")).dtype == dtype


def test_integer_work_is_numpys_and_exact(backend):
    def f(m, i):
        moved = m.pad(m.flip(i.T[::2, None], 0), 1, constant_values=7)
        picked = m.take_along_axis(i, m.argmax(i, 1, keepdims=True), 1)
        joined = m.stack(m.split(i, 2, 1))
        return moved, picked, joined, m.cumsum(i, 1), i.max(0), m.clip(i, 2, 5) ** 2, (i & 6) > 2

    i = np.arange(12).reshape(3, 4) * (2**53 + 1) % 2**57
    for ours, theirs in zip(
        compile(lambda i: f(ops, i), backend=backend)(i), f(np, i), strict=True
    ):
        assert ours.dtype == theirs.dtype
        assert_exact(ours, theirs)


def test_a_function_runs_at_once_on_arrays():
    assert_exact(ops.relu(np.array([-1, 2], "float16")), np.array([0, 2], "float32"))
    assert_exact(ops.matmul([[1, 2]], np.array([3.0, 4], ">f8")), [11])
    assert_exact(ops.sum(np.ones((2, 0)), axis=1), [0, 0])
    assert_exact(ops.logsumexp(np.ones((2, 0)), 1), [-np.inf] * 2)
    assert_exact(ops.logsumexp(np.array([[-np.inf] * 2, [np.inf, 0]]), 1), [-np.inf, np.inf])
    assert [part.tolist() for part in ops.split(np.arange(4.0), [3, 1])] == [
        [0, 1, 2],
        [],
        [1, 2, 3],
    ]


@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (lambda x: x + x.T, ValueError, r"add: shapes \(2, 3\) and \(3, 2\)"),
        (lambda x: x @ x, ValueError, r"matmul: shapes \(2, 3\) and \(2, 3\)"),
        (lambda x: x.reshape(4, -1), ValueError, r"reshape: .*\(2, 3\).*\(4, -1\)"),
        (lambda x: x.sum(2), ValueError, r"sum: axis 2 .* \(2, 3\)"),
        (lambda x: x.sum((0, -2)), ValueError, "twice"),
        (lambda x: x[:0].max(0), ValueError, "max: .* no elements"),
        (lambda x: ops.concat([x, x.T]), ValueError, r"concat: .*\(3, 2\).*\(2, 3\)"),
        (lambda x: ops.split(x, 2, 1), ValueError, "no 2 equal parts"),
        (lambda x: ops.pad(x, -1), ValueError, "none negative"),
        (lambda x: ops.linear(x, x.T), ValueError, "linear: x has shape"),
        (
            lambda x: ops.conv(x[None], x[None, :1]),
            ValueError,
            r"conv: x has 2 channels, but w of shape \(1, 1, 3\)",
        ),
        (lambda x: x[2], IndexError, r"2 is outside axis 0 of shape \(2, 3\)"),
        (lambda x: x[0, 0, 0], IndexError, "too many"),
        (lambda x: ops.take(x, x > 0), TypeError, "for a mask"),
        (lambda x: x[[0], [1]], TypeError, "take_along_axis"),
        (lambda x: x[: ops.argmax(x)], TypeError, "must be integers"),
        (lambda x: x & x, TypeError, "bitwise_and: .*float64"),
        (lambda x: x.astype("float16"), TypeError, "astype"),
        (ops.dropout, ValueError, "a model's seed"),
    ],
)
def test_an_error_names_the_operation_the_shapes_and_the_line(f, error, message):
    with pytest.raises(error, match=rf"{message}.*test_functions\.py, line \d+\)$"):
        compile(f)(np.ones((2, 3)))


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, r"bool\(t\).*ops.where"),
        (np.asarray, r"np.asarray\(t\).*nativenn.ops"),
        (np.arctan, "numpy.arctan"),
        (lambda x: float(x.sum()), r"float\(t\)"),
        (lambda x: x.__setitem__(0, 1), "cannot be changed"),
    ],
)
def test_a_tensor_says_why_it_has_no_values(f, message):
    with pytest.raises(TypeError, match=message):
        compile(f)(np.ones(2))


def test_misuse_of_the_transforms_is_refused():
    with pytest.raises(ValueError, match=r"returned shape \(2,\), but must return a scalar"):
        grad(ops.exp)(np.ones(2))
    with pytest.raises(TypeError, match="picks int64 values"):
        grad(ops.sum)(np.ones(2, np.int64))
    with pytest.raises(TypeError, match="argnums has 1"):
        grad(ops.sum, 1)(np.ones(2))
    with pytest.raises(TypeError, match="not hashable"):
        compile(lambda s: 0)(set())
    with pytest.raises(ValueError, match="masked"):
        ops.exp(np.ma.array([1.0], mask=True))
    kept = []
    compile(kept.append)(np.ones(2))
    for use in (lambda: kept[0] + 1, lambda: compile(lambda x: x + kept[0])(np.ones(2))):
        with pytest.raises(ValueError, match="another call of a traced function"):
            use()


def test_indices_are_checked_on_every_run(backend):
    f = compile(lambda x, i: x[i], backend=backend)
    assert_exact(f(np.arange(3.0), np.array([-3, 2])), [0, 2])
    for wrong in (np.array([0, 3]), np.array([0, -4]), np.array([0, 2**64 - 1], np.uint64)):
        with pytest.raises(IndexError, match=f"index {wrong[1]} is out of range"):
            f(np.arange(3.0), wrong)
    with pytest.raises(ValueError, match="index -1 is out of range"):
        ops.cross_entropy(np.ones((1, 2)), np.array([-1]))


def test_a_missing_trait_is_named():
    with pytest.raises(nativenn.Unsupported, match=r"exp: .* lacks the trait Elementwise.*Chain"):
        compile(ops.exp, backend=nativenn.traits.Backend())(np.ones(2))


@compile
def _doubled(x):
    return 2 * x


def test_a_compiled_function_serves_several_threads_and_pickles():
    arrays = [np.full(1 + i % 5, float(i)) for i in range(200)]
    with ThreadPoolExecutor(4) as pool:
        assert [y.tolist() for y in pool.map(_doubled, arrays)] == [
            (2 * x).tolist() for x in arrays
        ]
    assert pickle.loads(pickle.dumps(_doubled)) is _doubled
    assert pickle.loads(pickle.dumps(grad(ops.square)))(3.0) == copy.deepcopy(grad(ops.square))(3.0)
