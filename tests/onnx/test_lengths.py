"""A file is planned a few times, and then gives ONNX Runtime's results at any length."""

import random
import re
import tracemalloc
import warnings

import numpy as np
import pytest

from nativenn._lengths import LengthScope
from nativenn.onnx import InferenceSession, _runner, load
from nativenn.onnx._operators import context
from nativenn.onnx._operators.length_arrays import held_by
from tests.bounds import assert_exact
from tests.onnx.support import assert_alike, from_text, normal, ort, saved

LENGTHS = [9, 12, *range(4, 40), 97, 13]
# The first shape has a plan of its own, and the next one serves all the others.
TWO_PLANS = 2

TENSORS = {f"i{n}".replace("-", "_"): np.array(n) for n in range(-7, 8)}
TENSORS |= {f"v{n}".replace("-", "_"): np.array([n]) for n in range(-3, 8)}
FLOATS = {"tenth": 0.1, "third": 1 / 3, "half": 0.5, "one": 1, "two": 2, "ten": 10}
TENSORS |= {name: np.array(number, "f4") for name, number in FLOATS.items()}
TENSORS |= {"end": np.array([2**63 - 1]), "table": normal(128), "few": normal(20)}
TENSORS |= {"twice": np.array([1, 1, 2], "f4"), "odd": np.array([1, 1, 0.7], "f4")}
TENSORS |= {"filters": normal(2, 2, 3), "region": np.array([0, 0, 0.1, 1, 1, 1.2345], "f4")}


def runtime(model):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model if isinstance(model, bytes) else str(model), options)


def assert_alike_on(model, feeds):
    ours, theirs = InferenceSession(model), runtime(model)
    for feed in feeds:
        assert_alike(ours.run(None, feed), theirs.run(None, feed))


def of_length(nodes, outputs="y"):
    """Return a graph of ``x`` whose nodes have its shape, and its last length ``n`` and ``f``."""
    start = "s = Shape(x) n = Gather(s, i2) v = Unsqueeze(n, v0) f = Cast <to = 1> (n)"
    return from_text(f"(float[1, 2, N] x) => ({outputs}) {{ {start} {nodes} }}", **TENSORS)


def signals(lengths=LENGTHS):
    return [{"x": normal(1, 2, n)} for n in lengths]


# Each makes `m`, a number that follows from the length.
ARITHMETIC = [
    "a = Mul(n, i3) b = Sub(a, i5) c = Add(b, n) m = Div(c, i7)",
    "a = Neg(n) b = Div(a, i3) m = Abs(b)",
    "b = Div(n, i_3) m = Neg(b)",
    "a = Neg(n) m = Mod(a, i5)",
    "a = Neg(n) b = Mod <fmod = 1> (a, i5) m = Add(b, i7)",
    "a = Mul(i7, i3) b = Min(n, a) m = Max(b, i7, i2)",
    "a = Mul(i7, i3) m = Clip(n, i7, a)",
    "m = ReduceProd <keepdims = 0> (s)",
    "m = ReduceSum <keepdims = 0> (s, v0)",
    "a = Concat <axis = 0> (s, v7) m = ReduceMax <keepdims = 0> (a)",
    "m = Size(x)",
    "a = Pow(n, i3) m = Div(a, n)",
    "a = Cast <to = 6> (n) b = Mul(a, a) m = Cast <to = 7> (b)",
    "a = Mul(f, tenth) b = Mul(a, ten) c = Ceil(b) m = Cast <to = 7> (c)",
    "a = Mul(f, tenth) b = Ceil(a) m = CastLike(b, n)",
    "a = Mul(f, third) b = Floor(a) m = Cast <to = 7> (b)",
    "a = Div(one, f) b = Mul(a, f) c = Mul(b, f) m = Cast <to = 7> (c)",
    "a = Sqrt(f) b = Pow(a, two) m = Cast <to = 7> (b)",
    "a = Pow(f, half) b = Reciprocal(a) c = Div(f, b) m = Cast <to = 7> (c)",
    "a = Mul(f, third) b = Neg(a) c = Cast <to = 7> (b) m = Neg(c)",
    "a = Cast <to = 11> (n) b = Cast <to = 11> (tenth) c = Mul(a, b) m = Cast <to = 7> (c)",
    "a = Less(n, i7) b = Cast <to = 7> (a) m = Add(b, n)",
    "a = GreaterOrEqual(n, i7) b = Greater(i5, n) c = Or(a, b) m = Cast <to = 7> (c)",
    "a = Sub(n, i7) b = Cast <to = 9> (a) m = Cast <to = 7> (b)",
    "a = Equal(s, v_1) b = Where(a, v1, s) m = Gather(b, i_1)",
    # PyTorch's quotient that rounds down
    """q = Div(n, i3) a = Less(n, i0) b = Less(i3, i0) c = Xor(a, b) r = Mod(n, i3)
    e = Equal(r, i0) g = Not(e) h = And(c, g) k = Sub(q, i1) m = Where(h, k, q)""",
    "a, b, c = Split <num_outputs = 3> (s) m = Squeeze(c)",
    "a = Tile(s, v2) b = Slice(a, v_1, v0, v0, v_2) m = Gather(b, i0)",
    "a = Unsqueeze(v0, v0) b = ScatterND(s, a, v) m = Gather(b, i0)",
    """a = Concat <axis = 0> (s, v) b = Concat <axis = 0> (v2, v2) c = Reshape(a, b)
    d = Transpose(c) e = Reshape(d, v_1) m = Gather(e, i1)""",
]


