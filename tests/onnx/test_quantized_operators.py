"""Each quantising operator by itself, beside ONNX's reference and known answers."""

from functools import cache

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import nativenn
from nativenn.backends.numpy import NumpyBackend
from nativenn.onnx import InferenceSession
from nativenn.traits._kernel import HOOKS, TRAITS
from tests.bounds import assert_exact
from tests.onnx.support import assert_alike, from_text, normal, one_node, onnx, theirs

U8, I8 = np.uint8, np.int8


@cache
def without_the_quantised_traits():
    """Return a backend with the other traits, and NumPy's hooks for them."""
    left_out, source = ("IntegerProduct", "Quantized"), NumpyBackend()
    kept = [t for t in NumpyBackend.__mro__ if t in TRAITS and t.__name__ not in left_out]
    names = [name for name, hook in HOOKS.items() if hook.kernel.trait in kept]
    return type("Plain", tuple(kept), {n: staticmethod(getattr(source, n)) for n in names})()


def file_of(op, inputs, constant, **attributes):
    """Return one node and its feed. If ``constant``, the file holds all inputs but the first."""
    data, feed = one_node(op.rpartition(".")[2], inputs, **attributes)
    model = onnx.load_from_string(data)
    if "." in op:
        model.graph.node[0].domain = "com.microsoft"
        model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    if constant:
        for name in list(feed)[1:]:
            model.graph.initializer.append(onnx.numpy_helper.from_array(feed.pop(name), name))
        del model.graph.input[1:]
    return model.SerializeToString(), feed


def results(op, inputs, **attributes):
    """Yield the outputs with fed operands and with constant ones, on two backends."""
    for constant in False, True:
        model, feed = file_of(op, inputs, constant, **attributes)
        for backend in "native", without_the_quantised_traits():
            yield InferenceSession(model, backend=backend).run(None, feed)


def assert_gives(expected, op, *inputs, **attributes):
    for outputs in results(op, inputs, outputs=len(expected), **attributes):
        for y, wanted in zip(outputs, expected, strict=True):
            assert y.dtype == wanted.dtype
            assert_exact(y, wanted)


def assert_as_reference(op, *inputs, **attributes):
    model, feed = one_node(op, inputs, **attributes)
    assert_gives(ReferenceEvaluator(model).run(None, feed), op, *inputs, **attributes)


def levels(rng, dtype, *shape):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape).astype(dtype)


def powers_of_two(rng, low, *shape):
    """With such scales no product rounds, so every order of the steps gives the same."""
    return np.asarray(2.0 ** rng.integers(low, low + 2, shape), np.float32)


@pytest.mark.parametrize(("weight", "total"), [(127, 129540), (-128, -130560)])
def test_byte_products_do_not_saturate(weight, total):
    a, b = np.full((1, 4), 255, U8), np.full((4, 1), weight, I8)
    assert_gives([np.int32([[total]])], "MatMulInteger", a, b)


def test_ties_round_to_even():
    x = np.float32([0.5, 1.5, 2.5, -0.5, 300])
    assert_gives([I8([0, 2, 2, 0, 127])], "QuantizeLinear", x, np.float32(1), I8(0))


def test_infinities_saturate_and_nan_becomes_the_zero_point():
    x = np.float32([np.inf, -np.inf, np.nan, 1e30])
    assert_gives([U8([255, 0, 9, 255])], "QuantizeLinear", x, np.float32(0.5), U8(9))


def test_a_dynamic_range_includes_zero():
    op, scale = "DynamicQuantizeLinear", np.float32(5.1) / np.float32(255)
    assert_gives([U8([50, 100, 255]), scale, U8(0)], op, np.float32([1, 2, 5.1]))
    assert_gives([U8([0, 0]), np.float32(1), U8(0)], op, np.float32([0, 0]))


def test_padding_holds_the_zero_point():
    x, w = U8([[[7]]]), U8([[[1, 1, 1]]])
    assert_gives([np.int32([[[2]]])], "ConvInteger", x, w, U8(5), pads=[1, 1])


@pytest.mark.parametrize("x_type", [U8, I8])
@pytest.mark.parametrize("w_type", [U8, I8])
def test_matrix_products_are_exact(rng, x_type, w_type):
    a, b = levels(rng, x_type, 2, 5, 1027), levels(rng, w_type, 1027, 19)
    a_zero, b_zeros = levels(rng, x_type), levels(rng, w_type, 19)
    assert_as_reference("MatMulInteger", a, b, a_zero, b_zeros)
    assert_as_reference("MatMulInteger", a, levels(rng, w_type, 2, 1027, 3), a_zero)
    assert_as_reference("MatMulInteger", a[0, 0], b)
    a, b, scales = a[..., :70], b[:70], powers_of_two(rng, -8, 19)
    inputs = a, np.float32(0.25), a_zero, b, scales, b_zeros, np.float32(4), levels(rng, x_type)
    assert_as_reference("QLinearMatMul", *inputs)


