"""What follows from lengths alone is computed once for a shape, and no stale length is taken."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nativenn
from nativenn import nn, ops, optim
from nativenn.backends.numpy import NumpyBackend
from tests.bounds import assert_exact, assert_rounded


class Watched(NumpyBackend):
    """Counts its running sums. With ``fails``, it spoils a result and stops, as Ctrl-C might."""

    sums, fails = 0, False

    def _cumsum(self, out, x, axis):
        self.sums += 1
        if self.fails:
            out[...] = np.nan
            raise KeyboardInterrupt
        super()._cumsum(out, x, axis)


def test_a_known_shape_does_no_work_on_lengths_whatever_ran_in_between():
    backend = Watched()
    ramp = nativenn.compile(
        lambda x: ops.exp(x) * ops.cumsum(ops.ones(x.shape[1])), backend=backend
    )
    shapes = [(2, 900), (3, 800), (2, 300), (3, 300), (3, 700)]
    for _ in range(2):
        for rows, n in shapes:
            assert_exact(ramp(np.zeros((rows, n))), np.tile(np.arange(1, n + 1), (rows, 1)))
    backend.sums = 0
    for rows, n in shapes[1:] * 2:
        ramp(np.zeros((rows, n)))
    assert backend.sums == 0


def test_an_interruption_leaves_no_half_made_result_for_another_shape():
    backend = Watched()
    ramp = nativenn.compile(lambda x: x + ops.cumsum(ops.ones(x.shape[1])), backend=backend)
    for shape in (9, 9), (8, 8), (3, 5):
        ramp(np.zeros(shape))
    backend.fails = True
    with pytest.raises(KeyboardInterrupt):
        ramp(np.zeros((2, 5)))
    backend.fails = False
    assert_exact(ramp(np.zeros((3, 5))), [[1, 2, 3, 4, 5]] * 3)


class Positions(nn.Module):
    def __init__(self):
        self.table = nn.Parameter((9,), np.linspace(0, 1, 9))

    def forward(self, x):
        return x + ops.cumsum(self.table[: x.shape[1]])


def test_invariant_work_follows_its_weights():
    backend = Watched()
    model = nn.Model(Positions(), 9, dtype="float64", backend=backend)

    def assert_right(table):
        for n in (9, 8, 5, 5, 8):
            assert_rounded(model.predict(np.zeros((1, n)))[0], np.cumsum(table[:n]))

    assert_right(np.linspace(0, 1, 9))
    backend.sums = 0
    model.predict(np.zeros((1, 5)))
    assert backend.sums == 0
    model.load_state_dict({"table": np.ones(9)})
    assert_right(np.ones(9))
    nn.Trainer(model, nn.MseLoss(), optim.Sgd(0.1)).step(np.zeros((2, 9)), np.ones((2, 9)))
    assert_right(model.state_dict()["table"])
    held = model.parameters()["table"]
    for value in (2, 3):
        held[:] = value
        assert_right(held)


def test_a_length_of_an_ended_trace_is_not_returned_as_one_of_this():
    kept = []
    keep = nativenn.compile(lambda x: kept.append(x.shape[0]) or x)
    for n in (2, 3):
        keep(np.ones(n))
    with pytest.raises(RuntimeError, match=r"keep int\(length\)"):
        nativenn.compile(lambda x: (x, kept[-1]))(np.ones(7))


@pytest.mark.parametrize("f", [ops.arange, ops.ones, lambda n: ops.ones(2) * n])
def test_a_plan_made_during_a_trace_does_not_take_its_lengths(f):
    def outer(x):
        n = x.shape[0]
        with ThreadPoolExecutor(1) as pool:
            inner = nativenn.compile(lambda y: y.sum() + f(n).sum())
            return x + pool.submit(inner, np.ones(4)).result()

    compiled = nativenn.compile(outer)
    for n in (2, 3, 5):
        assert_exact(compiled(np.zeros(n)), np.full(n, 4 + f(n).sum()))
