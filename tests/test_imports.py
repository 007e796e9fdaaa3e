"""Imports point one way, and nothing heavy or optional loads before it is needed."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import nativenn

ROOT = Path(nativenn.__file__).parent

# The private files at the top, such as the argument checks, and the lengths count as one part,
# "_". All may use it.
MAY_IMPORT = {
    "_": set(),
    "traits": set(),
    "_dispatch": {"traits"},
    "backends.reference": {"traits"},
    "backends.numpy": {"traits"},
    "backends.native": {"traits"},
    "backends.torch": {"traits"},
    "datasets": set(),
    "_graph": {"traits", "_dispatch"},
    "ops": {"traits", "_dispatch", "_graph"},
    "optim": {"traits", "_dispatch"},
    "nn": {"traits", "_dispatch", "_graph", "ops", "optim"},
    "models": {"ops", "nn"},
    "text": {"traits", "_graph", "ops", "nn", "models"},
    "sklearn": {"optim", "nn"},
    "onnx": {"traits", "_dispatch", "_graph", "ops", "nn"},
    "check": {"traits", "_dispatch", "_graph", "ops", "nn"},
    "bench": {"traits", "_dispatch", "check"},
    "cli": {
        "traits",
        "_dispatch",
        "_graph",
        "optim",
        "nn",
        "onnx",
        "models",
        "text",
        "datasets",
        "check",
        "bench",
    },
}


def module_of(file):
    parts = file.relative_to(ROOT.parent).with_suffix("").parts
    return ".".join(parts[:-1] if parts[-1] == "__init__" else parts)


FILES = [file for file in ROOT.rglob("*") if file.suffix in (".py", ".pyi", ".pyx", ".pxd")]
MODULES = set(map(module_of, FILES))


def part_of(module):
    names = module.split(".")[1:]
    part = ".".join(names[:2]) if names[0] == "backends" else names[0]
    return part if (ROOT / names[0]).is_dir() and part != "_lengths" else "_"


def names_in_python(text):
    """Yield the dotted names that are imported anywhere: in functions and for type checkers too."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def names_in_cython(text, package):
    yield from re.findall(r"^ *c?import ([\w.]+)", text, re.MULTILINE)
    found = re.findall(r"^ *from (\.*)([\w.]*) c?import (\([^)]*|.*)", text, re.MULTILINE)
    for dots, module, names in found:
        start = package[: len(package) + 1 - len(dots)] if dots else ()
        for name in re.findall(r"\w+", names):
            yield ".".join(filter(None, (*start, module, name)))


def imports_of(file):
    """Return our modules that a file names."""
    text, package = file.read_text(), file.relative_to(ROOT.parent).parent.parts
    cython = file.suffix in (".pyx", ".pxd")
    names = names_in_cython(text, package) if cython else names_in_python(text)
    return {name if name in MODULES else name.rpartition(".")[0] for name in names} & MODULES


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports_point_one_way(part):
    folder = ROOT.joinpath(*part.split("."))
    files = [f for f in FILES if folder in f.parents]
    if part == "_":
        files = [*ROOT.glob("_[a-z]*.py"), *ROOT.glob("_lengths/*.py")]
    assert files
    for file in files:
        used = {part_of(module) for module in imports_of(file) - {"nativenn"}}
        assert used - {part, "_"} <= MAY_IMPORT[part], file


def test_every_package_has_a_rule():
    packages = {part_of(module_of(path)) for path in ROOT.glob("*/**/__init__.py")}
    assert packages - {"backends", "_"} == MAY_IMPORT.keys() - {"_"}


def test_no_modules_import_each_other_in_a_circle():
    imports = {module: set() for module in MODULES}
    for file in FILES:
        imports[module_of(file)] |= imports_of(file)
    native = "nativenn.backends.native"
    assert f"{native}.gemm._product" in imports[f"{native}.linalg._matmul"]
    assert "nativenn._graph.tensor" in imports["nativenn"], "those for type checkers count"
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(MODULES)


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
    optional = {"torch", "tqdm", "safetensors", "matplotlib", "ml_dtypes", "mpi4py", "pandas"}
    assert not optional & set(loaded.stdout.split())


def test_importing_the_package_loads_no_backend_and_hooks_no_import():
    code = (
        "import sys, numpy; finders = list(sys.meta_path); import nativenn;"
        "assert sys.meta_path == finders; print(*sys.modules)"
    )
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert not {"threadpoolctl", "nativenn.backends", "nativenn.traits"} & set(
        loaded.stdout.split()
    )


def test_running_onnx_files_needs_no_layers_training_or_export():
    code = "import sys; from nativenn import nn, onnx; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    lazy = {"nativenn.nn._layers.norm", "nativenn.nn._training", "nativenn.onnx._export"}
    lazy |= {"nativenn.nn._layers.attention", "nativenn.nn._model.quantize"}
    assert not lazy & set(loaded)


def test_answering_from_a_checkpoint_loads_nothing_for_random_numbers():
    """NumPy 1 imports ``numpy.random`` by itself."""
    code = """
import sys, numpy
before = set(sys.modules)
from nativenn import onnx
onnx.InferenceSession(sys.argv[1]).run(None, {"in/put.1": [[[1, 2, 3], [4, 5, 6]]]})
print(*sys.modules.keys() - before)
"""
    checkpoint = Path(__file__).parent / "onnx" / "converted.safetensors"
    loaded = subprocess.check_output([sys.executable, "-c", code, checkpoint], text=True).split()
    assert "nativenn.backends.native" in loaded
    assert not {"numpy.random", "hashlib"} & set(loaded)
