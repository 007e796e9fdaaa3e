"""The cases that run with every seed, and the faults in fast paths that they are there to find."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nativenn.check import check_backend, list_cases, list_operations
from nativenn.check._cases._case import fixed_cases
from nativenn.check._cases._covering import cover, each, meet
from tests.check.fast_paths import FAST_PATHS
from tests.check.faults import first_problem


@pytest.mark.parametrize("op", list_operations())
def test_every_operation_has_fixed_cases_that_run_with_any_seed(op):
    fixed = set(fixed_cases(op))
    assert {case.dtype for case in fixed} == {"float32", "float64"}
    assert fixed <= set(list_cases(op, seed=2**40))


def test_changing_a_listed_case_changes_no_later_one():
    before = repr(list_cases("relu"))
    for case in list_cases("relu"):
        case.params["shape"] = (1,)
    assert repr(list_cases("relu")) == before


@pytest.mark.parametrize("name", FAST_PATHS)
def test_a_fixed_case_finds_the_fault(name):
    backend, op = FAST_PATHS[name]
    assert first_problem(backend(), fixed_cases(op)) == "wrong values"


@pytest.mark.parametrize("name", ["pointwise_path_ignores_groups", "labels_are_kept_as_int16"])
@pytest.mark.parametrize("seed", [1, 2])
def test_even_a_quick_check_finds_the_plainest(name, seed):
    backend, op = FAST_PATHS[name]
    assert check_backend(backend, ops=op, seed=seed, quick=True).failures


@given(st.lists(st.integers(1, 6), max_size=6), st.integers())
def test_a_cover_has_every_setting_and_every_pair_of_them(counts, shape):
    options = [each(f"option {i}", *range(count)) for i, count in enumerate(counts)]
    *rows, last = cover({"shape": shape}, *options, apart=[{"rare": True}])
    for together in (*itertools.combinations(options, 1), *itertools.combinations(options, 2)):
        for settings in itertools.product(*together):
            assert any(all(s.items() <= row.items() for s in settings) for row in rows)
    assert last in [row | {"rare": True} for row in rows]
    assert len(rows) <= 2 * max(counts, default=1) ** 2


@given(st.lists(st.integers(1, 6), max_size=6), st.integers())
def test_a_shape_meets_every_setting_in_the_fewest_cases(counts, shape):
    options = [each(f"option {i}", *range(count)) for i, count in enumerate(counts)]
    rows = list(meet({"shape": shape}, *options))
    assert len(rows) == max(counts, default=1)
    for setting in itertools.chain([{"shape": shape}], *options):
        assert any(setting.items() <= row.items() for row in rows)
