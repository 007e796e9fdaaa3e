"""Modules: their names, shared weights, several inputs and outputs, and all that models can do."""

import copy
import pickle

import numpy as np
import pytest

import nativenn
from nativenn import models, nn, ops, optim
from nativenn.check import CrossCheck
from tests.bounds import FINITE_DIFFERENCE, FINITE_STEP, assert_exact, assert_within
from tests.nn.modules import Block, both, everything, samples
from tests.nn.support import SAME_FORMULA, assert_same_state


def module(forward, **attributes):
    made = type("Made", (nn.Module,), {"forward": forward})()
    vars(made).update(attributes)
    return made


def test_attributes_name_the_tensors():
    model = everything().model
    block = ["gain", "body.linear.weight", "body.linear.bias", "body.norm.weight", "body.norm.bias"]
    assert list(model.parameters()) == [
        *["table", "stem.weight", "stem.bias", "shift.by"],
        *[f"blocks.{i}.{name}" for i in (0, 1) for name in block],
        *["heads.classes.weight", "heads.classes.bias"],
    ]
    weights = [model.parameters()[f"blocks.{i}.body.linear.weight"] for i in (0, 1)]
    assert not np.array_equal(*weights)
    assert model.input_shape == {"a": (4,), "b": (4,), "ids": (3,)}
    assert model.output_shape == {"logits": (3,), "again": (4,), "ids": (3,)}
    assert "blocks.1.body.norm" in repr(model)


def test_gradients_of_shared_weights_are_the_slopes(backend, rng):
    model, (x, y) = everything(backend).model, samples(4)
    start = model.state_dict()

    def loss_at(name, change):
        model.load_state_dict(start | {name: start[name] + change})
        return nn.Trainer(model, both, optim.Sgd(0)).step(x, y)

    for name in model.parameters():
        direction = rng.normal(size=start[name].shape)
        ahead, behind = (loss_at(name, step * direction) for step in (FINITE_STEP, -FINITE_STEP))
        loss_at(name, 0)
        claimed = np.vdot(model.gradients()[name], direction)
        assert_within((ahead - behind) / (2 * FINITE_STEP), claimed, 10 * FINITE_DIFFERENCE)


def test_your_own_loop_gives_a_steps_gradients_and_the_inputs(backend):
    trainer, model, (x, y) = everything(backend), everything(backend).model, samples()
    value = trainer.step(x, y)
    output = model.forward(x, training=True)
    ids = output.pop("ids")
    again, dy = both(model.backend, output, y)
    dx = model.backward({"ids": None, **dy}, input_grad=True)
    assert_within(again, value, SAME_FORMULA)
    assert_same_state(model.gradients(), trainer.model.gradients(), SAME_FORMULA)
    assert {name: grad.shape for name, grad in dx.items()} == {"a": (10, 4), "b": (10, 4)}
    assert ids.dtype == np.int32
    with pytest.raises(ValueError, match="dy must be a dict with the keys"):
        model.backward(dy)


def test_a_callable_loss_takes_several_outputs_and_targets():
    def callable_loss(backend, output, target):
        value, dy = both(backend, {k: output[k] for k in ("logits", "again")}, target)
        return value, {**dy, "ids": None}

    ours, theirs = everything(), everything()
    theirs.loss = callable_loss
    assert_same_state(
        ours.fit(*samples(), epochs=2), theirs.fit(*samples(), epochs=2), SAME_FORMULA
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: "native",
        lambda: "reference",
        lambda: nativenn.Chain("native", "numpy"),
        lambda: CrossCheck("native", "reference"),
    ],
)
def test_every_kind_of_backend_trains_alike(make):
    x, y = samples()
    trainers = everything(make(), rate=0.3), everything("numpy", rate=0.3)
    histories = [t.fit(x, y, epochs=2, batch_size=4, validation=(x, y)) for t in trainers]
    assert_same_state(*histories, SAME_FORMULA)
    assert_same_state(*(trainer.model for trainer in trainers), SAME_FORMULA)


def test_float32_training_passes_the_cross_check():
    backend = CrossCheck("native", "reference")
    everything(backend, rate=0.3, dtype="float32").fit(*samples(), epochs=3, batch_size=5)
    assert 0 < backend.worst_share <= 1


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda t: pickle.loads(pickle.dumps(t))])
def test_a_copy_goes_on_alike(clone):
    trainer, data = everything("native", rate=0.3), samples()
    trainer.fit(*data, batch_size=4)
    twin = clone(trainer)
    assert twin.fit(*data, batch_size=4) == trainer.fit(*data, batch_size=4)


def test_freezing():
    trainer = everything()
    trainer.model.freeze("blocks.0", "table", "shift")
    before = trainer.model.state_dict()
    trainer.fit(*samples())
    kept = {
        name for name, a in trainer.model.state_dict().items() if np.array_equal(a, before[name])
    }
    named = {name for name in before if name.startswith(("blocks.0.", "table", "shift"))}
    assert named <= kept <= named | {"blocks.1.body.linear.bias"}


