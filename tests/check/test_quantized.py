"""The checker's fixed cases catch the faults that quantised kernels are known for."""

import numpy as np
import pytest

from nativenn.backends.numpy import NumpyBackend, integer
from nativenn.check._cases._case import fixed_cases
from nativenn.traits._formats import separated
from tests.check.faults import base, first_problem


def changing(op, change):
    """Return a backend whose hook for ``op`` first passes its arguments through ``change``."""

    def hook(self, *args):
        getattr(base, f"_{op}")(*change(*args))

    return type(change.__name__, (NumpyBackend,), {f"_{op}": hook})()


def swapped_nibbles(*args):
    place = 1 if len(args) == 5 else 2
    w = args[place]
    return (
        *args[:place],
        (w << 4 | w >> 4) if "int4" in map(str, args[4:]) else w,
        *args[place + 1 :],
    )


def lost_ragged_block(out, x, *rest):
    x = x.copy()
    if x.shape[-1] > 32:
        x[..., x.shape[-1] // 32 * 32 :] = 0
    return out, x, *rest


def lost_input_zero_point(out, x, quantizer, *rest):
    return out, x, quantizer * np.array([1, 0], quantizer.dtype), *rest


def lost_weight_zero_points(out, x, quantizer, w, offsets, *rest):
    return out, x, quantizer, w, np.vstack([np.full_like(offsets[:1], 128), offsets[1:]]), *rest


def hidden_nan(out, x, *rest):
    return out, np.where(np.isnan(x), np.zeros_like(x), x), *rest


@pytest.mark.parametrize(
    ("op", "change"),
    [
        *((f"quantized_{op}", swapped_nibbles) for op in ("linear", "conv2d", "take")),
        *((f"{op}_linear", lost_ragged_block) for op in ("quantized", "integer")),
        *((f"integer_{op}", lost_input_zero_point) for op in ("linear", "conv2d")),
        *((f"integer_{op}", lost_weight_zero_points) for op in ("linear", "conv2d")),
        *((op, hidden_nan) for op in ("quantized_linear", "quantized_conv2d", "integer_linear")),
    ],
)
def test_a_changed_operand_is_caught(op, change):
    assert first_problem(changing(op, change), fixed_cases(op)) == "wrong values"


def patching(op, owner, name, replacement):
    """Return a backend that runs its hook for ``op`` with one helper replaced."""

    def hook(self, *args):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, replacement)
            getattr(base, f"_{op}")(*args)

    return type("Patched", (NumpyBackend,), {f"_{op}": hook})()


@pytest.mark.parametrize(
    "op", ["quantized_linear", "quantized_conv2d", "integer_linear", "integer_conv2d", "requantize"]
)
def test_rounding_ties_away_from_zero_is_caught(op):
    backend = patching(op, np, "rint", lambda x: np.trunc(x + np.copysign(0.5, x)).astype(x.dtype))
    assert first_problem(backend, fixed_cases(op)) == "wrong values"


def test_padding_with_a_zero_byte_is_caught():
    right = integer.patches
    backend = patching("integer_conv2d", integer, "patches", lambda *args: right(*args[:3]))
    assert first_problem(backend, fixed_cases("integer_conv2d")) == "wrong values"


def test_saturating_pairs_of_products_are_caught():
    right = integer._sums

    def saturating(out, x, zero, w, offsets, window):
        """As x86's older instruction: each two products of uint8 and int8 must fit in int16."""
        even = x.shape[-1] // 2 * 2
        weights = separated(w[0], out.shape[-1])[:, :even].astype(int) - 128
        products = (x[..., None, :even].astype(int) - np.iinfo(x.dtype).min) * weights
        pairs = products[..., ::2] + products[..., 1::2]
        lost = (pairs - pairs.clip(-32768, 32767)).sum(-1)
        return right(out, x, zero, w, offsets, window) - lost.astype("int32")

    backend = patching("integer_linear", integer, "_sums", saturating)
    assert first_problem(backend, fixed_cases("integer_linear")) == "wrong values"
