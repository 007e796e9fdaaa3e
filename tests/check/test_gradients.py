"""`check_gradients`: it names the layer that is wrong, and no other."""

from dataclasses import dataclass

import numpy as np
import pytest

import nativenn
from nativenn import models, nn, ops
from nativenn.backends.numpy import NumpyBackend
from nativenn.check import check_gradients
from tests.bounds import assert_exact
from tests.release import runs


@dataclass(frozen=True)
class PReLU(nn.Layer):
    fault: str = ""

    def init(self, ctx, input_shape):
        ctx.add_param("weight", (1,), 0.25)

    def forward(self, ctx, x):
        ctx.saved = x
        y = np.where(x > 0, x, ctx.params["weight"] * x)
        return y.astype("float32") if "float32" in self.fault else y

    def backward_params(self, ctx, dy):
        slope = np.vdot(dy, np.minimum(ctx.saved, 0))
        if self.fault == "adds":
            ctx.grads["weight"] += slope
        elif self.fault != "forgets":
            ctx.grads["weight"] = [slope / (len(dy) if self.fault == "mean" else 1)]

    def backward_input(self, ctx, dy):
        dx = np.where(ctx.saved > 0, dy, ctx.params["weight"] * dy)
        if self.fault == "last":
            dx.flat[-1] = 0
        factors = {"twice": 2, "twice in float32": 2, "slightly": 1.001, "NaN": np.nan}
        return dx * factors.get(self.fault, 1)


def around(*layers):
    return nn.Model([nn.Linear(6), *layers, nn.Tanh(), nn.Linear(2)], (5,))


@pytest.mark.parametrize(
    ("fault", "tensor", "pattern"),
    [
        ("twice", "its input", "a constant factor of 2"),
        ("twice in float32", "its input", ""),
        ("slightly", "its input", "a constant factor of 1.001"),
        ("last", "its input", ""),
        ("NaN", "its input", "it is not finite"),
        ("mean", "'1.weight'", "a constant factor of 0.25"),
        ("adds", "'1.weight'", ""),
        ("forgets", "'1.weight'", ""),
    ],
)
def test_the_wrong_layer_is_named(fault, tensor, pattern, rng):
    report = check_gradients(around(PReLU(fault)), rng.normal(size=(4, 5)))
    (failure,) = report.failures
    assert not report.ok
    assert failure.operation == "layer '1' (PReLU)"
    assert failure.call.startswith(f"the gradient of {tensor}")
    assert pattern in str(failure)
    assert report.to_dict()["operations"]["layer '0' (Linear)"]["status"] == "passed"


def test_two_faults_that_cancel_are_both_named(rng):
    @dataclass(frozen=True)
    class Scaled(nn.Layer):
        factor: float

        def forward(self, ctx, x):
            return x

        def backward_input(self, ctx, dy):
            return dy * self.factor

    report = check_gradients(around(Scaled(2), Scaled(0.5)), rng.normal(size=(4, 5)))
    assert [f.operation for f in report.failures] == ["layer '1' (Scaled)", "layer '2' (Scaled)"]


def test_a_fault_that_shows_only_when_a_layer_is_used_twice(rng):
    kept = {}

    class Square(nn.Layer):
        def forward(self, ctx, x):
            kept["x"] = x.copy()
            return x * x

        def backward_input(self, ctx, dy):
            return 2 * kept["x"] * dy

    report = check_gradients(around(Square(), Square()), rng.normal(size=(4, 5)))
    assert [failure.operation for failure in report.failures] == ["all layers together"]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("fill", [0.0, 1.0])
def test_no_false_alarm_at_a_kink(fill, seed):
    layers = [nn.ReLU(), PReLU(), nn.MaxPool2d(2), nn.ReLU6(), nn.Hardswish(), nn.LeakyReLU()]
    report = check_gradients(
        nn.Model(layers, (3, 40, 40)), np.full((8, 3, 40, 40), fill), seed=seed
    )
    assert report.ok, str(report)
    assert not any(outcome.skipped for outcome in report.outcomes.values())


def test_no_false_alarm_for_a_layer_that_works_in_float32(rng):
    assert check_gradients(around(PReLU("float32")), rng.normal(size=(4, 5))).ok


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", runs.NETWORKS)
def test_every_layer_passes_and_the_model_stays_as_it_is(name, training, rng):
    model = runs.start(name, "native", "float32").model
    before = model.state_dict()
    report = check_gradients(model, rng.normal(size=(4, *model.input_shape)), training=training)
    assert report.ok, str(report)
    assert all(o.passed and not o.skipped for o in report.outcomes.values()), str(report)
    for key, array in model.state_dict().items():
        assert_exact(array, before[key])


def test_modules_with_ids_shared_weights_and_stopped_gradients(rng):
    class Straight(nn.Module):
        def __init__(self):
            self.lstm = nn.LSTM(3)

        def forward(self, x, lengths):
            h = self.lstm(x, lengths=lengths)
            return h + ops.stop_gradient(ops.tanh(h) - h), ops.logsumexp(h, axis=-1)

    gpt = models.gpt(11, width=8, depth=1, heads=2, length=5, dropout=0.2)
    two = nn.Model(Straight(), {"x": (4, 2), "lengths": nn.Input((), "int64")})
    batch = {"x": rng.normal(size=(2, 4, 2)), "lengths": [4, 2]}
    for report in check_gradients(gpt, rng.integers(11, size=(2, 5))), check_gradients(two, batch):
        assert report.ok, str(report)
        assert report.outcomes["all layers together"].passed


def test_a_first_layer_needs_no_gradient_for_its_input(rng):
    class First(PReLU):
        backward_input = nn.Layer.backward_input

    report = check_gradients(nn.Model([First(), nn.Linear(2)], (5,)), rng.normal(size=(4, 5)))
    first = report.outcomes["layer '0' (First)"]
    assert (report.ok, first.passed, first.skipped.total()) == (True, 1, 1)


def loss(params, x, labels, rate):
    hidden = ops.relu(x @ params["w"] + params["b"])
    return ops.cross_entropy(ops.tanh(hidden), labels) + rate * ops.sum(ops.sqrt(abs(x)))


def test_a_function_on_a_right_backend_and_on_a_wrong_one(rng):
    class Steep(NumpyBackend):
        def _cross_entropy(self, grad, logits, labels):
            value = super()._cross_entropy(grad, logits, labels)
            if grad is not None:
                grad *= 2
            return value

    params = {"w": rng.normal(size=(3, 4)).astype("float32"), "b": np.zeros(4)}
    inputs = params, rng.normal(size=(5, 3)), np.arange(5) % 4, 0.1
    assert check_gradients(loss, *inputs).outcomes["loss"].passed == 4
    wrong = check_gradients(nativenn.compile(loss, backend=Steep), *inputs)
    assert {failure.call.split(",")[0] for failure in wrong.failures} == {
        "the gradient of array 0 of argument 0",
        "the gradient of array 1 of argument 0",
        "the gradient of argument 1",
    }


def test_a_gradient_of_zero_passes_and_one_that_cannot_be_measured_does_not(rng):
    x = rng.normal(size=(3, 7))
    assert check_gradients(lambda x: ops.sum(ops.softmax(x)), x).ok
    report = check_gradients(lambda x: ops.log(-abs(x)), x)
    assert (report.ok, report.failures) == (False, [])
    assert "not finite and smooth" in str(report)


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"a layer goes in a model"):
        check_gradients(PReLU(), np.ones((2, 5)))
    with pytest.raises(TypeError, match="takes one batch"):
        check_gradients(around(), np.ones((2, 5)), np.ones(2))