@pytest.mark.parametrize("nodes", ARITHMETIC)
def test_arithmetic_on_a_shape_is_a_formula(nodes, traces):
    assert_alike_on(of_length(f"{nodes} y = Range(i0, m, i1)"), signals())
    assert len(traces) == TWO_PLANS


def random_arithmetic(choose):
    """Return some nodes, each of which may read the length and the results before it."""
    values = {"int": ["n", "i3", "i_2"], "float": ["f", "tenth", "third"], "bool": ["b"]}
    # No divisor is 0, and nothing overflows, so that the two runtimes must agree.
    forms = [
        *(("int", f"{op}(int, int)") for op in ("Add", "Sub", "Min", "Max")),
        *(("int", f"{op}(int, {b})") for op in ("Div", "Mod", "Mul") for b in ("n", "i_2")),
        *(("float", f"{op}(float, float)") for op in ("Add", "Sub", "Min", "Max")),
        *(("float", f"{op}(float, {b})") for op in ("Div", "Mul") for b in ("f", "third")),
        *(("float", f"{op}(float)") for op in ("Floor", "Ceil", "Neg")),
        *(("bool", f"{op}({x}, {x})") for op in ("Less", "Equal") for x in ("int", "float")),
        ("float", "Cast <to = 1> (int)"),
        ("int", "Cast <to = 7> (float)"),
        ("int", "Where(bool, int, int)"),
    ]
    nodes = ["b = Less(n, i7)"]
    for i in range(7):
        kind, form = choose(forms)
        call = re.sub("int|float|bool", lambda found: choose(values[found[0]][-4:]), form)
        nodes.append(f"t{i} = {call}")
        values[kind].append(f"t{i}")
    return nodes


@pytest.mark.parametrize("seed", range(40))
def test_random_arithmetic_has_the_bits_of_the_files_types(seed):
    chance = random.Random(seed)
    nodes = random_arithmetic(chance.choice)
    model = of_length(" ".join(nodes), ", ".join(node.split()[0] for node in nodes))
    ours, theirs = InferenceSession(model), runtime(model)
    for feed in signals([*chance.sample(range(1, 300), 15), 1, 7, 10]):
        for y, expected in zip(ours.run(None, feed), theirs.run(None, feed), strict=True):
            assert y.dtype == expected.dtype
            assert y == expected


