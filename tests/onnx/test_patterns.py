"""Spelled-out layer norm, GELU and attention become one kernel, and their near misses do not."""

import numpy as np
import pytest

from nativenn.onnx import _patterns, load
from tests.onnx.support import assert_alike, assert_runs_alike, from_text, normal, saved, theirs

NUMBERS = {"zero": 0, "half": 0.5, "one": 1, "two": 2, "three": 3, "eps": 1e-5}
NUMBERS |= {"root": 2**0.5, "inverse": 0.5**0.5}
TENSORS = {name: np.array(number, "f4") for name, number in NUMBERS.items()}
TENSORS |= {
    "g": normal(4),
    "b": normal(4, seed=1),
    "column": normal(3, 1),
    "five": normal(2, 1, 1, 1, 1),
}
TENSORS["hidden"] = np.where(np.tri(3, k=-1), 0, -np.inf).astype("f4")
TENSORS["lowest"] = np.maximum(TENSORS["hidden"], np.finfo("f4").min)

NORM = """m = ReduceMean <axes = [-1]> (x) c = Sub(x, m) p = Pow(c, two)
    v = ReduceMean <axes = [3]> (p) e = Add(v, eps) s = Sqrt(e)
    n = Div(c, s) t = Mul(g, n) y = Add(t, b)"""
GELU = "d = Div(x, root) e = Erf(d) p = Add(e, one) t = Mul(x, p) y = Mul(t, half)"
ATTENTION = """k = Transpose <perm = [0, 1, 3, 2]> (x) p = MatMul(x, k) s = Div(p, two)
    m = Add(s, lowest) w = Softmax <axis = 3> (m) y = MatMul(w, x)"""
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
    (GELU, "gelu", True),
    (changed(GELU, ("Div(x, root)", "Mul(inverse, x)")), "gelu", True),
    (changed(GELU, ("Mul(x, p) y = Mul(t, half)", "Mul(x, half) y = Mul(p, t)")), "gelu", True),
    (changed(GELU, ("Mul(x, p) y = Mul(t, half)", "Mul(half, p) y = Mul(x, t)")), "gelu", True),
    (changed(GELU, ("Div(x, root)", "Div(root, x)")), "gelu", False),
    (changed(GELU, ("Div(x, root)", "Div(x, two)")), "gelu", False),
    (changed(GELU, ("Mul(x, p)", "Mul(d, p)")), "gelu", False),
    (changed(GELU, ("y = Mul(t, half)", "u = Mul(t, half) y = Add(u, e)")), "gelu", False),
    (ATTENTION, "attention", True),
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


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize(("nodes", "kernel", "fuses"), CASES)
def test_a_spelling(nodes, kernel, fuses, opset, tmp_path, monkeypatch):
    data, x = (
        from_text(f"(float[N, 2, 3, 4] x) => (y) {{ {nodes} }}", opset, **TENSORS),
        normal(2, 2, 3, 4),
    )
    model = load(path := saved(tmp_path, data))
    assert_alike(model.predict(x), theirs(data, {"x": x}))
    graph = model._network.predicting((x.shape,)).memory.graph
    assert (kernel in {node.op.name for node in graph}) == fuses
    monkeypatch.setattr(_patterns, "PATTERNS", [])
    assert_alike(load(path).predict(x), model.predict(x))


@pytest.mark.parametrize("nodes", [NORM, GELU, changed(ATTENTION, ("lowest", "column"))])
def test_gradients_are_those_of_the_small_operators(nodes, tmp_path, monkeypatch):
    path = saved(tmp_path, from_text(f"(float[N, 2, 3, 4] x) => (y) {{ {nodes} }}", 11, **TENSORS))
    found = []
    for patterns in (_patterns.PATTERNS, []):
        monkeypatch.setattr(_patterns, "PATTERNS", patterns)
        (model := load(path)).forward(normal(2, 2, 3, 4))
        dx = model.backward(normal(2, 2, 3, 4, seed=1), input_grad=True)
        found.append([dx, *(g for name, g in model.gradients().items() if name != "column")])
    assert_alike(*found)


@pytest.mark.parametrize(
    ("shape", "axis", "added"),
    [("Shape", 1, [0]), ("Shape", -1, [0]), ("Shape <start = 1>", 1, [0]), ("Shape", [1], [0])],
)
def test_a_length(shape, axis, added):
    nodes = f"s = {shape}(x) n = Gather(s, axis) y = Unsqueeze(n, added)"
    tensors = {"axis": np.array(axis), "added": np.array(added)}
    data = from_text(f"(float[2, 3, 4] x) => (y) {{ {nodes} }}", **tensors)
    assert_runs_alike(data, {"x": normal(2, 3, 4)})
