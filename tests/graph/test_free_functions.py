"""Every function of `ops` keeps its lengths free, and so does its gradient."""

import numpy as np
import pytest

import nativenn
from nativenn import nn, ops
from nativenn._graph.tensor import Spec
from nativenn._graph.trace import tracing
from nativenn._lengths import LengthScope
from nativenn.ops._losses import mean_squared_error
from nativenn.ops._recurrent import gru_layer, lstm_layer, real_steps
from tests.bounds import assert_exact, assert_within
from tests.graph.backends import Decomposing, on
from tests.nn.support import SAME_FORMULA

_rng = np.random.default_rng(0)
W, FILTERS = _rng.normal(size=(4, 4)), _rng.normal(size=(4, 4, 3))

ELEMENTWISE = """abs cos elu erf exp gelu hard_sigmoid hard_swish leaky_relu log log1p relu sigmoid
silu sin softplus sqrt square stop_gradient tanh floor ceil round sign tan asin acos atan sinh cosh
asinh acosh atanh expm1"""
REDUCTIONS = (
    "sum mean var max min logsumexp argmax cumsum softmax log_softmax std prod sort argsort"
)
RANDOM = ["dropout", "random_normal", "random_uniform"]


def _each(name):
    return lambda x: getattr(ops, name)(x)


def _along_each_axis(name):
    return lambda x: [getattr(ops, name)(x, axis) for axis in range(3)]


def _heads(x):
    return x.reshape(x.shape[0], 2, 2, x.shape[2]).mT


def _recurrent(layer, gates, states):
    def apply(x):
        batch, _, steps = x.shape
        weight = ops.concat([W] * gates)
        tensors = weight, weight / 2, weight[:, 0], weight[:, 1]
        lengths = ops.arange(batch) % (steps + 1)
        return layer(x.transpose(2, 0, 1), tensors, [x.mean(2)] * states, lengths, True)

    return apply


