"""Lengths that come from values: results, how often they are traced, training, and limits."""

import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nativenn
from nativenn import nn, ops, optim
from nativenn._graph import segments
from nativenn.check import check_gradients
from tests.bounds import assert_exact, assert_rounded
from tests.graph.backends import BACKENDS
from tests.graph.test_many_lengths import Counted
from tests.graph.test_random_graphs import assert_alike

# Counts of 0 and 1, equal ones, and ones that outgrow every arena so far.
COUNTS = [(9, 4), (9, 0), (9, 1), (9, 9), (1, 1), (0, 0), (30, 7), (30, 2), (400, 390), (9, 4)]


def with_positives(length, count, width=3):
    """Return rows of which ``count`` start with a positive number."""
    rng = np.random.default_rng([length, count])
    x = rng.normal(size=(length, width))
    x[:, 0] = np.abs(x[:, 0]) * rng.permutation([1] * count + [-1] * (length - count))
    return x


def filtered_twice(np, x):
    """Uses values from before each reading after it, and branches on both lengths."""
    early = np.sin(x)
    rows = x[x[:, 0] > 0]
    n = rows.shape[0]
    rows = np.tanh(rows) * np.arange(n)[:, None] if n > 2 else rows * 2 + n
    entries = rows[rows > 0.3]
    if entries.shape[0] % 3 == 1:
        entries = np.concatenate([entries, early.reshape(early.size)])
    return entries * (n + 1) + early.sum(), rows, n


class Ops:
    sin, tanh, arange, concatenate = map(staticmethod, (ops.sin, ops.tanh, ops.arange, ops.concat))


@pytest.mark.parametrize("name", ["native", "numpy", "reference", "chain", "cross", "torch"])
def test_a_function_is_right_when_its_conditions_fail_midway(name):
    if name == "torch":
        pytest.importorskip("torch")
    backend = BACKENDS[name]() if name in BACKENDS else name
    f = nativenn.compile(lambda x: filtered_twice(Ops, x), backend=backend)
    for counts in COUNTS:
        x = with_positives(*counts)
        (*found, n), (*expected, count) = f(x), filtered_twice(np, x)
        assert_alike(found, expected)
        assert (n, type(n)) == (count, int)


def test_a_new_value_is_no_new_trace():
    counted = Counted(lambda x: ops.exp(x[x[:, 0] > 0]).sum(1))
    for length in (20, 21):
        counted.call(with_positives(length, 5))
    before = counted.traces
    for length, count in [*((40, n) for n in range(2, 40)), (700, 600), (3, 2)]:
        x = with_positives(length, count)
        assert_rounded(counted.call(x), np.exp(x[x[:, 0] > 0]).sum(1))
    assert counted.traces == before


def test_each_outcome_of_a_condition_is_traced_once():
    counted = Counted(lambda x: x * (2 if ops.nonzero(x > 0)[0].shape[0] > 4 else 3))
    for count in [1, 7, 2, 8, 3, 5, 0, 9]:
        x = with_positives(9, count, 1)
        assert_exact(counted.call(x), x * (2 if count > 4 else 3))
    assert counted.traces == 2


def test_a_function_may_need_one_length_and_names_another():
    f = nativenn.compile(lambda x: x[x > 0].reshape(2, 2))
    assert_exact(f(np.array([1.0, -1, 2, 3, 0, 4])), [[1, 2], [3, 4]])
    with pytest.raises(ValueError, match=r"shape \(3,\) does not fit"):
        f(np.array([1.0, -1, 2, 3, 0, -4]))
    assert_exact(f(np.array([0, 5.0, 6, 7, 8, 0])), [[5, 6], [7, 8]])


def test_a_length_that_cancels_out_is_not_waited_for():
    def f(x):
        y = x.reshape(x.size)
        n = ops.nonzero(y > 0)[0].shape[0]
        return ops.zeros((n + 7 * x.shape[0]) - n), ops.ones(7 * x.shape[0])

    compiled = nativenn.compile(f)
    for length in (2, 3, 4):
        assert [t.shape for t in compiled(np.ones((length, 2)))] == [(7 * length,)] * 2


def test_large_arguments_are_borrowed_by_every_plan_that_is_tried():
    f = nativenn.compile(lambda x: (y := x[x > 0]) * (2 if y.shape[0] % 2 else 3))
    for count in (5, 20_000, 7, 2):
        x = np.where(np.arange(30_000) < count, 1.0, -1.0)
        assert_exact(f(x), np.full(count, 2 if count % 2 else 3))


def test_threads_share_plans_and_not_lengths():
    f = nativenn.compile(lambda x: filtered_twice(Ops, x)[0])
    inputs = [with_positives(*counts) for counts in COUNTS * 3]
    with ThreadPoolExecutor(3) as pool:
        for x, y in zip(inputs, pool.map(f, inputs), strict=True):
            assert_alike([y], [filtered_twice(np, x)[0]])


class Tally(nn.Layer):
    """Counts its passes in its state."""

    def init(self, ctx, input_shape):
        ctx.add_state("passes", 1)

    def output_shape(self, input_shape):
        return input_shape

    def forward(self, ctx, x):
        if ctx.training:
            ctx.backend.load(ctx.state["passes"], ctx.backend.to_numpy(ctx.state["passes"]) + 1)
        return x

    def backward_input(self, ctx, dy):
        return dy


