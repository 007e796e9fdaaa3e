"""Folders as they are published, the formats of weights, and what a loaded model can do."""

import json
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from nativenn import models, nn, onnx, optim
from tests.bounds import assert_exact
from tests.text.folders import SAME_AS_TRANSFORMERS, edit_json, padded_batch, run, tiny

WIDE = {"hidden_size": 64, "intermediate_size": 128}
IDS = padded_batch()["input_ids"]


def formats(model):
    return {encoding.format for encoding in model._store.packed.values()}


def rename(folder, change):
    tensors = load_file(folder / "model.safetensors")
    save_file({change(name): t for name, t in tensors.items()}, folder / "model.safetensors")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_shards_of_16_bits_stay_as_they_are(tmp_path, dtype):
    theirs = tiny(tmp_path, "llama", "ForCausalLM", dtype, shard="40KB", **WIDE)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    wanted = run(theirs, {"input_ids": IDS})["logits"]
    for weights, held in (None, {dtype}), ("float32", set()):
        model = models.from_pretrained(tmp_path, weights=weights)
        assert formats(model) == held
        np.testing.assert_allclose(model.predict(IDS)["logits"], wanted, **SAME_AS_TRANSFORMERS)


@pytest.mark.parametrize(("family", "weights"), [("gpt2", "int8"), ("qwen2", "int4")])
def test_quantized_loading_is_quantize(tmp_path, family, weights):
    tiny(tmp_path, family, "ForCausalLM")
    model = models.from_pretrained(tmp_path, weights=weights)
    wanted = nn.quantize(models.from_pretrained(tmp_path), weights)
    assert weights in formats(model)
    assert_exact(model.predict(IDS)["logits"], wanted.predict(IDS)["logits"])


def test_quantized_loading_holds_no_float32_copy(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4}
    count = tiny(tmp_path, "llama", "ForCausalLM", "bfloat16", **sizes).num_parameters()
    tracemalloc.start()
    models.from_pretrained(tmp_path, weights="int8")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2 * count


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_older_names_of_tensors(tmp_path, family):
    tiny(tmp_path, family, "ForTokenClassification")
    wanted = models.from_pretrained(tmp_path).predict(IDS)["logits"]
    rename(tmp_path, lambda name: name.removeprefix("transformer."))
    rename(
        tmp_path, lambda n: n.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
    )
    assert_exact(models.from_pretrained(tmp_path).predict(IDS)["logits"], wanted)


def test_a_tied_table_under_either_name_or_one_that_is_not_tied(tmp_path):
    tiny(tmp_path, "llama", "ForCausalLM")
    wanted = models.from_pretrained(tmp_path).predict(IDS)["logits"]
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    assert_exact(models.from_pretrained(tmp_path).predict(IDS)["logits"], wanted)

    tiny(tmp_path, "llama", "ForCausalLM", tie_word_embeddings=True)
    wanted = models.from_pretrained(tmp_path).predict(IDS)["logits"]
    rename(tmp_path, lambda name: name.replace("model.embed_tokens", "lm_head"))
    assert_exact(models.from_pretrained(tmp_path).predict(IDS)["logits"], wanted)
    edit_json(tmp_path / "config.json", tie_word_embeddings=False)
    with pytest.raises(ValueError, match=r"lack 'model\.embed_tokens\.weight'"):
        models.from_pretrained(tmp_path)