def test_a_layer_that_is_called_twice_updates_its_statistics_twice(backend):
    twice = module(lambda self, x: self.norm(x) + self.norm(x + 8), norm=nn.BatchNorm(momentum=0.5))
    model = nn.Model(twice, 1, backend=backend)
    model.forward([[1], [3]], training=True)
    assert_exact(model.state_dict()["norm.running_mean"], [5.5])
    assert model.state_dict()["norm.num_batches_tracked"] == 2


def test_random_draws_differ_where_they_should():
    def noise(self, x):
        drop = nn.Dropout()
        draws = [
            ops.random_normal(x.shape),
            ops.random_normal(x.shape),
            ops.random_uniform(x.shape),
        ]
        return *draws, drop(x), drop(x), ops.dropout(x)

    model, x = nn.Model(module(noise), 50), np.ones((40, 50))
    first, second = (model.forward(x, training=True) for _ in range(2))
    assert len({a.tobytes() for a in (*first, *second)}) == 12
    assert abs(first[0].std() - 1) < 0.1
    assert 0 <= first[2].min() < first[2].max() < 1
    predicted = model.predict(x, batch_size=10)
    assert len(np.unique(predicted[0], axis=0)) == 40
    assert_exact(predicted[3:], [x] * 3)
    assert_exact(model.predict(x, batch_size=10), predicted)


def test_a_module_goes_wherever_a_layer_goes(rng):
    class Mine(nn.Sequential):
        pass

    layers = [nn.Residual(Block(4)), nn.Concat([Block(4), []])]
    assert nn.Sequential(layers).output_shape((4,)) == (8,)
    x, y = rng.normal(size=(6, 4)), rng.normal(size=(6, 8))
    pair = [nn.Model([kind(layers)], 4, dtype="float64") for kind in (nn.Sequential, Mine)]
    for model in pair:
        nn.Trainer(model, nn.MseLoss(), optim.Sgd(0.1)).fit(x, y, epochs=2)
    assert_same_state(*pair, SAME_FORMULA)


def test_integer_inputs_stay_integers():
    model = nn.Model([nn.Flatten(), module(lambda self, i: i + 1)], nn.Input((1, 2), "int64"))
    assert model.predict([[[2**60, 3]]]).tolist() == [[2**60 + 1, 4]]
    assert model.predict([[[2.0, 3.0]]]).dtype == model.predict([]).dtype == np.int64
    with pytest.raises(ValueError, match=r"x holds 0\.5, which int64 cannot hold"):
        model.predict(np.full((1, 1, 2), 0.5))
    masked = module(lambda self, x, keep: ops.where(keep, x, 0))
    model = nn.Model(masked, {"x": 2, "keep": nn.Input(2, bool)})
    assert_exact(model.predict({"keep": [[1, 0]], "x": [[3, np.nan]]}), [[3, 0]])


def test_predict_joins_the_batches_of_every_output():
    model, (x, _) = everything().model, samples()
    assert_same_state(model.predict(x, batch_size=3), model.predict(x), SAME_FORMULA)
    nothing = model.predict({name: a[:0] for name, a in x.items()})
    assert {name: a.shape[1:] for name, a in nothing.items()} == model.output_shape
    total = nn.Model(module(lambda self, x: x.sum()), 2)
    assert total.predict(np.ones((3, 2))) == 6
    with pytest.raises(ValueError, match="batch_size=3"):
        total.predict(np.ones((3, 2)), batch_size=2)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x - x.mean(0),
        lambda self, x: self.attend(x[None])[0],
        lambda self, x: ops.softmax(x, axis=0),
        lambda self, x: x[::-1],
        lambda self, x: x + np.arange(len(x))[:, None],
        lambda self, x: x / len(x),
        lambda self, x: x.sum(0),
    ],
)
def test_a_module_that_mixes_its_samples_gets_them_all_at_once(forward, rng):
    model = nn.Model(module(forward, attend=nn.MultiheadAttention(1)), 2, dtype="float64")
    x = rng.normal(size=(300, 2))
    assert_within(model.predict(x), model.forward(x), SAME_FORMULA)


def test_the_pieces_follow_a_value_that_forward_reads(rng):
    centred = False
    model, x = nn.Model(module(lambda self, x: x - x.mean(0) if centred else x), 1), np.eye(300, 1)
    assert_exact(model.predict(x), x)
    centred = True
    assert_exact(model.predict(x), model.forward(x))


