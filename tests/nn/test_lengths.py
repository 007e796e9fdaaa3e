"""One plan serves a model at many lengths, and gives what a new model gives at each."""

import copy
from dataclasses import dataclass

import numpy as np
import pytest

from nativenn import models, nn, ops, optim
from nativenn._graph.plan_cache import CachedPlan
from nativenn._graph.trees import flatten
from nativenn.nn._layers.base import BUILT_IN
from nativenn.nn._model.network import Network
from tests.bounds import assert_exact, assert_within
from tests.nn.modules import Decoding
from tests.nn.support import SAME_FORMULA, Gain, Noise, assert_same_state

# The first two make every axis free. All of the others must be served by the second's plan.
BATCHES = (2, 3, 5, 4, 7)
SIDES = ((7, 11, 13), (11, 13, 7), (13, 19, 11), (19, 7, 17), (17, 17, 13))
WARM = 2


class Calls(nn.Module):
    """Calls ``body(layer, *inputs)``."""

    def __init__(self, body, layer=None):
        self.body, self.layer = body, layer

    def forward(self, *args, **kwargs):
        return self.body(self.layer, *args, **kwargs)


@pytest.fixture
def plans(monkeypatch):
    """Every plan that is made for a model's inputs."""
    made, init = [], CachedPlan.__init__

    def noting(self, backend, plan, lengths):
        init(self, backend, plan, lengths)
        if plan.interface is not None:
            made.append(self)

    monkeypatch.setattr(CachedPlan, "__init__", noting)
    return made


@pytest.fixture
def traces(monkeypatch):
    """The network of every trace, also of one that makes no plan."""
    networks, tracing = [], Network.tracing

    def noting(self, *args, **kwargs):
        networks.append(self)
        return tracing(self, *args, **kwargs)

    monkeypatch.setattr(Network, "tracing", noting)
    return networks


def with_fixed_lengths(model):
    """Return a copy, whose first plan has no free axis."""
    twin = model._copy()
    twin._network.frees_batch = False
    return twin


def assert_all_close(actual, expected):
    for a, b in zip(flatten(actual)[0], flatten(expected)[0], strict=True):
        assert_within(a, b, SAME_FORMULA)


def passes(model, x):
    """Return the results of a prediction and of both passes of training."""
    predicted, y = model.predict(x), model.forward(x, training=True)
    dx = model.backward(np.cos(y), input_grad=None in model._inputs.dtypes)
    found = [predicted, y, model.gradients(), model.state_dict()]
    return found if dx is None else [*found, dx]


def assert_traced_once(model, batches, plans, traces, edges=()):
    """The ``edges`` may need plans of their own, but must give the same results too."""
    for i, x in enumerate([*batches, *edges]):
        expected = passes(with_fixed_lengths(model), x)
        plans.clear(), traces.clear()
        assert_all_close(passes(model, x), expected)
        assert [line for plan in plans for line in plan.fixed_by] == []
        if WARM <= i < len(batches):
            assert [plan.lengths.conditions for plan in plans] == []
            assert traces == []


def windows(axes):
    conv, transposed = getattr(nn, f"Conv{axes}d"), getattr(nn, f"ConvTranspose{axes}d")
    max_pool, avg_pool = getattr(nn, f"MaxPool{axes}d"), getattr(nn, f"AvgPool{axes}d")
    yield [conv(2, 3, padding=1), nn.BatchNorm(), nn.ReLU(), max_pool(3, 2, 1)]
    yield [conv(2, 2, stride=2, padding="same", groups=2), transposed(2, 3, stride=2, padding=1)]
    yield [avg_pool(2, ceil_mode=True), max_pool(2, 1, "same"), nn.GroupNorm(2), nn.GlobalAvgPool()]


