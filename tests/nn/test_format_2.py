"""Checkpoints of modules, and of several or integer inputs."""

import json
import zlib
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from nativenn import nn
from tests.bounds import assert_exact
from tests.nn.modules import Block, Everything, both, everything, samples
from tests.nn.support import assert_same_state

VERSION_2 = Path(__file__).with_name("version2.safetensors")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def description(path):
    with safe_open(path, framework="np") as file:
        return json.loads(file.metadata()["nativenn"])


def rewrite(path, change, sealed):
    found, tensors = description(path), load_file(path)
    change(found)
    if sealed:
        del found["crc32"]
        contents = b"".join(tensors[name].tobytes() for name in sorted(tensors))
        found["crc32"] = zlib.crc32(json.dumps(found).encode() + contents)
    save_file(tensors, path, {"nativenn": json.dumps(found)})


def test_version_2_opens_and_resumes(backend):
    trainer = nn.Trainer.load(VERSION_2, backend=backend, loss=both, custom=[Everything])
    assert description(VERSION_2)["version"] == 2
    stored, epochs = load_file(VERSION_2), trainer.epoch
    for name, array in trainer.model.state_dict().items():
        assert_exact(array, stored[name])
    losses = trainer.fit(*samples(), batch_size=4)["loss"]
    assert len(losses) == epochs + 1
    assert np.isfinite(losses).all()


@pytest.mark.parametrize(
    ("layers", "inputs"),
    [
        ([nn.Linear(2)], nn.Input(4, "float64")),
        ([nn.Linear(2)], nn.Input(4, "uint8")),
        ([nn.Linear(4), Block(4)], 4),
    ],
)
def test_inputs_and_modules_survive(path, layers, inputs):
    model, x = nn.Model(layers, inputs), np.arange(8).reshape(2, 4)
    model.save(path)
    assert_exact(nn.load(path, custom=[Block]).predict(x), model.predict(x))


def test_a_resumed_run_is_bit_for_bit_the_same(backend, path):
    trainer, data = everything(backend, rate=0.3), samples()
    trainer.model.freeze("stem.bias")
    trainer.fit(*data, batch_size=4)
    trainer.save(path)
    resumed = nn.Trainer.load(path, backend=backend, loss=both, custom=[Everything])
    assert resumed.fit(*data, batch_size=4) == trainer.fit(*data, batch_size=4)
    assert_same_state(resumed.model, trainer.model)


class Holder(nn.Module):
    def __init__(self, *given, count=1):
        self.given, self.layers = given, [nn.ReLU() for _ in range(count)]

    def forward(self, x):
        return x


def test_arguments_come_back_as_they_were(path):
    given = ([1, (2.5, None)], {"k": "v"}, np.array([True]), np.arange(3, dtype="uint8")[::2])
    nn.Model(Holder(*given, nn.Parameter(2, 3.0)), 1).save(path)
    model = nn.load(path, custom=[Holder])
    assert repr(model.layers.given[:4]) == repr(given)
    assert_exact(model.state_dict()["given.4"], [3, 3])


def test_what_a_file_would_lose_is_refused_and_the_old_file_stays(path):
    path.write_text("old")
    changed, nested = Holder(), Everything(np.ones((5, 4)))
    changed.layers.append(nn.Tanh())
    nested.blocks[0].rate = 0.9
    with pytest.raises(TypeError, match="a module has an object of type function as an argument"):
        nn.Model(Holder(lambda: 0), 1).save(path)
    with pytest.raises(ValueError, match="do not make its attribute 'layers' again"):
        nn.Model(changed, 1).save(path)
    with pytest.raises(ValueError, match="do not make its attribute 'blocks' again"):
        nn.Model(nested, everything().model._inputs.given()).save(path)
    assert path.read_text() == "old"


def _module(found):
    return found["model"]["layers"]


@pytest.mark.parametrize(
    ("change", "sealed", "message"),
    [
        (lambda d: _module(d).update(module="os.system"), True, "'os.system'; pass its class"),
        (lambda d: _module(d)["kwargs"].update(count=10**12), False, "checksum"),
        (lambda d: _module(d)["kwargs"].update(count=10**12), True, "more than 10000 layers"),
        (lambda d: _module(d)["kwargs"].update(other=1), True, "unexpected keyword"),
        (lambda d: _module(d).update(args=[{"parameter": [2**40]}]), True, "missing tensors"),
        (lambda d: _module(d).update(args=[{"array": "x", "dtype": "O"}]), True, "lacks the array"),
        (lambda d: d["model"].update(input_shape={"inputs": []}), True, "empty dict"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(path, change, sealed, message):
    nn.Model(Holder(), 1).save(path)
    rewrite(path, change, sealed)
    with pytest.raises(ValueError, match=f"cannot load .*{message}"):
        nn.load(path, custom=[Holder])


def test_a_forward_without_end_is_refused(monkeypatch):
    class Endless(nn.Module):
        def forward(self, x):
            while True:
                x = -x

    monkeypatch.setattr("nativenn.nn._model.network.MAX_OPERATIONS", 1000)
    with pytest.raises(ValueError, match="more than 1,000 operations"):
        nn.Model(Endless(), 1)


def test_damage_anywhere_is_a_value_error(path, rng):
    whole = VERSION_2.read_bytes()
    expected = nn.load(VERSION_2, custom=[Everything]).state_dict()
    for at in rng.integers(len(whole), size=150):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << rng.integers(8)]) + whole[at + 1 :])
        try:
            model = nn.load(path, custom=[Everything])
        except ValueError:
            continue
        assert_same_state(model, expected)
