"""`check_function`: kernels that are no trait's."""

import ctypes
import os

import numpy as np
import pytest

from nativenn.check import check_function

VECTORS = [((1,), (1,)), ((37,), (37,)), ((5, 64), (5, 64))]


def product(x, y):
    return x * y


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def layer_norm(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5)


def storing(formula):
    def kernel(out, *inputs):
        out[...] = formula(*inputs)

    return kernel


@pytest.mark.parametrize(
    ("formula", "shapes"),
    [
        (product, VECTORS),
        (lambda x, y, z: x * y + z, [((300,),) * 3]),
        (lambda x: x / (1 + np.exp(-x)), [((),), ((0,),), ((1000,),)]),
        (lambda a, b: (a[:, :, None] * b).sum(1), [((5, 200), (200, 7))]),
        (lambda x: np.cumsum(x * x)[-1], [((1000,),)]),
        (softmax, [((9, 100),)]),
        (layer_norm, [((9, 100),)]),
        (np.floor, [((100,),)]),
    ],
)
def test_a_right_kernel_passes_also_where_its_terms_cancel(formula, shapes):
    report = check_function(storing(formula), formula, shapes, dtypes=("float32", "float64"))
    assert report.ok, str(report)
    assert report.outcomes["kernel"].passed == 40 * len(shapes)


def _beyond(array, count):
    pointer = ctypes.cast(array.ctypes.data, ctypes.POINTER(ctypes.c_float))
    return np.ctypeslib.as_array(pointer, (array.size + count,))


def skips_the_tail(out, x, y):
    whole = out.size // 8 * 8 or out.size
    out.flat[:whole] = (x * y).flat[:whole]


def writes_one_more(out, x, y):
    out[...] = x * y
    _beyond(out, 1)[-1] = 0


def adds_to_out(out, x, y):
    out += x * y


def works_in_its_input(out, x, y):
    out[...] = np.multiply(x, y, out=x)


def loses_nan(out, x, y):
    out[...] = np.where(np.isnan(x), 0, x * y)


def dies_on_long_rows(out, x, y):
    if x.shape[-1] > 20:
        os.abort()
    out[...] = x * y


@pytest.mark.parametrize(
    ("kernel", "problem", "smallest"),
    [
        (skips_the_tail, "left output unwritten", (9,)),
        (writes_one_more, "wrote outside a tensor", (1,)),
        (adds_to_out, "read stale memory", (1,)),
        (works_in_its_input, "changed an input", (1,)),
        (loses_nan, "wrong values", (1,)),
        (dies_on_long_rows, "crashed", (21,)),
    ],
)
def test_a_fault_is_shown_on_its_smallest_case(kernel, problem, smallest):
    report = check_function(kernel, product, VECTORS)
    (failure,) = (failure for failure in report.failures if failure.problem == problem)
    assert not report.ok
    assert failure.operation == kernel.__name__
    assert failure.case.shapes == (smallest, smallest)
    code = failure.reproducer.replace("\ncheck_function", "\nagain = check_function")
    exec(code, names := {kernel.__name__: kernel, "oracle": product})
    assert [again.problem for again in names["again"].failures] == [problem]


def test_ulps_count_those_of_the_result():
    def off_by_twenty(out, x):
        out[...] = x + np.nan_to_num(20 * np.spacing(x))

    shapes = [((50,),)]
    assert not check_function(off_by_twenty, np.copy, shapes, ulps=19).ok
    assert check_function(off_by_twenty, np.copy, shapes, ulps=21).ok


def test_neither_a_jump_nor_a_large_mean_hides_a_fault():
    def one_pass(x):
        mean = x.mean(-1, keepdims=True)
        return (x - mean) / np.sqrt((x * x).mean(-1, keepdims=True) - mean * mean + 1e-5)

    (tie,) = check_function(storing(np.less_equal), np.less, VECTORS).failures
    (variance,) = check_function(storing(one_pass), layer_norm, [((4, 100),)]).failures
    assert (tie.problem, variance.case.values) == ("wrong values", "offset")


@pytest.mark.parametrize(
    ("oracle", "shapes", "options", "error", "message"),
    [
        (product, [], {}, ValueError, "shapes is empty"),
        (product, [(3, 4)], {}, TypeError, r"entry \(3, 4\), but each must be a tuple"),
        (product, [((3,), (4,))], {}, ValueError, "the oracle cannot run.*broadcast"),
        (lambda x, y: (x, y), VECTORS, {}, ValueError, "must return one array"),
        (None, VECTORS, {}, TypeError, "oracle must be a function"),
        (product, VECTORS, {"dtypes": ["int32"]}, TypeError, "float32, float64 or both"),
        (product, VECTORS, {"ulps": -1}, ValueError, "ulps"),
    ],
)
def test_bad_arguments(oracle, shapes, options, error, message):
    with pytest.raises(error, match=message):
        check_function(storing(product), oracle, shapes, **options)
