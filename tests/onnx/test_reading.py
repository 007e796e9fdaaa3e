"""Files as exporters and model hubs leave them: with functions, old opsets and other files."""

import os

import numpy as np
import pytest

import nativenn
from nativenn.onnx import InferenceSession, load
from nativenn.onnx._loading import referenced_files
from tests.bounds import assert_exact
from tests.onnx.support import (
    assert_alike,
    assert_exports,
    assert_runs_alike,
    from_text,
    normal,
    onnx,
    saved,
    theirs,
)


def with_functions(nodes, *functions, opset=21, **tensors):
    """Return a model from ``x`` to ``y``, which defines functions in the domain ``own``."""
    header = f'<domain: "own", opset_import: ["" : {opset}, "own" : 1]>'
    text = f"(float[N, 2, 3] x) => (float[N, 2, 3] y) {{ {nodes} }}"
    model = onnx.load_from_string(from_text(text, opset, **tensors))
    model.opset_import.add(domain="own", version=1)
    model.functions.extend(onnx.parser.parse_function(f"{header} {f}") for f in functions)
    return model


LEAKY = "Leaky <slope: float = 0.5> (x) => (y) { y = LeakyRelu <alpha: float = @slope> (x) }"
BRANCHING = """Branching <slope> (x) => (y) {
    total = ReduceSum <keepdims = 0> (x)
    zero = Constant <value_float = 0.0> ()
    positive = Greater(total, zero)
    y = If(positive) <
        then_branch = a () => (t) { t = own.Leaky <slope: float = @slope> (x) },
        else_branch = b () => (t) { t = Neg(x) }
    >
}"""
CALLS = {
    "defaults": ["a = own.Leaky(x) y = own.Leaky <slope = 3.0> (a)", LEAKY],
    "nested": [
        "a = own.Twice <rate = 0.25> (x) y = own.Twice(a)",
        LEAKY,
        "Twice <rate> (a) => (x) { y = own.Leaky <slope: float = @rate> (a) x = Add(y, y) }",
    ],
    "an absent attribute": [
        "y = own.F(x)",
        "F <axis> (x) => (y) { y = Softmax <axis: int = @axis> (x) }",
    ],
    "a constant": [
        "a = own.F <by = float {2}> (x) y = own.F <by = float[3] {1, 2, 3}> (a)",
        "F <by> (x) => (y) { c = Constant <value: tensor = @by> () y = Mul(x, c) }",
    ],
    "absent inputs": [
        'a = own.F(x, "", half) y = own.F(a)',
        "F (x, low, high) => (y) { y = Clip(x, low, high) }",
    ],
    "branches": ["y = own.Branching <slope = 2.0> (x)", LEAKY, BRANCHING],
    "within a branch": [
        "c = Constant <value = bool {1}> () y = If(c) <then_branch = a () => (t) "
        "{ t = own.Leaky(x) }, else_branch = b () => (t) { t = Neg(x) }>",
        LEAKY,
    ],
    "weights": ["y = own.F(x, w)", "F (w, x) => (y) { y = MatMul(w, x) }"],
}


@pytest.mark.parametrize("case", CALLS)
def test_a_function_is_inlined(tmp_path, case):
    model = with_functions(*CALLS[case], half=np.array(0.5, "f4"), w=normal(3, 3))
    path, x = saved(tmp_path, model.SerializeToString()), normal(2, 2, 3)
    for feed in {"x": x}, {"x": -x}:
        assert_runs_alike(path, feed)
    assert list(load(path).parameters()) == {"weights": ["w"], "a constant": ["y/c"]}.get(case, [])
    assert_exports(load(path), tmp_path / "again.onnx", [{"x": x}])


def test_a_function_may_return_its_input_or_one_value_twice_or_more_than_is_asked():
    model = with_functions(
        "a, b, c = own.F(x) y = Sum(a, b, c)", "F (x) => (x, t, t, u) { u = Neg(x) t = Abs(u) }"
    )
    x = normal(1, 2, 3)
    found = InferenceSession(model.SerializeToString()).run(None, {"x": x})
    assert_alike(found, [x + 2 * np.abs(x)])


def test_a_graph_that_is_given_to_a_function_sees_the_callers_values():
    model = with_functions(
        "a = Abs(x) y = own.F <body = g () => (t) { t = Sub(a, x) }> (a)",
        """F <body> (x) => (y) {
            a = Constant <value = bool {1}> ()
            y = If(a) <then_branch: graph = @body, else_branch: graph = @body>
        }""",
    )
    x = normal(1, 2, 3)
    assert_alike(InferenceSession(model.SerializeToString()).run(None, {"x": x}), [np.abs(x) - x])


