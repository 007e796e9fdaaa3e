"""Models train on the `torch` backend as on `native`, and their tensors stay there."""

import pickle

import numpy as np
import pytest

import nativenn
from nativenn import models, nn, ops, optim
from nativenn.check import check_gradients
from nativenn.models import _mobilenet, _resnet
from tests.bounds import assert_exact, assert_within
from tests.release import runs

pytestmark = pytest.mark.usefixtures("torch")

# In float64, relative to a tensor's largest element. Batch norm on few values magnifies rounding.
SAME_STEPS = 1e-7


class Tagger(nn.Module):
    def __init__(self):
        self.embed, self.lstm, self.gru = (
            nn.Embedding(10, 8),
            nn.LSTM(4, bidirectional=True),
            nn.GRU(8),
        )
        self.block, self.norm, self.head = (
            nn.TransformerEncoderLayer(2, 16),
            nn.RMSNorm(),
            nn.Linear(10),
        )

    def forward(self, ids):
        lengths = ops.sum(ids > 1, axis=1)
        x = self.gru(self.lstm(self.embed(ids), lengths=lengths))
        return self.head(ops.max(self.norm(self.block(x, key_mask=ids > 0)), axis=1))


def _imported(tmp_path, **options):
    pytest.importorskip("onnx")
    from nativenn import onnx

    layers = [
        nn.Conv2d(16, 3),
        nn.BatchNorm(),
        nn.GELU(),
        nn.AvgPool2d(2),
        nn.Flatten(),
        nn.Linear(10),
    ]
    onnx.export(nn.Model(layers, (3, 8, 8), dtype=options["dtype"]), tmp_path / "m.onnx")
    return onnx.load(tmp_path / "m.onnx", backend=options["backend"])


@pytest.fixture(autouse=True)
def first_stages_only(monkeypatch):
    """Keep each kind of block of the large networks. Their later stages only repeat those."""
    layers = _resnet._layers
    monkeypatch.setattr(
        _resnet, "_layers", lambda block, _, classes: layers(block, (2, 1), classes)
    )
    monkeypatch.setattr(_mobilenet, "_STAGES", _mobilenet._STAGES[:2])


def _ready_made(name):
    return lambda _, **options: getattr(models, name)(10, input_shape=(3, 33, 33), **options)


BUILDERS = {
    **{
        name: _ready_made(name)
        for name in sorted(set(models.__all__) - {"Decoder", "from_pretrained"})
    },
    "gpt": lambda _, **options: models.gpt(
        10, width=8, depth=2, heads=2, length=6, dropout=0.1, **options
    ),
    "module": lambda _, **options: nn.Model(Tagger(), nn.Input((6,), "int64"), **options),
    "onnx": _imported,
}


def training(name, tmp_path, backend, dtype):
    model, rng = BUILDERS[name](tmp_path, backend=backend, dtype=dtype), np.random.default_rng(0)
    shape = (4, *model.input_shape)
    x = rng.integers(10, size=shape) if name in ("gpt", "module") else rng.normal(size=shape)
    y = rng.integers(10, size=shape if name == "gpt" else 4)
    loss = nn.CrossEntropyLoss(axis=-1) if name == "gpt" else nn.CrossEntropyLoss()
    return nn.Trainer(model, loss, optim.Sgd(1e-3, momentum=0.9)), x, y


def assert_same_state(ours, theirs):
    expected = theirs.state_dict()
    for name, array in ours.state_dict().items():
        assert_within(array, expected[name], SAME_STEPS * max(np.abs(expected[name]).max(), 1e-3))


@pytest.mark.parametrize("name", BUILDERS)
def test_training_follows_native(name, tmp_path):
    (ours, x, y), (theirs, _, _) = (
        training(name, tmp_path, b, "float64") for b in ("torch", "native")
    )
    for _ in range(2):
        assert ours.step(x, y) == pytest.approx(theirs.step(x, y), rel=SAME_STEPS)
    assert_same_state(ours.model, theirs.model)
    expected = theirs.model.predict(x)
    assert_within(ours.model.predict(x), expected, SAME_STEPS * np.abs(expected).max())


