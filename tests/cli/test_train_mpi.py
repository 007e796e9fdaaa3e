"""``nativenn train --mpi``, as two real ranks on this machine."""

import os
import re
import shutil
import subprocess
from importlib.util import find_spec

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from safetensors.numpy import load_file

from nativenn import models, nn, optim
from nativenn._cpus import allowed_cores, quotas
from tests.cli.helpers import PROGRAM, TINY, environment, table
from tests.datasets.files import arrays

pytestmark = [
    pytest.mark.skipif(not (shutil.which("mpiexec") and find_spec("mpi4py")), reason="needs MPI"),
    pytest.mark.usefixtures("folder"),
]

# Ranks add up a batch in another order, which moves a float64 gradient by a few times 1e-16. Adam
# can magnify that by lr / eps = 1e5 in each of these eight steps.
REORDERED_SUMS = 1e-9
LAST_PRINTED_DIGIT = 1.1e-4  # The table has four decimals, and a value may round either way.
OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "MPIEXEC_TIMEOUT": "120",
}


def two_ranks(options, second="", threads="--threads 1"):
    """Run two ranks. The second one also gets the options ``second``."""
    rank = ["-n", "1", *PROGRAM, *f"{TINY} --mpi {threads} --batch-size 8 {options}".split()]
    command = ["mpiexec", "--bind-to", "none", *rank, ":", *rank, *second.split()]
    return subprocess.run(
        command,
        env=environment(**OPEN_MPI),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )


def test_two_ranks_match_one_process_and_only_the_first_prints_and_saves(cli):
    model = models.small_cnn(3, input_shape=(1, 12, 12), backend="numpy", dtype="float64")
    nn.Trainer(model, nn.CrossEntropyLoss(), optim.Adam()).save("start")
    alone = cli(f"{TINY} --batch-size 8 --epochs 2 --resume start --save alone")
    done = two_ranks("--epochs 2 --resume start --save joint", second="--save second")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("over 2 MPI rank") == 1
    assert [row[:4] for row in table(done.stdout)] == [row[:4] for row in table(alone.out)]
    assert not os.path.exists("second")
    joint = load_file("joint")
    for name, expected in load_file("alone").items():
        assert_allclose(joint[name], expected, rtol=0, atol=REORDERED_SUMS, err_msg=name)


def test_ranks_on_one_machine_share_its_cores_unless_they_are_told_a_count(monkeypatch):
    for variable in ("NATIVENN_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(variable, raising=False)
    cores = min([len(allowed_cores()), *quotas()])
    for option, count in {"": max(cores // 2, 1), "--threads 3": 3}.items():
        done = two_ranks("--epochs 1 --backend native", threads=option)
        assert re.search(rf"threads: {count}\b", done.stdout)


def test_two_ranks_start_from_the_same_fitted_head(cli):
    models.small_cnn(7, input_shape=(1, 12, 12)).save("start")
    options = "--pretrained start --epochs 1"
    alone, joint = cli(f"{TINY} --batch-size 8 {options}"), two_ranks(options)
    assert joint.stdout.count("fitted alone") == 1, joint.stderr
    assert_allclose(table(joint.stdout)[0][:4], table(alone.out)[0][:4], atol=LAST_PRINTED_DIGIT)


def test_two_ranks_resume_exactly():
    two_ranks("--model convnet --epochs 2 --save whole")
    two_ranks("--model convnet --epochs 1 --save parts")
    two_ranks("--epochs 1 --resume parts --save parts")
    assert_equal(load_file("parts"), load_file("whole"))


@pytest.mark.parametrize(
    ("options", "second", "status", "cause"),
    [
        ("--save nowhere/a", "", 2, "cannot write there"),
        ("", "--data nowhere", 2, "on rank 1: "),
        ("", "--data other.npz", 2, "the ranks have different data"),
        ("", "--epochs 3", 2, "the ranks have different"),
        ("--lr 1e30", "", 2, "so training stopped"),
        ("--backend tests.cli.helpers:UpdateFailsOnRank1", "", 2, "on one rank only"),
        ("--backend tests.cli.helpers:LeakyReLU --cross-check numpy", "", 1, "cross-check failed"),
    ],
)
def test_a_failure_stops_every_rank_with_one_message(options, second, status, cause):
    np.savez("other.npz", **arrays(train=40, size=(12, 12)))
    done = two_ranks(options, second)
    assert (done.returncode, done.stderr.count(cause)) == (status, 1), done.stderr
    assert "Traceback" not in done.stderr
