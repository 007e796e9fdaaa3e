"""Source that is not built says so, and what to do."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import nativenn

PACKAGE = Path(nativenn.__file__).parent


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        ("pass", f"hides the installed package in '{PACKAGE}'; run your program from another"),
        ("sys.path[1:] = [p for p in sys.path if not isdir(f'{p}/nativenn')]", "for this Python"),
    ],
    ids=["installed", "not installed"],
)
def test_running_in_a_clone_that_is_not_built(tmp_path, setup, message):
    compiled = shutil.ignore_patterns("*.so", "*.c", "__pycache__", "sample")
    shutil.copytree(PACKAGE, tmp_path / "nativenn", ignore=compiled)
    code = (
        "import sys, numpy, threadpoolctl; from os.path import isdir;"
        f"{setup}; import nativenn; nativenn.get_backend()"
    )
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(PACKAGE.parent)},
        capture_output=True,
        text=True,
    )
    error = done.stderr.splitlines()[-1]
    assert f"the source in '{tmp_path}', which is not built" in error
    assert message in error
    assert "pip install -e ." in error
