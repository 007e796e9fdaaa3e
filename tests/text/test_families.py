"""Each family, head and setting gives the answers of `transformers`."""

import numpy as np
import pytest

from nativenn import models
from tests.text.folders import SAME_AS_TRANSFORMERS, SIZES, edit_json, padded_batch, run, tiny

CLASSES, TOKENS, NEXT = "ForSequenceClassification", "ForTokenClassification", "ForCausalLM"
DECODERS = ("gpt2", "llama", "qwen2", "qwen3")
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
WINDOW = {"use_sliding_window": True, "sliding_window": 4}


def assert_same(model, theirs, inputs):
    found, wanted = model.predict(inputs), run(theirs, inputs)
    assert list(found) == list(wanted)
    for name in wanted:
        np.testing.assert_allclose(found[name], wanted[name], **SAME_AS_TRANSFORMERS)


@pytest.mark.parametrize(
    ("family", "head"),
    [(family, head) for family in SIZES for head in ("", CLASSES, TOKENS)]
    + [(family, NEXT) for family in DECODERS],
)
def test_each_head_of_each_family(tmp_path, family, head):
    theirs = tiny(tmp_path, family, head, pad_token_id=1, num_labels=3)
    model, inputs = models.from_pretrained(tmp_path), padded_batch(padding=1)
    if family == "bert":
        inputs["token_type_ids"] = inputs["input_ids"] % 2
    assert_same(model, theirs, inputs)
    assert model.state_dict().keys() == dict(theirs.named_parameters()).keys()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4, "rms_norm_eps": 0.1}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 6, "hidden_act": "gelu"}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 50.0}}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 3.0}}),
        ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 100}}),
        ("qwen2", {"rope_parameters": YARN}),
        ("qwen3", {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
        ("qwen3", {"rope_parameters": YARN | {"truncate": False, "attention_factor": 1.5}}),
        ("qwen2", WINDOW | {"max_window_layers": 1}),
        ("qwen3", WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}),
        ("qwen3", {"attention_bias": True, "num_key_value_heads": 1}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False}),
        ("gpt2", {"scale_attn_weights": False, "n_inner": 48, "activation_function": "relu"}),
    ],
)
def test_each_setting_of_a_decoder(tmp_path, family, settings):
    theirs = tiny(tmp_path, family, NEXT, **settings)
    inputs = {"input_ids": padded_batch(length=40)["input_ids"]}
    assert_same(models.from_pretrained(tmp_path), theirs, inputs)


def test_the_older_spelling_of_rope_and_of_windows(tmp_path):
    rope = {"rope_type": "linear", "factor": 3.0, "rope_theta": 50.0}
    theirs = tiny(tmp_path, "qwen2", NEXT, rope_parameters=rope, max_window_layers=1, **WINDOW)
    older = {"rope_theta": 50, "rope_scaling": {"type": "linear", "factor": 3}}
    edit_json(tmp_path / "config.json", rope_parameters=None, layer_types=None, **older)
    assert_same(models.from_pretrained(tmp_path), theirs, padded_batch())


@pytest.mark.parametrize("backend", ["numpy", "torch"])
@pytest.mark.parametrize(("family", "head"), [("roberta", CLASSES), ("qwen3", NEXT)])
def test_other_backends(tmp_path, family, head, backend):
    theirs = tiny(tmp_path, family, head)
    assert_same(models.from_pretrained(tmp_path, backend), theirs, padded_batch(padding=1))
