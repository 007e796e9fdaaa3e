import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import mutually_broadcastable_shapes

from nativenn.traits._functions import FUNCTIONS
from tests.bounds import assert_exact, assert_rounded
from tests.ops.examples import REFERENCE
from tests.ops.helpers import INF, LENGTHS, NAN, assert_all_exact, counting, generators, integers

# Each entry is the operands, and then the result. These hold exactly, in both types.
EXACT = {
    "copy": [(-2.5, -2.5), (INF, INF)],
    "negative": [(2, -2), (-INF, INF)],
    "abs": [(-2, 2), (3, 3), (-INF, INF)],
    "sign": [(-7, -1), (0, 0), (1e-30, 1), (INF, 1)],
    "floor": [(0.7, 0), (-0.3, -1), (3, 3), (-2.5, -3), (2**23 - 0.5, 2**23 - 1), (-INF, -INF)],
    "round": [(0.5, 0), (1.5, 2), (2.5, 2), (-2.5, -2), (-0.7, -1), (2**60, 2**60), (INF, INF)],
    "add": [(1.5, 2, 3.5), (INF, -INF, NAN)],
    "subtract": [(1.5, 2, -0.5), (INF, INF, NAN)],
    "multiply": [(1.5, -2, -3), (0, INF, NAN)],
    "divide": [(3, -2, -1.5), (1, 0, INF), (1, -0.0, -INF), (0, 0, NAN), (1, INF, 0)],
    "power": [
        *((NAN, 0, 1), (1, NAN, 1), (0, 0, 1), (-1, INF, 1), (-2, 0.5, NAN), (-INF, 0.5, INF)),
        *((0, -1, INF), (-0.0, -1, -INF), (0.5, INF, 0), (-INF, 3, -INF), (-10, 401, -INF)),
    ],
    "maximum": [(1, 2, 2), (-1, -INF, -1)],
    "minimum": [(1, 2, 1), (-1, -INF, -INF)],
    "less": [(1, 2, 1), (2, 2, 0), (3, 2, 0), (NAN, 1, 0), (1, NAN, 0)],
    "less_equal": [(1, 2, 1), (2, 2, 1), (3, 2, 0), (NAN, 1, 0), (1, NAN, 0)],
    "equal": [(1, 2, 0), (INF, INF, 1), (0, -0.0, 1), (NAN, NAN, 0)],
    "where": [(1, 2, NAN, 2), (0, NAN, 3, 3), (-0.0, 2, 3, 3), (-0.5, 2, 3, 2), (NAN, 2, 3, 2)],
    "sqrt": [(6.25, 2.5), (0, 0), (-1, NAN), (INF, INF)],
    "exp": [(0, 1), (-INF, 0), (-1000, 0), (1000, INF), (INF, INF)],
    "expm1": [(0, 0), (-INF, -1), (1000, INF)],
    "log": [(1, 0), (0, -INF), (-1, NAN), (INF, INF)],
    "log1p": [(0, 0), (-1, -INF), (-2, NAN), (INF, INF)],
    "sin": [(0, 0), (INF, NAN)],
    "cos": [(0, 1), (-INF, NAN)],
    "atan": [(0, 0)],
    "erf": [(0, 0), (INF, 1), (-INF, -1)],
    "gelu": [(-INF, 0), (INF, INF), (0, 0), (50, 50), (-50, 0)],
    "gelu_grad": [(-INF, 3, 0), (INF, 3, 3), (50, 3, 3), (-50, 3, 0)],
    "relu": [(-2, 0), (3, 3), (-INF, 0)],
    "relu_grad": [(2, 5, 5), (0, 5, 0), (-1, NAN, 0), (1, NAN, NAN), (NAN, 5, 5)],
    "sigmoid": [(-INF, 0), (INF, 1)],
    "sigmoid_grad": [(0.25, 8, 1.5)],
    "tanh": [(0, 0), (INF, 1), (-INF, -1)],
    "tanh_grad": [(0.5, 8, 6)],
}
# The results of these are from mpmath.
ROUNDED = {
    "power": [(2, 0.5, 1.4142135623730951), (-1.5, 3, -3.375), (10, -2.25, 0.005623413251903491)],
    "exp": [(1, 2.718281828459045), (-20, 2.061153622438558e-09), (80, 5.54062238439351e34)],
    "expm1": [(1, 1.7182818284590453), (2**-30, 9.313225750491594e-10), (-3, -0.950212931632136)],
    "log": [
        (2, 0.6931471805599453),
        (1 + 2**-20, 9.536738616591883e-07),
        (2**-100, -69.31471805599453),
    ],
    "log1p": [
        (1, 0.6931471805599453),
        (2**-30, 9.313225741817976e-10),
        (-0.75, -1.3862943611198906),
    ],
    "sin": [
        (1, 0.8414709848078965),
        (2**-20, 9.536743164061055e-07),
        (-100, 0.5063656411097588),
        (2**22, 0.975129394941707),
    ],
    "cos": [
        (1, 0.5403023058681398),
        (3, -0.9899924966004454),
        (-100, 0.8623188722876839),
        (2**22, 0.22163633077774125),
    ],
    "atan": [
        (0.375, 0.35877067027057225),
        (-2, -1.1071487177940904),
        (3, 1.2490457723982544),
        (2**-30, 9.313225746154785e-10),
        (-INF, -1.5707963267948966),
    ],
    "erf": [(0.5, 0.5204998778130465), (2**-30, 1.050884991041862e-09), (-2, -0.9953222650189527)],
    "gelu": [
        (2**-30, 2**-31 + 2**-60 * 0.3989422804),
        (1, 0.8413447460685429),
        (-4, -1.266849673324797e-04),
    ],
    "gelu_grad": [(0, 3, 1.5), (1, 1, 1.0833154705876864), (-2, 1, -0.08523180107819692)],
    "sigmoid": [(0, 0.5), (2, 0.8807970779778824), (-20, 2.0611536181902037e-09)],
    "tanh": [(1, 0.7615941559557649), (2**-12, 0.00024414062014936172), (-3, -0.9950547536867305)],
}
ABSORB_NAN = ("power", "less", "less_equal", "equal", "where", "relu_grad")