# Each is a function of `(b, 4, n)`. A case is named for the function of `ops` that it tries.
CASES = {
    **{name: _each(name) for name in ELEMENTWISE.split()},
    **{name: _along_each_axis(name) for name in REDUCTIONS.split()},
    "affine_grid": lambda x: ops.affine_grid(x[:, :2, :1] * W[0, :3], (*x.shape, x.shape[0])),
    "arange": lambda x: [x * ops.arange(x.shape[2]), ops.arange(x.size, 1.5, -x.shape[0] - 1)],
    "attention": lambda x: [
        ops.attention(_heads(x), _heads(x)[:, :1], _heads(x)[:, 1:], causal=True),
        ops.attention(_heads(x)[:, :, -2:], _heads(x), _heads(x), mask=x[:, :1, None]),
        ops.attention(*[x[:, None]] * 3),
        ops.attention(*[x[:, None]] * 3, causal=True, key_lengths=ops.argmax(x[:, :, 0], 1)),
    ],
    "avg_pool": lambda x: [
        ops.avg_pool(x, 2, 3, 1, ceil_mode=True, count_include_pad=False),
        ops.avg_pool(x, x.shape[2:]),
    ],
    "broadcast_to": lambda x: ops.broadcast_to(x[:1, :, -1:], (x.shape[2], *x.shape)),
    "clip": lambda x: ops.clip(x, 1 / x.shape[0], x.shape[2] / 9),
    "concat": lambda x: ops.concat([x, x[..., 1:]], 2),
    "conv": lambda x: [
        ops.conv(x, FILTERS, W[0], stride=2, padding="same"),
        ops.conv(x[:, :, None], FILTERS[:, :2, None], padding=(0, 2), dilation=2, groups=2),
    ],
    "conv_transpose": lambda x: ops.conv_transpose(x, FILTERS, stride=2, output_padding=1),
    "cross_entropy": lambda x: ops.cross_entropy(x, ops.argmax(-x, 1)),
    "dft": lambda x: [ops.dft(x[..., None]), ops.dft(x[:, :2].mT, 0, inverse=True)],
    "einsum": lambda x: [ops.einsum("bcn,bdn->dcb", x, x), ops.einsum("bnn->n", x.mT @ x)],
    "expand_dims": lambda x: ops.expand_dims(x, (0, 2)),
    "eye": lambda x: x @ ops.eye(x.shape[2], x.shape[0], k=-1),
    "flip": ops.flip,
    "fold": lambda x: ops.fold(x, (2, x.shape[2] + 1), 2),
    "full": lambda x: [ops.full(x.shape, 0.5), ops.full(2, x.size), ops.full(x.shape, x.sum(0))],
    "grid_sample": lambda x: ops.grid_sample(x[:, None], _heads(x), padding_mode="reflection"),
    "group_norm": lambda x: ops.group_norm(x, 2, W[0], W[1]),
    "interpolate": lambda x: [
        ops.interpolate(x, scale_factor=1.5, mode="linear"),
        ops.interpolate(x[:, None], (x.shape[0], 3), mode="cubic", align_corners=True),
    ],
    "layer_norm": lambda x: [ops.layer_norm(x), ops.layer_norm(x.mT, W[0], W[1])],
    "linear": lambda x: [ops.linear(x.mT, W, W[0]), ops.linear(x, x[0])],
    "matmul": lambda x: [x.mT @ x, W @ x, x @ x[0, 0], x[:1] @ x.mT],
    "max_pool": lambda x: [ops.max_pool(x, 3, 2, "same"), ops.max_pool(x, 2, ceil_mode=True)],
    "max_pool_indices": lambda x: ops.max_pool_indices(x, 3, 2, 1),
    "maximum": lambda x: ops.maximum(x, 4 / x.shape[2]),
    "minimum": lambda x: ops.minimum(x, x.mean(0)),
    "norm": lambda x: [ops.norm(x), ops.norm(x, 3, 2)],
    "one_hot": lambda x: x * ops.one_hot(ops.argmax(x, 2), x.shape[2]),
    "ones": lambda x: x + ops.ones(x.shape[1:]),
    "ones_like": lambda x: x + ops.ones_like(x, "int32"),
    "pad": lambda x: [
        ops.pad(x, (1, x.shape[0]), constant_values=x.shape[2]),
        *(ops.pad(x, (3, x.shape[0]), mode) for mode in ("edge", "reflect", "symmetric", "wrap")),
    ],
    "repeat": lambda x: [ops.repeat(x, 2), ops.repeat(x, x.shape[0], 2)],
    "reshape": lambda x: [x.reshape(-1), x.reshape(x.shape[2], -1, 2)],
    "rms_norm": lambda x: ops.rms_norm(x, x[0, 0]),
    "roi_align": lambda x: ops.roi_align(x[:, None], x[0].T, ops.argmax(x[:, 0], 0), 2),
    "roll": lambda x: [ops.roll(x, x.shape[0], 2), ops.roll(x, -3)],
    "rotary_embedding": lambda x: ops.rotary_embedding(x.mT, x[0, :2].T, x[0, 2:].T),
    "scatter_add": lambda x: [
        ops.scatter_add(x, ops.argsort(x) // 2, x),
        ops.scatter_add(x, ops.arange(x.shape[0])[:, None, None] // 2, x, 0),
    ],
    "split": lambda x: [*ops.split(x, [2, x.shape[2] + 2], 2), *ops.split(x.reshape(-1), 4)],
    "squeeze": lambda x: ops.squeeze(x[:, :1], 1),
    "stack": lambda x: ops.stack([x, -x], 1),
    "stft": lambda x: ops.stft(ops.concat([x] * 4, 2), W[0], 3),
    "swapaxes": lambda x: ops.swapaxes(x, 0, 2),
    "take": lambda x: [ops.take(x, [0, x.shape[2] - 1, -1], 2), ops.take(x, ops.arange(3))],
    "take_along_axis": lambda x: ops.take_along_axis(x, ops.argmax(x, 2, keepdims=True), 2),
    "tile": lambda x: ops.tile(x, (x.shape[2], 1, 2)),
    "top_k": lambda x: [*ops.top_k(x, 2, 1), *ops.top_k(x, x.shape[2] // 2)],
    "transpose": ops.transpose,
    "update_slice": lambda x: ops.update_slice(x, -x[:, :1], ops.argmax(x[0, :, 0]), 1),
    "tril": lambda x: ops.tril(x, x.shape[0] - 3),
    "triu": lambda x: [ops.triu(x > 0), ops.triu(x[0, 0], 1)],
    "where": lambda x: ops.where(ops.arange(x.shape[2]) < x.shape[0], x.shape[2], x),
    "zeros": lambda x: ops.concat([x, ops.zeros(x.shape)]),
    "zeros_like": lambda x: x + ops.zeros_like(x),
    "operators": lambda x: [x / x.shape[2], x.shape[0] ** -x, x ** x.shape[0], x.size - x],
    "indexing": lambda x: [x[-1, :, x.shape[2] // 2], x[::-2, 1:, x.shape[2] - 4 : x.shape[0]]],
    "mean_squared_error": lambda x: mean_squared_error(x, ops.flip(x)),
    "cond": lambda x: ops.cond(x.sum() > 9, ops.tanh, lambda x: x * x.mean(0), x),
    "scan": lambda x: ops.scan(
        lambda h, x: (ops.tanh(x + h @ W), h), x[..., 0], x.transpose(2, 0, 1)
    ),
    "while_loop": lambda x: x * ops.while_loop(lambda n: n < x.size, lambda n: 2 * n, 1),
    "real_steps": lambda x: real_steps(ops.arange(x.shape[0]), x.shape[2]),
    "lstm_layer": _recurrent(lstm_layer, 4, 2),
    "gru_layer": _recurrent(gru_layer, 3, 1),
}


def with_gradient(case):
    def results(x):
        found = case(x)
        return list(found) if isinstance(found, (tuple, list)) else [found]

    return lambda x: [*results(x), nativenn.grad(lambda x: sum(map(_score, results(x))))(x)]


def _score(t):
    return ops.sum(ops.sin(t))


def test_every_function_has_a_case():
    assert set(ops.__all__) <= {*CASES, *RANDOM, "nonzero", "debug"}


def assert_one_trace_serves_all(name, backend):
    scope = LengthScope([5, 9])
    with tracing(np.dtype("float64"), backend) as trace:
        shape = scope.axes[0], 4, scope.axes[1]
        with_gradient(CASES[name])(trace.input(("x", 0), Spec(shape, trace.dtype)))
    assert [condition for condition in scope.conditions if condition.fixes] == []
    for lengths in (1, 1), (1, 2), (2, 1), (3, 3), (4, 4), (9, 5), (300, 1000):
        assert scope.evaluate(lengths) is not None, lengths


@pytest.mark.parametrize("name", CASES)
def test_no_condition_parts_one_positive_length_from_another(name):
    assert_one_trace_serves_all(name, nativenn.get_backend("native"))


@pytest.mark.parametrize("name", ["attention", "group_norm", "layer_norm", "rms_norm"])
def test_a_decomposition_keeps_its_lengths_free(name):
    assert_one_trace_serves_all(name, Decomposing())


@pytest.mark.parametrize("name", CASES)
def test_a_plan_with_free_lengths_equals_a_fresh_trace(name, rng):
    f, traced = with_gradient(CASES[name]), []
    shared = nativenn.compile(lambda x: traced.append(1) or f(x))
    for b, n in (5, 9), (6, 10):
        shared(np.ones((b, 4, n)))
    for b, n in (7, 13), (1, 1):
        x = rng.uniform(0.1, 2, (b, 4, n))
        for actual, expected in zip(shared(x), nativenn.compile(f)(x), strict=True):
            assert actual.dtype == expected.dtype
            assert_within(actual, expected, SAME_FORMULA * max(1, np.abs(expected).max(initial=0)))
        assert len(traced) == 2 or n == 1


def test_random_draws_keep_their_lengths_free_and_are_those_of_a_fixed_shape():
    class Noisy(nn.Module):
        def __init__(self, fixes):
            super().__init__()
            self.fixes = fixes

        def forward(self, x):
            x = x.reshape(len(x), 3) if self.fixes else x
            traced.append(self.fixes)
            return ops.dropout(x) + ops.random_normal(x.shape) * ops.random_uniform(x.shape[:1])[0]

    traced = []
    free, fixed = (nn.Model(Noisy(fixes), (3,), seed=1) for fixes in (False, True))
    traced.clear()
    for n in range(2, 8):
        x = np.ones((n, 3), "float32")
        assert_exact(free.forward(x, training=True), fixed.forward(x, training=True))
        assert_exact(free.backward(x, input_grad=True), fixed.backward(x, input_grad=True))
    assert traced.count(False) <= 2


MADE_OF_NUMBERS = [
    lambda m, n: m.arange(n),
    lambda m, n: m.arange(n, -3, -2),
    lambda m, n: m.arange(2, n, dtype="float32"),
    lambda m, n: m.arange(-1, n / 2, 0.25),
    lambda m, n: m.zeros((n, 2), bool),
    lambda m, n: m.ones(n),
    lambda m, n: m.full((2, n), n),
    lambda m, n: m.full(n, True),
    lambda m, n: m.full((n, 2), [0.5, n]),
    lambda m, n: m.full(2, n + 0.75, "int16"),
    lambda m, n: m.eye(n),
    lambda m, n: m.eye(3, n, n - 3, "uint8"),
    lambda m, n: m.zeros_like(m.arange(n)),
    lambda m, n: m.ones_like(m.arange(n), "float32"),
    lambda m, n: m.tril(m.ones((2, n, 3)), -1),
    lambda m, n: m.triu(m.arange(n), 1),
    lambda m, n: m.triu(m.full((n, n), -np.inf), 1),
]


@on("native", "reference", "chain")
@pytest.mark.parametrize("make", MADE_OF_NUMBERS)
def test_tensors_made_from_lengths_are_numpys(make, backend):
    compiled = nativenn.compile(lambda x: make(ops, x.shape[0]), backend=backend)
    for n in 4, 5, 0, 1, 7:
        expected = make(np, n)
        for actual in compiled(np.ones(n)), make(ops, n):
            assert actual.dtype == expected.dtype
            assert_exact(actual, expected)


@pytest.mark.parametrize("mode", ["edge", "reflect", "symmetric", "wrap"])
def test_padding_of_any_width_is_numpys(mode):
    padded = nativenn.compile(lambda x: ops.pad(x, [(7, x.shape[0] // 2)], mode))
    for n in 9, 8, 1, 2, 3:
        assert_exact(padded(np.arange(n)), np.pad(np.arange(n), (7, n // 2), mode))
    with pytest.raises(ValueError, match=r"axis 0 of shape \(0,\) is empty"):
        padded(np.arange(0))


def test_floats_that_are_made_from_lengths_have_the_traces_type():
    def f(x):
        n = x.shape[0]
        return ops.zeros(n), ops.eye(n), ops.full(n, 1 / n), ops.arange(n / 2), x / n, x + [n]  # noqa: RUF005

    compiled = nativenn.compile(f)
    assert {y.dtype.name for n in (2, 3) for y in compiled(np.ones(n, "float32"))} == {"float32"}


def test_a_length_widens_integers_only_where_it_does_not_fit():
    added = nativenn.compile(lambda i: i[:1] + i.shape[0])
    results = [added(np.zeros(n, "uint8")) for n in (3, 4, 255, 256, 5)]
    assert [y.item() for y in results] == [3, 4, 255, 256, 5]
    assert [y.dtype.name for y in results] == ["uint8", "uint8", "uint8", "int64", "uint8"]


def test_an_error_names_the_length_of_its_own_call():
    take, last = nativenn.compile(lambda x, i: x[i]), nativenn.compile(lambda x: x[3])
    for n in 5, 6:
        take(np.ones(n), np.array(4))
        last(np.ones(n))
    with pytest.raises(IndexError, match="index 4 is out of range for an axis of length 3, which"):
        take(np.ones(3), np.array(4))
    with pytest.raises(IndexError, match=r"3 is outside axis 0 of shape \(3,\)"):
        last(np.ones(3))


@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (lambda: ops.arange(0, 5, 0), ValueError, "step is 0"),
        (lambda: ops.arange(np.inf), ValueError, "stop is inf, but must be finite"),
        (lambda: ops.arange(1e30), ValueError, "must be at most"),
        (lambda: ops.arange(ops.ones(1).sum()[None]), TypeError, "stop decides a shape"),
        (lambda: ops.zeros(-1), ValueError, "zeros: a length in shape is -1"),
        (lambda: ops.ones(2.0), TypeError, "must be an integer"),
        (lambda: ops.ones(2, "float16"), TypeError, "ones: dtype is 'float16'"),
        (lambda: ops.full(2, "a"), TypeError, "full: "),
        (lambda: ops.full(2, [1, 2, 3]), ValueError, "broadcast"),
        (lambda: ops.eye(2, k=0.5), TypeError, "eye: k must be an integer"),
        (lambda: ops.tril(1.0), ValueError, "tril: x is a scalar"),
    ],
)
def test_bad_arguments_are_refused_inside_and_outside_a_trace(f, error, message):
    for call in f, nativenn.compile(f):
        with pytest.raises(error, match=message):
            call()
