"""The reference lists every public name, so a change of the interface shows as a change of it."""

import re

import pytest

from tests import reference


def test_the_manual_imports_from_public_modules_only():
    manual = "".join(page.read_text("utf-8") for page in reference.PAGE.parent.glob("*.md"))
    imported = set(re.findall(r"^from (nativenn[\w.]*) import", manual, re.MULTILINE))
    public = {module.__name__ for module in reference.public_modules()}
    assert "nativenn" in imported
    assert set(filter(reference.is_installed, imported)) - public == set()


@pytest.mark.usefixtures("torch")
def test_the_reference_is_current():
    """``python -m tests.reference`` rewrites it."""
    pytest.importorskip("sklearn")
    assert reference.PAGE.read_text(encoding="utf-8") == reference.page()


def test_every_public_name_and_method_has_a_docstring():
    lacking = []
    for module in reference.public_modules():
        for name, value in reference.public_names(module):
            for method, function in [("", value), *reference.members(value)]:
                if not reference.own_doc(function):
                    lacking.append((module.__name__, name, method))
    assert lacking == []
