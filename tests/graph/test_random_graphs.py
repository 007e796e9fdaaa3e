"""Random programs match PyTorch, and themselves whatever the passes and the memory plan do."""

import numpy as np
import pytest

import nativenn
from nativenn import ops
from nativenn._graph import memory, passes
from nativenn.check import CrossCheck
from tests.bounds import assert_within
from tests.graph.programs import Program
from tests.nn.support import SAME_FORMULA


def assert_alike(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert_within(a, b, SAME_FORMULA * max(1, np.abs(b).max(initial=0)))


def results(program, backend):
    value, grads = nativenn.value_and_grad(program.ours, backend=backend)(program.inputs)
    return [value, *grads]


def torch_gradients(torch, value, inputs):
    value = value + sum(0 * x.sum() for x in inputs)
    return torch.autograd.grad(value, inputs, create_graph=True)


@pytest.mark.parametrize("seed", range(60))
def test_values_and_gradients_are_pytorchs(torch, seed):
    program = Program(seed)
    inputs = [torch.tensor(x, requires_grad=True) for x in program.inputs]
    value = program.theirs(torch, inputs)
    expected = [t.detach().numpy() for t in (value, *torch_gradients(torch, value, inputs))]
    for backend in ("native", ("numpy", "reference")[seed % 4 == 1]):
        assert_alike(results(program, backend), expected)


@pytest.mark.parametrize("seed", range(100, 130))
def test_second_derivatives_are_pytorchs(torch, seed):
    program = Program(seed, steps=12, second_order=True)

    def slope(inputs):
        return sum(ops.sum(ops.sin(g)) for g in nativenn.grad(program.ours)(inputs))

    inputs = [torch.tensor(x, requires_grad=True) for x in program.inputs]
    first = torch_gradients(torch, program.theirs(torch, inputs), inputs)
    second = torch_gradients(torch, sum(g.sin().sum() for g in first), inputs)
    assert_alike(nativenn.grad(slope)(program.inputs), [t.detach().numpy() for t in second])


@pytest.mark.parametrize("seed", range(200, 220))
def test_no_pass_changes_a_result(seed, monkeypatch):
    program, every = Program(seed), list(passes.PASSES)
    expected = results(program, "native")
    for off in [*({rewrite} for rewrite in dict.fromkeys(every)), set(every)]:
        monkeypatch.setattr(passes, "PASSES", [rewrite for rewrite in every if rewrite not in off])
        assert_alike(results(program, "native"), expected)


@pytest.mark.parametrize("seed", range(300, 320))
def test_sharing_memory_changes_no_bit(seed, monkeypatch):
    program = Program(seed)
    shared = results(program, "native")
    plan_lifetimes = memory.Memory._find_lifetimes

    def for_ever(self, repeatable):
        plan_lifetimes(self, repeatable)
        for buffer in self.buffers.values():
            buffer.last = len(self.graph)

    monkeypatch.setattr(memory.Memory, "_find_lifetimes", for_ever)
    assert [a.tobytes() for a in results(program, "native")] == [a.tobytes() for a in shared]


@pytest.mark.parametrize("seed", range(400, 410))
def test_each_call_passes_the_traits_checks_and_the_checkers_bounds(seed):
    program, backend = Program(seed), CrossCheck("native", "reference")
    program.inputs = [x.astype("float32") for x in program.inputs]
    assert [a.tobytes() for a in results(program, backend)] == [
        a.tobytes() for a in results(program, "native")
    ]
    assert backend.calls > 10