def columns(rows, dtype, length):
    """Return the operands and the results, repeated to fill whole vectors and a ragged end."""
    *operands, results = (np.resize(column, length) for column in np.array(rows, "float64").T)
    return [operand.astype(dtype) for operand in operands], results


def test_every_function_has_known_answers():
    assert EXACT.keys() == FUNCTIONS.keys()
    free = {name for name, row in FUNCTIONS.items() if row.rounds == "freely"}
    assert free == {*ROUNDED, "sigmoid_grad", "tanh_grad"}


@pytest.mark.parametrize("function", FUNCTIONS)
def test_backend_has_every_function_and_gives_its_known_answers(backend, function, dtype):
    for known, compare in ((EXACT, assert_exact), (ROUNDED, assert_rounded)):
        if function in known:
            operands, expected = columns(known[function], dtype, 67)
            step = (function, *range(len(operands)))
            compare(backend.elementwise(function, operands), expected)
            compare(backend.elementwise_chain([step], operands)[0], expected)


@pytest.mark.parametrize("function", [name for name in FUNCTIONS if name not in ABSORB_NAN])
def test_nan_in_any_operand_gives_nan(backend, function, dtype):
    operands = np.where(np.eye(FUNCTIONS[function].operands), NAN, 0.5).astype(dtype)
    assert np.isnan(backend.elementwise(function, list(operands))).all()


def test_overflow_of_the_narrower_type_gives_infinity(backend):
    x = np.array([89, 200], "float32")
    for function, operands in (("exp", [x]), ("expm1", [x]), ("power", [x, x])):
        assert_exact(backend.elementwise(function, operands), [INF, INF])


