"""Known answers, older opsets, and options that ONNX's own cases leave out."""

from itertools import product

import numpy as np
import pytest

from nativenn.onnx import InferenceSession, export, load
from tests.bounds import PRINTED, assert_exact, assert_within
from tests.onnx.support import (
    assert_alike,
    assert_runs_alike,
    from_text,
    normal,
    one_node,
    onnx,
    run_node,
    saved,
    theirs,
)


def f32(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize(
    ("start", "end", "expected"),
    [(-1, -(2**63), [40, 30, 20, 10]), (3, 0, [40, 30, 20]), (0, 4, []), (-9, -(2**63), [10])],
)
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_a_slice_goes_backwards(start, end, expected, dtype):
    (y,) = run_node("Slice", [np.array([10, 20, 30, 40], dtype), [start], [end], [0], [-1]])
    assert_exact(y, expected)


@pytest.mark.parametrize(("opset", "expected"), [(11, 0.25), (13, 0.5)])
def test_softmax_took_all_later_axes_before_opset_13(opset, expected):
    (y,) = run_node("Softmax", [np.zeros((1, 2, 2), "f4")], opset, axis=1)
    assert_exact(y, np.full((1, 2, 2), expected))


def test_resize_keeps_its_scale():
    x = f32(0, 10, 20)[None, None]
    (scaled,) = run_node("Resize", [x, None, f32(1, 1, 1.5)], mode="linear")
    (sized,) = run_node("Resize", [x, None, None, [1, 1, 4]], mode="linear")
    assert_within(scaled[0, 0], [0, 5, 11.66667, 18.33333], 10 * PRINTED)
    assert_exact(sized[0, 0], [0, 6.25, 13.75, 20])


@pytest.mark.parametrize(
    ("opset", "scale", "expected"),
    [(18, f32(1, 2), [-1, 1, -2, 2]), (21, f32(1, 2, 3, 4), [-1, 2, -3, 4])],
)
def test_group_norm_had_a_scale_for_each_group(opset, scale, expected):
    inputs = [f32(1, 3, 10, 30).reshape(1, 4, 1), scale, 0 * scale]
    (y,) = run_node("GroupNormalization", inputs, opset, num_groups=2, epsilon=0.0)
    assert_within(y.ravel(), expected, PRINTED)


@pytest.mark.parametrize(
    ("before", "expected"), [(1, [0.161855, 0.231573]), (0, [0.165122, 0.286108])]
)
def test_a_gru_resets_on_either_side(before, expected):
    weight, bias = np.full((1, 3, 1), 0.5, "f4"), np.full((1, 6), 0.5, "f4")
    inputs = [f32(1, -1).reshape(2, 1, 1), weight, weight, bias]
    (y,) = run_node("GRU", inputs, hidden_size=1, linear_before_reset=before)
    assert_within(y.ravel(), expected, PRINTED)


def test_rounding_is_exact_at_halves_and_beyond_the_last_fraction(dtype):
    big = 2.0 ** np.finfo(dtype).nmant
    x = np.array([0.5, 1.5, 2.5, 0.49999997, big - 0.5, big + 1, 1e30, np.inf, np.nan], dtype)
    x = np.concatenate([x, -x])
    for op, function in {"Round": np.rint, "Floor": np.floor, "Ceil": np.ceil}.items():
        assert_exact(run_node(op, [x])[0], function(x))


IMAGES = normal(2, 4, 5, 7)
OLDER = [
    ("Clip", [IMAGES], 9, 1, {"min": -0.5, "max": 0.25}),
    ("Clip", [IMAGES], 9, 1, {"max": 0.25}),
    ("Dropout", [IMAGES], 10, 1, {"ratio": 0.3}),
    ("LogSoftmax", [IMAGES], 11, 1, {}),
    ("Softmax", [IMAGES], 9, 1, {"axis": 2}),
    ("Pad", [IMAGES], 10, 1, {"pads": [0, 0, 1, -1, 0, 0, 2, 3], "value": 1.5}),
    ("Pad", [IMAGES], 10, 1, {"pads": [0, 0, 1, 2, 0, 0, 2, 3], "mode": "reflect"}),
    ("ReduceSum", [IMAGES], 11, 1, {"axes": [1, -1], "keepdims": 0}),
    ("ReduceMean", [IMAGES], 17, 1, {"axes": [2]}),
    ("ReduceMax", [IMAGES], 13, 1, {}),
    ("Resize", [IMAGES, f32(1, 1, 0.6, 1.7)], 10, 1, {}),
    ("Resize", [IMAGES, f32(1, 1, 0.6, 1.7)], 10, 1, {"mode": "linear"}),
    ("Upsample", [IMAGES, f32(1, 1, 2, 1.5)], 9, 1, {}),
    ("Upsample", [IMAGES, f32(1, 1, 2, 3)], 9, 1, {"mode": "linear"}),
    ("Scatter", [IMAGES[0, 0], np.array([[1, 0, 4]]), f32(7, 8, 9)[None]], 9, 1, {}),
    ("Slice", [IMAGES], 9, 1, {"starts": [1, -3], "ends": [100, -1], "axes": [1, 3]}),
    ("Slice", [IMAGES], 9, 1, {"starts": [1], "ends": [2]}),
    ("Split", [IMAGES], 11, 2, {"axis": 2, "split": [2, 3]}),
    ("Split", [IMAGES], 13, 2, {"axis": 1}),
    ("Squeeze", [IMAGES[:1, :1]], 11, 1, {"axes": [1]}),
    ("Squeeze", [IMAGES[:1, :1]], 11, 1, {}),
    ("TopK", [IMAGES], 9, 2, {"k": 3}),
    ("Unsqueeze", [IMAGES], 11, 1, {"axes": [-1, 0]}),
]


@pytest.mark.parametrize(("op", "inputs", "opset", "outputs", "attributes"), OLDER)
def test_older_opsets_run_and_export(op, inputs, opset, outputs, attributes, tmp_path):
    model, feed = one_node(op, inputs, opset, outputs, **attributes)
    expected = theirs(model, feed)
    assert_alike(InferenceSession(model).run(None, feed), expected)
    typed = onnx.load_from_string(model)
    for value, y in zip(typed.graph.output, expected, strict=True):
        code = onnx.helper.np_dtype_to_tensor_dtype(y.dtype)
        value.CopyFrom(onnx.helper.make_tensor_value_info(value.name, code, y.shape))
    export(load(saved(tmp_path, typed.SerializeToString())), path := tmp_path / "again.onnx")
    onnx.checker.check_model(path, full_check=True)
    assert_alike(theirs(path, feed), expected)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    "placing", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
)
def test_resize(mode, placing):
    targets = [
        [f32(1, 1, 2, 2)],
        [f32(1, 1, 0.7, 1.3)],
        [None, [2, 4, 9, 3]],
        [None, [2, 4, 5, 20]],
    ]
    for target, rounding in product(targets, ["floor", "round_prefer_floor", "ceil"]):
        options = {"coordinate_transformation_mode": placing, "nearest_mode": rounding}
        assert_runs_alike(*one_node("Resize", [IMAGES, None, *target], mode=mode, **options))


