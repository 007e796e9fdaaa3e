"""The `onnx` package's own cases, for each operator of the table."""

import warnings
from collections import Counter

import numpy as np
import pytest

import nativenn
from nativenn.onnx import InferenceSession
from nativenn.onnx._description import MICROSOFT
from nativenn.onnx._operators import OPERATORS
from tests.onnx.support import onnx
from tests.onnx.table import PAGE, fresh_page

PLAIN_TYPES = {1, 2, 3, 4, 5, 6, 7, 9, 11, 12, 13}
REFUSED = {
    "AveragePool": "runtimes disagree",
    "Dropout": "training_mode",
    "MaxPool": "output 2",
    "ScatterElements": "reduction='mean'",
    "ScatterND": "reduction='mean'",
}
"""The only reasons for which a case may be refused."""


@pytest.fixture(scope="module")
def every_case():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return [case for case in collect_testcases(None) if "_expanded" not in case.name]


@pytest.fixture(scope="module")
def cases(every_case):
    return [case for case in every_case if is_listed(case.model.graph)]


def is_listed(graph):
    types = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    operators = {node.op_type for node in graph.node}
    return types <= PLAIN_TYPES and operators <= {"Constant", *OPERATORS} - {"Bernoulli"}


def as_array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def run(case, backend):
    session = InferenceSession(case.model.SerializeToString(), backend=backend)
    for inputs, outputs in case.data_sets:
        feed = {v.name: as_array(x) for v, x in zip(case.model.graph.input, inputs, strict=True)}
        for y, wanted in zip(session.run(None, feed), map(as_array, outputs), strict=True):
            assert (y.shape, y.dtype) == (wanted.shape, wanted.dtype), case.name
            np.testing.assert_allclose(y, wanted, case.rtol, case.atol, err_msg=case.name)


@pytest.mark.parametrize("backend", ["native", "numpy"])
def test_each_case_passes_or_is_refused_by_name(cases, backend):
    refusals = {}
    for case in cases:
        try:
            run(case, backend)
        except nativenn.Unsupported as error:
            refusals[case.name] = case.model.graph.node[-1].op_type, str(error)
    for op, message in refusals.values():
        assert op in message
        assert REFUSED[op] in message
    assert len(cases) > 700
    assert len(refusals) < 0.02 * len(cases)


def with_constants(case):
    """Return a case's model with all inputs but the first as initializers, and its feed."""
    model, (inputs, _) = onnx.ModelProto(), case.data_sets[0]
    model.CopyFrom(case.model)
    first, *others = [value.name for value in model.graph.input]
    for name, x in zip(others, inputs[1:], strict=True):
        model.graph.initializer.append(onnx.numpy_helper.from_array(as_array(x), name))
    del model.graph.input[1:]
    return model, {first: as_array(inputs[0])}


@pytest.mark.parametrize("backend", ["native", "numpy", "reference"])
def test_quantising_cases_pass_exactly_and_small_floats_are_refused_by_name(every_case, backend):
    marks, passed = ("uantizeLinear", "QLinear", "Integer"), 0
    for case in every_case:
        if not any(mark in case.model.graph.node[-1].op_type for mark in marks):
            continue
        inputs, outputs = case.data_sets[0]
        fed = {v.name: as_array(x) for v, x in zip(case.model.graph.input, inputs, strict=True)}
        types = [as_array(value).dtype.name for value in (*inputs, *outputs)]
        small = [name for name in types if name.startswith(("float8", "float6", "float4"))]
        for model, feed in (case.model, fed), with_constants(case):
            if small:
                with pytest.raises(nativenn.Unsupported, match=small[0].replace("_", "")[:10]):
                    InferenceSession(model.SerializeToString(), backend=backend)
                continue
            results = InferenceSession(model.SerializeToString(), backend=backend).run(None, feed)
            for y, wanted in zip(results, map(as_array, outputs), strict=True):
                assert (y.dtype, y.tolist()) == (wanted.dtype, wanted.tolist()), case.name
            passed += 1
    assert passed >= 60


def test_only_random_operators_have_no_case(cases):
    seen = Counter(node.op_type for case in cases for node in case.model.graph.node)
    standard = {name for name in OPERATORS if not name.startswith(MICROSOFT)}
    assert {OPERATORS[name].function.__module__ for name in standard - seen.keys()} == {
        "nativenn.onnx._operators.random"
    }


@pytest.mark.parametrize("name", [name for name in OPERATORS if not name.startswith(MICROSOFT)])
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
