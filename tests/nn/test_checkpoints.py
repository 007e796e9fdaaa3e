"""Saving, loading and resuming, and files that cannot be trusted."""

import errno
import json
import os
import signal
import subprocess
import sys
import tracemalloc
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from nativenn import nn, optim
from tests.bounds import assert_exact, assert_within
from tests.nn.support import (
    SAME_FORMULA,
    Gain,
    Noise,
    assert_same_state,
    classifier,
    every_layer,
    labelled,
)

# Every release must open this file, so it is never written again. Its metadata holds a batch, and
# the model's output for it.
VERSION_1 = Path(__file__).with_name("version1.safetensors")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def test_version_1_opens_and_resumes(backend):
    recorded = nn.read_metadata(VERSION_1)
    x, y = recorded["x"], recorded["y"]
    assert_within(nn.load(VERSION_1, backend=backend).predict(x), recorded["output"], SAME_FORMULA)
    trainer = nn.Trainer.load(VERSION_1, backend=backend)
    assert trainer.epoch == 1
    losses = trainer.fit(x, y, epochs=2, batch_size=2)["loss"]
    assert (trainer.epoch, len(losses)) == (3, 3)
    assert np.isfinite(losses).all()


def test_every_setting_survives_on_any_backend(backend, dtype, path, rng):
    model = nn.Model(every_layer(), (2, 6, 6), backend="numpy", dtype=dtype, seed=2**64 - 1)
    model.forward(rng.normal(size=(2, 2, 6, 6)), training=True)
    model.freeze("block")
    model.save(path)
    loaded = nn.load(path, backend=backend)
    assert list(loaded.layers.items()) == list(model.layers.items())
    assert str(loaded).splitlines()[1:] == str(model).splitlines()[1:]
    assert (loaded.dtype, loaded.input_shape, loaded.backend) == (dtype, (2, 6, 6), backend)
    assert_same_state(loaded, model)
    assert_same_state(
        dict(sorted(load_file(path).items())), dict(sorted(model.state_dict().items()))
    )
    assert nn.load(path, backend=backend, dtype="float64").dtype == np.float64


def test_metadata(path):
    model = nn.Model([], 1, backend="numpy")
    model.save(path)
    assert nn.read_metadata(path) == {}
    model.save(str(path), metadata={"classes": ("é", "b"), "mean": np.float32(0.5), 2: None})
    expected = {"classes": ["é", "b"], "mean": 0.5, "2": None}
    for wrong, error in [
        ({"a": print}, TypeError),
        ([1], TypeError),
        ({"a": " " * 2**24}, ValueError),
    ]:
        with pytest.raises(error, match="metadata"):
            model.save(path, metadata=wrong)
    assert nn.read_metadata(path) == expected


@pytest.mark.parametrize(
    "make",
    [
        lambda: optim.Sgd(0.05, momentum=0.9, nesterov=True),
        lambda: optim.RmsProp(momentum=0.5, centered=True, weight_decay=0.1),
        lambda: optim.Adam(lambda step: 0.1 / step, amsgrad=True),
        lambda: optim.AdamW(betas=(0.5, 0.6)),
    ],
    ids=["Sgd", "RmsProp", "Adam", "AdamW"],
)
def test_a_resumed_run_is_bit_for_bit_the_same(backend, make, path):
    x, y = labelled(10)
    whole, part = classifier(backend, make(), seed=5), classifier(backend, make(), seed=5)
    for trainer in (whole, part):
        trainer.model.freeze("0")
        trainer.fit(x, y, batch_size=4, validation=(x, y))
        trainer.model.unfreeze("0.weight")
        trainer.step(x, y)
    part.save(path)
    lr = make().lr if callable(make().lr) else None
    resumed = nn.Trainer.load(path, backend=backend, lr=lr, custom=[Gain, Noise])
    options = {"epochs": 2, "batch_size": 4, "validation": (x, y)}
    assert resumed.fit(x, y, **options) == whole.fit(x, y, **options)
    assert resumed.epoch == 3
    assert_same_state(resumed.model, whole.model)


def test_what_a_file_cannot_hold_must_be_passed_again(path):
    def loss(backend, output, target):
        return 0.0, output

    def load(**options):
        return nn.Trainer.load(path, backend="numpy", **options)

    model = nn.Model([Gain(2.0)], 2, backend="numpy")
    nn.Trainer(model, loss, optim.Sgd(lambda step: 1)).save(path)
    needed = {"custom": [Gain], "loss": loss, "lr": 0.5}
    for name in needed:
        with pytest.raises(ValueError, match=f"{name}="):
            load(**{key: value for key, value in needed.items() if key != name})
    assert load(**needed).optimizer.lr == 0.5
    assert nn.load(path, backend="numpy", custom=[Gain]).layers == (Gain(2.0),)
    model.save(path)
    with pytest.raises(ValueError, match="without a trainer"):
        load(**needed)


