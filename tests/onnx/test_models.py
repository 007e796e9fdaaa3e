"""Imported graphs as models, modules, sessions and checkpoints."""

import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest

from nativenn import nn, ops, optim
from nativenn.cli import main
from nativenn.nn._checkpoint import file
from nativenn.onnx import InferenceSession, export, load, load_module
from tests.bounds import PRINTED, assert_exact, assert_within
from tests.nn.support import assert_same_state
from tests.onnx.support import (
    assert_alike,
    assert_exports,
    from_text,
    normal,
    onnx,
    ort,
    saved,
    theirs,
)

SMALL = """(float[{batch}, 2, L] "in/put.1") => (float[{batch}, 1] y) {{
    c = Conv("in/put.1", "conv/w:0")
    n = BatchNormalization(c, "norm.weight", "norm.bias", mean, var)
    half = Constant <value_float = 0.5> ()
    scaled = Mul(n, half)
    pooled = GlobalAveragePool(scaled)
    flat = Reshape(pooled, shape)
    product = MatMul(flat, w)
    bias = Constant <value_floats = [0.25]> ()
    y = Add(product, bias)
}}"""


def small(batch="N"):
    tensors = {
        "conv/w:0": normal(3, 2, 2),
        "norm.weight": normal(3),
        "norm.bias": normal(3, seed=1),
    }
    tensors |= {"mean": normal(3, seed=2), "var": np.float32([1, 2, 3]), "w": normal(3, 1)}
    shape = np.array([-1 if batch == "N" else batch, 3])
    return from_text(SMALL.format(batch=batch), shape=shape, **tensors)


def feed(x):
    return {"in/put.1": x}


def test_a_session_describes_itself_as_onnx_runtimes_does():
    model = onnx.load_from_string(small())
    model.producer_name, model.model_version, model.doc_string = "a tool", 3, "what it is"
    onnx.helper.set_model_props(model, {"labels": "a,b"})
    data = model.SerializeToString()
    ours, other = InferenceSession(data, None, ["CPUExecutionProvider"]), ort.InferenceSession(data)
    for side in ("get_inputs", "get_outputs"):
        listed = [[(v.name, v.type, v.shape) for v in getattr(s, side)()] for s in (ours, other)]
        assert listed[0] == listed[1]
    for key, value in vars(ours.get_modelmeta()).items():
        assert value == getattr(other.get_modelmeta(), key)
    assert ours.get_providers() == ["CPUExecutionProvider"]


def test_outputs_come_in_the_order_asked_for_and_are_the_callers():
    text = "(float[N] x) => (float[N] a, int64[1] b, float[N] x) { a = Neg(x) b = Shape(x) }"
    session, x = InferenceSession(from_text(text)), normal(3)
    for _ in range(2):
        results = session.run(output_names=["x", "b", "a"], input_feed={"x": x[::-1]})
        assert_alike(results, [x[::-1], np.array([3]), -x[::-1]])
        for y in results:
            y[...] = 0


@pytest.mark.parametrize("backend", ["native", "numpy"])
def test_large_outputs_are_the_callers_too(backend):
    nodes = "y = Relu(x) same = Identity(y) given = Identity(x) low = Less(x, y) n = Size(x)"
    data = from_text(f"(float[N] x) => (y, same, given, low, n) {{ {nodes} }}")
    session = InferenceSession(data, backend=backend)
    feeds = [{"x": normal(2**18, seed=seed)} for seed in range(3)]
    answers = [session.run(None, feed) for feed in feeds]
    for feed, found in zip(feeds, answers, strict=True):
        assert_alike(found, theirs(data, feed))
        assert not any(np.shares_memory(*pair) for pair in combinations([feed["x"], *found], 2))


def test_a_graph_without_a_batch_axis_has_a_profile(tmp_path):
    data = from_text("(float[2, 3] x, float scale) => (y) { y = Mul(x, scale) }")
    profile = load(saved(tmp_path, data)).profile({"x": normal(2, 3), "scale": 2.0})
    assert [row.kernel for row in profile.rows] == ["multiply"]


def test_threads_share_a_session():
    session, inputs = (
        InferenceSession(small()),
        [normal(1 + i % 3, 2, 4 + i % 5) for i in range(90)],
    )
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda x: session.run(None, feed(x))[0], inputs))
    for x, y in zip(inputs, results, strict=True):
        assert_exact(y, session.run(None, feed(x))[0])


def test_weights_are_parameters_under_their_own_names(tmp_path, backend):
    model = load(saved(tmp_path, small()), backend=backend)
    assert set(model.parameters()) == {"conv/w:0", "norm.weight", "norm.bias", "w", "bias"}
    assert model.state_dict().keys() - model.parameters().keys() == {"mean", "var"}
    assert (model.input_shape, model.output_shape) == ((2, None), (1,))
    assert "OnnxGraph(inputs=['in/put.1'], outputs=['y'])" in repr(model)
    x = normal(3, 2, 5)
    assert_alike(model.predict(x), theirs(small(), feed(x)))
    assert_exact(model.predict(feed(x)), model.predict(x))
    assert model.features(x, "pooled")["pooled"].shape == (3, 3, 1)
    assert model.predict(x[:0]).shape == (0, 1)


