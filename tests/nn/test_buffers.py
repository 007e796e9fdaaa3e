"""`nn.Buffer`: a module's state that does not learn."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nativenn import nn, ops, optim

# Small whole numbers keep the sums exact.
X = np.arange(8.0).reshape(4, 2)


class Scaled(nn.Module):
    def __init__(self, scale=None):
        self.scale, self.steps = scale or nn.Buffer(2, 2.0), nn.Buffer((), dtype="int64")
        self.weight = nn.Parameter(2, 1.0)

    def forward(self, x):
        y = x * self.weight * self.scale
        if self.training:
            self.scale = self.scale + x.max(0)
            self.steps += 1
        return y


class Assigning(nn.Module):
    def __init__(self, act):
        self.a, self.b, self.act = nn.Buffer(2, 1.0), nn.Buffer(2, 2.0), act
        self.count, self.listed = nn.Buffer((), dtype="int64"), [nn.Buffer(2)]

    def forward(self, x):
        if self.training:
            self.act(self, x)
        return x * self.a


@pytest.mark.parametrize("backend", ["native", "numpy"])
def test_the_backward_pass_sees_the_value_that_forward_read(backend):
    model = nn.Model(Scaled(), 2, backend=backend)
    assert_array_equal(model.forward(X, training=True), 2 * X)
    assert_array_equal(model.backward(np.ones_like(X), input_grad=True), np.full_like(X, 2))
    assert_array_equal(model.gradients()["weight"], 2 * X.sum(0))
    assert_array_equal(model.predict(X), X * [8, 9])
    assert model.buffers()["steps"] == 1
    assert list(model.parameters()) == ["weight"]


def test_predictions_follow_a_live_buffer():
    model = nn.Model(Scaled(), 2)
    scale = model.buffers()["scale"]
    for value in (3, 5):
        scale[:] = value
        assert_array_equal(model.predict(X), value * X)


def test_a_resume_is_exact(tmp_path):
    model = nn.Model(Scaled(nn.Buffer(2, 0.5)), 2)
    whole = nn.Trainer(model, nn.MseLoss(), optim.Adam())
    whole.fit(X, X, batch_size=3)
    whole.save(tmp_path / "run")
    resumed = nn.Trainer.load(tmp_path / "run", custom=[Scaled])
    assert resumed.fit(X, X, batch_size=3) == whole.fit(X, X, batch_size=3)
    for name, array in model.state_dict().items():
        assert_array_equal(resumed.model.state_dict()[name], array)
    assert resumed.model.buffers()["steps"] == 4


def test_a_failed_step_and_a_frozen_module_leave_buffers_alone():
    model = nn.Model(Scaled(), 2)
    with pytest.raises(nn.NonFiniteLoss):
        nn.Trainer(model, nn.MseLoss(), optim.Sgd()).step(X, X * np.nan)
    model.freeze()
    model.forward(X, training=True)
    assert_array_equal(model.buffers()["scale"], [2, 2])
    assert model.buffers()["steps"] == 0


def swap(self, x):
    self.a, self.b = self.b, self.a


def in_a_loop(self, x):
    def step(carry, row):
        self.a = self.a + row
        return carry, row

    ops.scan(step, x[0], x)


def in_a_branch(self, x):
    def double():
        self.a = self.a * 2
        return x

    def reset():
        self.b = self.a * 0
        return x

    ops.cond(x.sum() < 0, double, reset)


@pytest.mark.parametrize(
    ("act", "a", "b"),
    [(swap, [2, 2], [1, 1]), (in_a_loop, [13, 17], [2, 2]), (in_a_branch, [1, 1], [0, 0])],
)
def test_later_reads_see_an_assignment(act, a, b):
    model = nn.Model(Assigning(act), 2)
    assert_array_equal(model.forward(X, training=True), X * a)
    assert_array_equal(model.buffers()["a"], a)
    assert_array_equal(model.buffers()["b"], b)


@pytest.mark.parametrize(
    ("act", "error", "message"),
    [
        (lambda self, x: setattr(self, "a", x), ValueError, r"'a' has shape \(2,\), but is"),
        (lambda self, x: setattr(self, "count", x.sum()), TypeError, "holds integers"),
        (lambda self, x: setattr(self, "other", x), AttributeError, "an nn.Buffer"),
        (lambda self, x: self.listed.__setitem__(0, x[0]), AttributeError, "as a whole"),
    ],
)
def test_a_wrong_assignment_is_refused(act, error, message):
    with pytest.raises(error, match=message):
        nn.Model(Assigning(act), 2)


def test_a_prediction_cannot_assign():
    class Counting(nn.Module):
        calls = nn.Buffer(())

        def forward(self, x):
            self.calls = self.calls + 1
            return x

    with pytest.raises(AttributeError, match=r"if self\.training"):
        nn.Model(Counting(), 2)
