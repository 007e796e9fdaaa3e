"""Second derivatives of the fused operations, as a gradient penalty takes them."""

import numpy as np
import pytest

from nativenn import grad, nn, ops
from tests.bounds import FINITE_DIFFERENCE, FINITE_STEP, assert_within
from tests.nn.support import SAME_FORMULA

torch = pytest.importorskip("torch")
F = torch.nn.functional

_rng = np.random.default_rng(0)
X, W = _rng.normal(size=(2, 4, 4, 4)), _rng.normal(size=4)
LABELS, SEEN = _rng.integers(4, size=(2, 4, 4)), np.tri(4, dtype=bool)


def attend(q, k, v, mask=0):
    return (q @ k.mT / 2 + mask).softmax(-1) @ v


def hidden(seen):
    return torch.tensor(seen).double().log()


CASES = {
    "softmax": (lambda x, w: ops.softmax(x * w, 1), lambda x, w: (x * w).softmax(1)),
    "log_softmax": (lambda x, w: ops.log_softmax(x * w), lambda x, w: (x * w).log_softmax(-1)),
    "cross_entropy": (
        lambda x, w: ops.cross_entropy(x * w, LABELS),
        lambda x, w: F.cross_entropy(x * w, torch.tensor(LABELS)),
    ),
    "layer_norm": (lambda x, w: ops.layer_norm(x, w, w), lambda x, w: F.layer_norm(x, (4,), w, w)),
    "rms_norm": (ops.rms_norm, lambda x, w: F.rms_norm(x, (4,), w, 1e-5)),
    "group_norm": (lambda x, w: ops.group_norm(x, 2, w, w), lambda x, w: F.group_norm(x, 2, w, w)),
    "attention": (lambda x, w: ops.attention(x, x, x * w), lambda x, w: attend(x, x, x * w)),
    "causal, grouped, with a mask that learns": (
        lambda x, w: ops.attention(x, x[:, :1], x[:, 1:2], mask=w * x[0, 0], causal=True),
        lambda x, w: attend(x, x[:, :1], x[:, 1:2], w * x[0, 0] + hidden(SEEN)),
    ),
    "interleaved, with key lengths": (
        lambda x, w: ops.attention(*[(x * w).transpose(0, 2, 1, 3)] * 3, key_lengths=[2, 4]),
        lambda x, w: attend(*[(x * w).transpose(1, 2)] * 3, hidden(SEEN[[1, 3], None, None])),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_penalty_has_pytorchs_gradients(name):
    ours, theirs = CASES[name]
    slopes = grad(lambda x, w: ops.sin(ours(x, w)).sum(), (0, 1))
    found = grad(lambda x, w: sum(ops.sin(d).sum() for d in slopes(x, w)), (0, 1))(X, W)
    inputs = [torch.tensor(array, requires_grad=True) for array in (X, W)]
    first = torch.autograd.grad(theirs(*inputs).sin().sum(), inputs, create_graph=True)
    wanted = torch.autograd.grad(sum(d.sin().sum() for d in first), inputs)
    for actual, expected in zip(found, wanted, strict=True):
        assert_within(actual, expected.numpy(), SAME_FORMULA)


@pytest.mark.parametrize("training", [False, True])
def test_a_critic_with_batch_norm_and_dropout_in_its_attention(training):
    class Penalty(nn.Module):
        def __init__(self):
            self.conv, self.norm = nn.Conv2d(16, 1), nn.BatchNorm()

        def score(self, x):
            h = ops.tanh(self.norm(self.conv(x)))
            return ops.sin(ops.attention(h, h, h, dropout=0.3)).mean()

        def forward(self, x):
            return ops.square(grad(self.score)(x)).sum((1, 2, 3))

    model = nn.Model(Penalty(), X.shape[1:], dtype="float64")
    state = model.state_dict()
    direction = {name: _rng.normal(size=t.shape) for name, t in model.parameters().items()}

    def penalty(step):
        twin = model._copy()  # Each copy draws the same dropout.
        twin.load_state_dict(state | {n: state[n] + step * d for n, d in direction.items()})
        return twin.forward(X, training=training).sum()

    # The third derivative is far larger than the first, so two steps cancel its term.
    near, far = ((penalty(h) - penalty(-h)) / (2 * h) for h in (FINITE_STEP, 2 * FINITE_STEP))
    wanted = (4 * near - far) / 3
    model.forward(X, training=training)
    model.backward(np.ones(2))
    found = sum((model.gradients()[name] * d).sum() for name, d in direction.items())
    assert_within(found, wanted, FINITE_DIFFERENCE * abs(wanted))
