"""Quantizing an imported model, and exporting a quantized one."""

import tracemalloc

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

    again = onnx.load(path)
    assert dict(again._store.packed) == dict(quantized._store.packed)
    for name in names:
        assert_exact(again.state_dict()[name], quantized.state_dict()[name])
    assert_near(again.predict(x), expected, bound_for(format))
    onnx.export(again, tmp_path / "again.onnx")
    assert_exact(onnx.load(tmp_path / "again.onnx").predict(x), again.predict(x))
    body = nn.Model(onnx.load_module(path), nn.Input(x.shape[1:], x.dtype))
    assert_near(body.predict(x), expected, FLOAT_SUMS)


@pytest.mark.parametrize("format", FORMATS)
def test_an_export_loads_without_a_float32_copy(tmp_path, format):
    model, x = nn.Model([nn.Linear(256)] * 24, 256), np.ones((2, 256), np.float32)
    size, path = sum(t.nbytes for t in model.state_dict().values()), tmp_path / "model.onnx"
    onnx.export(nn.quantize(model, format), path)
    onnx.load(path).predict(x)  # Imports stay out of the count.
    tracemalloc.start()
    try:
        loaded = onnx.load(path)
        loaded.predict(x)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 0.1 * size + path.stat().st_size


def test_a_marked_weight_that_another_tool_has_changed_is_read_as_written(tmp_path):
    path, x = tmp_path / "model.onnx", np.ones((1, 32), np.float32)
    onnx.export(nn.quantize(nn.Model([nn.Linear(32)], 32)), path)
    file = package.load(path)
    (axis,) = file.graph.node[0].attribute
    axis.i = 1 - axis.i
    package.save(file, path)
    model = onnx.load(path)
    assert not formats_of(model)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (expected,) = onnxruntime.InferenceSession(path, options).run(None, {"input": x})
    assert_near(model.predict(x), expected, FLOAT_SUMS)


def test_an_imported_model_with_free_lengths_saves(tmp_path):
    model = tokens_model()
    onnx.export(model, tmp_path / "model.onnx", dynamic_axes={"input": [1]})
    quantized, x = nn.quantize(onnx.load(tmp_path / "model.onnx")), batch_for(model, 3, 9)
    quantized.save(tmp_path / "model.safetensors")
    (found,) = onnx.InferenceSession(tmp_path / "model.safetensors").run(None, {"input": x})
    assert len(formats_of(quantized)) == 3
    assert_exact(found, quantized.predict(x))
