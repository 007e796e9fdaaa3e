"""`bench_kernel`."""

import numpy as np
import pytest

from nativenn.bench import bench_kernel, plot

BRIEF = {"rounds": 2, "seconds": 0, "pause": 0}
EXAMPLE = (np.random.default_rng(0).random(50).astype(np.float16),)


def test_a_kernel_that_fails_is_not_timed(tmp_path):
    results = bench_kernel({"wrong": np.copy, "right": np.fabs, "numpy": abs}, EXAMPLE, **BRIEF)
    wrong, right, reference = results.results
    assert wrong.timing is None
    assert "wrong values" in wrong.failure
    assert reference.ratio == reference.timing.median / right.timing.median
    assert not results.ok
    pytest.importorskip("matplotlib")
    plot(results, tmp_path / "chart.svg")
    assert "float16(50,)" in (tmp_path / "chart.svg").read_text()


def test_no_timed_call_gets_the_values_of_another():
    seen = []

    def reference(x):
        seen.append(x.tobytes())  # The check runs in a child, so only timed calls get here.
        return abs(x)

    assert bench_kernel({"mine": np.fabs, "numpy": reference}, EXAMPLE, **BRIEF).ok
    assert len(set(seen)) == len(seen) > 16


def test_it_needs_something_to_check_against():
    with pytest.raises(ValueError, match="a reference"):
        bench_kernel({"mine": abs}, EXAMPLE)
