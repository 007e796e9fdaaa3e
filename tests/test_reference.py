"""The reference lists every public name, so a change of the interface shows as a change of it."""

import re

import pytest

from tests import reference


def test_every_public_module_lists_its_names():
    modules = reference.public_modules()
    assert [module.__name__ for module in modules if "__all__" not in vars(module)] == []


@pytest.mark.usefixtures("torch")
def test_the_reference_is_current_and_every_name_has_a_docstring():
    """``python -m tests.reference`` rewrites it."""
    pytest.importorskip("sklearn")
    page = reference.page()
    assert reference.PAGE.read_text(encoding="utf-8") == page
    assert re.findall(r"^### (.*)\n\n[#-]", page, re.MULTILINE) == []
