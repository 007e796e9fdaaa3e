"""One compiled function at many lengths: its results, how often it is traced, and its memory."""

import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from threading import Barrier

import numpy as np
import pytest

import nativenn
from nativenn import nn, ops
from nativenn._graph import plan_cache, workspace
from tests.bounds import assert_exact
from tests.graph.backends import BACKENDS
from tests.graph.convnets import RandomNet
from tests.graph.length_programs import KINDS, LENGTHS, LengthProgram, inputs_of
from tests.graph.test_channels_last import with_statistics
from tests.graph.test_random_graphs import assert_alike

MEGABYTE = 2**20


class Counted:
    """A compiled function that counts its traces."""

    def __init__(self, f, backend="native"):
        traces = self._traces = []
        self.call = nativenn.compile(lambda *args: traces.append(1) or f(*args), backend=backend)

    @property
    def traces(self):
        return len(self._traces)


def with_gradients(program):
    def f(x, y):
        grads = nativenn.grad(lambda x, y: ops.sum(ops.sin(program(x, y))), (0, 1))(x, y)
        return program(x, y), *grads

    return f


def assert_equals_fresh_traces(program, backend):
    f = with_gradients(program)
    shared = nativenn.compile(f, backend=backend)
    fresh = cache(lambda lengths: nativenn.compile(f)(*inputs_of(lengths)))
    for lengths in [*LENGTHS, *LENGTHS[::-2]]:
        assert_alike(shared(*inputs_of(lengths)), fresh(lengths))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(5))
def test_a_random_program_equals_a_fresh_trace_at_each_length(seed, kind):
    assert_equals_fresh_traces(LengthProgram(seed, kind, steps=4), "native")


@pytest.mark.parametrize("name", ["reference", "numpy", "decomposing", "chain", "cross", "torch"])
@pytest.mark.parametrize(("seed", "kind"), [(10, "formulas"), (11, "branches")])
def test_so_it_does_on_every_backend(seed, kind, name):
    if name == "torch":
        pytest.importorskip("torch")
    backend = BACKENDS[name]() if name in BACKENDS else name
    assert_equals_fresh_traces(LengthProgram(f"{name}{seed}", kind, steps=4), backend)


@pytest.mark.parametrize("seed", [1, 2])
def test_a_convolutional_network_equals_a_fresh_one_at_each_size(seed):
    net = RandomNet(seed, axes=1 if seed % 4 == 2 else 2, steps=6)

    def build():
        model = nn.Model(net, net.shape, dtype="float64")
        return with_statistics(model, np.random.default_rng(seed))

    def results(model, x):
        predicted, ys = model.predict(x), model.forward(x)
        dx = model.backward(tuple(np.cos(np.asarray(y)) for y in ys), input_grad=True)
        return [*predicted, dx, *model.gradients().values()]

    shared = build()
    for batch, *size in (2, 6, 6), (3, 9, 7), (1, 4, 13), (2, 1, 2), (5, 17, 16):
        shape = batch, net.shape[0], *size[: len(net.shape) - 1]
        x = np.random.default_rng(size).normal(size=shape)
        assert_alike(results(shared, x), results(build(), x))


@pytest.mark.parametrize("seed", range(20, 30))
def test_a_program_of_formulas_is_traced_no_more_once_its_lengths_are_free(seed):
    counted = Counted(with_gradients(LengthProgram(seed)))
    for n in range(20, 32):
        counted.call(*inputs_of((n, n + 17)))
    assert counted.traces == 2


def test_520_lengths_in_order_twice_are_traced_once():
    counted = Counted(lambda x: x / x.shape[0])
    for n in [*range(2, 522)] * 2:
        assert_exact(counted.call(np.full(n, 2.0 * n)), np.full(n, 2))
    assert counted.traces == 2  # The first shape, and then one with its length free.


@pytest.mark.parametrize(("length_of", "traces"), [(lambda x: x.shape[0], 2), (len, 10)])
def test_threads_trace_no_shape_that_one_of_them_has_seen(length_of, traces):
    counted = Counted(lambda x: x + length_of(x), backend=_Meeting())

    def run_all(_):
        return [counted.call(np.zeros(n))[0] for n in range(2, 12)]

    expected = run_all(0)
    _Meeting.barrier = Barrier(4, timeout=60)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(run_all, range(4))) == [expected] * 4
    finally:
        _Meeting.barrier = None
    assert (expected, counted.traces) == (list(range(2, 12)), traces)


class _Meeting(type(nativenn.get_backend("numpy"))):
    """Holds each thread in its kernel until four are there, so that each needs its own arena."""

    barrier = None

    def _elementwise(self, *args):
        if self.barrier is not None:
            self.barrier.wait()
        super()._elementwise(*args)


def growth(call, first, others):
    """Return the bytes that calls at the ``others`` lengths keep, beyond those at the ``first``."""
    tracemalloc.start()
    try:
        sizes = []
        for lengths in first, others:
            for n in lengths:
                call(n)
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    return sizes[1] - sizes[0]


@pytest.mark.parametrize(("length_of", "count"), [(lambda x: x.shape[0], 128), (len, 8)])
def test_a_table_is_kept_once_for_all_lengths(length_of, count):
    table = np.arange(MEGABYTE, dtype="float64").reshape(-1, 4)
    f = nativenn.compile(lambda ids: ops.take(table, ids, 0) * length_of(ids))

    def call(n):
        assert_exact(f(np.arange(n)), table[:n] * n)

    assert growth(call, [130, 129], range(1, count + 1)) < table.nbytes / 4


def test_the_parts_of_a_table_that_numpy_cuts_are_bounded(monkeypatch):
    monkeypatch.setattr(plan_cache, "MAX_BYTES", 2 * MEGABYTE)
    table = np.arange(MEGABYTE // 32, dtype="float64")
    f = nativenn.compile(lambda x: x + table[: x.shape[0]])
    lengths = range(len(table), len(table) - 64, -1)
    assert growth(lambda n: f(np.ones(n)), lengths[:8], lengths[8:]) < MEGABYTE


def test_reflect_padding_keeps_no_indices_for_each_length(monkeypatch):
    monkeypatch.setattr(workspace, "_MAX_BOUND_BYTES", MEGABYTE // 4)
    x = np.arange(50_000, dtype="float32")

    def call(n):
        assert ops.pad(x[:n], 1, "reflect")[[0, -1]].tolist() == [1, n - 2]

    assert growth(call, [len(x) - 1, len(x)], range(len(x) - 600, len(x))) < MEGABYTE