ACTIVATIONS = [nn.ELU(), nn.GELU(), nn.Hardsigmoid(), nn.Hardswish(), nn.LeakyReLU(), nn.ReLU6()]
ACTIVATIONS += [nn.SiLU(), nn.Sigmoid(), nn.Softplus(), nn.Tanh(), nn.Dropout(0.2)]
LAYERS = [
    *((axes, layers) for axes in (1, 2, 3) for layers in windows(axes)),
    (1, [*ACTIVATIONS, nn.Softmax(), nn.LogSoftmax(axis=-1)]),
    (1, [nn.Interpolate(scale_factor=1.5, mode="linear"), nn.BatchNorm(affine=False)]),
    (1, [nn.Residual(nn.Conv1d(2, 1)), nn.Concat([[], nn.Tanh()]), nn.Flatten()]),
    (2, [nn.ZeroPadding2d(((1, 0), (0, 2))), nn.Reshape((2, -1))]),
    (2, [nn.Interpolate(scale_factor=2), nn.Interpolate((4, 3), mode="cubic")]),
    (2, [nn.AdaptiveAvgPool2d(1)]),
    (2, [nn.AdaptiveAvgPool2d((3, None))]),
    (2, [nn.AdaptiveAvgPool2d((4, 25))]),
]
SEQUENCE_LAYERS = [
    [Decoding(nn.TransformerDecoderLayer(2, 8)), nn.Identity()],
    [nn.Linear(3), nn.LayerNorm(), nn.RMSNorm(), nn.Transpose((1, 0))],
    [nn.MultiheadAttention(2, dropout=0.1)],
    [nn.TransformerEncoderLayer(2, 8), nn.TransformerEncoderLayer(1, 8, norm_first=True)],
    [nn.LSTM(3, num_layers=2, bidirectional=True, dropout=0.1), nn.GRU(2, last_only=True)],
    [Noise()],
]


def names(value):
    if isinstance(value, list):
        return "+".join(type(layer).__name__ for layer in value[:4])
    return None


def test_every_layer_is_among_those():
    lists = [layers for _, layers in LAYERS] + SEQUENCE_LAYERS
    layers = [getattr(layer, "layer", layer) for each in lists for layer in each]
    tested = {type(layer).__name__ for layer in layers}
    assert {name for name in BUILT_IN if hasattr(nn, name)} - tested == {"Embedding", "Sequential"}


@pytest.mark.parametrize(("axes", "layers"), LAYERS, ids=names)
def test_layers_of_lines_images_and_volumes(axes, layers, rng, plans, traces):
    model = nn.Model(layers, (2, *SIDES[0][:axes]), dtype="float64")
    shapes = [(n, 2, *sides[:axes]) for n, sides in zip(BATCHES, SIDES, strict=True)]
    edges = [(1, 2, *[2] * axes), (2, 2, *[12] * axes)]
    if not isinstance(layers[0], (nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d)):
        edges.append((1, 2, *[1] * axes))
    batches, edges = ([rng.normal(size=shape) for shape in group] for group in (shapes, edges))
    assert_traced_once(model, batches, plans, traces, edges)


@pytest.mark.parametrize("layers", SEQUENCE_LAYERS, ids=names)
def test_layers_of_sequences(layers, rng, plans, traces):
    model = nn.Model(layers, (7, 4), dtype="float64")
    batches = [rng.normal(size=(n, t, 4)) for n, (t, *_) in zip(BATCHES, SIDES, strict=True)]
    edges = [rng.normal(size=(n, t, 4)) for n, t in [(1, 1), (1, 5), (4, 1), (4, 4), (0, 3)]]
    assert_traced_once(model, batches, plans, traces, edges)


def attend(layer, x, memory, mask, real):
    return layer(x, memory, mask=mask, key_mask=real) + layer(x, causal=True)


def test_attention_with_a_memory_and_masks(rng, plans, traces):
    def batch(n, queries, keys):
        x, memory = rng.normal(size=(n, queries, 4)), rng.normal(size=(n, keys, 4))
        mask, real = rng.random((n, queries, keys)) < 0.8, rng.random((n, keys)) < 0.8
        return {"x": x, "memory": memory, "mask": mask, "real": real}

    inputs = {"x": (7, 4), "memory": (5, 4), "mask": nn.Input((7, 5), bool)}
    inputs["real"] = nn.Input(5, bool)
    model = nn.Model(Calls(attend, nn.MultiheadAttention(2)), inputs, dtype="float64")
    batches = [batch(n, *sides[:2]) for n, sides in zip(BATCHES, SIDES, strict=True)]
    assert_traced_once(model, batches, plans, traces, [batch(1, 1, 1), batch(3, 3, 1)])


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_with_lengths(kind, rng, plans, traces):
    def batch(n, t):
        return {"x": rng.normal(size=(n, t, 4)), "lengths": np.linspace(0, t, n).astype(int)}

    module = Calls(lambda layer, x, lengths: layer(x, lengths=lengths), kind(3, bidirectional=True))
    model = nn.Model(module, {"x": (7, 4), "lengths": nn.Input((), "int64")}, dtype="float64")
    batches = [batch(n, t) for n, (t, *_) in zip(BATCHES, SIDES, strict=True)]
    assert_traced_once(model, batches, plans, traces, [batch(1, 1), batch(2, 1)])
    with pytest.raises(ValueError, match="length 10 is out of range for a sequence of 9 steps"):
        model.predict(batch(2, 9) | {"lengths": [1, 10]})


