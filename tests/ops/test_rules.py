"""The rules that hold for every operation, on calls that are valid."""

import itertools
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.bounds import assert_exact
from tests.ops.examples import (
    NAMES,
    REFERENCE,
    example,
    inputs,
    mapped,
    operations,
    outputs,
    parameters,
    replaced,
    run,
    tensors,
    with_out,
)
from tests.ops.helpers import INF, NAN, assert_all_exact, assert_all_rounded, run_module
from tests.ops.layouts import LAYOUTS, fenced

every_operation = operations()


@every_operation
def test_result_has_the_type_of_the_inputs_and_the_reference_values(backend, op, dtype):
    args = example(op, dtype)
    results = run(backend, op, args)
    widened = mapped(example(op, dtype), lambda t: t.astype("f8") if t.dtype == dtype else t)
    expected = run(REFERENCE, op, widened)
    assert_all_rounded(results, expected, dtype)
    for result, model in zip(results, expected, strict=True):
        assert type(result) is type(model)
        if isinstance(model, np.ndarray):
            assert result.dtype == {"f": dtype, "i": np.int64, "u": np.uint8}[model.dtype.kind]
            assert result.flags.c_contiguous
            assert not any(np.shares_memory(result, t) for t in inputs(op, args).values())
    assert_all_exact(inputs(op, args).values(), inputs(op, example(op, dtype)).values())


@every_operation
def test_call_overwrites_out_whole_and_nothing_around_it(backend, op, dtype):
    args, fences = with_out(op, dtype), []
    for name, t in outputs(op, args).items():
        inside, intact = fenced(t)
        args = replaced(args, name, inside)
        fences.append(intact)
    results = run(backend, op, args)
    assert_all_exact(results, run(backend, op, example(op, dtype)))
    assert all(intact() for intact in fences)
    if "out" in args:
        assert list(map(id, results)) == list(map(id, outputs(op, args).values()))


@every_operation
def test_update_takes_dst_first_and_returns_none(backend, op):
    updates = "dst" in parameters(op)
    assert (getattr(backend, op)(**example(op)) is None) == updates
    assert (parameters(op)[0] == "dst") == updates


@operations(inputs)
def test_inputs_may_have_any_layout(backend, op, dtype):
    for name, layout in itertools.product(inputs(op, example(op)), LAYOUTS.values()):
        args = example(op, dtype)
        if not tensors(args)[name].ndim:  # Most of the layouts need an axis.
            continue
        odd = layout(tensors(args)[name])
        plain = replaced(example(op, dtype), name, np.array(odd, order="C"))
        assert_all_exact(run(backend, op, replaced(args, name, odd)), run(backend, op, plain))


@operations(lambda op, args: inputs(op, args) and outputs(op, args))
def test_input_that_overlaps_an_output_gives_the_right_answer(backend, op):
    model = with_out(op)
    for (written, w), (read, r), shift in itertools.product(
        outputs(op, model).items(), inputs(op, model).items(), [-1, 0, 1]
    ):
        memory = np.ones(max(w.size, r.size) + 2)
        target = memory[1:].view(w.dtype)[: w.size].reshape(w.shape)
        source = memory[1 + shift :].view(r.dtype)[: r.size].reshape(r.shape)
        if not shift and (w.shape, w.dtype) == (r.shape, r.dtype):
            source = target
        source[...] = r
        args = replaced(replaced(with_out(op), written, target), read, source)
        expected = run(backend, op, mapped(args, np.copy))
        assert_all_exact(run(backend, op, args), expected)


@every_operation
def test_empty_batch_and_no_channels_work(backend, op, dtype):
    # No label is in range if there are no classes.
    for n, c in [(0, 3), (0, 0)] + [(2, 0)] * (op != "cross_entropy"):
        expected = run(REFERENCE, op, example(op, dtype, n=n, c=c))
        assert_all_exact(run(backend, op, with_out(op, dtype, n=n, c=c)), expected)


@every_operation
def test_nan_and_infinity_propagate(backend, op, dtype):
    for (name, t), special in itertools.product(
        tensors(example(op, dtype)).items(), [NAN, INF, -INF]
    ):
        if t.dtype != dtype:
            continue
        t.flat[t.size // 2] = special
        results = run(backend, op, replaced(example(op, dtype), name, t.copy()))
        expected = run(REFERENCE, op, replaced(example(op, dtype), name, t))
        # Whether such a value times padding, or times a zero weight, gives NaN is left open.
        if op.startswith("interpolate") or ("conv" in op and name in ("w", "dy")):
            assert not np.isfinite(results[0][~np.isfinite(expected[0])]).any()
            results = [np.where(np.isnan(results[0]) | np.isnan(expected[0]), *expected, *results)]
        # The largest score is left open where the sum beside it is NaN.
        if op in ("attention", "ragged_attention"):
            for stats in (results[1], expected[1]):
                stats[np.isnan(expected[1][..., 1]), 0] = NAN
        # Equal formulas disagree on whether an infinity gives infinity or NaN.
        if op in [f"{f}_backward" for f in ("attention", "layer_norm", "rms_norm", "group_norm")]:
            results, expected = (
                [np.where(np.isinf(t), NAN, t) for t in side] for side in (results, expected)
            )
        assert_all_rounded(results, expected, dtype)


@operations(lambda op, args: op not in ("argmax", "dynamic_quantizer"))
def test_nan_is_never_hidden(backend, op):
    args = mapped(example(op), lambda t: np.full_like(t, NAN) if t.dtype.kind == "f" else t)
    assert np.isnan(run(backend, op, args)[0]).any()


def test_same_call_gives_the_same_bits_from_several_threads(backend):
    def bits(op):
        return [np.asarray(result).tobytes() for result in run(backend, op, example(op, "float32"))]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(bits, NAMES * 4)) == list(map(bits, NAMES)) * 4


def test_operations_leave_the_floating_point_state_alone(backend, dtype):
    errors, smallest = np.geterr(), sys.float_info.min
    for op in NAMES:
        run(backend, op, example(op, dtype))
        assert_exact(smallest / 4 * 4, smallest)
        assert np.geterr() == errors


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_operations_work_after_fork(backend):
    assert run_module("tests.ops.forked", backend.name).split() == NAMES
