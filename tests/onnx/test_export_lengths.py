"""A file with free axes is right at every length, or the export names the line that prevents it."""

import inspect
import re

import numpy as np
import pytest

import nativenn
from nativenn import models, nn, ops
from nativenn.onnx import export, load, load_module
from tests.graph.length_programs import LENGTHS, WIDTH, LengthProgram, inputs_of
from tests.onnx.support import assert_alike, assert_exports, from_text, normal, onnx, ort, theirs
from tests.onnx.test_export import Applying

FREE = {"input": [1]}
TABLE = normal(40, 4)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def line_of(function):
    return re.escape(f"{__file__}, line {inspect.getsourcelines(function)[1]} ")


def sequences(*lengths):
    return [normal(1 + i % 3, n, 4) for i, n in enumerate(lengths)]


def of_program(seed, kind, path):
    """Export a program from lengths that may be 1, or equal."""
    program, built = LengthProgram(seed, kind), [(3, 3), (1, 1), (7, 2), (2, 9)][seed % 4]
    module = Applying(lambda *, x, y: program(x[0], y[0])[None])
    model = nn.Model(module, {"x": (built[0], WIDTH), "y": (built[1], WIDTH)})
    export(model, path, dynamic_axes={"x": [1], "y": [1]})
    return program


@pytest.mark.parametrize("kind", ["formulas", "branches"])
@pytest.mark.parametrize("seed", range(12))
def test_random_programs(seed, kind, path):
    program = nativenn.compile(of_program(seed, kind, path))
    onnx.checker.check_model(path, full_check=True)
    session = ort.InferenceSession(str(path))
    for lengths in LENGTHS:
        x, y = inputs_of(lengths, "float32")
        assert_alike(session.run(None, {"x": x[None], "y": y[None]}), program(x, y)[None])


@pytest.mark.parametrize("seed", range(8))
def test_random_programs_that_fix_a_length(seed, path):
    with pytest.raises(ValueError, match=r"length_programs.py, line \d+ takes it for a plain"):
        of_program(seed, "fixing", path)


def windowed(arange):
    def attend(x):
        distance = arange(x.shape[1])[:, None] - arange(x.shape[1])
        return ops.attention(*[x[:, None]] * 3, mask=(distance >= 0) & (distance < 1024))

    return nn.Model(Applying(attend), (8, 4))


def test_a_window_of_1024(path):
    with pytest.raises(ValueError, match=r"axis 1 of 'input' cannot stay free.*ops\.arange"):
        export(windowed(np.arange), path, dynamic_axes=FREE)
    assert_exports(windowed(ops.arange), path, sequences(2000, 5), FREE)


def test_the_last_two_queries_of_one(path):
    module = Applying(lambda x, attend: attend(x[:, -2:], x, causal=True), nn.MultiheadAttention(2))
    assert_exports(nn.Model(module, (8, 4)), path, sequences(1, 2, 3, 9), FREE)


@pytest.mark.parametrize("built", [2, 5])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: (y := x[:, 1:3] + x[:, :2]) * y.shape[1],
        lambda x: (y := x[:, None] * x[:, :, None]).reshape(x.shape[0], -1) / y.shape[1],
        lambda x: (y := x[:, -1:, None] @ x[..., None]) + y.shape[1],
        lambda x: ops.concat([x[:, -4::-1], x[:, :-4:-2], x[:, x.shape[1] - 4 :: -1]], 1),
        lambda x: (y := ops.concat(ops.split(x, [1, -2], 1), 1)) / y.shape[1],
        lambda x: x[:, x.shape[1] // 2 - 1] + x[:, -x.shape[1]],
    ],
)
def test_lengths_that_broadcast_or_clamp_only_sometimes(function, built, path):
    model = nn.Model(Applying(function), (built, 4))
    assert_exports(model, path, sequences(2, 3, 4, 7), FREE)


def test_a_model_that_was_built_for_length_one(path):
    module = Applying(lambda x: (y := x[:, None] * x[:, :, None]).mean(1) / y.shape[2])
    assert_exports(nn.Model(module, (1, 4)), path, sequences(1, 2, 7), FREE)


