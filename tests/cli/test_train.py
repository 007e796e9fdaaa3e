"""``nativenn train`` in one process."""

import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_equal
from safetensors.numpy import load_file

import nativenn
from nativenn import datasets, models, nn, optim
from tests.cli.helpers import PROGRAM, TINY, table
from tests.datasets.files import arrays, write_folder


def assert_refused(done, cause):
    assert (done.status, done.out) == (2, "")
    assert cause in done.err.splitlines()[-1]


def test_the_demo_checks_a_step_and_learns(cli):
    done = cli("train --cross-check reference --threads 2")
    facts, rows = nativenn.get_backend("native").info(), table(done.out)
    assert (done.status, done.err, nativenn.get_num_threads()) == (0, "", 2)
    assert re.search(r"native agrees with reference on [1-9]\d+ calls", done.out)
    assert f"instruction set: {facts['instruction set']}" in done.out
    assert f"threads: {facts['threads']}" in done.out
    assert [row[0] for row in rows] == list(range(1, 11))
    assert rows[-1][1] < rows[0][1] / 2
    assert rows[-1][3] > 0.7  # Guessing gives 0.1.
    assert all(row[4] > 0 for row in rows)


def test_it_trains_and_reports_as_the_library_does(cli):
    done = cli(f"{TINY} --model mlp --epochs 2 --batch-size 7 --lr 0.02 --seed 5 --save a")
    x, y, *test = datasets.load("tiny.npz")
    model = models.mlp(3, input_shape=(1, 12, 12), backend="numpy", seed=5)
    trainer = nn.Trainer(model, nn.CrossEntropyLoss(), optim.Adam(lr=0.02))
    history = trainer.fit(x, y, epochs=2, batch_size=7, validation=tuple(test))
    columns = history["loss"], history["val_loss"], history["val_accuracy"]
    assert [row[1:4] for row in table(done.out)] == [
        [round(value, 4) for value in row] for row in zip(*columns, strict=True)
    ]
    assert_equal(nn.load("a", backend="numpy").state_dict(), model.state_dict())


@pytest.mark.parametrize("model", ["mlp", "small_cnn", "convnet", "resnet18"])
def test_each_model_is_sized_to_a_folder_of_idx_files(cli, folder, model):
    write_folder(folder, arrays(size=(12, 16), classes=4), zipped=True)
    assert cli(f"train --data . --backend numpy --model {model} --epochs 1 --save a").status == 0
    saved = nn.load("a", backend="numpy")
    assert (saved.input_shape, saved.output_shape) == ((1, 12, 16), (4,))


def test_the_progress_bar_is_for_terminals_or_on_request(cli, monkeypatch):
    assert cli(f"{TINY} --epochs 1").err == ""
    assert "4/4" in cli(f"{TINY} --epochs 1 --batch-size 8 --progress").err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "100%" in cli(f"{TINY} --epochs 1").err
    assert cli(f"{TINY} --epochs 1 --no-progress").err == ""


def test_a_mismatch_has_status_1_and_stops_the_run(cli, folder):
    done = cli(f"{TINY} --backend tests.cli.helpers:LeakyReLU --cross-check numpy --save a")
    assert (done.status, table(done.out)) == (1, [])
    assert "cross-check failed: relu_grad" in done.err
    assert not (folder / "a").exists()


def test_a_cross_check_leaves_the_run_as_it_is(cli):
    cli(f"{TINY} --epochs 1 --save a")
    assert cli(f"{TINY} --epochs 1 --save b --cross-check reference").status == 0
    assert_equal(load_file("a"), load_file("b"))


@pytest.mark.parametrize("name", ["numpy", "native"])
def test_resuming_is_exact_and_remembers_the_settings(cli, name):
    base = f"train --data tiny.npz --backend {name}"
    start = f"{base} --model convnet --batch-size 8 --lr 0.003 --seed 7"
    whole = cli(f"{start} --epochs 3 --save whole")
    cli(f"{start} --epochs 1 --save parts")
    cli(f"{base} --epochs 1 --resume parts --save parts")
    last = cli(f"{start} --epochs 1 --resume parts --save parts")
    assert [row[:4] for row in table(last.out)] == [table(whole.out)[2][:4]]
    assert_equal(load_file("parts"), load_file("whole"))


def test_resuming_takes_a_new_rate_and_batch_size(cli):
    cli(f"{TINY} --epochs 1 --save a")
    cli(f"{TINY} --epochs 1 --resume a --save a --lr 0.5 --batch-size 5")
    optimizer = nn.Trainer.load("a", backend="numpy").optimizer
    assert (optimizer.lr, optimizer.steps) == (0.5, 1 + 5)


def test_resuming_a_trainer_saved_from_python(cli):
    model = nn.Model([nn.Flatten(), nn.Linear(3)], (1, 12, 12), backend="numpy")
    nn.Trainer(model, nn.CrossEntropyLoss(), optim.Sgd(lr=0.1)).save("a", metadata={"by": "me"})
    assert "Sgd, learning rate 0.1" in cli(f"{TINY} --resume a --save a").out
    assert nn.read_metadata("a")["by"] == "me"
    nn.Trainer(model, nn.MseLoss(), optim.Sgd(lr=0.1)).save("b")
    assert_refused(cli(f"{TINY} --resume b"), "does not hold a classifier")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("", "was trained with --data tiny.npz; give --data again"),
        ("--data tiny.npz --model mlp", "--model mlp differs from the model of a"),
        ("--data tiny.npz --seed 1", "--seed 1 differs from the seed of a"),
        ("--data more.npz", "in 3 classes, but the data has shape (1, 12, 12) and 5 classes"),
    ],
)
def test_resuming_refuses_what_does_not_fit(cli, options, cause):
    np.savez("more.npz", **arrays(size=(12, 12), classes=5))
    cli(f"{TINY} --epochs 1 --save a")
    assert_refused(cli(f"train --backend numpy --resume a {options}"), cause)


