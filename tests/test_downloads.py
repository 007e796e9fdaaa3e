"""A test that needs published weights skips when it is offline, but not in CI."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(("ci", "outcome"), [("", "1 skipped"), ("true", "1 failed")])
def test_offline(tmp_path, ci, outcome):
    pytest.importorskip("huggingface_hub")
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path), "CI": ci}
    test = [str(Path(__file__).with_name("test_model_examples.py")), "-k", "fine_tuning"]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *test]
    done = subprocess.run(command, env=os.environ | offline, capture_output=True, text=True)
    assert outcome in done.stdout.splitlines()[-1]
