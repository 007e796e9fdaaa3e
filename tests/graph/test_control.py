"""Branches and loops: their results, their gradients, and what leaves a loop."""

import os
import signal
import threading

import numpy as np
import pytest

import nativenn
from nativenn import ops
from nativenn._graph import passes
from nativenn._graph.bodies import bodies_of
from nativenn._graph.trace import current
from tests.graph import control_programs as programs
from tests.ops.boxed import Boxed

# Both sides compute in float64, and differ only in the order of a few hundred operations.
ROUNDING = {"rtol": 1e-9, "atol": 1e-11}


def pytorch_gradients(torch, seed, floats, ids):
    leaves = [torch.tensor(x, requires_grad=True) for x in floats]
    value = programs.program(seed, programs.in_pytorch(torch))(leaves, torch.tensor(ids))
    return value.item(), torch.autograd.grad(value, leaves, materialize_grads=True)


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 24))))
def test_random_programs_have_pytorchs_gradients(seed, monkeypatch):
    torch = pytest.importorskip("torch")
    if seed % 6 == 5:
        monkeypatch.setattr(passes, "PASSES", [])
    backend = ["native", "numpy", "native", "torch"][seed % 4]
    ours = nativenn.value_and_grad(programs.program(seed, programs.Ours), backend=backend)
    for steps, batch in (2, 4), (3, 2), (1, 5):
        floats, ids = programs.arguments(seed, steps, batch)
        value, grads = ours(floats, ids)
        expected, theirs = pytorch_gradients(torch, seed, floats, ids)
        np.testing.assert_allclose(value, expected, **ROUNDING)
        for grad, other in zip(grads, theirs, strict=True):
            np.testing.assert_allclose(grad, other, **ROUNDING)


def test_only_the_branch_taken_runs():
    x = np.array([10.0, 11, 12])
    guarded = nativenn.compile(
        lambda x, p: ops.cond(p < 3, lambda: x[p.astype(np.int64)], lambda: x.sum())
    )
    assert [guarded(x, np.array(p)) for p in (7.0, 1.0, 9.0)] == [33, 11, 33]
    absent = nativenn.compile(lambda x: ops.cond(x.sum() > 0, x.sum, lambda: ops.take(x, 7)))
    assert absent(x) == 33
    with pytest.raises(IndexError, match="7 is out of range"):
        absent(-x)
    root = nativenn.grad(lambda x: ops.cond(x > 0, ops.sqrt, lambda x: -x, x))
    assert [root(4.0), root(-4.0)] == [0.25, -1]


def test_a_loop_that_takes_no_step_checks_no_index():
    def f(x, i, n):
        return ops.while_loop(lambda c: c[0] < n, lambda c: (c[0] + 1, c[1] + x[i]), (0, 0.0))

    f, x = nativenn.compile(f), np.array([1.0, 2])
    assert f(x, np.array(5), np.array(0)) == (0, 0)
    assert f(x, np.array(1), np.array(3)) == (3, 6)
    with pytest.raises(IndexError, match="5 is out of range"):
        f(x, np.array(5), np.array(1))


@pytest.mark.parametrize("backend", ["native", "reference", "numpy", Boxed()], ids=str)
def test_trees_integers_and_carries_that_change_places(backend):
    def step(carry, x):
        y = {"old": carry["a"], "is_large": x["n"] > 1, "none": None}
        return {"b": carry["a"] + carry["b"] * x["n"], "a": carry["b"], "c": carry["a"]}, y

    def f(first, n):
        return ops.scan(step, {"a": first, "b": 1.0, "c": 0.0}, {"n": n})

    f = nativenn.compile(f, backend=backend)
    last, ys = f(np.array(0.0), np.array([1, 1, 2, 1]))
    assert last == {"a": 5, "b": 7, "c": 2}
    assert ys["none"] is None
    assert ys["old"].tolist() == [0, 1, 1, 2]
    assert ys["is_large"].tolist() == [False, False, True, False]
    last, ys = f(np.array(3.0), np.zeros(0, int))
    assert last == {"a": 3, "b": 1, "c": 0}
    assert ys["old"].shape == (0,)


