"""Operators that round, saturate or take odd settings, and half precision through an export."""

from itertools import product

import numpy as np
import pytest

from nativenn import nn
from nativenn.onnx import InferenceSession, export, load
from tests.bounds import PRINTED, assert_exact, assert_within
from tests.onnx.support import (
    assert_alike,
    from_text,
    normal,
    one_node,
    onnx,
    ort,
    run_node,
    saved,
    theirs,
)


def f32(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        ("uint8", [0, 0, 0, 58, 197, 255, 255, 255]),
        ("int8", [-128, -128, -128, -70, 69, 127, 127, 127]),
    ],
)
def test_a_cubic_resize_of_bytes_saturates(dtype, expected):
    limits = np.iinfo(dtype)
    x = np.array([[limits.min, limits.min, limits.max, limits.max]], dtype)
    (y,) = run_node("Resize", [x, None, f32(1, 2)], mode="cubic", antialias=1)
    assert_exact(y[0], expected)


@pytest.mark.parametrize("dtype", ["uint8", "int32"])
@pytest.mark.parametrize(("mode", "antialias"), [("linear", 0), ("linear", 1), ("cubic", 1)])
def test_a_resize_rounds_integers_as_onnx_runtime_does(dtype, mode, antialias, rng):
    x = rng.choice([0, 3, 100, 255], (1, 2, 6, 8)).astype(dtype)
    # These weights are exact in binary, so that no tie hangs on a runtime's rounding.
    for scales in product([0.5, 2], [0.5, 1, 2]):
        settings = {"mode": mode, "antialias": antialias}
        model, feed = one_node("Resize", [x, None, f32(1, 1, *scales)], **settings)
        assert_alike(InferenceSession(model).run(None, feed), theirs(model, feed))


@pytest.mark.parametrize(("dtype", "value"), [("uint8", 255), ("int32", 1 - 2**31), ("int64", 77)])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_a_resize_keeps_flat_integers_and_saturates_its_fill(dtype, value, mode):
    x = np.full((3, 7), value, dtype)
    assert_exact(run_node("Resize", [x, None, None, [7, 9]], mode=mode)[0], np.full((7, 9), value))
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": -1e30}
    (y,) = run_node("Resize", [x, f32(0, 0, 1, 2), None, [3, 2]], mode=mode, **crop)
    assert_exact(y, [[value, np.iinfo(dtype).min]] * 3)


def test_celu_with_a_negative_alpha():
    assert_within(run_node("Celu", [f32(-1, 1)], alpha=-1.0)[0], [-1.718282, 1], PRINTED)
    assert_exact(run_node("Celu", [f32(3e38)], alpha=0.5)[0], f32(3e38))


@pytest.mark.parametrize("alpha", [-2.0, 0.25, 30.0])
@pytest.mark.parametrize(
    "op", ["Celu", "Elu", "HardSigmoid", "LeakyRelu", "Selu", "ThresholdedRelu"]
)
def test_activations_with_odd_attributes(op, alpha):
    model, feed = one_node(op, [f32(-3, -1, -1e-3, 0, 0.25, 1, 40)], alpha=alpha)
    assert_alike(InferenceSession(model).run(None, feed), theirs(model, feed))


def test_top_k_takes_nan_for_the_largest_and_keeps_the_order_of_ties():
    x = f32(1, np.nan, np.inf, 2, 2)
    assert_exact(run_node("TopK", [x, [4]], outputs=2)[1], [1, 2, 3, 4])
    assert_exact(run_node("TopK", [x, [5]], outputs=2, largest=0)[1], [0, 3, 4, 2, 1])


@pytest.mark.parametrize("op", ["ReduceL2", "ReduceLogSumExp", "ReduceMean"])
def test_a_reduction_keeps_the_digits_of_an_integer(op):
    assert_exact(run_node(op, [np.array([2**24 + 1], "i4")])[0], [2**24 + 1])


