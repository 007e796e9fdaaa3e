"""The checker on norms, attention and recurrent layers: its cases, and its bounds on real data."""

import numpy as np
import pytest

from nativenn import Chain
from nativenn.backends.numpy import NumpyBackend
from nativenn.check import CrossCheck, Mismatch, list_cases
from tests.check.faults import base, first_problem
from tests.check.layer_faults import LAYER_FAULTS
from tests.ops.boxed import Box, Boxed, BoxStorage
from tests.ops.examples import example, mapped, results_of, run, with_out
from tests.ops.helpers import assert_all_exact


@pytest.mark.parametrize("name", LAYER_FAULTS)
def test_a_case_finds_the_fault(name):
    backend, op = LAYER_FAULTS[name]
    assert first_problem(backend(), list_cases(op)) == "wrong values"


@pytest.fixture
def both():
    return CrossCheck("native", "numpy")


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("filler", ["-inf", "-1e9", "lowest"])
def test_bounds_hold_under_masks_that_hide_whole_rows(both, filler, causal, dtype, rng):
    q, k, v, dy = rng.standard_normal((4, 3, 2, 70, 16)).astype(dtype)
    filler = np.finfo(dtype).min if filler == "lowest" else float(filler)
    mask = np.where(np.arange(70) < [[0], [33], [70]], filler, 0).astype(dtype)[:, None, None]
    y, stats = both.attention(q, k, v, mask=mask, causal=causal)
    gradients = both.attention_backward(dy, q, k, v, y, stats, mask=mask, causal=causal)
    assert all(np.isfinite(t).all() for t in (y, *gradients))


def long_sequence(backend, op, rng, memory=0, gain=1):
    """Run both passes over 300 steps, with ``memory`` added to the gate that keeps the state."""
    gates, states = (4, 2) if op == "lstm" else (3, 1)
    x = rng.standard_normal((300, 3, gates, 32), np.float32)
    x[:, :, 1] += memory
    weight = rng.uniform(-gain, gain, (gates * 32, 32)).astype(np.float32) / np.float32(32**0.5)
    zeros = [np.zeros((3, 32), np.float32)] * states
    bias, lengths = [weight[:, 0]] * (op == "gru"), np.array([300, 0, 170])
    saved = np.empty((gates + 2, 300, 3, 32), np.float32)
    y, *last = getattr(backend, op)(
        x.reshape(300, 3, -1), weight, *bias, *zeros, lengths=lengths, saved=saved
    )
    getattr(backend, f"{op}_backward")(y, *last, saved, weight, lengths=lengths)


@pytest.mark.parametrize("kind", [{}, {"memory": 6}, {"gain": 14}], ids=["new", "slow", "chaotic"])
@pytest.mark.parametrize("op", ["lstm", "gru"])
def test_bounds_hold_over_long_sequences(both, op, kind, rng):
    long_sequence(both, op, rng, **kind)
    assert both.calls == 2


@pytest.mark.parametrize("op", ["lstm", "lstm_backward", "gru", "gru_backward"])
def test_bounds_stay_tight_at_the_end_of_a_long_sequence(op, rng):
    def hook(out, *rest):
        getattr(base, f"_{op}")(out, *rest)
        out[0 if op.endswith("backward") else -1] *= 1.0001

    faulty = type("Faulty", (NumpyBackend,), {f"_{op}": staticmethod(hook)})
    with pytest.raises(Mismatch, match=f"^{op}: "):
        long_sequence(CrossCheck(faulty, "numpy"), op.removesuffix("_backward"), rng)


@pytest.mark.parametrize("op", ["attention", "attention_backward", "lstm", "gru", "gru_backward"])
def test_optional_tensors_reach_a_backend_of_another_tensor_type(op):
    expected = run(base, op, example(op))
    for backend in (Chain(BoxStorage, "numpy"), CrossCheck(Boxed, "reference")):
        for args in (example(op), with_out(op)):
            result = mapped(getattr(backend, op)(**mapped(args, Box)), backend.to_numpy, Box)
            assert_all_exact(results_of(op, args, result), expected)
