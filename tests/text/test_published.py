"""Published models of each family that is small enough to download, beside `transformers`."""

import numpy as np
import pytest

from nativenn import models, text
from tests.text.folders import SAME_AS_TRANSFORMERS, run

TEXTS = ["The film of 1984 was a delight, from start to end.", "Dull."]
MINILM, SMOL = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
transformers = pytest.importorskip("transformers")


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "ForSequenceClassification"),
        ("distilbert/distilgpt2", "ForCausalLM"),
    ],
)
def test_logits(download, name, head):
    download(name, "config.json")
    inputs = transformers.AutoTokenizer.from_pretrained(name)(TEXTS[:1], return_tensors="np")
    inputs.pop("token_type_ids", None)
    wanted = run(getattr(transformers, f"AutoModel{head}").from_pretrained(name), inputs)
    found = models.from_pretrained(name).predict(inputs)
    np.testing.assert_allclose(found["logits"], wanted["logits"], **SAME_AS_TRANSFORMERS)


def test_sentence_vectors(download):
    download(MINILM, "config.json")
    texts = [*TEXTS, "Far too long. " * 100]
    wanted = pytest.importorskip("sentence_transformers").SentenceTransformer(MINILM).encode(texts)
    np.testing.assert_allclose(text.Embedder(MINILM).encode(texts), wanted, **SAME_AS_TRANSFORMERS)


def test_a_chat(download):
    download(SMOL, "config.json")
    generator, messages = text.Generator(SMOL), [{"role": "user", "content": TEXTS[0]}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert generator.tokenize(messages) == prompt
    new = generator.generate_ids(prompt, max_tokens=20)
    # One pass over the whole text tells whether each token was the likeliest.
    theirs = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
    logits = run(theirs, {"input_ids": [prompt + new[:-1]]})["logits"][0]
    assert new == logits[len(prompt) - 1 :].argmax(1).tolist()
