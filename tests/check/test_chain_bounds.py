"""A chain's bound allows for any rounding of its steps, and for little else."""

import numpy as np
import pytest

from nativenn.check import CrossCheck, list_cases
from nativenn.check._judging.propagation import chain_errors
from nativenn.check._judging.rounding import Rounding

SINGLE = Rounding.of(np.dtype("float32"))


def bound(steps, *inputs):
    with np.errstate(all="ignore"):
        return chain_errors(SINGLE, steps, [np.array(x, "float64") for x in inputs], [-1])[0]


@pytest.mark.parametrize("seed", [1, 2])
def test_rounding_every_step_agrees_with_rounding_none(seed):
    both = CrossCheck("numpy", "reference")
    for case in list_cases("elementwise_chain", seed=seed):
        if case.effort < 3000 and case.layout in ("plain", "no out", "shifted", "fenced"):
            both.elementwise_chain(**case.arguments())
    assert both.calls > 50


def test_steps_that_do_not_round_are_exact():
    assert bound([("negative", 0), ("less", 2, 1), ("where", 3, 0, 1)], 1.5, -1.5) == 0


def test_error_grows_by_a_few_units_a_step():
    steps = [("multiply", i + 1, 0) for i in range(32)]
    assert 32 <= bound(steps, 1.1, 1.0) / (1.1**32 * SINGLE.unit) <= 65


def test_cancellation_keeps_the_error_of_the_larger_terms():
    assert 1000 <= bound([("add", 0, 1), ("subtract", 2, 0)], 1000, 0.1) / SINGLE.unit <= 2002


def test_mask_that_may_flip_allows_both_outcomes_and_no_more():
    steps = [("add", 0, 1), ("less", 0, 2), ("multiply", 3, 0)]
    doubtful, certain = bound(steps, 5, [1e-9, 1])
    assert 5 <= doubtful < 5.001
    assert certain < 1e-6


@pytest.mark.parametrize(
    ("steps", "inputs"),
    [
        ([("exp", 0), ("log", 1)], [100]),
        ([("multiply", 0, 0), ("log", 1)], [1e-30]),
        ([("add", 0, 1), ("subtract", 2, 0), ("divide", 0, 3)], [1, 1e-9]),
        ([("relu", 0), ("divide", 0, 1)], [-1]),
        ([("add", 0, 1), ("equal", 2, 0)], [1, 1e-9]),
        ([("add", 0, 1), ("negative", 0), ("power", 3, 2)], [2, 1e-9]),
    ],
    ids=["overflow", "flush", "pole", "sign of zero", "equality", "whole exponent"],
)
def test_result_is_open_where_rounding_can_change_its_kind(steps, inputs):
    assert bound(steps, *inputs) == np.inf


def test_certain_nan_and_infinity_leave_the_result_bounded():
    assert bound([("log", 0), ("where", 1, 2, 0)], -1, 0) == 0
    assert bound([("add", 0, 1), ("exp", 2)], 1, -np.inf) < 1e-30
