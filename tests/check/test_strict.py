"""In someone's CI: strictness, waivers, and a short report of a partial backend."""

import json

import numpy as np
import pytest

from nativenn import Chain, Unsupported, traits
from nativenn.check import check_backend

QUICK = {"ops": ["relu", "relu_grad", "tanh", "tanh_grad", "sigmoid"], "quick": True}


class Forward(traits.ReLU):
    def _relu(self, out, x):
        np.maximum(x, 0, out=out)


class Short(Forward):
    def _relu(self, out, x):
        if x.size > 100:
            raise Unsupported("too long")
        super()._relu(out, x)


class WrongAt257(Forward):
    def _relu(self, out, x):
        super()._relu(out, x)
        out += x.shape == (257,)


@pytest.mark.parametrize("backend", [Forward, Chain(Forward)])
def test_strict_asks_nothing_of_an_operation_that_the_backend_lacks(backend):
    assert check_backend(backend, strict=True, **QUICK).ok


def test_strict_fails_on_the_smallest_case_that_is_skipped():
    assert check_backend(Short, **QUICK).ok
    report = check_backend(Short, strict=True, **QUICK)
    (failure,) = report.failures
    assert not report.ok
    assert (failure.problem, failure.detail) == ("skipped a case", "Unsupported: too long")
    assert 100 < np.prod(failure.case.params["shape"]) < 127


def test_traits_that_are_lacking_take_one_line():
    text = str(check_backend(Forward, **QUICK))
    assert "Skipped 3 operations of traits it lacks: Tanh, Sigmoid." in text
    assert "relu_grad" in text
    assert "tanh_grad" not in text


def test_a_waived_case_is_shown_but_does_not_count():
    report = check_backend(WrongAt257, ops="relu", waive="relu: shape=(257,)")
    outcome = report.outcomes["relu"]
    assert (report.ok, report.failures, outcome.failed) == (True, [], 0)
    assert f"WAIVED relu: wrong values, in {outcome.waived[0].count} cases" in str(report)
    assert f"{outcome.waived[0].count} waived" in str(outcome)
    assert json.loads(json.dumps(report.to_dict()))["operations"]["relu"]["waived"]


def test_a_failure_says_what_waives_its_case_and_no_other():
    first = check_backend(WrongAt257, ops="relu")
    (failure,) = first.failures
    assert f"--waive {failure.waiver}" in str(failure)
    for waiver in (failure.waiver, failure.case):
        outcome = check_backend(WrongAt257, ops="relu", waive=[waiver]).outcomes["relu"]
        assert (outcome.failed, outcome.waived[0].count) == (failure.count - 1, 1)


def test_a_waiver_that_excuses_nothing_is_pointed_out():
    report = check_backend(Forward, waive=["relu:dtype=float64", "matmul:m=1"], **QUICK)
    assert (report.ok, report.idle_waivers) == (True, ["relu:dtype=float64"])
    assert "Nothing failed under the waiver relu:dtype=float64" in str(report)


@pytest.mark.parametrize(
    ("waiver", "message"),
    [
        ("relu", "names from shape, axis, dtype, values, layout, case"),
        ("relu:size=3", "names from shape"),
        ("rleu:shape=(3,)", "did you mean relu"),
        ("relu:shape", "cannot read 'shape'"),
        ("relu:shape=print(1)", "cannot read"),
    ],
)
def test_a_waiver_that_could_never_apply_is_refused(waiver, message):
    with pytest.raises(ValueError, match=message):
        check_backend(Forward, waive=waiver, **QUICK)
