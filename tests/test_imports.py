"""Imports point one way, and nothing heavy or optional loads before it is needed."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import nativenn

ROOT = Path(nativenn.__file__).parent

# The private modules at the top, such as the registry, count as one part, "_".
MAY_IMPORT = {
    "traits": set(),
    "_": {"traits"},
    "backends.reference": {"traits"},
    "backends.numpy": {"traits"},
    "backends.native": {"traits", "_"},
    "datasets": {"traits"},
    "optim": {"traits"},
    "nn": {"traits", "_", "optim"},
    "models": {"traits", "nn"},
    "check": {"traits", "_"},
    "bench": {"traits", "_", "check"},
    "cli": {"traits", "_", "optim", "nn", "models", "datasets", "check", "bench"},
}


def part_of(names):
    """Return the part that holds a module, given the names after ``nativenn``."""
    part = ".".join(names[:2]) if names[0] == "backends" else names[0]
    return part if (ROOT / names[0]).is_dir() else "_"


def imports_of(node):
    """Yield the dotted names that a tree imports at run time."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0, "imports are absolute"
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports_of(child)


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports_point_one_way(part):
    folder = ROOT.joinpath(*part.split("."))
    files = list(ROOT.glob("_[a-z]*.py") if part == "_" else folder.rglob("*.py"))
    assert files
    for file in files:
        names = [name.split(".") for name in imports_of(ast.parse(file.read_text()))]
        used = {part_of(name[1:]) for name in names if name[0] == "nativenn" and name[1:]}
        assert used - {part} <= MAY_IMPORT[part], file


def test_every_package_has_a_rule():
    folders = [path.parent.relative_to(ROOT).parts for path in ROOT.glob("*/**/__init__.py")]
    assert {part_of(names) for names in folders} - {"backends"} == MAY_IMPORT.keys() - {"_"}


def test_training_loads_no_optional_package():
    code = (
        "import sys; from nativenn import models, nn, optim;"
        "trainer = nn.Trainer(models.mlp(), nn.CrossEntropyLoss(), optim.Adam());"
        "trainer.fit([[[[0] * 28] * 28]], [1]);"
        "print(*sys.modules)"
    )
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    optional = {"torch", "tqdm", "safetensors", "matplotlib", "mpi4py", "pandas"}
    assert not optional & set(loaded.stdout.split())
