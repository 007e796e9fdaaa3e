"""Tiny random models, which `transformers` makes and saves."""

import json

import numpy as np
import pytest

VOCABULARY = 300

# Both sides round in float32 through a few layers, and the results are near 1 or larger.
SAME_AS_TRANSFORMERS = {"rtol": 1e-4, "atol": 1e-4}

_USUAL = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
}
_LLAMA = _USUAL | {"num_key_value_heads": 2}
SIZES = {
    "bert": _USUAL,
    "roberta": _USUAL,
    "xlm-roberta": _USUAL,
    "distilbert": {"dim": 32, "hidden_dim": 64, "n_layers": 2, "n_heads": 4},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 128},
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA | {"head_dim": 16},
}


def tiny(folder, family, head="", dtype="float32", shard="1GB", **settings):
    """Save a model whose every tensor is random, and return it in float32."""
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    settings = {"bos_token_id": None, "eos_token_id": None} | SIZES[family] | settings
    config = transformers.AutoConfig.for_model(family, vocab_size=VOCABULARY, **settings)
    model = getattr(transformers, f"AutoModel{head}").from_config(config).eval()
    torch.manual_seed(0)
    for name, param in model.named_parameters():
        is_scale = param.ndim == 1 and name.endswith("weight")
        param.data = torch.normal(float(is_scale), 0.2, param.shape).to(getattr(torch, dtype))
    model.save_pretrained(folder, max_shard_size=shard)
    return model.float()


def run(model, inputs):
    """Return the outputs of a model of `transformers` as arrays."""
    import torch

    with torch.inference_mode():
        outputs = model(**{name: torch.tensor(array) for name, array in inputs.items()})
    return {name: t.numpy() for name, t in outputs.items() if torch.is_tensor(t)}


def padded_batch(padding=0, length=13):
    """Return three texts, of which one is padded at its end."""
    ids = np.random.default_rng(0).integers(3, VOCABULARY, (3, length))
    mask = np.ones_like(ids)
    ids[1, -4:], mask[1, -4:] = padding, 0
    return {"input_ids": ids, "attention_mask": mask}


def edit_json(path, **changes):
    """Change some settings of a file, which need not exist."""
    old = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(old | changes))


SPECIAL_TOKENS = ["<s>", "</s>", "<|user|>", "<|assistant|>", "<|system|>"]
TEMPLATE = """{{ bos_token }}{% for message in messages %}
{{ '<|' + message.role + '|>' + message.content | trim + eos_token }}
{% endfor %}
{% if add_generation_prompt %}<|assistant|>{% endif %}"""


def byte_tokenizer():
    """Return a tokenizer with a token for each byte. It starts a text with ``<s>``."""
    tokenizers = pytest.importorskip("tokenizers")
    bytewise = tokenizers.pre_tokenizers.ByteLevel
    words = [*SPECIAL_TOKENS, *sorted(bytewise.alphabet())]
    model = tokenizers.models.BPE({word: i for i, word in enumerate(words)}, [])
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.pre_tokenizer = bytewise(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 0)]
    )
    return tokenizer


def add_tokenizer(folder, tokenizer=None, template=TEMPLATE):
    """Save a tokenizer in a model's folder, and return that of `transformers`."""
    theirs = pytest.importorskip("transformers").PreTrainedTokenizerFast(
        tokenizer_object=tokenizer or byte_tokenizer(),
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=template,
    )
    theirs.save_pretrained(folder)
    return theirs