def test_slices_that_are_empty_at_length_one(path):
    def forward(x):
        rest = x[:, 1:]
        return [rest.mean(1), ops.logsumexp(rest, 1), rest.mT @ rest, rest.reshape(x.shape[0], -1)]

    assert_exports(nn.Model(Applying(forward), (5, 4)), path, sequences(1, 2, 6), FREE)


def only_checks(x):
    batch, n, _ = x.shape
    assert 2 <= n <= 100, f"{n} steps"
    assert n % 2 == 0 or n == 7
    if batch > 50 and n > 50:
        raise MemoryError(f"{x.shape} is too large")
    if n > 90 + batch * 10:
        raise ValueError(f"{len(x)} clips of {n / 7:.1f} s")
    return ops.tanh(x)


def test_checks_add_no_node(path):
    assert_exports(nn.Model(Applying(only_checks), (4, 4)), path, sequences(2, 7, 100), FREE)
    assert operators(path) == ["Tanh"]


def check_with_a_way_out(x):
    if x.shape[1] > 8:
        if x.shape[1] < 30:
            raise ValueError("neither short nor long")
        return -x
    return x


def in_blocks(x, linear):
    spare = -x.shape[1] % 4
    if spare:
        x = ops.pad(x, [(0, 0), (0, spare), (0, 0)])
    return linear(x.reshape(x.shape[0], x.shape[1] // 4, 16))


def at_most_ten(x):
    n = min(x.shape[1], 10)
    return x[:, :n] + ops.take(TABLE, ops.arange(n), 0)


@pytest.mark.parametrize(
    "module",
    [
        Applying(lambda x: x if x.shape[1] < 10 else -x),
        Applying(lambda x: x * max(x.shape[1], 6) + (x.shape[0] == 1)),
        Applying(lambda x: x.mean(1, keepdims=True) if x.shape[1] / 3 > 1.9 else x),
        Applying(check_with_a_way_out),
        Applying(at_most_ten),
        Applying(in_blocks, nn.Linear(2)),
    ],
)
def test_a_branch_becomes_an_if(module, path):
    assert_exports(nn.Model(module, (5, 4)), path, sequences(1, 5, 6, 8, 30, 33), FREE)
    assert "If" in operators(path)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x * len(x), r"the batch axis .* {line}takes .* x\.shape\[0\]"),
        (lambda x: x + np.arange(x.shape[1])[:, None], r"axis 1 .* {line}takes .* ops\.arange"),
        (lambda x: x + TABLE[: x.shape[1]], r"axis 1 .* {line}takes .* ops\.take"),
        (lambda x: sum(ops.swapaxes(x, 0, 1)), "axis 1 .* {line}takes"),
        (lambda x: x * 2 ** (x.shape[1] - 3), "axis 1 .* {line}takes"),
        (lambda x: x.astype("int8") + 60 * x.shape[1], "axis 1 .* {line}takes"),
        (lambda x: x.astype("int64") ** (x.shape[1] - 3), "axis 1 .* {line}takes"),
        (lambda x: x if x.shape[1] < 2000 else x * int(x.shape[1]), "axis 1 .* {line}takes"),
        (lambda x: x if x.shape[1] < 9 else x[0], "axis 1 .* {line}branches .* differ"),
        (lambda x: x if x.shape[1] < 9 else x @ TABLE, "axis 1 .* {line}branches .* be traced"),
        (lambda x: ops.squeeze(x), "{line}branches on it"),
        (lambda x: x * sum(x.shape[1] > n for n in range(40)), "{line}branches .* 16 paths"),
        (lambda x: x * int.__neg__(x.shape[1]), "{line}fails with a nativenn.Length"),
        (lambda x: ops.leaky_relu(x, 1 / x.shape[1]), "axis 1 of 'input' cannot stay free"),
        (lambda x: x.reshape(2, 20), "the batch axis .* takes no other length"),
        (lambda x: x + TABLE[:5], "axis 1 .* takes no other length"),
    ],
)
def test_a_refusal_names_the_line_and_leaves_the_old_file(function, message, path):
    path.write_bytes(b"old")
    with pytest.raises(ValueError, match=message.format(line=line_of(function))):
        export(nn.Model(Applying(function), (5, 4)), path, dynamic_axes=FREE)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


