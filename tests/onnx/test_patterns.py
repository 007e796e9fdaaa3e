"""Spelled-out norms, GELU, attention and embeddings are found, and their near misses are not."""

import math

import numpy as np
import pytest

from nativenn.onnx import InferenceSession, _patterns, load
from tests.bounds import assert_within
from tests.nn.support import SAME_FORMULA
from tests.onnx.support import (
    assert_alike,
    assert_runs_alike,
    from_text,
    normal,
    ort,
    saved,
    theirs,
)

NUMBERS = {"zero": 0, "half": 0.5, "one": 1, "two": 2, "three": 3, "six": 6, "eps": 1e-5}
NUMBERS |= {"root": 2**0.5, "inverse": 0.5**0.5, "cubic": 0.044715, "slope": (2 / np.pi) ** 0.5}
TENSORS = {name: np.array(number, "f4") for name, number in NUMBERS.items()}
TENSORS |= {
    "g": normal(4),
    "b": normal(4, seed=1),
    "column": normal(3, 1),
    "five": normal(2, 1, 1, 1, 1),
}
TENSORS["hidden"] = np.where(np.tri(3, k=-1), 0, -np.inf).astype("f4")
TENSORS["lowest"] = np.maximum(TENSORS["hidden"], np.finfo("f4").min)
TENSORS |= {"joined": np.array([-1, 3, 4]), "apart": np.array([-1, 2, 4, 3])}
TENSORS |= {"crossed": np.array([-1, 4, 3])}

NORM = """m = ReduceMean <axes = [-1]> (x) c = Sub(x, m) p = Pow(c, two)
    v = ReduceMean <axes = [3]> (p) e = Add(v, eps) s = Sqrt(e)
    n = Div(c, s) t = Mul(g, n) y = Add(t, b)"""
RMS = """p = Pow(x, two) m = ReduceMean <axes = [-1]> (p) e = Add(m, eps) s = Sqrt(e)
    r = Div(one, s) n = Mul(x, r) c = Cast <to = 1> (n) y = Mul(g, c)"""
GELU = "d = Div(x, root) e = Erf(d) p = Add(e, one) t = Mul(x, p) y = Mul(t, half)"
HARD_SWISH = "a = Add(x, three) c = Clip(a, zero, six) m = Mul(x, c) y = Div(m, six)"
BY_TANH = """c = Pow(x, three) d = Mul(c, cubic) e = Add(x, d) f = Mul(e, slope) t = Tanh(f)
    p = Add(t, one) h = Mul(x, half) y = Mul(h, p)"""
ATTENTION = """k = Transpose <perm = [0, 1, 3, 2]> (x) p = MatMul(x, k) s = Div(p, two)
    m = Add(s, lowest) w = Softmax <axis = 3> (m) y = MatMul(w, x)"""
BY_HEADS = """j = Reshape(x, joined) t = Transpose <perm = [0, 2, 1]> (j) u = Reshape(t, apart)
    q = Mul(x, inverse) k = Mul(half, u) p = MatMul(q, k) w = Softmax <axis = 3> (p)
    y = MatMul(w, x)"""
STACKED = """j = Reshape(x, joined) k = Transpose <perm = [0, 2, 1]> (j) p = MatMul(j, k)
    m = Add(p, lowest) w = Softmax <axis = 2> (m) y = MatMul(w, j)"""
GUARD = "bad = IsNaN(w) safe = Where(bad, zero, w) y = MatMul(safe, x)"


def changed(text, *pairs):
    for old, new in pairs:
        assert text.count(old) == 1
        text = text.replace(old, new)
    return text


