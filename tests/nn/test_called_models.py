"""`model(x)` within a module, a loss or a compiled function."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nativenn
from nativenn import nn, ops, optim

# The same sums in another order, of a few terms near 1.
FLOAT64_ROUNDING, FLOAT32_ROUNDING = {"atol": 1e-12}, {"atol": 1e-5}
X = np.random.default_rng(0).normal(size=(6, 4))


class Gain(nn.Layer):
    def init(self, ctx, input_shape):
        ctx.add_param("gain", (), 3.0)

    def forward(self, ctx, x):
        return x * ctx.params["gain"]

    def backward_input(self, ctx, dy):
        return dy * ctx.params["gain"]


def network(*more):
    layers = [nn.Linear(5), nn.BatchNorm(), nn.Tanh(), nn.Dropout(), nn.Linear(2), *more]
    return nn.Model(layers, 4, dtype="float64")


def module_of(f):
    class Calling(nn.Module):
        def forward(self, x):
            return f(x)

    return Calling()


def test_callers_follow_the_present_weights():
    teacher = network()
    callers = [teacher, nativenn.compile(teacher), nativenn.compile(lambda x: teacher(x))]
    callers.append(nn.Model(module_of(teacher), 4, dtype="float64").predict)
    for _ in range(2):
        for call in callers:
            assert_allclose(call(X), teacher.predict(X), **FLOAT64_ROUNDING)
        nn.Trainer(teacher, nn.MseLoss(), optim.Sgd(0.5)).step(X, X[:, :2])


@pytest.mark.parametrize("more", [(), (Gain(),)])
def test_gradients_pass_through_and_leave_it_alone(more):
    critic, student = network(*more), nn.Model(nn.Linear(4), 4, dtype="float64")
    before, made = critic.state_dict(), student.predict(X)
    loss = nn.loss(lambda output, y: critic(output).sum())
    nn.Trainer(student, loss, optim.Sgd()).step(X, X)
    for name, array in critic.state_dict().items():
        assert_array_equal(array, before[name])
    assert not any(grad.any() for grad in critic.gradients().values())
    critic.freeze()
    dx = critic.backward(np.ones_like(critic.forward(made)), input_grad=True)
    assert_allclose(student.gradients()["0.weight"], dx.T @ X, **FLOAT64_ROUNDING)
    assert_allclose(nativenn.grad(lambda x: critic(x).sum())(made), dx, **FLOAT64_ROUNDING)


def test_a_model_in_its_own_loss_is_a_constant():
    model, twin = (nn.Model(nn.Linear(2), 4, dtype="float64") for _ in range(2))
    loss = nn.loss(lambda output, y: ops.mean((output - model(y)) ** 2))
    nn.Trainer(twin, nn.MseLoss(), optim.Sgd()).step(X, twin.predict(-X))
    nn.Trainer(model, loss, optim.Sgd()).step(X, -X)
    assert_allclose(model.gradients()["0.weight"], twin.gradients()["0.weight"], **FLOAT64_ROUNDING)


@pytest.mark.parametrize("backend", ["native", "numpy"])
def test_a_quantized_model_with_integer_inputs(backend):
    layers = [nn.Embedding(9, 32), nn.Linear(32)]
    model = nn.quantize(nn.Model(layers, nn.Input(3, "int64"), backend=backend))
    ids = np.arange(6).reshape(2, 3)
    called = nativenn.compile(model, backend=backend)
    assert_allclose(called(ids), model.predict(ids), **FLOAT32_ROUNDING)
    with pytest.raises(TypeError, match="x is float64, but the model takes int64"):
        called(ids * 1.0)
    with pytest.raises(TypeError, match="x must be one tensor"):
        called({"ids": ids})


def test_each_call_and_each_training_pass_draws_anew():
    noisy = nn.Model(module_of(lambda x: ops.random_normal(x.shape)), 4)
    caller = nn.Model(module_of(lambda x: (noisy(x), noisy(x), ops.random_normal(x.shape))), 4)
    draws = [y for _ in range(2) for y in caller.forward(X, training=True)]
    assert len({y.tobytes() for y in draws}) == 6


def test_a_call_within_a_loop():
    step = nn.Model([nn.Linear(4), nn.Tanh()], 4, dtype="float64")
    last, _ = ops.scan(lambda h, _: (step(h), None), X, np.zeros(2))
    assert_allclose(last, step(step(X)), **FLOAT64_ROUNDING)


def test_an_export_names_the_cause(tmp_path):
    pytest.importorskip("onnx")
    with pytest.raises(TypeError, match="belongs to another model"):
        nativenn.onnx.export(nn.Model(module_of(network()), 4), tmp_path / "model.onnx")
