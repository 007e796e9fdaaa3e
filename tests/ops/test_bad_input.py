"""Wrong shapes and types, huge and negative integers and overlapping views, at every method."""

import sys

import pytest

from nativenn.traits import Backend
from tests.ops.helpers import run_module

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")


def test_every_public_method_is_tried(backend):
    from tests.ops.fuzz import METHODS

    public = {name for name in dir(backend) if not name.startswith("_")}
    assert public - set(METHODS) == {"name", "info", "synchronize"} <= set(dir(Backend))


# Each run also makes every call on a second backend: `reference` for `numpy`, `numpy` for `native`.
@pytest.mark.parametrize("name", ["numpy", "native"])
def test_bad_input_gives_the_right_answer_or_a_clear_error(name):
    outcomes = run_module("tests.ops.fuzz", name, "0").splitlines()[-1]
    assert outcomes.split() == ["MemoryError", "TypeError", "ValueError", "answer"]
