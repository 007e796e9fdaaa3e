"""Files that cannot run say why, at once."""

import os
import subprocess
import sys

import numpy as np
import pytest

import nativenn
from nativenn import nn
from nativenn.onnx import InferenceSession, load, load_module
from tests.bounds import assert_exact
from tests.onnx.support import from_text, normal, onnx, saved

DENSE = "(float[N, 4] x) => (float[N, 3] y) { y = MatMul(x, w) }"


def dense():
    return from_text(DENSE, w=normal(4, 3))


def test_all_that_is_lacking_is_listed_at_once():
    model = from_text("""(float[N] x, string[N] s) => (float[N] y) {
        a = ImageDecoder(x)
        b = ImageDecoder(a)
        c = com.microsoft.BeamSearch(b)
        d = Gelu <approximate = "cubic"> (c)
        e = Relu <slope = 2> (d)
        y = If(x) <
            then_branch = p () => (float[N] t) { t = StringSplit(e) },
            else_branch = q () => (float[N] t) { t = Neg(e) }
        >
    }""")
    with pytest.raises(nativenn.Unsupported) as raised:
        InferenceSession(model)
    assert str(raised.value).partition("lacks: ")[2].split("; ") == [
        "the operators ImageDecoder (2 nodes), StringSplit, com.microsoft.BeamSearch",
        "Gelu with approximate='cubic'",
        "the attribute slope of Relu",
        "the type string of the input 's'",
    ]


def test_a_cut_leaves_what_is_lacking_behind(tmp_path):
    path = saved(
        tmp_path,
        from_text("(float[N] x) => (float[N] y) { hidden = Neg(x) y = StringSplit(hidden) }"),
    )
    assert_exact(load(path, outputs=["hidden"]).predict([1, 2]), [-1, -2])
    with pytest.raises(ValueError, match="no value named 'hiden' to cut at; it does have 'hidden'"):
        load_module(path, outputs=["hiden"])


@pytest.mark.parametrize(
    ("opset", "message"), [(5, "Relu of opset 5, where opsets 7 to"), (999, "Relu of opset 999")]
)
def test_opsets_outside_the_range(opset, message):
    with pytest.raises(nativenn.Unsupported, match=message):
        InferenceSession(from_text("(float[N] x) => (float[N] y) { y = Relu(x) }", opset))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("a = Add(x, y) y = Neg(a)", "form a cycle"),
        ("y = Add(x, y)", "form a cycle"),
        ("y = Add(x, gone)", "reads 'gone', which nothing in it makes"),
        ("y = Neg(x) y = Abs(x)", "more than one of its values is named 'y'"),
        ("y = Add(x)", r"node 'y' \(Add\) lacks an input"),
        ("y = Neg(x, x)", "more than 1 inputs"),
        ("y = Concat(x, x)", "lacks the attribute axis"),
    ],
)
def test_a_graph_that_makes_no_sense(nodes, message):
    with pytest.raises(ValueError, match=message):
        InferenceSession(from_text(f"(float[N] x) => (float[N] y) {{ {nodes} }}"))


def test_nodes_may_come_in_any_order():
    model = from_text("(float[N] x) => (float[N] y) { y = Add(a, b) b = Neg(a) a = Abs(x) }")
    assert_exact(InferenceSession(model).run(None, {"x": [-1, 2]})[0], [0, 0])


def test_a_file_that_is_cut_anywhere(tmp_path):
    model = onnx.load_from_string(dense())
    del model.opset_import[1:]
    whole = model.SerializeToString()
    for length in range(len(whole)):
        with pytest.raises(ValueError, match=r"cannot load '.*model.onnx'.*truncated"):
            load(saved(tmp_path, whole[:length]))


