"""Shapes that come from values, in files that are read and in those that are exported."""

import numpy as np
import pytest

from nativenn import get_backend, nn, ops
from nativenn._graph.node import Node
from nativenn._graph.tensor import Spec
from nativenn._graph.trace import tracing
from nativenn.onnx import InferenceSession, export, load
from nativenn.onnx._operators.context import Run
from tests.bounds import assert_exact
from tests.onnx.support import (
    assert_alike,
    assert_exports,
    assert_runs_alike,
    from_text,
    normal,
    one_node,
    run_node,
    saved,
    theirs,
)


def ints(*entries):
    return np.array(entries, np.int64)


# Each gets `x` of shape (6, 40), and `n`, a vector of one integer that a sum of floats decides.
DECIDED_BY_VALUES = [
    "s = Squeeze(n) r = Range(zero, s, unit) y = Cast<to=1>(r)",
    "f = ReduceSum<keepdims=0>(d) y = Range(half, f, half)",
    "s = Concat<axis=0>(n, two) y = ConstantOfShape(s)",
    "s = Concat<axis=0>(n, one, one) y = Expand(x, s)",
    "y = Slice(x, one, n, one)",
    "m = Neg(n) y = Slice(x, m, far, one)",
    "y, places = TopK(x, n)",
    "p = Concat<axis=0>(one, n, one, n) y = Pad(x, p)",
    'p = Concat<axis=0>(one, n, one, one) y = Pad<mode="reflect">(x, p)',
    "s = Concat<axis=0>(two, n) y = Tile(x, s)",
    "r = Sub(forty, n) s = Concat<axis=0>(n, r) y, rest = Split<axis=1>(x, s)",
    's = Concat<axis=0>(six, n) y = Resize<mode="linear">(x, , , s)',
    "p = Slice(x, one, far, one) q = Slice(p, nought, n, one) s = Concat<axis=0>(n, two, minus) "
    "y = Reshape(q, s)",
]
CONSTANTS = {
    "zero": np.array(0),
    "unit": np.array(1),
    "half": np.array(0.5, np.float32),
    "nought": ints(0),
    "one": ints(1),
    "two": ints(2),
    "six": ints(6),
    "forty": ints(40),
    "minus": ints(-1),
    "far": ints(2**63 - 1),
}


@pytest.mark.parametrize("nodes", DECIDED_BY_VALUES)
def test_any_known_input_may_come_from_values_and_is_not_traced_for_each(nodes, traces):
    text = f"(float[6, 40] x, float[2] d) => (y) {{ t = ReduceSum(d) n = Cast<to=7>(t) {nodes} }}"
    model = from_text(text, **CONSTANTS)
    session = InferenceSession(model)
    for i, n in enumerate([5, 30, 12, 7, 25, 9, 17, 21]):
        if i == 3:
            traces.clear()
        feed = {"x": normal(6, 40), "d": np.array([n - 2, 2], np.float32)}
        assert_alike(session.run(None, feed), theirs(model, feed))
    assert not traces


def test_values_that_are_axes_or_scales_are_right_too():
    x = normal(1, 2, 3, 4)
    for op, given in [
        ("ReduceSum", [[ints(1)], [ints(3)], [ints(-2)], [ints(1)]]),
        ("Resize", [[None, np.array([1, 1, a, b], "float32")] for a, b in [(2, 0.5), (1.7, 3)]]),
    ]:
        session = InferenceSession(one_node(op, [x, *given[0]])[0])
        for others in given:
            model, feed = one_node(op, [x, *others])
            assert_alike(session.run(None, feed), theirs(model, feed))


DURATIONS = """(float[n] durations) => (y) {
    noise = RandomNormalLike(durations)
    small = Tanh(noise)
    noisy = Add(durations, small)
    whole = Ceil(noisy)
    total = ReduceSum<keepdims=0>(whole)
    end = Cast<to=7>(total)
    y = Range(zero, end, unit)
}"""