def test_an_interruption_keeps_the_last_finished_epoch(cli):
    backend = "tests.cli.helpers:InterruptedInEpoch3"
    done = cli(f"{TINY} --batch-size 8 --backend {backend} --save stopped")
    assert (done.status, done.err) == (130, "nativenn train: interrupted\n")
    assert "saved the last finished epoch in stopped" in done.out
    cli(f"{TINY} --batch-size 8 --epochs 2 --save two")
    assert_equal(load_file("stopped"), load_file("two"))


@pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")
def test_ctrl_c_leaves_a_checkpoint_and_nothing_else(folder):
    command = [*PROGRAM, *TINY.split(), "--epochs", "1000000", "--save", "a"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A shell makes its background jobs, and so their children, ignore SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            next(line for line in process.stdout if table(line))
            process.send_signal(signal.SIGINT)
            _, err = process.communicate(timeout=60)
        finally:
            process.kill()
    assert (process.returncode, err) == (130, "nativenn train: interrupted\n")
    assert nn.Trainer.load("a", backend="numpy").epoch >= 1
    assert sorted(os.listdir()) == ["a", "tiny.npz"]


@pytest.mark.parametrize("batch_size", [8, 64])
def test_a_run_that_diverges_keeps_the_old_checkpoint(cli, folder, batch_size):
    cli(f"{TINY} --epochs 1 --save a")
    before = (folder / "a").read_bytes()
    done = cli(f"{TINY} --resume a --save a --lr 1e30 --batch-size {batch_size}")
    assert done.status == 2
    assert re.search("loss is (nan|inf)", done.err, re.IGNORECASE)
    assert (folder / "a").read_bytes() == before


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--epochs 0", "must be at least 1"),
        ("--batch-size many", "invalid whole number"),
        ("--lr nan", "not a positive number"),
        ("--threads 5000", "must be at most 1024"),
        ("--save=", "must not be empty"),
        ("--backend gpu", "no backend is named 'gpu'"),
        ("--backend tests.cli.helpers:OnlyReLU", "lacks the trait"),
        ("--cross-check numpy", "comparing numpy with itself"),
        ("--data nowhere", "nowhere: No such file or directory"),
        ("--data small.npz", "small_cnn cannot take images of shape (1, 5, 7)"),
        ("--resume tiny.npz", "not a safetensors file"),
        ("--save nowhere/a", "--save nowhere/a: cannot write there"),
        ("--save tiny.npz/a", "cannot write there"),
        (f"--save {'a' * 300}", "cannot write there"),
        ("--save .", "is a folder"),
        ("--save new/", "is a folder"),
        ("--save ./tiny.npz", "would overwrite a file of --data"),
        ("--plot curves.txt", "must end in one of .png, .svg, .pdf"),
        ("--plot nowhere/a.png", "--plot nowhere/a.png: cannot write there"),
        ("--plot a.png --save a.png", "would overwrite a file of --plot"),
    ],
    ids=lambda text: text[:40],
)
def test_bad_options_are_refused_before_training(cli, options, cause):
    np.savez("small.npz", **arrays())
    assert_refused(cli(f"{TINY} {options}"), cause)
    assert sorted(os.listdir()) == ["small.npz", "tiny.npz"]


@pytest.mark.parametrize(
    ("option", "package"), [("--plot a.png", "matplotlib"), ("--mpi", "mpi4py")]
)
def test_a_missing_extra_is_named(cli, monkeypatch, option, package):
    monkeypatch.setitem(sys.modules, package, None)
    assert_refused(cli(f"{TINY} {option}"), f"needs {package}")


def test_suspicious_data_gets_a_note(cli):
    assert "note" not in cli(f"{TINY} --epochs 1").out
    np.savez("tiny.npz", **{key: a + 1.0 for key, a in arrays(size=(12, 12)).items()})
    out = cli(f"{TINY} --epochs 1").out
    assert "no training image has the label 0" in out
    assert "float images are not scaled, and these reach 256" in out


@pytest.mark.parametrize(
    ("name", "start"), [("a.png", b"\x89PNG"), ("a.SVG", b"<?xml"), ("a.pdf", b"%PDF")]
)
def test_plot_formats(cli, folder, name, start):
    pytest.importorskip("matplotlib")
    assert cli(f"{TINY} --epochs 1 --plot {name}").status == 0
    assert (folder / name).read_bytes().startswith(start)


def test_every_curve_ends_at_the_last_epoch():
    pytest.importorskip("matplotlib")
    from nativenn.cli._curves import figure

    history = {"loss": [3, 2, 1], "val_loss": [5, 4], "val_accuracy": [0.5, 0.75]}
    panels = figure("title", history, 3).axes
    assert [[line.get_xydata().tolist() for line in axes.lines] for axes in panels] == [
        [[[1, 3], [2, 2], [3, 1]], [[2, 5], [3, 4]]],
        [[[2, 0.5], [3, 0.75]]],
    ]
