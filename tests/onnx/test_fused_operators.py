"""The operators that ONNX Runtime's optimisers write give that runtime's results."""

import numpy as np
import pytest

import nativenn
from nativenn.onnx import InferenceSession
from tests.onnx.support import assert_alike, normal, onnx, theirs


def fused(op, inputs, outputs=1, **attributes):
    """Return a model of one node, and its feed."""
    make = onnx.helper
    feed = {f"x{i}": np.asarray(x) for i, x in enumerate(inputs) if x is not None}
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    results = [f"y{i}" for i in range(outputs)] if isinstance(outputs, int) else outputs
    domain = "" if op == "SimplifiedLayerNormalization" else "com.microsoft"
    given = [
        make.make_tensor_value_info(name, make.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feed.items()
    ]
    made = [make.make_empty_tensor_value_info(name) for name in results if name]
    node = make.make_node(op, names, results, domain=domain, **attributes)
    opsets = [make.make_opsetid("", 17), make.make_opsetid("com.microsoft", 1)]
    model = make.make_model(make.make_graph([node], op, given, made), opset_imports=opsets)
    model.ir_version = 10
    return model.SerializeToString(), feed


def assert_like_theirs(*args, **kwargs):
    model, feed = fused(*args, **kwargs)
    assert_alike(InferenceSession(model).run(None, feed), theirs(model, feed))


def int32(*values):
    return np.array(values, np.int32)


X, SKIP, W = normal(2, 5, 32), normal(2, 5, 32, seed=1), normal(32, 96) / 5
G, B, C = (normal(32, seed=seed) for seed in range(3))
BYTES = np.random.default_rng(0).integers(-60, 60, (32, 96), np.int8)  # which ORT cannot saturate
LEVELS, SCALE = (X * 30 + 128).astype(np.uint8), np.float32(0.02)
SUMMED = ["y", "", "", "sum"]

CASES = [
    ("BiasGelu", [X, B], 1, {}),
    ("FastGelu", [X, B], 1, {}),
    ("FastGelu", [X], 1, {}),
    ("Gelu", [X], 1, {}),
    ("QuickGelu", [X], 1, {}),
    ("QuickGelu", [X], 1, {"alpha": 1.0}),
    ("FusedMatMul", [X, SKIP], 1, {"transB": 1, "alpha": 0.3}),
    ("FusedMatMul", [X, SKIP], 1, {"transA": 1}),
    ("FusedMatMul", [X, normal(32, 5, 3)], 1, {"transBatchA": 1, "transBatchB": 1}),
    (
        "FusedMatMul",
        [X, normal(3, 5, 2)],
        1,
        {"transBatchA": 1, "transA": 1, "transBatchB": 1, "transB": 1},
    ),
    ("FusedGemm", [X[0], W, W[0]], 1, {"activation": "LeakyRelu", "activation_alpha": 0.3}),
    ("FusedConv", [X, normal(4, 5, 3), B[:4]], 1, {"activation": "Relu", "pads": [1, 0]}),
    ("FusedConv", [X, normal(4, 5, 3)], 1, {"activation": "Clip", "activation_params": [0.0, 2.0]}),
    (
        "FusedConv",
        [X[None], normal(2, 2, 1, 1), B[:2], SKIP[None]],
        1,
        {"activation": "HardSigmoid", "activation_params": [0.1, 0.4]},
    ),
    ("SimplifiedLayerNormalization", [X, G], 1, {"epsilon": 0.1, "axis": -1, "stash_type": 1}),
    ("SkipLayerNormalization", [X, SKIP, G, B, C], SUMMED, {"epsilon": 0.1}),
    ("SkipLayerNormalization", [X, SKIP[0], G], 1, {}),
    ("SkipSimplifiedLayerNormalization", [X, SKIP, G, C], SUMMED, {"epsilon": 0.1}),
    ("DynamicQuantizeMatMul", [X, BYTES, abs(W[0]), BYTES[0] // 9, W[1]], 1, {}),
    ("MatMulIntegerToFloat", [LEVELS, BYTES, SCALE, SCALE, np.uint8(128)], 1, {}),
    (
        "QAttention",
        [LEVELS, BYTES, W[0], SCALE, SCALE / 3, int32(5, 3), np.uint8(128), np.int8(0)],
        1,
        {"num_heads": 4},
    ),
]


@pytest.mark.parametrize(("op", "inputs", "outputs", "attributes"), CASES)
def test_a_fused_operator(op, inputs, outputs, attributes):
    assert_like_theirs(op, inputs, outputs, **attributes)


def test_embeddings_with_their_norm():
    ids, mask = int32([3, 0, 6], [1, 1, 2]), int32([1, 1, 1], [1, 0, 0])
    words, places, kinds = normal(7, 32), normal(9, 32), normal(2, 32)
    assert_like_theirs("EmbedLayerNormalization", [ids, mask, words, places, kinds, G, B, mask], 3)
    without_segments = [ids, None, words, places, None, G, B, None, ids[:1]]
    assert_like_theirs("EmbedLayerNormalization", without_segments, 2, epsilon=0.1)


def masks(keys):
    """Return each form of mask. The first key is hidden in one sample, as by left padding."""
    seen = (np.arange(keys) >= np.array([[1], [0]])).astype(np.int32)
    return [None, int32(keys, 3), seen, (normal(2, 5, keys) > -0.5) * seen[:, None]]


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("past", [0, 3])
def test_attention_with_every_form_of_mask(past, unidirectional):
    settings = {"num_heads": 4, "unidirectional": unidirectional}
    cache, added = normal(2, 2, 4, past, 8), normal(1, 4, 5, past + 5)
    keys_and_values = list(cache) if past else []
    # Where every key is masked, what -10000 leaves of the scores' digits is a matter of rounding.
    for mask in masks(past + 5)[: 2 if unidirectional and not past else None]:
        inputs = [X, W, W[0], mask, *([cache] if past else [None, added])]
        assert_like_theirs("Attention", inputs, 2 if past else 1, **settings)
        inputs = [X, SKIP, -X, W[0], mask, added, *keys_and_values]
        assert_like_theirs("MultiHeadAttention", inputs, 3 if past else 1, scale=0.2, **settings)


def test_attention_of_other_sizes_and_spans():
    spans = int32(5, 4, 2, 0)
    sizes = {"qkv_hidden_sizes": [24, 24, 48], "mask_filter_value": -3e38}
    assert_like_theirs("Attention", [X, W, W[0], spans], num_heads=4, **sizes)
    assert_like_theirs("Attention", [X, W, W[0], int32(0, 0)], num_heads=4, **sizes)
    split = normal(2, 4, 7, 8)
    assert_like_theirs("MultiHeadAttention", [X, split, -split], num_heads=4)
    assert_like_theirs("MultiHeadAttention", [X, SKIP[:, :3], normal(2, 3, 8)], num_heads=4)


ANGLES = normal(16, 8)
TABLES = [np.cos(ANGLES), np.sin(ANGLES)]


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(interleaved):
    places = np.array([[3, 1, 4, 1, 5], [9, 2, 6, 5, 3]])
    for x, positions in (X, places), (X, np.array([4])), (normal(2, 3, 5, 16), places):
        assert_like_theirs("RotaryEmbedding", [x, positions, *TABLES], interleaved=interleaved)
    part = {"num_heads": 1, "rotary_embedding_dim": 16, "interleaved": interleaved}
    assert_like_theirs("RotaryEmbedding", [X, places, *TABLES], **part)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_rotary": 1},
        {"do_rotary": 1, "rotary_interleaved": 1, "scale": 0.1},
        {"local_window_size": 3},
        {"softcap": 2.0, "local_window_size": 4},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("count", "room", "lengths"),
    [
        (5, 0, [5]),
        (5, 0, [5, 3]),
        (5, 12, [5]),
        (1, 6, [7]),
        (1, 6, [7, 4]),
        (3, 4, [7]),
        (1, 12, [7, 4]),
    ],
)
def test_group_query_attention(count, room, lengths, settings):
    """Only the results for real tokens are defined, and the cache up to each sample's length."""
    batch, tables = len(lengths), TABLES if "do_rotary" in settings else []
    q, (k, v), past = (
        normal(batch, count, 64),
        normal(2, batch, count, 32),
        normal(2, batch, 2, room, 16),
    )
    for new in [q, k, v], [np.concatenate([q, k, v], 2), None, None]:
        inputs = [*new, *past, int32(*lengths) - 1, np.int32(max(lengths)), *tables]
        model, feed = fused(
            "GroupQueryAttention", inputs, 3, num_heads=4, kv_num_heads=2, **settings
        )
        for y, wanted in zip(
            InferenceSession(model).run(None, feed), theirs(model, feed), strict=True
        ):
            assert y.shape == wanted.shape
            for i, length in enumerate(lengths):
                assert_alike(y[i, ..., :length, :], wanted[i, ..., :length, :])


def test_group_query_attention_with_positions_and_a_bias():
    for count, past in (4, 0), (1, 6), (3, 4):
        total, cache = count + past, normal(2, 1, 2, past, 16)
        inputs = [normal(1, count, 128), None, None, *cache, int32(total - 1), np.int32(total)]
        inputs += [*TABLES, np.arange(2, 2 + 2 * count, 2)[None], normal(1, 1, count, total)]
        assert_like_theirs(
            "GroupQueryAttention", inputs, 3, num_heads=4, kv_num_heads=2, do_rotary=1
        )


@pytest.mark.parametrize(
    ("op", "inputs", "outputs", "attributes", "words"),
    [
        ("BiasGelu", [X, B], 1, {"novel": 1}, "BiasGelu .*novel"),
        ("FusedConv", [X, W], 1, {"activation": "Novel"}, "operator Novel"),
        ("Attention", [X, W], 1, {"num_heads": 4, "do_rotary": 1}, "do_rotary of .*Attention"),
        ("Attention", [X, W, *[None] * 4, B], 1, {"num_heads": 4}, "input 7 of .*Attention"),
        ("SkipSimplifiedLayerNormalization", [X, X, G], 3, {}, "output 2 of RMSNormalization"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(op, inputs, outputs, attributes, words):
    with pytest.raises(nativenn.Unsupported, match=words):
        InferenceSession(fused(op, inputs, outputs, **attributes)[0])
