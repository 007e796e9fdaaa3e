"""Two real MPI ranks on this machine. They run `two_ranks`, whose assertions fail the launch."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

# Open MPI's settings: allow containers and small machines, and keep to shared memory.
ENVIRONMENT = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "NATIVENN_NUM_THREADS": "1",
}


@pytest.mark.skipif(
    not (shutil.which("mpiexec") and importlib.util.find_spec("mpi4py")),
    reason="needs mpiexec and mpi4py",
)
@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_two_ranks(backend, tmp_path):
    ranks = [sys.executable, "-m", "mpi4py", "-m", "tests.nn.two_ranks", backend, tmp_path]
    done = subprocess.run(
        ["mpiexec", "-n", "2", *ranks],
        cwd=Path(__file__).parents[2],
        env=os.environ | ENVIRONMENT,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("passed") == 2