def test_weights_that_fix_an_axis(path):
    model = nn.Model([nn.Flatten(), nn.Linear(2)], (5, 4))
    with pytest.raises(ValueError, match=r"axis 1 .* no other length: layer '1' \(Linear\)"):
        export(model, path, dynamic_axes=FREE)
    assert_exports(model, path, [normal(3, 5, 4)])


def test_only_axes_that_must_be_equal_share_a_name(path):
    def forward(attend, *, x, gate, memory):
        return attend(x * gate, memory)

    inputs = dict.fromkeys(["x", "gate", "memory"], (5, 4))
    model = nn.Model(Applying(forward, nn.MultiheadAttention(2)), inputs)
    batch = {"x": normal(2, 3, 4), "gate": -normal(2, 3, 4), "memory": normal(2, 9, 4)}
    assert_exports(model, path, [batch], {name: [1] for name in inputs})
    names = [port.shape[1] for port in ort.InferenceSession(str(path)).get_inputs()]
    assert names == ["x_1", "x_1", "memory_1"]


@pytest.mark.parametrize("batch", [1, 2, 3])
def test_an_imported_graph_with_a_fixed_batch(batch, path):
    def around(node):
        path.write_bytes(from_text(f"(float[{batch}, 4] x) => (float[{batch}, 4] y) {{ {node} }}"))
        return nn.Model([load_module(path), nn.Linear(2)], 4)

    assert_exports(around("y = Softmax <axis = 1> (x)"), path, [normal(6, 4), normal(batch, 4)])
    with pytest.raises(ValueError, match=r"the batch axis cannot stay free.* may mix them"):
        export(around("y = Softmax <axis = 0> (x)"), path)


def test_an_imported_graph_whose_trace_fixes_a_length(path, tmp_path):
    text = """(float[T, N, 4] x) => (float[T, 1, N, 3] y) {
        y = RNN <hidden_size = 3> (x, w, r)
    }"""
    (tmp_path / "body.onnx").write_bytes(from_text(text, w=normal(1, 3, 4), r=normal(1, 3, 3)))

    def forward(x, body):
        y = body(ops.swapaxes(x, 0, 1))
        return ops.swapaxes(y[:, 0], 0, 1) / y.shape[0]

    model = nn.Model(Applying(forward, load_module(tmp_path / "body.onnx")), (5, 4))
    assert_exports(model, path, sequences(1, 5, 8), FREE)


def test_an_imported_graph_that_branches_on_a_length(path):
    text = """(float[N, T, 4] x) => (float[N, L, 4] y) {
        steps = Shape <start = 1, end = 2> (x)
        is_short = Less(steps, four)
        y = If (is_short) <
            then_branch = twice () => (float[N, L, 4] a) { a = Concat <axis = 1> (x, x) },
            else_branch = once () => (float[N, L, 4] b) { b = Neg(x) }
        >
    }"""
    path.write_bytes(from_text(text, four=np.array([4])))
    module = Applying(lambda x, body: (y := body(x)) / y.shape[1], load_module(path))
    assert_exports(nn.Model(module, (5, 4)), path, sequences(2, 5, 8), FREE)


@pytest.mark.parametrize(
    ("make", "free", "shapes"),
    [
        (
            lambda: models.gpt(50, width=8, depth=1, heads=2, length=64),
            [1],
            [(n,) for n in range(9, 16)],
        ),
        (
            lambda: nn.Model([nn.Conv2d(2, 3), nn.GlobalAvgPool()], (1, 8, 8)),
            [3],
            [(1, 8, n) for n in range(9, 16)],
        ),
    ],
)
def test_a_file_loads_with_its_lengths_free(make, free, shapes, path, monkeypatch):
    export(make(), path, dynamic_axes={"input": free})
    again, traces = load(path), []
    predicting = again._network.predicting
    monkeypatch.setattr(
        again._network, "predicting", lambda *a, **k: traces.append(0) or predicting(*a, **k)
    )
    for shape in shapes:
        x = np.ones((2, *shape), "int64" if len(shape) == 1 else "float32")
        assert_alike(again.predict(x), theirs(path, {"input": x}))
    assert 1 <= len(traces) <= 2
