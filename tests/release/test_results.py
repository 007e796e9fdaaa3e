"""One seed gives the weights, shuffling, dropout and resumed runs that it gave when released.

The files in ``recorded`` were written by the release, on its `reference` backend.
"""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from nativenn import nn
from tests.bounds import assert_rounded, assert_within
from tests.nn.support import SAME_FORMULA
from tests.release import runs

FOLDER = Path(__file__).with_name("recorded")
RESULTS = load_file(FOLDER / "results.safetensors")

SAME_RUN = {"float64": SAME_FORMULA, "float32": 3e-5}
"""As a share of a run's largest result. In float32, each operation differs by about 1e-7, which
five updates and a batch norm amplify some tenfold. Another mask or shuffle differs by 1e-2."""
SAME_DRAW = 2
"""Rounding units. NumPy scales a draw with a fused multiply-add on some CPUs, and not on others."""

networks = pytest.mark.parametrize("name", runs.NETWORKS)


def recorded(*stage):
    prefix = "/".join(stage) + "/"
    return {key.removeprefix(prefix): a for key, a in RESULTS.items() if key.startswith(prefix)}


def assert_as_recorded(seen, name, dtype, stage):
    expected = recorded(name, dtype, stage)
    largest = max(np.abs(value).max() for value in expected.values())
    for key, value in expected.items():
        assert_within(seen[key], value, SAME_RUN[dtype] * largest)


@networks
def test_first_weights(name, backend, dtype):
    state = runs.start(name, backend, dtype).model.state_dict()
    expected = recorded(name, dtype.name, "first")
    assert {k: a.dtype for k, a in state.items()} == {k: a.dtype for k, a in expected.items()}
    for key, value in expected.items():
        assert_rounded(state[key], value, scale=np.abs(value).max(), units=SAME_DRAW, dtype=dtype)


@pytest.mark.parametrize("name", runs.READY_MADE)
def test_first_weights_of_the_ready_made_networks(name):
    assert_rounded(runs.first_weights(name), RESULTS[f"ready/{name}"], units=SAME_DRAW)


@networks
def test_steps_with_dropout_and_shuffling(name, backend, dtype):
    assert_as_recorded(runs.train(runs.start(name, backend, dtype)), name, dtype.name, "trained")


@networks
def test_a_run_that_the_release_saved_goes_on_alike(name, backend):
    trainer = nn.Trainer.load(FOLDER / f"{name}.safetensors", backend=backend, custom=runs.CUSTOM)
    assert_as_recorded(runs.train(trainer), name, "float64", "resumed")


@networks
def test_a_run_that_is_saved_today_goes_on_alike(name, tmp_path):
    trainer = runs.start(name, "native", "float64")
    runs.train(trainer)
    trainer.save(tmp_path / "run")
    resumed = nn.Trainer.load(tmp_path / "run", custom=runs.CUSTOM)
    assert_as_recorded(runs.train(resumed), name, "float64", "resumed")
