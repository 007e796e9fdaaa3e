"""From a folder of images to predictions: ``train``, ``predict`` and ``info``."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from nativenn import datasets, nn
from nativenn.cli._pixels import AS_IS, PreparedImages
from tests.bounds import PRINTED, assert_exact, assert_within
from tests.cli.helpers import TINY, table
from tests.datasets.files import write_classes
from tests.nn.modules import Block
from tests.nn.support import assert_same_state

DATA = "--data pics --batch-size 4"


@pytest.fixture
def pics(folder):
    pytest.importorskip("PIL")
    return write_classes(folder / "pics", count=10)


def succeeds(done):
    assert done.status == 0, done.err
    return done.out


def test_a_folder_is_learnt_and_its_images_are_named(cli, pics):
    out = succeeds(cli(f"train {DATA} --model mlp --epochs 3 --normalize 0.5:0.25 --save m"))
    assert table(out)[-1][3] == 1
    assert succeeds(cli("predict m pics/red/0.png --top 1")).startswith("pics/red/0.png: red ")
    rows = json.loads(succeeds(cli("predict m pics/blue pics/red/1.png --json")))
    assert [row["top"][0]["class"] for row in rows] == ["blue"] * 10 + ["red"]

    from PIL import Image

    x = np.moveaxis(np.asarray(Image.open("pics/red/1.png")), 2, 0) / 255
    odds = np.exp(nn.load("m").predict([(x - 0.5) / 0.25])[0].astype(float))
    assert_within(rows[-1]["top"][1]["probability"], odds[0] / odds.sum(), PRINTED)
    out = succeeds(cli("info m"))
    assert all(fact in out for fact in ("(3, 12, 12)", "'blue', 'red'", "Linear", "3 epochs"))


def test_raw_pixels_get_the_scaling_that_the_checkpoint_records(cli):
    succeeds(cli(f"{TINY} --epochs 1 --save m"))
    metadata, raw = nn.read_metadata("m"), np.load("tiny.npz")["x_test"]
    assert metadata["pixels"] == {"divisor": 255, "mean": [0], "std": [1]}
    assert metadata["classes"] == ["0", "1", "2"]
    model, scaled = nn.load("m"), datasets.load("tiny.npz").x_test
    model.save("older", {"nativenn train": {}})
    for name, given in {
        "raw": raw,
        "floats": raw * 1.0,
        "scaled": scaled[:],
        "one": raw[0],
    }.items():
        np.save(name, given)
        for path in ("m",) if name == "floats" else ("m", "older"):
            assert f"wrote {name}.outputs.npy" in succeeds(cli(f"predict {path} {name}.npy"))
            found = np.load(f"{name}.outputs.npy")
            assert_exact(found, model.predict(scaled[: len(found)]))
    succeeds(cli("predict m tiny.npz --output all.npy"))
    assert_exact(np.load("all.npy"), model.predict(scaled))


def test_arrays_go_by_name_into_an_onnx_file_and_come_out_by_name(cli):
    pytest.importorskip("onnx")
    from nativenn import onnx

    class Two(nn.Module):
        def forward(self, a, b):
            return {"file": a + b, "less": a - b}

    onnx.export(nn.Model(Two(), {"a": 1, "b": 1}), "two.onnx")
    np.savez("in.npz", b=[[1], [2]], a=[[300], [500]], other=0)
    (row,) = json.loads(succeeds(cli("predict two.onnx in.npz --json")))
    assert {k: v.tolist() for k, v in np.load(row["output"]).items()} == {
        "file": [[301], [502]],
        "less": [[299], [498]],
    }
    out = succeeds(cli("info two.onnx"))
    assert all(fact in out for fact in ("b: float32 of shape", "less: float32", "Sub"))


def test_names_from_a_file_as_windows_saves_it(cli, pics):
    nn.Model([nn.GlobalAvgPool(), nn.Softmax()], (3, 4, 4)).save("m")
    Path("names.txt").write_bytes("\ufeffrouge \r\nvert\r\nbleu\r\n\r\n".encode())
    done = cli("predict m pics/red/0.png --classes names.txt")
    assert done.out.startswith("pics/red/0.png: rouge 47.")
    assert "records no scaling" in done.err
    np.save("x", x := np.arange(48).reshape(1, 3, 4, 4))
    succeeds(cli("predict m pics/red/0.png x.npy"))
    assert_exact(np.load("x.outputs.npy"), nn.load("m").predict(x))


def test_flips_and_crops_keep_the_pixels_and_resume_exactly(cli, pics):
    ramp = np.tile(np.arange(16.0), (200, 1, 16, 1))
    rows = PreparedImages(ramp, 1, AS_IS, (0, 0))[np.arange(200)][:, 0, 0]
    assert {(row[0], row[-1]) for row in rows} == {
        ends[::way] for ends in [(0, 13), (0, 14), (0, 15), (1, 15), (2, 15)] for way in (1, -1)
    }
    for command in (
        "--epochs 2 --augment --save whole",
        "--epochs 1 --augment --save part",
        "--epochs 1 --resume part --save part",
        "--epochs 2 --save plain",
    ):
        succeeds(cli(f"train {DATA} {command}"))
    assert_same_state(nn.load("part"), nn.load("whole"))
    assert (
        nn.load("plain").state_dict()["0.weight"] != nn.load("whole").state_dict()["0.weight"]
    ).any()
    os.rename("pics/red", "pics/crimson")
    assert "has the classes 'blue', 'red'" in cli(f"train {DATA} --resume part").err


@pytest.mark.parametrize("form", ["classifier", "channels last", "tokens"])
def test_an_onnx_file_gets_a_new_head_and_resumes(cli, pics, form):
    pytest.importorskip("onnx")
    from nativenn import onnx

    body, head = [nn.Conv2d(6, 3), nn.ReLU()], [nn.GlobalAvgPool(), nn.Linear(50), nn.Softmax()]
    layers, shape = {
        "classifier": ([*body, *head], (3, 8, 8)),
        "channels last": ([nn.Transpose((2, 0, 1)), *body, *head], (8, 8, 3)),
        "tokens": ([*body, nn.Reshape((6, -1)), nn.Transpose((1, 0))], (3, 8, 8)),
    }[form]
    onnx.export(nn.Model(layers, shape), "body.onnx")
    options = "--epochs 5 --lr 0.1 --cross-check numpy --save m"
    assert "images of 3x8x8" in succeeds(cli(f"train {DATA} --pretrained body.onnx {options}"))
    assert nn.load("m").state_dict()["head.weight"].shape == (2, 6)
    assert table(succeeds(cli(f"train {DATA} --resume m {options}")))[-1][3] == 1
    assert ": red" in succeeds(cli("predict m pics/red/0.png"))
    succeeds(cli("train --data tiny.npz --pretrained body.onnx --epochs 1"))
    assert cli("predict body.onnx pics/red/0.png").status == 2 * (form == "tokens")


def test_both_commands_say_what_they_pass_over(cli, pics):
    for name in ("red/notes.txt", "blue/notes.txt", "red/photo.heic", "red/.DS_Store"):
        (pics / name).write_text("no image")
    trained = succeeds(cli(f"train {DATA} --model mlp --epochs 1 --save m"))
    predicted = cli("predict m pics --json")
    assert len(json.loads(succeeds(predicted))) == 20
    for text in (trained, predicted.err):
        assert "2 files (not an image), such as pics/blue/notes.txt" in text
        assert "1 file (in an image format that Pillow does not read): pics/red/photo.heic" in text
        assert "1 file (hidden): pics/red/.DS_Store" in text


def test_info_needs_no_class_of_the_users_and_takes_plain_weights(cli):
    (model := nn.Model([Block(4)], 4)).save("own")
    save_file(model.state_dict(), "plain")
    assert "needs classes     Block" in succeeds(cli("info own"))
    assert "0.gain" in succeeds(cli("info plain"))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("predict m gone.png", "gone.png: No such file"),
        ("predict m m", "m is damaged, or is no image"),
        ("predict m empty", "holds no image"),
        ("predict m tiny.npz --output tiny.npz", "would overwrite"),
        ("predict m tiny.npz --output m", "would overwrite"),
        ("predict m pics --output out.npy", "--output is for"),
        ("predict m pics --classes one.txt", "has 2 classes, but one.txt names 1"),
        ("predict m pics --normalize 1,2:3,4", "--normalize has 2 channels"),
        ("predict m table.csv", "nativenn.sklearn"),
        ("predict tiny.npz pics", "not a safetensors file"),
        ("info one.txt", "not a safetensors file"),
        ("train --pretrained m", "does not hold the weights of"),
        ("train --pretrained a.onnx --model mlp", "leave it out"),
        ("train --data tiny.npz --size 8", "size is for image files"),
    ],
)
def test_bad_input_gets_one_line(cli, pics, command, message):
    nn.Model([nn.Flatten(), nn.Linear(2)], (3, 4, 4)).save("m", {"nativenn train": {}})
    os.mkdir("empty")
    Path("one.txt").write_text("one")
    done = cli(command)
    assert (done.status, done.err.count("\n")) == (2, 1), done.err
    assert message in done.err