PADS = "p = Concat <axis = 0> (v0, v0, v3, v0, v0, v2)"
FREE_PADS = "q = Mod(v, v2) r = Add(q, v2) p = Concat <axis = 0> (v0, v0, v1, v0, v0, r)"
SIZES = "a = Mul(v, v2) b = Add(a, v1) z = Concat <axis = 0> (v1, v2, b)"
SQUARE = "z = Concat <axis = 0> (v, v)"
USES = [
    "y = Identity(s)",
    "a = Sqrt(f) y = Div(x, a)",
    "a = Less(few, f) y = Where(a, few, f)",
    "z = Concat <axis = 0> (v, v_1) y = Reshape(x, z)",
    f"{SQUARE} y = Expand(one, z)",
    f"{SQUARE} y = Expand(n, z)",
    "y = ConstantOfShape <value = int32[1] {7}> (s)",
    "y = Range(n, i_3, i_2)",
    "y = Range(half, f, two)",
    "z = Concat <axis = 0> (v1, v, v2) y = Tile(x, z)",
    f"{SQUARE} a = Expand(one, z) y = Trilu(a, i1)",
    f"{SQUARE} a = Expand(one, z) k = Div(n, i_3) y = Trilu <upper = 0> (a, k)",
    "y = Slice(table, v0, v)",
    "y = Slice(few, v2, v)",
    "a = Div(v, v2) y = Slice(x, a, end, v2)",
    "a = Sub(v7, v) y = Slice(x, a, v_3, v2, v2)",
    "a = Neg(end) y = Slice(x, v7, a, v2, v_2)",
    "a = Sub(n, i2) y = Gather <axis = 2> (x, a)",
    "a = Sub(v, v3) z = Concat <axis = 0> (a, v3) y, b = Split <axis = 2> (x, z)",
    "a, y = Split <axis = 2, num_outputs = 2> (x)",
    *(
        f'{pads} y = Pad <mode = "{mode}"> (x, p)'
        for pads in (PADS, FREE_PADS)
        for mode in ("constant", "edge", "reflect", "wrap")
    ),
    f"{PADS} y = Pad(x, p, two)",
    "p = Concat <axis = 0> (v0, v0, v_2, v0, v0, v1) y = Pad(x, p)",
    "y = Resize(x, , twice)",
    "y = Resize(x, , odd)",
    'y = Resize <coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"> (x,,twice)',
    'y = Resize <mode = "linear"> (x, , twice)',
    'y = Resize <mode = "linear", antialias = 1> (x, , odd)',
    'y = Resize <mode = "linear", coordinate_transformation_mode = "asymmetric"> (x, , odd)',
    f'{SIZES} y = Resize <mode = "linear"> (x, , , z)',
    f"""{SIZES} y = Resize <mode = "linear", coordinate_transformation_mode = "align_corners">
    (x, , , z)""",
    f"""{SIZES} y = Resize <mode = "linear", coordinate_transformation_mode = "tf_crop_and_resize">
    (x, region, , z)""",
    """a = Range(i0, n, i2) b = Unsqueeze(a, v1) c = Transpose <perm = [2, 0, 1]> (x)
    d = Gather(c, a) e = Neg(d) y = ScatterND(c, b, e)""",
    "a = Range(i0, n, i1) b = Concat <axis = 0> (v0, v1) y = OneHot(a, n, b)",
    "a = Div(v, v2) y, b = TopK(x, a)",
    'y = Conv <auto_pad = "SAME_LOWER", strides = [2]> (x, filters)',
    'y = ConvTranspose <auto_pad = "SAME_UPPER", strides = [2]> (x, filters)',
    "y = MaxPool <kernel_shape = [3], strides = [2], ceil_mode = 1> (x)",
    "y = GlobalAveragePool(x)",
    "y = CumSum <exclusive = 1, reverse = 1> (x, i2)",
    "y = ArgMax <axis = 2, select_last_index = 1> (x)",
    'y = Einsum <equation = "bci,bcj->ij"> (x, x)',
]


@pytest.mark.parametrize("nodes", USES)
def test_an_operator_keeps_its_lengths_free(nodes, traces):
    assert_alike_on(of_length(nodes), signals())
    assert len(traces) == TWO_PLANS


def test_a_branch_on_a_shape_costs_one_more_plan(traces):
    branches = """then_branch = t () => (a) { a = Concat <axis = 2> (x, x) },
        else_branch = e () => (b) { b = Neg(x) }"""
    nodes = f"r = Mod(n, i2) c = Equal(r, i0) y = If <{branches}> (c)"
    assert_alike_on(of_length(nodes), signals())
    assert len(traces) == TWO_PLANS + 1


