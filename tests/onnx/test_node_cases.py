"""The `onnx` package's own cases."""

import re
from collections import Counter
from functools import partial

import pytest

import nativenn
from nativenn.onnx import InferenceSession
from nativenn.onnx._operators import OPERATORS
from tests.onnx.node_cases import as_value, collect, is_ordinary, is_random, verdict
from tests.onnx.support import onnx
from tests.onnx.table import PAGE, fresh_page

STANDARD = [name for name in OPERATORS if "." not in name]


@pytest.fixture(scope="module")
def every_case():
    return collect()


@pytest.fixture(scope="module")
def cases(every_case):
    """An expanded case repeats another with simpler operators, so only the delicate ones run."""
    left_out = re.compile(r"(?!.*(logsoftmax_small|causal_fp16)).*_expanded")
    return [case for case in every_case if is_ordinary(case) and not left_out.match(case.name)]


def operators_in(graph):
    for node in graph.node:
        yield node.op_type
        for attribute in node.attribute:
            yield from operators_in(attribute.g)


@pytest.mark.parametrize("backend", ["native", pytest.param("numpy", marks=pytest.mark.slow)])
def test_each_case_passes_or_is_refused_by_name(cases, backend):
    outcomes = Counter()
    for case in cases:
        session = partial(InferenceSession, backend=backend)
        outcome, message = verdict(case, session, nativenn.Unsupported)
        outcomes[outcome] += 1
        if outcome == "refused":
            assert not set(operators_in(case.model.graph)).isdisjoint(re.findall(r"\w+", message))
        else:
            assert outcome == "passed" or (outcome == "random" and is_random(case)), message
    assert outcomes["passed"] > 0.9 * len(cases)


def test_the_cases_of_sequences_and_optionals_pass(every_case):
    chosen = [case for case in every_case if re.search("_sequence|_seq|_opt$|^test_opt", case.name)]
    chosen = [case for case in chosen if not is_ordinary(case)]
    assert len(chosen) > 25
    for case in chosen:
        assert verdict(case, InferenceSession, nativenn.Unsupported) == ("passed", ""), case.name


def with_constants(case):
    """Return a case's model with all inputs but the first as initializers, and its feed."""
    model, (inputs, _) = onnx.ModelProto(), case.data_sets[0]
    model.CopyFrom(case.model)
    first, *others = [value.name for value in model.graph.input]
    for name, x in zip(others, inputs[1:], strict=True):
        model.graph.initializer.append(onnx.numpy_helper.from_array(as_value(x), name))
    del model.graph.input[1:]
    return model, {first: as_value(inputs[0])}


@pytest.mark.parametrize("backend", ["native", "numpy", "reference"])
def test_quantising_cases_pass_exactly_and_small_floats_are_refused_by_name(every_case, backend):
    marks, passed = ("uantizeLinear", "QLinear", "Integer"), 0
    for case in every_case:
        if "_expanded" in case.name or not any(
            mark in case.model.graph.node[-1].op_type for mark in marks
        ):
            continue
        inputs, outputs = case.data_sets[0]
        fed = {v.name: as_value(x) for v, x in zip(case.model.graph.input, inputs, strict=True)}
        types = [as_value(value).dtype.name for value in (*inputs, *outputs)]
        small = [name for name in types if name.startswith(("float8", "float6", "float4"))]
        for model, feed in (case.model, fed), with_constants(case):
            if small:
                with pytest.raises(nativenn.Unsupported, match=small[0].replace("_", "")[:10]):
                    InferenceSession(model.SerializeToString(), backend=backend)
                continue
            results = InferenceSession(model.SerializeToString(), backend=backend).run(None, feed)
            for y, wanted in zip(results, map(as_value, outputs), strict=True):
                assert (y.dtype, y.tolist()) == (wanted.dtype, wanted.tolist()), case.name
            passed += 1
    assert passed >= 60


def test_only_random_operators_have_no_case(every_case):
    seen = Counter(op for case in every_case for op in operators_in(case.model.graph))
    tested_apart = {"ConcatFromSequence", "SequenceErase"}
    unseen = {OPERATORS[op].function.__module__ for op in {*STANDARD} - seen.keys() - tested_apart}
    assert unseen == {"nativenn.onnx._operators.random"}


@pytest.mark.parametrize("name", STANDARD)
def test_an_operator_has_the_inputs_and_no_other_attributes_than_onnx_gives_it(name):
    if not onnx.defs.has(name):
        pytest.skip("this version of onnx is older")
    schema, operator = onnx.defs.get_schema(name), OPERATORS[name]
    assert operator.attributes.keys() <= schema.attributes.keys()
    assert set(operator.required) == {key for key, a in schema.attributes.items() if a.required}
    assert operator.variadic or (operator.least, len(operator.roles)) == (
        schema.min_input,
        schema.max_input,
    )


def test_the_manuals_table_is_current():
    assert PAGE.read_text() == fresh_page(), "run python -m tests.onnx.table"
