"""The timer, on a clock that the tests move, and the benchmark's reports."""

import itertools
import json
from types import SimpleNamespace

import pytest

from nativenn.backends.native import NativeBackend
from nativenn.backends.numpy import NumpyBackend
from nativenn.bench import Result, Results, Timing, _timer, bench_backends, measure, plot
from nativenn.check import Case, list_operations
from nativenn.check._cases import CATALOG
from nativenn.check._running.backend import case_runner
from nativenn.cli import main

BRIEF = {"rounds": 2, "seconds": 0, "pause": 0}
COMMAND = ["bench", "--backends", "numpy", "--rounds", "2", "--seconds", "0", "--pause", "0"]


class Wrong(NumpyBackend):
    def _relu(self, out, x):
        out[...] = abs(x)


def test_sides_alternate_with_a_pause_and_a_warm_up(monkeypatch):
    now, events = [0.0], []

    def side(name, seconds):
        def call():
            now[0] += seconds * (50 if events[-1] == 0.15 else 1)
            events.append(name)

        return call

    clock = SimpleNamespace(perf_counter=lambda: now[0], sleep=events.append)
    monkeypatch.setattr(_timer, "time", clock)
    timings = measure({"a": side("a", 2**-3), "b": side("b", 2**-8)}, rounds=3)
    assert [event for event, _ in itertools.groupby(events)] == [0.15, "a", 0.15, "b"] * 3
    assert timings == {"a": Timing((2**-3,) * 3), "b": Timing((2**-8,) * 3)}


def test_timing():
    timing = Timing((0.001, 0.004, 0.002))
    assert (timing.median, timing.spread, str(timing)) == (0.002, 0.75, "2.00 ms +-75%")


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="names to callables"):
        measure([print])
    with pytest.raises(ValueError, match="rounds is 0"):
        measure({"a": print}, rounds=0)
    with pytest.raises(ValueError, match="no backend"):
        bench_backends([])


def test_every_operation_has_a_timed_case_that_the_reference_can_finish():
    smallest = [
        Case(op, {k: v for k, v in CATALOG[op].timed[0].items() if k != "values"})
        for op in list_operations()
    ]
    # The checker decides what the reference can finish before it runs the case.
    runner = case_runner("reference", "reference", "elementwise", None)
    assert [case.operation for case in smallest if next(runner.run(case, [])).skipped] == []
    results = bench_backends(["native"], cases=smallest, isolation="none", **BRIEF)
    assert [result.operation for result in results.results if not result.timing] == []


def test_only_what_is_right_and_affordable_is_timed():
    results = bench_backends([Wrong, "numpy", "reference"], ops="relu", **BRIEF)
    assert [bool(r.timing) for r in results.results] == [False, True, True, False, True, False]
    assert not results.ok
    assert "FAILED its check, so not timed: wrong values" in str(results)
    _, fast, slow = results.results[:3]
    assert (fast.ratio, slow.ratio) == (1, slow.timing.median / fast.timing.median)
    assert (fast.amount, fast.unit) == (2 * 4 * 64 * 256, "GB/s")


def test_own_shapes_in_float64():
    case = Case("matmul", {"m": 50, "k": 60, "n": 70}, "float64")
    (result,) = bench_backends(["numpy"], cases=[case], **BRIEF).results
    assert (result.amount, result.unit) == (2 * 50 * 60 * 70, "GFLOP/s")
    assert result.rate == result.amount / result.timing.median / 1e9


@pytest.mark.parametrize(
    ("rounds", "change"),
    [((1.05,) * 3, None), ((2.0,) * 3, 2.0), ((0.5,) * 3, 0.5), ((1.0, 2.0, 3.0), None)],
)
def test_only_a_change_beyond_the_noise_is_marked(rounds, change):
    old = Result("relu", "", "numpy", Timing((1.0, 1.0, 1.0)))
    assert Result("relu", "", "numpy", Timing(rounds)).change(old) == change


def test_command_records_and_compares(tmp_path, capsys):
    assert main([*COMMAND, "--op", "add", "--json"]) == 0
    data = json.loads(capsys.readouterr().out)
    assert set(data["machine"]["versions"]) == {"nativenn", "numpy", "python"}
    data["results"][0]["seconds"] = 1e3
    del data["results"][1]
    (tmp_path / "old.json").write_text(json.dumps(data))
    assert len(Results.load(tmp_path / "old.json").results) == 1
    assert main([*COMMAND, "--op", "add", "--compare", str(tmp_path / "old.json")]) == 0
    first, second = (line for line in capsys.readouterr().out.splitlines() if "GB/s" in line)
    assert "faster than 1000 s" in first
    assert second.endswith("new")
    assert main([*COMMAND, "--op", "relu", "--backends", f"{__name__}:Wrong"]) == 1


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"format": 1, "machine": {}, "results": [3]}'])
def test_a_foreign_file_is_refused_before_any_timing(tmp_path, capsys, text):
    (tmp_path / "old.json").write_text(text)
    assert main([*COMMAND, "--compare", str(tmp_path / "old.json")]) == 2
    assert "is not the output of nativenn bench --json" in capsys.readouterr().err


def test_plot(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    assert main([*COMMAND, "--op", "relu,linear", "--plot", str(tmp_path / "chart.png")]) == 0
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
    capsys.readouterr()
    for name in ("chart.txt", "missing/chart.png"):
        assert main([*COMMAND, "--plot", str(tmp_path / name)]) == 2
        assert capsys.readouterr().out == ""


def test_a_chart_names_the_instruction_set_and_the_threads(tmp_path):
    pytest.importorskip("matplotlib")
    backend = NativeBackend(isa="baseline", threads=1)
    results = bench_backends([backend], ops="relu", rounds=1, seconds=0.001, pause=0)
    plot(results, tmp_path / "chart.svg")
    assert "native: instruction set baseline, threads 1" in (tmp_path / "chart.svg").read_text()