@pytest.mark.parametrize(
    "nodes",
    [
        "a = Log(f) m = Cast <to = 7> (a)",
        "a = Mul(f, half) b = Round(a) m = Cast <to = 7> (b)",
        "a = Mul(n, n) b = Cast <to = 2> (a) m = Cast <to = 7> (b)",
        "a = Range(i0, n, i1) m = ReduceSum <keepdims = 0> (a)",
        "a = Sub(f, ten) b = Div(one, a) c = Min(b, f) m = Cast <to = 7> (c)",
    ],
)
def test_what_has_no_formula_is_still_right(nodes):
    assert_alike_on(of_length(f"{nodes} y = Range(i_3, m, i1)"), signals(range(8, 24)))


def test_lengths_zero_and_one():
    nodes = f"{SQUARE} a = Expand(one, z) b = Trilu(a) y = MatMul(x, b)"
    assert_alike_on(of_length(nodes), signals([3, 5, 1, 0, 2, 1, 7, 0]))


def test_a_formula_rounds_as_float32_does(rng):
    scope = LengthScope([3, 7])
    rounded = held_by(np.dtype("f4"), scope.axes[0] / scope.axes[1])
    # Odd numbers of 25 bits lie halfway between two floats.
    ties = [(2**24 + 2 * n + 1, 2**k) for n in range(50) for k in (0, 30)]
    for a, b in [*rng.integers(1, 10**6, (2000, 2)).tolist(), *ties]:
        assert scope.evaluate([a, b])[rounded._index] == float(np.float32(a / b))


def test_the_limits_hold_at_a_length_that_was_never_traced(monkeypatch):
    monkeypatch.setattr(context, "ELEMENTS", 10_000)
    monkeypatch.setattr(context, "GROWTH", 1)
    one = InferenceSession(of_length(f"{SQUARE} y = Expand(one, z)"))
    chain = " ".join(f"a{i + 1} = Neg(a{i})" for i in range(15))
    many = InferenceSession(of_length(f"{SQUARE} a0 = Expand(one, z) {chain} y = Abs(a15)"))
    for session, too_long in (one, 101), (many, 70):
        for feed in signals([5, 6, too_long - 2]):
            session.run(None, feed)
        with pytest.raises(ValueError, match="too large"):
            session.run(None, *signals([too_long]))


def test_reflecting_clips_of_many_lengths_keeps_nothing_for_each():
    session = InferenceSession(of_length(f'{PADS} y = Pad <mode = "reflect"> (x, p)'))
    longest = normal(1, 2, 100_000)
    for n in (99_999, 100_000):
        session.run(None, {"x": longest[..., :n]})
    tracemalloc.start()
    for n in range(70_000, 100_000, 600):
        session.run(None, {"x": longest[..., :n]})
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < longest.nbytes


def test_axes_of_one_name_may_still_differ():
    model = from_text("(float[N] a, float[N] b) => (y) { y = Concat <axis = 0> (a, b) }")
    pairs = [(2, 2), (3, 3), (4, 4), (4, 5), (6, 2), (7, 7)]
    assert_alike_on(model, [{"a": normal(m), "b": normal(n, seed=1)} for m, n in pairs])


def test_borrowed_inputs_are_read_anew_and_never_written_or_returned(monkeypatch, backend):
    monkeypatch.setattr(_runner, "_LARGE", 4)
    text = "(float[N, 3] x) => (y, z) { a = Relu(x) y = Neg(a) z = Identity(x) }"
    session = InferenceSession(from_text(text), backend=backend)
    for x in normal(4, 3), normal(5, 3), normal(5, 3, seed=1), normal(3, 5).T, normal(10, 3)[::2]:
        before = x.copy()
        x.flags.writeable = False
        y, z = session.run(None, {"x": x})
        assert_exact(y, -np.maximum(before, 0))
        assert_exact(z, before)
        assert_exact(x, before)
        assert not np.shares_memory(z, x)


def test_an_imported_model_trains_on_new_lengths_without_a_trace(tmp_path, traces):
    nodes = f'{PADS} a = Pad <mode = "reflect"> (x, p) b = Conv(a, filters) y = Div(b, f)'
    path = saved(tmp_path, of_length(nodes))

    def gradients(model, x):
        y = model.forward(x, training=True)
        return model.backward(normal(*y.shape), input_grad=True), model.gradients()["filters"]

    expected = [gradients(load(path), feed["x"]) for feed in signals(range(5, 11))]
    traces.clear()
    model = load(path)
    for feed, wanted in zip(signals(range(5, 11)), expected, strict=True):
        assert_alike(gradients(model, feed["x"]), wanted)
    assert len(traces) == TWO_PLANS


