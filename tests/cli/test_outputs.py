"""No command harms an input, and a write that fails leaves the old file."""

import os
import resource
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from nativenn import nn
from tests.cli.helpers import PROGRAM, TINY
from tests.datasets.files import NAMES, arrays, write_classes, write_folder

BENCH = "bench --rounds 1 --seconds 0.001 --pause 0 --backends numpy"


@pytest.fixture
def inputs(folder, monkeypatch):
    """Fill the folder with inputs of every kind, and with other names for them."""
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("PIL")
    pytest.importorskip("matplotlib")
    from nativenn.onnx import export

    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    model = nn.Model([nn.Conv2d(2, 3), nn.Flatten(), nn.Linear(3)], (1, 12, 12))
    model.save("m.safetensors")
    export(model, "whole.onnx")
    onnx.save(
        onnx.load("whole.onnx"),
        "split.onnx",
        save_as_external_data=True,
        location="weights.safetensors",
        size_threshold=0,
    )
    np.save("x.npy", np.ones((40, 1, 12, 12), np.float32))
    np.savez("x.npz", x=np.load("x.npy"))
    Path("names.txt").write_text("a\nb\nc\n")
    Path("own_backend.py").write_text("from tests.cli.helpers import LeakyReLU as Mine")
    for split in ("train", "val", "test"):
        write_classes(folder / "pics" / split, count=1)
    (folder / "root/raw").mkdir(parents=True)
    write_folder(folder / "root/raw", arrays())
    os.link("tiny.npz", "hard")
    os.symlink("pics/train/red/0.png", "photo.png")
    for name in ("weights.safetensors", "m.safetensors", "x.npy"):
        os.symlink(name, f"{name}.svg")
    os.symlink("m.safetensors", "m.onnx")
    os.symlink("new.png", "dangling")
    return folder


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_no_output_goes_onto_an_input_or_another_output(cli, inputs):
    Path("old.svg").write_text(cli(f"{BENCH} --op relu --case shape=(4,) --json").out)
    assert cli(f"{TINY} --epochs 1 --save run.svg").status == 0
    before = contents(inputs)
    for command in (
        f"train --data=~/tiny.npz --save {inputs}/tiny.npz",
        "train --data tiny.npz --save=~/hard",
        f"train --data root --save root/raw/{NAMES['y_test']}",
        f"train --data root/raw/{NAMES['x_test']} --save root/raw/{NAMES['x_train']}",
        "train --data pics --plot pics/val/red/0.png",
        "train --data pics --plot pics/test/red/0.png",
        "train --data pics --plot pics/train/red/new.png",
        "train --data pics --save photo.png",
        "train --pretrained m.safetensors --save m.safetensors",
        "train --pretrained split.onnx --save weights.safetensors",
        "train --pretrained split.onnx --plot weights.safetensors.svg",
        "train --resume run.svg --data tiny.npz --plot run.svg",
        "train --backend own_backend:Mine --save own_backend.py",
        "train --plot new.png --save dangling",
        "predict split.onnx x.npy --output weights.safetensors",
        "predict split.onnx x.npy --output ./split.onnx",
        "predict m.safetensors x.npy --output x.npy.svg",
        "predict m.safetensors x.npy --classes names.txt --output names.txt",
        "predict m.safetensors x.npy pics --output photo.png",
        "predict m.safetensors x.npy x.npz",
        "convert split.onnx weights.safetensors",
        "convert m.safetensors m.onnx",
        f"{BENCH} --model split.onnx --plot weights.safetensors.svg",
        f"{BENCH} --model m.safetensors --plot m.safetensors.svg",
        f"{BENCH} --model m.safetensors --input x.npy --plot x.npy.svg",
        f"{BENCH} --op relu --compare old.svg --plot old.svg",
    ):
        done = cli(command)
        assert (done.status, done.out) == (2, ""), command
        assert "would overwrite" in done.err or "would become" in done.err, done.err
        assert contents(inputs) == before, command


@contextmanager
def files_limited_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


WRITERS = [
    f"{TINY} --epochs 1 --save out.safetensors",
    f"{TINY} --epochs 1 --plot out.svg",
    "predict m.safetensors x.npy --output out.npy",
    "predict m.safetensors x.npy --output out.npz",
    "convert m.safetensors out.onnx",
    "convert split.onnx out.safetensors",
    f"{BENCH} --model m.safetensors --op linear --plot out.svg",
]


@pytest.mark.parametrize("command", WRITERS)
def test_a_write_that_fails_leaves_the_old_file(cli, inputs, command):
    assert cli(command).status == 0
    target = Path(command.split()[-1])
    size = target.stat().st_size
    target.write_text("the old file")
    before = contents(inputs)
    # A chart's size changes from run to run.
    for limit in (0, size // 2) if "--plot" in command else (0, 9, size // 2, size - 1):
        with files_limited_to(limit):
            done = cli(command)
        assert (done.status, f"{target}: File too large" in done.err) == (2, True), done.err
        assert not any(word in done.out for word in ("wrote", "saved", "drew"))
        assert contents(inputs) == before


@pytest.mark.parametrize("command", WRITERS)
def test_nothing_is_written_if_standard_output_is_closed(cli, inputs, command, monkeypatch):
    before = contents(inputs)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", None)  # as Python has it after ``>&-``
        done = cli(command)
    assert (done.status, "output is closed" in done.err) == (2, True)
    assert contents(inputs) == before


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize(
    "command",
    [
        "check numpy --op relu --quick --json",
        f"{BENCH} --model m.safetensors --op linear --json --plot out.svg",
        f"{TINY} --epochs 1 --save out.svg",
        "predict m.safetensors photo.png --normalize none --json",
        "info m.safetensors",
    ],
)
def test_a_report_that_does_not_fit_on_the_disk_is_an_error(inputs, command):
    Path("out.svg").write_text("the old file")
    with open("/dev/full", "w") as full:
        done = subprocess.run([*PROGRAM, *command.split()], stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr.count(b"\n")) == (2, 1), done.stderr
    assert b"No space left" in done.stderr
    assert Path("out.svg").read_text() == "the old file"
