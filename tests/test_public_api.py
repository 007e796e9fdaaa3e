"""Public names are permanent: programs written against one release work in every later one."""

import re

import pytest

from tests import reference
from tests.public_api import PINNED, is_installed, lines, public_modules


def test_every_public_module_lists_its_names():
    assert [module.__name__ for module in public_modules() if "__all__" not in vars(module)] == []


def test_the_public_interface_is_the_pinned_one():
    """Accept new names with ``python -m tests.public_api``. tests/release guards the old ones."""
    assert list(lines()) == list(filter(is_installed, PINNED.read_text().splitlines()))


@pytest.mark.usefixtures("torch")
def test_the_reference_is_current_and_every_name_has_a_docstring():
    """``python -m tests.reference`` rewrites it."""
    pytest.importorskip("sklearn")
    assert reference.PAGE.read_text(encoding="utf-8") == (page := reference.page())
    assert re.findall(r"^### (.*)\n\n[#-]", page, re.MULTILINE) == []
