"""Layers and losses that users write."""

from dataclasses import dataclass

import numpy as np
import pytest

import nativenn
from nativenn import nn, optim, traits
from tests.bounds import assert_exact
from tests.nn.support import Gain, assert_same_state, labelled


def test_a_layer_may_overwrite_what_it_is_given(backend):
    model = nn.Model([nn.Residual(Gain(3.0))], 2, backend=backend)
    assert_exact(model.forward([[1, 2]], training=True), [[4, 8]])
    for _ in range(2):
        assert_exact(model.backward([[10, 100]], input_grad=True), [[40, 400]])
        assert_exact(model.gradients()["0.gain"], [10, 200])
    assert model.state_dict()["0.passes"] == 1


def test_a_layer_may_depend_on_values_and_change_the_shape(backend):
    class Largest(nn.Layer):
        def output_shape(self, input_shape):
            return (1,)

        def forward(self, ctx, x):
            ctx.saved["mask"] = x == x.max(1, keepdims=True)
            return x.max(1, keepdims=True)

        def backward_input(self, ctx, dy):
            return dy * ctx.saved["mask"]

    model = nn.Model([Largest()], 2, backend=backend)
    for x, dx in [([1, 5], [0, 7]), ([5, 1], [7, 0])]:
        assert_exact(model.forward([x]), [[5]])
        assert_exact(model.backward([[7]], input_grad=True), [dx])


def test_init_may_assign_arrays_and_tensors():
    class Assigning(nn.Layer):
        def init(self, ctx, input_shape):
            ctx.params["a"] = [1, 2]
            ctx.params["b"] = ctx.backend.empty(input_shape, ctx.dtype)
            ctx.backend.fill_random(ctx.params["b"], 0, 1, ctx.rng)
            ctx.state["count"] = 3

    state = nn.Model([Assigning()], 2, backend="numpy").state_dict()
    assert [value.dtype.name for value in state.values()] == ["float32", "float32", "int64"]
    assert_exact(state["0.a"], [1, 2])
    assert_exact(state["0.b"], np.random.default_rng(0).normal(size=2).astype("float32"))


def test_mistakes_in_a_layer_are_named():
    @dataclass(frozen=True)
    class Returning(nn.Layer):
        result: object

        def forward(self, ctx, x):
            return self.result

    def run(layer):
        model = nn.Model([layer], 2, backend="numpy")
        model.backward(model.forward([[1, 2]]), input_grad=True)

    with pytest.raises(ValueError, match=r"Returning.forward of layer '0' returned shape \(2,\)"):
        run(Returning(np.zeros(2)))
    with pytest.raises(TypeError, match="returned NoneType"):
        run(Returning(None))
    with pytest.raises(NotImplementedError, match="Returning does not define backward_input"):
        run(Returning(np.zeros((1, 2))))
    with pytest.raises(nativenn.Unsupported, match="trait Mul"):
        nn.Model([Gain()], 2, backend=traits.Backend())


def test_a_custom_loss_trains_like_the_built_in_one(backend):
    def squares(backend, output, target):
        assert target.dtype == output.dtype
        return backend.mse(output, target), (output - target) / 8

    x, _ = labelled(4)
    histories = []
    for loss in (squares, nn.MseLoss()):
        trainer = nn.Trainer(nn.Model([nn.Linear(4)], 4, backend=backend), loss, optim.Sgd(0.1))
        histories.append(trainer.fit(x, -x, epochs=3, validation=(x, -x)))
    assert histories[0] == histories[1]
    assert list(histories[0]) == ["loss", "val_loss"]


def test_a_subclass_of_a_built_in_loss_is_called():
    class Silenced(nn.CrossEntropyLoss):
        def __call__(self, backend, output, target):
            value, grad = super().__call__(backend, output, target)
            return value + 100, 0 * grad

    model = nn.Model([nn.Linear(3)], 4, backend="numpy")
    before = model.state_dict()
    assert nn.Trainer(model, Silenced(), optim.Sgd(1)).step(*labelled()) > 100
    assert_same_state(model, before)


@pytest.mark.parametrize(
    ("result", "error", "message"),
    [
        (1.0, TypeError, "must return"),
        ((1.0, np.zeros(2)), ValueError, r"gradient of shape \(2,\)"),
    ],
)
def test_mistakes_in_a_loss_are_named(result, error, message):
    model = nn.Model([nn.Linear(3)], 4, backend="numpy")
    with pytest.raises(error, match=message):
        nn.Trainer(model, lambda *_: result, optim.Sgd()).step(*labelled())