def test_settings_of_custom_layers(path):
    @dataclass(frozen=True)
    class Linear(nn.Layer):
        anything: object

    class Handmade(nn.Layer):
        def __init__(self, factor):
            self.factor = factor

    layers = (Linear([1, (2.5, None), {"layer": "x", 3: nn.ReLU()}]), nn.Linear(1))
    nn.Model(layers, 1, backend="numpy").save(path)
    for wrong, message in [(Linear(print), "as a setting"), (Handmade(2), "make it a dataclass")]:
        with pytest.raises(TypeError, match=message):
            nn.Model([wrong], 1, backend="numpy").save(path)
    assert nn.load(path, backend="numpy", custom=[Linear]).layers == layers


def test_the_deepest_model_loads(path):
    layer = nn.Conv1d(1, 1, padding=((1, 0),))
    for _ in range(31):
        layer = nn.Sequential({"in": layer})
    nn.Model([layer], (1, 1), backend="numpy").save(path)
    assert nn.load(path, backend="numpy").layers == (layer,)


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failed_save_keeps_the_old_file(path, monkeypatch, failure):
    def fail(descriptor):
        raise failure

    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(failure)):
        classifier().save(path)
    assert path.read_bytes() == b"old"
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(not hasattr(signal, "SIGXFSZ"), reason="needs a limit on file sizes")
def test_a_kill_during_a_save_keeps_the_old_file(path):
    """The child is killed by its own limit on file sizes, part of the way through the write."""
    path.write_bytes(b"old")
    script = """if True:
        import resource, signal, sys
        from nativenn import nn
        model = nn.Model([nn.Linear(100)], 100, backend="numpy")
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        model.save(sys.argv[1])
    """
    assert subprocess.run([sys.executable, "-B", "-c", script, path]).returncode == -signal.SIGXFSZ
    assert path.read_bytes() == b"old"
    (leftover,) = set(path.parent.iterdir()) - {path}
    assert leftover.match(".nativenn-*.tmp")


def test_saving_follows_a_link_and_keeps_permissions(path):
    model, link = nn.Model([], 1, backend="numpy"), path.with_name("link")
    path.touch(0o600)
    link.symlink_to(path)
    model.save(link, {"new": True})
    assert link.is_symlink()
    assert nn.read_metadata(path) == {"new": True}
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_new_file_has_ordinary_permissions_and_the_newest_format(path):
    before = os.umask(0o027)
    try:
        nn.Model([nn.Linear(1)], 1, backend="numpy").save(path)
    finally:
        os.umask(before)
    assert path.stat().st_mode & 0o777 == 0o640
    with safe_open(path, framework="np") as file:
        assert json.loads(file.metadata()["nativenn"])["version"] == 2


def test_metadata_may_look_like_the_checksum(path):
    metadata = {"crc32": 2**32 - 1, "text": '4294967295}"', "last": {"crc32": 2**32 - 1}}
    nn.Model([nn.Linear(1)], 1, backend="numpy").save(path, metadata)
    assert nn.read_metadata(path) == metadata


def test_wrong_paths(path):
    model = nn.Model([], 1, backend="numpy")
    with pytest.raises(FileNotFoundError, match=r"model\.safetensors"):
        model.save(path.parent / "absent" / path.name)
    with pytest.raises(OSError, match="not a regular file"):
        model.save(path.parent)
    with pytest.raises(FileNotFoundError):
        nn.load(path, backend="numpy")
    with pytest.raises(ValueError, match="not a regular file"):
        nn.load(path.parent, backend="numpy")


def _parts():
    with safe_open(VERSION_1, framework="np") as file:
        return json.loads(file.metadata()["nativenn"]), load_file(VERSION_1)


def _layer(description, name):
    return dict(description["model"]["layers"]["settings"]["layers"]["dict"])[name]