@pytest.mark.parametrize("auto_pad", ["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("strides", [(1, 1), (2, 3)])
def test_windows(auto_pad, strides):
    window = {"auto_pad": auto_pad, "strides": strides}
    window |= {"pads": (1, 0, 0, 2)} if auto_pad == "NOTSET" else {}
    filters, bias = normal(4, 2, 2, 3), normal(4)
    for op in ("Conv", "ConvTranspose"):
        assert_runs_alike(*one_node(op, [IMAGES, filters, bias], group=2, **window))
    for ceil_mode in (0, 1) if auto_pad == "NOTSET" else (0,):
        pooling = {"kernel_shape": (2, 3), "ceil_mode": ceil_mode, **window}
        assert_runs_alike(*one_node("MaxPool", [IMAGES], **pooling))
        for counted in (0, 1):
            assert_runs_alike(
                *one_node("AveragePool", [IMAGES], count_include_pad=counted, **pooling)
            )


@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("LSTM", {}),
        ("LSTM", {"clip": 0.5}),
        ("LSTM", {"input_forget": 1}),
        ("LSTM", {"activations": ["Sigmoid", "Relu", "Tanh"] * 2}),
        ("GRU", {}),
        ("GRU", {"linear_before_reset": 1}),
        ("GRU", {"linear_before_reset": 1, "clip": 0.5}),
        ("RNN", {"activations": ["Relu", "Tanh"]}),
    ],
)
def test_recurrent_operators_in_both_directions_with_lengths(op, options):
    rows, states = {"LSTM": (12, 2), "GRU": (9, 1), "RNN": (3, 1)}[op]
    weights = [normal(2, rows, 4), normal(2, rows, 3), normal(2, 2 * rows)]
    first = [normal(2, 3, 3, seed=i) for i in range(states)]
    inputs = [normal(5, 3, 4), *weights, np.array([5, 2, 0], "i4"), *first]
    settings = {"direction": "bidirectional", "hidden_size": 3, **options}
    assert_runs_alike(*one_node(op, inputs, outputs=1 + states, **settings))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("i,j,ij->", [(3,), (4,), (3, 4)]),
        ("aab,bC", [(3, 3, 2), (2, 4)]),
    ],
)
def test_einsum(equation, shapes):
    operands = [normal(*shape) for shape in shapes]
    expected = np.asarray(np.einsum(equation, *operands))
    assert_alike(run_node("Einsum", operands, equation=equation), expected)


