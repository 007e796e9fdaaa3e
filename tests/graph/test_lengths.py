"""`Length` against plain numbers: its formulas, its conditions, and the uses that fix it."""

import copy
import math
import operator
import pickle

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import nativenn
from nativenn import ops
from nativenn._lengths import LengthScope, evaluated, larger, present, smaller
from nativenn._lengths.sameness import same
from nativenn.ops._slices import part_of
from nativenn.traits.window import resolve_window

WHOLE = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
WHOLE += [smaller, larger, min, max, lambda a, b: abs(a) - b, lambda a, b: -a * b**2]
REAL = [operator.truediv, lambda a, b: math.floor(a / 3) + math.ceil(b * 0.7)]
REAL += [lambda a, b: abs(a) ** 0.5 + b, lambda a, b: a * 2 ** (b % 5 - 2)]
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]

_pairs = st.tuples(st.integers(0, 9), st.integers(0, 9))


@st.composite
def _formulas(draw, functions):
    """Return a function that lists numbers, each of which is computed from two earlier ones."""
    constants = draw(st.lists(st.integers(-4, 6), min_size=2, max_size=2))
    steps = [
        (draw(st.sampled_from(functions)), draw(st.integers(0, i + 3)), draw(st.integers(0, i + 3)))
        for i in range(draw(st.integers(1, 6)))
    ]

    def compute(n, m):
        values = [n, m, *constants]
        for function, left, right in steps:
            values.append(function(values[left], values[right]))
        return values

    return compute


def _outcome(f, *args):
    try:
        return f(*args)
    except ZeroDivisionError:
        return None


def _typed(values):
    return [(type(value), value) for value in values]


@settings(max_examples=150)
@given(_formulas(WHOLE * 2 + REAL + COMPARISONS), _pairs)
def test_a_trace_gives_pythons_numbers_wherever_its_conditions_hold(compute, traced_at):
    scope = LengthScope(traced_at)
    traced, plain = _outcome(compute, *scope.axes), _outcome(compute, *traced_at)
    assert (traced is None) == (plain is None)
    if traced is None:
        return
    assert _typed(map(present, traced)) == _typed(plain)
    assert not any(condition.fixes for condition in scope.conditions)
    assert scope.evaluate(traced_at) is not None
    for lengths in np.ndindex(7, 7):
        values = scope.evaluate(lengths)
        if values is not None:
            assert _typed(evaluated(traced, values)) == _typed(compute(*lengths))


@given(_formulas([operator.add, operator.sub, operator.mul, smaller, larger]), _pairs)
def test_arithmetic_notes_no_condition(compute, traced_at):
    scope = LengthScope(traced_at)
    compute(*scope.axes)
    assert scope.conditions == []


def test_equal_formulas_are_one_object_and_need_no_condition():
    scope = LengthScope([3, 3])
    n, m = scope.axes
    assert same((n + 1) * (m - 1), m * n + m - n - 1)
    assert same(n * m * 6 // 2, 3 * n * m)
    assert [n - n, n * 4 % 2, smaller(n, -1)] == [0, 0, -1]
    assert [n >= 0, n + m + 1 > 0, n + 1 == n, n == -1] == [True, True, False, False]
    assert not same(n, m)
    assert not same(n, 3)
    assert scope.conditions == []


@pytest.mark.parametrize("compare", COMPARISONS)
@pytest.mark.parametrize("traced_at", [(2, 3), (3, 3), (4, 3)])
def test_a_comparison_admits_just_the_lengths_with_its_answer(compare, traced_at):
    scope = LengthScope(traced_at)
    answer = compare(*scope.axes)
    assert answer is compare(*traced_at)
    assert scope.conditions[0].line.startswith(__file__)
    for lengths in np.ndindex(6, 6):
        assert (scope.evaluate(lengths) is not None) == (compare(*lengths) == answer)


FIXING_USES = [
    *(int, float, complex, round, math.trunc, math.sqrt, hash, str, repr, range, operator.invert),
    *(np.sqrt, np.int64, np.float32, np.asarray, np.arange, np.zeros, copy.deepcopy),
    lambda n: f"{n:03d}",
    lambda n: n.bit_length(),
    lambda n: [0] * n,
    lambda n: "abcdefgh"[n],
    lambda n: {5: "five"}.get(n),
    lambda n: (n & 3, 3 | n, n ^ 1, n << 1, 64 >> n),
    lambda n: np.ones(2, "float32") * n,
    lambda n: np.array([n, 1]),
    lambda n: np.arange(9)[:n],
    lambda n: pickle.loads(pickle.dumps(n)),
    lambda n: len(nativenn.Tensor((n,), np.dtype("float32"))),
]


@pytest.mark.parametrize("use", FIXING_USES)
def test_any_other_use_gives_what_an_int_does_and_fixes_that_length(use):
    scope = LengthScope([4, 2])
    assert repr(use(scope.axes[0] + 1)) == repr(use(5))
    assert any(condition.fixes for condition in scope.conditions)
    assert scope.evaluate([4, 7]) is not None
    assert scope.evaluate([5, 2]) is None


def test_after_its_trace_a_length_is_a_number_that_no_graph_takes():
    kept = []
    keep = nativenn.compile(lambda x: kept.append(x.shape[0]))
    keep(np.ones(2))
    keep(np.ones(3))
    n = kept[1]
    assert isinstance(n, nativenn.Length)
    assert _typed([n + 1, n / 2, n > 2, int(n), f"{n}"]) == _typed([4, 1.5, True, 3, "3"])
    for use in (lambda x: x / n, lambda x: x + [n], lambda x: x[:n], lambda x: ops.zeros(n)):  # noqa: RUF005
        with pytest.raises(RuntimeError, match=r"after its trace has ended.*int\(length\)"):
            nativenn.compile(use)(np.ones(5))


def test_a_returned_length_is_that_of_each_call():
    f = nativenn.compile(lambda x: (x.shape, x.size / 2))
    assert [f(np.ones((n, 2))) for n in range(2, 6)] == [((n, 2), n) for n in range(2, 6)]


_limits = st.sampled_from([None, "m", "-m", "n - 3", 2**63 - 1, -(2**63)]) | st.integers(-6, 6)


@settings(max_examples=120)
@given(_limits, _limits, st.sampled_from([None, 1, 2, 3, -1, -2, 2**63, -(2**63)]), _pairs)
@example(None, None, -1, (0, 0))
def test_one_formula_for_a_slice_holds_at_every_length(start, stop, step, traced_at):
    def entry(n, m):
        named = {"m": m, "-m": -m, "n - 3": n - 3}
        return slice(named.get(start, start), named.get(stop, stop), step)

    scope = LengthScope(traced_at)
    part = part_of(scope.axes[0], entry(*scope.axes))
    for n, m in np.ndindex(8, 8):
        first, count, spacing = evaluated(part, scope.evaluate([n, m]))
        assert 0 <= first <= n
        assert [first + i * spacing for i in range(count)] == list(range(n)[entry(n, m)])


@given(st.integers(1, 4), st.integers(1, 4), st.sampled_from([0, 1, "same"]), st.booleans())
def test_one_formula_for_a_window_holds_at_every_length(kernel, stride, padding, ceil_mode):
    def resolve(n):
        return resolve_window("pool", (n,), kernel, stride, padding, 1, ceil_mode=ceil_mode)

    scope = LengthScope([9])
    traced = resolve(*scope.axes)
    for n in range(kernel, 14):
        assert evaluated(traced, scope.evaluate([n])) == resolve(n)
