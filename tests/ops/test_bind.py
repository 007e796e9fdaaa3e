"""`bind` checks a call once, and must then behave as the whole call would."""

import numpy as np
import pytest

from nativenn.traits._bind import bind
from tests.bounds import assert_exact
from tests.ops.examples import REFERENCE, mapped, operations, outputs, run, tensors, with_out
from tests.ops.helpers import assert_all_exact


@operations()
def test_bound_call_runs_later_on_the_current_values(backend, op):
    args = with_out(op)
    call = bind(backend, op, **args)
    assert_all_exact(tensors(args).values(), tensors(with_out(op)).values())
    for _ in range(2):
        for t in tensors(args).values():
            t[...] = np.flip(t)
        expected, result = run(backend, op, mapped(args, np.copy)), call()
        loss = [result] if isinstance(expected[0], float) else []
        assert_all_exact([*loss, *outputs(op, args).values()], expected)


def test_repeatable_call_skips_its_checks(monkeypatch):
    backend, x = type(REFERENCE)(), np.array([-1.0, 2.0])
    call = bind(backend, "relu", x, out=x)
    monkeypatch.setattr(backend, "_is_tensor", lambda value: False)
    call()
    assert_exact(x, [0, 2])


def test_bad_call_is_refused_when_it_is_bound(backend):
    with pytest.raises(ValueError, match=r"^relu: out has shape"):
        bind(backend, "relu", np.ones(2), out=np.ones(3))


def test_input_that_needs_a_copy_is_copied_on_every_run(backend):
    memory, out = np.zeros(4), np.empty(2)
    call = bind(backend, "relu", memory[::2], out=out)
    memory[:] = [1, 2, 3, 4]
    call()
    assert_exact(out, [1, 3])


def test_call_without_out_returns_a_new_result_each_time(backend):
    call = bind(backend, "relu", np.array([-1.0, 2.0]))
    first, second = call(), call()
    assert_all_exact([first, second], [[0, 2]] * 2)
    assert not np.shares_memory(first, second)


def test_labels_are_checked_on_every_run(backend):
    labels = np.array([0])
    call = bind(backend, "cross_entropy", np.zeros((1, 2)), labels)
    labels[0] = 2
    with pytest.raises(ValueError, match="labels holds 2"):
        call()


def test_overridden_method_is_respected():
    class Marking(type(REFERENCE)):
        def relu(self, x, *, out=None):
            out.fill(7)

    x = np.zeros(2)
    bind(Marking(), "relu", x, out=x)()
    assert_exact(x, [7, 7])
