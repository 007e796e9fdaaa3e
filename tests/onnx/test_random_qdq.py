"""Random graphs in the QDQ spelling. Their scales are powers of two, so no product rounds."""

import numpy as np
import pytest

from nativenn.onnx import InferenceSession
from tests.onnx.support import assert_alike, onnx

onnxruntime = pytest.importorskip("onnxruntime")

SIDE = 6
ZERO_POINTS = {np.uint8: 128, np.int8: 0}


class RandomGraph:
    def __init__(self, rng):
        self.rng, self.nodes, self.constants = rng, [], []
        self.channels, self.quantizer = int(rng.choice([3, 8, 16, 20])), None
        self.values = [self.rounded("x")]
        for _ in range(rng.integers(2, 8)):
            y = self.step(self.values[-1] if rng.random() < 0.7 else rng.choice(self.values))
            self.values.append(self.rounded(self.node("Relu", y) if rng.random() < 0.3 else y))

    def constant(self, array, dtype=np.float32):
        name = f"constant{len(self.constants)}"
        self.constants.append(onnx.numpy_helper.from_array(np.asarray(array, dtype), name))
        return name

    def node(self, op, *inputs, **attributes):
        name = f"value{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(op, inputs, [name], **attributes))
        return name

    def levels(self, dtype, spread, shape=()):
        return self.constant(ZERO_POINTS[dtype] + self.rng.integers(-spread, spread, shape), dtype)

    def rounded(self, x):
        """Most values are quantised, and some with the last one's scale."""
        rng = self.rng
        if rng.random() < 0.15:
            return x
        if self.quantizer is None or rng.random() < 0.7:
            zero = self.levels(rng.choice(list(ZERO_POINTS)), 20)
            self.quantizer = self.constant(2.0 ** rng.integers(-4, -1)), zero
        levels = self.node("QuantizeLinear", x, *self.quantizer)
        return self.node("DequantizeLinear", levels, *self.quantizer)

    def weight(self, shape, axis):
        rng = self.rng
        dtype, each = rng.choice(list(ZERO_POINTS)), (shape[axis],) if rng.random() < 0.6 else ()
        scale, zero = self.constant(2.0 ** rng.integers(-6, -4, each)), self.levels(dtype, 3, each)
        return self.node("DequantizeLinear", self.levels(dtype, 9, shape), scale, zero, axis=axis)

    def convolution(self, x):
        rng, channels = self.rng, self.channels
        groups, side = int(rng.choice([1, 2 - channels % 2, channels])), int(rng.choice([1, 3]))
        inputs = [x, self.weight((channels, channels // groups, side, side), 0)]
        if rng.random() < 0.6:
            inputs.append(self.constant(rng.integers(-16, 16, channels) / 16))
        return self.node("Conv", *inputs, group=groups, pads=[side // 2] * 4)

    def step(self, x):
        rng, node, constant = self.rng, self.node, self.constant
        if rng.random() < 0.3:
            return self.convolution(x)
        steps = [
            lambda: node("Add", x, rng.choice(self.values)),
            lambda: node("Add", x, constant(rng.integers(-8, 8, rng.choice([1, SIDE])) / 8)),
            lambda: node("Mul", x, constant(rng.choice([-2, 0.5, 1], (self.channels, 1, 1)))),
            lambda: node("Clip", x, constant(rng.integers(-8, 2) / 8), constant(2.5)),
            lambda: node("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4),
            lambda: node("Transpose", x, perm=[0, 1, 3, 2]),
            lambda: node("MatMul", x, self.weight((SIDE, SIDE), int(rng.integers(2)))),
        ]
        return rng.choice(steps)()

    def file(self):
        helper = onnx.helper
        names = dict.fromkeys([self.values[-1], self.rng.choice(self.values[1:])])
        shape = ["batch", self.channels, SIDE, SIDE]
        x, *outputs = (
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
            for name in ("x", *names)
        )
        graph = helper.make_graph(self.nodes, "random", [x], outputs, self.constants)
        opsets = [helper.make_opsetid("", 21)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


@pytest.mark.parametrize("seed", range(40))
def test_the_passes_keep_every_rounding(seed):
    rng = np.random.default_rng(seed)
    graph, options = RandomGraph(rng), onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    file = graph.file()
    ours, theirs = InferenceSession(file), onnxruntime.InferenceSession(file, options)
    for batch in 2, 3:
        feed = {"x": np.float32(rng.integers(-64, 64, (batch, graph.channels, SIDE, SIDE)) / 32)}
        assert_alike(ours.run(None, feed), theirs.run(None, feed))
