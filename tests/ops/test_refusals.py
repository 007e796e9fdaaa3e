"""The calls that every operation refuses: with which error, in which words, and before writing."""

import itertools
import re

import numpy as np
import pytest

from tests.ops.examples import (
    REFERENCE,
    example,
    mapped,
    operations,
    outputs,
    parameters,
    replaced,
    tensors,
    with_out,
)
from tests.ops.helpers import assert_all_exact
from tests.ops.layouts import backwards, read_only, strided, unaligned

IMPOSTORS = {int: [1.0, True, "1"], float: ["1", True, 1j], bool: [1, "yes", None]}


def assert_refused(backend, op, args, error, *words):
    """Require an error that starts with the operation's name, and that nothing was written."""
    before, messages = mapped(args, np.copy), []
    for candidate in (backend, REFERENCE):
        with pytest.raises(error, match=f"^{op}: ") as caught:
            getattr(candidate, op)(**args)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]
    for word in words:
        assert re.search(rf"(?<!\w){re.escape(word)}(?!\w)", messages[0])
    assert_all_exact(map(np.asarray, tensors(args).values()), tensors(before).values())


@operations(outputs)
def test_output_must_be_writable_contiguous_and_aligned(backend, op):
    args = with_out(op)
    rules = {read_only: "writable", strided: "C-contiguous", backwards: "C-contiguous"}
    for name, t in outputs(op, args).items():
        for layout, rule in (rules | ({unaligned: "aligned"} if t.itemsize > 1 else {})).items():
            assert_refused(backend, op, replaced(args, name, layout(t)), ValueError, name, rule)


@operations(lambda op, args: len(outputs(op, args)) > 1)
def test_outputs_must_not_overlap_each_other(backend, op):
    args = with_out(op)
    for pair in itertools.combinations(outputs(op, args).items(), 2):
        memory, shared = np.ones(max(t.size for _, t in pair)), args
        for name, t in pair:
            shared = replaced(shared, name, memory.view(t.dtype)[: t.size].reshape(t.shape))
        assert_refused(backend, op, shared, ValueError, "overlaps", *dict(pair))


@operations()
def test_tensor_of_another_type_is_never_converted(backend, op):
    args = with_out(op)
    for name, t in tensors(args).items():
        others = ["float16", "complex128", "bool", "object", np.dtype(float).newbyteorder()]
        if t.dtype.kind == "f":
            others.append("int64")
        if len(tensors(args)) > 1 and op not in ("interpolate_backward", "argmax"):
            others.append("float32")
        for other in others:
            wrong = replaced(args, name, np.ones(t.shape, other))
            assert_refused(backend, op, wrong, TypeError, name, str(np.dtype(other)))


@operations()
def test_tensor_must_be_a_plain_array(backend, op):
    args = with_out(op)
    for name, t in tensors(args).items():
        for wrong in (t.tolist(), 1.0, np.float64(1), "x", np.ma.array(t)):
            assert_refused(backend, op, replaced(args, name, wrong), TypeError, name, "tensor")


@operations(lambda op, args: len(tensors(args)) > 1 and op != "dynamic_quantizer")
def test_tensor_of_another_shape_is_never_broadcast(backend, op):
    """Only the entries of ``inputs`` are, and then not beyond the shape of ``out``."""
    args = with_out(op)
    for name, t in tensors(args).items():
        others = [np.stack([t, t]), t.ravel()[:1].reshape(()) if t.ndim else t[None]]
        for wrong in [np.ones((2, 1, 1, 1))] if name.startswith("inputs") else others:
            assert_refused(backend, op, replaced(args, name, wrong), ValueError)


@operations(lambda op, args: "out" in args)
def test_output_of_another_shape_is_named(backend, op):
    args = with_out(op)
    for name, t in tensors({"out": args["out"]}).items():
        wrong = replaced(args, name, t[None])
        assert_refused(backend, op, wrong, ValueError, name, str(t[None].shape), str(t.shape))


@operations()
def test_any_argument_of_a_foreign_type_is_refused(backend, op):
    for name in parameters(op):
        assert_refused(backend, op, {**with_out(op), name: object()}, TypeError, "object")


@operations(lambda op, args: any(type(value) in IMPOSTORS for value in args.values()))
def test_numbers_are_neither_parsed_nor_rounded_nor_taken_for_flags(backend, op):
    for name, value in example(op).items():
        for wrong in IMPOSTORS.get(type(value), []):
            # Padding takes names, so an unknown one is a wrong value.
            error = ValueError if (name, wrong) == ("padding", "1") else TypeError
            assert_refused(backend, op, {**with_out(op), name: wrong}, error, name)