BRANCHING = """(float[N] x, int64 mode) => (float[M] y) {
    one = Constant <value_int = 1> ()
    first = Equal(mode, one)
    y = If(first) <
        then_branch = a () => (float[M] t) { t = Concat <axis = 0> (x, x) },
        else_branch = b () => (float[M] t) { t = Neg(x) }
    >
}"""


def test_an_integer_input_chooses_a_branch_on_each_call(tmp_path):
    session, model = InferenceSession(data := from_text(BRANCHING)), load(saved(tmp_path, data))
    export(model, path := tmp_path / "again.onnx")
    for mode, expected in [(1, [1, 2, 1, 2]), (0, [-1, -2])] * 2:
        feed = {"x": f32(1, 2), "mode": np.array(mode)}
        for y in (session.run(None, feed)[0], model.predict(feed), theirs(path, feed)[0]):
            assert_exact(y, expected)


def test_floats_choose_between_branches():
    text = """(float[N] x) => (float[M] y) {{
        zero = Constant <value_float = 0.0> ()
        total = ReduceSum <keepdims = 0> (x)
        positive = Greater(total, zero)
        y = If(positive) <
            then_branch = a () => (float[M] t) {{ t = {} }},
            else_branch = b () => (float[M] t) {{ t = Neg(x) }}
        >
    }}"""
    session = InferenceSession(from_text(text.format("Add(x, x)")))
    assert_exact(session.run(None, {"x": f32(1, 2)})[0], [2, 4])
    assert_exact(session.run(None, {"x": f32(1, -2)})[0], [-1, 2])
    session = InferenceSession(from_text(text.format("Concat <axis = 0> (x, x)")))
    assert_exact(session.run(None, {"x": f32(1, 2)})[0], [1, 2, 1, 2])
    assert_exact(session.run(None, {"x": f32(1, -2)})[0], [-1, 2])


def test_a_shape_may_pass_through_floats_and_operators_that_have_no_quick_way():
    model = from_text("""(float[N] x) => (float[M] y) {
        n = Shape(x)
        length = Cast <to = 1> (n)
        log = Log(length)
        whole = Floor(log)
        end = Cast <to = 7> (whole)
        start = Constant <value_ints = [0]> ()
        y = Slice(x, start, end)
    }""")
    for length in (3, 30):
        assert_runs_alike(model, {"x": normal(length)})


