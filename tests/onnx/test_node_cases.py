"""The `onnx` package's own cases, for each operator of the table."""

import warnings
from collections import Counter

import numpy as np
import pytest

import nativenn
from nativenn.onnx import InferenceSession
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
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        found = collect_testcases(None)
    return [case for case in found if is_listed(case.model.graph) and "_expanded" not in case.name]


def is_listed(graph):
    types = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    operators = {node.op_type for node in graph.node}
    return types <= PLAIN_TYPES and operators <= {"Constant", *OPERATORS}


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


def test_only_random_operators_have_no_case(cases):
    seen = Counter(node.op_type for case in cases for node in case.model.graph.node)
    assert OPERATORS.keys() - seen.keys() <= {"RandomNormalLike", "RandomUniformLike"}


@pytest.mark.parametrize("name", OPERATORS)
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
