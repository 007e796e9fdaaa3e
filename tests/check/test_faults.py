"""The checker catches every fault, and passes what only rounds differently."""

import numpy as np
import pytest

from nativenn.backends.numpy import NumpyBackend
from nativenn.backends.reference import ReferenceBackend
from nativenn.check import check_backend
from nativenn.traits._functions import FUNCTIONS
from tests.check.faults import FAULTS, base, running_sum


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_caught(name, monkeypatch):
    """The seeded cases alone find these. test_fixed_cases.py has faults for the others."""
    monkeypatch.setattr("nativenn.check._cases._case.fixed_cases", lambda op: ())
    backend, op, problem = FAULTS[name]
    # A quick check runs some of the same cases, and is enough for most faults.
    report = check_backend(backend(), ops=op, quick=True, jobs=1)
    if not any(problem in (None, failure.problem) for failure in report.failures):
        report = check_backend(backend(), ops=op)
    assert not report.ok
    assert problem is None or problem in [failure.problem for failure in report.failures]


def test_fault_at_a_large_size_is_caught_in_a_subclass_of_the_reference():
    class Short(ReferenceBackend):
        def _scale(self, dst, factor):
            dst.reshape(-1)[:65_536] *= factor

    assert not check_backend(Short(), ops="scale").ok


class BlocksBackward(NumpyBackend):
    """Sums in short blocks from the far end, in the call's own type."""

    def _gemm(self, out, a, b, trans_a, trans_b, alpha, beta):
        a, b = a.swapaxes(-1, -2) if trans_a else a, b.swapaxes(-1, -2) if trans_b else b
        total = beta * out if beta else np.zeros_like(out)
        for k in reversed(range(0, a.shape[-1], 96)):
            total += (alpha * a[..., k : k + 96]) @ b[..., k : k + 96, :]
        out[...] = total

    def _bias_grad(self, out, d, axis):
        if out.size:
            rows = np.moveaxis(d, axis, -1).reshape(-1, out.size)
            blocks = [running_sum(rows[i : i + 512]) for i in range(0, len(rows) + 1, 512)]
            out[...] = running_sum(np.array(blocks))


class OtherFormulas(NumpyBackend):
    def _sigmoid(self, out, x):
        out[...] = np.exp(-np.logaddexp(0, -x))

    def _tanh_grad(self, out, z, d):
        out[...] = d * (1 - z) * (1 + z)

    def _softmax(self, out, x, axis):
        self._log_softmax(out, x, axis)
        np.exp(out, out=out)

    def _scaled_diff(self, out, a, b, scale):
        out[...] = scale * (a.astype(np.float64) - b)

    def _adam_step(self, dst, grad, moms, vels, top, step, lr, beta1, beta2, eps, decay, decoupled):
        lr, beta1, beta2 = map(dst.dtype.type, (lr, beta1, beta2))
        one = dst.dtype.type(1)
        if decoupled:
            dst -= lr * decay * dst
        elif decay:
            grad = grad + decay * dst
        moms += (one - beta1) * (grad - moms)
        vels += (one - beta2) * (grad * grad - vels)
        vels = vels if top is None else np.maximum(top, vels, out=top)
        first, second = (one - beta ** dst.dtype.type(step) for beta in (beta1, beta2))
        dst -= lr * (moms / first) / (np.sqrt(vels / second) + eps)


class RoundsAtTheEnd(NumpyBackend):
    def _elementwise_chain(self, out, steps, inputs, keep):
        wide = [t.astype(np.float64) for t in inputs]
        results = base.elementwise_chain(steps, wide, keep=keep, shape=out[0].shape)
        for target, result in zip(out, results, strict=True):
            target[...] = result


class Mirrored(NumpyBackend):
    """Visits channels and samples in the opposite order."""

    def _conv2d_forward(self, out, x, w, window, groups):
        if groups == 1:
            x, w = x[:, ::-1].copy(), w[:, ::-1].copy()
        base._conv2d_forward(out, x, w, window, groups)

    def _batch_moments(self, mean, var, x):
        base._batch_moments(mean, var, x[::-1].copy())


class Approximate(NumpyBackend):
    """Is a few ULPs off, and flushes subnormal results to zero."""

    def _tanh(self, out, x):
        out[...] = np.tanh(x.astype(np.float64)) * (1 - 3 * float(np.finfo(x.dtype).eps))

    def _elementwise(self, out, function, inputs):
        base._elementwise(out, function, inputs)
        if FUNCTIONS[function].rounds == "freely" and not function.endswith("_grad"):
            out *= 1 + 3 * np.finfo(out.dtype).eps
        out[np.abs(out) < np.finfo(out.dtype).tiny] = 0

    def _mul(self, dst, a):
        dst *= a
        dst[np.abs(dst) < np.finfo(dst.dtype).tiny] = 0


@pytest.mark.parametrize(
    ("backend", "ops"),
    [
        (BlocksBackward, ["gemm", "bias_grad"]),
        (OtherFormulas, ["sigmoid", "tanh_grad", "softmax", "scaled_diff", "adam_step"]),
        (Mirrored, ["conv2d_forward", "batch_moments"]),
        (Approximate, ["tanh", "mul", "elementwise", "elementwise_chain"]),
        (RoundsAtTheEnd, ["elementwise_chain"]),
    ],
)
@pytest.mark.parametrize("quick", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_other_rounding_passes(backend, ops, quick):
    report = check_backend(backend, ops=ops, quick=quick)
    assert report.ok, str(report)
    assert all(0 < outcome.share <= 1 for outcome in report.outcomes.values())
