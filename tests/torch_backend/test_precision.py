"""PyTorch's precision settings behave after a call of the backend as they would without it."""

import subprocess
import sys

import pytest

# The initial state of the settings cannot be set again, so each program runs in a fork.
SCRIPT = """
import os
import torch
import nativenn

backends, ours = torch.backends, nativenn.get_backend("torch")
owners = [backends, backends.cudnn, backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
owners += [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
programs = [
    "pass",
    "backends.fp32_precision = 'tf32'",
    "backends.fp32_precision = 'bf16'",
    "backends.fp32_precision = backends.cuda.matmul.fp32_precision = 'tf32'",
    "backends.fp32_precision = backends.mkldnn.conv.fp32_precision = 'ieee'",
    "backends.cudnn.fp32_precision = 'tf32'; backends.mkldnn.matmul.fp32_precision = 'bf16'",
    "backends.cudnn.conv.fp32_precision = 'none'; backends.cudnn.benchmark = True",
    "torch.set_float32_matmul_precision('medium')",
    "backends.cuda.matmul.allow_tf32 = True; backends.cudnn.allow_tf32 = False",
]

def observe():
    yield backends.cudnn.benchmark, backends.cudnn.deterministic
    yield [owner.fp32_precision for owner in owners]
    for parent in (backends, backends.cudnn):
        for parent.fp32_precision in ("ieee", "tf32", "none"):
            yield [owner.fp32_precision for owner in owners]

for program in programs:
    for product in (False, True):
        if not os.fork():
            exec(program)
            if product:
                ours.matmul(torch.ones(2, 3), torch.ones(3, 2))
            print(program, list(observe()), flush=True)
            os._exit(0)
        os.wait()
"""


@pytest.mark.usefixtures("torch")
def test_a_product_leaves_every_setting_and_what_it_inherits():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    lines = done.stdout.splitlines()
    assert len(lines) == 18, done.stderr
    assert lines[1::2] == lines[::2]
