"""Whole files, as ONNX Runtime's tools quantise them."""

import gc
import logging
from functools import cache

import numpy as np
import pytest

from nativenn import nn, optim
from nativenn.onnx import InferenceSession, export, load, load_module
from nativenn.ops import _integer_products
from tests.bounds import assert_exact
from tests.onnx.support import assert_alike, from_text, normal, onnx, theirs

tools = pytest.importorskip("onnxruntime.quantization")

IMAGES = """(float[N, 3, H, W] x) => (float[N, 24] y) {
    a = Conv <pads=[1, 1, 1, 1]> (x, w1, b1)
    b = Relu(a)
    c = MaxPool <kernel_shape=[2, 2], strides=[2, 2]> (b)
    d = Conv <pads=[1, 1, 1, 1], group=16> (c, w2)
    e = Conv(d, w3, b3)
    f = Add(e, c)
    g = Relu(f)
    h = GlobalAveragePool(g)
    i = Flatten(h)
    y = Gemm <transB=1> (i, w4, b4)
}"""
TOKENS = """(int64[N, T] x) => (float[N, T, 64] y) {
    a = Gather(table, x)
    b = MatMul(a, w1)
    c = Add(b, b1)
    d = Relu(c)
    e = MatMul(d, w2)
    y = Add(e, a)
}"""
NETWORKS = {
    "images": (IMAGES, {"w1": (16, 3, 3, 3), "w2": (16, 1, 3, 3), "w3": (16, 16, 1, 1)}),
    "tokens": (TOKENS, {"table": (50, 64), "w1": (64, 96), "b1": (96,), "w2": (96, 64)}),
}
NETWORKS["images"][1].update(w4=(24, 16), b1=(16,), b3=(16,), b4=(24,))
SIGNED, UNSIGNED = tools.QuantType.QInt8, tools.QuantType.QUInt8


def batch(network, rows=6, length=12):
    if network == "images":
        return normal(rows, 3, length, length)
    return np.random.default_rng(rows).integers(50, size=(rows, length))


class Calibration(tools.CalibrationDataReader):
    def __init__(self, network):
        self._feeds = iter([{"x": batch(network, 32)}])

    def get_next(self):
        return next(self._feeds, None)


def dynamic(weights, by_channel):
    def write(network, source, target):
        tools.quantize_dynamic(source, target, weight_type=weights, per_channel=by_channel)

    return write


def static(spelling, inputs, weights, by_channel, **extra):
    def write(network, source, target):
        options = {"activation_type": inputs, "weight_type": weights, "per_channel": by_channel}
        spelled = tools.QuantFormat[spelling]
        tools.quantize_static(
            source, target, Calibration(network), spelled, extra_options=extra, **options
        )

    return write


def four_bits(spelling, **options):
    def write(network, source, target):
        module = pytest.importorskip("onnxruntime.quantization.matmul_nbits_quantizer")
        tool = module.MatMulNBitsQuantizer(
            onnx.load(source),
            quant_format=tools.QuantFormat[spelling],
            op_types_to_quantize=("MatMul", "Gather") if spelling == "QOperator" else ("MatMul",),
            **options,
        )
        tool.process()
        onnx.save(tool.model.model, target)

    return write


