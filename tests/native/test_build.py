"""Which kernels setup.py builds, for machines that CI does not have."""

import os
import platform
import runpy
import sysconfig
from pathlib import Path

import pytest

X86 = [("baseline", 2), ("avx2", 2), ("avx_vnni", 2), ("avx512", 4), ("avx512_vnni", 4)]
ARM = [("baseline", 4), ("neon_dot", 4)]


@pytest.mark.parametrize(
    ("python", "machine", "flags", "expected"),
    [
        ("linux-x86_64", "x86_64", None, X86),
        ("linux-aarch64", "aarch64", None, ARM),
        ("macosx-10.13-universal2", "x86_64", None, X86),
        ("macosx-10.13-universal2", "arm64", None, ARM),
        ("macosx-11.0-arm64", "arm64", "-arch x86_64", X86),
        ("macosx-10.13-x86_64", "x86_64", "-arch arm64", ARM),
        ("macosx-10.13-universal2", "arm64", "-arch arm64 -arch x86_64", [("baseline", 2)]),
    ],
)
def test_kernels_follow_the_target_architecture(monkeypatch, python, machine, flags, expected):
    pytest.importorskip("Cython.Build")
    pytest.importorskip("setuptools")
    monkeypatch.setattr(os, "environ", {"ARCHFLAGS": flags} if flags else {})
    monkeypatch.setattr(sysconfig, "get_platform", lambda: python)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    script = runpy.run_path(str(Path(__file__).parents[2] / "setup.py"))
    assert [(isa.name, isa.tile_vectors) for isa in script["INSTRUCTION_SETS"]] == expected
