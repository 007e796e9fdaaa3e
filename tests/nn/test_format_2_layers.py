"""What a model promises of any layer, for those that `every_layer` lacks."""

import dataclasses
import pickle

import numpy as np
import pytest

import nativenn
from nativenn import nn, ops, optim
from nativenn.nn._layers.base import BUILT_IN
from tests.bounds import FINITE_DIFFERENCE, FINITE_STEP, PRINTED, assert_exact, assert_within
from tests.graph.backends import Decomposing, on
from tests.nn.support import SAME_FORMULA, assert_same_state, every_layer
from tests.nn.test_format_2 import rewrite
from tests.nn.test_sequence_layers import Calling

LAYERS = {
    "embed": nn.Embedding(7, 4, padding_idx=-1),
    "attend": nn.MultiheadAttention(2, dropout=0.3, bias=False),
    "encode": nn.TransformerEncoderLayer(2, 5, dropout=0.2, activation="gelu", norm_first=True),
    "lstm": nn.LSTM(2, num_layers=2, bidirectional=True, dropout=0.25),
    "norms": [nn.LayerNorm(eps=1e-3), nn.GELU("tanh"), nn.RMSNorm(), nn.SiLU()],
    "lines": [nn.Transpose((1, 0)), nn.ConvTranspose1d(4, 2, stride=2), nn.GroupNorm(2)],
    "bends": [nn.LeakyReLU(0.2), nn.ELU(0.5), nn.Hardswish(), nn.Softplus(2.0), nn.ReLU6()],
    "images": [nn.Reshape((2, 4, -1)), nn.AdaptiveAvgPool2d((3, None)), nn.Reshape((6, -1))],
    "gates": nn.Concat([[], nn.Hardsigmoid(), nn.Softmax(axis=-1)]),
    "gru": nn.GRU(3, num_layers=2, dropout=0.25, last_only=True),
}
IDS = np.array([[0, 5, 2], [3, 3, 1]])
TARGETS = np.array([[1.0, 0, -1], [0, 1, 0]])


def everything(backend="numpy", layers=LAYERS):
    return nn.Model(layers, nn.Input(3, "int64"), backend=backend, dtype="float64")


def trainer_of(model):
    return nn.Trainer(model, nn.MseLoss(), optim.Sgd(0.1, momentum=0.5))


def test_they_are_all_here_and_are_frozen_values():
    model, names = everything(), {name: getattr(nn, name) for name in nn.__all__}
    layers = [info.layer for info in model._root.walk() if type(info.layer).__name__ in names]
    layers += [nn.Identity(), nn.TransformerDecoderLayer(2, 5)]  # They are saved further down.
    others = [info.layer for info in nn.Model(every_layer(), (2, 6, 6))._root.walk()]
    assert {type(layer).__name__ for layer in layers + others} == BUILT_IN.keys() & names
    for layer in layers:
        again = eval(repr(layer), names)
        assert (again, hash(again)) == (layer, hash(layer))
        for field in dataclasses.fields(layer):
            with pytest.raises(dataclasses.FrozenInstanceError):
                setattr(layer, field.name, 1)
    assert nn.Sequential(LAYERS).output_shape((3,)) == model.output_shape == (3,)


@on("numpy", "native", "decomposing")
def test_gradients_with_dropout(backend, rng):
    model = everything(backend)
    start = model.state_dict()

    def loss(state):
        model.load_state_dict(state)
        model._store.passes = 0  # so that each pass has the same masks
        return np.vdot(model.forward(IDS, training=True), TARGETS)

    loss(start)
    model.backward(TARGETS)
    for name, grad in {name: grad.copy() for name, grad in model.gradients().items()}.items():
        direction = rng.normal(size=grad.shape)
        step = FINITE_STEP * direction
        up, down = (loss(start | {name: start[name] + move}) for move in (step, -step))
        assert_within(np.vdot(grad, direction), (up - down) / 2 / FINITE_STEP, FINITE_DIFFERENCE)


@on("reference", "native", "decomposing", "chain", "cross")
def test_backends_draw_the_same_masks_and_agree(backend):
    ours, oracle = everything(backend), everything()
    for model in (ours, oracle):
        trainer_of(model).fit(IDS, TARGETS, epochs=2)
    assert_same_state(ours, oracle, SAME_FORMULA)


@on("numpy", "native")
def test_a_learned_mask_gets_its_gradient_through_dropout(backend, rng):
    module = Calling(nn.MultiheadAttention(2, dropout=0.5), causal=True)
    batch = {"x": rng.normal(size=(2, 3, 4)), "mask": rng.normal(size=(2, 3, 3))}
    grads = []
    for each in (backend, Decomposing):
        model = nn.Model(module, {"x": (3, 4), "mask": (3, 3)}, backend=each, dtype="float64")
        grads.append(model.backward(model.forward(batch, training=True), input_grad=True))
    assert grads[1]["mask"].any()
    assert_same_state(*grads, SAME_FORMULA)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("name", ["attend", "encode", "lstm", "gru"])