def test_a_module_that_keeps_its_samples_apart_runs_in_pieces():
    sizes = set()

    class Noting(nn.Layer):
        def forward(self, ctx, x):
            sizes.add(len(x))
            return x

    nn.Model([Block(4), Noting()], 4).predict(np.ones((300, 4)))
    assert sizes == {256, 44}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x: x["a"], TypeError, "must be a dict with the inputs 'a', 'b', 'ids'"),
        (lambda x: {**x, "c": x["a"]}, ValueError, "the model takes 'a', 'b', 'ids'"),
        (lambda x: {**x, "b": x["b"][1:]}, ValueError, "equally long"),
        (
            lambda x: {**x, "b": x["b"][:, 1:]},
            ValueError,
            r"'stem.weight' would need shape \(4, 3\)",
        ),
        (lambda x: {**x, "ids": x["ids"] + 2**40}, ValueError, "int32 cannot hold"),
        (lambda x: {**x, "ids": x["ids"] * 0 + 5}, ValueError, "index 5 is out of range"),
    ],
)
def test_a_wrong_batch_is_refused_and_changes_nothing(change, error, message):
    trainer, (x, y) = everything(), samples()
    for call in (trainer.model.predict, lambda x: trainer.step(x, y), lambda x: trainer.fit(x, y)):
        with pytest.raises(error, match=message):
            call(change(x))
    assert_same_state(trainer.model, everything().model)


@pytest.mark.parametrize(
    ("forward", "error", "message"),
    [
        (lambda self, x: nn.Linear(2)(x), ValueError, "make it an attribute"),
        (lambda self, x: x @ self.dense.weight, AttributeError, "once it has been called"),
        (lambda self, x: self.dense(self.dense(x)), ValueError, "'dense.weight' would need shape"),
        (lambda self, x: self.dense(x, x), TypeError, "takes one tensor"),
        (lambda self, x: None, TypeError, "forward returned None"),
        (lambda self, x: x + x[:, :2], ValueError, r"add: .*test_modules\.py, line"),
    ],
)
def test_mistakes_in_a_module_are_named(forward, error, message):
    with pytest.raises(error, match=message):
        nn.Model(module(forward, dense=nn.Linear(2)), 3)


def test_other_misuse_is_refused():
    block = Block(4)
    with pytest.raises(TypeError, match=r"build an nn\.Model"):
        block(np.ones((1, 4)))
    nn.Model(block, 4)
    with pytest.raises(AttributeError, match="would not see the change"):
        block.rate = 0.5
    copy.copy(block).rate = 0.5
    with pytest.raises(ValueError, match="does not fit"):
        nn.Parameter((2, 3), np.ones(2))
    with pytest.raises(TypeError, match=r"@nn\.loss"):
        nn.Trainer(everything().model, nn.MseLoss(), optim.Sgd()).step(samples()[0], np.ones(10))
    with pytest.raises(ValueError, match="must return a scalar"):
        nn.Trainer(nn.Model([], 1), nn.loss(lambda y, t: y - t), optim.Sgd()).step([[1]], [[1]])


def test_a_layer_may_serve_one_mode_only():
    aux = module(
        lambda self, x: self.aux(x) if self.training else x, aux=nn.Linear(1), no=nn.Linear(1)
    )
    assert list(nn.Model(aux, 1).parameters()) == ["aux.weight", "aux.bias"]


def test_features_are_the_outputs_of_the_layers_named(rng):
    model, x = models.small_cnn(), rng.random((300, 1, 28, 28))
    found = model.features(x, "7", "0", "1")
    assert list(found) == ["7", "0", "1"]
    assert_exact(found["7"], model.predict(x))
    assert found["0"].min() < 0
    assert_exact(found["1"], np.maximum(found["0"], 0))
    assert everything().model.features(samples()[0], "blocks.0.body")["blocks.0.body"].shape == (
        10,
        4,
    )
    with pytest.raises(ValueError, match="no layer that runs is named '8'"):
        model.features(x, "8")


def test_a_profile_counts_only_the_rows_that_a_lookup_reads():
    model = nn.Model([nn.Embedding(1000, 8)], nn.Input((3,), "int64"))
    rows = {row.kernel: row for row in model.profile([[1, 2, 3]]).rows}
    assert rows.keys() == {"numpy.checked_indices", "take"}
    assert rows["take"].bytes == 2 * 3 * 8 * 4


def test_a_profile_lists_each_kernel_and_changes_nothing():
    profile = models.mlp().profile(np.ones((8, 1, 28, 28)))
    hidden = ["packed_linear+relu"] * 2
    assert [row.kernel for row in profile.rows] == ["prepare", *hidden, "linear"]
    assert profile.rows[1].flops == 2 * 8 * 784 * 256
    sums = [line.split()[:2] for line in str(profile).split("\n\n")[1].splitlines()]
    assert sums[0] == ["kernel", "calls"]
    assert sorted(sums[1:]) == [["linear", "1"], ["packed_linear+relu", "2"], ["prepare", "1"]]
    assert all(row.seconds > 0 for row in profile.rows)
    assert all(word in str(profile) for word in ("1 (Linear)", "(8, 784)", "GFLOP/s", "total"))

    trainer, (x, y) = everything("native", rate=0.3), samples()
    kernels = {row.kernel for row in trainer.model.profile(x, training=True).rows}
    assert {"batch_norm_grad", "take_grad", "backward_params"} <= kernels
    assert trainer.step(x, y) == everything("native", rate=0.3).step(x, y)