@pytest.mark.parametrize(
    ("code", "x", "expected"),
    [
        (10, f32(1 + 2**-11, 1 + 3 * 2**-11, 65520, 2**-25), [1, 1 + 2**-9, np.inf, 0]),
        (10, np.array([1 + 2**-11 + 2**-40]), [1 + 2**-10]),
        (10, np.array([2049, 70000]), [2048, np.inf]),
        (16, f32(1 + 2**-8, 3.4e38, 3 * 2**-134, 2**-134, np.nan), [1, np.inf, 2**-132, 0, np.nan]),
        (16, np.array([1 + 2**-8 + 2**-40, 1e39]), [1 + 2**-7, np.inf]),
    ],
)
def test_a_cast_to_half_precision_rounds_once(code, x, expected):
    given = {"f": "float" if x.itemsize == 4 else "double", "i": "int64"}[x.dtype.kind]
    text = f"({given}[N] x) => (float[N] y) {{ h = Cast <to = {code}> (x) y = Cast <to = 1> (h) }}"
    assert_exact(InferenceSession(from_text(text)).run(None, {"x": x})[0], expected)


@pytest.mark.parametrize(
    ("like", "rounds"),
    [
        ("like = Identity(half)", True),
        ("like = Identity(stored)", True),
        ("like = Constant <value = float16 {0}> ()", True),
        ("like = Cast <to = 10> (x)", True),
        ("c = CastLike(x, half) like = Neg(c)", True),
        ("c = Less(x, x) like = Where(c, half, half)", True),
        ("s = Shape(x) like = ConstantOfShape <value = float16[1] {0}> (s)", True),
        ("a, like = Split <num_outputs = 2> (half)", True),
        ("like = Cast <to = 1> (half)", False),
        ("like = CastLike(half, x)", False),
    ],
)
def test_cast_like_rounds_to_half_precision(like, rounds, tmp_path):
    text = f"""(float[2] x, float16[2] half) => (float[2] y) {{
        {like} h = CastLike(x, like) y = Cast <to = 1> (h)
    }}"""
    data = from_text(text, stored=np.ones(2, "f2"))
    feed = {"x": f32(0.1, 70000), "half": np.ones(2, "f2")}
    with np.errstate(over="ignore"):
        expected = feed["x"].astype("f2" if rounds else "f4")
    export(load(saved(tmp_path, data)), again := tmp_path / "again.onnx")
    onnx.checker.check_model(again, full_check=True)
    for source in (data, again):
        assert_exact(InferenceSession(source).run(None, feed)[0], expected)


def signature(path):
    graph = onnx.load(path).graph
    stored = {tensor.name: tensor.data_type for tensor in graph.initializer}
    return [str(value) for value in (*graph.input, *graph.output)], stored


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_a_half_precision_file_keeps_its_types(half, tmp_path):
    code = getattr(onnx.TensorProto, half.upper())
    text = f"""(float16[N, 2] x) => (float16[N, 2] y, float16[N, 2] n, float[N, 2] z) {{
        h = Cast <to = {code}> (x) p = MatMul(h, w) s = Add(p, one)
        y = Cast <to = 10> (s) n = Neg(y) z = Cast <to = 1> (p)
    }}"""
    file = onnx.load_from_string(from_text(text))
    file.graph.initializer.append(onnx.helper.make_tensor("w", code, [2, 2], [1.5, -2, 0.25, 3]))
    file.graph.initializer.append(onnx.helper.make_tensor("one", code, [], [1]))
    path, again = saved(tmp_path, file.SerializeToString()), tmp_path / "again.onnx"
    load(path).save(tmp_path / "model.safetensors")
    model = nn.load(tmp_path / "model.safetensors")
    export(model, again)
    onnx.checker.check_model(again, full_check=True)
    assert signature(again) == signature(path)
    assert_exact(load(again).predict([[2, 4]])["y"], [[5, 9]])
    if half == "float16":
        feed = {"x": np.array([[2, 4]], "f2")}
        assert_alike(theirs(again, feed), theirs(path, feed))
    # Training adds digits, which the file must keep.
    model.load_state_dict({"w": normal(2, 2)})
    export(model, again)
    assert signature(again)[0] == signature(path)[0]
    assert_exact(load(again).state_dict()["w"], normal(2, 2))


def test_an_input_with_an_initializer_can_still_be_fed_after_an_export(tmp_path):
    text = "(float[N, 2] x, float[2] gain) => (float[N, 2] y) { y = Mul(x, gain) }"
    export(load(saved(tmp_path, from_text(text, gain=f32(2, 3)))), again := tmp_path / "again.onnx")
    session, x = ort.InferenceSession(str(again)), np.ones((1, 2), "f4")
    assert_exact(session.run(None, {"x": x})[0], [[2, 3]])
    assert_exact(session.run(None, {"x": x, "gain": f32(5, 7)})[0], [[5, 7]])
