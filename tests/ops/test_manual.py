from tests.ops.examples import NAMES
from tests.ops.support import PAGE, START, fresh_page


def test_support_table_is_current_on_reference_numpy_and_native():
    stale = "docs/operations.md is stale: run `python -m tests.ops.support` to regenerate its table"
    assert PAGE.read_text() == fresh_page(), stale


def test_every_operation_is_described():
    prose = PAGE.read_text().partition(START)[0]
    assert [op for op in NAMES if f"`{op.replace('3d', '2d')}(" not in prose] == []