def test_large_tensors_are_parsed_as_protobuf_parses_them(rng):
    from nativenn.onnx._parsing import parsed

    tensors = {"w": normal(5000), "small": normal(2), "ids": np.arange(3000)}
    data = from_text("(float[N] x) => (y) { y = Add(x, w) }", **tensors)
    ends = [data.index(t.tobytes()) + t.nbytes * k for t in tensors.values() for k in (0, 1)]
    assert parsed(memoryview(data))[1].keys() == {"w", "ids"}
    outcomes, damaged = set(), pytest.importorskip("google.protobuf.message").DecodeError
    for _ in range(400):
        changed = bytearray(data)
        changed[(rng.choice(ends) + rng.integers(-24, 24)) % len(data)] ^= rng.integers(256)
        try:
            expected = onnx.ModelProto.FromString(bytes(changed))
        except damaged:
            outcomes.add("refused")
            with pytest.raises(ValueError, match="truncated, damaged"):
                parsed(memoryview(changed))
            continue
        model, raw = parsed(memoryview(changed))
        for tensor in model.graph.initializer:
            if tensor.name in raw:
                tensor.raw_data = bytes(raw[tensor.name])
        outcomes.add("parsed")
        assert model.SerializeToString() == expected.SerializeToString()
    assert outcomes == {"refused", "parsed"}


def test_a_damaged_file_runs_or_gives_a_value_error(rng):
    text = """(float[N, 2, 4] x) => (float[N, 6] y) {
        c = Conv <pads = [1, 0], strides = [2]> (x, w)
        s = Softmax <axis = 1> (c)
        y = Reshape(s, shape)
    }"""
    whole, outcomes = from_text(text, 11, w=normal(3, 2, 2), shape=np.array([0, -1])), set()
    for _ in range(600):
        data = bytearray(whole)
        data[rng.integers(len(data))] = rng.integers(256)
        try:
            InferenceSession(data).run(None, {"x": normal(1, 2, 4).tolist()})
            outcomes.add("ran")
        except ValueError:
            outcomes.add("refused")
    assert outcomes == {"ran", "refused"}


@pytest.mark.parametrize(
    ("feed", "error", "message"),
    [
        ({"z": normal(1, 4)}, ValueError, "no input 'z'; the model takes 'x', float32 of shape"),
        ({}, ValueError, "'x' is missing"),
        (
            {"x": np.zeros((1, 4))},
            TypeError,
            r"is float64, but the model takes float32 of shape \(N, 4\)",
        ),
        (
            {"x": normal(1, 5)},
            ValueError,
            r"shape \(1, 5\), but the model takes float32 of shape \(N, 4\)",
        ),
        ({"x": normal(4)}, ValueError, r"shape \(4,\), but the model takes"),
        ([normal(1, 4)], TypeError, "must be a dict"),
    ],
)
def test_a_wrong_input_says_what_is_expected(feed, error, message):
    with pytest.raises(error, match=message):
        InferenceSession(dense()).run(None, feed)


def test_a_wrong_output_and_a_wrong_sample(tmp_path):
    with pytest.raises(ValueError, match="no output 'z'; the model gives 'y'"):
        InferenceSession(dense()).run(["z"], {"x": normal(1, 4)})
    with pytest.raises(ValueError, match=r"the model takes float32 of shape \(N, 4\)"):
        load(saved(tmp_path, dense())).predict(normal(3, 5))


def test_a_failure_names_its_node():
    model = from_text("(float[N] a, float[M] b) => (float[N] y) { y = Add(a, b) }")
    with pytest.raises(ValueError, match=r"node 'y' \(Add\), with inputs of shapes \(2,\), \(3,\)"):
        InferenceSession(model).run(None, {"a": normal(2), "b": normal(3)})


def with_weights_in(folder, location):
    folder.mkdir(exist_ok=True)
    model = onnx.load_from_string(dense())
    (weight,) = model.graph.initializer
    data = weight.raw_data
    onnx.external_data_helper.set_external_data(weight, str(location))
    weight.ClearField("raw_data")
    return saved(folder, model.SerializeToString()), data


def test_weights_beside_the_file(tmp_path):
    path, data = with_weights_in(tmp_path, "weights/w.bin")
    with pytest.raises(ValueError, match=r"'weights/w\.bin', which is missing"):
        load(path)
    (tmp_path / "weights").mkdir()
    (tmp_path / "weights/w.bin").write_bytes(data[:-1])
    with pytest.raises(ValueError, match="which is truncated"):
        load(path)
    (tmp_path / "weights/w.bin").write_bytes(data)
    assert_exact(load(path).state_dict()["w"], normal(4, 3))
    with pytest.raises(ValueError, match="open the model by its path"):
        InferenceSession(path.read_bytes())


