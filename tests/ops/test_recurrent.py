import numpy as np
import pytest

from tests.bounds import PRINTED, assert_exact, assert_within
from tests.ops.examples import example, run
from tests.ops.helpers import NAN, assert_all_exact, assert_all_rounded

both_layers = pytest.mark.parametrize("op", ["lstm", "gru"])


def test_reset_gate_scales_the_product_and_its_bias(backend, dtype):
    x = (0.5 * np.array([1, -1], dtype) + 0.5).reshape(2, 1, 1).repeat(3, 2)
    halves = np.full((3, 1), 0.5, dtype)
    y, h = backend.gru(x, halves, halves.ravel(), np.zeros((1, 1), dtype))
    assert_within(y.ravel(), [0.161855, 0.231573], PRINTED)
    assert_exact(h, y[-1])


def test_reverse_direction_starts_at_the_last_real_step(backend, dtype):
    x = np.outer([1, 2, 9], [0.1, 0.2, 0.3, 0.4]).astype(dtype)[:, None]
    weight, zero, lengths = np.full((4, 1), 0.5, dtype), np.zeros((1, 1), dtype), np.array([2])
    for reverse, expected in [(False, 0.273098), (True, 0.224553)]:
        y, h, _ = backend.lstm(x, weight, zero, zero, lengths=lengths, reverse=reverse)
        assert_within(h, [[expected]], PRINTED)
        assert_exact(y[[0 if reverse else 1, 2]].ravel(), [h.item(), 0])


@both_layers
def test_sample_without_steps_keeps_its_state_and_ignores_its_inputs(backend, op, dtype):
    for name, steps in [(op, "x"), (f"{op}_backward", "dy")]:
        args = example(name, dtype) | {"lengths": np.array([0, 0])}
        args[steps][...] = NAN
        results = run(backend, name, args)
        states = [args[key] for key in ("h", "c", "dh", "dc") if key in args]
        assert_all_exact([t for t in results if t.ndim == 2], states)
        assert not any(t.any() for t in results if t.ndim > 2)


@both_layers
def test_saving_changes_no_result(backend, op, dtype):
    args = example(op, dtype)
    layer = getattr(backend, op)
    assert_all_exact(layer(**args), layer(**args | {"saved": None}))


@pytest.mark.parametrize("lengths", [None, [5, 0, 2]])
@pytest.mark.parametrize("reverse", [False, True])
@both_layers
def test_both_passes_match_pytorch(backend, torch, op, reverse, lengths, rng):
    gates, count = (4, 2) if op == "lstm" else (3, 1)
    x, dy = rng.normal(size=(5, 3, gates * 7)), rng.normal(size=(5, 3, 7))
    weight, bias = rng.normal(size=(gates * 7, 7)) / 3, rng.normal(size=gates * 7) * (op == "gru")
    states, dstates = rng.normal(size=(2, count, 3, 7))

    leaves = [torch.tensor(t, requires_grad=True) for t in (x, weight, bias, states)]
    eye, cell = torch.eye(gates * 7, dtype=torch.float64), getattr(torch, f"{op}_cell")
    ys, now = torch.zeros(dy.shape, dtype=torch.float64), leaves[3]
    for t in reversed(range(5)) if reverse else range(5):
        old = tuple(now) if op == "lstm" else now[0]
        new = cell(leaves[0][t], old, eye, leaves[1], 0 * leaves[2], leaves[2])
        new = torch.stack(new) if op == "lstm" else new[None]
        active = torch.tensor(lengths or [5] * 3)[:, None] > t
        ys[t], now = new[0] * active, torch.where(active, new, now)
    upstream = torch.tensor(dy), torch.tensor(dstates)
    expected = [
        t.detach().numpy() for t in (ys, now, *torch.autograd.grad((ys, now), leaves, upstream))
    ]

    options = {"lengths": lengths and np.array(lengths), "reverse": reverse}
    saved, biases = np.empty((gates + 2, *dy.shape)), [bias] * (op == "gru")
    y, *last = getattr(backend, op)(x, weight, *biases, *states, saved=saved, **options)
    gradients = getattr(backend, f"{op}_backward")(dy, *dstates, saved, weight, **options)
    dx, dp, first = gradients[0], gradients[-count - 1], np.array(gradients[-count:])
    dweight = np.tensordot(dp, saved[0], ([0, 1], [0, 1]))
    results = [y, np.array(last), dx, dweight, dp.sum((0, 1)), first]
    assert_all_rounded(results, expected, "float64")


@pytest.mark.parametrize(
    ("op", "change", "message"),
    [
        ("lstm", {"weight": np.ones((9, 3))}, r"must be \(4 \* H, H\)"),
        ("gru", {"x": np.ones((2, 9))}, r"must be \(T, N, features\)"),
        ("gru", {"x": np.ones((3, 2, 12))}, r"must have \(3, 2, 9\) to match the rows of weight"),
        ("gru", {"bias": np.ones(3)}, r"bias has shape \(3,\)"),
        ("lstm", {"c": np.ones((1, 3))}, r"c has shape \(1, 3\), but must have \(2, 3\)"),
        ("lstm", {"saved": np.ones((5, 3, 2, 3))}, r"must have \(6, 3, 2, 3\)"),
        ("lstm", {"lengths": np.array([1, 4])}, "lengths holds 4, but 3 steps only allow 0 to 3"),
        ("gru_backward", {"lengths": np.array([-1, 3])}, "lengths holds -1"),
        ("gru_backward", {"saved": np.ones((6, 3, 2, 3))}, "to match dy"),
    ],
)
def test_refusals(backend, op, change, message):
    with pytest.raises(ValueError, match=f"^{op}: .*{message}"):
        getattr(backend, op)(**example(op) | change)
