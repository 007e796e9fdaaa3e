"""A graph runs in pieces only if it keeps its rows apart, and ordinary ones still do."""

import warnings

import numpy as np
import pytest

from nativenn import nn, optim
from nativenn.nn._model.prediction import prediction_replay
from nativenn.onnx import load, load_module
from tests.bounds import assert_within
from tests.onnx.support import OF_LARGEST, assert_alike, from_text, normal, saved, theirs
from tests.onnx.test_exporters import cnn, exported, recurrent, tokens, transformer

ROWS = 300
INTEGERS = {"zero": 0, "one": 1, "first": [0], "second": [1], "back": [-1], "end": [2**40]}
INTEGERS |= {"start": [-(2**40)], "few": [100], "limit": 100, "eight": [8], "four": [4]}
INTEGERS |= {"rows": [-1, 8], "halves": [-1, 4], "columns": [8, -1], "shift": [1, 0, -1, 0]}
INTEGERS |= {"sideways": [0, 1, 0, -1], "as_line": [0, 2], "both": [0, 1]}
TENSORS = {name: np.array(value) for name, value in INTEGERS.items()}
TENSORS |= {"table": normal(512, 8), "w": normal(8, 8), "filters": normal(8, 8, 3)}
TENSORS |= {"gates": normal(1, 32, 8) / 4, "cell": normal(1, 8, 8) / 4, "token": normal(1, 8)}
COUNT = "s = Shape(x) n = Gather(s, zero)"

MIXING = [
    "t = Transpose(x) p = MatMul(x, t) a = Softmax(p) y = MatMul(a, x)",
    "u = Unsqueeze(x, first) t = Transpose <perm = [0, 2, 1]> (u) p = MatMul(u, t) a = Softmax(p) "
    "o = MatMul(a, u) y = Squeeze(o, first)",
    "t = Transpose(x) g = MatMul(t, x) y = MatMul(x, g)",
    "y = Softmax <axis = 0> (x)",
    "y = LogSoftmax <axis = -2> (x)",
    "y = CumSum(x, zero)",
    "y = Trilu(x)",
    "y = LpNormalization <axis = 0> (x)",
    "y = ReduceMax(x, first)",
    "y = Identity(w)",
    "m = ReduceMean(x, first) y = Sub(x, m)",
    "y = Slice(x, back, start, first, back)",
    "y = Slice(x, first, few, first)",
    "h = Slice(x, first, second, first) y = Add(x, h)",
    "h = Gather(x, back) y = Add(x, h)",
    "y = Pad(x, shift)",
    "y = Concat <axis = 0> (x, x)",
    "i = ArgMax <axis = 1, keepdims = 0> (x) y = Gather(x, i)",
    "i = Less(x, token) j = Cast <to = 7> (i) y = GatherElements(x, j)",
    "s = Shape <end = 1> (x) y, i = TopK <axis = 0> (x, s)",
    "r = Reshape(x, columns) a = Softmax <axis = 0> (r) y = Reshape(a, rows)",
    "t = Transpose(x) y = Reshape(t, rows)",
    "t = Transpose(x) u = Unsqueeze(t, first) c = Conv <pads = [1, 1]> (u, filters) "
    "v = Squeeze(c, first) y = Transpose(v)",
    "u = Unsqueeze(x, second) o = RNN <hidden_size = 8> (u, cell, cell) y = Reshape(o, rows)",
    "u = Unsqueeze(x, second) o = LSTM <hidden_size = 8> (u, gates, gates) y = Reshape(o, rows)",
    "s = Shape <end = 1> (x) p = Slice(table, first, s) y = Add(x, p)",
    f"{COUNT} i = Range(zero, n, one) p = Gather(table, i) y = Add(x, p)",
    f"{COUNT} f = Cast <to = 1> (n) y = Div(x, f)",
    f"{COUNT} m = Sub(n, one) i = Range(zero, n, one) j = Sub(m, i) y = Gather(x, j)",
    f"{COUNT} i = Range(zero, n, one) j = Mod(i, eight) p = Mul(i, eight) k = Add(p, j) "
    "f = Reshape(x, back) y = Gather(f, k)",
    # This one differs only in the last piece.
    f"{COUNT} m = Min(n, limit) f = Cast <to = 1> (m) y = Div(x, f)",
    "s = Shape(x) o = Expand(token, s) c = CumSum(o, zero) y = Add(x, c)",
    f"{COUNT} c = Less(n, limit) y = If(c) <then_branch = a () => (t) {{ t = Neg(x) }}, "
    "else_branch = b () => (u) { u = Abs(x) }>",
]
APART = [
    "p = MatMul(x, w) y = Softmax(p)",
    "t = Transpose(x) p = MatMul(w, t) a = Softmax <axis = 0> (p) y = Transpose(a)",
    "r = Reshape(x, halves) a = Softmax(r) y = Reshape(a, rows)",
    "y = CumSum <reverse = 1> (x, one)",
    "y = Pad(x, sideways)",
    'y = Pad <mode = "wrap"> (x, sideways)',
    f"{COUNT} i = Range(zero, n, one) p = Mul(i, eight) k = Add(p, four) f = Reshape(x, back) "
    "y = Gather(f, k)",
    f"{COUNT} i = Range(zero, n, one) u = Unsqueeze(i, second) y = GatherND(x, u)",
    "y, i = TopK(x, four)",
    "i = Less(x, token) j = Cast <to = 7> (i) y = GatherElements <axis = 1> (x, j)",
    "i = ArgMax <axis = 1, keepdims = 0> (x) j = Mod(i, limit) y = Gather(table, j)",
    "s = Shape(x) o = Expand(token, s) y = Concat <axis = 1> (o, x)",
    "s = Shape(x) z = ConstantOfShape(s) y = Concat <axis = 1> (z, x)",
    "h = Cast <to = 10> (x) y = Cast <to = 1> (h)",
    'y = Einsum <equation = "bi,bj,ij->bi"> (x, x, w)',
    "u = Unsqueeze(x, first) o = RNN <hidden_size = 8> (u, cell, cell) y = Reshape(o, rows)",
    "u = Unsqueeze(x, first) o = LSTM <hidden_size = 8> (u, gates, gates) y = Reshape(o, rows)",
    "u = Unsqueeze(x, back) t = Transpose <perm = [0, 2, 1]> (u) p = MatMul(u, t) a = Softmax(p) "
    "y = MatMul(a, u)",
]


