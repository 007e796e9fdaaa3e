from nativenn.traits._functions import FUNCTIONS
from tests.ops.examples import NAMES
from tests.ops.support import PAGE, START, fresh_page


def test_support_table_is_current_on_reference_numpy_and_native():
    stale = "docs/operations.md is stale: run `python -m tests.ops.support` to regenerate its table"
    assert PAGE.read_text() == fresh_page(), stale


def test_every_operation_is_described():
    prose = PAGE.read_text().partition(START)[0]
    assert [op for op in NAMES if f"`{op.replace('3d', '2d')}(" not in prose] == []


def test_every_function_is_listed():
    section = PAGE.read_text().partition("### Broadcasting")[2].partition("###")[0]
    assert [name for name in FUNCTIONS if f"`{name}`" not in section] == []
