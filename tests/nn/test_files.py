"""No save or load loses a file, or takes the process down."""

import json
import os
import signal
import stat
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import load_file

from nativenn import bench, datasets, nn, optim
from nativenn.backends.numpy import NumpyBackend
from tests.bounds import assert_exact
from tests.datasets.files import idx_bytes
from tests.nn.support import assert_same_state


@pytest.fixture
def model():
    return nn.Model([nn.Linear(999), nn.BatchNorm(), nn.Linear(3)], 1001)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("tensors", [True, False])
def test_the_safetensors_package_reads_what_is_saved(model, path, tensors):
    model = model if tensors else nn.Model([nn.ReLU()], 2)
    model.save(path, {"note": 'a "quote" and \u00e9'})
    found = load_file(path)
    assert found.keys() == model.state_dict().keys()
    for name, array in model.state_dict().items():
        assert_exact(found[name], array)
    assert_same_state(nn.load(path), model)


def test_a_tilde_is_the_home_folder_everywhere(model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    nn.Trainer(model, nn.MseLoss(), optim.Sgd()).save("~/run", {"a": 1})
    assert nn.read_metadata("~/run") == nn.read_metadata(tmp_path / "run") == {"a": 1}
    assert_same_state(nn.load("~/run"), nn.Trainer.load("~/run").model)
    assert model.load_state_dict("~/run") == ([], [])
    (tmp_path / "idx").write_bytes(idx_bytes(np.uint8([7])))
    assert_exact(datasets.read_idx("~/idx"), [7])
    (tmp_path / "old.json").write_text('{"format": 1, "machine": {}, "results": []}')
    assert bench.Results.load("~/old.json").results == []
    pytest.importorskip("onnx")
    from nativenn import onnx

    onnx.export(model, "~/m.onnx")
    assert onnx.load("~/m.onnx").output_shape == (3,)
    assert onnx.InferenceSession("~/m.onnx").get_inputs()[0].name == "input"


@pytest.mark.parametrize("kept", [0, 0.5, 1])
def test_a_file_that_is_overwritten_during_a_load(model, path, kept):
    nn.Model(model.layers, 1001, seed=1).save(path)
    other = path.read_bytes()
    model.save(path)

    class Copies(NumpyBackend):
        def _load(self, dst, data):
            path.write_bytes(other[: int(kept * len(other))])
            super()._load(dst, data)

    with pytest.raises(ValueError, match=r"overwritten|damaged"):
        nn.load(path, backend=Copies)


def test_a_file_that_is_rewritten_all_the_time_never_kills_the_process(path):
    code = f"""
import threading, time
from nativenn import nn
path = {str(path)!r}
nn.Model([nn.Linear(2)] * 150, 2, backend="numpy").save(path)
data = open(path, "rb").read()

def rewrite():
    for _ in range(300):
        with open(path, "wb") as file:
            file.write(data)
        time.sleep(0.002)

writer = threading.Thread(target=rewrite)
writer.start()
while writer.is_alive():
    try:
        assert nn.read_metadata(path) == {{}}
    except ValueError:
        pass
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("kind", "size"), [("C64", 16), ("F8_E4M3", 2), ("F4", 1), ("C128", 32)])
def test_a_tensor_of_any_type_may_stay_unused(path, kind, size):
    def write(name):
        header = {
            "0.weight": {"dtype": "F32", "shape": [2, 1], "data_offsets": [0, 8]},
            name: {"dtype": kind, "shape": [2], "data_offsets": [8, 8 + size]},
        }
        text = json.dumps(header).encode()
        weight = np.array([3, 4], "<f4").tobytes()
        path.write_bytes(len(text).to_bytes(8, "little") + text + weight + bytes(size))

    model = nn.Model([nn.Linear(2)], 1)
    before = model.state_dict()
    write("0.bias")
    with pytest.raises(ValueError, match=rf"'0\.bias' has type {kind}"):
        model.load_state_dict(path, strict=False)
    assert_same_state(model, before)
    write("rotations")
    assert model.load_state_dict(path, strict=False) == (["0.bias"], ["rotations"])
    assert_exact(model.state_dict()["0.weight"], [[3], [4]])


def test_ctrl_c_in_load_state_dict_waits_for_the_last_tensor():
    class Interrupted(NumpyBackend):
        armed = False

        def _load(self, dst, data):
            super()._load(dst, data)
            if self.armed:
                signal.raise_signal(signal.SIGINT)

    layers = [nn.Linear(2)] * 40
    model, other = nn.Model(layers, 2, backend=Interrupted), nn.Model(layers, 2, seed=1)
    model.backend.armed = True
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            model.load_state_dict(other.state_dict())
    finally:
        signal.signal(signal.SIGINT, before)
    assert_same_state(model, other)


def test_a_save_holds_no_copy_and_a_load_only_the_model(model, path):
    tracemalloc.start()
    try:
        model.save(path)
        saving = tracemalloc.get_traced_memory()[1]
        nn.load(path, backend="numpy")
        loading = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert saving < 0.25 * path.stat().st_size
    assert loading < 1.25 * path.stat().st_size


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_too_little_memory_is_a_memory_error(path):
    code = f"""
import resource
from nativenn import nn
model = nn.Model([nn.Linear(4000)], 4000, backend="numpy")
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**24, resource.getrlimit(resource.RLIMIT_AS)[1]))
model.save({str(path)!r})
try:
    nn.load({str(path)!r}, backend="numpy")
except MemoryError:
    print("refused")
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "refused\n", done.stderr


def test_a_save_while_another_thread_trains_gives_a_file_that_loads(model, path, rng):
    trainer, stop = nn.Trainer(model, nn.MseLoss(), optim.Adam()), threading.Event()
    x, y = rng.normal(size=(2, 1001)), rng.normal(size=(2, 3))

    def train():
        while not stop.is_set():
            trainer.step(x, y)

    thread = threading.Thread(target=train)
    thread.start()
    try:
        steps = []
        for _ in range(8):
            trainer.save(path)
            steps.append(nn.Trainer.load(path).optimizer.steps)
    finally:
        stop.set()
        thread.join()
    assert steps[-1] > steps[0]


def test_where_a_save_must_not_go(model, path, tmp_path):
    path.write_text("kept")
    path.chmod(0o444)
    with pytest.raises(PermissionError, match="read-only"):
        model.save(path)
    for folder in (f"{tmp_path}/new/", tmp_path):
        with pytest.raises(IsADirectoryError, match="is a folder"):
            model.save(folder)
    assert (os.listdir(tmp_path), path.read_text()) == ([path.name], "kept")
    with pytest.warns(UserWarning, match=r"onnx\.export") as caught:
        model.save(tmp_path / "m.onnx")
    assert caught[0].filename == __file__


def test_the_folder_is_flushed_after_the_rename(model, path, monkeypatch):
    flushed = []
    monkeypatch.setattr(
        os, "fsync", lambda d: flushed.append((stat.S_ISDIR(os.fstat(d).st_mode), path.exists()))
    )
    model.save(path)
    assert flushed == [(False, False), (True, True)]