def test_a_call_on_arrays_sees_a_changed_closure():
    scale = 2.0

    def step(total, x):
        return total + scale * x, None

    assert ops.scan(step, 0.0, np.arange(4.0))[0] == 12
    scale = 3.0
    assert ops.scan(step, 0.0, np.arange(4.0))[0] == 18


def test_second_derivatives():
    def power(x):
        def step(y, unused):
            return ops.cond(y > 0, lambda: y * x, lambda: y), None

        return ops.scan(step, x, ops.arange(3))[0]

    assert nativenn.grad(nativenn.grad(power))(2.0) == 12 * 2**2


def test_products_leave_the_loop_in_both_passes():
    found = []

    def loss(weights, xs):
        def step(h, x):
            h = ops.tanh(ops.linear(x, weights[0]) + ops.linear(h, weights[1] * 2))
            return h, ops.linear(h, weights[2])

        return ops.scan(step, ops.zeros_like(xs[0]), xs)[1].sum()

    def traced(weights, xs):
        grads = nativenn.grad(loss)(weights, xs)
        for node in current().graph:
            for body in bodies_of(node):
                found.append([n.op.name for n in body.nodes if n.op.name in ("linear", "matmul")])
        return grads

    f = nativenn.compile(traced)
    for steps in 2, 3, 4, 9, 5:
        f([np.ones((4, 4))] * 3, np.ones((steps, 2, 4)))
    assert found == [["linear"], ["matmul"]] * 2  # The second trace has freed the length.


def test_ctrl_c_stops_an_endless_loop():
    endless = nativenn.compile(lambda x: ops.while_loop(lambda x: x > 0, lambda x: x + 1, x))
    assert endless(np.array(-1.0)) == -1
    timer = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        timer.start()
        with pytest.raises(KeyboardInterrupt):
            endless(np.array(1.0))
    finally:
        signal.signal(signal.SIGINT, previous)
    assert endless(np.array(-2.0)) == -2


X = np.ones((3, 2))


def escaping(x):
    inner = []
    ops.scan(lambda c, row: (inner.append(row * 2), None), None, x)
    return inner[0] + 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.cond(x > 0, ops.abs, ops.abs, x), r"shape \(3, 2\), but must be one bool"),
        (lambda x: ops.cond(x.sum() > 0, x, x), "f must be a function"),
        (lambda x: ops.cond(x.sum() > 0, lambda: x, lambda: x.T), r"\(2, 3\) where that of f has"),
        (lambda x: ops.cond(x.sum() > 0, lambda: x, lambda: (x,)), r"g is \(tensor,\), but that"),
        (lambda x: ops.scan(lambda c, r: c, 0.0, x), r"must return \(carry, y\)"),
        (lambda x: ops.scan(lambda c, r: (c + r, c), 0.0, x), r"shape \(2,\) where the first"),
        (lambda x: ops.scan(lambda c, r: (c + r.sum(), c), 0, x), "float64 .* has int64"),
        (lambda x: ops.scan(lambda c, r: (c, c), 0.0, (x, x.T)), "equally long"),
        (lambda x: ops.scan(lambda c, r: (c, c), 0.0, None), r"ops.arange\(steps\)"),
        (lambda x: ops.while_loop(ops.sum, ops.abs, x), "result of test is float64"),
        (escaping, "has no values"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nativenn.compile(call)(X)


def test_while_loop_has_no_gradient():
    with pytest.raises(NotImplementedError, match="while_loop has no derivative"):
        nativenn.grad(lambda x: ops.while_loop(lambda x: x < 9, lambda x: x * 2, x))(1.0)


def test_a_length_from_values_is_refused_in_a_body_and_serves_as_a_number_of_steps():
    with pytest.raises(ValueError, match="cannot come from values in the body"):
        ops.scan(lambda total, x: (total + x[x > 0].sum(), None), 0.0, X)
    product = nativenn.grad(lambda x: ops.scan(lambda p, x: (p * x, None), 1.0, x[x > 0])[0])
    assert product(np.array([2.0, -1, 3])).tolist() == [3, 0, 2]
    assert product(np.array([2.0, 5, 3])).tolist() == [15, 6, 10]
    assert product(np.array([-2.0, -5, -3])).tolist() == [0, 0, 0]