def test_gpt(rng, plans, traces):
    model = models.gpt(9, width=4, depth=1, heads=2, length=20, dropout=0.1, dtype="float64")
    batches = [rng.integers(9, size=(n, t)) for n, (t, *_) in zip(BATCHES, SIDES, strict=True)]
    assert_traced_once(model, batches, plans, traces, [[[3]], rng.integers(9, size=(1, 20))])
    with pytest.raises(ValueError, match=r"shape \(21,\), but must be a row of at most length=20"):
        model.predict(np.zeros((2, 21), int))


@pytest.mark.parametrize(
    "name", sorted(set(models.__all__) - {"Decoder", "from_pretrained", "gpt"})
)
def test_ready_made_models(name, plans):
    """Their layers' values are compared above. Those that end in a mean take any image."""
    model = getattr(models, name)(2, input_shape=(1, 16, 16))
    takes_any = name.startswith(("resnet", "mobilenet"))
    for n, height, width in [(2, 16, 16), (3, 70, 75), (2, 81, 66)]:
        x = np.ones((n, 1, height, width) if takes_any else (n, 1, 16, 16))
        assert model.predict(x).shape == (n, 2)
    assert [plan.fixed_by for plan in plans] == [[], []]


def labels(rng, n, t):
    return rng.integers(3, size=(n, t))


def numbers(rng, n, t):
    return rng.random((n, t, 3))


def callable_loss(backend, output, target):
    assert {type(n) for n in output.shape + target.shape} == {int}
    return np.mean((output - target) ** 2), 2 * (output - target) / output.size


LOSSES = [
    (nn.CrossEntropyLoss(axis=-1), labels),
    (nn.CrossEntropyLoss(axis=-1), numbers),
    (nn.CrossEntropyLoss(axis=2), lambda rng, n, t: rng.integers(3, size=(n, t, 1))),
    (nn.CrossEntropyLoss(axis=2, weight=[1, 2, 3], ignore_index=1, label_smoothing=0.1), labels),
    (nn.MseLoss(), numbers),
    (nn.L1Loss(), lambda rng, n, t: rng.random((n, t, 3, 1))),
    (nn.HuberLoss(0.5), numbers),
    (nn.BCEWithLogitsLoss(pos_weight=[1, 2, 3]), numbers),
    (nn.loss(lambda output, target: ((output - target) ** 2).sum() / target.shape[1]), numbers),
    (callable_loss, numbers),
]


@pytest.mark.parametrize(("loss", "targets"), LOSSES, ids=lambda x: type(x).__name__)
def test_steps_and_evaluation(loss, targets, rng, plans, traces):
    model = nn.Model([nn.Linear(3), nn.Dropout(0.2)], (7, 4), dtype="float64")
    trainer = nn.Trainer(model, loss, optim.Adam(0.05))
    shapes = [(n, t) for n, (t, *_) in zip(BATCHES, SIDES, strict=True)]
    for i, (n, t) in enumerate([*shapes, (3, 3), (1, 1), (2, 1), (1, 2)]):
        x, y = rng.normal(size=(n, t, 4)), targets(rng, n, t)
        for weights in (None, rng.random(n)) if hasattr(loss, "_weigh") else (None,):
            results = []
            for each in copy.deepcopy(trainer), trainer:
                each.model._network.frees_batch = each is trainer
                plans.clear(), traces.clear()
                value = each.step(x, y, sample_weight=weights)
                scores = each.evaluate(x, y, sample_weight=weights)
                results.append([value, scores, each.model.state_dict()])
            for actual, expected in zip(*(flatten(each)[0] for each in results), strict=True):
                if np.isnan(expected).all():  # All labels are ignored.
                    assert_exact(actual, expected)
                else:
                    assert_within(actual, expected, SAME_FORMULA)
            assert [line for plan in plans for line in plan.fixed_by] == []
            if WARM <= i < len(shapes):
                assert traces == []