def graph(nodes, rows="seq"):
    return from_text(f"(float[{rows}, 8] x) => (y) {{ {nodes} }}", **TENSORS)


def predicted(model, x, monkeypatch, **options):
    """Return the outputs, and the most rows that ran at once."""
    counts = []

    def noting(network, workspace, shapes, features):
        counts.append(shapes[0][0])
        return prediction_replay(network, workspace, shapes, features)

    monkeypatch.setattr("nativenn.nn._model.prediction.prediction_replay", noting)
    return model.predict(x, **options), max(counts)


@pytest.mark.parametrize("nodes", MIXING + APART)
@pytest.mark.parametrize("batch_size", [None, 128])
def test_only_rows_that_stay_apart_are_cut(nodes, batch_size, tmp_path, monkeypatch):
    data, x = graph(nodes), normal(ROWS, 8)
    y, most = predicted(load(saved(tmp_path, data)), x, monkeypatch, batch_size=batch_size)
    assert_alike(y, theirs(data, {"x": x}))
    assert (most < ROWS) == (nodes in APART)


@pytest.mark.parametrize(
    ("nodes", "is_cut"),
    [
        ("u = Unsqueeze(x, second) y = Squeeze(u)", False),
        (f"{COUNT} c = Greater(n, one) f = Cast <to = 1> (c) y = Mul(x, f)", False),
        (MIXING[-1].replace("Less(n, limit)", "Equal(n, one)"), False),
        *((nodes, True) for nodes in APART),
    ],
)
def test_a_last_piece_of_one_row(nodes, is_cut, tmp_path, monkeypatch):
    data, x = graph(nodes), normal(257, 8)
    y, most = predicted(load(saved(tmp_path, data)), x, monkeypatch)
    assert_alike(y, theirs(data, {"x": x}))
    assert (most < len(x)) == is_cut


@pytest.mark.parametrize("seed", range(40))
def test_random_movements_around_one_softmax(seed, tmp_path, monkeypatch):
    """The graph is cut unless the softmax runs along the rows, wherever they have been moved."""
    rng = np.random.default_rng(seed)
    order = rng.permutation(4)
    spread = np.array([ROWS, 2, 2, 2])[order]
    joined = int(rng.integers(3))
    merged = [*spread[:joined], spread[joined] * spread[joined + 1], *spread[joined + 2 :]]
    axis = int(rng.integers(3))
    text = f"""(float[N, 2, 2, 2] x) => (y) {{
        t = Transpose <perm = {order.tolist()}> (x) m = Reshape(t, merged)
        a = Softmax <axis = {axis}> (m) s = Reshape(a, spread)
        y = Transpose <perm = {np.argsort(order).tolist()}> (s)
    }}"""
    shapes = {"merged": np.array(merged), "spread": spread}
    data = from_text(text, **{key: np.where(n >= ROWS, -1, n) for key, n in shapes.items()})
    x = normal(ROWS, 2, 2, 2)
    y, most = predicted(load(saved(tmp_path, data)), x, monkeypatch)
    assert_alike(y, theirs(data, {"x": x}))
    assert (most == ROWS) == (merged[axis] >= ROWS)


