"""Attention and the norms as functions, on their kernels and as their decompositions."""

import numpy as np
import pytest

import nativenn
from nativenn import ops
from tests.bounds import PRINTED, assert_exact, assert_within
from tests.graph.backends import FUSED, Decomposing, on
from tests.graph.test_plans import kernels, planned
from tests.nn.support import SAME_FORMULA

SWAP = (0, 2, 1, 3)
_SOME = np.array([[1, 0, 1, 1, 0], [0, 1, 1, 0, 1], [1, 1, 0, 0, 0]], bool)
_GROUPED = (2, 4, 3, 5), (2, 2, 5, 5), (2, 2, 5, 3)


def _theirs(f, q, k, v, mask=None, **options):
    return f.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True, **options)


def _swapped(*tensors):
    return (t.swapaxes(1, 2) if hasattr(t, "swapaxes") else t.transpose(SWAP) for t in tensors)


# Our function, the same from torch.nn.functional, and the shapes of their arguments.
TWINS = {
    "layer_norm": (
        ops.layer_norm,
        lambda f, x, w, b: f.layer_norm(x, (5,), w, b),
        [(2, 3, 5), (5,), (5,)],
    ),
    "layer_norm-bias-alone": (
        lambda x, b: ops.layer_norm(x, None, b, eps=0.5),
        lambda f, x, b: f.layer_norm(x, (5,), eps=0.5) + b,
        [(5,), (5,)],
    ),
    "rms_norm": (ops.rms_norm, lambda f, x, w: f.rms_norm(x, (5,), w, 1e-5), [(3, 5), (5,)]),
    "group_norm": (
        lambda x, w, b: ops.group_norm(x, 2, w, b),
        lambda f, x, w, b: f.group_norm(x, 2, w, b),
        [(2, 6, 2, 2), (6,), (6,)],
    ),
    "grouped-heads": (ops.attention, _theirs, _GROUPED),
    "interleaved": (
        lambda *qkv: ops.attention(*_swapped(*qkv), mask=_SOME, scale=-0.7),
        lambda f, *qkv: _theirs(f, *_swapped(*qkv), qkv[0].new_tensor(_SOME) > 0, scale=-0.7),
        [(2, 3, 4, 5), (2, 5, 2, 5), (2, 5, 2, 3)],
    ),
    "learned-mask": (
        lambda q, k, v, mask: ops.attention(q, k, v, mask=mask),
        _theirs,
        [*_GROUPED, (4, 1, 5)],
    ),
    "one-tensor-causal": (
        lambda x: ops.attention(x, x, x, causal=True),
        lambda f, x: _theirs(f, x, x, x, is_causal=True),
        [(1, 2, 4, 3)],
    ),
}


def test_the_decomposing_backend_has_no_fused_trait():
    assert not issubclass(Decomposing, FUSED)


@on()
@pytest.mark.parametrize(("ours", "theirs", "shapes"), TWINS.values(), ids=TWINS)
def test_values_and_gradients_match_pytorch(torch, rng, backend, ours, theirs, shapes):
    arrays = [rng.normal(size=shape) for shape in shapes]
    inputs = [torch.tensor(a, requires_grad=True) for a in arrays]
    y = theirs(torch.nn.functional, *inputs)
    expected = [y.detach(), *torch.autograd.grad(y.sin().sum(), inputs)]
    grads = nativenn.grad(lambda arrays: ops.sin(ours(*arrays)).sum(), backend=backend)(arrays)
    found = [nativenn.compile(ours, backend=backend)(*arrays), *grads]
    for a, b in zip(found, expected, strict=True):
        assert_within(a, b, SAME_FORMULA)


@on()
def test_norms_keep_their_digits_and_eps_is_under_the_root(backend):
    y = nativenn.compile(ops.layer_norm, backend=backend)(np.float32([30000, 30002, 30007]))
    assert_within(y, [-1.019049, -0.339683, 1.358732], PRINTED)
    y = nativenn.compile(ops.rms_norm, backend=backend)(np.float32([0.003, 0.004]), eps=1e-5)
    assert_within(y, [0.632456, 0.843274], PRINTED)


def _averages(backend, values, heads, queries, **options):
    """Return attention's result and the gradient of ``v``, where all scores are equal."""
    v = np.array(values, float)[None, :, :, None]

    def f(v):
        return ops.attention(np.zeros((1, heads, queries, 1)), v * 0, v, **options)

    both = nativenn.compile(
        lambda v: (f(v), nativenn.grad(lambda v: f(v).sum())(v)), backend=backend
    )
    return [array.ravel() for array in both(v)]