@pytest.mark.parametrize("code", [10, 16])
def test_half_weights_are_widened_and_a_cast_to_them_rounds(code, tmp_path):
    model = onnx.load_from_string(
        from_text(f"""(float[N, 2] x) => (float[N, 2] y, float[N, 2] z) {{
            wide = Cast <to = 1> (w)
            y = Mul(x, wide)
            half = Cast <to = {code}> (x)
            z = Cast <to = 1> (half)
        }}""")
    )
    model.graph.initializer.append(onnx.helper.make_tensor("w", code, [2], [1.5, -0.25]))
    imported = load(saved(tmp_path, model.SerializeToString()))
    assert imported.state_dict()["w"].dtype == np.float32
    export(imported, path := tmp_path / "again.onnx")
    for each in (imported, load(path)):
        found = each.predict(f32(1 + 2**-12, 4)[None])
        assert_exact(found["y"], [[1.5 + 1.5 * 2**-12, -1]])
        assert_exact(found["z"], [[1, 4]])


@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize("opset", [10, 16])
def test_roi_align_with_boxes_that_leave_the_image(opset, ratio):
    corners = 12 + 9 * normal(40, 2)
    boxes = np.concatenate([corners, corners + 15 * abs(normal(40, 2, seed=1))], 1)
    inputs = [normal(2, 3, 9, 13), boxes, np.arange(40) % 2]
    settings = {"output_height": 3, "output_width": 4, "spatial_scale": 0.5}
    assert_runs_alike(*one_node("RoiAlign", inputs, opset, sampling_ratio=ratio, **settings))


@pytest.mark.parametrize(
    ("op", "inputs", "opset", "outputs", "attributes"),
    [
        ("GridSample", [normal(1, 2, 4, 5), normal(1, 3, 3, 2)], 16, 1, {"mode": "bicubic"}),
        ("Hardmax", [normal(2, 3, 4)], 11, 1, {}),
        ("HammingWindow", [np.array(7)], 17, 1, {"periodic": 0}),
        ("DFT", [normal(2, 6, 3, 1), np.array(8)], 17, 1, {"onesided": 1}),
        ("STFT", [normal(2, 50, 1), np.array(5), normal(20), np.array(20)], 17, 1, {}),
        ("ReverseSequence", [normal(4, 3, 2), np.array([4, 1, 3])], 17, 1, {}),
        ("MaxPool", [normal(2, 3, 5, 6)], 17, 2, {"kernel_shape": [2, 3], "pads": [1, 0, 0, 1]}),
        ("MaxPool", [normal(2, 2, 3, 4, 5)], 17, 2, {"kernel_shape": [2] * 3, "storage_order": 1}),
        ("LpPool", [normal(1, 2, 9)], 18, 1, {"kernel_shape": [4], "strides": [3], "ceil_mode": 1}),
    ],
)
def test_forms_that_onnxs_own_cases_leave_out(op, inputs, opset, outputs, attributes):
    assert_runs_alike(*one_node(op, inputs, opset, outputs, **attributes))


def test_random_draws_have_their_distributions():
    """Each mean is of 40,000 draws, whose standard error is under a fifth of the bound."""
    count, chances = 40_000, np.array([0.2, 0.5, 0.3], np.float32)
    (y,) = run_node("RandomNormal", [], shape=[count], mean=2.0, scale=0.5, seed=1.0)
    assert_within([y.mean(), y.std()], [2, 0.5], 0.015)
    (y,) = run_node("RandomUniform", [], shape=[count], low=-1.0, high=0.5)
    assert_within([y.min(), y.mean(), y.max()], [-1, -0.25, 0.5], 0.015)
    (y,) = run_node("Bernoulli", [np.tile(chances, (count, 1))])
    assert_within(y.mean(0), chances, 0.015)
    (y,) = run_node("Multinomial", [np.log(chances)[None] + 3], sample_size=count)
    assert_within(np.bincount(y[0]) / count, chances, 0.015)


def test_a_cast_from_half_precision_to_itself_does_not_round():
    text = """(float16[1] x) => (float[1] y) {
        a = Mul(x, x) b = Cast <to = 10> (a) y = Cast <to = 1> (b) }"""
    (y,) = InferenceSession(from_text(text)).run(None, {"x": np.array([1 + 2**-10], np.float16)})
    assert_exact(y, [(1 + 2**-10) ** 2])
