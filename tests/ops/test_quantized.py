"""Known answers of the formats of weights, and of the operations with fewer bits."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nativenn.traits._formats import (
    FORMATS,
    pack_integers,
    pack_weight,
    packed_shapes,
    quantize_weight,
    unpack_weight,
    widen_weight,
)

KINDS = [*((name, False) for name in FORMATS), ("int8", True)]
UNIT = np.float32([1, 0])


def rounded(w, format, by_filter=False):
    return widen_weight(*quantize_weight(w, format, by_filter=by_filter), format, w.shape[-1])


def packed(w, format, by_filter=False):
    return pack_weight(*quantize_weight(w, format, by_filter=by_filter), format)


@pytest.mark.parametrize(("format", "by_filter"), KINDS)
@pytest.mark.parametrize("shape", [(19, 70), (5, 3, 2, 33), (16, 32), (0, 5), (3, 0), (700, 100)])
def test_a_weight_comes_back_from_its_packed_form(format, by_filter, shape):
    w = np.random.default_rng(0).standard_normal(shape, np.float32)
    stored = quantize_weight(w, format, by_filter=by_filter)
    both = pack_weight(*stored, format)
    assert tuple(getattr(t, "shape", None) for t in both) == packed_shapes(format, shape, by_filter)
    for back, original in zip(unpack_weight(*both, format, shape), stored, strict=True):
        assert_array_equal(back, original, strict=True)
    error = np.linalg.norm(widen_weight(*stored, format, shape[-1]) - w)
    most = {"bfloat16": 0.002, "float16": 0.00025, "int8": 0.008, "int4": 0.083}[format]
    assert error <= most * np.linalg.norm(w)


def test_bfloat16_rounds_ties_to_even_and_keeps_what_is_not_finite():
    w = np.float32([[1 + 2**-8, 1 + 3 * 2**-8, -np.inf, np.nan]])
    assert_array_equal(rounded(w, "bfloat16"), [[1, 1 + 2**-6, -np.inf, np.nan]])


def test_int4_holds_its_first_term_in_the_low_half_of_a_byte():
    values, scales = quantize_weight(np.float32([[-4, 3.5, 0.5]]), "int4")
    assert (values.tolist(), scales.tolist()) == ([[0xF0, 0x89, *[0x88] * 14]], [[0.5]])


@pytest.mark.parametrize("format", FORMATS)
def test_zeros_stay_zeros(format):
    assert_array_equal(rounded(np.zeros((2, 40), "float32"), format), 0)


@pytest.mark.parametrize(
    ("format", "value", "words"),
    [("float16", 7e4, "too large"), ("int8", np.nan, "NaN"), ("int4", np.inf, "infinite")],
)
def test_a_weight_that_a_format_cannot_hold_is_refused(format, value, words):
    with pytest.raises(ValueError, match=words):
        quantize_weight(np.float32([[1, value]]), format)


@pytest.mark.parametrize(("format", "by_filter"), KINDS)
def test_lookup_and_product_agree_with_the_widened_weight(backend, format, by_filter):
    w = np.random.default_rng(1).standard_normal((19, 45), np.float32)
    weight, wide = packed(w, format, by_filter), rounded(w, format, by_filter)
    rows = backend.quantized_take(*weight, np.array([18, 0, 7]), format=format, shape=w.shape)
    assert_array_equal(rows, wide[[18, 0, 7]], strict=True)
    x = 126 * np.eye(45, dtype="float32")[[0, 5, 44]]
    y = backend.quantized_linear(x, *weight, format=format, filters=19)
    np.testing.assert_allclose(y, x @ wide.T, rtol=2e-7)


def test_every_float16_is_widened_exactly(backend):
    bits = np.arange(2**16, dtype="uint16").reshape(32, -1)
    weight = pack_weight(bits, None, "float16")
    rows = backend.quantized_take(*weight, np.arange(32), format="float16", shape=bits.shape)
    assert_array_equal(rows, bits.view("float16"))


@pytest.mark.parametrize(("by_row", "small"), [(False, 0.25), (True, 0)])
def test_inputs_have_a_scale_for_each_block_or_row_and_ties_go_to_even(backend, by_row, small):
    x = np.zeros((1, 33), "float32")
    x[0, :5], x[0, 32] = (126, -0.5, 1.5, 2.5, 0.5), 0.25
    weight = pack_weight(np.eye(33, dtype="int8"), np.ones((33, 1), "float32"), "int8")
    y = backend.quantized_linear(x, *weight, format="int8", filters=33, by_row=by_row)
    assert y[0, [0, 1, 2, 3, 4, 32]].tolist() == [126, 0, 2, 2, 0, small]


@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize("weight", [127, -128])
def test_the_sum_of_two_neighbours_is_a_peak_too(backend, by_row, weight):
    x = np.zeros((2, 64), "float32")
    x[0], x[1, :3] = 63, (200, 52, 3)
    packed = pack_weight(np.full((1, 64), weight, "int8"), np.ones((1, 1), "float32"), "int8")
    y = backend.quantized_linear(x, *packed, format="int8", filters=1, by_row=by_row)
    assert y.ravel().tolist() == [64 * 63 * weight, (200 + 52 + 4) * weight]


@pytest.mark.parametrize(("format", "by_filter"), KINDS)
def test_a_sample_never_depends_on_its_batch_and_keeps_its_nan(backend, format, by_filter):
    rng = np.random.default_rng(2)
    weight = packed(rng.standard_normal((3, 2, 2, 5)), format, by_filter)
    options = {"format": format, "filters": 3, "by_row": by_filter, "clip": (0, 6)}
    x = rng.standard_normal((3, 2, 2, 5), np.float32)
    x[0], x[1, 1, 0, 2] = 1e6 * x[0], np.nan
    y = backend.quantized_conv2d(x, *weight, **options)
    assert np.isnan(y[1]).all()
    assert_array_equal(y[2:], backend.quantized_conv2d(x[2:], *weight, **options))
    assert np.isfinite(y[::2]).all()


def test_by_row_needs_a_scale_for_each_filter(backend):
    x = np.ones((1, 64), "float32")
    with pytest.raises(ValueError, match="one scale for each filter"):
        backend.quantized_linear(x, *packed(x, "int8"), format="int8", filters=1, by_row=True)


@pytest.mark.parametrize(("weight", "expected"), [(127, 129540), (-128, -130560)])
def test_products_of_bytes_never_saturate(backend, weight, expected):
    x, w = np.full((1, 4), 255, "uint8"), pack_integers(np.full((1, 4), weight, "int8"))
    assert backend.integer_linear(x, UNIT, *w, None, dtype="int32").tolist() == [[expected]]


@pytest.mark.parametrize("zero", [0, 40, 128, 255])
def test_sums_are_exact_for_each_level_in_one_to_four_places(backend, zero):
    # The rest of each row is at the zero point: few inputs are large, as in a network.
    places = np.zeros((4, 60), bool)
    places[0, 0] = places[1, :2] = places[2, [0, 1, 4]] = places[3, -12:] = True
    x = np.where(places, np.arange(256)[:, None, None], zero).astype("uint8")
    w = np.uint8([[255] * 60, [255, 255, 0, 0] * 15, [0, 255] * 30])
    sums = backend.integer_linear(x, np.float32([1, zero]), *pack_integers(w), None, dtype="int32")
    assert_array_equal(sums, (x.astype(int) - zero) @ w.T.astype(int))


@pytest.mark.parametrize("x_type", ["uint8", "int8"])
@pytest.mark.parametrize("w_type", ["uint8", "int8"])
def test_sums_take_off_both_zero_points(backend, x_type, w_type):
    rng = np.random.default_rng(3)
    x = rng.integers(256, size=(3, 37)).astype(x_type)
    w, zeros = (rng.integers(256, size=shape).astype(w_type) for shape in [(18, 37), 18])
    weight = pack_integers(w, zeros, bias=np.arange(18))
    sums = backend.integer_linear(x, np.float32([1, 9]), *weight, None, dtype="int32")
    assert_array_equal(sums, (x.astype(int) - 9) @ (w.T.astype(int) - zeros) + np.arange(18))


def test_convolution_pads_with_the_zero_point(backend):
    x, w = np.full((1, 1, 1, 1), 7, "uint8"), pack_integers(np.ones((1, 1, 3, 1), "uint8"))
    options = {"kernel_size": (1, 3), "padding": (0, 1), "dtype": "int32"}
    assert backend.integer_conv2d(x, np.float32([1, 5]), *w, None, **options).item() == 2


def test_bytes_are_rounded_to_even_and_saturate(backend):
    x = np.float32([0.5, 1.5, 2.5, -0.5, 300, -np.inf, np.nan])
    assert backend.requantize(x, dtype="int8").tolist() == [0, 2, 2, 0, 127, -128, 0]
    odd_zero = backend.requantize(x, out_quantizer=(1, 3), dtype="uint8")
    assert odd_zero.tolist() == [3, 5, 5, 3, 255, 0, 3]
    assert backend.requantize(odd_zero[:3], x_quantizer=(0.5, 4)).tolist() == [-0.5, 0.5, 0.5]


def test_a_dynamic_range_holds_zero(backend):
    x = np.float32([1, 2, 5.1, np.nan])
    scale, zero = backend.dynamic_quantizer(x).tolist()
    assert (scale, zero) == (pytest.approx(0.02), 0)
    assert backend.requantize(x, out_quantizer=(scale, 0), dtype="uint8")[:3].tolist() == [
        50,
        100,
        255,
    ]
    assert backend.dynamic_quantizer(np.float32([-51, 204])).tolist() == [1, 51]
    assert backend.dynamic_quantizer(np.zeros(3, "float32")).tolist() == [1, 0]
