"""Checkpoints of quantized models."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from nativenn import nn
from nativenn.backends.numpy import NumpyBackend
from tests.bounds import assert_exact
from tests.nn.quantized import (
    FLOAT_SUMS,
    FORMATS,
    ROUNDED_INPUTS,
    Tokens,
    assert_near,
    batch_for,
    formats_of,
    images_model,
    tokens_model,
)
from tests.nn.support import assert_same_state
from tests.nn.test_format_2 import description, rewrite

VERSION_3 = Path(__file__).with_name("version3.safetensors")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def test_version_3_opens(backend):
    recorded, model = nn.read_metadata(VERSION_3), nn.load(VERSION_3, backend=backend)
    assert description(VERSION_3)["version"] == 3
    assert sorted(formats_of(model).values()) == sorted(FORMATS)
    assert_near(model.predict(recorded["input"]), np.array(recorded["output"]), ROUNDED_INPUTS)


def test_version_3_holds_what_the_manual_says():
    stored, state = load_file(VERSION_3), nn.load(VERSION_3).state_dict()
    assert_exact(state["0.weight"], stored["0.weight"] * stored["scales/0.weight"])
    nibbles = np.stack([stored["2.weight"] % 16, stored["2.weight"] // 16], -1).reshape(
        16, 1, 2, 64
    )
    filters = (nibbles.astype(np.float32) - 8) * stored["scales/2.weight"].repeat(32, -1)
    assert_exact(state["2.weight"], filters[:, 0, :, :40].swapaxes(1, 2))
    assert_exact(state["4.weight"], (stored["4.weight"].astype(np.uint32) << 16).view(np.float32))
    assert_exact(state["5.weight"], stored["5.weight"].view(np.float16).astype(np.float32))


@pytest.mark.parametrize("make", [images_model, tokens_model])
@pytest.mark.parametrize("format", FORMATS)
def test_a_quantized_model_survives(path, make, format):
    quantized = nn.quantize(make(), format)
    quantized.save(path)
    x, state = batch_for(quantized), quantized.state_dict()
    loaded = nn.load(path, custom=[Tokens])
    assert formats_of(loaded) == formats_of(quantized)
    assert_exact(loaded.predict(x), quantized.predict(x))
    plain = make(seed=1)
    for other in plain, nn.quantize(plain, format):
        other.load_state_dict(path)
        assert_same_state(other.state_dict(), state)
    wide = nn.load(path, custom=[Tokens], dtype="float64")
    assert not formats_of(wide)
    assert_near(wide.predict(x), plain.predict(x), FLOAT_SUMS)


def test_only_quantized_weights_need_version_3(path):
    nn.quantize(nn.Model([nn.Linear(2)], 4)).save(path)
    assert description(path)["version"] == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q: q["8.weight"].update(format="int3"), "format is 'int3'"),
        (lambda q: q["8.weight"].update(format="int4"), "no scale for each filter"),
        (lambda q: q["8.weight"].update(format="int4", by_filter=False), "'8.weight' should be U8"),
        (lambda q: q["8.weight"].update(by_filter=False), "'scales/8.weight' should be F32"),
        (lambda q: q["8.weight"].update(shape=[2**40, 2**10]), "'8.weight' should be I8"),
        (lambda q: q["8.weight"].update(shape=[44]), "which no kernel reads"),
        (lambda q: q["8.weight"].update(shape=[45, 44], by_columns=True), "has no weight '8"),
        (lambda q: q["6.weight"].update(by_columns=True), "which no kernel reads"),
        (lambda q: q["8.weight"].pop("shape"), "lacks 'shape'"),
        (lambda q: q.update(more=q["8.weight"]), "'more' should be I8"),
        (lambda q: q.pop("8.weight"), "'8.weight' is I8"),
    ],
)
def test_a_wrong_description_is_refused(path, change, message):
    nn.quantize(images_model()).save(path)
    rewrite(path, lambda found: change(found["model"]["quantized"]), sealed=True)
    with pytest.raises(ValueError, match=message):
        nn.load(path)


def test_a_changed_byte_is_noticed(path):
    data = VERSION_3.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    for place in range(start, len(data), 401):
        path.write_bytes(data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :])
        with pytest.raises(ValueError, match="checksum"):
            nn.load(path)


@pytest.mark.parametrize("stop", ["os.kill(os.getpid(), signal.SIGKILL)", "sys.exit(1)"])
def test_a_save_that_stops_between_two_weights_keeps_the_old_file(path, stop):
    path.write_bytes(b"old")
    script = f"""if True:
        import os, signal, sys
        from nativenn import nn
        model = nn.quantize(nn.Model([nn.Linear(32)] * 2, 32, backend="numpy"))
        read = model._store.packed.read
        model._store.packed.read = lambda name: read(name) if name == "0.weight" else {stop}
        model.save(sys.argv[1])
    """
    killed = "kill" in stop
    status = subprocess.run([sys.executable, "-c", script, path]).returncode
    assert status == (-signal.SIGKILL if killed else 1)
    assert path.read_bytes() == b"old"
    assert len(list(path.parent.iterdir())) == (2 if killed else 1)


@pytest.mark.parametrize("kept", [0, 0.5, 1])
def test_a_file_that_is_overwritten_during_a_load_is_refused(path, kept):
    nn.quantize(images_model(seed=1)).save(path)
    other = path.read_bytes()
    nn.quantize(images_model()).save(path)

    class Overwrites(NumpyBackend):
        def _load(self, dst, data):
            if data.dtype == np.uint8:
                path.write_bytes(other[: int(kept * len(other))])
            super()._load(dst, data)

    with pytest.raises(ValueError, match=r"overwritten|damaged"):
        nn.load(path, backend=Overwrites)