@given(mutually_broadcastable_shapes(num_shapes=3, max_dims=5, min_side=0, max_side=4), generators)
def test_inputs_broadcast_as_numpys_do(backend, dtype, shapes, rng):
    c, a, b = (np.asarray(integers(rng, shape, dtype)) for shape in shapes.input_shapes)
    assert_exact(backend.elementwise("where", [c, a, b]), np.where(c, a, b))
    wider = (2, *shapes.result_shape)
    assert_exact(backend.elementwise("copy", [a], shape=wider), np.broadcast_to(a, wider))
    results = backend.elementwise_chain([("abs", 0), ("multiply", 3, 1)], [c, a, b], keep=[3])
    assert_all_exact(results, np.broadcast_arrays(abs(c) * a, abs(c), b)[:2])


def test_out_may_be_any_whole_input_at_every_length(backend, dtype, rng):
    steps = [("multiply", 0, 1), ("subtract", 2, 0), ("add", 3, 1)]
    for n in (*LENGTHS, 511, 513, 1500):
        a, b = integers(rng, (2, n), dtype)
        for i in (0, 1):
            inputs = [a.copy(), b.copy()]
            assert backend.elementwise("subtract", inputs, out=inputs[i]) is inputs[i]
            assert_exact(inputs[i], a - b)
        for i, j in ((0, 1), (1, 0)):
            inputs = [a.copy(), b.copy()]
            backend.elementwise_chain(steps, inputs, keep=[2], out=[inputs[i], inputs[j]])
            assert_all_exact([inputs[i], inputs[j]], [a * b - a + b, a * b])


def test_input_that_is_a_row_of_out_is_read_before_it_changes(backend, dtype):
    x = counting(1, (3, 2), dtype)
    assert_exact(backend.elementwise("subtract", [x, x[0]], out=x), [[0, 0], [2, 2], [4, 4]])


def test_chain_returns_its_last_step_and_then_those_kept(backend, dtype):
    x, two = counting(1, (3,), dtype), np.array(2, dtype)
    steps = [("multiply", 0, 0), ("add", 2, 1), ("negative", 1), ("subtract", 3, 0)]
    results = backend.elementwise_chain(steps, [x, two], keep=(4, 2))
    assert_all_exact(results, [[2, 4, 8], [-2, -2, -2], [1, 4, 9]])


def test_chain_may_be_long_and_keep_all_its_values(backend, dtype):
    x = counting(0, (700,), dtype)
    steps = [("add", i, 0) for i in range(200)]
    results = backend.elementwise_chain(steps, [x], keep=range(1, 200))
    assert_all_exact(results, [201 * x, *(k * x for k in range(2, 201))])


@pytest.mark.parametrize(
    ("function", "shapes", "options", "words"),
    [
        ("tan", [(2,)], {}, "function is 'tan'"),
        ("add", [(2,)], {}, "add takes 2 operands, but got 1"),
        ("add", [], {}, "inputs is empty"),
        ("add", [(2, 3), (2,)], {}, "do not broadcast"),
        ("copy", [(2, 3)], {"shape": (1, 3)}, "does not fit shape"),
        ("copy", [(3,)], {"out": np.ones((2, 3))}, "out has shape"),
    ],
)
def test_function_refusals(function, shapes, options, words):
    with pytest.raises(ValueError, match=f"^elementwise: .*{words}"):
        REFERENCE.elementwise(function, list(map(np.ones, shapes)), **options)


@pytest.mark.parametrize(
    ("steps", "keep", "words"),
    [
        ([], (), "steps is empty"),
        ([("exp", 1)], (), r"a number in steps\[0\] is 1"),
        ([("exp", -1)], (), r"a number in steps\[0\] is -1"),
        ([("exp", 0, 0)], (), "exp takes 1"),
        ([("exp", 0), ("exp", 1)], (0,), "a number in keep is 0"),
        ([("exp", 0), ("exp", 1)], (2,), "a number in keep is 2"),
        ([("exp", 0), ("exp", 1)], (1, 1), "only once"),
    ],
)
def test_chain_refusals(steps, keep, words):
    with pytest.raises(ValueError, match=f"^elementwise_chain: .*{words}"):
        REFERENCE.elementwise_chain(steps, [np.ones(2)], keep=keep)