@pytest.mark.parametrize(("loss", "targets"), LOSSES[:-1], ids=lambda x: type(x).__name__)
def test_a_loss_that_is_called_directly(loss, targets, rng, plans):
    backend = nn.Model([], 1, backend="numpy").backend
    for i, (n, (t, *_)) in enumerate(zip(BATCHES, SIDES, strict=True)):
        output, y = rng.normal(size=(n, t, 3)), targets(rng, n, t)
        expected = loss(type(backend)(), output, y) if i == len(BATCHES) - 1 else None
        plans.clear()
        found = loss(backend, output, y)
        assert i < WARM or plans == []
    assert_all_close(found, expected)


def test_the_weight_of_a_batch_follows_its_shape(rng):
    """Accumulated batches of several shapes give the mean over all of their positions."""
    model = nn.Model([nn.Linear(3)], (7, 4), dtype="float64")
    trainer = nn.Trainer(model, nn.CrossEntropyLoss(axis=-1), optim.Sgd(0.0))
    batches = [(rng.normal(size=(n, t, 4)), labels(rng, n, t)) for n, t, _ in SIDES]
    x = np.concatenate([x.reshape(-1, 1, 4) for x, _ in batches])
    y = np.concatenate([y.reshape(-1, 1) for _, y in batches])
    expected = trainer.evaluate(x, y)["loss"]
    assert_within(trainer.evaluate(batches)["loss"], expected, SAME_FORMULA)
    assert_within(trainer.fit(batches)["loss"][0], expected, SAME_FORMULA)


@pytest.mark.parametrize("backend", ["native", "numpy", "reference"])
def test_a_resumed_run_is_exact_though_its_plans_are_new(backend, rng, tmp_path):
    model = models.gpt(3, width=4, depth=1, heads=2, length=9, dropout=0.1, backend=backend)
    trainer = nn.Trainer(model, nn.CrossEntropyLoss(axis=-1), optim.Adam(0.05))
    shapes = [(2, 3), (3, 5), (1, 9), (2, 4), (4, 1), (3, 6)]
    batches = [(labels(rng, *shape), labels(rng, *shape)) for shape in shapes]
    trainer.fit(batches[:3])
    trainer.save(tmp_path / "run")
    resumed = nn.Trainer.load(tmp_path / "run", backend=backend)
    assert resumed.fit(batches[3:]) == trainer.fit(batches[3:])
    assert_same_state(resumed.model, model)