def test_each_row_may_have_a_zero_point(rng):
    a, b, zeros = levels(rng, U8, 4, 4), levels(rng, I8, 4, 3), levels(rng, U8, 4)
    assert_gives([(a.astype(np.int32) - zeros[:, None]) @ b], "MatMulInteger", a, b, zeros)


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "settings"),
    [
        ((2, 3, 7, 6), (18, 3, 3, 2), {"pads": [1, 0, 2, 1], "strides": [2, 1]}),
        ((1, 6, 5, 5), (16, 3, 3, 3), {"group": 2, "dilations": [2, 1], "pads": [2, 1, 2, 1]}),
        ((2, 8, 5, 4), (8, 1, 3, 3), {"group": 8, "pads": [1, 1, 1, 1]}),
    ],
)
@pytest.mark.parametrize(("x_type", "w_type"), [(U8, I8), (I8, U8)])
def test_convolutions_are_exact(rng, x_shape, w_shape, settings, x_type, w_type):
    x, w, filters = levels(rng, x_type, *x_shape), levels(rng, w_type, *w_shape), w_shape[0]
    x_zero, w_zeros = levels(rng, x_type), levels(rng, w_type, filters)
    assert_as_reference("ConvInteger", x, w, x_zero, w_zeros, **settings)
    bias, scales = levels(rng, np.int16, filters).astype(np.int32), powers_of_two(rng, -8, filters)
    inputs = x, np.float32(0.25), x_zero, w, scales, w_zeros, np.float32(2), x_type(30), bias
    assert_as_reference("QLinearConv", *inputs, **settings)


