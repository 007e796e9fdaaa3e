"""ONNX's branches, loops and sequences, beside ONNX Runtime."""

import subprocess
import sys

import numpy as np
import pytest

import nativenn
import nativenn.check
from nativenn import nn, ops
from nativenn.onnx import InferenceSession, export, load
from nativenn.onnx._interpreter import Program
from nativenn.onnx._operators.control import Subgraph
from tests.graph import control_programs as programs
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

NUMBERS = {"i0": np.array(0), "i1": np.array(1), "v0": np.array([0]), "v1": np.array([1])}
NUMBERS |= {"yes": np.array(True), "f3": np.array(3, "f"), "f40": np.array(40, "f")}


def model(text, **tensors):
    return from_text(text, **NUMBERS, **tensors)


@pytest.fixture
def traces(monkeypatch):
    calls, trace = [], Program.trace
    monkeypatch.setattr(Program, "trace", lambda *args: calls.append(1) or trace(*args))
    return calls


def assert_all_alike(data, feeds):
    session = InferenceSession(data)
    for feed in feeds:
        assert_alike(session.run(None, feed), theirs(data, feed))


def test_an_if_on_floats_runs_only_the_branch_taken(traces):
    data = model("""(float[3] x, float p) => (float y) {
        c = Less(p, f3)
        y = If(c) <then_branch = a () => (t) { i = Cast <to = 7> (p) t = Gather(x, i) },
                   else_branch = b () => (u) { u = ReduceSum <keepdims = 0> (x) }> }""")
    assert_all_alike(data, [{"x": normal(3), "p": np.array(p, "f")} for p in (7, 1, 9, 2)])
    assert len(traces) == 1


def test_branches_may_differ_in_rank_read_lengths_or_fail_at_this_shape():
    data = model("""(float[N] x) => (y) {
        s = ReduceSum <keepdims = 0> (x) c = Less(s, f3)
        y = If(c) <then_branch = a () => (t) { n = NonZero(x) t = Cast <to = 1> (n) },
                   else_branch = b () => (u) { u = Squeeze(x, v0) }> }""")
    rows = [1, 0, 1], [5], [0, 0, 1, 1], [0, 0], [4]
    assert_all_alike(data, [{"x": np.array(row, "f")} for row in rows])
    with pytest.raises(ValueError, match="Squeeze"):
        InferenceSession(data).run(None, {"x": np.array([4, 4], "f")})


LOOP = """(float[N, 4] x, int64 most, bool starts) => (h, {results}) {{
    first = ReduceMean <keepdims = 0> (x, v0)
    h, {results} = Loop({counters}, first) <body = g (int64 i, bool c, float[4] old) =>
            (goes_on, new, {rows}) {{
        p = MatMul(old, w) a = Abs(p) f = Cast <to = 1> (i) b = Add(a, f) new = Add(b, old)
        s = ReduceSum <keepdims = 0> (new) {condition} }}> }}"""


@pytest.mark.parametrize("counters", ["most, starts", 'most, ""', '"", starts'])
@pytest.mark.parametrize("condition", ["goes_on = Less(s, f40)", "goes_on = Identity(c)"])
@pytest.mark.parametrize("stacks", [False, True])
def test_a_loop_of_steady_shapes_is_traced_for_any_number_of_steps(
    counters, condition, stacks, traces
):
    if "most" not in counters and "Identity" in condition:
        return
    parts = {"results": "ys, ss", "rows": "p, s", "counters": counters, "condition": condition}
    text = LOOP.format(**parts)
    if not stacks:
        text = text.replace(", ys, ss", "").replace(", p, s)", ")")
    data = model(text, w=normal(4, 4) / 9)
    feeds = [
        {"x": normal(3, 4) * most, "most": np.array(most), "starts": np.array(True)}
        for most in (2, 3, 9, 5, 7, 4, 11, 6)
    ]
    assert_all_alike(data, feeds)
    assert len(traces) <= 2
    if "starts" in counters:
        h, *ys = InferenceSession(data).run(None, feeds[0] | {"starts": np.array(False)})
        assert_alike(h, feeds[0]["x"].mean(0))
        assert [y.shape for y in ys] == ([(0, 4), (0,)] if stacks else [])


GROWING = """(float[N] x) => (y) {
    y = Loop("", yes, x) <body = g (int64 i, bool c, float[M] old) => (goes_on, new) {
        last = ReduceMax(old) next = Add(last, f3) new = Concat <axis = 0> (old, next)
        top = Squeeze(next) goes_on = Less(top, f40) }> }"""