def test_a_fixed_batch_becomes_free_in_a_model(tmp_path, traces):
    text = "(float[1, 2, N] x) => (y) { a = Conv(x, filters) y = Reshape(a, flat) }"
    path = saved(tmp_path, from_text(text, filters=normal(2, 2, 3), flat=np.array([1, -1])))
    model, theirs = load(path), runtime(path)
    for step, (count, n) in enumerate(zip(range(2, 20), range(30, 4, -1), strict=False)):
        if step == 2:
            traces.clear()
        x = normal(count, 2, n)
        rows = [theirs.run(None, {"x": row[None]})[0] for row in x]
        assert_alike(model.predict(x), np.concatenate(rows))
    assert not traces


def test_a_fixed_batch_stays_free_only_as_far_as_its_branches_agree(tmp_path):
    branches = "then_branch = t () => (a) { a = Relu(x) }, else_branch = e () => (b) { b = Neg(x) }"
    text = f"""(float[1, 3] x) => (y) {{
        s = Shape(x) n = Gather(s, i0) c = Less(n, i6) y = If <{branches}> (c) }}"""
    model = load(saved(tmp_path, from_text(text, **TENSORS)))
    for count in (2, 3, 4, 5, 6, 7, 9, 8, 1):
        assert_exact(model.predict(normal(count, 3)), np.maximum(normal(count, 3), 0))


def decoder(t):
    """One layer of Llama's kind: an RMS norm, rotary positions, and heads that share keys."""

    class Decoder(t.nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.qkv = t.nn.Embedding(20, 16), t.nn.Linear(16, 32)

        def forward(self, ids, keys, values):
            (batch, new), past = ids.shape, keys.shape[2]
            x = self.table(ids)
            x = x * t.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)
            q, k, v = self.qkv(x).view(batch, new, 8, 4).transpose(1, 2).split([4, 2, 2], 1)
            places = t.arange(past, past + new)
            angles = places[:, None] * t.tensor([1, 0.1, 1, 0.1])
            q, k = (h * angles.cos() + h.roll(2, -1) * angles.sin() for h in (q, k))
            keys, values = t.cat([keys, k], 2), t.cat([values, v], 2)
            k, v = (h[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for h in (keys, values))
            mask = t.arange(past + new) <= places[:, None]
            return t.nn.functional.scaled_dot_product_attention(q, k, v, mask), keys, values

    return Decoder().eval()


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_decoder_with_its_keys_and_values(torch, dynamo, tmp_path, traces, rng):
    path, free = tmp_path / "m.onnx", {"ids": [0, 1], "keys": [0, 2], "values": [0, 2]}
    options = {"dynamic_axes": free}
    if dynamo:
        pytest.importorskip("onnxscript")
        axes = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in free.values()]
        options = {"dynamic_shapes": axes}
    given = torch.ones(2, 3, dtype=torch.int64), torch.ones(2, 2, 5, 4), torch.ones(2, 2, 5, 4)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        options |= {"input_names": [*free], "dynamo": dynamo, "verbose": False}
        torch.onnx.export(decoder(torch), given, path, **options)
    ours, theirs = InferenceSession(path), runtime(path)
    for prompt in (5, 9, 3, 12):
        keys = values = np.zeros((1, 2, 0, 4), "f4")
        for new in (prompt, *[1] * 20):
            feed = {"ids": rng.integers(20, size=(1, new)), "keys": keys, "values": values}
            _, keys, values = results = ours.run(None, feed)
            assert_alike(results, theirs.run(None, feed))
    # At most the first prompt, the other prompts, and the tokens after them.
    assert len(traces) <= 3
    graph = ours._runner.model._network.predicting(((1, 1), keys.shape, keys.shape)).memory.graph
    (attention,) = [node for node in graph if node.op.name == "attention"]
    assert attention.inputs[1].size == 2 * (keys.shape[2] + 1) * 4
    assert "rms_norm" in {node.op.name for node in graph}