def test_a_range_may_end_where_noisy_durations_do():
    session = InferenceSession(from_text(DURATIONS, **CONSTANTS))
    found = [session.run(None, {"durations": np.full(5000, 3, "float32")})[0] for _ in range(4)]
    assert len({len(y) for y in found}) > 1
    for y in found:
        assert 3 * 5000 <= len(y) <= 4 * 5000
        assert_exact(y, np.arange(len(y)))


@pytest.mark.parametrize("duration", [1e9, 1e17])
def test_a_range_past_the_limit_is_refused_and_the_session_goes_on(duration):
    session = InferenceSession(from_text(DURATIONS, **CONSTANTS))
    for _ in range(2):
        with pytest.raises(Exception, match="too large"):
            session.run(None, {"durations": np.full(2, duration, "float32")})
        assert 6 <= len(session.run(None, {"durations": np.full(2, 3, "float32")})[0]) <= 8


def test_nan_decides_no_shape():
    with pytest.raises(ValueError, match="NaN"):
        run_node("Range", np.array([0, np.nan, 1], "float32"))


def test_weights_before_such_a_length_stay_parameters(tmp_path):
    text = """(float[batch, 4] x) => (y) {
        h = MatMul(x, w) top = ReduceMax<keepdims=0>(h) y = Range(half, top, half)
    }"""
    model = load(saved(tmp_path, from_text(text, w=np.ones((4, 3), "float32"), **CONSTANTS)))
    assert list(model.parameters()) == ["w"]
    assert_exact(model.predict(np.full((300, 4), 0.5)), [0.5, 1, 1.5])
    model.load_state_dict({"w": np.full((4, 3), 0.75)})
    assert_exact(model.predict(np.full((300, 4), 0.5)), [0.5, 1])


def test_nonzero_of_some_and_of_none():
    assert_exact(run_node("NonZero", [ints(0, 1, 2)])[0], [[1, 2]])
    assert run_node("NonZero", [ints(0, 0, 0)])[0].shape == (1, 0)
    assert_runs_alike(*one_node("NonZero", [np.float32(2)]))


@pytest.mark.parametrize("axis", [None, 0, -1])
@pytest.mark.parametrize("in_order", [0, 1])
def test_unique_and_compress_are_onnx_runtimes(axis, in_order):
    x = np.random.default_rng(0).integers(0, 2, (9, 2, 7)).astype("float32")[:, :, [0, 1, 0, 2]]
    x = x[[3, 1, 3, 0, 1]]
    assert_runs_alike(*one_node("Unique", [x], outputs=4, axis=axis, sorted=in_order))
    assert_runs_alike(*one_node("Compress", [x, np.array([True, bool(in_order), True])], axis=axis))


KEPT_BOXES = """(float[images, n, 4] boxes, float[images, 3, n] scores, float least) => (kept, y) {
    kept = NonMaxSuppression<center_point_box=%d>(boxes, scores, six, overlap, least)
    numbers = Slice(kept, two, far, one)
    picked = Gather<axis=1>(boxes, numbers)
    y = Exp(picked)
}"""


@pytest.mark.parametrize("centered", [0, 1])
def test_boxes_are_suppressed_as_in_onnx_runtime_and_none_may_be_left(centered):
    model = from_text(KEPT_BOXES % centered, overlap=np.array(0.2, "float32"), **CONSTANTS)
    session, rng = InferenceSession(model), np.random.default_rng(0)
    for count, least in [(40, 0.3), (40, 2), (1, 0), (90, 0.9), (0, 0), (7, 0.1)]:
        feed = {
            "boxes": rng.random((2, count, 4), "float32"),
            "scores": rng.random((2, 3, count), "float32").round(1),
            "least": np.array(least, "float32"),
        }
        found = session.run(None, feed)
        assert_alike(found, theirs(model, feed))
        assert (found[0].shape == (0, 3)) == (least == 2 or count == 0)