CASES = [
    (NORM, "layer_norm", True),
    (changed(NORM, ("Pow(c, two)", "Mul(c, c)")), "layer_norm", True),
    (changed(NORM, ("Add(t, b)", "Add(t, n)")), "layer_norm", True),
    (changed(NORM, ("Add(t, b)", "Add(t, c)")), "layer_norm", False),
    (changed(NORM, ("Mul(g, n)", "Mul(column, n)")), "layer_norm", False),
    (changed(NORM, ("[3]", "[2]")), "layer_norm", False),
    (changed(NORM, ("[-1]", "[-1, -2]")), "layer_norm", False),
    (changed(NORM, ("Add(v, eps)", "Add(v, v)")), "layer_norm", False),
    (changed(NORM, ("Pow(c, two)", "Abs(c)")), "layer_norm", False),
    (RMS, "rms_norm", True),
    (
        changed(RMS, ("Div(one, s)", "Reciprocal(s)"), ("Pow(x, two)", "Mul(x, x)")),
        "rms_norm",
        True,
    ),
    (changed(RMS, ("r = Div(one, s) n = Mul(x, r)", "n = Div(x, s)")), "rms_norm", True),
    (changed(RMS, ("Mul(g, c)", "Mul(c, column)")), "rms_norm", True),
    (changed(RMS, ("Mul(g, c)", "Add(g, c)")), "rms_norm", True),
    (changed(RMS, ("[-1]", "[-2]")), "rms_norm", False),
    (changed(RMS, ("Div(one, s)", "Div(two, s)")), "rms_norm", False),
    (changed(RMS, ("Mul(g, c)", "Mul(r, c)")), "rms_norm", False),
    (GELU, "gelu", True),
    (changed(GELU, ("Div(x, root)", "Mul(inverse, x)")), "gelu", True),
    (changed(GELU, ("Mul(x, p) y = Mul(t, half)", "Mul(x, half) y = Mul(p, t)")), "gelu", True),
    (changed(GELU, ("Mul(x, p) y = Mul(t, half)", "Mul(half, p) y = Mul(x, t)")), "gelu", True),
    (changed(GELU, ("Div(x, root)", "Div(root, x)")), "gelu", False),
    (changed(GELU, ("Div(x, root)", "Div(x, two)")), "gelu", False),
    (changed(GELU, ("Mul(x, p)", "Mul(d, p)")), "gelu", False),
    (changed(GELU, ("y = Mul(t, half)", "u = Mul(t, half) y = Add(u, e)")), "gelu", False),
    (HARD_SWISH, "divide", False),
    (changed(HARD_SWISH, ("Add(x, three)", "Add(x, two)")), "divide", True),
    (changed(HARD_SWISH, ("Mul(x, c)", "Mul(a, c)")), "divide", True),
    (BY_TANH, "sigmoid", True),
    (changed(BY_TANH, ("c = Pow(x, three)", "s = Mul(x, x) c = Mul(s, x)")), "sigmoid", True),
    (
        changed(
            BY_TANH,
            (
                "c = Pow(x, three) d = Mul(c, cubic)",
                "a = Mul(cubic, x) c = Mul(x, a) d = Mul(x, c)",
            ),
        ),
        "sigmoid",
        True,
    ),
    (changed(BY_TANH, ("Pow(x, three)", "Pow(x, two)")), "sigmoid", False),
    (changed(BY_TANH, ("Mul(e, slope)", "Mul(e, inverse)")), "sigmoid", False),
    (changed(BY_TANH, ("y = Mul(h, p)", "u = Mul(h, p) y = Add(u, t)")), "sigmoid", False),
    (ATTENTION, "attention", True),
    (BY_HEADS, "attention", True),
    (changed(BY_HEADS, ("Mul(x, inverse)", "Mul(x, g)")), "attention", True),
    (changed(BY_HEADS, ("Mul(x, inverse)", "Mul(x, zero)")), "attention", True),
    (changed(BY_HEADS, ("joined", "crossed")), "attention", True),
    (changed(BY_HEADS, ("[0, 2, 1]", "[1, 0, 2]")), "attention", True),
    (changed(BY_HEADS, ("y = MatMul(w, x)", "o = MatMul(w, x) y = Add(o, q)")), "attention", True),
    (STACKED, "attention", True),
    (changed(STACKED, ("axis = 2", "axis = 1")), "attention", False),
    (
        changed(ATTENTION, ("Div(p, two)", "Mul(three, p)"), ("Add(s, lowest)", "Add(column, s)")),
        "attention",
        True,
    ),
    (changed(ATTENTION, ("lowest", "hidden"), ("y = MatMul(w, x)", GUARD)), "attention", True),
    (changed(ATTENTION, ("axis = 3", "axis = 2")), "attention", False),
    (changed(ATTENTION, ("Div(p, two)", "Div(p, column)")), "attention", False),
    (changed(ATTENTION, ("lowest", "five")), "attention", False),
    (changed(ATTENTION, ("MatMul(w, x)", "MatMul(w, w)")), "attention", False),
    (changed(ATTENTION, ("y = MatMul(w, x)", GUARD.replace("zero", "one"))), "attention", False),
]