@dataclass(frozen=True)
class Halves(nn.Layer):
    def output_shape(self, input_shape):
        assert {type(n) for n in input_shape} == {int}
        return input_shape[0] // 2, *input_shape[1:]

    def init(self, ctx, input_shape):
        assert {type(n) for n in input_shape} == {int}

    def forward(self, ctx, x):
        return x[:, : x.shape[1] // 2]


def test_a_custom_layer_sees_plain_numbers_and_keeps_its_batch_free(rng, plans):
    model = nn.Model([Gain(2.0), Halves()], (6, 2), dtype="float64")
    for n in BATCHES:
        x = rng.normal(size=(n, 6, 2))
        assert_exact(model.predict(x), 2 * x[:, :3])
    assert len(plans) == 2
    model = nn.Model([Halves()], (6, 2), dtype="float64")
    for t in 4, 6, 9, 4:
        x = rng.normal(size=(t, t, 2))
        assert_exact(model.predict(x), x[:, : t // 2])


def test_a_wrong_shape_has_its_usual_error_and_leaves_the_batch_free(plans):
    model = nn.Model([nn.Linear(3)], (7, 4))
    trainer = nn.Trainer(model, nn.MseLoss(), optim.Sgd())
    for n, t in (2, 7), (3, 5):
        trainer.step(np.ones((n, t, 4)), np.ones((n, t, 3)))
    with pytest.raises(ValueError, match=r"targets have shape \(4, 5, 3\), .* has \(4, 6, 3\)"):
        trainer.step(np.ones((4, 6, 4)), np.ones((4, 5, 3)))
    with pytest.raises(ValueError, match=r"samples of shape \(6, 5\) after its batch axis"):
        trainer.step(np.ones((4, 6, 5)), np.ones((4, 6, 3)))
    with pytest.raises(ValueError, match="no length may be 0"):
        trainer.step(np.ones((4, 0, 4)), np.ones((4, 0, 3)))
    trainer.step(np.ones((5, 9, 4)), np.ones((5, 9, 3)))
    assert len(plans) == 2
    model.forward(np.ones((2, 3, 4))), model.forward(np.ones((3, 6, 4)))
    with pytest.raises(ValueError, match=r"shape \(2, 3, 3\), but forward returned \(3, 6, 3\)"):
        model.backward(np.ones((2, 3, 3)))


class Counts(nn.Module):
    def __init__(self):
        self.lengths = []

    def forward(self, x):
        if x.shape[1] > 5:
            self.lengths.append(x.shape[1])
        return x


def test_a_length_that_is_kept_in_a_module_is_a_change_like_any_other():
    model = nn.Model(Counts(), 3)
    for t in 3, 4:
        model.predict(np.ones((2, t)))
    with pytest.raises(AttributeError, match="forward changes 'lengths'"):
        model.predict(np.ones((2, 6)))


def shifted(layer, x):
    return layer(x) + np.arange(x.shape[1])[:, None]


def total_error(output, target):
    return ((output - target) ** 2).sum() / len(target)


def test_a_profile_names_the_lines_that_fix_lengths():
    in_module, in_loss = (
        f"{__file__}, line {f.__code__.co_firstlineno + 1}" for f in (shifted, total_error)
    )
    model = nn.Model(Calls(shifted, nn.Linear(2)), (3, 2))
    trainer = nn.Trainer(model, nn.loss(total_error), optim.Sgd())
    short, long = np.ones((2, 3, 2)), np.ones((2, 5, 2))
    assert model.profile(short).fixed_by == ()
    assert model.profile(long).fixed_by == (in_module,)
    trainer.step(short, short), trainer.step(long, long)
    assert set(model.profile(long, training=True).fixed_by) == {in_module, in_loss}


def positions(layer, x):
    first = ops.zeros((x.shape[0], 1, 4))
    x = ops.concat([first, x], axis=1) + ops.arange(x.shape[1] + 1)[:, None] / x.shape[1]
    return ops.take(layer(x), ops.arange(x.shape[1] - 2, x.shape[1]), 1)


def centred(layer, x):
    return (x - x.mean(0)).sum(1)


@pytest.mark.parametrize(("body", "is_cut"), [(positions, True), (centred, False)])
def test_new_counts_and_lengths_need_no_new_proof_or_trial(body, is_cut, rng, traces):
    model = nn.Model(Calls(body, nn.LayerNorm()), (7, 4), dtype="float64")
    trainer = nn.Trainer(model, nn.MseLoss(), optim.Sgd(0.0))
    for i, (n, t) in enumerate([(300, 7), (301, 9), (530, 11), (290, 13), (777, 6)]):
        x = rng.normal(size=(n, t, 4))
        expected = with_fixed_lengths(model).predict(x, batch_size=n)
        traces.clear()
        assert_within(model.predict(x), expected, SAME_FORMULA)
        trainer.fit(x, expected, batch_size=n, validation=(x, expected))
        assert model._network.can_split((x.shape,), 256, ()) == is_cut
        assert i < 3 or traces == []


def insisting(layer, x):
    if not isinstance(x.shape[0], int):
        raise ValueError("the batch must be an int")
    return 2 * x


@pytest.mark.parametrize(
    ("body", "counts"),
    [
        (lambda _, x: x.reshape(len(x), -1) + np.ones((len(x), 1)), {300: True, 530: True}),
        (lambda _, x: x * min(x.shape[0], 100), {512: True, 300: False, 400: True, 330: False}),
        (lambda _, x: x * (x.shape[0] % 4), {300: True, 302: False, 304: True, 303: False}),
        (lambda _, x: -x if x.shape[0] > 400 else x, {300: True, 500: False, 310: True}),
        (lambda _, x: x + ops.arange(x.shape[0])[:, None], {300: False, 512: False}),
        (lambda _, x: x * np.array([2, 3 if x.shape[0] > 1 else 4]), {258: True, 257: False}),
        (lambda _, x: ops.leaky_relu(x, 0.1 if x.shape[0] > 1 else 0.2), {258: True, 257: False}),
        (insisting, {300: True, 257: True}),
        (lambda _, x: x[ops.arange(x.shape[0])], {300: True, 257: True}),
    ],
)
def test_a_verdict_serves_only_the_counts_that_it_holds_for(body, counts, rng):
    model = nn.Model(Calls(body), 2)
    for n, is_cut in counts.items():
        x = rng.normal(size=(n, 2))
        assert_exact(model.predict(x), model._copy().predict(x, batch_size=n))
        assert model._network.can_split((x.shape,), 256, ()) == is_cut
