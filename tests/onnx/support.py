"""Making small ONNX files, and comparing with ONNX Runtime."""

import numpy as np
import pytest

from nativenn._graph.trees import flatten
from nativenn.onnx import InferenceSession, export, load
from tests.bounds import assert_within

onnx = pytest.importorskip("onnx")
ort = pytest.importorskip("onnxruntime")
ort.set_default_logger_severity(3)

OF_LARGEST = 1e-4
"""For two runtimes in float32, relative to the largest output: each sums in an order of its own."""


def from_text(text, opset=21, **tensors):
    """Return the bytes of a model in ONNX's text syntax, with these initializers."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1]>'
    model = onnx.parser.parse_model(f"{header} graph {text}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in tensors.items())
    return model.SerializeToString()


def one_node(op, inputs, opset=21, outputs=1, **attributes):
    """Return a model of one node, and its feed. ``None`` is an input that is absent."""
    feed = {f"x{i}": np.asarray(x) for i, x in enumerate(inputs) if x is not None}
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    results, make = [f"y{i}" for i in range(outputs)], onnx.helper
    given = [
        make.make_tensor_value_info(name, make.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feed.items()
    ]
    node = make.make_node(op, names, results, **attributes)
    graph = make.make_graph([node], op, given, map(make.make_empty_tensor_value_info, results))
    model = make.make_model(graph, opset_imports=[make.make_opsetid("", opset)], ir_version=10)
    return model.SerializeToString(), feed


def run_node(*args, **kwargs):
    model, feed = one_node(*args, **kwargs)
    return InferenceSession(model).run(None, feed)


def theirs(model, feed):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    source = model if isinstance(model, bytes) else str(model)
    return ort.InferenceSession(source, options).run(None, feed)


def assert_alike(ours, expected):
    """Require the same outputs, in the same shapes and types."""
    for y, wanted in zip(flatten(ours)[0], flatten(expected)[0], strict=True):
        assert y.dtype == wanted.dtype
        largest = np.abs(wanted[np.isfinite(wanted)].astype(float)).max(initial=0)
        assert_within(y, wanted, OF_LARGEST * largest * (y.dtype.kind == "f"))


def assert_runs_alike(model, feed):
    assert_alike(InferenceSession(model).run(None, feed), theirs(model, feed))


def assert_exports(model, path, batches, dynamic_axes=None):
    """Require the file to be valid, and to give the model's results in both runtimes."""
    export(model, path, dynamic_axes=dynamic_axes)
    onnx.checker.check_model(path, full_check=True)
    again = load(path)
    for x in batches:
        expected = model.predict(x)
        assert_alike(theirs(path, x if isinstance(x, dict) else {"input": x}), expected)
        assert_alike(again.predict(x), expected)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def saved(tmp_path, model, name="model.onnx"):
    (tmp_path / name).write_bytes(model)
    return tmp_path / name
