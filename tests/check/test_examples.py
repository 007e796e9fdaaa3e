"""The guide's example of a backend in a package."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


def test_gemm_backend_is_found_checked_and_trains(tmp_path):
    """The entry point is the one in the example's pyproject.toml, laid out as pip installs it."""
    project = (EXAMPLES / "gemm_backend" / "pyproject.toml").read_text()
    group, entry = re.search(r'\[project.entry-points."(.*)"\]\n(.*)', project).groups()
    shutil.copy(EXAMPLES / "gemm_backend" / "blocked_gemm.py", tmp_path)
    metadata = tmp_path / "blocked_gemm-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: blocked-gemm\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(f"[{group}]\n" + entry.replace('"', ""))
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))

    def run(*args):
        environment = os.environ | {"PYTHONPATH": path}
        command = [sys.executable, "-m", *args]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    assert "blocked: OK" in run("nativenn", "check", "blocked", "--op", "gemm", "--quick")
    output = run("blocked_gemm")
    assert set(re.findall(r"^(?:gemm|matmul|linear)\w* +(\w+)", output, re.M)) == {"blocked"}
    assert re.search(r"^adam_step +native", output, re.M)
    assert float(output.split()[-1]) > 0.7