KINDS = {
    "dynamic": dynamic(SIGNED, True),
    "dynamic unsigned": dynamic(UNSIGNED, False),
    "qdq": static("QDQ", UNSIGNED, SIGNED, True),
    "qdq signed": static("QDQ", SIGNED, SIGNED, False, ActivationSymmetric=True),
    "qdq unsigned": static("QDQ", UNSIGNED, UNSIGNED, False),
    "qdq float weights": static("QDQ", UNSIGNED, SIGNED, True, AddQDQPairToWeight=True),
    "qdq 16 and 4 bits": static("QDQ", tools.QuantType.QUInt16, tools.QuantType.QInt4, True),
    "operators": static("QOperator", UNSIGNED, SIGNED, True),
    "operators signed": static("QOperator", SIGNED, SIGNED, False),
    "operators unsigned": static("QOperator", UNSIGNED, UNSIGNED, False),
}
WEIGHT_ONLY = {
    "4 bits": four_bits("QOperator", block_size=32),
    "4 bits symmetric": four_bits("QOperator", block_size=64, is_symmetric=True, accuracy_level=4),
    "4 bits qdq": four_bits("QDQ", block_size=32),
}
FILES = [(n, kind) for n in NETWORKS for kind in KINDS] + [("tokens", k) for k in WEIGHT_ONLY]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    """Return a function that writes a network in one kind of quantisation, or as it is."""
    folder = tmp_path_factory.mktemp("quantized")

    @cache
    def written(network, kind=""):
        path = folder / f"{network} {kind}.onnx"
        if kind:
            (KINDS | WEIGHT_ONLY)[kind](network, written(network), path)
        else:
            text, shapes = NETWORKS[network]
            weights = {n: normal(*s, seed=i) / 4 for i, (n, s) in enumerate(shapes.items())}
            path.write_bytes(from_text(text, **weights))
        return path

    logging.disable(logging.WARNING)
    yield written
    logging.disable(logging.NOTSET)


def kernels(model, x):
    return [row.kernel for row in model.profile(x).rows]


@pytest.mark.parametrize(("network", "kind"), FILES)
def test_a_file_is_as_near_to_float32_as_in_onnx_runtime(file, network, kind):
    path, feed = file(network, kind), {"x": batch(network)}
    (exact,), (peer,) = theirs(file(network), feed), theirs(path, feed)
    for backend in "native", "numpy":
        (y,) = InferenceSession(path, backend=backend).run(None, feed)
        distance = np.linalg.norm(y - exact)
        assert distance <= 1.2 * np.linalg.norm(peer - exact)
        # Without VNNI, ONNX Runtime saturates and is far off. Four bits lose about a tenth.
        assert distance <= (0.25 if "4" in kind else 0.05) * np.linalg.norm(exact)


@pytest.mark.parametrize(("network", "kind"), FILES)
def test_a_file_converts_both_ways_with_its_quantised_weights_frozen(file, tmp_path, network, kind):
    model, x = load(file(network, kind)), batch(network)
    assert model.parameters().keys() <= {"b1", "b3", "b4", "table"}
    model.save(tmp_path / "model.safetensors")
    again = nn.load(tmp_path / "model.safetensors")
    assert_exact(again.predict(x), model.predict(x))
    export(again, tmp_path / "again.onnx")
    assert_exact(load(tmp_path / "again.onnx").predict(x), model.predict(x))
    assert_alike(theirs(tmp_path / "again.onnx", {"x": x}), theirs(file(network, kind), {"x": x}))


@pytest.mark.parametrize("kind", ["qdq", "qdq signed", "qdq float weights", "operators"])
def test_static_convolutions_hand_over_bytes(file, kind):
    found = kernels(load(file("images", kind)), batch("images"))
    assert (found.count("integer_conv"), found.count("integer_linear")) == (2, 1)
    assert found.count("transpose") == 1
    assert not {"astype", "dequantize", "quantize", "add", "relu"} & set(found)


def test_a_dynamic_product_is_one_kernel_after_its_range(file):
    found = kernels(load(file("tokens", "dynamic")), batch("tokens"))
    assert found[-3:] == ["integer_linear+relu", "dynamic_quantizer", "integer_linear+add"]


@pytest.mark.parametrize("kind", ["dynamic", "qdq", "operators", *WEIGHT_ONLY])
def test_weights_are_packed_once_for_all_lengths_and_never_widened(file, kind):
    gc.collect()
    before = len(_integer_products._MADE_OF)
    session = InferenceSession(file("tokens", kind))
    for rows, length in (2, 3), (3, 5), (4, 9), (7, 30):
        session.run(None, {"x": batch("tokens", rows, length)})
    plans = session._runner.model._idle._plans._by_last_use
    assert len(plans) <= 2
    constants = [c.array for plan in plans for c in plan.constants.values()]
    assert max(array.size for array in constants if array.dtype.kind == "f") < 50 * 64 / 8
    assert sum(map(len, _integer_products._MADE_OF.values())) == 2
    del session, plans, constants
    gc.collect()
    assert len(_integer_products._MADE_OF) == before


