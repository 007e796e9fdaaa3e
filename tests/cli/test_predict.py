"""The classes that ``nativenn predict`` prints, for checkpoints and ONNX files."""

import itertools
import json
import os
from pathlib import Path

import numpy as np
import pytest

from nativenn import nn, ops
from tests.bounds import PRINTED, assert_within
from tests.datasets.files import write_classes

Image = pytest.importorskip("PIL.Image")

LOGITS = np.float32([4, 3, -4])
SIGMOID = 1 / (1 + np.exp(-LOGITS))
SOFTMAX = np.exp(LOGITS) / np.exp(LOGITS).sum()


@pytest.fixture
def pics(folder):
    return write_classes(folder / "pics", count=10)


def constant_model(*ending, logits=LOGITS):
    model = nn.Model([nn.Flatten(), nn.Linear(len(logits)), *ending], (3, 4, 4))
    model.load_state_dict({"1.weight": np.zeros((len(logits), 48)), "1.bias": logits})
    return model


def top(cli, model, options="", key="probability"):
    done = cli(f"predict {model} pics/red/0.png --json {options}")
    assert done.status == 0, done.err
    return [entry[key] for entry in json.loads(done.out)[0]["top"]]


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ([], SOFTMAX),
        ([nn.Sigmoid()], SIGMOID),
        ([nn.Sigmoid(), nn.Reshape((3, 1, 1)), nn.Dropout(0.5), nn.GlobalAvgPool()], SIGMOID),
        ([nn.Softmax(), nn.Reshape((1, 3))], SOFTMAX),
    ],
)
def test_a_checkpoint_gets_a_softmax_only_if_it_has_none(cli, pics, ending, expected):
    constant_model(*ending).save("m")
    assert_within(top(cli, "m"), expected, PRINTED)


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        (lambda x: ops.sigmoid(x).astype("float64").reshape(-1, 1, 3), SIGMOID),
        (lambda x: 1 / (1 + ops.exp(-x)), SIGMOID),
        (lambda x: ops.clip(ops.sigmoid(x), 0.001, 0.999), SIGMOID),
        (lambda x: ops.softmax(x)[:, :2], SOFTMAX[:2]),
        (lambda x: ops.log_softmax(x).reshape(-1, 3, 1), SOFTMAX),
        (lambda x: ops.log(ops.softmax(x)), SOFTMAX),
        # These lie between 0 and 1, and come after a sigmoid, but are no probabilities.
        (lambda x: ops.sigmoid(x) @ np.eye(3), np.exp(SIGMOID) / np.exp(SIGMOID).sum()),
    ],
)
def test_an_onnx_file_gets_a_softmax_only_if_it_has_none(cli, pics, ending, expected):
    pytest.importorskip("onnx")
    from nativenn import onnx

    class Ending(nn.Module):
        def forward(self, x):
            return ending(x)

    onnx.export(constant_model(Ending()), "m.onnx")
    assert cli("convert m.onnx m.safetensors").status == 0
    for path in ("m.onnx", "m.safetensors"):
        assert_within(top(cli, path), expected, PRINTED)


def test_a_sigmoid_behind_a_cast_to_half_precision(cli, pics):
    onnx = pytest.importorskip("onnx")
    from nativenn.onnx import export

    export(constant_model(nn.Sigmoid()), "m.onnx")
    model, half = onnx.load("m.onnx"), onnx.TensorProto.FLOAT16
    model.graph.node.append(onnx.helper.make_node("Cast", ["output"], ["half"], to=half))
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("half", half, ["batch", 3]))
    onnx.save(model, "m.onnx")
    assert top(cli, "m.onnx") == SIGMOID.astype(np.float16).tolist()


def test_a_sigmoid_in_a_model_that_takes_bytes(cli, pics):
    layers = [nn.Flatten(), nn.Linear(3), nn.Sigmoid(), nn.Reshape((1, 3))]
    model = nn.Model(layers, nn.Input((4, 4, 3), "uint8"))
    model.load_state_dict(constant_model().state_dict())
    model.save("m")
    assert_within(top(cli, "m"), SIGMOID, PRINTED)


def test_a_single_output_is_a_class_only_after_a_sigmoid(cli, pics):
    constant_model(nn.Sigmoid(), logits=LOGITS[:1]).save("m")
    assert_within(top(cli, "m"), SIGMOID[:1], PRINTED)
    constant_model(logits=LOGITS[:1]).save("m")
    assert "and no classes" in cli("predict m pics/red/0.png").err