def unoptimised(data, feed):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(data, options).run(None, feed)


def kernels(model, *shapes):
    graph = model._network.predicting(shapes).memory.graph
    chains = [node.options["steps"] for node in graph if node.op.name == "elementwise_chain"]
    return {node.op.name for node in graph} | {step[0] for steps in chains for step in steps}


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize(("nodes", "kernel", "fuses"), CASES)
def test_a_spelling(nodes, kernel, fuses, opset, tmp_path, monkeypatch):
    data, x = (
        from_text(f"(float[N, 2, 3, 4] x) => (y) {{ {nodes} }}", opset, **TENSORS),
        normal(2, 2, 3, 4),
    )
    model = load(path := saved(tmp_path, data))
    assert_alike(model.predict(x), theirs(data, {"x": x}))
    assert (kernel in kernels(model, x.shape)) == fuses
    monkeypatch.setattr(_patterns, "PATTERNS", [])
    assert_alike(load(path).predict(x), model.predict(x))


@pytest.mark.parametrize(
    "nodes", [NORM, RMS, GELU, BY_TANH, BY_HEADS, changed(ATTENTION, ("lowest", "column"))]
)
def test_gradients_are_those_of_the_small_operators(nodes, tmp_path, monkeypatch):
    path = saved(tmp_path, from_text(f"(float[N, 2, 3, 4] x) => (y) {{ {nodes} }}", 11, **TENSORS))
    found = []
    for patterns in (_patterns.PATTERNS, []):
        monkeypatch.setattr(_patterns, "PATTERNS", patterns)
        (model := load(path)).forward(normal(2, 2, 3, 4))
        dx = model.backward(normal(2, 2, 3, 4, seed=1), input_grad=True)
        found.append([dx, *(g for name, g in model.gradients().items() if name != "column")])
    assert_alike(*found)


def test_heads_and_scales_are_read_in_place_and_a_mask_of_zeros_not_at_all(tmp_path):
    swapped = "Transpose <perm = [0, 2, 1, 3]>"
    nodes = changed(
        BY_HEADS,
        ("w = Softmax <axis = 3> (p)", "z = Where(all, zero, one) m = Add(p, z) w = Softmax(m)"),
        ("y = MatMul(w, x)", f"o = MatMul(w, x) y = {swapped} (o)"),
    )
    text = f"(float[N, 3, 2, 4] given) => (y) {{ x = {swapped} (given) {nodes} }}"
    data, x = from_text(text, all=np.ones((3, 3), bool), **TENSORS), normal(2, 3, 2, 4)
    model = load(saved(tmp_path, data))
    assert_alike(model.predict(x), theirs(data, {"given": x}))
    (row,) = model.profile(x).rows
    assert (row.kernel, row.inputs) == ("attention", (x.shape,) * 3)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("low", [np.finfo("f4").min, -1e31, -1e4, -3])
def test_a_low_mask_hides_a_key_unless_it_hides_all(rows, low):
    nodes = changed(ATTENTION, ("lowest", "mask"))
    data = from_text(
        f"(float[4, 2, 3, 4] x, float[4, 1, R, 3] mask) => (y) {{ {nodes} }}", **TENSORS
    )
    hidden = np.array([[0, 0, 0], [0, 1, 1], [1, 1, 0], [1, 1, 1]], "f4")[:, None, None]
    mask = np.concatenate([np.roll(hidden, i, 0) for i in range(rows)], 2) * np.float32(low)
    assert_runs_alike(data, {"x": normal(4, 2, 3, 4).round(), "mask": mask})


ONE_HOT = "e = Equal(ids, classes) h = Cast <to = 1> (e) y = MatMul(h, table)"