@pytest.mark.parametrize(("most", "size"), [(10**9, 0.1), (70, 0.3), (10**9, 2), (0, 0.1), (-1, 1)])
def test_hundreds_of_boxes_are_suppressed_as_in_onnx_runtime(most, size):
    corners, sides = np.random.default_rng(0).random((2, 1, 400, 2), "float32")
    sides[:, ::9] = 0
    boxes = np.concatenate([corners, corners + size * sides], -1)
    inputs = [boxes, normal(1, 2, 400), ints(most), np.array([0.3], "float32")]
    assert_runs_alike(*one_node("NonMaxSuppression", inputs))


def test_the_steps_of_a_loop_are_not_traced_for_each_wrong_guess(traces):
    text = """(float[n] sizes, float[40] x) => (y) {
        count = Size(sizes)
        y = Loop(count, , x) <body = step(int64 i, bool go, float[] given) => (bool on, float[] z) {
            on = Identity(go) size = Gather(sizes, i) whole = Cast<to=7>(size)
            shape = Unsqueeze(whole, nought) all = Concat<axis=0>(shape, minus)
            rows = Reshape(given, all) turned = Transpose(rows) z = Reshape(turned, minus)
        }>
    }"""
    feed = {"sizes": np.full(12, 5, "float32"), "x": normal(40)}
    assert_runs_alike(from_text(text, **CONSTANTS), feed)
    assert len(traces) == 2


def test_a_shape_that_a_tensor_computes_from_lengths_is_not_traced_for_each(traces):
    text = """(float[n] x) => (y) {
        s = Shape(x) f = Cast<to=1>(s) l = Log(f) k = Cast<to=7>(l) y = Tile(x, k)
    }"""
    model = from_text(text)
    session = InferenceSession(model)
    for n in (9, 10, 30, 100, 9, 500):
        assert_alike(session.run(None, {"x": normal(n)}), theirs(model, {"x": normal(n)}))
    assert len(traces) == 2


class Applying(nn.Module):
    def __init__(self, f):
        self.f = f

    def forward(self, x):
        return self.f(x)


def by_count(x):
    rows = x[x[:, 0] > 0]
    n = rows.shape[0]
    return rows * ops.arange(n)[:, None] + n


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x[x > 0.5],
        lambda x: ops.tanh(x[x[:, 0] > 0]).sum(1),
        lambda x: x[:, x.sum(0) > 0],
        lambda x: ops.stack(ops.nonzero(ops.relu(x)), 1),
        lambda x: ops.repeat(x, 3, 1),
        lambda x: ops.repeat(x, x.shape[0], 0),
        lambda x: ops.repeat(x, (ops.relu(x[:, 0]) * 3).astype("int32"), 0),
        lambda x: ops.repeat(x, [2, 0, 1], 1),
        by_count,
    ],
)
def test_an_export_is_right_for_any_count(f, tmp_path):
    batches = [normal(7, 3), -np.abs(normal(4, 3)), normal(1, 3), np.abs(normal(2, 3))]
    assert_exports(nn.Model(Applying(f), 3), tmp_path / "model.onnx", batches)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: x * len(x[x > 0]), "cannot stay free"),
        (lambda x: x if x[x > 0].size > 2 else -x, "branches on a length that values"),
    ],
)
def test_an_export_that_fixes_a_count_or_branches_on_it_is_refused(f, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        export(nn.Model(Applying(f), 3), tmp_path / "model.onnx")


def test_asking_about_each_value_of_a_chain_takes_linear_work(monkeypatch):
    visited, count = [], 200
    monkeypatch.setattr(Node, "depends_on_lengths", lambda node: visited.append(node))
    dtype = np.dtype("float32")
    with tracing(dtype, get_backend("numpy")) as trace:
        run, x = Run(dtype, 2, 2), trace.input(("x", 0), Spec((2,), dtype))
        for _ in range(count):
            x = ops.tanh(x)
            assert run.constant(ops.relu(x)) is None
    assert count <= len(visited) <= 2 * count
