"""Whole files after ONNX Runtime's optimisers, and with the attention of opset 23."""

import warnings
from collections import Counter

import numpy as np
import pytest

from nativenn.onnx import InferenceSession, export, load
from tests.onnx.support import assert_alike, from_text, normal, onnx, ort, saved, theirs


def by_the_transformer_optimizer(source, path):
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(source), "bert", opt_level=0).save_model_to_file(str(path))


def by_a_session(source, path):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    ort.InferenceSession(str(source), options)


def sentences(rng, *lengths):
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    ids = rng.integers(1000, 30000, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}


@pytest.mark.parametrize("optimize", [by_the_transformer_optimizer, by_a_session])
def test_minilm(optimize, download, rng, tmp_path):
    pytest.importorskip("torch")  # which the optimiser imports
    path = tmp_path / "optimized.onnx"
    optimize(download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)
    assert any(node.domain for node in onnx.load(path).graph.node)
    model = load(path)
    assert sum(p.size for p in model.parameters().values()) > 22e6
    for feed in sentences(rng, 7), sentences(rng, 12, 3):
        assert_alike(model.predict(feed), theirs(path, feed))
    graph = model._network.predicting(((2, 12),) * 3).memory.graph
    assert Counter(node.op.name for node in graph)["attention"] == 6
    export(model, tmp_path / "again.onnx")
    assert_alike(theirs(tmp_path / "again.onnx", feed), theirs(path, feed))


@pytest.mark.slow
def test_attention_of_opset_23_from_pytorch(tmp_path, traces):
    torch = pytest.importorskip("torch")
    attend = torch.nn.functional.scaled_dot_product_attention

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.linear = torch.nn.RMSNorm(32), torch.nn.Linear(32, 64)

        def forward(self, x):
            q, k, v = (
                self.linear(self.norm(x)).unflatten(2, (8, 8)).transpose(1, 2).split([4, 2, 2], 1)
            )
            q = attend(q, k, v, is_causal=True, enable_gqa=True)
            mask = (x[:, None, None, :, 0] > 0).expand(-1, 1, x.shape[1], -1)
            return attend(q, q, q, mask | torch.eye(x.shape[1], dtype=torch.bool), scale=0.2)

    path, block, free = tmp_path / "block.onnx", Block().eval(), torch.export.Dim.DYNAMIC
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        example, lengths = torch.ones(2, 5, 32), [{0: free, 1: free}]
        torch.onnx.export(
            block, example, path, opset_version=23, dynamic_shapes=lengths, verbose=False
        )
    assert Counter(node.op_type for node in onnx.load(path).graph.node)["Attention"] == 2
    session = InferenceSession(path)
    for length in range(3, 12):
        feed = {"x": normal(2, length, 32)}
        assert_alike(session.run(None, feed), theirs(path, feed))
    assert len(traces) == 2


def test_a_decoder_with_group_query_attention_needs_few_plans(tmp_path, traces):
    text = """(float[B, N, 128] x, int64[B, T] mask, float[B, 2, P, 16] k, float[B, 2, P, 16] v)
        => (y, keys, values) {
        counts = ReduceSum(mask, one) places = Sub(counts, one) lasts = Cast <to = 6> (places)
        shape = Shape(mask) length = Gather(shape, axis) total = Cast <to = 6> (length)
        y, keys, values = com.microsoft.GroupQueryAttention
            <num_heads = 4, kv_num_heads = 2, do_rotary = 1> (x, , , k, v, lasts, total, cos, sin)
    }"""
    tables = {"cos": np.cos(normal(64, 8)), "sin": np.sin(normal(64, 8))}
    plain = saved(tmp_path, from_text(text, one=np.array([1]), axis=np.array(1), **tables))
    path = tmp_path / "optimized.onnx"
    by_a_session(plain, path)  # which spells out every default
    ours, other = InferenceSession(path), ort.InferenceSession(path)
    for prompt in 5, 9, 3:
        k = v = np.zeros((1, 2, 0, 16), np.float32)
        for new in prompt, *[1] * 12:
            mask = np.ones((1, k.shape[2] + new), np.int64)
            feed = {"x": normal(1, new, 128, seed=mask.size), "mask": mask, "k": k, "v": v}
            _, k, v = results = ours.run(None, feed)
            assert_alike(results, other.run(None, feed))
    # The first prompt, the other prompts, and the tokens after them.
    assert len(traces) == 3
