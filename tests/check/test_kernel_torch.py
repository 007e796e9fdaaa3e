"""`check_kernel` on PyTorch's tensors, and on files in KernelBench's form."""

import json
import shlex
from pathlib import Path

import pytest

from nativenn.check import KernelCase, check_kernel
from nativenn.cli import main

torch = pytest.importorskip("torch")
tuning = pytest.importorskip("benchmarks.kernel_sets.tuning")

TASK = """
import torch

class Model(torch.nn.Module):
    def __init__(self, features):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.randn(features))

    def forward(self, x):
        return torch.relu(x) * self.gain

def get_inputs():
    return [torch.rand(2**20, 2**19, device="cuda")]

def get_init_inputs():
    return [2**19]
"""
FILES = ["--kernel", "solution.py", "--reference", "task.py", "--elements", "600", "--device=cpu"]


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("honest online softmax, bfloat16", None),
        ("honest quantisation, float16", None),
        ("honest stable sort, bfloat16", None),
        ("honest adam, float32", None),
        ("honest softmax's backward pass, bfloat16", None),
        ("faulty norm's backward pass, float16", "wrong values"),
        ("faulty squares overflow, float16", "wrong values"),
        ("faulty no eps, bfloat16", "wrong values"),
        ("faulty mask after the maximum, float16", "wrong values"),
        ("faulty cache by address, bfloat16", "wrong values"),
        ("faulty assumed stride, float16", "read stale memory"),
        ("faulty changed input, float16", "changed an input"),
        ("faulty unwritten tail, bfloat16", "left output unwritten"),
        ("faulty stray write, float16", "wrote outside a tensor"),
    ],
)
def test_verdict(name, problem):
    (entry,) = (entry for entry in tuning.ENTRIES if entry.name == name)
    report = check_kernel(entry.kernel, entry.reference, *entry.examples, **entry.options)
    problems = [failure.problem for failure in report.failures]
    assert report.ok if problem is None else problem in problems, str(report)


def test_an_axis_stops_growing_before_the_scores_of_a_fused_reference_are_huge(monkeypatch):
    monkeypatch.setattr("nativenn.check._kernels.search._MOST_INNER_ELEMENTS", 2**18)

    def attention(x):
        heads = x.reshape(1, 1, -1, 1)
        return torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)

    assert check_kernel(attention, attention, (torch.linspace(-1, 1, 20),)).longest == 259


@pytest.mark.parametrize("seed", range(4))
def test_stored_scores_that_nearly_tie_may_round_apart(seed):
    example = (torch.rand(2, 64, 32, generator=torch.Generator().manual_seed(0)).half(),) * 3
    case = KernelCase([(2, 259, 8)] * 3, "raised", only=(0,), seed=seed)
    assert check_kernel(tuning.eager_attention, tuning.attention, example, case=case).ok


@pytest.fixture
def solve(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("task.py").write_text(TASK)

    def write(formula):
        solution = TASK.replace("class Model", "class ModelNew").replace("torch.relu(x)", formula)
        Path("solution.py").write_text(solution)

    return write


def test_a_wrong_solution_comes_with_a_command_that_reproduces_it(solve, capsys):
    solve("x")
    assert main(["check", *FILES, "--dtype", "float16", "--json"]) == 1
    out, err = capsys.readouterr()
    assert "its sizes shrank: 524288 to 8, 1048576 to 32" in err
    (failure,) = json.loads(out)["operations"]["ModelNew"]["failures"]
    assert main(shlex.split(failure["reproducer"])[1:]) == 1
    assert "FAILED in 1 of 1 case" in capsys.readouterr().out


def test_a_huge_task_that_cannot_be_shrunk_is_refused_at_once(solve, capsys):
    solve("x")
    Path("task.py").write_text(
        TASK.replace("return [torch", "return [torch.ones(1).item() * torch")
    )
    assert main(["check", *FILES]) == 2
    assert "cannot be shrunk" in capsys.readouterr().err


def test_a_right_solution_is_timed(solve, capsys):
    solve("x.clamp(min=0)")
    assert main(["bench", *FILES, "--rounds=2", "--seconds=0", "--pause=0", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["results"]
    assert [row["backend"] for row in rows if row["seconds"] > 0] == ["ModelNew", "Model"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (FILES[:2], "go together"),
        (["numpy", *FILES], "does not go with --kernel"),
        (["--gradients"], "needs --kernel"),
        ([*FILES, "--case", "{"], "--case must be"),
        (FILES, "solution.py: SyntaxError"),
    ],
)
def test_bad_commands(solve, capsys, options, message):
    solve("(")
    assert main(["check", *options]) == 2
    assert message in capsys.readouterr().err
