"""A scale or a shift moves into the weights before it only where the result stays the same."""

import numpy as np
import pytest

from nativenn.onnx import InferenceSession
from tests.bounds import assert_exact
from tests.onnx.support import assert_alike, from_text, normal
from tests.onnx.test_patterns import unoptimised

PRODUCTS = {
    "Conv(x, w)": ((1, 16, 6, 6), (16, 16, 3, 3)),
    "MatMul(x, w)": ((8, 64), (64, 64)),
    "Gemm <transB = 1> (x, w)": ((8, 64), (64, 64)),
}


def compared(product, rest, size, **tensors):
    x_shape, w_shape = PRODUCTS[product]
    text = f"(float{list(x_shape)} x) => (y) {{ p = {product} {rest} }}"
    # Eighths sum exactly, in whatever order a runtime takes them.
    x, w = ((normal(*shape) * 8).round() / 8 for shape in (x_shape, w_shape))
    data = from_text(text, w=w, **{name: np.array(a, "f4") for name, a in tensors.items()})
    feed = {"x": x * np.float32(size)}
    return InferenceSession(data).run(None, feed)[0], unoptimised(data, feed)[0]


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize(
    ("rest", "number", "size"),
    [
        ("y = Mul(p, k)", 3e38, 2**-10),
        ("y = Div(p, k)", 1e-38, 2**-10),
        ("y = Mul(p, k)", 1e-44, 2**99),
    ],
)
def test_an_extreme_scale(product, rest, number, size):
    assert_alike(*compared(product, rest, size, k=number))


def test_a_batch_norm_with_an_extreme_scale():
    rest = "y = BatchNormalization(p, scale, zeros, zeros, ones)"
    vectors = {"scale": [3e38] * 16, "zeros": [0] * 16, "ones": [1] * 16}
    assert_alike(*compared("Conv(x, w)", rest, 2**-10, **vectors))


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("rest", ["s = Add(p, k) y = Sub(s, k)", "s = Add(p, k) y = Add(s, minus)"])
def test_adding_and_subtracting_a_large_number_rounds(product, rest):
    y, expected = compared(product, rest, 1, k=12582912, minus=-12582912)
    assert_exact(y, expected)
    assert_exact(y, np.rint(y))