@pytest.mark.parametrize("location", ["../w.bin", "{}/w.bin", "link.bin", "inner/../../w.bin"])
def test_weights_are_read_only_from_the_models_folder(tmp_path, location):
    path, data = with_weights_in(tmp_path / "model", location.format(tmp_path))
    (tmp_path / "w.bin").write_bytes(data)
    (tmp_path / "model/link.bin").symlink_to(tmp_path / "w.bin")
    with pytest.raises(ValueError, match="outside the model's own folder"):
        load(path)


def nested(depth):
    """Return a model with so many `If` nodes within each other."""
    model = onnx.load_from_string(from_text("(bool c, float[1] x) => (float[1] y) { y = Neg(x) }"))
    graph = model.graph
    for level in range(depth):
        node = graph.node[0]
        node.op_type, node.input[0] = "If", "c"
        for key in ("else_branch", "then_branch"):
            graph = node.attribute.add(name=key, type=onnx.AttributeProto.GRAPH).g
            graph.node.add(op_type="Neg", input=["x"], output=[f"y{level}"])
            graph.output.add(name=f"y{level}")
    return model.SerializeToString()


def test_nesting_has_a_limit(tmp_path):
    load(saved(tmp_path, nested(16))).save(tmp_path / "model.safetensors")
    session = InferenceSession(tmp_path / "model.safetensors")
    assert_exact(session.run(None, {"c": True, "x": [2]})[0], [-2])
    for depth in (17, 200):
        with pytest.raises(ValueError, match="nested"):
            InferenceSession(nested(depth))


HUGE = [
    "y = ConstantOfShape(huge)",
    "y = Expand(x, huge)",
    "y = Tile(x, huge)",
    "pads = Concat <axis = 0> (huge, huge) y = Pad(x, pads)",
    'pads = Concat <axis = 0> (huge, huge) y = Pad <mode = "edge"> (x, pads)',
    'y = Resize(x, "", "", huge)',
    "n = ReduceProd <keepdims = 0> (huge) one = Div(n, n) y = Range(one, n, one)",
    "n = ReduceProd <keepdims = 0> (huge) v = Shape(x) y = OneHot(huge, n, v)",
    "a = Expand(x, tall) b = Transpose(a) y = MatMul(a, b)",
    "a = Expand(x, tall) b = Transpose(a) c = Add(a, b) y = Trilu(c)",
    "a = ConstantOfShape(tall) b = Transpose(a) c = Add(a, b) "
    "n = ReduceMax <keepdims = 0> (c) y = Range(n, n, n)",
    "a0 = Expand(x, tall) "
    + " ".join(f"a{i + 1} = Concat <axis = 0> (a{i}, a{i})" for i in range(20))
    + " y = Neg(a20)",
]
CAPPED = """
import resource, sys, onnx
from nativenn.onnx import InferenceSession
with open("/proc/self/statm") as file:
    cap = int(file.read().split()[0]) * resource.getpagesize() + 2**28
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for path in sys.argv[1:]:
    try:
        InferenceSession(path).run(None, {"x": [[1]]})
    except ValueError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_small_file_that_asks_for_a_huge_tensor(tmp_path):
    shapes = {"huge": np.array([30_000, 30_000]), "tall": np.array([30_000, 1])}
    files = [from_text(f"(float[1, 1] x) => (y) {{ {nodes} }}", **shapes) for nodes in HUGE]
    lying = onnx.load_from_string(dense())
    lying.graph.initializer[0].dims[:] = [10**6, 10**6]
    paths = [
        saved(tmp_path, f, f"{i}.onnx") for i, f in enumerate([*files, lying.SerializeToString()])
    ]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "-c", CAPPED, *paths], capture_output=True, text=True, env=environment
    )
    assert done.returncode == 0, done.stderr
    *asked, last = done.stdout.splitlines()
    assert ["too large" in line for line in asked] == [True] * len(HUGE), asked
    assert "has shape (1000000, 1000000), but not that much data" in last


def test_other_files(tmp_path):
    nn.Model([nn.Linear(2)], 3).save(tmp_path / "plain.safetensors")
    with pytest.raises(ValueError, match=r"not converted from an ONNX file; open it with nn\.load"):
        InferenceSession(tmp_path / "plain.safetensors")
    with pytest.raises(FileNotFoundError):
        load(tmp_path / "absent.onnx")
    with pytest.raises(ValueError, match="not a regular file"):
        load(tmp_path)