@pytest.mark.parametrize("name", BUILDERS)
def test_only_the_batch_integers_and_the_loss_cross_in_a_steady_step(name, tmp_path, torch):
    crossed = []

    class Counting(type(nativenn.get_backend("torch"))):
        def _asarray(self, array):
            crossed.append(array)
            return super()._asarray(array)

        def _load(self, dst, data):
            crossed.append(data)
            super()._load(dst, data)

        def _to_numpy(self, t):
            crossed.append(super()._to_numpy(t))
            return crossed[-1]

    class Kernels(torch.overrides.TorchFunctionMode):
        """Notes what would make a kernel wait for the device."""

        def __torch_function__(self, f, types, args=(), kwargs=None):
            if f.__name__ in (
                "item",
                "tolist",
                "__float__",
                "__int__",
                "__bool__",
                "cpu",
                "nonzero",
            ):
                crossed.append(np.array(args[0].numpy()))
            return f(*args, **kwargs or {})

    trainer, x, y = training(name, tmp_path, Counting(), "float32")
    trainer.step(x, y)
    crossed.clear()
    with Kernels():
        trainer.step(x, y)
    floats = [array.shape for array in crossed if array.dtype.kind == "f"]
    masks_from_ids = [(6, 4, 1), (4, 6, 1), (4, 1, 1, 6)] * (name == "module")
    loss_at = floats.index(())
    assert sorted(floats[:loss_at]) == sorted([x.shape] * (x.dtype.kind == "f") + masks_from_ids)
    # After the loss come the sums that show the running variances and the gradients to be finite.
    *variance_sums, gradient_sums = floats[loss_at + 1 :]
    assert [len(shape) for shape in variance_sums] in ([], [1])
    assert gradient_sums == (len(trainer.model.gradients()),)


@pytest.mark.parametrize("name", ["images", "volumes", "lines"])
def test_every_released_layer_follows_native_and_resumes(name, tmp_path):
    ours, theirs = (runs.start(name, backend, "float64") for backend in ("torch", "native"))
    x, y = runs.data_for(ours)
    for trainer in (ours, theirs):
        trainer.fit(x, y, batch_size=4)
    ours.save(tmp_path / "run.safetensors")
    ours = pickle.loads(
        pickle.dumps(nn.Trainer.load(tmp_path / "run.safetensors", backend="torch"))
    )
    for trainer in (ours, theirs):
        trainer.fit(x, y, batch_size=4)
    assert_same_state(ours.model, theirs.model)


class Noisy(nn.Module):
    def __init__(self):
        self.first, self.last = runs.Halved(5), nn.Linear(2)

    def forward(self, x):
        h = self.first(x)
        return self.last(h + ops.random_normal(h.shape) * ops.random_uniform(h.shape))


def test_custom_layers_and_losses_and_the_trainers_options(rng):
    def loss(backend, output, target):
        return nn.HuberLoss()(backend, output, target)

    x, y = rng.normal(size=(12, 4)), rng.normal(size=(12, 2))
    pair = [nn.Model(Noisy(), (4,), backend=b, dtype="float64") for b in ("torch", "native")]
    for model in pair:
        model.load_state_dict({"last.bias": [1, 2]}, strict=False)
        trainer = nn.Trainer(model, loss, optim.RmsProp(), clip_norm=0.1, accumulate=2)
        trainer.fit(x, y, epochs=3, batch_size=4, validation=(x, y), patience=1)
    assert_same_state(*pair)
    assert check_gradients(pair[0], x).ok


def test_a_statistic_that_overflows_stops_the_step():
    model = nn.Model([nn.BatchNorm(), nn.Linear(2)], (1,), backend="torch")
    with pytest.raises(nn.NonFiniteLoss, match=r"0.running_var"):
        nn.Trainer(model, nn.CrossEntropyLoss(), optim.Adam()).step([[1], [2], [1e20]], [0, 1, 0])
    assert_exact(model.state_dict()["0.running_var"], [1])


def test_a_model_that_first_predicts_in_inference_mode_can_train(torch):
    with torch.inference_mode():
        model = models.mlp(backend="torch")
        before = model.predict(x := torch.ones(2, 1, 28, 28))
    nn.Trainer(model, nn.CrossEntropyLoss(), optim.Adam()).step(x, torch.tensor([1, 1]))
    assert model.predict(x)[0, 1] > before[0, 1]


def test_a_gradient_of_a_function(rng):
    def f(x):
        return ops.sum(ops.cumsum(ops.sin(x[::-1]), axis=1) * ops.var(x))

    x = rng.normal(size=(200, 100))
    expected = nativenn.grad(f)(x)
    assert_within(
        nativenn.grad(f, backend="torch")(x), expected, SAME_STEPS * np.abs(expected).max()
    )