def test_dropout_is_new_in_each_training_pass_and_absent_otherwise(name, frozen, rng):
    layer, x = LAYERS[name], rng.normal(size=(8, 3, 4))
    model, calm = (
        nn.Model([one], (3, 4)) for one in (layer, dataclasses.replace(layer, dropout=0))
    )
    if frozen:
        model.freeze()
    assert not np.array_equal(model.forward(x, training=True), model.forward(x, training=True))
    assert_exact(model.predict(x), calm.predict(x))


@on("numpy", "native")
def test_a_resumed_or_pickled_run_is_bit_for_bit_the_same(backend, tmp_path):
    whole = trainer_of(everything(backend))
    whole.model.freeze("encode.self_attn.out_proj", "lstm.weight_hh_l0")
    before = whole.model.state_dict()
    whole.step(IDS, TARGETS)
    whole.save(tmp_path / "run")
    copies = nn.Trainer.load(tmp_path / "run", backend=backend), pickle.loads(pickle.dumps(whole))
    history = whole.fit(IDS, TARGETS, epochs=2)
    for other in copies:
        assert other.model.layers == whole.model.layers
        assert other.fit(IDS, TARGETS, epochs=2) == history
        assert_same_state(other.model, whole.model)
    same = [name for name, a in whole.model.state_dict().items() if (a == before[name]).all()]
    assert same == [
        *(f"encode.self_attn.out_proj.{n}" for n in ("weight", "bias")),
        "lstm.weight_hh_l0",
    ]


def test_a_file_with_too_many_stacked_layers_is_refused(tmp_path):
    def deepen(found):
        found["model"]["layers"]["settings"]["layers"][0]["settings"]["num_layers"] = 10**9

    nn.Model([nn.GRU(1)], (1, 1)).save(path := tmp_path / "model")
    rewrite(path, deepen, True)
    with pytest.raises(ValueError, match="num_layers is 1000000000, but must be at most 1000"):
        nn.load(path)


def test_summary_features_and_profile():
    model = everything()
    (row,) = (line for line in repr(model).splitlines() if "encode" in line)
    assert repr(LAYERS["encode"]) in row
    assert row.endswith(str(4 * 20 + 25 + 24 + 2 * 8))
    found = model.features(IDS, "encode.linear1", "encode.self_attn", "attend", "lstm")
    assert [array.shape[1:] for array in found.values()] == [(3, 5), (3, 4), (3, 4), (3, 4)]
    flops = {row.kernel: row.flops for row in model.profile(IDS, training=True).rows}
    assert flops["attention"] == 2 * (2 * 2 * 3 * 3) * (2 + 2)
    assert flops["lstm"] == flops["lstm_grad"] == 2 * (2 * 3) * (8 * 2)
    kept = {row.kernel: len(row.outputs) for row in model.profile(IDS).rows}
    assert (kept["lstm"], kept["gru"]) == (3, 2), "prediction saves nothing for a gradient"


def test_a_module_reads_the_tensors_of_attention():
    class Reading(nn.Module):
        attend = nn.MultiheadAttention(1)

        def forward(self, x):
            return self.attend(x), self.attend.in_proj_weight, self.attend.out_proj.weight

    model = nn.Model(Reading(), (1, 2))
    _, packed, out = model.predict(np.ones((1, 1, 2)))
    assert_exact(packed, model.state_dict()["attend.in_proj_weight"])
    assert_exact(out, model.state_dict()["attend.out_proj.weight"])


def test_initial_values_are_distributed_as_pytorchs(torch):
    torch.manual_seed(0)
    for layer, shape, twin in [
        (nn.Embedding(200, 128), nn.Input(2, "int64"), torch.nn.Embedding(200, 128)),
        (
            nn.TransformerEncoderLayer(2, 300),
            (2, 128),
            torch.nn.TransformerEncoderLayer(128, 2, 300),
        ),
        (nn.LSTM(128), (2, 40), torch.nn.LSTM(40, 128)),
    ]:
        ours = nn.Model([layer], shape).state_dict().values()
        for a, b in zip(ours, twin.state_dict().values(), strict=True):
            # Four standard errors of the difference between two samples' deviations, or means.
            bound = 4 * b.std().item() * np.sqrt(2 / a.size)
            assert_within([a.mean(), a.std()], [b.mean(), b.std()], bound)


@on()
def test_repeated_ids_add_up_and_the_padding_row_does_not_learn(backend):
    model = nn.Model([nn.Embedding(3, 1, padding_idx=0)], nn.Input((), "uint8"), backend=backend)
    assert_exact(model.state_dict()["0.weight"][0], [0])
    model.load_state_dict({"0.weight": [[1], [2], [3]]})
    assert_exact(model.forward([2, 0, 2]), [[3], [1], [3]])
    model.backward([[1], [10], [100]])
    assert_exact(model.gradients()["0.weight"], [[0], [0], [101]])


