"""Reading the program's output, and backends that misbehave."""

import os
import re
import sys
from pathlib import Path

from nativenn import traits
from nativenn.backends.numpy import NumpyBackend

PROGRAM = [sys.executable, "-m", "nativenn"]
TINY = "train --data tiny.npz --backend numpy"


def environment(**extra):
    """Return variables with which a child process finds the backends below."""
    paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths)), **extra}


def table(out):
    """Return each printed epoch's number, loss, test loss, test accuracy and speed."""
    rows = re.findall(r"^ +\d+ .*", out, re.MULTILINE)
    return [[float(cell.replace(",", "")) for cell in row.split()] for row in rows]


class LeakyReLU(NumpyBackend):
    def _relu_grad(self, out, z, d):
        out[...] = d


class OnlyReLU(traits.ReLU):
    _relu, _relu_grad = NumpyBackend._relu, NumpyBackend._relu_grad

    def info(self):
        return {"device": "abacus"}


class NoDevice(NumpyBackend):
    def info(self):
        raise RuntimeError("no device\nfound")


class Quits(NumpyBackend):
    def __init__(self):
        sys.exit("no driver")


class InterruptedInEpoch3(NumpyBackend):
    """At batch size 8, an epoch of the tiny data set has four steps, each with two ReLUs."""

    calls = 0

    def _relu_grad(self, out, z, d):
        self.calls += 1
        if self.calls > 2 * (2 * 4 + 1):
            raise KeyboardInterrupt
        super()._relu_grad(out, z, d)


class UpdateFailsOnRank1(NumpyBackend):
    def _adam_step(self, *args, **kwargs):
        from mpi4py import MPI

        if MPI.COMM_WORLD.Get_rank() == 1:
            raise MemoryError("on one rank only")
        super()._adam_step(*args, **kwargs)