def test_overloads_are_told_apart():
    bodies = "F (x) => (y) { y = Abs(x) }", "F (x) => (y) { y = Neg(x) }"
    model = with_functions("a = own.F(x) y = own.F(a)", *bodies)
    model.functions[1].overload = model.graph.node[1].overload = "second"
    assert_runs_alike(model.SerializeToString(), {"x": normal(1, 2, 3)})


def test_a_function_has_its_own_opset():
    model = with_functions("y = own.F(x)", "F (x) => (y) { y = Softmax(x) }", opset=11)
    feed = {"x": normal(1, 2, 3)}
    expected = theirs(model.SerializeToString(), feed)
    del model.opset_import[0]
    assert_alike(InferenceSession(model.SerializeToString()).run(None, feed), expected)


def doubling(levels, leaf):
    calls = "{{ a = own.F{0}(x) y = own.F{0}(a) }}"
    functions = [f"F{i} (x) => (y) {calls.format(i + 1)}" for i in range(levels)]
    return ["y = own.F0(x)", *functions, f"F{levels} (x) => (y) {{ {leaf} }}"]


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (["y = own.F(x)", "F (x) => (y) { y = own.F(x) }"], "'F' calls itself"),
        (
            ["y = own.F(x)", "F (x) => (y) { y = own.G(x) }", "G (x) => (y) { y = own.F(x) }"],
            "calls itself",
        ),
        (doubling(60, "y = Neg(x)"), "expand to more than 5,000 nodes"),
        (doubling(11, f'y = Neg <text = "{"a" * 2**18}"> (x)'), "more than 268,435,456 bytes"),
        (["y = own.F(x)", "F (a) => (y) { y = Add(a, x) }"], "'y/x', which nothing in it makes"),
        (["y = own.F(x, x)", "F (x) => (y) { y = Neg(x) }"], "too many inputs or outputs"),
        (["y = own.F(x)", "F (x) => (y) { y = StringSplit(x) }"], "the operator StringSplit"),
        (["y = own.G(x)", LEAKY], "the operator own.G"),
    ],
    ids=["itself", "each other", "nodes", "bytes", "outer value", "inputs", "operator", "absent"],
)
def test_a_function_that_cannot_be_inlined(parts, message, monkeypatch):
    monkeypatch.setattr("nativenn.onnx._nodes.MAX_NODES", 5000)  # The real limit takes seconds.
    with pytest.raises(ValueError, match=message):
        InferenceSession(with_functions(*parts).SerializeToString())


@pytest.mark.parametrize("opset", [7, 8])
@pytest.mark.parametrize(
    "nodes",
    [
        "c = Conv <pads = [1, 0, 1, 0]> (x, w) y = Relu(c)",
        "y = BatchNormalization <spatial = 1> (x, v, v, v, v)",
        "p = MaxPool <kernel_shape = [2, 2]> (x) f = Flatten(p) y = Gemm <transB = 1> (f, f, v)",
        "y = Upsample <scales = [1.0, 1.0, 2.0, 1.5]> (x)",
        'y = Upsample <mode = "linear", scales = [1.0, 1.0, 2.0, 2.0]> (x)',
        "d = Dropout(x) s = Softmax(d) y = Clip <max = 0.05> (s)",
        "s = Slice <starts = [1], ends = [3], axes = [2]> (x) y = ReduceMean <axes = [1]> (s)",
    ],
)
def test_opsets_7_and_8(tmp_path, opset, nodes):
    text = f"(float[N, 2, 4, 4] x) => (y) {{ {nodes} }}"
    data = from_text(text, opset, w=normal(3, 2, 2, 2), v=np.float32([1, 2]))
    feed = {"x": normal(2, 2, 4, 4)}
    assert_runs_alike(data, feed)
    nativenn.onnx.export(load(saved(tmp_path, data)), tmp_path / "again.onnx")
    assert_alike(theirs(tmp_path / "again.onnx", feed), theirs(data, feed))


