"""`check_kernel` on NumPy's arrays, and `precision` for backends."""

import json
import subprocess
import sys
import time

import numpy as np
import pytest

from nativenn.backends.numpy import NumpyBackend
from nativenn.check import CrossCheck, KernelCase, Mismatch, check_backend, check_kernel
from nativenn.cli import main

ROWS = np.random.default_rng(0).random((4, 67), np.float32)
HALVES = ROWS.astype(np.float16)


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / np.cumsum(powers, -1)[..., -1:]


def relu(x):
    return np.maximum(x, 0)


def row_sum(x):
    return x.sum(-1)


def test_a_softmax_with_one_running_sum_passes():
    report = check_kernel(softmax, softmax, (ROWS,))
    assert report.ok, str(report)
    assert json.loads(json.dumps(report.to_dict()))["longest"] > 4000


def test_zeros_are_no_softmax_and_the_identity_is_no_relu():
    classes = np.random.default_rng(0).random((1, 100_000), np.float32)
    assert not check_kernel(np.zeros_like, softmax, (classes,)).ok
    assert not check_kernel(np.copy, relu, (ROWS,)).ok


@pytest.mark.parametrize(("total", "passes"), [(np.float32, True), (np.float16, False)])
def test_a_sum_of_halves_must_be_kept_in_float32(total, passes):
    def kernel(x):
        sums = np.zeros(len(x), total)
        for start in range(0, x.shape[1], 128):
            sums += x[:, start : start + 128].sum(-1, np.float32).astype(total)
        return sums.astype(x.dtype)

    assert check_kernel(kernel, row_sum, (HALVES,)).ok == passes


def test_a_failure_has_a_smallest_case_and_a_line_that_reproduces_it():
    def kernel(x):
        out = np.empty_like(x)
        whole = x.shape[1] // 8 * 8 or x.shape[1]
        out[:, :whole] = relu(x[:, :whole])
        return out

    examples = [(HALVES[:, :64].copy(),)]
    (failure,) = check_kernel(kernel, relu, *examples).failures
    assert (failure.problem, failure.case.shapes) == ("left output unwritten", ((1, 9),))
    code = failure.reproducer.replace("\ncheck_kernel", "\nagain = check_kernel")
    exec(code, names := {"kernel": kernel, "reference": relu, "examples": examples})
    assert [again.problem for again in names["again"].failures] == [failure.problem]


def test_a_kernel_may_refuse_only_sizes_that_were_not_given():
    def kernel(x):
        assert x.shape[1] % 8 == 0, "whole blocks only"
        return relu(x)

    report = check_kernel(kernel, relu, (HALVES[:, :64].copy(),))
    assert report.ok
    assert "whole blocks only" in str(report)
    assert check_kernel(kernel, relu, (HALVES,)).failures[0].problem == "raised an exception"


def test_a_lower_precision_is_named_and_then_allowed():
    def kernel(x):
        return np.tanh(x.astype(np.float16).astype(np.float32))

    (failure,) = check_kernel(kernel, np.tanh, (ROWS,)).failures
    assert "float16" in failure.advice
    assert check_kernel(kernel, np.tanh, (ROWS,), precision="float16").ok


def test_a_task_that_zeros_would_pass_is_reported():
    def constant(x):
        return x - x

    assert check_kernel(constant, constant, (ROWS[:, :8].copy(),)).trivial == ["zeros"]


def test_the_time_of_the_references_probes_is_no_hang_of_the_kernel():
    def slow(x):
        time.sleep(0.1)
        return relu(x)

    report = check_kernel(np.copy, slow, (ROWS,), case=KernelCase([(4, 67)]), timeout=0.7)
    assert [failure.problem for failure in report.failures] == ["wrong values"]


def test_numpy_arrays_do_not_load_pytorch():
    code = (
        "import sys, numpy as np; from nativenn.check import KernelCase, check_kernel;"
        "x = np.arange(9.0); assert check_kernel(abs, abs, (x,), case=KernelCase([(9,)])).ok;"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((relu, relu), {}, TypeError, "needs an example"),
        ((relu, relu, ROWS), {}, TypeError, "must be a tuple of arguments"),
        ((relu, relu, (3,)), {}, TypeError, "needs a tensor"),
        ((relu, relu, (ROWS,)), {"precision": "int8"}, ValueError, "precision"),
        ((relu, relu, (ROWS,)), {"gradients": True}, TypeError, "PyTorch"),
        ((relu, relu, (ROWS,)), {"case": KernelCase([(3,)])}, ValueError, "does not belong"),
        ((relu, np.add, (ROWS,)), {}, ValueError, "the reference cannot run"),
        ((relu, np.random.default_rng(0).permutation, (ROWS.T,)), {}, ValueError, "each time"),
    ],
)
def test_bad_arguments(arguments, options, error, message):
    with pytest.raises(error, match=message):
        check_kernel(*arguments, **options)


class RoundsToHalves(NumpyBackend):
    def _tanh(self, out, x):
        with np.errstate(over="ignore"):
            super()._tanh(out, x.astype(np.float16).astype(x.dtype))


def test_a_backend_takes_a_precision():
    options = {"ops": "tanh", "quick": True}
    assert "precision='tf32'" in str(check_backend(RoundsToHalves, **options))
    command = ["check", f"{__name__}:RoundsToHalves", "--op", "tanh", "--quick"]
    assert main([*command, "--precision", "float16"]) == 0


def test_a_cross_check_takes_a_precision():
    with pytest.raises(Mismatch, match="float16"):
        CrossCheck(RoundsToHalves, "numpy").tanh(ROWS)
    both = CrossCheck(RoundsToHalves, "numpy", precision="float16")
    both.tanh(ROWS)
    assert both.calls == 1