def test_a_config_with_a_byte_order_mark(tmp_path):
    tiny(tmp_path, "distilbert")
    config = tmp_path / "config.json"
    config.write_text(config.read_text(), "utf-8-sig", newline="\r\n")
    assert models.from_pretrained(str(tmp_path)).output_shape == {"last_hidden_state": (8, 32)}


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("bert", {"model_type": "t5"}, "model_type is 't5'.*bert.*qwen3"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert", {"is_decoder": True}, "is_decoder"),
        ("bert", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ("bert", {"architectures": ["BertForMultipleChoice"]}, "BertForMultipleChoice.*'none'"),
        ("bert", {"architectures": ["BertLMHeadModel"]}, "does not predict next tokens"),
        ("bert", {"hidden_act": "mish"}, "hidden_act"),
        ("bert", {"hidden_size": "32"}, "hidden_size"),
        ("bert", {"vocab_size": None}, "lacks the setting vocab_size"),
        ("bert", {"num_attention_heads": 5}, "num_attention_heads"),
        ("bert", {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ("bert", {"num_hidden_layers": 3}, "^from_pretrained: the weights lack 'encoder.layer.2"),
        ("bert", {"intermediate_size": 48}, "has shape .* but the model needs"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ("llama", {"rope_scaling": {"rope_type": "longrope"}}, "rope_type is 'longrope'"),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 0}}, "factor"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("qwen3", {"layer_types": ["linear_attention"] * 2}, "layer_types"),
    ],
)
def test_a_setting_is_refused_by_name(tmp_path, family, changes, message):
    tiny(tmp_path, family)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        models.from_pretrained(tmp_path)


def test_faults_of_a_folder(tmp_path):
    def refused(message):
        with pytest.raises(ValueError, match=message):
            models.from_pretrained(tmp_path)

    with pytest.raises(FileNotFoundError, match="no such folder"):
        models.from_pretrained(tmp_path / "absent")
    refused("has no config.json")
    tiny(tmp_path, "gpt2", shard="40KB")
    shard, index = min(tmp_path.glob("*.safetensors")), tmp_path / "model.safetensors.index.json"
    shard.write_bytes(shard.read_bytes()[:-1])
    refused(f"{shard.name}.*truncated")
    shard.unlink()
    refused(f"lacks the shard '{shard.name}'")
    edit_json(index, weight_map={"wte.weight": "../model.safetensors"})
    refused("outside")
    index.rename(tmp_path / "pytorch_model.bin")
    refused("Pickled weights")
    (tmp_path / "config.json").write_text("{")
    refused("config.json is not valid JSON")


def test_inputs(tmp_path):
    tiny(tmp_path, "roberta")
    model = models.from_pretrained(tmp_path)
    every = {"input_ids": IDS, "attention_mask": IDS >= 0, "token_type_ids": 0 * IDS}
    wanted = model.predict(every)["pooler_output"]
    for given in IDS.tolist(), {"input_ids": IDS}:
        assert_exact(model.predict(given)["pooler_output"], wanted)
    assert model.predict(np.full((1, 126), 5))["last_hidden_state"].shape == (1, 126, 32)
    with pytest.raises(ValueError, match="127 tokens, but the model takes at most 126"):
        model.predict(np.full((1, 127), 5))
    with pytest.raises(ValueError, match="position_ids"):
        model.predict({"input_ids": IDS, "position_ids": IDS})
    with pytest.raises(ValueError, match="one shape"):
        model.predict({"input_ids": IDS, "attention_mask": IDS[:, :1]})


@pytest.mark.parametrize(("family", "head"), [("bert", "ForMaskedLM"), ("qwen3", "ForCausalLM")])
def test_a_new_head_learns_and_is_saved(tmp_path, rng, family, head):
    tiny(tmp_path, family, head)
    model = models.from_pretrained(tmp_path, head="classes", num_labels=3)
    labels = rng.integers(3, size=48)
    x = {"input_ids": 10 + labels[:, None] + 3 * rng.integers(2, size=(48, 6))}
    trainer = nn.Trainer(model, nn.CrossEntropyLoss(), optim.AdamW(0.005))
    trainer.fit(x, labels, epochs=15, batch_size=16)
    assert trainer.evaluate(x, labels)["accuracy"] == 1
    model.save(tmp_path / "tuned.safetensors")
    for twin in nn.load(tmp_path / "tuned.safetensors"), pickle.loads(pickle.dumps(model)):
        assert_exact(twin.predict(x)["logits"], model.predict(x)["logits"])


@pytest.mark.parametrize(
    ("family", "head"),
    [
        ("qwen3", "ForCausalLM"),
        ("bert", "ForSequenceClassification"),
        ("distilbert", "ForSequenceClassification"),
    ],
)
def test_gradients_are_those_of_transformers(tmp_path, torch, family, head):
    theirs = tiny(tmp_path, family, head, tie_word_embeddings=True)
    theirs(input_ids=torch.tensor(IDS)).logits.mean().backward()
    model = models.from_pretrained(tmp_path)
    shape = model.forward(IDS)["logits"].shape
    model.backward({"logits": np.full(shape, 1 / np.prod(shape))})
    for name, param in theirs.named_parameters():
        if name.endswith(("key.bias", "k_lin.bias")):  # Softmax cancels it, so it gets only noise.
            continue
        scale = param.grad.abs().max().item()
        found, wanted = model.gradients()[name] / scale, param.grad.numpy() / scale
        np.testing.assert_allclose(found, wanted, **SAME_AS_TRANSFORMERS)


@pytest.mark.parametrize(
    ("family", "head"),
    [
        ("roberta", ""),
        ("bert", "ForSequenceClassification"),
        ("gpt2", "ForSequenceClassification"),
        ("qwen3", "ForCausalLM"),
    ],
)
def test_export_and_float64(tmp_path, family, head):
    ort = pytest.importorskip("onnxruntime")
    tiny(tmp_path, family, head)
    model, file = models.from_pretrained(tmp_path), tmp_path / "saved"
    inputs = dict.fromkeys(model.input_shape, 0 * IDS) | padded_batch(padding=1)
    onnx.export(model, file)
    exported = ort.InferenceSession(file).run(None, inputs)
    model.save(file)
    wide = nn.load(file, dtype="float64").predict(inputs).values()
    for wanted, *others in zip(model.predict(inputs).values(), exported, wide, strict=True):
        for found in others:
            np.testing.assert_allclose(found, wanted, **SAME_AS_TRANSFORMERS)


def test_a_checkpoint_opens_without_other_packages(tmp_path):
    tiny(tmp_path, "llama", "ForCausalLM")
    model = models.from_pretrained(tmp_path, weights="int8")
    model.save(tmp_path / "saved.safetensors")
    code = (
        "import sys; from nativenn import nn; model = nn.load('saved.safetensors');"
        "from nativenn import text;"
        "print(text.Generator(model).generate_ids([5, 6], max_tokens=1));"
        "assert not {'torch', 'transformers', 'huggingface_hub', 'jinja2'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert json.loads(done.stdout) == [model.predict([[5, 6]])["logits"][0, -1].argmax()]
