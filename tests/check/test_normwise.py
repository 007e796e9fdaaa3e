"""The normwise bound lets honest transforms pass, and still catches faults in them."""

import numpy as np
import pytest

from nativenn.check import Case, CrossCheck, Mismatch, check_backend, check_case, list_cases
from tests.check.faults import first_problem
from tests.check.transforms import Fourier, Winograd
from tests.check.winograd import Tiled

PASSES = ["conv2d_forward", "conv2d_backward_input", "conv2d_backward_filter"]
QUICK = {"against": "numpy", "quick": True}


@pytest.mark.parametrize("backend", [pytest.param(Winograd, marks=pytest.mark.slow), Fourier])
def test_a_right_transform_is_told_of_the_bound_under_which_it_passes(backend):
    (failure,) = check_backend(backend, ops=PASSES[0], **QUICK).failures
    assert failure.problem == "wrong values"
    assert "looks like rounding" in str(failure)
    assert "--bound normwise" in str(failure)
    report = check_backend(backend, ops=PASSES, bound="normwise", **QUICK)
    assert report.ok, str(report)
    assert "normwise bound" in report.summary()


class RoundedMatrices(Tiled):
    def matrices(self, kernel):
        return [matrix.round(3) for matrix in super().matrices(kernel)]


class ThreeDigits(Winograd):
    tiles = RoundedMatrices()


class HalfPrecisionFilters(Winograd):
    def filters(self, w):
        return w.astype("float16").astype(w.dtype) if w.dtype == "float32" else w


class EvenPadding(Winograd):
    def pad(self, x, pairs):
        return super().pad(x, [pair[::-1] for pair in pairs])


class OldFilters(Winograd):
    def __init__(self):
        self.known = {}

    def filters(self, w):
        return self.known.setdefault((w.ctypes.data, w.shape), w.copy())


class LostBias(Fourier):
    def _bias_add(self, dst, bias, axis):
        super()._bias_add(dst, np.append(bias[:-1], 0)[: len(bias)].astype(bias.dtype), axis)


class WrapsRound(Fourier):
    def pad(self, x, pairs):
        return np.pad(x, [(0, 0), (0, 0), *pairs], "wrap")


class LostFrequency(Fourier):
    def spectrum(self, t, size):
        found = super().spectrum(t, size)
        found[..., 8:] = 0
        return found


class HiddenNan(Fourier):
    def correlate(self, x, w):
        return np.nan_to_num(super().correlate(x, w))


@pytest.mark.parametrize(
    "backend",
    [
        ThreeDigits,
        HalfPrecisionFilters,
        EvenPadding,
        OldFilters,
        LostBias,
        WrapsRound,
        LostFrequency,
        HiddenNan,
    ],
)
def test_a_fault_in_a_transform_is_caught(backend):
    cases = list_cases(PASSES[0], quick=True)
    assert first_problem(backend(), cases, normwise=True) == "wrong values"


def test_a_real_fault_is_not_put_down_to_rounding():
    (failure,) = check_backend(EvenPadding, ops=PASSES[0], **QUICK).failures
    assert failure.advice is None
    with pytest.raises(Mismatch, match="bound='normwise'"):  # in the line that reproduces it
        check_case(EvenPadding, failure.case, bound="normwise")


def test_other_checks_take_the_bound_too():
    sizes = {"batch": 1, "channels": 2, "size": (9, 9), "filters": 3, "kernel": 3}
    case = Case("conv2d_forward", sizes, values="integers")
    with pytest.raises(Mismatch, match="--bound normwise"):
        check_case(Fourier, case)
    with pytest.raises(Mismatch, match="--bound normwise"):
        CrossCheck(Fourier).conv2d_forward(**case.arguments())
    both = CrossCheck(Fourier, bound="normwise")
    both.conv2d_forward(**case.arguments())
    assert 0 < both.worst_share < 1
    assert 0 < check_case(Fourier, case, bound="normwise") < 1
    with pytest.raises(ValueError, match=r"'elementwise'.*'normwise'"):
        check_backend(bound="loose")


def test_the_bound_fits_volumes_and_channels_last():
    ops = ["conv3d_backward_input", "conv2d_nhwc", "winograd_conv2d_backward_filter"]
    report = check_backend("numpy", ops=ops, bound="normwise", against="native", quick=True)
    assert report.ok, str(report)