@on()
def test_known_answers_of_attention(backend):
    y, dv = _averages(backend, [[2, 6]], 1, 2, mask=[[True, True], [False, False]])
    assert_exact([y, dv], [[4, 0], [0.5, 0.5]])
    assert_within(_averages(backend, [[3, 6, 12]], 1, 2, causal=True)[0], [4.5, 7], SAME_FORMULA)
    assert_exact(_averages(backend, [[3]], 1, 3, causal=True)[0], [0, 0, 3])
    assert_exact(_averages(backend, [[5], [9]], 4, 1)[0], [5, 5, 9, 9])
    assert_exact(_averages(backend, [[]], 1, 2)[0], [0, 0])


@on("native", "decomposing")
@pytest.mark.parametrize("spoiled", [1, 2])
@pytest.mark.parametrize("hiding", [{"causal": True}, {"mask": np.tri(4, dtype=bool)}])
def test_a_hidden_nan_reaches_no_result_or_gradient(backend, hiding, spoiled, rng):
    def results(qkv):
        def earlier(qkv):
            return ops.attention(*qkv, **hiding)[:, :, :3]

        y = ops.attention(*qkv, **hiding)
        return y, nativenn.grad(lambda qkv: earlier(qkv).sum())(qkv)[0][:, :, :3]

    qkv = list(rng.normal(size=(3, 1, 2, 4, 5)))
    y, dq = nativenn.compile(results, backend=backend)(qkv)
    qkv[spoiled][:, :, 3] = np.nan
    spoiled_y, spoiled_dq = nativenn.compile(results, backend=backend)(qkv)
    assert_within(spoiled_y[:, :, :3], y[:, :, :3], SAME_FORMULA)
    assert_within(spoiled_dq, dq, SAME_FORMULA)
    assert np.isnan(spoiled_y[:, :, 3]).all()


@pytest.mark.parametrize(("queries", "heads"), [(3, 2), (1, 2), (3, 1)])
def test_the_heads_of_a_linear_layer_are_never_copied(queries, heads):
    def f(q, k, v, dy):
        def loss(qkv):
            split = (t.reshape(2, -1, heads, 4).transpose(SWAP) for t in qkv)
            return (ops.attention(*split).transpose(SWAP).reshape(dy.shape) * dy).sum()

        return nativenn.grad(loss)((q, k, v))

    shapes = [(2, length, 4 * heads) for length in (queries, 5, 5, queries)]
    found = kernels(f, *shapes, backend="numpy")
    assert {"attention", "attention_grad"} <= set(found)
    assert "transpose" not in found


def test_no_value_has_the_size_of_the_scores():
    def f(x, real):
        def loss(x):
            return ops.attention(x, x, x, mask=real[:, None, None] > 0, causal=True).sum()

        return nativenn.grad(loss)(x)

    graph = planned(f, (2, 3, 1000, 4), (2, 1000), backend="numpy").graph
    assert max(t.size for node in graph for t in node.outputs) == 2 * 3 * 1000 * 4


def test_transposes_compose(rng):
    def f(x):
        return x.transpose(1, 2, 0).transpose(0, 2, 1)

    x = rng.normal(size=(2, 3, 4))
    assert_exact(nativenn.compile(f)(x), f(x))
    assert_exact(nativenn.grad(lambda y: (f(y) * f(x)).sum())(x), x)
    assert kernels(f, x.shape) == ["transpose"]
    assert kernels(lambda x: ops.exp(f(f(x))), x.shape) == ["exp"]


X = np.ones((2, 4, 3, 5))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ops.layer_norm(np.ones(())), ValueError, "layer_norm: .*needs an axis"),
        (lambda: ops.layer_norm(X, None, np.ones(3)), ValueError, r"bias has shape \(3,\).*\(5,\)"),
        (lambda: ops.rms_norm(X, eps=-1), ValueError, "rms_norm: eps is -1"),
        (lambda: ops.group_norm(X, 3), ValueError, "must divide the 4 channels"),
        (lambda: ops.group_norm(X, 2, np.ones(2)), ValueError, r"weight has shape \(2,\)"),
        (lambda: ops.group_norm(np.ones(4), 2), ValueError, r"\(N, C, \*spatial\)"),
        (lambda: ops.attention(X[0], X, X), ValueError, r"\(N, heads, length, width\)"),
        (lambda: ops.attention(X, X[:, :3], X[:, :3]), ValueError, "3 heads of k must divide"),
        (lambda: ops.attention(X, X, X, mask=np.ones((2, 3))), ValueError, "mask has shape"),
        (lambda: ops.attention(X, X, X, mask=X[None] > 0), ValueError, "mask has shape"),
        (lambda: ops.attention(X, X, X, mask=np.eye(3, dtype=int)), TypeError, "mask != 0"),
        (lambda: ops.attention(X, X, X, causal=1), TypeError, "causal must be True or False"),
        (lambda: ops.attention(X, X, X, dropout=2), ValueError, "from 0 to 1"),
        (lambda: ops.attention(X, X, X, dropout=0.1), ValueError, "attention: .*model's seed"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
