import sys

import pytest

import nativenn
from tests.ops.examples import REFERENCE

PLUGIN = """
from nativenn import traits

class Mine(traits.Backend):
    class Inner(traits.Backend):
        name = "inner"
"""


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """Install a distribution whose entry points name a backend, and try to take a built-in name."""
    (tmp_path / "registry_plugin.py").write_text(PLUGIN)
    info = tmp_path / "registry_plugin-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: registry-plugin\nVersion: 1.0\n")
    points = ["mine = registry_plugin:Mine", "numpy = registry_plugin:Mine", "broken = absent_:X"]
    (info / "entry_points.txt").write_text("\n".join(["[nativenn.backends]", *points]))
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("registry_plugin", None)


def test_built_in_backend_is_listed_and_found_by_name_class_or_path(backend):
    kind = type(backend)
    assert backend.name in nativenn.list_backends()[:3]
    for key in (backend.name, kind, f"{kind.__module__}:{kind.__name__}"):
        assert type(nativenn.get_backend(key)) is kind
    assert nativenn.get_backend(backend) is backend
    assert all(type(text) is str for item in backend.info().items() for text in item)


def test_default_is_native():
    assert nativenn.get_backend().name == "native"


@pytest.mark.usefixtures("plugin")
def test_entry_points_add_names_but_never_replace_one():
    assert {"mine", "broken"} <= set(nativenn.list_backends())
    assert nativenn.list_backends().count("numpy") == 1
    assert "registry_plugin" not in sys.modules
    assert nativenn.get_backend("mine").name == "Mine"
    assert nativenn.get_backend("numpy").name == "numpy"
    assert nativenn.get_backend("registry_plugin:Mine.Inner").name == "inner"
    with pytest.raises(ValueError, match="cannot load 'broken': No module named 'absent_'"):
        nativenn.get_backend("broken")


@pytest.mark.parametrize(
    ("key", "error", "message"),
    [
        ("gpu", ValueError, "no backend is named 'gpu'; use one of native, numpy, reference"),
        ("", ValueError, "no backend is named ''"),
        (":Class", ValueError, "does not have the form"),
        (".relative:Class", ValueError, "does not have the form"),
        ("math:", ValueError, "does not have the form"),
        ("math:Absent", ValueError, "cannot load"),
        ("math:pi", TypeError, "is not a backend"),
        (dict, TypeError, "is not a backend"),
        (None, TypeError, "is not a backend"),
    ],
)
def test_refusals(key, error, message):
    with pytest.raises(error, match=f"^get_backend: .*{message}"):
        nativenn.get_backend(key)


def test_subclass_does_not_pass_for_its_parent():
    assert type("Tweaked", (type(REFERENCE),), {})().name == "Tweaked"
