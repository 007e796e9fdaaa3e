"""The program as a whole, and ``nativenn info``."""

import os
import subprocess
import sys

import numpy as np
import pytest

import nativenn
from tests.cli.helpers import PROGRAM


def test_python_dash_m_is_the_program():
    done = subprocess.run([*PROGRAM, "--version"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, f"nativenn {nativenn.__version__}\n")


def test_a_backend_in_the_current_folder_is_found(cli, folder, monkeypatch):
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    (folder / "nearby.py").write_text("from tests.cli.helpers import OnlyReLU as Mine")
    assert cli("info").status == 0
    assert "" not in sys.path
    assert cli("check nearby:Mine --op relu --quick").status == 0


@pytest.mark.parametrize("command", ["info", "check", "bench", "train"])
def test_help(cli, command):
    assert command in cli("--help").out
    done = cli(f"{command} --help")
    assert done.status == 0
    assert done.out.startswith(f"usage: nativenn {command}")


@pytest.mark.parametrize("command", ["", "fly", "info --loud"])
def test_bad_usage_has_status_2(cli, command):
    done = cli(command)
    assert (done.status, done.out) == (2, "")
    assert "usage:" in done.err


@pytest.mark.skipif(os.name != "posix", reason="pipes break differently elsewhere")
def test_a_closed_pipe_ends_it_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*PROGRAM, "info"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def sections(out):
    blocks = [block.splitlines() for block in out.split("\n\n")]
    return {title: [" ".join(line.split()) for line in lines] for title, *lines in blocks}


def test_info_shows_versions_and_how_native_runs(cli):
    done = cli("info")
    found, facts = sections(done.out), nativenn.get_backend("native").info()
    assert done.status == 0
    assert f"numpy {np.__version__}" in found[f"nativenn {nativenn.__version__}"]
    assert {"backend numpy", "backend reference"} <= found.keys()
    for key in ("instruction set", "threads"):
        assert f"{key} {facts[key]}" in found["backend native"]


@pytest.fixture
def install(folder, monkeypatch):
    def install(entry_points):
        package = folder / "plugins-1.0.dist-info"
        package.mkdir()
        (package / "METADATA").write_text("Name: plugins\nVersion: 1.0\n")
        (package / "entry_points.txt").write_text(f"[nativenn.backends]\n{entry_points}")
        monkeypatch.syspath_prepend(folder)

    return install


def test_info_outlives_a_malformed_entry_point(cli, install):
    install("a = not a/module\n")
    done = cli("info")
    assert done.status == 0
    assert "unavailable" in done.out
    assert sections(done.out)["backend numpy"][-1].startswith("traits all")


def test_info_says_when_threads_are_missing(cli, monkeypatch):
    monkeypatch.setattr("nativenn.backends.native._base.THREADED", False)
    assert any(
        line.startswith("thread pool no") for line in sections(cli("info").out)["backend native"]
    )


def test_info_outlives_broken_third_party_backends(cli, install):
    install(
        "a = no_such_module:Backend\nb = tests.cli.helpers:NoDevice\n"
        "c = tests.cli.helpers:Quits\nd = tests.cli.helpers:OnlyReLU\n"
    )
    done = cli("info")
    found = sections(done.out)
    assert done.status == 0
    assert "No module named 'no_such_module'" in found["backend a"][0]
    assert found["backend b"] == ["unavailable RuntimeError: no device found"]
    assert found["backend c"] == ["unavailable SystemExit: no driver"]
    assert found["backend d"] == ["device abacus", "traits ReLU"]