@on()
def test_known_answers_of_recurrent_layers(backend):
    gru = nn.Model([nn.GRU(1)], (2, 1), backend=backend)
    gru.load_state_dict({name: np.full(a.shape, 0.5) for name, a in gru.state_dict().items()})
    assert_within(gru.predict([[[1], [-1]]]), [[[0.161855], [0.231573]]], PRINTED)

    inputs = {"x": (3, 1), "lengths": nn.Input((), "int64")}
    lstm = nn.Model([nn.LSTM(1, bidirectional=True, last_only=True)], inputs, backend=backend)
    fills = {"weight_ih": [[0.1], [0.2], [0.3], [0.4]], "weight_hh": np.full((4, 1), 0.5)}
    lstm.load_state_dict({name: fills.get(name[2:11], np.zeros(4)) for name in lstm.state_dict()})
    found = lstm.predict({"x": [[[1], [2], [9]]], "lengths": [2]})
    assert_within(found, [[0.273098, 0.224553]], PRINTED)


@on()
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_padding_reaches_nothing(backend, kind, rng):
    inputs = {"x": (3, 2), "lengths": nn.Input((), "int32")}
    model = nn.Model([kind(2, num_layers=2, bidirectional=True)], inputs, backend=backend)
    lengths, x, dy = np.array([2, 0, 3]), rng.normal(size=(3, 3, 2)), rng.normal(size=(3, 3, 4))
    padded, found = (np.arange(3) >= lengths[:, None])[:, :, None], []
    for junk in (0, np.nan):
        y = model.forward({"x": np.where(padded, junk, x), "lengths": lengths})
        dx = model.backward(np.where(padded, junk, dy), input_grad=True)
        found.append({"y": y, **dx, **{name: g.copy() for name, g in model.gradients().items()}})
        assert not (y * padded).any()
    assert_same_state(*found)


@on("numpy", "native", "decomposing")
@pytest.mark.parametrize("layer", [nn.MultiheadAttention(2), nn.TransformerEncoderLayer(2, 5)])
def test_padding_under_a_key_mask_may_hold_anything(backend, layer, rng):
    model = nn.Model(Calling(layer), {"x": (3, 4), "key_mask": nn.Input(3, bool)}, backend=backend)
    real, x, found = np.array([[1, 1, 0], [1, 0, 0]], bool), rng.normal(size=(2, 3, 4)), []
    for junk in (0, np.nan, -np.inf):
        y = model.forward({"x": np.where(real[:, :, None], x, junk), "key_mask": real})
        model.backward((x * real[:, :, None]).reshape(y.shape))
        found.append({"y": y, **{name: g.copy() for name, g in model.gradients().items()}})
        assert_same_state(found[-1], found[0])
    x[0, 0, 0] = np.nan
    assert np.isnan(model.predict({"x": x, "key_mask": real})[0]).all()


def test_kinks_and_tails_of_activations_are_pytorchs(torch):
    x = np.array([[-1e4, -21, -3, 0, 2.5, 3, 6, 6.5, 20, 20.5, 1e4]])
    for name in ("ReLU6", "Hardswish", "Hardsigmoid", "Softplus", "ELU", "LeakyReLU", "SiLU"):
        model, t = nn.Model([getattr(nn, name)()], 11, dtype="float64"), torch.tensor(x)
        y = getattr(torch.nn, name)()(t.requires_grad_())
        assert_within(model.forward(x), y.detach(), SAME_FORMULA)
        # PyTorch rounds this slope to float32, whatever the type.
        bound = PRINTED if name == "Hardsigmoid" else SAME_FORMULA
        assert_within(
            model.backward(x**0, input_grad=True), *torch.autograd.grad(y.sum(), t), bound
        )


@pytest.mark.parametrize("axes", [(2, 0, 1), (-1, 0, 1), (0, 3, 1, 2)])
def test_transpose_may_list_the_batch_axis(axes, rng):
    x = rng.integers(99, size=(2, 3, 4, 5))
    model = nn.Model([nn.Transpose(axes)], nn.Input((3, 4, 5), "int64"))
    assert_exact(model.predict(x), x.transpose(0, 3, 1, 2))


def test_a_recurrent_layer_has_no_second_derivative():
    class Slope(nn.Module):
        rnn = nn.GRU(1)

        def forward(self, x):
            return nativenn.grad(lambda x: ops.sum(self.rnn(x)))(x)

    with pytest.raises(NotImplementedError, match="gru has no second derivative"):
        nn.Model(Slope(), (2, 1), backend="numpy").forward(np.ones((1, 2, 1)))


def test_a_decoder_layer_and_an_identity_are_saved(tmp_path):
    class Translate(nn.Module):
        def __init__(self, decode, after):
            self.decode, self.after = decode, after

        def forward(self, x):
            return self.after(self.decode(x, x[:, 1:], causal=True))

    module = Translate(nn.TransformerDecoderLayer(2, 5, norm_first=True), nn.Identity())
    model, x = nn.Model(module, (3, 4)), np.linspace(-1, 1, 40).reshape(2, 5, 4) ** 3
    model.save(tmp_path / "model")
    loaded = nn.load(tmp_path / "model", custom=[Translate])
    assert (loaded.layers.decode, loaded.layers.after) == (module.decode, nn.Identity())
    np.testing.assert_array_equal(loaded.predict(x), model.predict(x))