def test_a_loop_that_grows_until_its_data_ends_it(monkeypatch):
    steps, trace_step = [], Subgraph.__call__
    monkeypatch.setattr(Subgraph, "__call__", lambda *args: steps.append(1) or trace_step(*args))
    assert_all_alike(model(GROWING), [{"x": np.array([n], "f")} for n in (0, 39, 20, 0, -50)])
    assert len(steps) < 200


def test_a_scripted_repeat_through_sequences():
    data = model("""(float[N, 2] x, int64[N] counts) => (y) {
        rows = SplitToSequence(x) each = SplitToSequence <keepdims = 0> (counts)
        n = SequenceLength(rows) empty = SequenceEmpty()
        all = Loop(n, yes, empty) <body = g (int64 i, bool c, old) => (goes_on, new) {
            row = SequenceAt(rows, i) count = SequenceAt(each, i) k = Unsqueeze(count, v0)
            shape = Concat <axis = 0> (k, v1) part = Expand(row, shape)
            new = SequenceInsert(old, part) goes_on = Identity(c) }>
        y = ConcatFromSequence <axis = 0> (all) }""")
    counts = [1, 3, 2], [2, 2, 5], [4, 1], [1, 0, 2, 1]
    assert_all_alike(data, [{"x": normal(len(n), 2), "counts": np.array(n)} for n in counts])


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.filterwarnings("ignore")
def test_pytorchs_repeat_interleave_keeps_its_lengths_free(axis, tmp_path, traces):
    torch = pytest.importorskip("torch")

    class Repeat(torch.nn.Module):
        def forward(self, x, counts):
            return torch.repeat_interleave(x, counts, axis)

    path, free = tmp_path / "repeat.onnx", {"x": [0, axis], "counts": [0]}
    example = torch.zeros(3, 3, 2), torch.tensor([1, 2, 3])
    torch.onnx.export(Repeat(), example, path, dynamo=False, input_names=[*free], dynamic_axes=free)
    rng = np.random.default_rng(0)
    shapes = [(n + 1, n, 2) if axis else (n, 3, 2) for n in (3, 4, 9, 30, 7, 12)]
    feeds = [{"x": normal(*s), "counts": rng.integers(1, 5, s[axis])} for s in shapes]
    assert_all_alike(path.read_bytes(), feeds)
    assert len(traces) == 2


def test_erasing_from_a_sequence_and_joining_it():
    data = model("""(float[N, 2] x, int64 at) => (y, z) {
        two = Add(i1, i1) parts = SplitToSequence(x, two) most = SequenceErase(parts)
        fewer = SequenceErase(most, at) y = ConcatFromSequence <axis = -1, new_axis = 1> (fewer)
        z = ConcatFromSequence <axis = 0> (parts) }""")
    feeds = [{"x": normal(n, 2), "at": np.array(at)} for n, at in ((7, 0), (8, -1), (9, 2))]
    assert_all_alike(data, feeds)
    with pytest.raises(ValueError, match="position 3 is out of range for 3 tensors"):
        InferenceSession(data).run(None, {"x": normal(7, 2), "at": np.array(3)})


SCAN = """(float[B, T, 4] x) => (float[B, 4] h, float[B, 4, T] y) {
    first = ReduceMean <keepdims = 0> (x, v1)
    h, y = Scan(first, x) <num_scan_inputs = 1, scan_input_axes = [-2], scan_output_axes = [2],
        scan_input_directions = [1], scan_output_directions = [1],
        body = g (float[B, 4] old, float[B, 4] row) => (new, out) {
            p = MatMul(old, w) s = Add(p, row) new = Tanh(s) out = Neg(new) }> }"""


def test_a_scan_trains_and_goes_through_a_checkpoint_and_an_export(tmp_path, traces):
    data = model(SCAN, w=normal(4, 4))
    assert_all_alike(data, [{"x": normal(2, steps, 4)} for steps in (3, 5, 1, 9, 4)])
    assert len(traces) == 2
    imported, x = load(saved(tmp_path, data)), normal(2, 5, 4)
    assert list(imported.parameters()) == ["w"]
    assert nativenn.check.check_gradients(imported, x).ok
    imported.save(tmp_path / "saved.safetensors")
    export(nn.load(tmp_path / "saved.safetensors"), tmp_path / "again.onnx")
    assert_alike(theirs(tmp_path / "again.onnx", {"x": x}), theirs(data, {"x": x}))


def test_a_loop_that_data_ends_trains(tmp_path):
    parts = {"results": "ys, ss", "rows": "p, s", "counters": '"", yes'}
    text = LOOP.format(**parts, condition="goes_on = Less(s, f40)")
    text = text.replace(", ys, ss", "").replace(", p, s)", ")")
    path = saved(tmp_path, model(text.replace(", int64 most, bool starts", ""), w=normal(4, 4) / 9))
    imported, x = load(path), normal(3, 4)
    assert_alike(imported.forward(x), theirs(path, {"x": x}))
    imported.backward(np.ones(4))
    assert imported.gradients()["w"].all()