def test_masks_numbers_and_buffers_do_not_learn_and_equal_weights_come_apart(tmp_path):
    text = """(float[N, 2] x) => (float[N, 2] y) {
        second = Identity(first)
        centre = Constant <value_floats = [0.5, 0.4]> ()
        a = Sub(x, centre)
        b = Mul(a, first)
        c = Mul(b, second)
        d = Add(c, mask)
        e = Resize(d, "", scales)
        y = Pow(e, two)
    }"""
    tensors = {
        "mask": np.float32([0, -1e9]),
        "two": np.array(2, "f4"),
        "scales": np.float32([1, 1]),
    }
    model = load(saved(tmp_path, from_text(text, first=normal(2), **tensors)))
    assert list(model.parameters()) == ["first", "second"]


def test_a_cut_gives_one_array_or_a_dict(tmp_path):
    path, x = saved(tmp_path, small()), normal(3, 2, 5)
    both, one = load(path, outputs=["flat", "c"]), load(path, outputs=["c"])
    assert both.output_shape == {"flat": (3,), "c": (3, None)}
    assert list(one.parameters()) == ["conv/w:0"]
    assert_exact(both.predict(x)["c"], one.predict(x))
    assert_exports(both, tmp_path / "cut.onnx", [feed(x)])


def trained(model, x, epochs=2):
    trainer = nn.Trainer(model, nn.MseLoss(), optim.Adam(lr=0.05))
    trainer.fit(x, x.mean((1, 2))[:, None], epochs=epochs, batch_size=4)
    return trainer


def test_it_trains_freezes_and_resumes(tmp_path):
    model, x = load(saved(tmp_path, small())), normal(10, 2, 5)
    before = model.state_dict()
    model.freeze("norm")
    trainer = trained(model, x, epochs=5)
    changed = {n for n, value in model.state_dict().items() if (value != before[n]).any()}
    assert changed == {"conv/w:0", "w", "bias"}
    assert trainer.history["loss"][-1] < trainer.history["loss"][0] / 2
    trainer.save(tmp_path / "run.safetensors")
    twins = nn.Trainer.load(tmp_path / "run.safetensors"), pickle.loads(pickle.dumps(trainer))
    for each in (trainer, *twins):
        each.fit(x, np.ones((10, 1)), batch_size=4)
        assert_same_state(each.model, model)


@pytest.mark.parametrize("batch", [1, 4])
def test_a_fixed_batch_takes_any_in_one_pass(tmp_path, batch):
    fixed, free = (load(saved(tmp_path, small(size))) for size in (batch, "N"))
    x = normal(7, 2, 5)
    assert_exact(fixed.predict(x), free.predict(x))
    assert_same_state(trained(fixed, x).model, trained(free, x).model)
    with pytest.raises(ValueError, match=rf"the model takes float32 of shape \({batch}, 2, L\)"):
        InferenceSession(small(batch)).run(None, feed(x))
    assert_exports(fixed, tmp_path / "free.onnx", [feed(x)], {"in/put.1": [0]})


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Softmax <axis = 0> (x)",
        "y = CumSum(x, zero)",
        "y = Trilu(x)",
        "i = Less(x, x) j = Cast <to = 7> (i) y = GatherElements(x, j)",
        "m = ReduceMean(x) y = Sub(x, m)",
        "r = Reshape(x, all) s = Softmax(r) y = Reshape(s, back)",
    ],
)
def test_a_fixed_batch_whose_samples_meet_runs_a_batch_at_a_time(tmp_path, nodes):
    tensors = {"zero": np.array(0), "all": np.array([-1]), "back": np.array([-1, 3])}
    data = from_text(f"(float[2, 3] x) => (float[2, 3] y) {{ {nodes} }}", **tensors)
    model, x = load(saved(tmp_path, data)), normal(6, 3)
    parts = [theirs(data, {"x": part})[0] for part in np.split(x, 3)]
    assert_alike(model.predict(x), np.concatenate(parts))
    with pytest.raises(ValueError, match="axis 0 of 'x' cannot stay free"):
        export(model, tmp_path / "free.onnx", dynamic_axes={"x": [0]})


@pytest.mark.parametrize(
    "nodes", ["y = Softmax <axis = 0> (x)", "y = ReduceSum <keepdims = 0> (x)"]
)
def test_a_fixed_batch_is_never_cut(tmp_path, nodes):
    data, x = from_text(f"(float[300, 2] x) => (y) {{ {nodes} }}"), normal(300, 2)
    assert_alike(load(saved(tmp_path, data)).predict(x), theirs(data, {"x": x}))


def test_time_first_is_not_cut_into_batches(tmp_path):
    text = "(float[T, N, 2] x) => (float[T, 1, N, 3] y) { y = RNN <hidden_size = 3> (x, w, r) }"
    data, x = from_text(text, w=normal(1, 3, 2), r=normal(1, 3, 3) / 4), normal(300, 1, 2)
    assert_alike(load(saved(tmp_path, data)).predict(x), theirs(data, {"x": x}))


