"""A call that `native` has seen often skips its checks, and nobody can tell."""

import copy
import inspect
import pickle
import sys

import numpy as np
import pytest

from nativenn.backends.native import NativeBackend
from nativenn.backends.native.runtime._shortcut import CALLS_BEFORE_RECORDING, MAX_SIGNATURES
from nativenn.traits._kernel import HOOKS, KERNELS
from tests.bounds import assert_exact
from tests.ops.examples import example, mapped, operations, replaced, run, tensors, with_out
from tests.ops.helpers import assert_all_exact
from tests.ops.layouts import LAYOUTS
from tests.ops.test_kernel_facts import small_calls

NATIVE = NativeBackend()


def _noting(name):
    def hook(self, *args):
        self.calls.append((name, args))
        return np.float32(0.5)

    return hook


class Spy(type("Noting", (NativeBackend,), {name: _noting(name) for name in HOOKS})):
    def __init__(self):
        super().__init__()
        self.calls = []


def checked(backend, op):
    """Return the trait's own method, which has no shortcut."""
    return KERNELS[op].method.__get__(backend)


def warm_up(method, *args, **kwargs):
    for _ in range(CALLS_BEFORE_RECORDING):
        method(*args, **kwargs)


def takes_shortcut(backend, op, *args, **kwargs):
    entered = set()
    sys.setprofile(lambda frame, event, arg: entered.add(frame.f_code))
    try:
        getattr(backend, op)(*args, **kwargs)
    finally:
        sys.setprofile(None)
    return KERNELS[op].method.__code__ not in entered


def outcome(spy, method, arguments):
    """Describe a call's hook call and result, or its error, by the tensors that it was given."""
    given, seen = tensors(arguments), {}

    def name(t):
        sources = [label for label, other in given.items() if np.shares_memory(t, other)]
        same = [label for label, other in given.items() if t is other]
        return t.shape, t.dtype, sources, same, seen.setdefault(id(t), len(seen))

    spy.calls.clear()
    try:
        result = method(**arguments)
    except (TypeError, ValueError) as error:
        return type(error), str(error), spy.calls.copy()
    return repr(mapped((spy.calls, result), name))


def assert_same_outcome(spy, op, arguments):
    assert outcome(spy, getattr(spy, op), arguments) == outcome(spy, checked(spy, op), arguments)


@operations()
def test_every_operation_gets_a_shortcut_with_the_same_results(op):
    for arguments in (example(op), with_out(op)):
        warm_up(getattr(NATIVE, op), **mapped(arguments, np.copy))
        assert takes_shortcut(NATIVE, op, **mapped(arguments, np.copy))
        first_time = type("Fresh", (NativeBackend,), {})()
        expected = run(first_time, op, mapped(arguments, np.copy))
        assert_all_exact(run(NATIVE, op, arguments), expected)


@operations()
def test_a_shortcut_makes_the_hook_call_that_the_checks_would(op):
    spy = Spy()
    for arguments in small_calls(op, 12):
        warm_up(getattr(spy, op), **arguments)
        assert_same_outcome(spy, op, arguments)


def near_misses(arguments):
    """Yield calls that differ from this one in a single respect."""
    found = tensors(arguments)
    for label, t in found.items():
        others = [t.astype("f2"), t.astype(t.dtype.newbyteorder()), t[None], t.tolist()]
        others += [t[:1]] if t.ndim else []
        others += [layout(t) for layout in LAYOUTS.values()]
        others += [np.ma.masked_array(t), None, *found.values(), *(u[...] for u in found.values())]
        if t.dtype.kind == "i":
            others += [np.full_like(t, -1), np.full_like(t, 10**6), t * 0]
        yield from (replaced(arguments, label, other) for other in others)
    for name, value in arguments.items():
        if isinstance(value, (int, float)):
            others = (bool(value), int(value), float(value), -value, value + 1, 2**64)
            yield from (arguments | {name: other} for other in others)
        elif isinstance(value, tuple) and isinstance(value[0], int):
            others = (list(value), value[1:], (float(value[0]), *value[1:]), (value,))
            yield from (arguments | {name: other} for other in others)
        elif isinstance(value, str):
            yield arguments | {name: value.upper()}


@operations()
def test_a_call_that_differs_in_any_respect_is_checked(op):
    spy, arguments = Spy(), with_out(op)
    warm_up(getattr(spy, op), **arguments)
    for other in near_misses(arguments):
        assert_same_outcome(spy, op, other)


def test_an_array_that_stands_for_a_setting_is_read_on_each_call():
    x, axes = np.zeros((2, 3)), np.array([0, 1])
    warm_up(NATIVE.transpose, x, axes)
    axes[:] = 1, 0
    assert NATIVE.transpose(x, axes).shape == (3, 2)


def test_a_list_that_is_changed_later_leaves_the_shortcut_alone():
    x, axes = np.arange(4.0).reshape(2, 2), [0, 1]
    warm_up(NATIVE.transpose, x, axes)
    axes.reverse()
    assert_exact(NATIVE.transpose(x, axes), x.T)
    assert_exact(NATIVE.transpose(x, [0, 1]), x)
    axes.append(axes)
    with pytest.raises(ValueError, match="3 entries"):
        NATIVE.transpose(x, axes)


def test_a_subclass_with_a_rule_of_its_own_for_tensors_is_always_asked():
    class Picky(NativeBackend):
        def _is_writable(self, t):
            return t.flat[0] != 7

    backend, x, out = Picky(), np.ones(3), np.ones(3)
    warm_up(backend.cumsum, x, out=out)
    out[0] = 7
    with pytest.raises(ValueError, match="read-only"):
        backend.cumsum(x, out=out)


def test_signatures_are_forgotten_when_there_are_too_many():
    backend, x = type("Fresh", (NativeBackend,), {})(), np.ones(3)
    warm_up(backend.scale, x, 1.0)
    warm_up(backend.scale, x, 1.0)  # Earlier tests may have nearly filled the table.
    assert takes_shortcut(backend, "scale", x, 1.0)
    for factor in range(2 * MAX_SIGNATURES):
        backend.scale(np.ones(3), factor)
    assert not takes_shortcut(backend, "scale", x, 1.0)


def test_a_method_looks_like_its_traits():
    assert NATIVE.relu.__doc__ == KERNELS["relu"].method.__doc__
    assert inspect.signature(NATIVE.relu).parameters == KERNELS["relu"].signature.parameters
    for relu in (pickle.loads(pickle.dumps(NATIVE.relu)), copy.deepcopy(NATIVE.relu)):
        assert_exact(relu(np.array([-1.0, 2])), [0, 2])