@pytest.mark.parametrize("largest_bias", [0, 2**14, 2**23, 2**30])
def test_a_depthwise_convolution_scales_its_exact_sums(rng, largest_bias):
    x, w = levels(rng, U8, 1, 16, 64, 64), levels(rng, I8, 16, 1, 3, 3)
    bias = np.linspace(-largest_bias, largest_bias, 16).astype(np.int32)
    # Many sums fall on ties with this scale, which filters that had taken it in would miss.
    scale, one = np.float32(1 / 30) / np.float32(1 + largest_bias // 2**12), np.float32(1)
    (sums,) = next(results("ConvInteger", (x, w, U8(128)), group=16))
    steps = np.rint((sums + bias[:, None, None]).astype(np.float32) * scale)
    inputs = x, one, U8(128), w, scale, I8(0), one, U8(128), bias
    assert_gives([np.clip(steps + 128, 0, 255).astype(U8)], "QLinearConv", *inputs, group=16)


@pytest.mark.parametrize("shape", [(2, 3, 9), (1, 2, 4, 3, 3)])
def test_lines_and_volumes_convolve_exactly(rng, shape):
    x, w = levels(rng, U8, *shape), levels(rng, I8, 5, shape[1], *[2] * (len(shape) - 2))
    assert_as_reference("ConvInteger", x, w, U8(77), I8(-3), pads=[1] * (2 * len(shape) - 4))


def nbits(rng, bits, block, zero, terms=100, filters=21):
    """Return the inputs and the attributes of a `MatMulNBits`."""
    blocks = -(-terms // block)
    b, scales = levels(rng, U8, filters, blocks, block * bits // 8), normal(filters, blocks)
    zeros = {
        "none": None,
        "packed": levels(rng, U8, filters, -(-blocks * bits // 8)),
        "float": normal(filters, blocks, seed=1) + 2 ** (bits - 1),
    }
    inputs = [normal(2, 3, terms), b, scales, zeros[zero], None, normal(filters)]
    return inputs, {"K": terms, "N": filters, "bits": bits, "block_size": block}


@pytest.mark.parametrize(
    ("bits", "block", "zero"),
    [
        (4, 32, "none"),
        (4, 64, "packed"),
        (4, 16, "packed"),
        (4, 32, "float"),
        (8, 32, "packed"),
        (8, 128, "none"),
        (2, 32, "none"),
    ],
)
def test_products_with_blocks_of_few_bits(rng, bits, block, zero):
    op, (inputs, attributes) = "ms.MatMulNBits", nbits(rng, bits, block, zero)
    expected = theirs(*file_of(op, inputs, True, **attributes))
    for outputs in results(op, inputs, **attributes):
        assert_alike(outputs, expected)


def test_accuracy_level_4_rounds_the_input_to_int8(rng):
    inputs, attributes = nbits(rng, 4, 32, "none")
    # A block whose peak is 126 has the scale 1, and whole numbers survive that.
    inputs[0] = np.rint(inputs[0] * 30).clip(-62, 62)
    inputs[0][..., ::32], inputs[0][..., 1::32] = 126, 0
    expected = theirs(*file_of("ms.MatMulNBits", inputs, True, **attributes))
    model, feed = file_of("ms.MatMulNBits", inputs, True, accuracy_level=4, **attributes)
    assert_alike(InferenceSession(model).run(None, feed), expected)
    feed["x0"] += np.float32(0.25) * (np.arange(feed["x0"].shape[-1]) % 32 > 1)
    (moved,) = InferenceSession(model).run(None, feed)
    assert_alike([moved], expected)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("has_zero", [False, True])
def test_rows_of_a_packed_table(rng, bits, has_zero):
    tensors = {"t": levels(rng, U8, 9, 12 * bits), "s": normal(9, 3)}
    if has_zero:
        tensors["z"] = levels(rng, U8, 9, -(-3 * bits // 8))
    text = f"""(int64[N, 2] i) => (float[N, 2, 96] y) {{
        y = com.microsoft.GatherBlockQuantized <bits={bits}, block_size=32>
            (t, i, s{", z" if has_zero else ""})
    }}"""
    model, feed = from_text(text, **tensors), {"i": np.array([[0, 8], [-1, 3]])}
    session = InferenceSession(model)
    assert_alike(session.run(None, feed), theirs(model, feed))
    assert not session.run(None, {"i": np.array([[9, -10]])})[0].any()


def around(rng, *shape):
    return levels(rng, U8, *shape), np.float32(rng.uniform(0.02, 0.04)), U8(rng.integers(99, 150))


def microsoft_cases():
    rng, y = np.random.default_rng(0), (np.float32(0.03), U8(120))
    x, other, chances = around(rng, 2, 4, 5, 3), around(rng, 2, 4, 5, 3), (np.float32(2**-8), U8(0))
    yield "QLinearAdd", (*x, *other, *y), {}
    yield "QLinearAdd", (*x, *around(rng, 3), *y), {}
    yield "QLinearMul", (*x, *other, *y), {}
    yield "QLinearGlobalAveragePool", (*x, *y), {"channels_last": 0}
    yield "QLinearGlobalAveragePool", (*x, *y), {"channels_last": 1}
    yield "QLinearAveragePool", (*x, *y), {"kernel_shape": [2, 2], "pads": [1, 0, 0, 1]}
    yield "QLinearSigmoid", (*x, *chances), {}
    yield "QLinearLeakyRelu", (*x, *y), {"alpha": 0.2}
    yield "QLinearConcat", (*y, *x, *other), {"axis": 1}
    yield "QLinearWhere", (x[0] % 2 == 0, *x, *other, *y), {}
    bias = levels(rng, np.int16, 6).astype(np.int32)
    gemm = *around(rng, 9, 4), *around(rng, 6, 9), bias, np.float32(0.3), U8(128)
    yield "QGemm", gemm, {"transA": 1, "transB": 1, "alpha": 0.5}


@pytest.mark.parametrize(("op", "inputs", "attributes"), list(microsoft_cases()))
def test_operators_on_bytes_differ_from_onnx_runtime_only_at_ties(op, inputs, attributes):
    (expected,) = theirs(*file_of(f"ms.{op}", inputs, True, **attributes))
    for (y,) in results(f"ms.{op}", inputs, **attributes):
        assert (y.shape, y.dtype) == (expected.shape, expected.dtype)
        assert np.abs(y.astype(int) - expected).max() <= 1
        assert np.mean(y != expected) < 0.02


def test_an_absent_zero_point_is_0():
    half = np.float32(0.5)
    assert_gives(
        [U8([4, 255])], "ms.QLinearAdd", U8([1, 200]), half, None, U8([3, 99]), half, None, half
    )


@pytest.mark.parametrize(
    ("op", "inputs", "message"),
    [
        ("QuantizeLinear", [normal(2, 3), normal(4)], r"must have shape \(3,\)"),
        ("DequantizeLinear", [U8([1]), np.float32(1), I8(0)], "zero point is int8"),
        ("DequantizeLinear", [normal(2), np.float32(1)], "must be integers"),
        ("MatMulInteger", [normal(2, 2), U8([[1], [1]])], "must be uint8 or int8"),
        ("MatMulInteger", [U8([[1, 1, 1]]), U8([[1], [1]])], "do not fit"),
        ("ConvInteger", [U8([[[1]]]), U8([[[1]]]), U8(0), U8([1, 2])], "1 filters"),
    ],
)
def test_bad_operands_are_named(op, inputs, message):
    model, feed = file_of(op, inputs, True)
    with pytest.raises(ValueError, match=f"{op}.*{message}"):
        InferenceSession(model).run(None, feed)


def test_a_cast_to_four_bits_is_refused():
    with pytest.raises(nativenn.Unsupported, match="Cast with to=22"):
        InferenceSession(one_node("Cast", [normal(2)], to=22)[0])