@pytest.mark.parametrize(
    ("nodes", "width", "classes", "fuses"),
    [
        (ONE_HOT, 1, np.arange(5), True),
        (ONE_HOT, 1, np.arange(5).reshape(1, 1, 5), True),
        (ONE_HOT, 1, np.arange(5).reshape(1, 1, 1, 5), False),
        (ONE_HOT, 1, np.arange(1, 6), False),
        (ONE_HOT, 5, np.arange(5), False),
        (ONE_HOT, 5, np.arange(1), False),
        (
            changed(ONE_HOT, ("y =", "z =")) + " y = Concat <axis = 2> (z, h)",
            1,
            np.arange(5),
            False,
        ),
    ],
)
def test_one_hot_rows_times_a_table(nodes, width, classes, fuses, tmp_path):
    text = f"(int64[N, 10, {width}] ids) => (y) {{ {nodes} }}"
    data = from_text(text, classes=classes, table=normal(5, 3))
    ids = np.arange(20 * width).reshape(2, 10, width) % 9 - 2
    model = load(saved(tmp_path, data))
    assert_alike(model.predict(ids), theirs(data, {"ids": ids}))
    assert ("take" in kernels(model, ids.shape)) == fuses


@pytest.mark.parametrize(
    ("shape", "axis", "added"),
    [("Shape", 1, [0]), ("Shape", -1, [0]), ("Shape <start = 1>", 1, [0]), ("Shape", [1], [0])],
)
def test_a_length(shape, axis, added):
    nodes = f"s = {shape}(x) n = Gather(s, axis) y = Unsqueeze(n, added)"
    tensors = {"axis": np.array(axis), "added": np.array(added)}
    data = from_text(f"(float[2, 3, 4] x) => (y) {{ {nodes} }}", **tensors)
    assert_runs_alike(data, {"x": normal(2, 3, 4)})


@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.parametrize("heads", [1, 2])
def test_a_query_that_sees_no_key_gives_nan_unless_the_graph_guards_against_it(guarded, heads):
    nodes = changed(ATTENTION, ("lowest", "mask"))
    if guarded:
        nodes = changed(nodes, ("y = MatMul(w, x)", GUARD))
    text = f"(float[1, 2, 3, 4] x, float[1, H, 3, 3] mask) => (y) {{ {nodes} }}"
    feed = {"x": normal(1, 2, 3, 4), "mask": np.tile(TENSORS["hidden"], (1, heads, 1, 1))}
    (y,) = InferenceSession(from_text(text, **TENSORS)).run(None, feed)
    assert np.isnan(y[:, :, 0]).all() != guarded
    assert_alike(y, unoptimised(from_text(text, **TENSORS), feed))


@pytest.mark.parametrize(
    ("q", "k", "scores", "size"),
    [(1e-25, 1e-25, 1, 1e25), (1e25, 1e25, 1, 1e-25), (1, 1, 1e-30, 1e15), (-2, 1, 1, 1)],
)
def test_a_factor_moves_into_attention_only_where_nothing_overflows(q, k, scores, size):
    text = """(float[1, 2, 3, 4] x, float[1, 2, 3, 4] v) => (y) {
        t = Transpose <perm = [0, 1, 3, 2]> (x) a = Mul(x, q) b = Mul(t, k) p = MatMul(a, b)
        s = Mul(p, scores) w = Softmax(s) y = MatMul(w, v)
    }"""
    factors = {"q": q, "k": k, "scores": scores}
    data = from_text(text, **{name: np.array(number, "f4") for name, number in factors.items()})
    feed = {"x": normal(1, 2, 3, 4) * np.float32(size), "v": normal(1, 2, 3, 4, seed=1)}
    assert_alike(InferenceSession(data).run(None, feed), unoptimised(data, feed))


def test_an_exponent_near_two_is_no_square():
    tensors = TENSORS | {"two": np.nextafter(TENSORS["two"], np.float32(3))}
    data = from_text(f"(float[2, 2, 3, 4] x) => (y) {{ {NORM} }}", 17, **tensors)
    (y,) = InferenceSession(data).run(None, {"x": normal(2, 2, 3, 4)})
    assert np.isnan(y).all()  # Each row has a negative element once it is centred.


def test_a_float64_graph_keeps_its_own_rounded_constants():
    tensors = {name: TENSORS[name].astype("f8") for name in ("root", "one", "half")}
    data = from_text(f"(double[5] x) => (y) {{ {GELU} }}", **tensors)
    x = normal(5).astype("f8")
    expected = [v * (math.erf(v / tensors["root"]) + 1) / 2 for v in x]
    assert_within(InferenceSession(data).run(None, {"x": x})[0], expected, SAME_FORMULA)