class Headed(nn.Module):
    def __init__(self, body):
        self.body, self.head = body, nn.Linear(1)

    def forward(self, x):
        return self.head(ops.tanh(self.body(x)))


@pytest.mark.parametrize("batch", [1, 2, "N"])
@pytest.mark.parametrize("wrap", [Headed, lambda body: {"body": body, "head": nn.Linear(1)}])
def test_a_new_head(tmp_path, wrap, batch):
    body, x = load_module(saved(tmp_path, small(batch)), outputs=["flat"]), normal(10, 2, 5)
    model = nn.Model(wrap(body), (2, 5))
    assert_exact(model.state_dict()["body.conv/w:0"], normal(3, 2, 2))
    trained(model, x)
    assert_exact(nn.Model(wrap(body), (2, 5)).state_dict()["body.conv/w:0"], normal(3, 2, 2))
    model.save(tmp_path / "tuned.safetensors")
    again = nn.load(tmp_path / "tuned.safetensors", custom=[Headed])
    assert_exact(again.predict(x), model.predict(x))
    assert_exports(again, tmp_path / "tuned.onnx", [x, normal(1, 2, 9)], {"input": [2]})


@pytest.mark.parametrize("as_module", [False, True])
def test_a_file_may_be_overwritten_once_it_is_loaded(tmp_path, as_module):
    text = "(float[N, 5000] x) => (y) { a = Mul(x, w) b = Cast <to = 1> (ids) y = Add(a, b) }"
    data, x = from_text(text, w=normal(5000), ids=np.arange(5000)), normal(2, 5000)
    loaded = (load_module if as_module else load)(path := saved(tmp_path, data))
    with open(path, "r+b") as contents:
        contents.write(bytes(len(data)))
    model = nn.Model(loaded, 5000) if as_module else loaded
    assert_alike(model.predict(x), theirs(data, {"x": x}))


def test_a_loaded_models_module_has_no_weights_to_start_at(tmp_path):
    with pytest.raises(ValueError, match=r"use nativenn\.onnx\.load_module"):
        nn.Model([load(saved(tmp_path, small())).layers], (2, 5))


def test_import_export_and_import_again_changes_nothing(tmp_path):
    first, x = load(saved(tmp_path, small())), normal(3, 2, 7)
    export(first, tmp_path / "a.onnx")
    export(second := load(tmp_path / "a.onnx"), tmp_path / "b.onnx")
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()
    assert_same_state(second, first)
    assert_exact(second.predict(x), first.predict(x))


WITHOUT_ONNX = """
import sys
sys.modules["onnx"] = sys.modules["google"] = None
import numpy as np
from nativenn import nn, onnx
x = np.load("x.npy")
np.save("y.npy", [onnx.InferenceSession("m.safetensors").run(None, {"in/put.1": x})[0],
                  nn.load("m.safetensors").predict(x)])
onnx.load("model.onnx")
"""


def test_convert_both_ways(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    path, x = saved(tmp_path, small()), normal(4, 2, 11)
    assert main(["convert", "model.onnx", "m.safetensors"]) == 0
    np.save("x.npy", x)
    done = subprocess.run([sys.executable, "-c", WITHOUT_ONNX], capture_output=True, text=True)
    assert "needs the 'onnx' extra: pip install 'nativenn[onnx]'" in done.stderr
    assert_alike(list(np.load("y.npy")), theirs(path, feed(x)) * 2)
    assert main(["convert", "m.safetensors", "back.onnx"]) == 0
    assert_alike(theirs("back.onnx", feed(x)), theirs(path, feed(x)))
    head = nn.Model([load_module("m.safetensors")], (2, 11))
    assert_alike(head.predict(x), theirs(path, feed(x)))
    assert main(["convert", "model.onnx", "other.onnx"]) == 2
    assert "one must end in .onnx and the other in .safetensors" in capsys.readouterr().err


def test_the_committed_checkpoint_opens():
    model = nn.load(Path(__file__).with_name("converted.safetensors"))
    x = np.arange(12).reshape(2, 2, 3) / 4
    assert_within(model.predict(x), [[0.569045], [0.760488]], PRINTED)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda graph: graph["nodes"].reverse(), "out of order"),
        (lambda graph: graph["nodes"][0].__setitem__(0, "eval"), "the operator eval"),
        (
            lambda graph: graph["weights"][0].__setitem__(2, [10**6] * 2),
            "disagrees with its tensors",
        ),
        (lambda graph: graph.pop("inputs"), "lacks 'inputs'"),
        (lambda graph: graph["inputs"][0].__setitem__(1, "object"), "of type 'object'"),
    ],
)
def test_a_checkpoints_graph_is_distrusted(tmp_path, change, message):
    load(saved(tmp_path, small())).save(path := tmp_path / "m.safetensors")
    with file.read(path) as opened:
        section, tensors = opened.section("model"), {n: opened.tensor(n) for n in opened.names}
    change(graph := json.loads(section["layers"]["settings"]["graph"]))
    section["layers"]["settings"]["graph"] = json.dumps(graph)
    file.save(path, {"model": section}, tensors, None, {}.get)
    with pytest.raises(ValueError, match=message):
        nn.load(path)
