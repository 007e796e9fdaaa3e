import pytest

import nativenn
from nativenn.traits._functions import FUNCTIONS
from tests.ops.examples import NAMES, example, run
from tests.ops.support import PAGE, START, fresh_page


@pytest.mark.parametrize("name", ["reference", "numpy", "native"])
def test_a_built_in_backend_has_every_operation_in_both_types(name):
    backend, unsupported = nativenn.get_backend(name), []
    for op in NAMES:
        for dtype in ("float32", "float64"):
            try:
                run(backend, op, example(op, dtype))
            except nativenn.Unsupported:
                unsupported.append((op, dtype))
    assert unsupported == []


def test_the_table_of_hooks_is_current():
    stale = "docs/operations.md is stale: run `python -m tests.ops.support` to regenerate its table"
    assert PAGE.read_text() == fresh_page(), stale


def test_every_operation_is_described():
    prose = PAGE.read_text().partition(START)[0]
    assert [op for op in NAMES if f"`{op.replace('3d', '2d')}(" not in prose] == []


def test_every_function_is_listed():
    section = PAGE.read_text().partition("### Broadcasting")[2].partition("###")[0]
    assert [name for name in FUNCTIONS if f"`{name}`" not in section] == []