def test_converting_keeps_the_class_names_and_the_scaling(cli, pics):
    pytest.importorskip("onnx")
    os.rename("pics/blue", "pics/bleu_foncé")
    np.save("raw.npy", np.asarray(Image.open("pics/red/0.png")))
    cli("train --data pics --epochs 2 --normalize imagenet --save a.safetensors")
    expected = top(cli, "a.safetensors")
    cli("predict a.safetensors raw.npy --output expected.npy")
    paths = ["a.safetensors", "b.onnx", "c.safetensors", "d.onnx"]
    for source, target in itertools.pairwise(paths):
        assert cli(f"convert {source} {target}").status == 0
        assert top(cli, target, key="class") == top(cli, "a.safetensors", key="class")
        assert_within(top(cli, target), expected, PRINTED)
        assert cli(f"predict {target} raw.npy pics/red/0.png").err == ""
        assert_within(np.load("raw.outputs.npy"), np.load("expected.npy"), PRINTED)
        assert "'bleu_foncé', 'red'" in cli(f"info {target}").out
    assert nn.read_metadata("c.safetensors")["classes"] == ["bleu_foncé", "red"]
    assert b"pics" not in Path("b.onnx").read_bytes()


def test_converting_quantizes_to_either_kind_of_file(cli):
    pytest.importorskip("onnx")
    model, x = nn.Model([nn.Linear(256)], 256), np.ones((1, 256))
    model.save("a.safetensors", {"classes": ["x"]})
    assert cli("convert a.safetensors a.onnx").status == 0
    for source, target in itertools.product(
        ["a.safetensors", "a.onnx"], ["b.safetensors", "b.onnx"]
    ):
        assert cli(f"convert --weights int8 {source} {target}").status == 0
        assert os.path.getsize(target) < 0.3 * os.path.getsize(source)
        assert nn.read_metadata("b.safetensors") == {"classes": ["x"]}
        assert np.array_equal(nn.load("b.safetensors").predict(x), nn.quantize(model).predict(x))
    assert "must each end in" in cli("convert --weights int8 a.onnx b.bin").err
    assert cli("convert --weights int8 a.onnx a.onnx").status == 2


def test_a_bad_file_does_not_stop_the_others(cli, pics):
    constant_model().save("m", {"nativenn train": {}})
    Image.open("pics/red/0.png").save("pics/red/cut.jpg")
    os.truncate("pics/red/cut.jpg", os.path.getsize("pics/red/cut.jpg") - 30)
    np.save("wrong.npy", np.ones((2, 5)))
    np.save("right.npy", np.ones((2, 3, 4, 4)))
    done = cli("predict m gone.png pics wrong.npy right.npy --json")
    assert (done.status, len(json.loads(done.out))) == (2, 21)
    for text in ("gone.png: No such", "cut.jpg is cut off", "wrong.npy: ", "3 of 24 files"):
        assert text in done.err


@pytest.mark.parametrize(
    "text",
    [
        "ant\nbee\ncaddis fly",
        '["ant",\n "bee",\n "caddis fly"]',
        '\ufeff["ant", "bee", "caddis fly"]\r\n',
        "['ant', 'bee', 'caddis fly']",
        '{"2": "caddis fly", "0": "ant", "1": "bee"}',
        "{0: 'ant',\n 1: 'bee',\n 2: 'caddis fly'}",
        '{"0": ["n1", "ant"], "1": ["n2", "bee"], "2": ["n3", "caddis fly"]}',
        '{"bee": 1, "ant": 0, "caddis fly": 2}',
        '{"size": 4, "id2label": {"0": "ant", "1": "bee", "2": "caddis fly"}}',
    ],
)
def test_class_names_as_people_keep_them(cli, pics, text):
    constant_model().save("m")
    Path("names").write_text(text, encoding="utf-8")
    assert top(cli, "m", "--classes names", "class") == ["ant", "bee", "caddis fly"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a\nb\nc\nd\n", "the model has 3 classes, but names names 4"),
        (b'["a",\n"b",\n"c"', "not valid JSON"),
        (b'{"1": "a", "2": "b", "3": "c"}', "no name for the label 0"),
        (b'{"a": "b"}', "must hold a list of names"),
        ("a\nb\nc".encode("utf-16"), "not text in UTF-8"),
        ("a\nb\nc".encode("utf-16-le"), "not text in UTF-8"),
    ],
)
def test_class_names_that_cannot_be_used(cli, pics, data, message):
    constant_model().save("m")
    Path("names").write_bytes(data)
    done = cli("predict m pics --classes names")
    assert (done.status, done.out, message in done.err) == (2, "", True), done.err


def test_names_cannot_steer_the_terminal(cli, pics):
    constant_model().save("m", {"classes": ["[UNK]\x1b[2J", "b", "c"], "\x1b": "\x1b"})
    os.rename("pics/red/0.png", os.fsdecode(b"caf\xe9.png"))
    done = cli("predict m . --top 1")
    assert done.out.startswith("./caf\\udce9.png: [UNK]\\x1b[2J 73")
    assert "\x1b" not in done.out + cli("info m").out
