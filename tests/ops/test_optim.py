import numpy as np
import pytest

from tests.bounds import assert_exact, assert_rounded
from tests.ops.examples import example
from tests.ops.helpers import INF, LENGTHS, NAN, assert_all_rounded, integers


def follow(optimizer, torch, start, grads, **settings):
    """Return where one of PyTorch's optimizers takes ``start``, in float64, and its state."""
    p = torch.tensor(start, dtype=torch.float64, requires_grad=True)
    optimizer = optimizer([p], **settings)
    for grad in grads:
        p.grad = torch.tensor(grad, dtype=torch.float64)
        optimizer.step()
    return p.detach().numpy(), {name: np.asarray(t) for name, t in optimizer.state[p].items()}


def test_adam_adds_eps_after_the_bias_correction(backend, dtype):
    p, moms, vels = np.zeros((3, 1), dtype)
    backend.adam_step(p, np.array([1e-8], dtype), moms, vels, step=1, lr=0.1)
    assert_rounded(p, [-0.05])


def test_adam_p_at_every_length(backend, dtype, rng):
    for shape in [(), *LENGTHS]:
        dst, moms = integers(rng, shape, dtype), integers(rng, shape, dtype)
        expected = dst - moms / 2
        backend.adam_p(dst, -2, moms, np.full(shape, 9, dtype), 1)
        assert_exact(dst, expected)


def test_adam_p_divides_by_zero_as_ieee_does(backend, dtype):
    dst = np.zeros(4, dtype)
    backend.adam_p(dst, 1, np.array([1, -1, 0, 1], dtype), np.array([0, 0, 0, -1], dtype), 0)
    assert_exact(dst, [INF, -INF, NAN, NAN])


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize(("weight_decay", "decoupled"), [(0, False), (0.3, False), (0.3, True)])
def test_adam_follows_pytorch(backend, torch, amsgrad, weight_decay, decoupled, dtype, rng):
    settings = {"lr": 0.1, "betas": (0.8, 0.6), "eps": 1e-2, "weight_decay": weight_decay}
    p, *grads = rng.normal(size=(7, 37)).astype(dtype)
    optimizer = torch.optim.AdamW if decoupled else torch.optim.Adam
    end, state = follow(optimizer, torch, p, grads, amsgrad=amsgrad, **settings)
    moms, vels, top = np.zeros((3, 37), dtype)
    options = {"decoupled": decoupled, "max_vels": top if amsgrad else None}
    for step, grad in enumerate(grads, 1):
        backend.adam_step(p, grad, moms, vels, step=step, **options, **settings)
    expected = [end, state["exp_avg"], state["exp_avg_sq"], state.get("max_exp_avg_sq", 0 * end)]
    assert_all_rounded([p, moms, vels, top], expected, dtype)


@pytest.mark.parametrize("weight_decay", [0, 0.3])
@pytest.mark.parametrize(("momentum", "nesterov"), [(0, False), (0.9, False), (0.9, True)])
def test_sgd_follows_pytorch(backend, torch, momentum, nesterov, weight_decay, dtype, rng):
    settings = {"lr": 0.1, "momentum": momentum, "nesterov": nesterov, "weight_decay": weight_decay}
    p, *grads = rng.normal(size=(7, 37)).astype(dtype)
    end, state = follow(torch.optim.SGD, torch, p, grads, **settings)
    velocity = np.zeros_like(p)
    for grad in grads:
        backend.sgd_step(p, grad, velocity, **settings)
    assert_all_rounded([p, velocity], [end, state.get("momentum_buffer", 0 * end)], dtype)


def test_plain_sgd_needs_no_velocity(backend, dtype):
    p = np.array([1, 2, INF], dtype)
    backend.sgd_step(p, np.array([2, -2, 1], dtype), None, lr=0.5)
    assert_exact(p, [0, 3, INF])


@pytest.mark.parametrize(
    ("op", "change", "message"),
    [
        ("adam_step", {"step": 0}, "step is 0, but must be at least 1"),
        ("adam_step", {"betas": (0.9, 1)}, r"betas\[1\] is 1.0, but .* less than 1"),
        ("adam_step", {"betas": (0.9,)}, "betas has 1 entries, but needs 2"),
        ("adam_step", {"lr": NAN}, "lr is nan"),
        ("adam_step", {"eps": -1}, "eps is -1.0"),
        ("sgd_step", {"velocity": None}, "momentum is 0.9, so it needs a velocity"),
        ("sgd_step", {"momentum": 0, "nesterov": True}, "nesterov needs a momentum"),
        ("sgd_step", {"weight_decay": INF}, "weight_decay is inf"),
    ],
)
def test_refusals(backend, op, change, message):
    args = example(op) | change
    with pytest.raises(ValueError, match=f"^{op}: {message}"):
        getattr(backend, op)(**args)
    assert_exact(args["dst"], example(op)["dst"])
