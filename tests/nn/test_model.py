"""`Model`: building, predicting, own training loops, state dicts and freezing."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nativenn
from nativenn import models, nn, optim, traits
from tests.bounds import assert_exact, assert_within
from tests.nn.support import (
    SAME_FORMULA,
    Noise,
    assert_same_state,
    classifier,
    every_layer,
    labelled,
)


def test_print_shows_layers_shapes_and_counts():
    layers = {"a": nn.Linear(1000), "block": nn.Residual([nn.ReLU()])}
    model = nn.Model(layers, 2, backend="numpy")
    model.freeze("a.bias")
    assert [" ".join(line.split()) for line in str(model).splitlines()] == [
        "Model(input_shape=(2,), backend='numpy', dtype='float32')",
        "name layer output parameters",
        "a Linear(out_features=1000, bias=True) (1000,) 3,000",
        "block Residual (1000,)",
        "block Sequential (1000,)",
        "block.0 ReLU() (1000,)",
        "3,000 parameters, 1,000 of them frozen",
    ]


def test_missing_traits_are_named_when_the_model_is_built():
    class OnlyReLU(traits.ReLU):
        def _relu(self, out, x):
            np.maximum(x, 0, out=out)

    assert_exact(nn.Model([nn.ReLU()], 2, backend=OnlyReLU()).predict([[-1, 1]]), [[0, 1]])
    with pytest.raises(nativenn.Unsupported, match=r"OnlyReLU.*Conv2d, which layer '0'.*MaxPool2d"):
        models.small_cnn(backend=OnlyReLU())
    assert_exact(nn.Model([Noise(), nn.ReLU()], 1, backend=OnlyReLU()).predict([[2]]), [[2]])
    model = nn.Model([nn.ReLU()], 2, backend=OnlyReLU())
    with pytest.raises(nativenn.Unsupported, match="trait Mse"):
        nn.Trainer(model, nn.MseLoss(), optim.Sgd())
    with pytest.raises(nativenn.Unsupported, match="trait Adam"):
        optim.Adam().step(model)


def test_absurd_models_are_refused():
    deep, endless = [nn.ReLU()], []
    endless.append(endless)
    for _ in range(40):
        deep = [nn.Residual(deep)]
    wide = nn.ReLU()
    for _ in range(20):
        wide = nn.Sequential([wide, wide])
    for layers, message in [
        (deep, "nested more than 32"),
        (endless, "nested more than 32"),
        (wide, "more than 10000 layers"),
        ([nn.Linear(2**59)], "too large"),
        ([nn.Residual({"downsample": nn.Linear(4)}, nn.Linear(4))], "two tensors are named"),
    ]:
        with pytest.raises(ValueError, match=message):
            nn.Model(layers, 4, backend="numpy")
    with pytest.raises(TypeError, match="float32 or float64"):
        nn.Model([], 4, backend="numpy", dtype="int32")


def test_seeds():
    a, b, c, d = (
        nn.Model([nn.Linear(4)], 4, backend="numpy", seed=seed).state_dict()["0.weight"].tobytes()
        for seed in (0, 1, None, None)
    )
    assert len({a, b, c, d}) == 4


def test_any_batch_size(backend, rng):
    model = nn.Model(every_layer(), (2, 6, 6), backend=backend, dtype="float64")
    x = rng.normal(size=(5, 2, 6, 6))
    whole = model.predict(x)
    assert whole.shape == (5, 3)
    assert_within(model.predict(x, batch_size=2), whole, SAME_FORMULA)
    assert_within(model.predict(x[4:]), whole[4:], SAME_FORMULA)
    assert_exact(model.forward(x), whole)
    assert model.predict(x[:0]).shape == model.predict([]).shape == (0, 3)
    before = model.state_dict()
    assert model.forward(x[:0], training=True).shape == (0, 3)
    assert model.backward(np.zeros((0, 3)), input_grad=True).shape == (0, 2, 6, 6)
    assert not any(grad.any() for grad in model.gradients().values())
    assert_same_state(model, before)


def test_any_spatial_size_that_keeps_the_parameters(rng):
    layers = [nn.Conv2d(2, 3, stride=2, padding="same"), nn.Interpolate(scale_factor=2)]
    small, large = (nn.Model(layers, (1, n, n), backend="numpy") for n in (4, 7))
    x = rng.normal(size=(2, 1, 7, 7))
    assert_exact(small.predict(x), large.predict(x))
    with pytest.raises(ValueError, match=r"built for \(1, 4, 4\).*'0.weight' would need"):
        small.predict(np.zeros((2, 3, 4, 4)))
    with pytest.raises(ValueError, match=r"shape \(4, 4\) after its batch axis"):
        small.predict(np.zeros((1, 4, 4)))


def test_arrays_stay_the_callers(backend):
    model = nn.Model([nn.ReLU(), nn.Linear(2)], 2, backend=backend)
    x, dy = np.array([[-1, 2]], np.float32), np.ones((1, 2), np.float32)
    results = [model.predict(x), model.predict(x), model.forward(x)]
    assert_exact(x, [[-1, 2]])
    x[:] = 7
    results += [model.backward(dy, input_grad=True), model.state_dict()["1.weight"]]
    assert_exact(model.gradients()["1.weight"], [[0, 2], [0, 2]])
    kept = copy.deepcopy(results)
    model.predict(x), model.forward(x), model.backward(3 * dy, input_grad=True)
    optim.Sgd(lr=1).step(model)
    for result, value in zip(results, kept, strict=True):
        assert_exact(result, value)


def test_predict_sees_changes_to_live_parameters(backend):
    model = nn.Model([nn.Conv2d(1, 1, bias=False)], (1, 1, 1), backend=backend)
    weight, x = model.parameters()["0.weight"], np.ones((1, 1, 1, 1), np.float32)
    for value in (2, 3):
        weight[...] = value
        assert model.predict(x).item() == value


def test_backward_overwrites_and_can_be_repeated(backend, rng):
    model = nn.Model(every_layer(), (2, 6, 6), backend=backend)
    x, dy = rng.normal(size=(2, 2, 6, 6)), rng.normal(size=(2, 3))
    with pytest.raises(ValueError, match="call forward first"):
        model.backward(dy)
    model.forward(x, training=True)
    dx, grads = model.backward(dy, input_grad=True), copy.deepcopy(model.gradients())
    assert model.backward(-3 * dy) is None
    model.predict(x + 1)
    model.backward(dy)
    assert_same_state(model.gradients(), grads)
    assert_exact(model.backward(dy, input_grad=True), dx)
    with pytest.raises(ValueError, match=r"dy has shape \(3,\)"):
        model.backward(dy[0])


def test_an_own_loop_equals_the_trainer(backend, rng):
    ours, theirs = (nn.Model(every_layer(), (2, 6, 6), backend=backend) for _ in range(2))
    loss, optimizer = nn.CrossEntropyLoss(), optim.Adam()
    trainer = nn.Trainer(theirs, loss, optim.Adam())
    for _ in range(3):
        x, y = rng.normal(size=(2, 2, 6, 6)), rng.integers(3, size=2)
        value, dy = loss(backend, ours.forward(x, training=True), y)
        ours.backward(dy)
        optimizer.step(ours)
        assert trainer.step(x, y) == value
    assert_same_state(ours, theirs)


def test_predict_from_several_threads(backend, rng):
    model = classifier(backend).model
    inputs = [rng.normal(size=(1 + i % 2, 4)) for i in range(200)]
    expected, before = [model.predict(x) for x in inputs], model.state_dict()
    with ThreadPoolExecutor(4) as pool:
        for result, value in zip(pool.map(model.predict, inputs), expected, strict=True):
            assert_exact(result, value)
    assert_same_state(model, before)


def test_predict_within_predict_has_its_own_buffers():
    """A layer that calls the model stands in for a thread that switches at the worst time."""
    interruptions = []

    class Interrupt(nn.Layer):
        def forward(self, ctx, x):
            if interruptions:
                model.predict(interruptions.pop())
            return x

    model = nn.Model([nn.Residual([Interrupt()])], 1, backend="numpy")
    assert model.predict(np.ones((1, 1))).item() == 2
    interruptions.append(np.full((1, 1), 50.0))
    assert model.predict(np.ones((1, 1))).item() == 2


def test_predict_leaves_training_alone():
    x, y = labelled()
    quiet, busy = classifier(), classifier()
    for _ in range(3):
        busy.model.predict(x), busy.evaluate(x, y), busy.model.forward(x)
        assert quiet.step(x, y) == busy.step(x, y)


def test_load_state_dict_is_all_or_nothing():
    model = classifier().model
    before, other = model.state_dict(), classifier(seed=1).model.state_dict()
    for change, error, message in [
        ({"6.bias": np.zeros(4)}, ValueError, r"'6.bias' has shape \(4,\)"),
        ({"6.bias": ["a", "b", "c"]}, TypeError, "'6.bias'.*real numbers"),
        ({"extra": 1}, ValueError, "unexpected tensors 'extra'"),
        ({"4.passes": 0.5}, ValueError, "whole numbers"),
    ]:
        with pytest.raises(error, match=message):
            model.load_state_dict(other | change)
        assert_same_state(model, before)
    del other["6.bias"], other["1.num_batches_tracked"]
    with pytest.raises(ValueError, match=r"missing tensors '6.bias'; strict"):
        model.load_state_dict(other)
    assert model.load_state_dict(other | {"extra": 1}, strict=False) == (["6.bias"], ["extra"])
    assert_same_state(model, before | other)


@pytest.mark.parametrize(
    ("prefixes", "fixed"),
    [
        (("0", "1."), ("0.", "1.")),
        (("1", "4"), ("1.", "4.")),
        (("1.weight", "4.gain", "6.bias"), ("1.weight", "4.", "6.bias")),
        ((), ("",)),
    ],
)
def test_frozen_tensors_stay_fixed(backend, prefixes, fixed):
    trainer = classifier(backend, optim.AdamW(lr=0.1, weight_decay=0.5))
    model, (x, y) = trainer.model, labelled(8)
    trainer.step(x, y)
    model.freeze(*prefixes)
    for stays in (fixed, ()):
        before = model.state_dict()
        trainer.step(x, y)
        for name, value in model.state_dict().items():
            assert np.array_equal(value, before[name]) == name.startswith(stays), name
        assert not any(g.any() for name, g in model.gradients().items() if name.startswith(stays))
        model.unfreeze()


def test_freezing_leaves_other_gradients_right(rng):
    free, frozen = (nn.Model(every_layer(), (2, 6, 6), backend="numpy") for _ in range(2))
    frozen.freeze("conv", "block.conv", "lines")
    x, dy = rng.normal(size=(2, 2, 6, 6)), rng.normal(size=(2, 3))
    free.forward(x), frozen.forward(x)
    dx = free.backward(dy, input_grad=True)
    frozen.backward(dy)
    for name in ("norm.weight", "block.downsample.0.weight", "head.2.bias"):
        assert_exact(frozen.gradients()[name], free.gradients()[name])
    assert_exact(frozen.backward(dy, input_grad=True), dx)


def test_a_prefix_is_made_of_whole_names():
    model = nn.Model({"1": nn.Linear(2), "10": nn.Linear(3)}, 2, backend="numpy")
    model.freeze("1")
    assert str(model).endswith("6 of them frozen")
    with pytest.raises(ValueError, match=r"no parameter is named '1.w'.*'1', '10'"):
        model.freeze("10", "1.w")
    assert str(model).endswith("6 of them frozen")


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_models_and_trainers_copy(backend, clone):
    trainer, (x, y) = classifier(backend), labelled(8)
    trainer.model.freeze("0")
    trainer.fit(x, y)
    model, twin, before = clone(trainer.model), clone(trainer), trainer.model.state_dict()
    assert trainer.fit(x, y, epochs=2, batch_size=3) == twin.fit(x, y, epochs=2, batch_size=3)
    assert_same_state(twin.model, trainer.model)
    assert_same_state(model, before)
    assert type(model.backend) is type(backend)