class Routed(nn.Module):
    """Only some rows pass the last layer. With ``masking``, all do, and the others are zeroed."""

    def __init__(self, masking=False):
        self.norm, self.tally, self.drop = nn.BatchNorm(), Tally(), nn.Dropout(0.25)
        self.first, self.last, self.masking = nn.Linear(5), nn.Linear(2), masking

    def forward(self, x):
        keep, h = x[:, 0] > 0, self.drop(self.tally(self.norm(self.first(x))))
        if self.masking:
            total = (ops.tanh(self.last(h)) * keep[:, None]).sum(0)
            return h[:, :2] + total * ops.where(keep.astype("int64").sum() % 2 == 1, 2.0, 1.0)
        y = ops.tanh(self.last(h[keep]))
        return h[:, :2] + y.sum(0) * (2 if y.shape[0] % 2 else 1)


def assert_same_state(model, twin):
    ours, theirs = model.state_dict(), twin.state_dict()
    assert_alike(list(ours.values()), [theirs[name] for name in ours])


@pytest.mark.parametrize("backend", ["native", "numpy"])
def test_a_step_that_starts_again_changes_the_model_once(backend):
    models = [nn.Model(Routed(each), 3, dtype="float64", backend=backend) for each in (False, True)]
    trainers = [nn.Trainer(model, nn.MseLoss(), optim.Sgd(0.1)) for model in models]
    for counts in [(9, 4), (9, 3), (9, 0), (9, 1), (12, 12), (30, 7), (9, 4)]:
        x = with_positives(*counts)
        for trainer in trainers:
            trainer.step(x, x[:, :2])
        assert_same_state(*models)
        assert_alike([models[0].predict(x)], [models[1].predict(x)])
    assert_exact(models[0].state_dict()["tally.passes"], [7])


class Positives(nn.Module):
    def __init__(self):
        self.scale = nn.Linear(2)

    def forward(self, x):
        return self.scale(x[x[:, 0] > 0])


def test_a_models_output_may_have_such_a_length():
    model = nn.Model(Positives(), 3, dtype="float64")
    whole = nn.Model({"scale": nn.Linear(2)}, 3, dtype="float64")
    whole.load_state_dict(model.state_dict())
    for counts in [(9, 4), (9, 0), (700, 300), (9, 1)]:
        x = with_positives(*counts)
        keep = x[:, 0] > 0
        y = model.forward(x)
        assert_alike([y, model.predict(x)], [whole.forward(x)[keep]] * 2)
        dy = np.zeros((len(x), 2))
        dy[keep] = y
        assert_alike([model.backward(y, input_grad=True)], [whole.backward(dy, input_grad=True)])
    assert model.predict(np.empty((0, 3))).shape == (0, 2)
    assert "read" in [row.kernel for row in model.profile(x, training=True).rows]
    with pytest.raises(ValueError, match="cannot be joined"):
        model.predict(with_positives(9, 4), batch_size=4)


class Flattened(nn.Module):
    def forward(self, x):
        return x[x > 0].reshape(x.shape[0], -1)


def test_a_built_in_loss_takes_an_output_of_such_a_length():
    trainer = nn.Trainer(nn.Model(Flattened(), 4, dtype="float64"), nn.MseLoss(), optim.Sgd(0.1))
    for rows, width in [(2, 2), (3, 2), (3, 1), (5, 3)]:
        x = np.where(np.arange(4) < width, 3.0, -1.0) * np.ones((rows, 1))
        assert_rounded(trainer.evaluate(x, np.ones((rows, width)))["loss"], 4.0)


def test_a_loss_may_read_lengths_from_its_targets():
    @nn.loss
    def paired(output, y):
        return ops.square(output[y > 0].reshape(2, 2) - 1).mean()

    model = nn.Model(nn.Linear(1), 3, dtype="float64")
    trainer = nn.Trainer(model, paired, optim.Sgd(0.1))
    for length in (7, 9):
        x = with_positives(length, 4)
        expected = np.square(model.predict(x)[x[:, 0] > 0] - 1).mean()
        assert_rounded(trainer.step(x, x[:, :1]), expected)


def test_a_forward_pass_keeps_neither_its_data_nor_its_model():
    model, x = nn.Model(Positives(), 3, dtype="float64"), with_positives(9, 4)
    gc.disable()
    try:
        model.forward(x)
        data, store = weakref.ref(x), weakref.ref(model._store)
        del x
        assert data() is None
        del model
        assert store() is None
    finally:
        gc.enable()


def test_the_checker_of_gradients_says_why_it_refuses():
    with pytest.raises(ValueError, match="cannot run in pieces"):
        check_gradients(lambda x: ops.sin(x[x > 0]), with_positives(4, 2))


def test_the_limit_counts_what_is_needed_now_and_leaves_the_function_usable(monkeypatch):
    monkeypatch.setattr(segments, "MAX_BYTES", 100_000)
    f = nativenn.compile(lambda x, counts: ops.repeat(x, counts).sum())
    for count in (3, 2000, 2500, 2700, 5):
        assert f(np.ones(2), np.array([count, 1])) == count + 1
        with pytest.raises(ValueError, match=r"too large: with \[20001\]"):
            f(np.ones(2), np.array([20_000, 1]))


CAPPED = """
import resource
import numpy as np
from nativenn import ops
ops.repeat(np.ones(2), np.array([1, 2]))
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**28,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
for count in 2**29, 2**40, 2**62:
    try:
        ops.repeat(np.ones(4), np.full(4, count))
    except ValueError as error:
        print("too large" in str(error))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_huge_length_is_refused_under_a_cap_on_memory_and_time():
    done = subprocess.run([sys.executable, "-c", CAPPED], capture_output=True, text=True)
    assert done.stdout.split() == ["True"] * 3, done.stderr
