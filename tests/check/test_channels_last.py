"""The checker on the channels-last operations: its cases, and Winograd's bound from both sides."""

from functools import cache

import numpy as np
import pytest

from nativenn.check import CrossCheck, Mismatch, list_cases
from nativenn.check._running.runner import CaseRunner
from tests.check.channels_last_faults import CHANNELS_LAST_FAULTS, WINOGRAD
from tests.check.faults import base, first_problem
from tests.check.winograd import Tiled


@cache
def mixed_cases(op):
    """Return the cases in no order of size, so that a fault of wide layers shows early too."""
    return sorted((c for c in list_cases(op) if c.dtype == "float32"), key=lambda case: case.seed)


@pytest.mark.parametrize("name", CHANNELS_LAST_FAULTS)
def test_a_case_finds_the_fault(name):
    backend, op = CHANNELS_LAST_FAULTS[name]
    assert first_problem(backend(), mixed_cases(op)) == "wrong values"


class BothTiles(Tiled):
    def _variants(self):
        return {"2x2": Tiled(2), "4x4": Tiled(4)}


@pytest.mark.parametrize("op", WINOGRAD)
@pytest.mark.slow
def test_every_tile_passes_with_room_to_spare(op):
    runner = CaseRunner(BothTiles(), base)
    cases = [case for case in list_cases(op) if case.effort < 200_000]
    verdicts = [v for case in cases for v in list(runner.run(case, ["2x2", "4x4"]))[1:]]
    assert len(verdicts) == 2 * len(cases)
    assert [v.detail for v in verdicts if v.problem] == []
    assert 0.01 < max(v.share for v in verdicts) < 0.5


@pytest.mark.parametrize("kernel", [3, 5])
def test_the_worst_inputs_use_a_fair_part_of_the_bound(kernel, rng):
    x = np.copysign(rng.uniform(0.9, 1, (4, 40, 40, 1)), rng.normal(size=(4, 40, 40, 1)))
    w = np.diag(rng.uniform(0.5, 1, kernel**2)).reshape(-1, 1, kernel, kernel)
    both = CrossCheck(Tiled, "numpy")
    both.winograd_conv2d(np.float32(x), np.float32(w))
    # CrossCheck doubles the bound, since its oracle rounds too.
    assert 0.1 < 2 * both.worst_share < 0.5


@pytest.mark.parametrize("clip", [None, (0.1, 6.0)])
@pytest.mark.parametrize("value", [np.nan, -np.inf, 3e38, 1e20, 1e-44])
@pytest.mark.parametrize("members", [(Tiled, "numpy"), ("numpy", Tiled)])
def test_either_member_of_a_cross_check_may_use_tiles(members, value, clip, rng):
    x = rng.standard_normal((2, 13, 14, 3), np.float32)
    w = rng.standard_normal((4, 3, 5, 5), np.float32)
    x[0, 6, 7, 1] = value
    both = CrossCheck(*members)
    with np.errstate(all="ignore"):
        y = both.winograd_conv2d(x, w, clip=clip, padding=2)
        both.winograd_conv2d_backward_input(y, w, x.shape, padding=2)
        both.winograd_conv2d_backward_filter(x, y, w.shape, padding=2)
    assert both.calls == 3


def test_a_huge_pixel_excuses_no_error_outside_its_windows():
    class Nudged(Tiled):
        def _winograd_conv2d(self, out, *rest):
            super()._winograd_conv2d(out, *rest)
            out[0, 0, column] += 0.01

    x, w = np.ones((1, 3, 16, 1), np.float32), np.ones((1, 1, 3, 3), np.float32)
    x[0, 1, 0] = 1e20
    both, column = CrossCheck(Nudged, "numpy"), 0
    both.winograd_conv2d(x, w)
    column = 1
    with pytest.raises(Mismatch, match=r"out\[0, 0, 1, 0\]"):
        both.winograd_conv2d(x, w)