class Doubled(nn.Module):
    def __init__(self, body):
        self.body = body

    def forward(self, x):
        return 2 * self.body(x)


def test_a_graph_within_a_module_features_and_evaluation_are_not_cut_either(tmp_path):
    data, x = graph(MIXING[0]), normal(ROWS, 8)
    path, (expected,) = saved(tmp_path, data), theirs(data, {"x": x})
    assert_alike(nn.Model(Doubled(load_module(path)), 8).predict(x), 2 * expected)
    assert_alike(nn.Model([load_module(path)], 8).predict(x), expected)
    model = load(path)
    assert_alike(model.features(x, "y")["y"], expected)
    for size in (None, 32):
        trainer = nn.Trainer(model, nn.MSELoss(), optim.SGD(0.1))
        loss = trainer.evaluate(x, expected + 1, batch_size=size)["loss"]
        assert_within(loss, 1, OF_LARGEST)


def test_a_fixed_batch_is_filled_up_only_if_no_row_reads_another(tmp_path):
    x = normal(6, 8)
    mixing = load(saved(tmp_path, graph(MIXING[0], 4)))
    with pytest.raises(ValueError, match=r"takes 4 rows at a time .* a multiple of 4"):
        mixing.predict(x)
    assert_alike(mixing.predict(x[:4], batch_size=3), theirs(graph(MIXING[0], 4), {"x": x[:4]}))
    by_position = "p = Slice(table, first, four) y = Add(x, p)"
    y = load(saved(tmp_path, graph(by_position, 4))).predict(x)
    assert_alike(y, x + TENSORS["table"][[0, 1, 2, 3, 0, 1]])


@pytest.mark.parametrize(("batch", "count"), [(1, 257), (2, 258)])
def test_a_fixed_batch_that_cannot_be_freed_is_still_cut(batch, count, tmp_path, monkeypatch):
    data, x = graph("m = ReduceMean(x, both) y = Sub(x, m)", batch), normal(count, 8)
    model = nn.Model(Doubled(load_module(saved(tmp_path, data))), 8)
    y, most = predicted(model, x, monkeypatch)
    batches = x.reshape(-1, batch * 8)
    assert_alike(y, 2 * (batches - batches.mean(1, keepdims=True)).reshape(x.shape))
    assert most < count


@pytest.mark.parametrize(
    ("make", "dynamo"),
    [
        (cnn, False),
        (transformer, False),
        pytest.param(transformer, True, marks=pytest.mark.slow),
        (recurrent, False),
    ],
)
def test_pytorchs_networks_are_cut(torch, make, dynamo, tmp_path, monkeypatch):
    _, shapes = exported(torch, make, path := tmp_path / "m.onnx", dynamo)
    x = normal(ROWS, *shapes[0][1:])
    y, most = predicted(load(path), x, monkeypatch)
    assert_alike(y, theirs(path, {"x": x}))
    assert most < ROWS


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.slow
def test_pytorchs_encoder_is_cut_only_if_the_batch_comes_first(
    torch, batch_first, tmp_path, monkeypatch
):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first).eval()
    x, path = normal(ROWS, 3, 8), tmp_path / "m.onnx"
    free = [{0: torch.export.Dim.DYNAMIC}]
    pytest.importorskip("onnxscript")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(layer, (torch.ones(5, 3, 8),), path, dynamic_shapes=free, verbose=False)
    y, most = predicted(load(path), x, monkeypatch)
    assert_alike(y, theirs(path, {"src": x}))
    assert (most < ROWS) == batch_first


def test_minilm_is_cut_however_many_sentences_it_gets(download, rng):
    model = load(download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    for count, length in [(ROWS, 8), (257, 8), (1_000_002, 128)]:
        shapes = tuple((count, length) for _ in tokens(rng, 1, 1))
        assert model._network.can_split(shapes, 32, ())