def _nested(depth):
    layer = {"layer": "ReLU", "settings": {}}
    for _ in range(depth):
        layer = {"layer": "Residual", "settings": {"body": layer}}
    return layer


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d, t: d.update(version=4), "version 4, which is newer"),
        (lambda d, t: d.update(version="1"), "version, 1, is not valid"),
        (lambda d, t: d.pop("model"), "lacks 'model'"),
        (lambda d, t: t.pop("conv.bias"), "missing tensors 'conv.bias'"),
        (lambda d, t: t.update(extra=np.zeros(1)), "unexpected tensors 'extra'"),
        (lambda d, t: t.update({"conv.bias": np.zeros(4, "i1")}), "'conv.bias' is I8"),
        (lambda d, t: t.update({"conv.bias": np.zeros(4)}), "checksum"),
        (lambda d, t: t.pop("optimizer/conv.bias/exp_avg"), "missing tensors 'optimizer/"),
        (
            lambda d, t: _layer(d, "conv")["settings"].update(out_channels=2**28),
            "architecture disagrees with its tensors: 'conv.weight'",
        ),
        (lambda d, t: d["model"].update(input_shape=[2**26, 6, 6]), "disagrees"),
        (lambda d, t: d["model"].update(input_shape=[2**40] * 3), "too large"),
        (lambda d, t: _layer(d, "relu").update(layer="os.system"), "unknown type 'os.system'"),
        (lambda d, t: _layer(d, "relu").update(custom="os:system"), "pass its class"),
        (lambda d, t: d["model"].update(layers=_nested(40)), "nested more than 32"),
        (lambda d, t: d["model"].update(layers=_nested(300)), "nested more than 32"),
        (lambda d, t: d["model"].update(layers=[_nested(0)] * 10_001), "more than 10000 layers"),
        (lambda d, t: d["trainer"].update(optimizer="Lion"), "unknown optimizer, 'Lion'"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause_and_no_large_allocation(path, change, message):
    description, tensors = _parts()
    change(description, tensors)
    save_file(tensors, path, {"nativenn": json.dumps(description)})
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"cannot load .*{path.name}.*{message}"):
            nn.Trainer.load(path, backend="numpy")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2**25


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (None, "not a nativenn checkpoint"),
        ({"nativenn": "{"}, "not valid JSON"),
        ({"nativenn": "[]"}, "not a JSON object"),
        ({"nativenn": "[" * 10**6}, "nested too deeply"),
        ({"nativenn": " " * (2**24 + 1)}, "longer than"),
    ],
    ids=["foreign", "cut", "array", "deep", "long"],
)
def test_a_wrong_description_is_refused(path, metadata, message):
    save_file({"a": np.zeros(1)}, path, metadata)
    with pytest.raises(ValueError, match=message):
        nn.load(path, backend="numpy")


@given(st.floats(0, 1, exclude_max=True))
def test_a_truncated_file_is_refused(tmp_path_factory, fraction):
    path, data = tmp_path_factory.mktemp("cut") / "file", VERSION_1.read_bytes()
    path.write_bytes(data[: int(fraction * len(data))])
    with pytest.raises(ValueError, match="truncated"):
        nn.load(path, backend="numpy")


def test_a_damaged_file_is_refused_or_loads_rightly(path, rng):
    data, expected = VERSION_1.read_bytes(), nn.Trainer.load(VERSION_1, backend="numpy")
    x, refused = np.ones((1, 2, 6, 6)), 0
    for position in [*range(8), *rng.integers(len(data), size=300)]:
        damaged = bytearray(data)
        damaged[position] ^= 1 << rng.integers(8)
        path.write_bytes(damaged)
        try:
            trainer = nn.Trainer.load(path, backend="numpy")
        except ValueError:
            refused += 1
        else:
            assert trainer.history == expected.history
            assert_exact(trainer.model.predict(x), expected.model.predict(x))
    assert refused > 300


def _places(value):
    """Yield each container in a JSON value with each of its keys."""
    if isinstance(value, (dict, list)):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


_json = st.recursive(
    st.none()
    | st.booleans()
    | st.floats()
    | st.sampled_from([0, -1, 2, 2**31 - 1, 2**40, 2**70, 10**400, "", "same", "ReLU", "f,,"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["layer", "custom", "settings", "dict", "list"]), inner)
    ),
    max_leaves=4,
)


@settings(max_examples=300)
@given(seed=st.integers(0, 2**32), value=_json)
def test_any_value_anywhere_in_the_description_gives_a_value_error(tmp_path_factory, seed, value):
    description, tensors = _parts()
    places = [*_places(description["model"]), *_places(description["trainer"])]
    container, key = places[np.random.default_rng(seed).integers(len(places))]
    before, container[key] = container[key], value
    path = tmp_path_factory.getbasetemp() / "changed"
    save_file(tensors, path, {"nativenn": json.dumps(description)})
    with suppress(ValueError):
        nn.Trainer.load(path, backend="numpy")
        assert json.dumps(value) == json.dumps(before)