def test_an_older_opset_runs_the_operators_that_have_not_changed_since():
    text = "(float[N, 2, 4] x) => (float[N, 3, 3] y) {{ c = Conv(x, w) y = {} }}"
    feed, w = {"x": normal(2, 2, 4)}, normal(3, 2, 2)
    found = InferenceSession(from_text(text.format("Relu(c)"), 6, w=w)).run(None, feed)
    assert_alike(found, theirs(from_text(text.format("Relu(c)"), w=w), feed))
    with pytest.raises(nativenn.Unsupported, match="the operator Add of opset 6, where"):
        InferenceSession(from_text(text.format("Add(c, c)"), 6, w=w))
    norm = text.format("BatchNormalization <spatial = 0> (c, w, w, w, w)")
    with pytest.raises(nativenn.Unsupported, match="the attribute spatial"):
        InferenceSession(from_text(norm, 7, w=w))


def move_out(tensor, location, **entries):
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))


def dense(location, **entries):
    text = "(float[N, 4] x) => (float[N, 3] y) { y = MatMul(x, w) }"
    model = onnx.load_from_string(from_text(text, w=normal(4, 3)))
    move_out(model.graph.initializer[0], location, **entries)
    return model.SerializeToString()


def test_a_length_of_0_stands_for_the_tensors_size(tmp_path):
    path = saved(tmp_path, dense("w.bin", offset=8, length=0))
    (tmp_path / "w.bin").write_bytes(bytes(8) + normal(4, 3).tobytes() + bytes(4))
    assert_runs_alike(path, {"x": normal(2, 4)})
    (tmp_path / "w.bin").write_bytes(normal(4, 3).tobytes())
    with pytest.raises(ValueError, match="which is truncated"):
        load(path)


def hub_cache(root, model_blob, data_blob, location="w.bin"):
    """Lay out a snapshot whose model and weights are links to these files."""
    snapshot = root / "models--a--b/snapshots/9f/onnx"
    snapshot.mkdir(parents=True)
    files = [
        ("model.onnx", model_blob, dense(location)),
        ("w.bin", data_blob, normal(4, 3).tobytes()),
    ]
    for name, blob, contents in files:
        (root / blob).parent.mkdir(parents=True, exist_ok=True)
        (root / blob).write_bytes(contents)
        (snapshot / name).symlink_to(os.path.relpath(root / blob, snapshot))
    return snapshot / "model.onnx"


@pytest.mark.parametrize(
    "blobs",
    [
        ("models--a--b/blobs/m", "models--a--b/blobs/w"),
        ("models--a--b/blobs/1a/m", "models--a--b/blobs/2b/w"),
        ("blobs/1a/m", "blobs/2b/w"),
        ("models--a--b/blobs/m", "blobs/2b/w"),
        ("blobs/1a/m", "models--a--b/blobs/w"),
        ("disk/blobs/1a/m", "disk/blobs/2b/w"),
    ],
)
def test_a_hubs_cache(tmp_path, blobs):
    path = hub_cache(tmp_path, *blobs)
    assert_exact(load(path).state_dict()["w"], normal(4, 3))
    assert referenced_files(path) == [os.path.realpath(tmp_path / blobs[1])]


@pytest.mark.parametrize(
    ("blobs", "location"),
    [
        (("blobs/1a/m", "private/w"), "w.bin"),
        (("store/1a/m", "blobs/2b/w"), "w.bin"),
        (("blobs/1a/m", "blobs/2b/w"), "../../../../blobs/2b/w"),
        (("blobs/1a/m", "blobs/2b/w"), "{}/blobs/2b/w"),
    ],
)
def test_a_hubs_cache_opens_no_way_out_of_the_folder(tmp_path, blobs, location):
    with pytest.raises(ValueError, match="outside the model's own folder"):
        load(hub_cache(tmp_path, *blobs, location.format(tmp_path)))


def test_every_file_that_a_model_refers_to_is_found(tmp_path):
    tensor = "Constant <value = float[1] {1}> ()"
    model = with_functions(
        f"c = {tensor} y = Unknown <body = g () => (t) {{ t = {tensor} }}> (x)",
        f"F (x) => (y) {{ y = {tensor} }}",
        unused=normal(5000),
    )
    graph, inner = model.graph, model.graph.node[1].attribute[0].g
    tensors = {
        "attribute": graph.node[0].attribute[0].t,
        "function": model.functions[0].node[0].attribute[0].t,
        "initializer": graph.initializer[0],
        "inner/attribute": inner.node[0].attribute[0].t,
        "inner/initializer": inner.initializer.add(),
        "sparse": graph.sparse_initializer.add().values,
    }
    for location, each in tensors.items():
        move_out(each, location)
    graph.initializer[0].raw_data = bytes(20_000)
    found = referenced_files(saved(tmp_path, model.SerializeToString()))
    assert found == [os.path.realpath(tmp_path / location) for location in tensors]
