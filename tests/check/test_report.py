"""What a report says, and what happens round a kernel that crashes, hangs or is interrupted."""

import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import threading
import time

import numpy as np
import pytest

from nativenn import Unsupported, traits
from nativenn.backends.numpy import NumpyBackend
from nativenn.check import (
    BackendTests,
    Case,
    Mismatch,
    check_backend,
    check_case,
    list_cases,
    list_operations,
)
from nativenn.check._judging.patterns import find_pattern
from nativenn.check._report import HEADING
from nativenn.cli import main
from nativenn.traits._kernel import KERNELS

HERE = __name__


class Relu(traits.ReLU):
    def _relu(self, out, x):
        np.maximum(x, 0, out=out)


class Ragged(NumpyBackend):
    def _gemm(self, out, *rest):
        super()._gemm(out, *rest)
        if out.shape[-1] > 16 and out.dtype == np.float32:
            out[..., out.shape[-1] // 16 * 16 :] *= 2


class TestReluFromPytest(BackendTests):
    backend = Relu
    options = {"ops": ["relu"], "quick": True}  # noqa: RUF012


def test_the_pytest_suite_fails_and_skips():
    suite = type("Suite", (BackendTests,), {"backend": Ragged, "options": {"quick": True}})()
    with pytest.raises(pytest.fail.Exception, match="FAILED matmul"):
        suite.test_operation("matmul")
    with pytest.raises(pytest.skip.Exception, match="no Gemm trait"):
        TestReluFromPytest().test_operation("matmul")


@pytest.mark.parametrize("backend", ["Backend", "Refusing"])
def test_the_pytest_suite_fails_if_no_operation_runs(tmp_path, backend):
    source = f"""
        from nativenn.check import BackendTests
        from nativenn.traits import Backend, Tanh, Unsupported

        class Refusing(Tanh):
            def _tanh(self, out, x):
                raise Unsupported("not yet")

        class TestIt(BackendTests):
            backend, options = {backend}, {{"quick": True, "ops": ["zeros", "relu", "tanh"]}}
    """
    (tmp_path / "test_it.py").write_text(textwrap.dedent(source))
    command = [sys.executable, "-m", "pytest", "-q"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert "no operation ran" in done.stdout
    assert "1 failed, 1 passed, 2 skipped" in done.stdout


def test_every_public_method_has_seeded_cases_in_both_types():
    assert set(list_operations()) == set(KERNELS)
    for op in list_operations():
        cases = list_cases(op, seed=3)
        assert {case.dtype for case in cases} == {"float32", "float64"}
        assert cases == list_cases(op, seed=3) != list_cases(op, seed=4)


@pytest.mark.parametrize(
    "name", ["native", *(pytest.param(n, marks=pytest.mark.slow) for n in ("numpy", "reference"))]
)
def test_built_in_backends_pass(name):
    report = check_backend(name, quick=True)
    assert report.ok, str(report)
    assert {outcome.status for outcome in report.outcomes.values()} == {"passed"}


def test_failure_is_shrunk_explained_and_reproduced():
    (failure,) = check_backend(Ragged, ops="matmul").failures
    assert failure.case.params == {"m": 1, "k": 1, "n": 17}
    assert failure.detail.startswith("out[0, 16] is ")
    assert "only the last" in failure.pattern
    assert "in float32" in failure.conditions
    with pytest.raises(Mismatch, match=r"out\[0, 16\]"):
        exec(failure.reproducer, {})
    assert 0 <= check_case("numpy", failure.case) <= 1


@pytest.mark.parametrize(
    ("where", "change", "pattern"),
    [
        (np.s_[..., 7:], np.cos, "only the last 2 columns, from index 7 on"),
        (np.s_[:1], np.cos, "only the first slice along axis 0"),
        (np.s_[..., 1::3], np.cos, "only one in every 3 columns"),
        (np.s_[:, :, [0, -1]], np.cos, "only the border, 1 wide"),
        (np.s_[...], lambda x: x / 2, "a constant factor of 0.5"),
        (np.s_[...], lambda x: x + 3, "a constant offset of 3"),
        (np.s_[...], lambda x: x * np.nan, "the wrong values are NaN"),
        (np.s_[...], np.cos, None),
    ],
)
def test_patterns(rng, where, change, pattern):
    want = rng.standard_normal((2, 3, 8, 9))
    got = want.copy()
    got[where] = change(want[where])
    assert find_pattern(got, want, got != want) == pattern


def test_what_is_missing_is_skipped_and_never_passed():
    report = check_backend(Relu, ops=["relu", "relu_grad", "tanh"], quick=True)
    assert report.ok
    assert [o.status for o in report.outcomes.values()] == ["passed", "skipped", "skipped"]
    assert "Unsupported: Relu has no relu_grad" in str(report)
    assert "traits it lacks: Tanh" in str(report)
    with pytest.raises(Unsupported, match="no Tanh trait"):
        check_case(Relu, list_cases("tanh")[0])


def test_the_longest_name_fits_its_column():
    name = max(list_operations(), key=len)
    heading, row = HEADING, str(check_backend(Relu, ops=[name], quick=True).outcomes[name])
    assert row.split()[:2] == [name, "skipped"]
    assert row.index("skipped") == heading.index("result")


def test_a_backend_with_storage_only_is_not_ok():
    assert not check_backend(traits.Backend, quick=True).ok
    assert check_backend(traits.Backend, ops="zeros", quick=True).ok


def test_each_variant_is_checked_or_listed():
    class Three(NumpyBackend):
        def _variants(self):
            return {"good": self, "bad": Ragged(), "exotic": "this CPU lacks it"}

    report = check_backend(Three(), ops="matmul", quick=True)
    assert report.failures[0].variants == ("bad",)
    assert "variant='bad'" in report.failures[0].reproducer
    assert "Not checked: exotic: this CPU lacks it." in str(report)


def test_no_oracle_judges_itself():
    assert set(check_backend("reference", ops="add").outcomes["add"].oracles) == {"numpy"}
    outcome = check_backend("numpy", ops="add").outcomes["add"]
    assert list(outcome.skipped) == ["the only oracle fast enough is this backend itself"]


def test_backward_pass_is_compared_with_the_backends_own_forward_pass():
    class Steep(NumpyBackend):
        def _tanh(self, out, x):
            np.tanh(1.001 * x, out=out)

    (failure,) = check_backend(Steep, ops="tanh_grad").failures
    assert failure.problem == "not the gradient of the forward pass"


def test_the_run_goes_on_after_a_crash_and_a_hang():
    class Deadly(NumpyBackend):
        def _relu(self, out, x):
            if x.size > 20:
                os.kill(os.getpid(), signal.SIGSEGV)
            super()._relu(out, x)

        def _tanh(self, out, x):
            time.sleep(3600)

    report = check_backend(Deadly(), ops=["relu", "tanh", "add"], timeout=2, quick=True)
    crash, hang = report.failures
    assert (crash.problem, crash.case.effort) == ("crashed", 21)
    assert "SIGSEGV" in crash.detail
    assert (hang.operation, hang.problem) == ("tanh", "hung")
    assert report.outcomes["add"].status == "passed"


@pytest.mark.parametrize("isolation", ["spawn", "none"])
def test_other_isolations_find_the_same(isolation):
    options = {"ops": "matmul", "quick": True, "jobs": 1}
    report = check_backend(Ragged, isolation=isolation, **options)
    assert report.failures == check_backend(Ragged, **options).failures != []


def test_a_mac_spawns_for_what_can_be_imported_and_never_runs_the_script_again(tmp_path):
    source = """
        import os, sys
        from nativenn.backends.numpy import NumpyBackend
        from nativenn.check import check_backend

        class Own(NumpyBackend):
            pass

        forks = []
        os.register_at_fork(before=lambda: forks.append(1))
        sys.platform = "darwin"
        for backend in ("numpy", Own):
            print(check_backend(backend, ops="relu", quick=True, jobs=1).ok, len(forks))
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(source))
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["True 0", "True 1"], done.stderr


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"ops": "conv2d"}, ValueError, "did you mean conv2d_forward"),
        ({"seed": -1}, ValueError, "seed is -1"),
        ({"timeout": 0}, ValueError, "timeout is 0"),
        ({"jobs": 0}, ValueError, "jobs is 0"),
        ({"isolation": "thread"}, ValueError, "isolation is 'thread'"),
        ({"against": 3}, TypeError, "not a backend"),
    ],
)
def test_bad_options_are_refused(options, error, words):
    with pytest.raises(error, match=words):
        check_backend("numpy", **options)


def test_a_case_that_is_no_valid_call_is_refused():
    with pytest.raises(ValueError, match=r"cannot run .* missing .* 'n'"):
        check_case("numpy", Case("matmul", {"m": 1, "k": 2}))


@pytest.mark.parametrize("op", list_operations())
def test_unknown_parameters_are_refused_with_the_right_ones(op):
    with pytest.raises(ValueError, match="'width' is unknown") as refusal:
        check_case("numpy", Case(op, {"width": 3}))
    listed = set(re.findall(r"\w+", str(refusal.value).partition("Its parameters are")[2]))
    assert {name for case in list_cases(op, quick=True) for name in case.params} <= listed


def test_the_refusal_tells_required_parameters_from_optional_ones():
    names = "batch, channels, size, filters, kernel, and optionally bias, activation"
    with pytest.raises(ValueError, match=f"missing .*'size'.*'shape' is unknown.*are {names}"):
        Case("conv2d_forward", {"shape": (1, 1, 3, 3)}).arguments()


def test_command(capsys):
    assert main(["check", f"{HERE}:Relu", "--op", "relu,tanh", "--quick"]) == 0
    assert "1 passed, 1 skipped" in capsys.readouterr().out
    assert main(["check", f"{HERE}:Ragged", "--op", "matmul", "--quick", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert report["ok"] is False
    assert report["operations"]["matmul"]["failures"][0]["case"]["params"]["n"] == 17
    assert main(["check", f"{HERE}:Relu", "--op", "tanh"]) == 1
    assert main(["check", "numpy", "--op", "nothing"]) == 2


@pytest.mark.parametrize("command", [["check"], ["bench", "--backends"]])
def test_ctrl_c_stops_a_stuck_kernel_and_leaves_no_process(tmp_path, command):
    source = """
        import os, sys, time
        from nativenn import traits

        class Stuck(traits.ReLU):
            def _relu(self, out, x):
                os.write(1, b"stuck\\n")
                time.sleep(3600)
    """
    (tmp_path / "stuck.py").write_text(textwrap.dedent(source))
    with subprocess.Popen(
        [sys.executable, "-m", "nativenn", *command, "stuck:Stuck", "--op=relu", "--timeout=3600"],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert process.stdout.readline() == "stuck\n"
        os.killpg(process.pid, signal.SIGINT)
        _, errors = process.communicate(timeout=60)
    assert (process.returncode, errors) == (130, f"nativenn {command[0]}: interrupted\n")
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems spawn")
def test_ctrl_c_during_a_fork_leaves_no_process(monkeypatch):
    children, fork = [], os.fork

    def interrupted_fork():
        if pid := fork():
            children.append(pid)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return pid

    monkeypatch.setattr(os, "fork", interrupted_fork)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert main(["check", "numpy", "--op=relu", "--quick"]) == 130
    finally:
        signal.signal(signal.SIGINT, before)
    with pytest.raises(ProcessLookupError):
        os.kill(children[0], 0)
