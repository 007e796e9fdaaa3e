"""What the passes and the memory plan make of a graph, and what that costs."""

import sys

import numpy as np
import pytest

import nativenn
from nativenn import ops
from nativenn._graph import passes
from nativenn._graph.arena import ArenaLayout
from nativenn._graph.plan import Plan
from nativenn._graph.tensor import Spec
from nativenn._graph.trace import tracing
from nativenn._graph.trees import flatten
from nativenn.backends.native import NativeBackend
from tests.bounds import assert_exact, assert_rounded

FLOAT = np.dtype("float32")


def planned(f, *shapes, backend="native"):
    with tracing(FLOAT, nativenn.get_backend(backend)) as trace:
        inputs = [trace.input(("x", i), Spec(shape, FLOAT)) for i, shape in enumerate(shapes)]
        for i, y in enumerate(flatten(f(*inputs))[0]):
            trace.output(("y", i), y)
    return Plan(trace.graph, trace.backend, None).memory


def arena_of(f, *shapes):
    buffers = planned(f, *shapes).scratch
    return ArenaLayout(buffers, [buffer.value.size for buffer in buffers])


def kernels(f, *shapes, **options):
    idle = ("input", "output", "constant", "reshape")
    return [
        node.op.name for node in planned(f, *shapes, **options).graph if node.op.name not in idle
    ]


def test_a_graph_prints():
    assert str(planned(lambda x: ops.exp(x).sum(0), (2, 3)).graph).splitlines()[1:3] == [
        "[0] %1: float32[2, 3] = exp(%0)",
        "[0] %2: float32[3] = reduce_sum(%1, axis=0)",
    ]


def test_a_chain_with_broadcasts_and_masks_is_one_pass_in_place():
    def f(x, b):
        y = ops.gelu(x * 2 + b)
        return ops.where((y > 0) & ~(x > 1), y, ops.exp(y))

    assert kernels(f, (64, 32), (32,)) == ["elementwise_chain"]
    assert arena_of(f, (64, 32), (32,)).sizes == {FLOAT: 64 * 32 + 32}


def test_the_arena_is_little_more_than_what_is_live_at_once():
    def grow(x):
        y = x
        for _ in range(100):
            y = ops.concat([y, x])
        return y

    assert arena_of(grow, (1024,)).sizes[FLOAT] <= 1.3 * (100 + 101 + 1) * 1024


def test_a_chain_ends_where_another_kernel_reads_it():
    def f(x):
        y = ops.exp(x * 2)
        return (y - y.sum()) * y, y

    assert kernels(f, (8,)) == ["elementwise_chain", "reduce_sum", "elementwise_chain"]


def test_equal_unused_and_constant_work_is_dropped():
    def f(x):
        ops.log(x)
        return x.sum() * x.sum() * ops.exp(np.ones(3)).max()

    assert kernels(f, (8,)) == ["reduce_sum", "elementwise_chain"]


def test_a_product_reads_a_transpose_in_place():
    assert kernels(lambda a, b: a.T @ b.T, (2, 3), (4, 2)) == ["matmul"]
    assert kernels(lambda q, k: q @ k.mT, (2, 3, 4, 5), (2, 3, 6, 5)) == ["matmul"]


def _dense(x, w):
    return ops.relu(ops.linear(x, w))


def _pooled(x):
    return ops.sum(ops.max_pool(ops.relu(x), 2) ** 2)


