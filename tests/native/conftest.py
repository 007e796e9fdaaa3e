import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest


@pytest.fixture
def python(tmp_path):
    """Run a script in a new process, and return what it prints. ``SHARED`` imports `scripts`."""

    def run(code, **environment):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(code).replace("SHARED\n", "from scripts import *\n"))
        (tmp_path / "scripts.py").write_text(Path(__file__).with_name("scripts.py").read_text())
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("OMP_", "NATIVENN_"))}
        done = subprocess.run(
            [sys.executable, script],
            env=inherited | environment,
            capture_output=True,
            text=True,
            timeout=240,
        )
        assert (done.returncode, "Sanitizer" in done.stderr) == (0, False), done.stderr
        return done.stdout.strip()

    return run
