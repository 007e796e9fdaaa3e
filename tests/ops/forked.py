"""Run every operation, fork, and print the name of each that gives the same result in the child."""

import os
import signal
import sys

import nativenn
from tests.ops.examples import NAMES, example, run
from tests.ops.helpers import assert_all_exact


def main(name):
    backend = nativenn.get_backend(name)
    # Enough samples for the native kernels to start their threads.
    n = 512 if name == "native" else 2
    before = {op: run(backend, op, example(op, n=n)) for op in NAMES}
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    signal.alarm(120)
    for op in NAMES:
        assert_all_exact(run(backend, op, example(op, n=n)), before[op])
        print(op)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