@pytest.mark.parametrize(
    ("f", "shapes", "expected"),
    [
        (_dense, [(2, 3), (4, 3)], ["linear"]),
        (lambda x, w: (_dense(x, w), ops.linear(x, w)), [(2, 3), (4, 3)], ["linear", "relu"]),
        (lambda t, a, b: t + a @ b, [(2, 3, 4), (2, 3, 5), (5, 4)], ["matmul_add"]),
        (lambda t, a, b: a.mT @ b.mT + t, [(2, 3, 4), (2, 5, 3), (2, 4, 5)], ["matmul_add"]),
        (lambda a: a + a @ a, [(3, 3)], ["matmul_add"]),
        (lambda t, x, w: t + ops.linear(x, w), [(2, 3, 4), (2, 3, 5), (4, 5)], ["matmul_add"]),
        (lambda t, x, w: t + ops.linear(x, w), [(4,), (5,), (4, 5)], ["linear", "add"]),
        (lambda t, w: t + ops.relu(ops.linear(t, w)), [(2, 3), (3, 3)], ["linear", "add"]),
        (lambda t, a: (t + a @ a, t), [(3, 3), (3, 3)], ["matmul_add"]),
        (lambda t, a, b: t + a @ b, [(2, 3), (2, 0), (0, 3)], ["matmul_add"]),
        (lambda a, b: a @ a + a @ b + b @ b, [(3, 3)] * 2, ["matmul", *["matmul_add"] * 2]),
        (lambda t, a: (t + a @ a, a @ a), [(3, 3), (3, 3)], ["matmul", "add"]),
        (lambda t, a: t + a @ a, [(3,), (3, 3)], ["matmul", "add"]),
        (lambda a: a @ a + a @ a, [(3, 3)], ["matmul", "add"]),
        (nativenn.grad(_pooled), [(2, 3, 4)], ["elementwise_chain", "max_pool_grad"]),
        (
            nativenn.grad(lambda x: _pooled(x) + ops.relu(x).sum()),
            [(2, 3, 4)],
            ["max_pool_grad", "elementwise_chain"],
        ),
    ],
)
def test_patterns_of_networks_and_their_near_misses(f, shapes, expected, rng, monkeypatch):
    assert kernels(f, *shapes)[-len(expected) :] == expected
    arrays = [rng.integers(-3, 4, shape).astype(FLOAT) for shape in shapes]
    rewritten = nativenn.compile(f)(*arrays)
    monkeypatch.setattr(passes, "PASSES", [])
    assert_exact(rewritten, nativenn.compile(f)(*arrays))


@pytest.mark.parametrize(("also_read", "summed"), [(False, (2, 3, 2)), (True, (2, 3, 4))])
def test_a_bias_is_summed_over_the_pooled_gradient(also_read, summed, rng, monkeypatch):
    def loss(bias, x, w):
        y = ops.conv(x, w, bias)
        return _pooled(y) + y.sum() if also_read else _pooled(y)

    f, shapes = nativenn.grad(loss), [(3,), (2, 2, 4), (3, 2, 1)]
    (node,) = [node for node in planned(f, *shapes).graph if node.op.name == "bias_grad"]
    assert node.inputs[0].shape == summed
    arrays = [rng.integers(-3, 4, shape).astype(FLOAT) for shape in shapes]
    rewritten = nativenn.compile(f)(*arrays)
    monkeypatch.setattr(passes, "PASSES", [])
    assert_exact(rewritten, nativenn.compile(f)(*arrays))


class OwnTanh(NativeBackend):
    def _tanh(self, out, x):
        out.fill(7)


class OnlyTanh(nativenn.traits.Tanh):
    _tanh = OwnTanh._tanh


@pytest.mark.parametrize("make", [OwnTanh, lambda: nativenn.Chain(OnlyTanh(), "native")])
def test_a_chain_does_not_pass_over_a_backends_own_kernel(make):
    f = nativenn.compile(lambda x: ops.tanh(x * 2 + 1) * 2 + 1, backend=make())
    assert_exact(f(np.zeros(2)), [15, 15])


class OwnMatmul(NativeBackend):
    def _gemm(self, out, *rest):
        out.fill(7)


class OwnAdd(NativeBackend):
    def _add(self, dst, a):
        dst.fill(7)


@pytest.mark.parametrize("make", [OwnMatmul, OwnAdd, lambda: nativenn.Chain(OwnAdd(), "numpy")])
def test_a_sum_in_a_product_does_not_pass_over_a_backends_own_kernel(make):
    f = nativenn.compile(lambda a: a + a @ a, backend=make())
    assert_exact(f(np.zeros((2, 2))), np.full((2, 2), 7))


def _deep(x, steps):
    for _ in range(steps):
        x = ops.sin(x)[::-1]
    return x.sum()


def _wide(x, steps):
    return sum(ops.sum(x[: 1 + i % 50] * i) for i in range(steps // 2))


def _calls_to_plan(f, steps):
    """Count the functions that Python calls, which unlike a time is the same on each run."""
    count = 0

    def note(frame, event, arg):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        nativenn.grad(f)(np.ones(50), steps)
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("f", [_deep, _wide])
def test_planning_takes_work_in_proportion_to_the_graph(f):
    assert _calls_to_plan(f, 1000) < 10.5 * _calls_to_plan(f, 100)


def test_a_graph_of_10_000_nodes_needs_no_recursion():
    x, slope = np.array([0.5, 1.0]), np.ones(2)
    found = nativenn.grad(_deep)(x, 5000)
    for _ in range(5000):
        x, slope = np.sin(x), slope * np.cos(x)
    assert_rounded(found, slope, units=5000)