@pytest.mark.parametrize("kind", ["4 bits", "qdq 16 and 4 bits"])
def test_a_file_within_a_model_exports_with_its_types(file, tmp_path, kind):
    model = nn.Model([load_module(file("tokens", kind)), nn.Linear(3)], nn.Input((12,), "int64"))
    export(model, tmp_path / "tuned.onnx")
    x = batch("tokens")
    assert_exact(load(tmp_path / "tuned.onnx").predict(x), model.predict(x))
    assert theirs(tmp_path / "tuned.onnx", {"input": x})[0].shape == (6, 12, 3)


def test_a_nan_stays_in_its_sample(file):
    model, x = load(file("images", "dynamic")), batch("images")
    x[2, 1, 4, 4] = np.nan
    assert np.isnan(model.predict(x)).any(1).tolist() == [False, False, True, False, False, False]


@pytest.mark.parametrize("kind", ["qdq", "operators"])
def test_a_static_file_runs_in_batches(file, kind):
    model, x = load(file("images", kind)), batch("images")
    assert model._network._splitter.can_split((x.shape,), 2)
    assert_exact(model.predict(x, batch_size=2), model.predict(x))


@pytest.mark.parametrize("kind", ["dynamic", "qdq"])
def test_gradients_pass_through_to_a_layer_before(file, kind):
    x, y, steps = batch("images"), np.arange(6), []
    for path in file("images"), file("images", kind):
        model = nn.Model({"first": nn.Conv2d(3, 1), "body": load_module(path)}, x.shape[1:], seed=0)
        before = model.state_dict()["first.weight"]
        nn.Trainer(model, nn.CrossEntropyLoss(), optim.SGD(lr=0.1)).step(x, y)
        steps.append(model.state_dict()["first.weight"] - before)
    # Rounding moves some values across ReLU's kink, and makes ties for the pooling.
    assert np.linalg.norm(steps[1] - steps[0]) < 0.3 * np.linalg.norm(steps[0])


@pytest.mark.parametrize("kind", ["dynamic", "dynamic unsigned"])
def test_a_dynamic_lstm(tmp_path, kind):
    text = """(float[T, N, 8] x) => (float[T, 2, N, 12] y, float[2, N, 12] h) {
        y, h = LSTM <hidden_size=12, direction="bidirectional"> (x, w, r, b)
    }"""
    shapes = {"w": (2, 48, 8), "r": (2, 48, 12), "b": (2, 96)}
    weights = {n: normal(*s, seed=i) / 4 for i, (n, s) in enumerate(shapes.items())}
    source, path, feed = tmp_path / "float.onnx", tmp_path / "lstm.onnx", {"x": normal(5, 3, 8)}
    source.write_bytes(from_text(text, **weights))
    KINDS[kind]("lstm", source, path)
    assert [node.op_type for node in onnx.load(path).graph.node] == ["DynamicQuantizeLSTM"]
    found = InferenceSession(path).run(None, feed)
    for y, exact, peer in zip(found, theirs(source, feed), theirs(path, feed), strict=True):
        assert np.linalg.norm(y - exact) <= 1.2 * np.linalg.norm(peer - exact)
        assert np.linalg.norm(y - exact) <= 0.05 * np.linalg.norm(exact)


def test_the_published_minilm(download):
    ids = np.random.default_rng(0).integers(1000, 30000, (2, 24))
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    repository = "Xenova/all-MiniLM-L6-v2"
    (exact,) = theirs(download(repository, "onnx/model.onnx"), feed)
    path = download(repository, "onnx/model_quantized.onnx")
    (y,), (peer,) = InferenceSession(path).run(None, feed), theirs(path, feed)
    assert np.linalg.norm(y - exact) <= 1.2 * np.linalg.norm(peer - exact)
