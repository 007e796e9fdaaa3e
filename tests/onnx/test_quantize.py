"""Quantizing an imported model, and exporting a quantized one."""

import numpy as np
import pytest

from nativenn import nn, onnx
from tests.bounds import assert_exact
from tests.nn.quantized import (
    FLOAT_SUMS,
    FORMATS,
    assert_near,
    batch_for,
    bound_for,
    formats_of,
    images_model,
    tokens_model,
    widened,
)

package = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

TYPES = {"int8": "INT8", "int4": "INT4", "bfloat16": "BFLOAT16", "float16": "FLOAT16"}


@pytest.mark.parametrize("make", [images_model, tokens_model])
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("imported", [False, True])
def test_onnx_runtime_runs_the_export(tmp_path, make, format, imported):
    model, path = make(), tmp_path / "model.onnx"
    x, names = batch_for(model), formats_of(nn.quantize(model, format))
    if imported:
        onnx.export(model, path)
        model = onnx.load(path)
    quantized = nn.quantize(model, format)
    assert formats_of(quantized) == names
    expected = widened(model, quantized).predict(x)
    assert_near(quantized.predict(x), expected, bound_for(format))

    onnx.export(quantized, path)
    file = package.load(path)
    package.checker.check_model(file, full_check=True)
    largest = max(file.graph.initializer, key=lambda t: np.prod(t.dims))
    assert package.TensorProto.DataType.Name(largest.data_type) == TYPES[format]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    # Its optimizer may round the inputs of a product too.
    (found,) = onnxruntime.InferenceSession(path, options).run(None, {"input": x})
    assert_near(found, expected, bound_for(format))
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (found,) = onnxruntime.InferenceSession(path, options).run(None, {"input": x})
    assert_near(found, expected, FLOAT_SUMS)
    assert_near(onnx.load(path).predict(x), expected, bound_for(format))


def test_an_imported_model_with_free_lengths_saves(tmp_path):
    model = tokens_model()
    onnx.export(model, tmp_path / "model.onnx", dynamic_axes={"input": [1]})
    quantized, x = nn.quantize(onnx.load(tmp_path / "model.onnx")), batch_for(model, 3, 9)
    quantized.save(tmp_path / "model.safetensors")
    (found,) = onnx.InferenceSession(tmp_path / "model.safetensors").run(None, {"input": x})
    assert len(formats_of(quantized)) == 3
    assert_exact(found, quantized.predict(x))