CONTAINERS = """(seq(float) xs, optional(float[2]) extra) => (seq(float) ys, optional(float[2]) z) {
    has = OptionalHasElement(extra) z = Identity(extra)
    ys = If(has) <then_branch = a () => (t) { e = OptionalGetElement(extra)
                                              t = SequenceInsert(xs, e, i0) },
                  else_branch = b () => (u) { u = SequenceMap(xs) <body =
                      m (float[?] one) => (float[?] negated) { negated = Neg(one) }> }> }"""


def test_a_session_takes_and_gives_lists_and_none(tmp_path):
    data = model(CONTAINERS.replace("seq(float)", "seq(float[?])"))
    ours, peer = InferenceSession(data), ort.InferenceSession(data)
    for side in "get_inputs", "get_outputs":
        listed = ([(a.name, a.type, a.shape) for a in getattr(s, side)()] for s in (ours, peer))
        assert next(listed) == next(listed)
    for lengths, extra in ((2, 3), None), ((), normal(2)), ((4, 0, 1), normal(2)), ((5, 1), None):
        feed = {"xs": [normal(n) for n in lengths], "extra": extra}
        (ys, z), (expected, other) = ours.run(None, feed), peer.run(None, feed)
        assert_alike(ys, expected)
        assert z is other is None or np.array_equal(z, other)
    assert ours.run(["ys"], {"xs": []}) == [[]]
    with pytest.raises(ValueError, match="takes a list of arrays"):
        ours.run(None, {"xs": normal(2)})
    with pytest.raises(nativenn.Unsupported, match="run it with InferenceSession"):
        load(saved(tmp_path, data))


def endless(most, body, inner="new = Neg(old)"):
    return f"""(float[1] x) => (y{", ys" if "row" in body else ""}) {{
        y{", ys" if "row" in body else ""} = Loop({most}, yes, x) <body =
        g (int64 i, bool c, float[M] old) => ({body}) {{ goes_on = Identity(c) {inner}
        row = Abs(old) }}> }}"""


NESTED = """new = Loop(many, yes, old) <body = k (int64 j, bool d, float[1] a) => (e, b) {
    e = Identity(d) b = Neg(a) }>"""
RUNAWAYS = {
    endless("huge", "goes_on, new"): "more than 100,000 steps",
    endless('""', "goes_on, new, row"): "more than 100,000 steps",
    endless("many", "goes_on, new", NESTED): "more than 100,000 steps",
    endless("huge", "on, new", "new = Abs(old) n = Neg(old) on = Less(n, f3)"): "100,000 steps",
    endless("huge", "goes_on, new", "new = Concat <axis = 0> (old, x)"): "100,000 nodes",
    endless("forty", "goes_on, new", "new = Concat <axis = 0> (old, old)"): "too large",
    GROWING.replace("Less", "Greater").replace("top, f40", "top, f3"): "more than 32 steps",
}
RUN_ALL = """
import resource, sys
import numpy as np
from nativenn.onnx import InferenceSession
from nativenn.onnx._operators import control
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
control.MAX_READ_STEPS = 32
for path in sys.argv[1:]:
    try:
        InferenceSession(path).run(None, {"x": np.ones(1, "f")})
    except ValueError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps the memory")
def test_a_runaway_loop_is_refused_under_a_cap_on_memory_and_time(tmp_path):
    counts = {"huge": np.array(2**62), "many": np.array(90_000), "forty": np.array(40)}
    paths = [saved(tmp_path, model(t, **counts), f"{i}.onnx") for i, t in enumerate(RUNAWAYS)]
    done = subprocess.run([sys.executable, "-c", RUN_ALL, *paths], capture_output=True, text=True)
    assert not done.returncode, done.stderr
    for line, message in zip(done.stdout.splitlines(), RUNAWAYS.values(), strict=True):
        assert message in line


class Random(nn.Module):
    def __init__(self, seed):
        self.seed = seed
        self.tensors = [nn.Parameter(x.shape, x) for x in programs.arguments(seed, 1, 1)[0][2:]]

    def forward(self, x):
        xs = x.transpose(1, 0, 2)
        run = programs.program(self.seed, programs.Ours)
        return x * run([xs, xs[0], *self.tensors], ops.argmax(xs, -1))


@pytest.mark.parametrize("seed", range(5))
def test_random_programs_export(seed, tmp_path):
    path, batches = tmp_path / "model.onnx", [normal(3, 2, 3), normal(1, 4, 3)]
    assert_exports(nn.Model(Random(seed), (2, 3)), path, batches, {"input": [1]})
    assert "Scan" in {node.op_type for node in onnx.load(path).graph.node}
